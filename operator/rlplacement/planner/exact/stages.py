"""Settles the terms of the cost in order. Each is minimised, unless it is at its bound, and then held."""

from collections.abc import Sequence

from rlplacement.planner.bounds import Bounds
from rlplacement.planner.cost import MOVED, REBUILT, Placement, judge
from rlplacement.planner.exact.formulation import Formulation
from rlplacement.planner.exact.program import Program, TooLarge
from rlplacement.planner.nesting import Nesting
from rlplacement.planner.tidying import tidy
from rlplacement.planner.units import Units

_MOST_UNITS = 4_096
_MOST_VARIABLES = 6_000
# In nodes of the search times variables, for one term.
_WORK = 2_000_000
_WORK_FOR_A_TRIAL = 50_000


class _Stages:
    def __init__(self, units: Units, nesting: Nesting, bounds: Bounds, settled: int) -> None:
        if units.count > _MOST_UNITS:
            raise TooLarge
        self._units, self._nesting = units, nesting
        self.program = Program(_MOST_VARIABLES)
        self.formulation = Formulation(self.program, units, nesting, bounds, settled)

    def read(self, values: Sequence[int]) -> Placement:
        hosts = tidy(self._units, self._nesting, self.formulation.hosts(values))
        return judge(self._units.request, self._units.hosts_of_workers(hosts))


def find_any(units: Units, nesting: Nesting, bounds: Bounds) -> tuple[Placement | None, bool]:
    """Some placement or, if there is none, whether that is proved."""
    try:
        stages = _Stages(units, nesting, bounds, int(units.request.repair))
    except TooLarge:
        return None, False
    answer = stages.program.minimize([], None, _WORK_FOR_A_TRIAL // stages.program.size)
    return (None, answer.proved) if answer.values is None else (stages.read(answer.values), False)


def improve(
    units: Units, nesting: Nesting, bounds: Bounds, best: Placement | None
) -> tuple[Placement | None, bool]:
    """The best placement found, and whether it is proved the best, or proved that there is none."""
    settled = int(units.request.repair)
    if best and not best.cost[REBUILT]:
        settled = 1 if best.cost[MOVED] else 2
    try:
        stages = _Stages(units, nesting, bounds, settled)
    except TooLarge:
        return best, False
    program, proved = stages.program, True
    for term, objective in enumerate(stages.formulation.objectives):
        if best is None and not objective:
            continue
        least = bounds.least(best.cost[:term]) if best else bounds.cost[term]
        if best is None or best.cost[term] > least:
            program.at_least(objective, least)
            answer = program.minimize(objective, best.cost[term] if best else None, _WORK // program.size)
            proved &= answer.proved
            best = best if answer.values is None else stages.read(answer.values)
        if best is None:
            return None, proved
        program.at_most(objective, best.cost[term])
    return best, proved
