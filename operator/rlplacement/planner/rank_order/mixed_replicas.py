"""Makes ranks follow the tree in replicas whose units differ, such as a trainer that others lie under.

The search places such a replica part by part, so it can come back to a host or a rack that it has left.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.cost import Placement, judge
from rlplacement.planner.problem.nesting import Nesting
from rlplacement.planner.problem.room import Room
from rlplacement.planner.problem.units import Units

# In units, over all trials.
_WORK = 20_000


def sort_mixed_replicas(units: Units, nesting: Nesting, placement: Placement) -> Placement:
    """Never at a higher cost."""
    all_runs = all(shape.kind for shape in nesting.root.parts) and not nesting.loose
    if all_runs or any(units.homes):
        return placement
    tree = units.request.tree
    hosts = [0] * units.count
    for name, own in units.of_worker.items():
        for unit, host in zip(own, placement.hosts[name], strict=True):
            hosts[unit] = host
    orders: list[Callable[[DomainTree, list[int]], list[int]]] = [lambda _, own: sorted(own), _by_middle]
    trials = max(len(orders), _WORK // (units.count + len(tree.hosts)))
    for replica in _replicas(units):
        for order in orders:
            if not trials or _follows_tree(tree, own_hosts := [hosts[unit] for unit in replica]):
                break
            trials -= 1
            trial = list(hosts)
            for unit, host in zip(replica, order(tree, own_hosts), strict=True):
                trial[unit] = host
            if _is_valid(units, trial):
                judged = judge(units.request, units.hosts_of_workers(trial))
                if judged.cost <= placement.cost:
                    hosts, placement = trial, judged
    return placement


def _replicas(units: Units) -> Iterator[Sequence[int]]:
    """The smallest first, so that the larger ones over them have the last word."""
    return iter(sorted((tie.units for tie in units.ties if tie.replica and len(tie.units) > 2), key=len))


def _follows_tree(tree: DomainTree, hosts: Sequence[int]) -> bool:
    visits = [host for host, _ in groupby(hosts)]
    for above in tree.above[1:]:
        domains = [domain for domain, _ in groupby(above[host] for host in visits)]
        if len(set(domains)) < len(domains):
            return False
    return True


def _by_middle(tree: DomainTree, hosts: list[int]) -> list[int]:
    """Gathers each domain's ranks where most of them already are, which moves few."""
    positions: dict[int, list[int]] = {}
    for position, host in enumerate(hosts):
        for above in tree.above[1:]:
            positions.setdefault(above[host], []).append(position)
    middles = {domain: (sum(own) / len(own), domain) for domain, own in positions.items()}
    return sorted(hosts, key=lambda host: [middles[above[host]] for above in tree.above[1:]])


def _is_valid(units: Units, hosts: Sequence[int]) -> bool:
    above = units.request.tree.above
    for depth, ties in units.required.items():
        if any(len({above[depth][hosts[unit]] for unit in tie}) > 1 for tie in ties):
            return False
    room = Room(units)
    rows = zip(hosts, units.kinds, units.claims, strict=True)
    done = 0
    for (host, kind, claims), same in groupby(rows):
        count = len(list(same))
        if room.capacities(kind, (host,), claims)[0] < count:
            return False
        room.put(range(done, done + count), host)
        done += count
    return True
