"""The best assignment on a tiny cluster, by trying them all. It knows every feature that has a cost."""

from collections import Counter, defaultdict
from functools import cache
from itertools import combinations, product

from tests.planning.cost import (
    cost,
    far_domain,
    far_from_peers,
    near_domain,
    packings,
    replicas_by_domain,
    runs,
    spanned,
)
from tests.planning.ranges import pool_gpus, pool_of


def best_cost(spec, inventory, *, widely=False, change=lambda assignment: ()):
    """The least `(change(assignment), cost)` of a valid assignment, or None if there is none.

    `widely` reads the rules in the other way that they allow: any even sharing of `near` workers will
    do, and `perHostOf` replicas count. A claim of `optimal` or `proved` must hold in both.
    """
    gpus = pool_gpus(spec)
    costs = (
        (change(assignment), cost(spec, inventory.levels, assignment, peers, widely))
        for assignment in assignments(spec, inventory)
        if is_valid(spec, inventory.levels, assignment, gpus)
        for peers in valid_peers(spec, inventory.levels, assignment, widely)
    )
    return min(costs, default=None)


def same_host_sets(spec):
    """The sets of workers, as (component, position), that share a GPU and so must share a host."""
    gpus = pool_gpus(spec)
    sets = []
    for component in spec.components:
        for position, numbers in enumerate(gpus.get(component.name, ())):
            workers = {(component.name, position)}
            devices = {(pool_of(spec, component), number) for number in numbers}
            for other in [each for each in sets if each[1] & devices]:
                sets.remove(other)
                workers, devices = workers | other[0], devices | other[1]
            sets.append((workers, devices))
    return [(sorted(workers), len(devices)) for workers, devices in sets]


def assignments(spec, inventory):
    """Every assignment that has enough GPUs."""
    sets = same_host_sets(spec)

    def choices(index, free):
        if index == len(sets):
            yield ()
            return
        need = sets[index][1]
        for at, host in enumerate(inventory.hosts):
            if free[at] >= need:
                left = [*free[:at], free[at] - need, *free[at + 1 :]]
                yield from ((host, *rest) for rest in choices(index + 1, left))

    for hosts in choices(0, [host.gpus for host in inventory.hosts]):
        yield assignment_from(spec, sets, hosts)


def assignment_from(spec, sets, hosts):
    assignment = {each.name: [None] * each.replicas * each.workers for each in spec.components}
    for (workers, _), host in zip(sets, hosts, strict=True):
        for name, position in workers:
            assignment[name][position] = host
    for component in spec.components:
        if component.per_host_of:
            served = {host.name: host for host in assignment[component.per_host_of]}
            assignment[component.name] = [host for host in served.values() for _ in range(component.workers)]
    return assignment


def is_valid(spec, levels, assignment, gpus):
    return (
        all(_component_holds(levels, each, assignment[each.name]) for each in spec.components)
        and _hosts_have_room(spec, assignment, gpus)
        and _job_holds(spec, levels, assignment)
        and all(_pool_holds(spec, levels, pool, assignment, gpus) for pool in spec.pools)
    )


def even_peers(spec, assignment, widely):
    """The ways to share out the workers of `near` components evenly: in order or, `widely`, in any."""
    options = {}
    for component in spec.components:
        if component.near:
            workers, targets = len(assignment[component.name]), len(assignment[component.near.component])
            in_order = [tuple(at * targets // workers for at in range(workers))]
            choices = _even_choices(workers, targets) if widely else in_order
            options[component.name] = [[(peer,) for peer in choice] for choice in choices]
    return [dict(zip(options, choice, strict=True)) for choice in product(*options.values())]


@cache
def _even_choices(workers, targets):
    return [
        choice
        for choice in product(range(targets), repeat=workers)
        if max(loads := [choice.count(peer) for peer in range(targets)]) - min(loads) <= 1
    ]


def valid_peers(spec, levels, assignment, widely=False):
    required = [(each.name, each.near) for each in spec.components if each.near and each.near.required]
    return [
        peers
        for peers in even_peers(spec, assignment, widely)
        if not any(
            far_from_peers(levels, assignment[name], assignment[near.component], peers[name], near.required)
            for name, near in required
        )
    ]


def _component_holds(levels, component, hosts):
    for constraint, size in packings(component):
        if constraint.required and any(
            spanned(levels, run, constraint.required) > 1 for run in runs(hosts, size)
        ):
            return False
    if component.spread and component.spread.required:
        counts = replicas_by_domain(levels, component, hosts, component.spread.required)
        if None in counts or max(counts.values()) > 1:
            return False
    return not component.node_selector or all(component.node_selector.matches(host.labels) for host in hosts)


def _hosts_have_room(spec, assignment, gpus):
    residents = defaultdict(list)
    for component in spec.components:
        for position, host in enumerate(assignment[component.name]):
            residents[host.name].append((host, component, position))
    for workers in residents.values():
        host = workers[0][0]
        needs = Counter()
        devices = set()
        for _, component, position in workers:
            asked = component.resources
            needs.update({"cpu": asked.cpu, "memory": asked.memory, **asked.custom})
            if asked.gpu:
                devices |= {(pool_of(spec, component), number) for number in gpus[component.name][position]}
        free = {"cpu": host.cpu, "memory": host.memory, **host.custom}
        if len(devices) > host.gpus or any(need > free.get(name, 0) + 1e-6 for name, need in needs.items()):
            return False
        if (host.head and not spec.use_head) or len(workers) > (spec.max_workers_per_host or len(workers)):
            return False
    return True


def _job_holds(spec, levels, assignment):
    if spec.topology is None:
        return True
    used = {host.name: host for hosts in assignment.values() for host in hosts}.values()
    if spec.topology.required and spanned(levels, used, spec.topology.required) > 1:
        return False
    return all(
        max(Counter(near_domain(levels, host, level) for host in used).values()) <= most
        for level, most in spec.topology.max_hosts_per.items()
    )


def _pool_holds(spec, levels, pool, assignment, gpus):
    members = [each.name for each in spec.components if pool_of(spec, each) == pool.name]
    located = {
        number: host.name
        for name in members
        if name in gpus
        for numbers, host in zip(gpus[name], assignment[name], strict=True)
        for number in numbers
    }
    if pool.hosts and len(set(located.values())) > pool.hosts:
        return False
    if pool.gpus_per_host and any(
        (one // pool.gpus_per_host == other // pool.gpus_per_host) != (located[one] == located[other])
        for one, other in combinations(located, 2)
    ):
        return False
    if not pool.exclusive or not members:
        return True
    inside, outside = set(), set()
    for name, hosts in assignment.items():
        (inside if name in members else outside).update(
            far_domain(levels, host, pool.exclusive) for host in hosts
        )
    return None not in inside | outside and not inside & outside
