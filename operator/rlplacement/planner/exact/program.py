"""An integer program, solved with HiGHS.

HiGHS runs on one thread and is limited by counted steps, so its answer depends on the input alone.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from rlplacement.planner.budget import Budget

if TYPE_CHECKING:
    import highspy

# A linear expression is a list of (variable, coefficient) pairs, in which a variable may repeat.
Terms = list[tuple[int, int]]

# Objectives are whole numbers, so a gap below 1 is closed.
_OPTIONS: dict[str, bool | int | float | str] = {
    "output_flag": False,
    "threads": 1,
    # Nothing can interrupt presolve, and it can take half a minute over one long row.
    "presolve": "off",
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 0.99,
    # These run searches of their own, outside the limit on nodes.
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_pscost_minreliable": 2,
}


class TooLarge(Exception):
    """The program would have more variables than its budget allows."""


class Solution(NamedTuple):
    values: Sequence[int] | None
    # Whether the values are proved the best or, if there are none, proved not to exist.
    proved: bool


def new_solver() -> "highspy.Highs":
    # Most plans need no solver, and nor do the webhook and the drivers, which import the planner too.
    import highspy

    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, setting in _OPTIONS.items():
        solver.setOptionValue(option, setting)
    return solver


def times(terms: Iterable[tuple[int, int]], factor: int) -> Terms:
    return [(variable, coefficient * factor) for variable, coefficient in terms]


def value_of(terms: Terms, values: Sequence[int]) -> int:
    return sum(values[variable] * coefficient for variable, coefficient in terms)


def _collect(terms: Terms) -> dict[int, int]:
    total: dict[int, int] = {}
    for variable, coefficient in terms:
        total[variable] = total.get(variable, 0) + coefficient
    return {variable: coefficient for variable, coefficient in total.items() if coefficient}


class _Row(NamedTuple):
    coefficients: dict[int, int]
    least: float
    most: float


class Program:
    def __init__(self, most_variables: float) -> None:
        self._most_variables = most_variables
        self._upper: list[int] = []
        self._rows: list[_Row] = []
        self.one = self.variable(1)
        self.equal([(self.one, 1)], 1)

    @property
    def size(self) -> int:
        return len(self._upper)

    def variable(self, most: int) -> int:
        """Adds a variable that takes a whole number from 0 to `most`."""
        if len(self._upper) >= self._most_variables:
            raise TooLarge
        self._upper.append(most)
        return len(self._upper) - 1

    def constant(self, value: int) -> Terms:
        return [(self.one, value)]

    def most_of(self, terms: Terms) -> int:
        return sum(self._upper[variable] * max(0, coefficient) for variable, coefficient in terms)

    def at_most(self, terms: Terms, most: int) -> None:
        if self.most_of(terms) > most:
            self._rows.append(_Row(_collect(terms), -math.inf, most))

    def at_least(self, terms: Terms, least: int) -> None:
        self.at_most(times(terms, -1), -least)

    def equal(self, terms: Terms, value: int) -> None:
        self._rows.append(_Row(_collect(terms), value, value))

    def minimize(self, objective: Terms, below: int | None, branches: int, budget: Budget) -> Solution:
        import highspy

        rows = self._rows + ([] if below is None else [_Row(_collect(objective), -math.inf, below - 1)])
        costs = _collect(objective)
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = self.size, len(rows)
        model.col_cost_ = [float(costs.get(variable, 0)) for variable in range(self.size)]
        model.col_lower_, model.col_upper_ = [0.0] * self.size, list(map(float, self._upper))
        model.integrality_ = [highspy.HighsVarType.kInteger] * self.size
        model.row_lower_, model.row_upper_ = [row.least for row in rows], [row.most for row in rows]
        model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        model.a_matrix_.start_ = [0, *accumulate(len(row.coefficients) for row in rows)]
        model.a_matrix_.index_ = [variable for row in rows for variable in row.coefficients]
        model.a_matrix_.value_ = [float(value) for row in rows for value in row.coefficients.values()]
        solver = new_solver()
        solver.setOptionValue("mip_max_nodes", branches)
        solver.passModel(model)
        coefficients = solver.getNumNz()

        def count_step(event: highspy.HighsCallbackEvent) -> None:
            # Before it branches, a step of HiGHS is a whole round of cuts or a heuristic.
            budget.charge(
                150 + coefficients // 2 if event.data_out.mip_node_count else 1_500 + 3 * coefficients
            )
            event.interrupt(budget.is_spent)

        budget.charge(500 + 4 * coefficients)
        at_start = budget.left
        solver.cbMipInterrupt.subscribe(count_step)
        solver.run()
        status, info = solver.getModelStatus(), solver.getInfo()
        # Simplex iterations are known only now. Where they were many, they are the better measure.
        simplex_work = info.simplex_iteration_count * (100 + coefficients // 64)
        budget.charge(max(0, simplex_work - (at_start - budget.left)))
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return Solution(None, status == highspy.HighsModelStatus.kInfeasible)
        values = [round(value) for value in solver.getSolution().col_value]
        # The solver allows a small tolerance, so its rounded values could overfill a host.
        if not all(row.least <= value_of(list(row.coefficients.items()), values) <= row.most for row in rows):
            return Solution(None, False)
        return Solution(values, status == highspy.HighsModelStatus.kOptimal)
