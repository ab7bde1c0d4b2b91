"""Packs the units that have no host yet, and turns the packing into an assignment."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.inputs.bulk import Numbers, distinct
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.patterns.blocks import pack_blocks
from rlplacement.planner.patterns.capacity import HostCapacity, PackingBuilder
from rlplacement.planner.patterns.packer import Packed, pack
from rlplacement.planner.patterns.packing import Packing, Solution
from rlplacement.planner.patterns.pieces import bin_depth, cut_job
from rlplacement.planner.patterns.placing import HostFiller, UnitsByType, units_in_bins
from rlplacement.planner.patterns.repacking import repack
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cluster_state import ClusterState
from rlplacement.planner.problem.cost import Assignment
from rlplacement.planner.problem.rules import UnitType
from rlplacement.planner.rank_order import sort_and_evaluate

# A bin whose hosts take longer than this to pack gets another pattern.
_WORK_FOR_A_BIN = 25_000
_WORK_FOR_A_QUICK_REPACK = 60_000


def pack_job(problem: Problem, scopes: Sequence[range], budget: Budget) -> tuple[Assignment | None, bool]:
    """Tries each of `scopes`, then all hosts. If it finds no assignment, the flag says that none exists."""
    with suppress(GaveUp):
        search = _PatternSearch(problem, ClusterState(problem.units), budget)
        for scope in scopes:
            if found := search.find(scope, budget.part(0.4))[0]:
                return found, False
        found, packed = search.find(problem.tree.all_hosts, budget)
        problem.raise_bound(search.depth, packed.fewest_bins)
        return found, packed.is_impossible
    return None, False


def pack_rest(
    problem: Problem, state: ClusterState, scope: Sequence[int], budget: Budget
) -> Assignment | None:
    """Each child of the constraint tree's root must have all of its units in `state`, or none."""
    with suppress(GaveUp):
        return _PatternSearch(problem, state, budget).find(scope, budget)[0]
    return None


def pack_closer(problem: Problem, best: Assignment, budget: Budget) -> Assignment | None:
    """Looks for an assignment in fewer bins, and in no other wider domains. It raises the problem's bound.

    A replica that spans several bins stays, since keeping it close counts for more than the job's bins.
    """
    tree, units, depth = problem.tree, problem.units, bin_depth(problem)
    hosts, state = units.hosts_of_units(best.hosts), ClusterState(units)
    bin_of = tree.domain_array[depth][hosts]
    with suppress(GaveUp):
        search, bins = _PatternSearch(problem, state, budget), distinct(bin_of).tolist()
        problem.raise_bound(depth, pack(search.packing, budget, fewer_than=0).fewest_bins)
        if len(bins) == problem.job_domains[depth]:
            return None
        for nodes in problem.constraints.top.values():
            for node in nodes[np.ptp(bin_of[nodes], axis=1) > 0]:
                state.put_fitting(node, hosts[node])
        if state.checkpoint():
            search = _PatternSearch(problem, state, budget)
        wider = distinct(tree.domain_array[depth - 1][hosts])
        scope = [host for domain in wider for host in tree.hosts_in(domain)]
        return search.find(scope, budget, fewer_than=sum(not state.placed[each] for each in bins))[0]
    return None


def _repack_or_start_over(packing: Packing, solution: Solution, budget: Budget) -> Solution | None:
    """Where racks are tied together, making up for a smaller pattern can take far longer than a new start."""
    with suppress(GaveUp):
        return repack(packing, solution, Budget(min(_WORK_FOR_A_QUICK_REPACK, budget.left), budget))
    afresh = pack_blocks(packing, budget.part(0.6))
    return repack(packing, min(solution, afresh or solution, key=packing.shortfall), budget)


class _PatternSearch:
    """Raises GaveUp if no unit is left to pack, or there are too many kinds of them."""

    def __init__(self, problem: Problem, state: ClusterState, budget: Budget) -> None:
        self._problem, self._state, self._budget, self.depth = problem, state, budget, bin_depth(problem)
        rest = {
            shape: own[state.host_of[own[:, 0]] == ABSENT] for shape, own in problem.constraints.top.items()
        }
        if not (units := [unit for own in rest.values() for unit in own.ravel().tolist()]):
            raise GaveUp
        budget.spend(len(units))
        self._hosts = HostCapacity(problem, state, units, budget)
        self._job = cut_job(rest, problem.request.required, self.depth)
        self._host_packings: dict[bytes, Solution | None] = {}
        self._build()

    def find(
        self, scope: Sequence[int], budget: Budget, fewer_than: int | None = None
    ) -> tuple[Assignment | None, Packed]:
        """Returns an assignment, and what is proved about any assignment in this scope."""
        inside = set(scope)
        bins = [at for at, hosts in enumerate(self._builder.bins) if hosts.start in inside]
        packing = self.packing.only_bins(bins)
        proved = pack(packing, budget, fewer_than)
        solution = proved.solution
        while solution:
            checkpoint, limits = self._state.checkpoint(), len(self._hosts.weights)
            if not (overfull := self._follow(solution)):
                return sort_and_evaluate(self._problem.constraints, self._state.host_of), proved
            self._state.roll_back(checkpoint)
            # The bins whose hosts could not take their pattern get a smaller one, and the others keep theirs.
            has_learned = len(self._hosts.weights) > limits
            if has_learned:
                self._build()
                packing = self.packing.only_bins(bins)
            else:
                packing = packing.without_pattern(overfull, solution.patterns)
            packing.trim(overfull, solution.patterns)
            may_start_over = has_learned and packing.has_wider_rules and fewer_than is None
            solution = (_repack_or_start_over if may_start_over else repack)(packing, solution, budget)
        return None, proved

    def _build(self) -> None:
        self._builder = PackingBuilder(self._problem, self._hosts, self._job, self.depth)
        unused = [not self._state.placed[each] for each in self._problem.tree.domains_at(self.depth)]
        self.packing = replace(self._builder.packing(), costs=np.array(unused, np.int64))

    def _follow(self, solution: Solution) -> list[int]:
        """Puts the units on hosts, and returns the bins whose hosts could not take theirs."""
        problem = self._problem
        self._budget.charge(1_000 + 2 * problem.units.count + 4 * len(problem.tree.hosts))
        filler = HostFiller(problem, self._state, self._pack_hosts)
        contents = zip(
            units_in_bins(problem, self._builder, self._job, solution), self._builder.bins, strict=True
        )
        return [at for at, (units, hosts) in enumerate(contents) if not filler.fill(units, hosts)]

    def _pack_hosts(self, units: UnitsByType, hosts: range) -> dict[UnitType, Numbers] | None:
        """The same problem once more, with the bin's hosts as bins and its units as pieces.

        Prices that prove it impossible are a limit that the packing of the bins did not know.
        """
        capacity = self._hosts
        present = [at for at, each in enumerate(capacity.types) if each in units]
        totals = np.array([len(units[capacity.types[at]]) for at in present])
        weights, room = capacity.weights[:, present], capacity.room[hosts.start : hosts.stop]
        key = np.concatenate(
            [[len(present)], present, totals, capacity.kind_of[hosts.start : hosts.stop]]
        ).tobytes()
        if key not in self._host_packings:
            self._budget.spend(2_000)
            sharing = capacity.sharing(self._problem.tree.host_depth)[:, present]
            packed = pack(
                Packing.plain(totals, weights, room, sharing),
                Budget(min(_WORK_FOR_A_BIN, self._budget.left), self._budget),
            )
            self._host_packings[key] = packed.solution
            if packed.prices is not None and len(sharing) == 1:
                prices = np.zeros(len(capacity.types), np.int64)
                prices[present] = packed.prices
                capacity.add_limit(prices)
        if (solution := self._host_packings[key]) is None:
            return None
        return {capacity.types[at]: own for at, own in zip(present, solution.patterns.T, strict=True)}
