"""Settles the terms of the cost in order. Each is minimised, unless it is at its bound, and then held."""

from collections.abc import Sequence
from typing import NamedTuple

from rlplacement.planner.exact.formulation import Formulation
from rlplacement.planner.exact.program import Program, Terms, TooLarge
from rlplacement.planner.problem.bounds import Bounds
from rlplacement.planner.problem.cost import MOVED, REBUILT, Placement, judge
from rlplacement.planner.problem.nesting import Nesting
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order.alike_nests import sort_alike_nests


class _Effort(NamedTuple):
    variables: int
    # For one term: the nodes of the search, times the square of the variables.
    nodes: int
    # For all terms, in the unit of `Answer.work`. No term is begun past it.
    work: int


# On a small cluster a proof is nearly always in reach, and worth some seconds.
_SMALL_CLUSTER = 48
_THOROUGH = _Effort(variables=3_600, nodes=3 * 10**8, work=50_000)
_BRIEF = _Effort(variables=3_600, nodes=3 * 10**7, work=15_000)
_TRIAL = _Effort(variables=600, nodes=10**6, work=1)
_MOST_UNITS = 4_096
# The tightest fit comes last in the cost, so it is sought only where the rest came cheap.
_WORK_BEFORE_SLACK = 6_000
_NODES_FOR_SLACK = 10


class _Stages:
    def __init__(self, units: Units, nesting: Nesting, bounds: Bounds, settled: int, effort: _Effort) -> None:
        # A host needs two variables at least, unless a previous plan keeps the units off it.
        too_wide = not any(units.homes) and 2 * bounds.open_hosts > effort.variables
        if too_wide or units.count > _MOST_UNITS:
            raise TooLarge
        self._units, self._nesting, self._bounds = units, nesting, bounds
        self._program = Program(effort.variables)
        self._formulation = Formulation(self._program, units, nesting, bounds, settled)
        self._nodes = max(1, effort.nodes // self._program.size**2)
        self._work, self._most_work = 0, effort.work

    def solve(
        self, objective: Terms, below: int | None, nodes: int | None = None
    ) -> tuple[Placement | None, bool]:
        if self._work >= self._most_work:
            return None, False
        answer = self._program.minimize(objective, below, nodes or self._nodes)
        self._work += answer.work
        return None if answer.values is None else self._read(answer.values), answer.proved

    def _read(self, values: Sequence[int]) -> Placement:
        hosts = sort_alike_nests(self._units, self._nesting, self._formulation.hosts(values))
        return judge(self._units.request, self._units.hosts_of_workers(hosts))

    def improve(self, known: Placement | None) -> tuple[Placement | None, bool]:
        best, proved = (known, True) if known else self.solve([], None)
        if best is None:
            return None, proved
        proved = True
        for term, objective in enumerate(self._formulation.objectives):
            if best.cost[term] > (least := self._bounds.least(best.cost[:term])):
                self._program.at_least(objective, least)
                better, is_least = self.solve(objective, best.cost[term])
                best, proved = better or best, proved and is_least
            self._program.at_most(objective, best.cost[term])
        if best is not known and self._work < _WORK_BEFORE_SLACK:
            # The solver has no eye for the tightest fit unless it is asked.
            tighter = self.solve(self._formulation.slack(), None, _NODES_FOR_SLACK)[0]
            best = tighter if tighter and tighter.key < best.key else best
        return best, proved


def find_any(units: Units, nesting: Nesting, bounds: Bounds) -> tuple[Placement | None, bool]:
    """With little work: some placement or, if there is none, whether that is proved."""
    try:
        found, proved = _Stages(units, nesting, bounds, int(units.request.repair), _TRIAL).solve([], None)
    except TooLarge:
        return None, False
    return found, proved and found is None


def improve(
    units: Units, nesting: Nesting, bounds: Bounds, best: Placement | None
) -> tuple[Placement | None, bool]:
    """The best placement found, and whether it is proved the best, or proved that there is none."""
    settled = int(units.request.repair)
    if best and not best.cost[REBUILT]:
        settled = 1 if best.cost[MOVED] else 2
    effort = _THOROUGH if bounds.open_hosts <= _SMALL_CLUSTER else _BRIEF
    try:
        stages = _Stages(units, nesting, bounds, settled, effort)
    except TooLarge:
        return best, False
    return stages.improve(best)
