"""Plans a given set of replicas. Their numbers may have gaps."""

from collections.abc import Iterable
from dataclasses import replace

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import planning
from rlplacement.planner.assembly.writing import planned_component
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.pools import PoolUsage, pool_of
from rlplacement.planner.inputs.replica_counts import with_replicas
from rlplacement.planner.outcome import Previous, Refusal, Replica
from rlplacement.planner.replicas.unusable_hosts import inventories_to_try
from rlplacement.topology.inventory import Inventory

# Where several plans are tried, each gets this share of what is left of the budget.
SHARE_OF_BUDGET = 0.4


def replicas_in(spec: PlacementSpec, plan: Plan) -> set[Replica]:
    names = {each.name for each in spec.components if not each.per_host_of}
    return {
        (each.name, number)
        for each in plan.components
        if each.name in names
        for number in each.replica_numbers
    }


def plan_replicas(
    spec: PlacementSpec,
    replicas: Iterable[Replica],
    inventory: Inventory,
    previous: Previous | None,
    budget: Budget,
) -> Plan | Refusal:
    """Plans exactly these replicas. Those of the previous plan that are not among them are given up."""
    fixed, before = with_only(spec, replicas, previous)
    if fixed is None:
        return Refusal("the job cannot run without the replicas that would be left out.", proved=True)
    inventories = inventories_to_try(inventory, before)
    for hosts in inventories:
        share = budget if hosts is inventories[-1] else budget.part(SHARE_OF_BUDGET)
        if isinstance(outcome := planning.plan(fixed, hosts, before, share), Plan):
            break
    else:
        return outcome
    planned = {each.name: each for each in outcome.components}
    components = (
        planned.get(each.name) or planned_component(each, PoolUsage(pool_of(spec, each)), ())
        for each in spec.components
    )
    return replace(outcome, components=tuple(components))


def with_only(
    spec: PlacementSpec, replicas: Iterable[Replica], previous: Previous | None
) -> tuple[PlacementSpec | None, Previous | None]:
    """Returns the spec and the previous plan with which the planner places exactly these replicas."""
    numbers: dict[str, list[int]] = {each.name: [] for each in spec.components if not each.per_host_of}
    for name, number in sorted(replicas):
        numbers[name].append(number)
    fixed = with_replicas(spec, {name: len(own) for name, own in numbers.items()})
    return fixed, previous and replace(previous, replicas=numbers)
