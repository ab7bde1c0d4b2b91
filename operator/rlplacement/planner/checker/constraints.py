"""Finds the required topology constraints that do not hold, and the workers that each one binds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner.checker.columns import Columns, Numbers, numbered, uneven_runs, where
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import Domains

LOST, _UNLABELLED = 0, 1
# Where each of a plan's hosts is, or None if it is lost.
_Hosts = Sequence[Host | PlannedHost | None]


class LevelView:
    """Maps the plan's hosts to their domains at one level, for keeping workers together or `apart`."""

    def __init__(self, plan: Plan, now: _Hosts, name: str, apart: bool) -> None:
        self.name = name
        self._planned, self._apart = plan.hosts, apart
        self._depth = (*plan.levels, HOST_LEVEL).index(name)
        self._numbers: dict[Hashable, int] = {None: LOST, (): _UNLABELLED}
        # For each host, a number that stands for its domain.
        self.domain = self._domains(now)

    @cached_property
    def moved(self) -> Sequence[bool]:
        return list(self.domain != self._domains(self._planned))

    def _domains(self, hosts: _Hosts) -> Numbers:
        if self.name == HOST_LEVEL and self._apart:
            return numbered([host and host.node for host in hosts], self._numbers)
        # A host that is a domain of its own has a negative number.
        own = -1 - np.arange(len(hosts))
        if self.name == HOST_LEVEL:
            return own if all(hosts) else np.where(list(map(bool, hosts)), own, LOST)
        # Hosts with the same labels most often follow each other.
        paths = [None if host is None else host.domains for host in hosts]
        runs = [(path, len(list(same))) for path, same in groupby(paths)]
        domains = numbered([self._domain_of_path(path) for path, _ in runs], self._numbers)
        domains = domains.repeat([length for _, length in runs])
        return np.where(domains == self._numbers.get(""), own, domains)

    def _domain_of_path(self, path: Domains | None) -> Hashable:
        """Returns an empty name if a host with these labels is a domain of its own."""
        if path is None:
            return None
        if self._apart:
            return () if path[self._depth] is None else path[: self._depth + 1]
        return closest_domain("", path, self._depth)


class Violation(NamedTuple):
    message: str
    level: LevelView
    # The workers that the broken constraint binds, as positions in each component.
    workers: Sequence[tuple[Columns, Sequence[int]]]


def required_violations(
    spec: PlacementSpec, plan: Plan, now: _Hosts, components: Mapping[str, Columns]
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


def _count(domains: Numbers) -> int:
    return len(set(domains.tolist()) - {LOST})


def _by_domain(component: Columns, level: LevelView) -> dict[int, list[int]]:
    positions = defaultdict(list)
    for position, domain in enumerate(level.domain[component.hosts].tolist()):
        if domain != LOST:
            positions[domain].append(position)
    return positions


def _all_by_domain(components: list[Columns], level: LevelView) -> dict[int, list[tuple[Columns, list[int]]]]:
    workers = defaultdict(list)
    for component in components:
        for domain, positions in _by_domain(component, level).items():
            workers[domain].append((component, positions))
    return workers


def _too_many_hosts(components: list[Columns], level: LevelView, most: int) -> Iterator[Violation]:
    for workers in _all_by_domain(components, level).values():
        used = len({host for each, positions in workers for host in each.hosts[positions].tolist()})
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
    domains = level.domain[component.hosts]
    for first in uneven_runs(domains, size):
        if (spanned := _count(domains[first : first + size])) > 1:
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
    workers, peers = component.peers
    own, theirs = level.domain[component.hosts[workers]], level.domain[target.hosts[peers]]
    for at in where((own != theirs) & (own != LOST) & (theirs != LOST)):
        message = f"{component.worker(workers[at])} must share a {level.name} with {target.worker(peers[at])}"
        yield Violation(message, level, [(component, [workers[at]]), (target, [peers[at]])])
