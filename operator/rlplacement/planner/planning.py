"""The planner's entry point, which turns a spec and an inventory into a verified plan or a refusal."""

from collections.abc import Hashable
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import ray_default
from rlplacement.planner.assembly.writing import PlanWriter
from rlplacement.planner.budget import Budget
from rlplacement.planner.checker import violations
from rlplacement.planner.checker.columns import numbered
from rlplacement.planner.inputs.bulk import Numbers, distinct
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.inputs.replica_counts import tied_replicas
from rlplacement.planner.inputs.request import PlanRequest, usable_tree
from rlplacement.planner.inputs.spacing import range_choices
from rlplacement.planner.like_gpus import across_makers, search_on_like_gpus
from rlplacement.planner.limits import TooManyUnitTypes, exceeded_limit
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.problem.bounds import fewest_by_capacity
from rlplacement.planner.problem.cost import Assignment
from rlplacement.planner.refusal.counting import Counting
from rlplacement.planner.refusal.explanation import explained
from rlplacement.planner.refusal.remedies import fits
from rlplacement.planner.refusal.shortage import Shortages
from rlplacement.planner.search import SearchResult, fewest_target_hosts
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Inventory


def plan(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, budget: Budget
) -> Plan | Refusal:
    """Returns the best plan found, or a refusal that may be brief. Raises InvalidSpec for a bad spec."""
    validate(spec, inventory.levels)
    if spec.strategy == "RayDefault":
        outcome = _plan_ray_default(spec, inventory, previous, budget)
    else:
        outcome = _plan(spec, inventory, previous, spec, budget)
    if isinstance(outcome, Plan) and (problems := violations(spec, inventory, outcome, previous)):
        raise AssertionError(f"the planner made an invalid plan: {'; '.join(problems[:3])}")
    return outcome


def has_plan(spec: PlacementSpec, inventory: Inventory, previous: Previous | None, budget: Budget) -> bool:
    """Says whether a brief search finds any plan. It spends no work on making that a good one."""
    if spec.strategy == "RayDefault":
        return isinstance(plan(spec, inventory, previous, budget), Plan)
    tree = usable_tree(spec, inventory)
    return not Counting(tree, budget).too_few(spec) and fits(spec, tree, previous, budget)[0]


def _plan(
    spec: PlacementSpec,
    inventory: Inventory,
    previous: Previous | None,
    original: PlacementSpec,
    budget: Budget,
) -> Plan | Refusal:
    """`original` is the spec as the user wrote it. Under RayDefault, `spec` is only a part of it."""
    tree = usable_tree(spec, inventory)
    # These two checks come first because PlanRequest allocates memory for each GPU of the job.
    if Counting(tree, budget).too_few(spec):
        return Refusal("", proved=True)
    if excess := exceeded_limit(original, {}):
        return Refusal(f"{excess}.", proved=True)
    try:
        request, (assignment, proved, fewest) = _search_ranges(spec, tree, previous, budget)
    except TooManyUnitTypes as error:
        return Refusal(str(error), proved=False)
    if assignment is None:
        return Refusal("", proved)
    if reason := across_makers(request, assignment):
        return Refusal(reason, proved=False, is_brief=True)
    # No `perHostOf` worker has been created yet, and only now is their number known.
    if excess := exceeded_limit(original, assignment.host_counts()):
        return Refusal(f"{excess}.", proved=bool(exceeded_limit(original, fewest_target_hosts(request))))
    result = (writer := PlanWriter(request, assignment)).write(optimal=proved, fewest_domains=fewest)
    if changed := _changed_healthy_group(request, previous, result, assignment, writer.is_intact):
        return Refusal(
            f"the healthy group {changed} cannot stay as it is, because one of its hosts is gone or the spec "
            "has changed, and a repair rebuilds only broken groups.",
            proved=False,
        )
    return result


def _search_ranges(
    spec: PlacementSpec, tree: DomainTree, previous: Previous | None, budget: Budget
) -> tuple[PlanRequest, SearchResult]:
    """Searches each choice of ranges, and returns the best. A replan keeps its ranges if it can."""
    choices, results = range_choices(spec, previous), []
    for position, choice in enumerate(choices):
        request = PlanRequest(choice, tree, previous)
        found = search_on_like_gpus(request, budget if position == len(choices) - 1 else budget.part(0.5))
        if choice is spec:
            return request, found
        results.append((request, SearchResult(found.assignment, False, fewest_by_capacity(request)[1:])))
        if previous and found.assignment:
            break

    def order(result: tuple[PlanRequest, SearchResult]) -> tuple[object, ...]:
        found = result[1].assignment
        return (0, found.cost) if found else (1,)

    return min(results, key=order)


def _changed_healthy_group(
    request: PlanRequest,
    previous: Previous | None,
    result: Plan,
    assignment: Assignment,
    is_intact: NDArray[np.bool_],
) -> str | None:
    """A group of only `perHostOf` workers does not count, because it must go when its target moves."""
    if not (previous and previous.repair and request.history):
        return None
    needed = distinct(np.concatenate(list(request.history.groups.values())))
    # Only ties between replicas can change a group whose own workers stay as they are.
    suspects = needed if tied_replicas(request.spec) else needed[~is_intact[needed]]
    keys = [previous.plan.groups[at].key for at in suspects.tolist() if at != ABSENT]
    if previous.broken.issuperset(keys):
        return None
    known: dict[Hashable, int] = {}

    def contents(of: Plan, numbers: Numbers) -> dict[str, bytes]:
        (hosts, _), (at, gpus), *amounts = of.bundles.columns
        fields = [(at, list(map(len, gpus or ()))), *amounts]
        rows = np.column_stack(
            [numbers[hosts], *(numbered(own or (), known)[codes] for codes, own in fields)]
        )
        ends = pairwise(accumulate((len(group.bundles) for group in of.groups), initial=0))
        return {key: rows[slice(*own)].tobytes() for (key, _), own in zip(of.groups, ends, strict=True)}

    old = contents(previous.plan, request.history.host_numbers)
    new = contents(result, assignment.used_hosts())
    return next((key for key in keys if key not in previous.broken and old[key] != new.get(key)), None)


def _plan_ray_default(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, budget: Budget
) -> Plan | Refusal:
    relaxed, hosts = ray_default.unconstrained(spec), ray_default.with_a_node_for_each_host(inventory)
    if Shortages(relaxed, usable_tree(spec, hosts)).find():
        return explained(Refusal("", proved=True), relaxed, hosts, None, budget, generated=True)
    if (buffers := ray_default.part_to_plan(relaxed)) is None:
        return ray_default.complete_plan(spec, inventory, None)
    outcome = _plan(buffers, hosts, previous and Previous(previous.plan), spec, budget)
    if isinstance(outcome, Refusal):
        return Refusal(explained(outcome, buffers, hosts, None, budget, generated=True).reason, proved=False)
    return ray_default.complete_plan(spec, inventory, outcome)
