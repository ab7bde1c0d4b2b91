"""Restates the job as units to place, and same-domain constraints between them.

A unit is a set of workers that must share a host, because of their GPUs or their constraints. A same-domain
constraint is a set of units that must, or should, share a domain at some wider level.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from operator import sub
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.inputs.bulk import Numbers, is_first
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.history import ABSENT, WorkerHosts
from rlplacement.planner.inputs.overlaps import as_pairs, lowest_connected
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.inputs.resources import GPU, Resource
from rlplacement.planner.limits import MAX_UNIT_TYPES, TooManyUnitTypes
from rlplacement.planner.problem.rules import Rules, UnitType
from rlplacement.topology.gpu_kinds import GpuKinds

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
    """One constraint of one component, with a row for each set of bundle ids that it keeps together."""

    bundle_sets: Numbers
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
        lowest = self._join_bundles(constraints)
        # These give the unit of each bundle id, and of each worker by component name.
        self.of_bundle = np.cumsum(lowest == np.arange(len(lowest)))[lowest] - 1
        self.of_worker = {
            name: self.of_bundle[each.first_bundles] for name, each in request.components.items()
        }
        self.count = int(self.of_bundle.max()) + 1
        self.types, self.type_counts, changes = self._types()
        # Numbers the runs of consecutive units that have the same type.
        self.run_of = changes.cumsum()
        # The replicas of most components are copies of the first, whose constraints then stand for all.
        # `copies` counts them, by the first unit of the first.
        self.is_original, self.copies = np.ones(self.count, bool), dict[int, int]()
        for name in filter(self._has_copies, request.components):
            replicas = self.of_worker[name].reshape(request.components[name].spec.replicas, -1)
            self.is_original[replicas[0, -1] + 1 : replicas[-1, -1] + 1] = False
            self.copies[int(replicas[0, 0])] = len(replicas)
        # For each depth, rows of units that must share a domain there.
        self.required: dict[int, list[Numbers]] = {}
        self.optional: list[SameDomain] = []
        # Each of these is a preferred `near`, with the worker's unit first and its peer's unit second.
        self.near: list[SameDomain] = []
        for constraint in constraints:
            self._add_constraint(constraint)
        for component in request.components.values():
            replicas = _as_sets(self._unit_rows(component.rows(component.spec.workers)))
            self.optional += [SameDomain(units, 0, True) for units in replicas]
        self.replica_ids = self.by_unit(dict.fromkeys(self._replica_ids()))
        history = request.history
        self.has_old_hosts = bool(history and any((each != ABSENT).any() for each in history.hosts.values()))

    def by_unit(self, pairs: Iterable[tuple[int, _T]]) -> list[tuple[_T, ...]]:
        """Collects (unit, value) pairs into the values of each unit."""
        values: dict[int, list[_T]] = {}
        for unit, value in pairs:
            values.setdefault(unit, []).append(value)
        return [tuple(values.get(unit, ())) for unit in range(self.count)] if values else [()] * self.count

    def hosts_of_workers(self, hosts: Numbers) -> WorkerHosts:
        return {name: hosts[units] for name, units in self.of_worker.items()}

    def hosts_of_units(self, worker_hosts: WorkerHosts) -> Numbers:
        hosts = np.full(self.count, ABSENT)
        for name, units in self.of_worker.items():
            hosts[units] = worker_hosts[name]
        return hosts

    def _spec_constraints(self) -> Iterator[_SpecConstraint]:
        components, depth = self.request.components, self.request.tree.depth_of
        for name, component in components.items():
            for size, _, levels in rank_constraints(component.spec):
                if size > 1:
                    yield _SpecConstraint(
                        component.rows(size), depth(levels.required), depth(levels.preferred)
                    )
            if near := component.spec.near:
                peers = components[near.component].rows(1)[self.request.peers[name], 0]
                pairs = np.column_stack([component.rows(1)[:, 0], peers])
                yield _SpecConstraint(pairs, depth(near.required), depth(near.preferred), near=True)
        ties: dict[int, list[Sequence[int]]] = {}
        first_bundles = {name: component.first_bundles for name, component in components.items()}
        for at, workers in self.request.ties:
            ties.setdefault(at, []).append([first_bundles[name][position] for name, position in workers])
        yield from (_SpecConstraint(as_pairs(sets), at, 0) for at, sets in ties.items())

    def _pool_hosts(self) -> Iterator[tuple[str, list[int]]]:
        """Yields the bundle ids on each host of each pool that has `gpusPerHost`."""
        for pool in self.request.spec.pools:
            if pool.gpus_per_host:
                hosts: dict[int, list[int]] = {}
                for gpu, bundle in self.request.table.gpus_of(pool.name).items():
                    hosts.setdefault(gpu // pool.gpus_per_host, []).append(bundle)
                yield from ((pool.name, bundles) for bundles in hosts.values())

    def _join_bundles(self, constraints: Sequence[_SpecConstraint]) -> Numbers:
        request, host_depth = self.request, self.request.tree.host_depth
        joins = [each.bundle_sets for each in constraints if each.required == host_depth]
        joins += [each.rows(1) for each in request.components.values()]
        return lowest_connected(
            len(request.table.is_gpu), [*joins, as_pairs(ids for _, ids in self._pool_hosts())]
        )

    def _types(self) -> tuple[list[UnitType], dict[UnitType, int], NDArray[np.bool_]]:
        """Returns the type of each unit, the number of units of each type, and where the type changes."""
        columns: dict[str | Resource | GpuKinds, list[Numbers]] = {
            n: [at] for n, at in self.of_worker.items()
        }
        columns[GPU] = [self.of_bundle[self.request.table.is_gpu]]
        for pool, bundles in self._pool_hosts():
            columns.setdefault(Resource("pool", pool), []).append(self.of_bundle[bundles[:1]])
        for name, kinds in self.request.kinds.items():
            for kind, units in zip(kinds, self.of_worker[name].reshape(len(kinds) or 1, -1), strict=False):
                columns.setdefault(kind, []).append(units)
        columns.pop(GpuKinds(), None)
        # Most units are like the one before them, so only the first of each run is looked at.
        counts = {key: np.bincount(np.concatenate(own), minlength=self.count) for key, own in columns.items()}
        changes = reduce(np.logical_or, map(is_first, counts.values()))
        starts = changes.nonzero()[0].tolist()
        runs = list(zip(*(each[starts].tolist() for each in counts.values()), strict=True))
        if len(set(runs)) > MAX_UNIT_TYPES:
            raise TooManyUnitTypes(len(set(runs)))
        known = {
            run: self.rules.unit_type(dict(zip(counts, run, strict=True))) for run in dict.fromkeys(runs)
        }
        types, totals = [], dict.fromkeys(known.values(), 0)
        for run, length in zip(runs, map(sub, [*starts[1:], self.count], starts), strict=True):
            types += [known[run]] * length
            totals[known[run]] += length
        return types, totals, changes

    def _has_copies(self, name: str) -> bool:
        """Whether the component has its units to itself, and all of its replicas are cut into them alike."""
        request, units, spec = self.request, self.of_worker[name], self.request.components[name].spec
        is_peer = any(
            each.near and name in (each.name, each.near.component) for each in request.spec.components
        )
        size, *others = self.types[units[0]].workers.values()
        if request.ties or is_peer or others or self.run_of[units[0]] != self.run_of[units[-1]]:
            return False
        nests = not spec.workers % size and not any(n.size % size and size % n.size for n in spec.segments)
        return nests and np.array_equal(units, np.arange(units[0], units[-1] + 1).repeat(size))

    def _unit_rows(self, bundle_sets: Numbers) -> Numbers:
        """Maps rows of bundles to rows of units. A row of one unit is dropped, as it cannot be split."""
        rows = self.of_bundle[bundle_sets[self.is_original[self.of_bundle[bundle_sets[:, 0]]]]]
        return rows[(rows != rows[:, :1]).any(axis=1)]  # type: ignore[no-any-return]

    def _add_constraint(self, constraint: _SpecConstraint) -> None:
        if len(rows := self._unit_rows(constraint.bundle_sets)) and constraint.required:
            self.required.setdefault(constraint.required, []).append(rows)
        if constraint.preferred > constraint.required:
            optional = self.near if constraint.near else self.optional
            optional += [SameDomain(units, constraint.preferred) for units in _as_sets(rows)]

    def _replica_ids(self) -> Iterator[tuple[int, ReplicaId]]:
        for index, spread in enumerate(self.rules.spreads):
            workers = self.request.components[spread.component].spec.workers
            for position, unit in enumerate(self.of_worker[spread.component].tolist()):
                yield unit, ReplicaId(index, position // workers)

    @cached_property
    def old_ranks(self) -> list[Numbers]:
        """For each rank on a live host, these have its unit, that host, and its group if healthy."""
        if not (history := self.request.history):
            return [np.arange(0)] * 3
        columns = self.of_worker, history.hosts, history.groups
        units, hosts, groups = (np.concatenate(list(each.values())) for each in columns)
        groups[history.keepable.take(groups) == 0], is_live = ABSENT, hosts != ABSENT
        return [each[is_live] for each in (units, hosts, groups)]

    @cached_property
    def old_hosts(self) -> list[tuple[OldHost, ...]]:
        ranks = Counter(zip(*(each.tolist() for each in self.old_ranks), strict=True))
        return self.by_unit(
            (unit, OldHost(host, group, count)) for (unit, host, group), count in ranks.items()
        )


def _as_sets(rows: Numbers) -> list[Sequence[int]]:
    """Consecutive units make a range, whose size costs nothing."""
    if (np.diff(rows) >> 1).any():
        return [tuple(dict.fromkeys(row)) for row in rows.tolist()]
    return list(map(range, rows[:, 0].tolist(), (rows[:, -1] + 1).tolist()))
