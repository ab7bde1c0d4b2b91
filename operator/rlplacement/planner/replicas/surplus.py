"""Places the replicas that a job needs, leaves its spare hosts, and then adds as much surplus as fits."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.summary import closest_domain
from rlplacement.planner import planning
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.inputs.replica_counts import at_wanted_size
from rlplacement.planner.outcome import Previous, Refusal
from rlplacement.planner.replicas.numbering import (
    SHARE_OF_BUDGET,
    Replica,
    plan_replicas,
    replicas_in,
    without_gaps,
)
from rlplacement.planner.replicas.room import ReplicaStates
from rlplacement.planner.replicas.spares import without_spares
from rlplacement.planner.validation import validate
from rlplacement.topology.inventory import Inventory


def plan(
    spec: PlacementSpec,
    inventory: Inventory,
    previous: Previous | None = None,
    *,
    explain: bool = True,
    budget: Budget | None = None,
) -> Plan | Refusal:
    """Returns the best plan found, or a refusal if the replicas that are needed do not fit.

    Raises InvalidSpec if the spec contradicts itself. `explain` and `budget` are as in `planning.plan`.
    """
    if previous is None and not (spec.scale or spec.can_start_smaller):
        return planning.plan(spec, inventory, explain=explain, budget=budget)
    validate(spec, inventory.levels)
    budget = budget or Budget.for_job(at_wanted_size(spec), len(inventory.hosts))
    states = ReplicaStates(spec, inventory, previous)
    if not spec.can_start_smaller:
        everyone = [*states.healthy, *states.to_mend]
        return plan_replicas(spec, everyone, inventory, previous, budget, explain=explain)
    outcome = _SurplusPlanner(spec, inventory, previous, states, budget).plan()
    if isinstance(outcome, Refusal) and explain:
        fixed, before = needed_part(spec, inventory, previous)
        return planning.explained(outcome, fixed, inventory, before, budget)
    return outcome


def needed_part(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None
) -> tuple[PlacementSpec, Previous | None]:
    """The job without its surplus replicas, as `planning` takes it. A refusal is about this part."""
    states = ReplicaStates(spec, inventory, previous)
    needed = {*states.healthy, *states.to_mend}.difference(states.surplus_to_give_up)
    fixed, before, _ = without_gaps(spec, needed, previous)
    assert fixed is not None, "validation rules out a job that needs no replica"
    return fixed, before


class _SurplusPlanner:
    def __init__(
        self,
        spec: PlacementSpec,
        inventory: Inventory,
        previous: Previous | None,
        states: ReplicaStates,
        budget: Budget,
    ) -> None:
        self._spec, self._inventory, self._previous = spec, inventory, previous
        self._states, self._budget = states, budget

    def plan(self) -> Plan | Refusal:
        spec, states = self._spec, self._states
        beside_spares = without_spares(spec, self._inventory, self._previous.plan if self._previous else None)
        whole = None
        if self._previous is None and states.new_surplus:
            whole = self._attempt([*states.to_mend, *states.new_surplus], beside_spares, None)
            if isinstance(whole, Plan) and not whole.broken_preferences:
                return whole
        plan = self._place_what_is_needed(beside_spares)
        if isinstance(plan, Refusal):
            return plan
        # A broken surplus replica may take the spares of its own domain, and a new one none.
        in_use = {host.name for host in plan.hosts} | {host.name for host in beside_spares.hosts}
        hosts = tuple(host for host in self._inventory.hosts if host.name in in_use)
        plan = self._add(plan, states.broken_surplus, replace(self._inventory, hosts=hosts))
        placed = replicas_in(spec, plan)
        wanted = [*states.healthy, *states.broken_surplus, *states.new_surplus]
        grown = self._add(
            plan, [each for each in wanted if each not in placed], without_spares(spec, self._inventory, plan)
        )
        if whole is None:
            return grown
        if isinstance(whole, Plan) and len(whole.broken_preferences) <= len(grown.broken_preferences):
            return whole
        return replace(self._plan_afresh_with_more(grown, beside_spares), optimal=False)

    def _place_what_is_needed(self, beside_spares: Inventory) -> Plan | Refusal:
        states, previous = self._states, self._previous
        surplus, replicas = states.surplus_to_give_up, {*states.healthy, *states.to_mend}

        def plan_without(given_up: Collection[Replica], before: Previous | None) -> Plan | Refusal:
            return self._attempt(replicas.difference(given_up), self._inventory, before)

        # The spares of other domains come last in a repair, as there may be no room to make them up.
        # An edit had better use spares, or else give up surplus, than rebuild a healthy group.
        untouched = previous and replace(previous, repair=True)
        outcome: Plan | Refusal | None = None
        if beside_spares is not self._inventory:
            outcome = self._attempt(replicas, beside_spares, untouched)
        if not isinstance(outcome, Plan) and surplus and previous != untouched:
            outcome = states.give_up_fewest(surplus, partial(plan_without, before=untouched))
        if isinstance(outcome, Plan):
            return outcome
        return states.give_up_fewest(surplus, partial(plan_without, before=previous))

    def _add(self, plan: Plan, more: Sequence[Replica], inventory: Inventory) -> Plan:
        """Adds as many of the replicas as fit with no change to any group of the plan."""
        for component in self._spec.components:
            own = [each for each in more if each[0] == component.name]
            if own and (own := own[: _most_by_counting(component, plan, inventory)]):
                attempt = partial(self._attempt, inventory=inventory, previous=Previous(plan, repair=True))
                plan = _with_most(replicas_in(self._spec, plan), own, attempt) or plan
        return plan

    def _plan_afresh_with_more(self, plan: Plan, inventory: Inventory) -> Plan:
        """The best plan for the needed replicas alone can leave gaps that are of no use to the others."""

        def attempt(replicas: Collection[Replica]) -> Plan | Refusal:
            outcome = self._attempt(replicas, inventory, None)
            worse = isinstance(outcome, Plan) and len(outcome.broken_preferences) > len(
                plan.broken_preferences
            )
            return Refusal("", proved=False) if worse else outcome

        for _, own in groupby(self._states.new_surplus, lambda each: each[0]):
            placed = replicas_in(self._spec, plan)
            plan = _with_most(placed, [each for each in own if each not in placed], attempt) or plan
        return plan

    def _attempt(
        self, replicas: Collection[Replica], inventory: Inventory, previous: Previous | None
    ) -> Plan | Refusal:
        return plan_replicas(self._spec, replicas, inventory, previous, self._budget.part(SHARE_OF_BUDGET))


def _with_most(
    placed: Collection[Replica],
    more: Sequence[Replica],
    attempt: Callable[[Collection[Replica]], Plan | Refusal],
) -> Plan | None:
    """The plan with the most replicas from the front of `more`. Usually all of them fit, or none."""

    @cache
    def with_first(number: int) -> Plan | None:
        outcome = attempt([*placed, *more[:number]])
        return outcome if isinstance(outcome, Plan) else None

    if not more or with_first(len(more)) or not with_first(1):
        return with_first(len(more)) if more else None
    return with_first(bisect_left(range(1, len(more)), True, key=lambda number: not with_first(number)))


def _most_by_counting(component: Component, plan: Plan, inventory: Inventory) -> int | None:
    """How many more replicas the free GPUs could hold at best, or None if GPUs set no limit."""
    if not component.resources.gpu:
        return None
    used = Counter[str]()
    for bundle in (bundle for group in plan.groups for bundle in group.bundles):
        used[plan.hosts[bundle.host].name] += len(bundle.gpus)
    level = component.topology and component.topology.required
    depth = (*inventory.levels, HOST_LEVEL).index(level) if level else None
    free = Counter[object]()
    for host in inventory.hosts:
        domain = None if depth is None else closest_domain(host.name, host.domains, depth)
        free[domain] += max(0, host.gpus - used[host.name])
    return sum(gpus // gpus_for(component, component.workers) for gpus in free.values())
