"""Finds the required topology constraints that do not hold, and the workers that each one binds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner.checker.columns import Part, runs
from rlplacement.topology.inventory import Host

_UNLABELLED = -1


class LevelView:
    """The plan's hosts at one level, as a constraint that keeps workers together or apart sees them."""

    def __init__(self, plan: Plan, now: Sequence[Host | None], name: str, apart: bool) -> None:
        self.name = name
        self._planned, self._now, self._apart = plan.hosts, now, apart
        self._depth = (*plan.levels, HOST_LEVEL).index(name)
        numbers: dict[Hashable, int] = {None: _UNLABELLED}
        # For each host a number that stands for its domain; None if the host is lost.
        self.domain = [
            numbers.setdefault(self._identity(planned.name, host.node, host.domains), len(numbers))
            if host
            else None
            for planned, host in zip(plan.hosts, now, strict=True)
        ]

    def of(self, part: Part) -> list[int | None]:
        return list(map(self.domain.__getitem__, part.hosts))

    @cached_property
    def moved(self) -> set[int]:
        return {
            position
            for position, (planned, host) in enumerate(zip(self._planned, self._now, strict=True))
            if host and self._identity(*planned) != self._identity(planned.name, host.node, host.domains)
        }

    def _identity(self, name: str, node: str, domains: tuple[str | None, ...]) -> Hashable:
        if not self._apart:
            return closest_domain(name, domains, self._depth)
        if self.name == HOST_LEVEL:
            return node
        return None if domains[self._depth] is None else domains[: self._depth + 1]


Workers = Sequence[tuple[Part, Sequence[int]]]


class Breach(NamedTuple):
    message: str
    level: LevelView
    # Positions in each component.
    workers: Workers


def breaches(
    spec: PlacementSpec, plan: Plan, now: Sequence[Host | None], parts: Mapping[str, Part]
) -> Iterator[Breach]:
    together: Callable[[str], LevelView] = cache(lambda level: LevelView(plan, now, level, apart=False))
    apart: Callable[[str], LevelView] = cache(lambda level: LevelView(plan, now, level, apart=True))
    everyone = list(parts.values())
    if spec.topology and spec.topology.required:
        yield from _split_job(everyone, together(spec.topology.required))
    for level, most in spec.topology.max_hosts_per.items() if spec.topology else ():
        yield from _crowded_domains(everyone, together(level), most)
    for pool in spec.pools:
        if pool.exclusive:
            yield from _shared_with_other_pools(everyone, apart(pool.exclusive), pool.name)
    for part in everyone:
        asked = part.asked
        if asked.topology and asked.topology.required:
            yield from _split_runs(part, together(asked.topology.required), asked.workers)
        for segment in asked.segments:
            if segment.required:
                yield from _split_runs(part, together(segment.required), segment.size)
        if asked.spread and asked.spread.required:
            yield from _shared_by_replicas(part, apart(asked.spread.required))
        if asked.near and asked.near.required and asked.near.component in parts:
            yield from _far_from_peers(part, parts[asked.near.component], together(asked.near.required))


def _count(domains: Iterable[int | None]) -> int:
    return len(set(domains) - {None})


def _by_domain(part: Part, level: LevelView) -> dict[int, list[int]]:
    positions = defaultdict(list)
    for position, domain in enumerate(level.of(part)):
        if domain is not None:
            positions[domain].append(position)
    return positions


def _all_by_domain(parts: Sequence[Part], level: LevelView) -> dict[int, list[tuple[Part, list[int]]]]:
    workers = defaultdict(list)
    for part in parts:
        for domain, positions in _by_domain(part, level).items():
            workers[domain].append((part, positions))
    return workers


def _split_job(parts: Sequence[Part], level: LevelView) -> Iterator[Breach]:
    if (spanned := _count(level.domain)) > 1:
        message = f"the job must be in one {level.name}, and spans {spanned}"
        yield Breach(message, level, [(part, range(len(part))) for part in parts])


def _crowded_domains(parts: Sequence[Part], level: LevelView, most: int) -> Iterator[Breach]:
    for workers in _all_by_domain(parts, level).values():
        used = len({part.hosts[position] for part, positions in workers for position in positions})
        if used > most:
            message = f"the job uses {used} hosts of one {level.name}, and maxHostsPer allows {most}"
            yield Breach(message, level, workers)


def _shared_with_other_pools(parts: Sequence[Part], level: LevelView, pool: str) -> Iterator[Breach]:
    if not any(part.planned.pool == pool for part in parts):
        return
    rule = f"pool {pool} is exclusive by {level.name}"
    for domain, workers in _all_by_domain(parts, level).items():
        pools = {part.planned.pool or "" for part, _ in workers}
        if domain == _UNLABELLED:
            yield Breach(f"{rule}, and {workers[0][0].name} is on a host with no such label", level, workers)
        elif pool in pools and len(pools) > 1:
            yield Breach(f"{rule}, and shares one with pool {min(pools - {pool})}", level, workers)


def _split_runs(part: Part, level: LevelView, size: int) -> Iterator[Breach]:
    for index, run in enumerate(runs(level.of(part), size)):
        if run.count(run[0]) < size and (spanned := _count(run)) > 1:
            first = index * size
            ranks = f"ranks {part.ranks[first]}-{part.ranks[first + size - 1]}"
            yield Breach(
                f"{ranks} of {part.name} replica {part.replicas[first]} must be in one {level.name}, "
                f"and span {spanned}",
                level,
                [(part, range(first, first + size))],
            )


def _shared_by_replicas(part: Part, level: LevelView) -> Iterator[Breach]:
    rule = f"{part.name} must be spread by {level.name}"
    for domain, positions in _by_domain(part, level).items():
        first, last = part.replicas[positions[0]], part.replicas[positions[-1]]
        if domain == _UNLABELLED:
            yield Breach(
                f"{rule}, and replica {first} is on a host with no such label", level, [(part, positions)]
            )
        elif first != last:
            yield Breach(f"{rule}, and replicas {first} and {last} share one", level, [(part, positions)])


def _far_from_peers(part: Part, target: Part, level: LevelView) -> Iterator[Breach]:
    theirs = level.of(target)
    for position, (domain, peers) in enumerate(zip(level.of(part), part.peers, strict=True)):
        for peer in peers:
            if domain != theirs[peer] and None not in (domain, theirs[peer]):
                message = f"{part.worker(position)} must share a {level.name} with {target.worker(peer)}"
                yield Breach(message, level, [(part, [position]), (target, [peer])])
