"""Restates the job as units to place, and same-domain constraints between them.

A unit is a set of workers that must share a host, because of their GPUs or their constraints. A same-domain
constraint is a set of units that must, or should, share a domain at some wider level.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import Literal, NamedTuple, TypeVar

from rlplacement.planner.inputs.bulk import assign, select
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.inputs.overlaps import merge_overlapping
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.inputs.resources import GPU, Resource
from rlplacement.planner.limits import MAX_UNIT_TYPES, TooManyUnitTypes
from rlplacement.planner.problem.rules import Rules, UnitType
from rlplacement.topology.gpu_kinds import GpuKinds

# A unit's counts are packed into one integer, which is far quicker than a tuple of them.
_FIELD_BITS = 32
_T = TypeVar("_T")

# This says how to treat the preferred levels of segments, replicas and `near`.
Preferences = Literal["required", "preferred", "ignored"]


class SameDomain(NamedTuple):
    """An optional same-domain constraint, which adds to the cost if it is broken."""

    units: Sequence[int]
    # The depth at which the units should share a domain; 0 for none.
    preferred: int = 0
    # A replica adds to the cost for every domain that it spans.
    is_replica: bool = False


class ReplicaId(NamedTuple):
    """Names one replica of a component with a spread, by the spread's position in `Rules.spreads`."""

    spread: int
    replica: int


class OldHost(NamedTuple):
    """The host that some of a unit's ranks have in the previous plan."""

    host: int
    # The healthy group that is rebuilt if the unit goes elsewhere, or ABSENT.
    group: int
    ranks: int


class _SpecConstraint(NamedTuple):
    """One constraint of one component, with each set of bundle ids that it keeps together."""

    bundle_sets: Sequence[Sequence[int]]
    required: int
    preferred: int
    near: bool = False


class Units:
    def __init__(self, request: PlanRequest, preferences: Preferences) -> None:
        self.request, self.rules = request, Rules(request)
        constraints = list(self._spec_constraints())
        self.has_preferences = any(each.preferred > each.required for each in constraints)
        if preferences == "required":
            constraints = [each._replace(required=max(each.required, each.preferred)) for each in constraints]
        if preferences != "preferred":
            constraints = [each._replace(preferred=0) for each in constraints]
        on_one_host = self._join_bundles(constraints)
        # If only neighbours are joined, a range of bundles is a range of units.
        self._keeps_order = all(isinstance(ids, range) for ids in on_one_host)
        # These give the unit of each bundle id, and of each worker by component name.
        self.of_bundle, self.count = _number_units(len(request.table.is_gpu), on_one_host)
        self.of_worker = {
            name: select(self.of_bundle, component.first_bundles)
            for name, component in request.components.items()
        }
        self.types = self._types()
        # For each depth, the sets of units that must share a domain there.
        self.required: dict[int, list[Sequence[int]]] = {}
        self.optional: list[SameDomain] = []
        # Each of these is a preferred `near`, with the worker's unit first and its peer's unit second.
        self.near: list[SameDomain] = []
        for constraint in constraints:
            self._add_constraint(constraint)
        for component in request.components.values():
            if component.spec.workers > 1:
                replicas = self._unit_sets(component.chunks(component.spec.workers))
                self.optional += [SameDomain(units, is_replica=True) for units in replicas]
        self.replica_ids = self.by_unit(dict.fromkeys(self._replica_ids()))
        self.old_hosts = self.by_unit(self._old_hosts())

    def by_unit(self, pairs: Iterable[tuple[int, _T]]) -> list[tuple[_T, ...]]:
        """Collects (unit, value) pairs into the values of each unit."""
        values: dict[int, list[_T]] = {}
        for unit, value in pairs:
            values.setdefault(unit, []).append(value)
        return [tuple(values.get(unit, ())) for unit in range(self.count)] if values else [()] * self.count

    def hosts_of_workers(self, unit_hosts: Sequence[int]) -> dict[str, list[int]]:
        return {name: [unit_hosts[unit] for unit in units] for name, units in self.of_worker.items()}

    def hosts_of_units(self, worker_hosts: Mapping[str, Sequence[int]]) -> list[int]:
        hosts = [ABSENT] * self.count
        for name, units in self.of_worker.items():
            for unit, host in zip(units, worker_hosts[name], strict=True):
                hosts[unit] = host
        return hosts

    def _spec_constraints(self) -> Iterator[_SpecConstraint]:
        components, depth = self.request.components, self.request.tree.depth_of
        for name, component in components.items():
            for size, _, levels in rank_constraints(component.spec):
                if size > 1:
                    chunks = list(component.chunks(size))
                    yield _SpecConstraint(chunks, depth(levels.required), depth(levels.preferred))
            if near := component.spec.near:
                theirs = components[near.component].first_bundles
                peers = [theirs[peer] for peer in self.request.peers[name]]
                pairs = list(zip(component.first_bundles, peers, strict=True))
                yield _SpecConstraint(pairs, depth(near.required), depth(near.preferred), near=True)
        ties: dict[int, list[Sequence[int]]] = {}
        first_bundles = {name: component.first_bundles for name, component in components.items()}
        for at, workers in self.request.ties:
            ties.setdefault(at, []).append([first_bundles[name][position] for name, position in workers])
        yield from (_SpecConstraint(sets, at, 0) for at, sets in ties.items())

    def _pool_hosts(self) -> Iterator[tuple[str, list[int]]]:
        """Yields the bundle ids on each host of each pool that has `gpusPerHost`."""
        for pool in self.request.spec.pools:
            if pool.gpus_per_host:
                hosts: dict[int, list[int]] = {}
                for gpu, bundle in self.request.table.gpus_of(pool.name).items():
                    hosts.setdefault(gpu // pool.gpus_per_host, []).append(bundle)
                yield from ((pool.name, bundles) for bundles in hosts.values())

    def _join_bundles(self, constraints: Sequence[_SpecConstraint]) -> list[Sequence[int]]:
        request, host_depth = self.request, self.request.tree.host_depth
        joins = [ids for each in constraints if each.required == host_depth for ids in each.bundle_sets]
        joins += [ids for each in request.components.values() if each.width > 1 for ids in each.chunks(1)]
        joins += [ids for _, ids in self._pool_hosts()]
        return merge_overlapping(joins)

    def _types(self) -> list[UnitType]:
        gpus = list(compress(self.of_bundle, self.request.table.is_gpu))
        columns: dict[str | Resource | GpuKinds, list[int]] = {GPU: gpus}
        columns.update(self.of_worker.items())
        for pool, bundles in self._pool_hosts():
            columns.setdefault(Resource("pool", pool), []).append(self.of_bundle[bundles[0]])
        for name, kinds in self.request.kinds.items():
            size = self.request.components[name].spec.workers
            for replica, kind in enumerate(kinds):
                if kind:
                    units = self.of_worker[name][replica * size : (replica + 1) * size]
                    columns.setdefault(kind, []).extend(units)
        packed = [0] * self.count
        for field, units in enumerate(columns.values()):
            one = 1 << field * _FIELD_BITS
            for unit in units:
                packed[unit] += one
        distinct, types = dict.fromkeys(packed), {}
        if len(distinct) > MAX_UNIT_TYPES:
            raise TooManyUnitTypes(len(distinct))
        for value in distinct:
            counts = {key: (value >> at * _FIELD_BITS) % 2**_FIELD_BITS for at, key in enumerate(columns)}
            types[value] = self.rules.unit_type(counts)
        return [types[value] for value in packed]

    def _unit_sets(self, bundle_sets: Iterable[Sequence[int]]) -> list[Sequence[int]]:
        """Maps sets of bundles to sets of units. A set of one unit is dropped, as it cannot be split."""
        of_bundle = self.of_bundle
        sets: list[Sequence[int]] = [
            range(of_bundle[ids.start], of_bundle[ids.stop - 1] + 1)
            if self._keeps_order and isinstance(ids, range)
            else tuple(dict.fromkeys(map(of_bundle.__getitem__, ids)))
            for ids in bundle_sets
        ]
        return [units for units in sets if len(units) > 1]

    def _add_constraint(self, constraint: _SpecConstraint) -> None:
        if constraint.required == self.request.tree.host_depth:
            return
        unit_sets = self._unit_sets(constraint.bundle_sets)
        if constraint.required:
            self.required.setdefault(constraint.required, []).extend(unit_sets)
        if constraint.preferred > constraint.required:
            optional = self.near if constraint.near else self.optional
            optional += [SameDomain(units, constraint.preferred) for units in unit_sets]

    def _replica_ids(self) -> Iterator[tuple[int, ReplicaId]]:
        for index, spread in enumerate(self.rules.spreads):
            workers = self.request.components[spread.component].spec.workers
            for position, unit in enumerate(self.of_worker[spread.component]):
                yield unit, ReplicaId(index, position // workers)

    def _old_hosts(self) -> Iterator[tuple[int, OldHost]]:
        if history := self.request.history:
            ranks = Counter(
                (unit, host, group if group in history.keepable else ABSENT)
                for name, units in self.of_worker.items()
                for unit, host, group in zip(units, history.hosts[name], history.groups[name], strict=True)
                if host != ABSENT
            )
            yield from ((unit, OldHost(host, group, count)) for (unit, host, group), count in ranks.items())


def _number_units(bundles: int, joined: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """Returns the unit of each bundle, and the number of units. They are in the order of their bundles."""
    starts_unit = [1] * bundles
    for ids in joined:
        for bundle in ids:
            starts_unit[bundle] = 0
        starts_unit[ids[0]] = 1
    unit_of = list(accumulate(starts_unit, initial=-1))[1:]
    # That is right for ranges already.
    for ids in joined:
        if not isinstance(ids, range):
            assign(unit_of, ids, [unit_of[ids[0]]] * len(ids))
    return unit_of, sum(starts_unit)
