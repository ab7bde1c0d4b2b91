"""Finds the cheapest assignment of workers to hosts: greedily first, then exactly if that may do better."""

from typing import NamedTuple

from rlplacement.planner.exact.stages import solve_briefly, solve_exactly
from rlplacement.planner.greedy.attempts import Attempts
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.problem.bounds import Problem, fewest_by_capacity, unavoidably_broken
from rlplacement.planner.problem.cost import BROKEN, Assignment
from rlplacement.planner.rank_order import sort_mixed_replicas


class SearchResult(NamedTuple):
    assignment: Assignment | None
    # Whether the assignment is proved the cheapest or, if there is none, proved not to exist.
    proved: bool
    # For each level, a lower bound on the domains that any assignment spans.
    fewest_domains: list[int]


def search(request: PlanRequest) -> SearchResult:
    """Returns the cheapest assignment found, and whether it is proved optimal, or proved not to exist.

    The proof is withdrawn where it does not cover the choices that `near` and `perHostOf` leave open.
    """
    assignment, proved, fewest = _search(request)
    if not request.peer_choice_is_irrelevant:
        fewest = fewest_by_capacity(request)[1:]
        proved = _is_best_without_near(request, assignment, fewest)
    # The cost leaves out `perHostOf` replicas, which is harmless only if there could not be fewer of them.
    if assignment and (least := fewest_target_hosts(request)):
        proved &= all(used <= least.get(name, used) for name, used in assignment.host_counts().items())
    return SearchResult(assignment, proved, fewest)


def fewest_target_hosts(request: PlanRequest) -> dict[str, int]:
    """Returns a lower bound on the hosts of each component that is the target of a `perHostOf`."""
    return {each.target: fewest_by_capacity(request, each.target)[-1] for each in request.table.per_host}


def find_any(request: PlanRequest) -> tuple[Assignment | None, bool]:
    """Looks briefly for any assignment. If it finds none, the flag says whether none exists."""
    problem = Problem(request, "ignored")
    if not problem.may_fit:
        return None, True
    found = Attempts(problem).first()
    return (found, False) if found else solve_briefly(problem)


def _search(request: PlanRequest) -> SearchResult:
    # Most jobs can keep every preference, and taking them as required makes a far smaller problem.
    strict = Problem(request, "required")
    found = _cheapest(strict, None)
    if not strict.units.has_preferences:
        return found
    # If this assignment moves and breaks nothing avoidable, one that breaks a preference cannot beat it.
    if found.assignment and found.assignment.cost[: BROKEN + 1] == (0, 0, unavoidably_broken(request)):
        return found._replace(fewest_domains=fewest_by_capacity(request)[1:])
    found = _cheapest(Problem(request, "preferred"), found.assignment)
    if found.assignment or found.proved:
        return found
    return SearchResult(*find_any(request), found.fewest_domains)


def _cheapest(problem: Problem, known: Assignment | None) -> SearchResult:
    fewest = problem.job_domains[1:]
    if not problem.may_fit:
        return SearchResult(None, True, fewest)
    best = min(filter(None, (known, Attempts(problem).best())), key=lambda each: each.key, default=None)
    proved = bool(best and problem.at_bound(best.cost))
    if not proved:
        best, proved = solve_exactly(problem, best)
    return SearchResult(best and sort_mixed_replicas(problem.constraints, best), proved, fewest)


def _is_best_without_near(request: PlanRequest, assignment: Assignment | None, fewest: list[int]) -> bool:
    """If the job could do no better with no `near` at all, no other choice of peers could help it."""
    # This is a second search, so it is spent only on a first plan that looks optimal.
    if assignment is None or request.history or list(assignment.cost[-len(fewest) :]) != fewest:
        return False
    components = tuple(each.model_copy(update={"near": None}) for each in request.spec.components)
    spec = request.spec.model_copy(update={"components": components})
    best, proved, _ = _search(PlanRequest(spec, request.tree, None))
    return proved and best is not None and best.cost == assignment.cost
