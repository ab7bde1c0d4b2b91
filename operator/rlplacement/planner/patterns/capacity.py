"""States what each bin can hold as linear limits, and the rules of wider domains as rows.

A limit gives each type of unit a weight. Its room on a host is the most weight that the host can hold, and
its room in a bin is the sum of that over the bin's hosts. Any weights make a true limit; those here are the
ones that decide whether units fit in practice.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.knapsack import best_patterns
from rlplacement.planner.patterns.packing import Packing, SetCount, alike, most_weight
from rlplacement.planner.patterns.pieces import Part
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cluster_state import ClusterState
from rlplacement.planner.problem.rules import HostLimit

_MOST_KINDS = 96
# Larger demands, such as bytes of memory, are measured in coarser steps, so that no product overflows.
_LARGEST_DEMAND = 2**20
# The share of a host that a unit takes is counted in these steps, which most small numbers divide.
_HOST_SHARES = 720
# Limits are derived from this many of the commonest kinds of host, and from this many sizes of unit.
_COMMON_HOSTS = 4
_COMMON_SIZES = 8

# A kind of part, with the kinds of all the sets around it, the widest first.
Path = tuple[Hashable, ...]


class HostCapacity:
    """The limits over the `types` of these units, and their room on each host beside the units in `state`."""

    def __init__(self, problem: Problem, state: ClusterState, units: Sequence[int], budget: Budget) -> None:
        self._problem, self._state, types = problem, state, problem.units.types
        counts, examples = Counter(types[unit] for unit in units), {types[unit]: unit for unit in units}
        self.types = list(counts)
        if len(self.types) > _MOST_KINDS:
            raise GaveUp
        budget.spend(1_000 + len(problem.tree.hosts) * (2 + len(self.types) // 3))
        capacity = [problem.capacity[each] for each in counts]
        if len(units) < len(types):
            # This applies `maxHostsPer` by choosing hosts, so a bound that follows from it is no proof.
            capacity = [state.capacities(examples[each], problem.tree.all_hosts) for each in counts]
        most = np.minimum(np.array(capacity).T, list(counts.values())).astype(np.int64)
        self._demands, free = self._resources(most)
        self._kinds, self._budget = alike(most, free), budget
        first = [same[0] for same in self._kinds]
        self._most, self._free = most[first], free[first]
        self.kind_of = np.empty(len(most), np.int64)
        for kind, same in enumerate(self._kinds):
            self.kind_of[same] = kind
        common = [same[0] for same in sorted(self._kinds, key=len, reverse=True)[:_COMMON_HOSTS]]
        self.weights = np.array(list(dict.fromkeys(_useful_weights(self._demands, most, common))))
        self.room = self._room_for(self.weights)

    def add_limit(self, prices: Numbers) -> None:
        """Adds a limit whose weights are in proportion to these prices."""
        weights = (prices * _HOST_SHARES * 2 // prices.max() + 1) // 2
        weights = (weights // np.gcd.reduce(weights))[None, :]
        if not (self.weights == weights).all(axis=1).any():
            self.room = np.hstack([self.room, self._room_for(weights)])
            self.weights = np.vstack([self.weights, weights])

    def sharing(self, depth: int) -> Numbers:
        """Has a row for each exclusive pool and one for the rest, with the types allowed in its domain."""
        exclusions = self._problem.units.rules.exclusions
        pools = [at for at, each in enumerate(exclusions) if each.depth <= depth]
        rows = [
            [
                all(in_pool == (at == pool) for at, in_pool in each.exclusions if at in pools)
                for each in self.types
            ]
            for pool in (*pools, None)
        ]
        return np.array(rows, np.int64)

    def _room_for(self, weights: Numbers) -> Numbers:
        kinds, limits = len(self._kinds), len(weights)
        self._budget.spend(kinds * limits * len(self.types) // 8)
        most, free = (np.repeat(each, limits, axis=0) for each in (self._most, self._free))
        bounds = best_patterns(np.tile(weights, (kinds, 1)), most, self._demands, free, self._budget).bounds
        return bounds.reshape(kinds, limits)[self.kind_of]

    def _resources(self, most: Numbers) -> tuple[Numbers, Numbers]:
        """Returns the demands by resource and type, and what is free by host and resource."""
        rules, tree, demands, frees = self._problem.units.rules, self._problem.tree, [], []
        # A `perHostOf` replica is shared out over the most units of its target that any host could hold.
        targets = [
            max(1, int(most[:, [at in each.per_host for each in self.types]].sum(axis=1).max()))
            for at in range(len(rules.per_host_demands))
        ]
        for resource, free in enumerate(self._state.free):
            demand = [
                each.demand[resource]
                + sum(rules.per_host_demands[at][resource] // targets[at] for at in each.per_host)
                for each in self.types
            ]
            step = max(1, math.gcd(*demand), max(demand) // _LARGEST_DEMAND)
            demands.append([each // step for each in demand])
            frees.append(np.minimum(free // step, _LARGEST_DEMAND**2).tolist())
        for spread in rules.spreads:
            if spread.required and spread.depth == tree.host_depth:
                demands.append([each.workers.get(spread.component, 0) for each in self.types])
                frees.append([self._problem.request.components[spread.component].spec.workers] * len(most))
        return np.array(demands), _usable(np.array(demands), np.array(frees).T, most)


def _usable(demands: Numbers, free: Numbers, most: Numbers) -> Numbers:
    """Takes off what a host's other resources keep units from using, so that more hosts are alike."""
    bounds = [
        [most_weight(own, most, *other) for other in zip(demands, free.T, strict=True)] for own in demands
    ]
    usable: Numbers = np.minimum(free, np.array(bounds).min(axis=1).T)
    return usable


def _useful_weights(
    demands: Numbers, most: Numbers, common_hosts: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    weights = [*demands]
    # Counting whole multiples of a large unit shows that small leftovers cannot be added up to make one.
    weights += [own // size for own in demands for size in sorted(set(own.tolist()) - {0})[-_COMMON_SIZES:]]
    weights += [
        np.where(most[host] > 0, _HOST_SHARES // np.maximum(most[host], 1), 0) for host in common_hosts
    ]
    # Units that only some hosts can take must fit on those.
    eligible = np.unique(most > 0, axis=0)
    subsets = dict.fromkeys(tuple(~(eligible & ~own[:, None]).any(axis=0)) for own in eligible.T)
    weights += [own * subset for subset in subsets for own in weights[: len(demands)]]
    weights += [*np.eye(most.shape[1], dtype=np.int64)]
    for own in weights:
        if own.any():
            yield tuple((own // np.gcd.reduce(own)).tolist())


class PackingBuilder:
    """Numbers the job's pieces, rows and sets. The bins are the domains at `depth`, in the tree's order."""

    def __init__(self, problem: Problem, hosts: HostCapacity, job: Part, depth: int) -> None:
        self._problem, self._tree, self._hosts, self._depth = problem, problem.tree, hosts, depth
        self.bins = [self._tree.hosts_in(domain) for domain in self._tree.domains_at(depth)]
        self._starts = np.array([each.start for each in self.bins])
        self.pieces: dict[Path, Part] = {}
        self._totals: list[int] = []
        self._count_pieces(job, (), 1)
        counts = [Counter(problem.units.types[unit] for unit in each.units) for each in self.pieces.values()]
        # For each unit type and piece, the units of that type in it.
        self.contents = np.array([[own[each] for own in counts] for each in hosts.types])
        self._plain = self._plain_packing()
        self._demand: list[int] = []
        self._sizes: list[int] = []
        self._sets: list[SetCount] = []
        self._rows_of: list[Numbers] = []
        self._coefficients = list(np.eye(len(self.pieces), dtype=np.int64))
        # For each kind of set, the position of its first SetCount. One follows for each domain of its level.
        self.first_set_count: dict[Path, int] = {}
        self._add_rows(job, ())
        self._add_wide_limits()

    def packing(self) -> Packing:
        return replace(
            self._plain,
            coefficients=np.array(self._coefficients),
            rows_of=np.array(self._rows_of).T,
            demand=np.array(self._demand),
            sizes=np.array(self._sizes),
            sets=self._sets,
        )

    def domain_of_bins(self, depth: int) -> Numbers:
        """Numbers the domains at this depth from 0."""
        domains = self._tree.domain_array[depth][self._starts]
        return domains - domains[0]  # type: ignore[no-any-return]

    def _count_pieces(self, parent: Part, path: Path, copies: int) -> None:
        for kind, same in (parent.children or {}).items():
            if same[0].children:
                self._count_pieces(same[0], (*path, kind), copies * len(same))
            elif len(self.pieces) == _MOST_KINDS:
                raise GaveUp
            else:
                self.pieces[(*path, kind)] = same[0]
                self._totals.append(copies * len(same))

    def _plain_packing(self) -> Packing:
        weights, room = self._hosts.weights @ self.contents, np.add.reduceat(self._hosts.room, self._starts)
        for limit in self._problem.units.rules.host_limits:
            if limit.depth == self._depth and limit.pool is None:
                room = np.minimum(
                    room, np.array([self._on_best_hosts(own, limit) for own in self._hosts.room.T]).T
                )
        for depth, own, workers in self._spreads():
            if depth == self._depth:
                weights, room = np.vstack([weights, own]), np.hstack([room, np.full((len(room), 1), workers)])
        barred = (1 - self._hosts.sharing(self._depth)) @ self.contents
        return Packing.plain(np.array(self._totals), weights, room, (barred == 0).astype(np.int64))

    def _on_best_hosts(self, room: Numbers, limit: HostLimit) -> Numbers:
        return self._tree.sums_at(limit.depth, self._tree.only_largest(limit.depth, room, limit.hosts))

    def _spreads(self) -> Iterator[tuple[int, Numbers, int]]:
        """A domain holds at most one replica's workers. That is all of a spread if each replica is in one."""
        for spread in self._problem.units.rules.spreads:
            if spread.required:
                workers = np.array([each.workers.get(spread.component, 0) for each in self._hosts.types])
                replica = self._problem.request.components[spread.component].spec.workers
                yield spread.depth, workers @ self.contents, replica

    def _add_rows(self, parent: Part, path: Path) -> tuple[list[tuple[int, int]], Numbers]:
        """Adds the rows of a set's parts. Returns each part's first row and count, and the set's pieces."""
        domains, rows = self.domain_of_bins(parent.depth), []
        pieces = np.zeros(len(self.pieces), np.int64)
        for kind, same in (parent.children or {}).items():
            first, part, count = len(self._demand), same[0], int(domains[-1]) + 1
            self._demand += [0 if path else len(same)] * count
            self._sizes += [0] * count
            if part.children:
                inner, held = self._add_rows(part, (*path, kind))
                self._add_set_counts((*path, kind), part.depth, first + domains, inner, held)
            else:
                held = self._coefficients[len(self._rows_of)]
                self._rows_of.append(first + domains)
            self._sizes[first : first + count] = [int(held @ self._plain.sizes)] * count
            rows.append((first, len(same)))
            pieces += held * len(same)
        return rows, pieces

    def _add_set_counts(
        self, path: Path, depth: int, row_of_bin: Numbers, inner: Sequence[tuple[int, int]], pieces: Numbers
    ) -> None:
        starts = np.unique(self.domain_of_bins(depth), return_index=True)[1]
        offered = np.add.reduceat(np.hstack([self._plain.most, self._plain.room]), starts)
        needed = np.concatenate([pieces, self._plain.weights @ pieces])
        fitting = (offered[:, needed > 0] // needed[needed > 0]).min(axis=1)
        self.first_set_count[path] = len(self._sets)
        for domain, (row, most) in enumerate(zip(row_of_bin[starts].tolist(), fitting.tolist(), strict=True)):
            rows = (row, *(first + domain for first, _ in inner))
            self._sets.append(SetCount(rows, (1, *(-count for _, count in inner)), most))

    def _add_wide_limits(self) -> None:
        def add(depth: int, weights: Numbers, room: Numbers) -> None:
            self._rows_of.append(len(self._demand) + self.domain_of_bins(depth))
            self._coefficients.append(-weights)
            self._demand += (-room).tolist()
            self._sizes += [0] * len(room)

        for depth, weights, workers in self._spreads():
            if depth < self._depth:
                add(depth, weights, np.full(len(self._tree.domains_at(depth)), workers))
        for index, limit in enumerate(self._problem.units.rules.host_limits):
            if limit.depth < self._depth:
                # The first limit over unit types is the main resource.
                counted = self._hosts.weights[0] * [index in each.host_limits for each in self._hosts.types]
                add(limit.depth, counted @ self.contents, self._on_best_hosts(self._hosts.room[:, 0], limit))
