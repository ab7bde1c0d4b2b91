"""Minimises the terms of the cost in order, and holds each at its value while it minimises the next."""

from typing import NamedTuple

from rlplacement.planner.budget import Budget
from rlplacement.planner.exact.formulation import Formulation
from rlplacement.planner.exact.program import Program, Terms, TooLarge
from rlplacement.planner.problem.bounds import Problem
from rlplacement.planner.problem.cost import MOVED, REBUILT, Assignment
from rlplacement.planner.rank_order import sort_and_evaluate

# This is an assignment and whether it is proved the cheapest, or None and whether none is proved to exist.
_Result = tuple[Assignment | None, bool]


class _Effort(NamedTuple):
    # For one term, this limits the branch-and-bound nodes times the square of the variables.
    branches: int
    # This is the share of the plan's budget for all terms together. No term is begun once it is spent.
    share: float


# On a cluster of up to this many hosts a proof is nearly always in reach, and worth the whole budget.
_SMALL_CLUSTER = 48
_THOROUGH = _Effort(branches=3 * 10**8, share=1)
_BRIEF = _Effort(branches=3 * 10**7, share=0.4)
_MOST_VARIABLES = 3_600
_MOST_UNITS = 4_096
# The tightest fit comes last in the cost, so it is sought only if the other terms took little work.
_WORK_BEFORE_SLACK = 300_000
_BRANCHES_FOR_SLACK = 10


class _Solver:
    def __init__(self, problem: Problem, zero_terms: int, effort: _Effort, budget: Budget) -> None:
        # A host needs two variables at least, unless a previous plan keeps the units off it.
        too_wide = not problem.units.has_old_hosts and 2 * problem.eligible_hosts > _MOST_VARIABLES
        if too_wide or budget.is_spent or problem.units.count > _MOST_UNITS:
            raise TooLarge
        self._problem, self._program = problem, Program(_MOST_VARIABLES)
        self._formulation = Formulation(self._program, problem, zero_terms)
        self._branches = max(1, effort.branches // self._program.size**2)
        self._budget = budget.part(effort.share)
        self._at_start = self._budget.left

    def solve(self, objective: Terms, below: int | None, branches: int | None = None) -> _Result:
        if self._budget.is_spent:
            return None, False
        values, proved = self._program.minimize(objective, below, branches or self._branches, self._budget)
        if values is None:
            return None, proved
        return sort_and_evaluate(self._problem.constraints, self._formulation.unit_hosts(values)), proved

    def improve(self, known: Assignment | None) -> _Result:
        best, proved = (known, True) if known else self.solve([], None)
        if best is None:
            return None, proved
        proved = True
        for term, objective in enumerate(self._formulation.objectives):
            if best.cost[term] > (least := self._problem.next_bound(best.cost[:term])):
                self._program.at_least(objective, least)
                better, is_least = self.solve(objective, best.cost[term])
                best, proved = better or best, proved and is_least
            self._program.at_most(objective, best.cost[term])
        if best is not known and self._at_start - self._budget.left < _WORK_BEFORE_SLACK:
            # The greedy search seeks the tightest fit by itself, but the solver must be asked to.
            tighter = self.solve(self._formulation.slack(), None, _BRANCHES_FOR_SLACK)[0]
            best = tighter if tighter and tighter.key < best.key else best
        return best, proved


def solve_exactly(problem: Problem, best: Assignment | None, budget: Budget) -> _Result:
    """Looks for the cheapest assignment, starting from the `best` one known."""
    zero_terms = int(problem.request.repair)
    if best and not best.cost[REBUILT]:
        zero_terms = 1 if best.cost[MOVED] else 2
    effort = _THOROUGH if problem.eligible_hosts <= _SMALL_CLUSTER else _BRIEF
    try:
        return _Solver(problem, zero_terms, effort, budget).improve(best)
    except TooLarge:
        return best, False
