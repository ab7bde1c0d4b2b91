"""Plans a given set of replicas. Their numbers may have gaps, which the planner itself never sees."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.replicas import replicas_of
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import planning
from rlplacement.planner.assembly.writing import planned_component
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.pools import PoolUsage, pool_of
from rlplacement.planner.inputs.replica_counts import tied_replicas, with_replicas
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.replicas.unusable_hosts import inventories_to_try
from rlplacement.topology.inventory import Inventory

# Where several plans are tried, each gets this share of what is left of the budget.
SHARE_OF_BUDGET = 0.4

# A component's name, and the number of one of its replicas.
Replica = tuple[str, int]
# By component, the new number of each replica that stays. A component that is not listed stays as it is.
_Renumbering = Mapping[str, Mapping[int, int]]


def replicas_in(spec: PlacementSpec, plan: Plan) -> set[Replica]:
    names = {each.name for each in spec.components if not each.per_host_of}
    return {
        (each.name, number) for each in plan.components if each.name in names for number in replicas_of(each)
    }


def plan_replicas(
    spec: PlacementSpec,
    replicas: Iterable[Replica],
    inventory: Inventory,
    previous: Previous | None,
    budget: Budget,
    *,
    explain: bool = False,
) -> Plan | Refusal:
    """Plans exactly these replicas. Those of the previous plan that are not among them are given up."""
    fixed, before, order = without_gaps(spec, replicas, previous)
    if fixed is None:
        return Refusal("the job cannot run without the replicas that would be left out.", proved=True)
    *better, last = inventories_to_try(inventory, before)
    for each in better:
        outcome = planning.plan(fixed, each, before, explain=False, budget=budget.part(SHARE_OF_BUDGET))
        if isinstance(outcome, Plan):
            break
    else:
        outcome = planning.plan(fixed, last, before, explain=explain, budget=budget)
    if isinstance(outcome, Refusal):
        return outcome
    plan = _renumbered(outcome, {name: dict(enumerate(numbers)) for name, numbers in order.items()})
    if len(plan.components) == len(spec.components):
        return plan
    planned = {each.name: each for each in plan.components}
    components = (
        planned.get(each.name) or planned_component(each, PoolUsage(pool_of(spec, each)), [])
        for each in spec.components
    )
    return replace(plan, components=tuple(components))


def without_gaps(
    spec: PlacementSpec, replicas: Iterable[Replica], previous: Previous | None
) -> tuple[PlacementSpec | None, Previous | None, dict[str, list[int]]]:
    """Returns the spec and the previous plan as the planner takes them, and the real number of each replica.

    The planner matches old replicas to new ones by position, so those that stay must come first.
    """
    old = {each.name: replicas_of(each) for each in previous.plan.components} if previous else {}
    order: dict[str, list[int]] = {each.name: [] for each in spec.components if not each.per_host_of}
    for name, number in sorted(replicas, key=lambda each: (each[1] not in old.get(each[0], ()), each[1])):
        order[name].append(number)
    fixed = with_replicas(spec, {name: len(numbers) for name, numbers in order.items()})
    if previous is None:
        return fixed, None, order
    # Replicas that are tied together can only be dropped from the end, which the planner does by itself.
    tied = tied_replicas(spec)
    with_gaps = {name for name, numbers in old.items() if max(numbers, default=-1) >= len(numbers)}
    renumbering = {
        name: {number: position for position, number in enumerate(numbers)}
        for name, numbers in order.items()
        if name not in tied or name in with_gaps
    }
    keys = _new_keys(renumbering)
    staying = previous.broken & _keys_in_use(previous.plan, renumbering) if previous.broken else ()
    broken = frozenset(keys.get(key, key) for key in staying)
    return fixed, Previous(_renumbered(previous.plan, renumbering), broken, previous.repair), order


def _new_keys(renumbering: _Renumbering) -> dict[str, str]:
    return {
        f"{name}-{old}": f"{name}-{new}"
        for name, numbers in renumbering.items()
        for old, new in numbers.items()
    }


def _keys_in_use(plan: Plan, renumbering: _Renumbering) -> set[str]:
    """The keys of the groups that still have a worker afterwards."""
    return {
        plan.groups[worker.group].key
        for each in plan.components
        for worker in each.workers
        if worker.group is not None
        and (each.name not in renumbering or worker.replica in renumbering[each.name])
    }


def _renumbered(plan: Plan, renumbering: _Renumbering) -> Plan:
    """Replicas that get no new number are left out, with their groups."""
    changed = {
        each.name: renumbering[each.name]
        for each in plan.components
        if each.name in renumbering
        and any(renumbering[each.name].get(old) != old for old in replicas_of(each))
    }
    if not changed:
        return plan
    keys, in_use = _new_keys(changed), _keys_in_use(plan, changed)
    groups = [(position, group) for position, group in enumerate(plan.groups) if group.key in in_use]
    group_at: dict[int | None, int] = {old: new for new, (old, _) in enumerate(groups)}
    # For each component, the new position of each worker that stays, by its old position.
    worker_at = {each.name: _new_positions(each, changed.get(each.name)) for each in plan.components}

    def rewritten(component: PlannedComponent) -> PlannedComponent:
        numbers, peer_at = changed.get(component.name, {}), worker_at.get(component.peer_component or "", {})
        workers = (
            worker._replace(
                replica=numbers.get(worker.replica, worker.replica),
                group=group_at.get(worker.group),
                peers=tuple(sorted(peer_at[peer] for peer in worker.peers if peer in peer_at)),
            )
            for worker in map(component.workers.__getitem__, worker_at[component.name])
        )
        return replace(component, workers=tuple(workers))

    return replace(
        plan,
        groups=tuple(group._replace(key=keys.get(group.key, group.key)) for _, group in groups),
        components=tuple(map(rewritten, plan.components)),
    )


def _new_positions(component: PlannedComponent, numbers: Mapping[int, int] | None) -> dict[int, int]:
    workers = component.workers
    staying: Iterable[int] = range(len(workers))
    if numbers is not None:
        staying = sorted(
            (at for at in staying if workers[at].replica in numbers),
            key=lambda at: numbers[workers[at].replica],
        )
    return {old: new for new, old in enumerate(staying)}
