"""Finds the required topology constraints that do not hold, and the workers that each one binds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner.checker.columns import Columns, chunks
from rlplacement.topology.inventory import Host

_UNLABELLED = -1


class LevelView:
    """Maps the plan's hosts to their domains at one level, for keeping workers together or `apart`."""

    def __init__(self, plan: Plan, now: Sequence[Host | None], name: str, apart: bool) -> None:
        self.name = name
        self._planned, self._apart = plan.hosts, apart
        self._depth = (*plan.levels, HOST_LEVEL).index(name)
        # For each host, a value that stands for its domain, or None if the host is lost.
        self.domain = self._domains(now)

    def of(self, component: Columns) -> list[Hashable]:
        domain = self.domain
        return [domain[host] for host in component.hosts]

    @cached_property
    def moved(self) -> set[int]:
        pairs = enumerate(zip(self.domain, self._domains(self._planned), strict=True))
        return {position for position, (now, before) in pairs if now not in (None, before)}

    def _domains(self, hosts: Sequence[Host | PlannedHost | None]) -> list[Hashable]:
        if self.name == HOST_LEVEL:
            return [host and (host.node if self._apart else at) for at, host in enumerate(hosts)]
        labelled = cache(self._labelled_domain)
        return [host and (labelled(host.domains) or at) for at, host in enumerate(hosts)]

    def _labelled_domain(self, path: tuple[str | None, ...]) -> Hashable:
        """Returns an empty name if a host with these labels is a domain of its own."""
        if self._apart:
            return _UNLABELLED if path[self._depth] is None else path[: self._depth + 1]
        return closest_domain("", path, self._depth)


class Violation(NamedTuple):
    message: str
    level: LevelView
    # The workers that the broken constraint binds, as positions in each component.
    workers: Sequence[tuple[Columns, Sequence[int]]]


def required_violations(
    spec: PlacementSpec, plan: Plan, now: Sequence[Host | None], components: Mapping[str, Columns]
) -> Iterator[Violation]:
    together: Callable[[str], LevelView] = cache(lambda level: LevelView(plan, now, level, apart=False))
    apart: Callable[[str], LevelView] = cache(lambda level: LevelView(plan, now, level, apart=True))
    everyone = list(components.values())
    if spec.topology and spec.topology.required:
        job_level = together(spec.topology.required)
        if (spanned := _count(job_level.domain)) > 1:
            message = f"the job must be in one {job_level.name}, and spans {spanned}"
            yield Violation(message, job_level, [(each, range(len(each))) for each in everyone])
    for level, most in spec.topology.max_hosts_per.items() if spec.topology else ():
        yield from _too_many_hosts(everyone, together(level), most)
    for pool in spec.pools:
        if pool.exclusive:
            yield from _shared_with_other_pools(everyone, apart(pool.exclusive), pool.name)
    for own in everyone:
        asked = own.spec
        for size, rule in [(asked.workers, asked.topology), *((each.size, each) for each in asked.segments)]:
            if rule and rule.required:
                yield from _split_chunks(own, together(rule.required), size)
        if asked.spread and asked.spread.required:
            yield from _shared_by_replicas(own, apart(asked.spread.required))
        if asked.near and asked.near.required and asked.near.component in components:
            yield from _far_from_peers(own, components[asked.near.component], together(asked.near.required))


def _count(domains: Iterable[Hashable]) -> int:
    return len(set(domains) - {None})


def _by_domain(component: Columns, level: LevelView) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, domain in enumerate(level.of(component)):
        if domain is not None:
            positions[domain].append(position)
    return positions


def _all_by_domain(
    components: list[Columns], level: LevelView
) -> dict[Hashable, list[tuple[Columns, list[int]]]]:
    workers = defaultdict(list)
    for component in components:
        for domain, positions in _by_domain(component, level).items():
            workers[domain].append((component, positions))
    return workers


def _too_many_hosts(components: list[Columns], level: LevelView, most: int) -> Iterator[Violation]:
    for workers in _all_by_domain(components, level).values():
        used = len({each.hosts[position] for each, positions in workers for position in positions})
        if used > most:
            message = f"the job uses {used} hosts of one {level.name}, and maxHostsPer allows {most}"
            yield Violation(message, level, workers)


def _shared_with_other_pools(components: list[Columns], level: LevelView, pool: str) -> Iterator[Violation]:
    if not any(component.planned.pool == pool for component in components):
        return
    rule = f"pool {pool} is exclusive by {level.name}"
    for domain, workers in _all_by_domain(components, level).items():
        pools = {component.planned.pool or "" for component, _ in workers}
        if domain == _UNLABELLED:
            name = workers[0][0].name
            yield Violation(f"{rule}, and {name} is on a host with no such label", level, workers)
        elif pool in pools and len(pools) > 1:
            yield Violation(f"{rule}, and shares one with pool {min(pools - {pool})}", level, workers)


def _split_chunks(component: Columns, level: LevelView, size: int) -> Iterator[Violation]:
    for index, chunk in enumerate(chunks(level.of(component), size)):
        if chunk.count(chunk[0]) < size and (spanned := _count(chunk)) > 1:
            first = index * size
            ranks = f"ranks {component.ranks[first]}-{component.ranks[first + size - 1]}"
            who = f"{ranks} of {component.name} replica {component.replicas[first]}"
            message = f"{who} must be in one {level.name}, and span {spanned}"
            yield Violation(message, level, [(component, range(first, first + size))])


def _shared_by_replicas(component: Columns, level: LevelView) -> Iterator[Violation]:
    rule = f"{component.name} must be spread by {level.name}"
    for domain, positions in _by_domain(component, level).items():
        first, last = component.replicas[positions[0]], component.replicas[positions[-1]]
        workers = [(component, positions)]
        if domain == _UNLABELLED:
            yield Violation(f"{rule}, and replica {first} is on a host with no such label", level, workers)
        elif first != last:
            yield Violation(f"{rule}, and replicas {first} and {last} share one", level, workers)


def _far_from_peers(component: Columns, target: Columns, level: LevelView) -> Iterator[Violation]:
    theirs = level.of(target)
    for position, (domain, peers) in enumerate(zip(level.of(component), component.peers, strict=True)):
        for peer in peers:
            if domain != theirs[peer] and None not in (domain, theirs[peer]):
                message = f"{component.worker(position)} must share a {level.name} with {target.worker(peer)}"
                yield Violation(message, level, [(component, [position]), (target, [peer])])
