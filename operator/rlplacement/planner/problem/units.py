"""Turns a request into the problem that is searched: units, and the ties between them.

A *unit* is a set of workers that must share a host, because of their GPUs or their constraints. A *tie*
is a set of units that must, or should, lie in few domains. Every strategy and constraint ends up as these.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rlplacement.api.spec import Levels
from rlplacement.planner.inputs.footprint import Member
from rlplacement.planner.inputs.history import NOWHERE
from rlplacement.planner.inputs.request import Request
from rlplacement.planner.inputs.supply import GPU, Resource
from rlplacement.planner.inputs.union_find import leaders
from rlplacement.planner.problem.rules import Kind, Rules

# Counts are packed into one integer for each unit, which is far quicker than a tuple of them.
_FIELD_BITS = 32

Preferences = Literal["required", "preferred", "ignored"]


class Tie(NamedTuple):
    units: Sequence[int]
    # The depth at which it would rather be in one domain; 0 for none.
    preferred: int = 0
    # A replica pays for every domain that it spans.
    replica: bool = False


class Claim(NamedTuple):
    """A unit is part of this replica under this spread."""

    spread: int
    replica: int


class Home(NamedTuple):
    """Where some of a unit's ranks are in the previous plan."""

    host: int
    # The healthy group that is rebuilt if the unit goes elsewhere, or NOWHERE.
    group: int
    ranks: int


@dataclass(frozen=True)
class _Together:
    """One constraint of one member, as runs of spots."""

    runs: Sequence[Sequence[int]]
    required: int
    preferred: int
    near: bool = False


class Units:
    """`preferences` says how to take the preferred levels of segments, replicas and `near`."""

    def __init__(self, request: Request, preferences: Preferences) -> None:
        self.request = request
        self.rules = Rules(request)
        constraints = [each for member in request.members.values() for each in self._constraints(member)]
        self.has_preferences = any(each.preferred > each.required for each in constraints)
        if preferences == "required":
            constraints = [replace(each, required=max(each.required, each.preferred)) for each in constraints]
        if preferences != "preferred":
            constraints = [replace(each, preferred=0) for each in constraints]
        self.of_spot, self.count = self._join_spots(constraints)
        self.of_worker = {
            name: [self.of_spot[spot] for spot in member.first_spots]
            for name, member in request.members.items()
        }
        self.kinds = self._kinds()
        # The ties that must hold, by depth.
        self.required: dict[int, list[Sequence[int]]] = {}
        self.ties: list[Tie] = []
        # A preferred `near`, as (worker's unit, peer's unit).
        self.near: list[Tie] = []
        for constraint in constraints:
            self._add_ties(constraint)
        for member in request.members.values():
            if member.component.workers > 1:
                replicas = self._several(list(member.runs(member.component.workers)))
                self.ties += [Tie(units, replica=True) for units in replicas]
        self.claims = self._claims()
        self.homes = self._homes()

    def _constraints(self, member: Member) -> Iterator[_Together]:
        component, depth = member.component, self.request.depth
        sized: list[tuple[int, Levels]] = [(segment.size, segment) for segment in component.segments]
        sized += [(component.workers, component.topology)] if component.topology else []
        for size, levels in sized:
            if size > 1:
                yield _Together(list(member.runs(size)), depth(levels.required), depth(levels.preferred))
        if near := component.near:
            spots = self.request.members[near.component].first_spots
            peers = [spots[peer] for peer in self.request.peers[member.name]]
            pairs = list(zip(member.first_spots, peers, strict=True))
            yield _Together(pairs, depth(near.required), depth(near.preferred), near=True)

    def _pool_hosts(self) -> Iterator[tuple[str, list[int]]]:
        for pool in self.request.spec.pools:
            if pool.gpus_per_host:
                hosts: dict[int, list[int]] = {}
                for gpu, spot in self.request.footprint.pools.get(pool.name, {}).items():
                    hosts.setdefault(gpu // pool.gpus_per_host, []).append(spot)
                yield from ((pool.name, spots) for spots in hosts.values())

    def _join_spots(self, constraints: Sequence[_Together]) -> tuple[list[int], int]:
        request = self.request
        joins = [run for each in constraints if each.required == request.tree.host_depth for run in each.runs]
        joins += [run for member in request.members.values() if member.width > 1 for run in member.runs(1)]
        joins += [spots for _, spots in self._pool_hosts()]
        leader = leaders(len(request.footprint.is_gpu), joins)
        numbers = {spot: number for number, spot in enumerate(dict.fromkeys(leader))}
        return [numbers[spot] for spot in leader], len(numbers)

    def _kinds(self) -> list[Kind]:
        gpus = zip(self.of_spot, self.request.footprint.is_gpu, strict=True)
        columns: dict[str | Resource, list[int]] = {GPU: [unit for unit, is_gpu in gpus if is_gpu]}
        columns.update(self.of_worker.items())
        for pool, spots in self._pool_hosts():
            columns.setdefault(Resource("pool", pool), []).append(self.of_spot[spots[0]])
        packed = [0] * self.count
        for field, units in enumerate(columns.values()):
            one = 1 << field * _FIELD_BITS
            for unit in units:
                packed[unit] += one
        kinds = {}
        for value in dict.fromkeys(packed):
            counts = {key: (value >> at * _FIELD_BITS) % 2**_FIELD_BITS for at, key in enumerate(columns)}
            kinds[value] = self.rules.kind(counts)
        return [kinds[value] for value in packed]

    def _several(self, runs: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """The units of each run that has more than one."""
        unit_of = self.of_spot.__getitem__
        sets = (dict.fromkeys(map(unit_of, run)) for run in runs)
        return [tuple(units) for units in sets if len(units) > 1]

    def _add_ties(self, constraint: _Together) -> None:
        if constraint.required == self.request.tree.host_depth:
            return
        runs = self._several(constraint.runs)
        if constraint.required:
            self.required.setdefault(constraint.required, []).extend(runs)
        if constraint.preferred > constraint.required:
            (self.near if constraint.near else self.ties).extend(
                Tie(units, constraint.preferred) for units in runs
            )

    def _claims(self) -> list[tuple[Claim, ...]]:
        claims: list[tuple[Claim, ...]] = [()] * self.count
        for index, spread in enumerate(self.rules.spreads):
            workers = self.request.members[spread.member].component.workers
            units = self.of_worker[spread.member]
            for unit, replica in dict.fromkeys((unit, at // workers) for at, unit in enumerate(units)):
                claims[unit] += (Claim(index, replica),)
        return claims

    def _homes(self) -> list[tuple[Home, ...]]:
        homes: list[tuple[Home, ...]] = [()] * self.count
        if history := self.request.history:
            ranks = Counter(
                (unit, host, group if group in history.keepable else NOWHERE)
                for name, units in self.of_worker.items()
                for unit, host, group in zip(units, history.homes[name], history.groups[name], strict=True)
                if host != NOWHERE
            )
            for (unit, host, group), count in ranks.items():
                homes[unit] += (Home(host, group, count),)
        return homes

    def hosts_of_workers(self, hosts: Sequence[int]) -> dict[str, list[int]]:
        """From the host of each unit."""
        return {name: [hosts[unit] for unit in units] for name, units in self.of_worker.items()}
