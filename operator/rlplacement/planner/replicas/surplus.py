"""Places the replicas that a job needs, leaves its spare hosts, and then adds as much surplus as fits."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.replicas import in_repair_order
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import planning
from rlplacement.planner.budget import Budget, first_passing
from rlplacement.planner.inputs.replica_counts import at_wanted_size
from rlplacement.planner.inputs.request import InventoryWithTrees
from rlplacement.planner.outcome import Previous, Refusal, Replica
from rlplacement.planner.refusal.explanation import explained
from rlplacement.planner.replicas.numbering import (
    SHARE_OF_BUDGET,
    plan_replicas,
    replicas_in,
    with_only,
)
from rlplacement.planner.replicas.room import ReplicaStates, RoomCount
from rlplacement.planner.replicas.spares import without_spares
from rlplacement.planner.replicas.unusable_hosts import inventories_to_try
from rlplacement.planner.validation import validate
from rlplacement.topology.fabrics import in_domains_of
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

    Raises InvalidSpec if the spec contradicts itself. A refusal's remedies cost more plans, so a caller that
    will not show them turns `explain` off. One that plans several times for one answer shares a `budget`.
    """
    validate(spec, inventory.levels)
    budget = budget or Budget.for_job(at_wanted_size(spec), len(inventory.hosts))
    planned: Sequence[PlannedHost] = ()
    if previous and previous.repair:
        inventory, planned = in_domains_of(previous.plan, inventory), previous.plan.hosts
    inventory = InventoryWithTrees(inventory.levels, inventory.hosts, inventory.left_out, planned)
    if spec.can_start_smaller:
        outcome = _SurplusPlanner(spec, inventory, previous, budget).plan()
    elif previous or spec.scale:
        states = ReplicaStates(spec, inventory, previous)
        outcome = plan_replicas(spec, [*states.healthy, *states.to_mend], inventory, previous, budget)
    else:
        outcome = planning.plan(spec, inventory, None, budget)
    if isinstance(outcome, Refusal) and explain:
        fixed, before = needed_part(spec, inventory, previous)
        return explained(outcome, fixed, inventories_to_try(inventory, before)[-1], before, budget)
    return outcome


def needed_part(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None
) -> tuple[PlacementSpec, Previous | None]:
    """The job without its surplus replicas, as `planning` takes it. A refusal is about this part."""
    fixed, before = with_only(spec, ReplicaStates(spec, inventory, previous).needed, previous)
    assert fixed is not None, "validation rules out a job that needs no replica"
    return fixed, before


class _SurplusPlanner:
    def __init__(
        self, spec: PlacementSpec, inventory: Inventory, previous: Previous | None, budget: Budget
    ) -> None:
        self._spec, self._inventory, self._previous = spec, inventory, previous
        self._states, self._budget = ReplicaStates(spec, inventory, previous), budget
        self._broken = previous.broken if previous else frozenset()
        # An edit had better use spares, or else give up surplus, than rebuild a healthy group.
        self._untouched = previous and replace(previous, repair=True)

    def plan(self) -> Plan | Refusal:
        spec, states, previous = self._spec, self._states, self._previous
        beside_spares = without_spares(spec, self._inventory, previous.plan if previous else None)
        count = RoomCount(spec, beside_spares, previous.plan if previous else None)
        surplus = [*states.broken_surplus, *states.new_surplus]
        everyone = [*states.healthy, *states.to_mend, *surplus]
        whole = None
        if surplus and count.may_fit(everyone, self._broken):
            whole = self._attempt(everyone, beside_spares, self._untouched)
            if isinstance(whole, Plan) and not whole.broken_preferences:
                return whole
        plan = self._place_what_is_needed(beside_spares, count)
        if isinstance(plan, Refusal) or (not surplus and replicas_in(spec, plan).issuperset(everyone)):
            return plan
        if spec.repair.spare_hosts_per:
            # A broken surplus replica may take the spares of its own domain, and a new one none.
            in_use = {host.name for host in plan.hosts} | {host.name for host in beside_spares.hosts}
            hosts = tuple(host for host in self._inventory.hosts if host.name in in_use)
            plan = self._add(plan, states.broken_surplus, replace(self._inventory, hosts=hosts))
        more = [*states.broken_surplus, *states.healthy, *states.new_surplus]
        grown = self._add(plan, more, without_spares(spec, self._inventory, plan))
        if isinstance(whole, Plan) and len(whole.broken_preferences) <= len(grown.broken_preferences):
            return whole
        return replace(self._plan_again_with_more(grown, beside_spares, count), optimal=False)

    def _place_what_is_needed(self, beside_spares: Inventory, count: RoomCount) -> Plan | Refusal:
        states, previous, untouched = self._states, self._previous, self._untouched
        surplus, replicas = states.surplus_to_give_up, {*states.healthy, *states.to_mend}

        def plan_without(given_up: Collection[Replica], before: Previous | None) -> Plan | Refusal:
            return self._attempt(replicas.difference(given_up), self._inventory, before)

        def may_fit_without(given_up: Collection[Replica]) -> bool:
            return count.may_fit(replicas.difference(given_up), self._broken)

        # The spares of other domains come last in a repair, as there may be no room to make them up.
        if beside_spares is not self._inventory:
            if may_fit_without(()) and isinstance(
                outcome := self._attempt(replicas, beside_spares, untouched), Plan
            ):
                return outcome
            count = RoomCount(self._spec, self._inventory, previous.plan if previous else None)
        if surplus or previous == untouched:
            outcome = states.give_up_fewest(surplus, partial(plan_without, before=untouched), may_fit_without)
            if isinstance(outcome, Plan) or previous == untouched:
                return outcome
        return states.give_up_fewest(surplus, partial(plan_without, before=previous), lambda _: True)

    def _add(self, plan: Plan, more: Sequence[Replica], inventory: Inventory) -> Plan:
        """Adds as many of the replicas as fit with no change to any group of the plan."""
        for component in self._spec.components:
            placed = replicas_in(self._spec, plan)
            if own := [each for each in more if each[0] == component.name and each not in placed]:
                attempt = partial(self._attempt, inventory=inventory, previous=Previous(plan, repair=True))
                plan = (
                    _with_most(placed, own, attempt, RoomCount(self._spec, inventory, plan).may_fit) or plan
                )
        return plan

    def _plan_again_with_more(self, plan: Plan, inventory: Inventory, count: RoomCount) -> Plan:
        """The best plan for some of the replicas can leave gaps that are of no use to the others."""
        states, untouched = self._states, self._untouched

        def attempt(replicas: Collection[Replica]) -> Plan | Refusal:
            outcome, allowed = self._attempt(replicas, inventory, untouched), len(plan.broken_preferences)
            worse = isinstance(outcome, Plan) and len(outcome.broken_preferences) > allowed
            return Refusal("", proved=False) if worse else outcome

        for component in in_repair_order(self._spec):
            placed = replicas_in(self._spec, plan)
            own = (
                each for each in (*states.broken_surplus, *states.new_surplus) if each[0] == component.name
            )
            more = [each for each in own if each not in placed]
            plan = _with_most(placed, more, attempt, partial(count.may_fit, broken=self._broken)) or plan
        return plan

    def _attempt(
        self, replicas: Collection[Replica], inventory: Inventory, previous: Previous | None
    ) -> Plan | Refusal:
        return plan_replicas(self._spec, replicas, inventory, previous, self._budget.part(SHARE_OF_BUDGET))


def _with_most(
    placed: Collection[Replica],
    more: Sequence[Replica],
    attempt: Callable[[Collection[Replica]], Plan | Refusal],
    may_fit: Callable[[Collection[Replica]], bool],
) -> Plan | None:
    """The plan with the most replicas from the front of `more`. Usually all that may fit do, or none."""

    @cache
    def with_first(number: int) -> Plan | None:
        outcome = attempt([*placed, *more[:number]])
        return outcome if isinstance(outcome, Plan) else None

    most = first_passing(0, len(more), lambda at: not may_fit([*placed, *more[: at + 1]]), Budget(1))
    if not most or with_first(most) or not with_first(1):
        return with_first(most) if most else None
    return with_first(bisect_left(range(1, most), True, key=lambda number: not with_first(number)))
