"""Finds the cheapest assignment of workers to hosts: greedily first, then by costlier means if need be."""

from typing import NamedTuple

from rlplacement.planner.budget import Budget
from rlplacement.planner.exact.stages import solve_exactly
from rlplacement.planner.greedy.attempts import Attempts
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.patterns.pieces import bin_depth
from rlplacement.planner.patterns.solver import pack_closer, pack_job, pack_rest
from rlplacement.planner.problem.bounds import Problem, fewest_by_capacity, unavoidably_broken
from rlplacement.planner.problem.cost import BROKEN, REBUILT, Assignment
from rlplacement.planner.problem.units import Preferences
from rlplacement.planner.rank_order import sort_mixed_replicas

# With preferences, this is the share for the search that takes them as required.
_STRICT_SHARE = 0.6


class SearchResult(NamedTuple):
    assignment: Assignment | None
    # Whether the assignment is proved the cheapest or, if there is none, proved not to exist.
    proved: bool
    # For each level, a lower bound on the domains that any assignment spans.
    fewest_domains: list[int]


def search(request: PlanRequest, budget: Budget) -> SearchResult:
    """Returns the cheapest assignment found, and whether it is proved optimal, or proved not to exist.

    The proof is withdrawn where it does not cover the choices that `near` and `perHostOf` leave open.
    """
    assignment, proved, fewest = _search(request, budget)
    if not request.peer_choice_is_irrelevant:
        fewest = fewest_by_capacity(request)[1:]
        proved = _is_best_without_near(request, assignment, fewest, budget)
    # The cost leaves out `perHostOf` replicas, which is harmless only if there could not be fewer of them.
    if assignment and (least := fewest_target_hosts(request)):
        proved &= all(used <= least.get(name, used) for name, used in assignment.host_counts().items())
    return SearchResult(assignment, proved, fewest)


def fewest_target_hosts(request: PlanRequest) -> dict[str, int]:
    """Returns a lower bound on the hosts of each component that is the target of a `perHostOf`."""
    return {each.target: fewest_by_capacity(request, each.target)[-1] for each in request.table.per_host}


def find_any(request: PlanRequest, budget: Budget) -> tuple[Assignment | None, bool]:
    """Looks briefly for any assignment. If it finds none, the flag says whether none exists."""
    problem = _problem(request, "ignored", budget)
    if not problem.may_fit:
        return None, True
    attempts = Attempts(problem)
    if found := attempts.first(budget.part(0.1)):
        return found, False
    return _pack(problem, attempts, None, budget)


def _problem(request: PlanRequest, preferences: Preferences, budget: Budget) -> Problem:
    problem = Problem(request, preferences)
    units = problem.units
    sets = (
        len(units.optional)
        + len(units.near)
        + sum(len(rows) for own in units.required.values() for rows in own)
    )
    columns = len(request.tree.hosts) * (2 + len(problem.shapes))
    budget.charge(
        500 + 3 * max(len(units.of_bundle), sum(map(len, units.of_worker.values()))) + 8 * sets + columns
    )
    return problem


def _search(request: PlanRequest, budget: Budget) -> SearchResult:
    # Most jobs can keep every preference, and taking them as required makes a far smaller problem.
    strict = _problem(request, "required", budget)
    if not strict.units.has_preferences:
        return _cheapest(strict, None, budget)
    found = _cheapest(strict, None, budget.part(_STRICT_SHARE))
    # If this assignment moves and breaks nothing avoidable, one that breaks a preference cannot beat it.
    if found.assignment and found.assignment.cost[: BROKEN + 1] == (0, 0, unavoidably_broken(request)):
        return found._replace(fewest_domains=fewest_by_capacity(request)[1:])
    return _cheapest(_problem(request, "preferred", budget), found.assignment, budget)


def _cheapest(problem: Problem, known: Assignment | None, budget: Budget) -> SearchResult:
    if not problem.may_fit:
        return SearchResult(None, True, problem.job_domains[1:])
    attempts = Attempts(problem)
    best = _better(known, attempts.best(budget))
    if best is None or best.cost[REBUILT]:
        best, is_impossible = _pack(problem, attempts, best, budget)
        if is_impossible:
            return SearchResult(None, True, problem.job_domains[1:])
    elif _may_pack_closer(problem, best):
        best = _better(best, pack_closer(problem, best, budget.part(0.5)))
    proved = bool(best and problem.at_bound(best.cost))
    if not proved:
        best, proved = solve_exactly(problem, best, budget)
    return SearchResult(
        best and sort_mixed_replicas(problem.constraints, best), proved, problem.job_domains[1:]
    )


def _better(*assignments: Assignment | None) -> Assignment | None:
    return min(filter(None, assignments), key=lambda each: each.key, default=None)


def _pack(
    problem: Problem, attempts: Attempts, best: Assignment | None, budget: Budget
) -> tuple[Assignment | None, bool]:
    """Packs by patterns: around the healthy groups if there are any, and else the whole job."""
    request = problem.request
    if problem.units.has_old_hosts and (start := attempts.with_healthy_groups(budget)):
        found = pack_rest(problem, *start, budget.part(0.5))
        best = _better(best, None if found and found.cost[REBUILT] and request.repair else found)
    if best or request.repair:
        return best, False
    size = len(request.tree.hosts)
    narrower = [
        scope for scope in attempts.scopes if len(scope) < size and request.preferred > request.required
    ]
    return pack_job(problem, narrower[:2], budget)


def _may_pack_closer(problem: Problem, best: Assignment) -> bool:
    """Patterns save racks by mixing replicas of unlike sizes. The greedy search is good with one size."""
    depth, children = bin_depth(problem), problem.constraints.top
    sizes = {shape.amount for shape in children if shape.required >= depth}
    if len(sizes) < 2 or depth == problem.tree.host_depth or problem.units.has_old_hosts:
        return False
    term = len(best.cost) - problem.tree.host_depth + depth - 1
    return best.cost[term] > problem.next_bound(best.cost[:term])


def _is_best_without_near(
    request: PlanRequest, assignment: Assignment | None, fewest: list[int], budget: Budget
) -> bool:
    """If the job could do no better with no `near` at all, no other choice of peers could help it."""
    # This is a second search, so it is spent only on a first plan that looks optimal.
    is_plain = not (request.history or request.ties or request.kinds)
    if assignment is None or not is_plain or list(assignment.cost[-len(fewest) :]) != fewest:
        return False
    components = tuple(each.model_copy(update={"near": None}) for each in request.spec.components)
    spec = request.spec.model_copy(update={"components": components})
    best, proved, _ = _search(PlanRequest(spec, request.tree, None), budget)
    return proved and best is not None and best.cost == assignment.cost
