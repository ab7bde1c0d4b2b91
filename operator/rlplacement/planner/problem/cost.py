"""The cost of a placement. Costs compare as tuples: the first difference decides."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rlplacement.api.spec import Levels
from rlplacement.planner.inputs.footprint import Member
from rlplacement.planner.inputs.request import Request

# The host of each worker, by member name.
Hosts = Mapping[str, Sequence[int]]

# Positions in a cost. The domains that replicas span follow, one term for each level; then the job's.
REBUILT, MOVED, BROKEN, UNEVEN, SPANS = range(5)


class Placement(NamedTuple):
    """What a search finds: a host for each worker, not yet cut into bundles."""

    cost: tuple[int, ...]
    # What is free in the domains used, for each level. It breaks ties, and is no part of being optimal.
    slack: tuple[int, ...]
    hosts: Hosts
    broken_preferences: tuple[str, ...]

    @property
    def key(self) -> tuple[int, ...]:
        return self.cost + self.slack


def judge(request: Request, hosts: Hosts) -> Placement:
    tree = request.tree
    rebuilt = moved = uneven = 0
    if request.history:
        groups, moved = request.history.disturbed(hosts)
        rebuilt = sum(request.history.keepable[group] for group in groups)
    broken: list[tuple[int, str]] = []
    spans = [0] * tree.host_depth
    used: set[int] = set()
    for name, member in request.members.items():
        own, workers = hosts[name], member.component.workers
        used.update(own)
        replicas = [set(own[start : start + workers]) for start in range(0, len(own), workers)]
        for level, above in enumerate(tree.above[1:]):
            spans[level] += len(own) if workers == 1 else sum([len({above[h] for h in r}) for r in replicas])
        broken += _broken(request, member, hosts)
        if member.component.spread and (apart := member.component.spread.preferred):
            keys = tree.apart(tree.depth_of(apart))
            crowds = Counter(key for replica in replicas for key in {keys[host] for host in replica}).values()
            extra = sum(crowds) - len(crowds)
            broken.append((extra, f"{name}: {extra} of {len(replicas)} replicas join another in a {apart}"))
            uneven += sum(crowd * (crowd - 1) // 2 for crowd in crowds)
    domains = [{above[host] for host in used} for above in tree.above[1:]]
    if (wanted := request.topology.preferred) and (count := len(domains[request.depth(wanted) - 1])) > 1:
        broken.append((1, f"the job prefers one {wanted} and spans {count}"))
    free = request.supply.free[0]
    hosts_in = tree.hosts_in
    return Placement(
        cost=(rebuilt, moved, sum(count for count, _ in broken), uneven, *spans, *map(len, domains)),
        slack=tuple(sum([sum(free[hosts_in[d].start : hosts_in[d].stop]) for d in each]) for each in domains),
        hosts=hosts,
        broken_preferences=tuple(text for count, text in broken if count),
    )


def _broken(request: Request, member: Member, hosts: Hosts) -> Iterator[tuple[int, str]]:
    component, own = member.component, hosts[member.name]
    runs: list[tuple[int, str, Levels]] = [
        (each.size, f"segments of {each.size}", each) for each in component.segments
    ]
    runs += [(component.workers, "replicas", component.topology)] if component.topology else []
    for size, what, levels in runs:
        if levels.preferred:
            above = request.tree.above[request.depth(levels.preferred)]
            domains = [above[host] for host in own]
            count = sum([len(set(domains[at : at + size])) > 1 for at in range(0, len(own), size)])
            total = len(own) // size
            yield count, f"{member.name}: {count} of {total} {what} span more than one {levels.preferred}"
    if (near := component.near) and near.preferred:
        above, theirs = request.tree.above[request.depth(near.preferred)], hosts[near.component]
        pairs = zip(own, request.peers[member.name], strict=True)
        count = sum([above[host] != above[theirs[peer]] for host, peer in pairs])
        yield (
            count,
            f"{member.name}: {count} of {len(own)} workers share no {near.preferred} "
            f"with their {near.component} peer",
        )
