"""Plans, reserves and releases from the driver, with the operator's own planner and script."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from rlplacement import planner
from rlplacement.api.parsing import dump_spec, parse_spec
from rlplacement.api.plan import Plan
from rlplacement.api.published import LOCAL_UID_PREFIX, Published
from rlplacement.api.spec import PlacementSpec
from rlplacement.client import ray_state
from rlplacement.client.errors import NotReady, PlacementError, Refused
from rlplacement.client.snapshot import Snapshot, owned_by_operator
from rlplacement.client.waiting import check
from rlplacement.planner import Previous
from rlplacement.reservation import orders, script
from rlplacement.reservation.orders import OrderResult
from rlplacement.topology.levels import Level
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.plain_hosts import levels_named, plain_hosts
from rlplacement.topology.ray_resources import free_inventory, has_unexplained_use
from rlplacement.topology.ray_state import Survey

_DEADLINE_SECONDS = 120
# Ray's count of free resources lags, so a refusal just after a release may not stand.
_SETTLE_SECONDS = 5
_ATTEMPTS = 3


def reserve(name: str, spec: PlacementSpec, level_names: Sequence[str]) -> None:
    """Makes the placement of this name match the spec, and keeps the groups of it that still do."""
    levels = levels_named(level_names)
    for _ in range(_ATTEMPTS):
        before = _own_published(name)
        unchanged = before is not None and before.spec == dump_spec(spec)
        found = check(name, before) if unchanged else None
        if isinstance(found, Snapshot) and found.plan.levels == tuple(level_names):
            return
        uid = before.uid if before else f"{LOCAL_UID_PREFIX}{uuid.uuid4().hex}"
        plan, hosts, survey = _survey_and_plan(name, uid, spec, levels, before)
        generation = (before.generation if before else 0) + (not unchanged)
        revision = (before.revision if before else 0) + 1
        heading = Published(
            name=name,
            uid=uid,
            sequence=(survey.sequence or 0) + 1,
            ready=True,
            reason="Reserved",
            observed_generation=generation,
        )
        order = orders.apply_order(
            heading,
            orders.pin_plan(plan, hosts, spec, generation=generation, revision=revision),
            hosts,
            create=_keys_to_create(plan, before),
            deadline=_DEADLINE_SECONDS,
            take_over=False,
        )
        applied = OrderResult.model_validate(script.run(order))
        if applied.outcome == "done":
            return
        if applied.outcome == "rolledBack":
            if before is None:
                release(uid)
            elif before.spec and not unchanged:
                # This publishes the old plan as Ready again, and remakes any group that had to make room.
                reserve(name, parse_spec(before.spec), level_names)
            raise NotReady(name, "Reserving", applied.describe_rollback())
    raise NotReady(name, "Reserving", "the nodes, or another driver, kept changing what was planned on")


def release(uid: str) -> None:
    script.run(orders.release_order([uid], deadline=_DEADLINE_SECONDS))


def _own_published(name: str) -> Published | None:
    published = ray_state.published(name)
    if owned_by_operator(published):
        raise PlacementError(
            f"placement {name!r} belongs to the operator: use connect, and edit it by kubectl"
        )
    return published if published and published.reason != "Released" else None


def _survey_and_plan(
    name: str, uid: str, spec: PlacementSpec, levels: Sequence[Level], before: Published | None
) -> tuple[Plan, list[LiveHost], Survey]:
    """Plans on what Ray has free now. Raises `Refused` if the spec does not fit."""
    settled = time.monotonic() + _SETTLE_SECONDS
    while True:
        survey = Survey.model_validate(script.run(orders.survey_order(name, uid, deadline=_DEADLINE_SECONDS)))
        hosts = plain_hosts(survey.nodes, levels)
        inventory = free_inventory(hosts, [level.name for level in levels], survey, uid)
        if len(inventory.hosts) == 1:
            # On a single machine, such as a laptop, the head has to take the workers.
            inventory = replace(inventory, hosts=(replace(inventory.hosts[0], head=False),))
        previous = None
        if before and before.plan and (old := Snapshot(before).plan).levels == inventory.levels:
            previous = Previous(old, broken=frozenset(before.groups) - _healthy_keys(before))
        outcome = planner.plan(spec, inventory, previous)
        if isinstance(outcome, Plan):
            return outcome, hosts, survey
        if time.monotonic() > settled or not has_unexplained_use(survey, ()):
            raise Refused(name, "DoesNotFit", outcome.reason)
        time.sleep(0.5)


def _healthy_keys(published: Published) -> set[str]:
    states = ray_state.group_states(published.groups.values())
    return {key for key, group_id in published.groups.items() if states[group_id].state == "CREATED"}


def _keys_to_create(plan: Plan, before: Published | None) -> set[str]:
    """Leaves out the groups that stay, because a rollback removes every group that was to be created."""
    if not before or not before.plan:
        return {group.key for group in plan.groups}

    def contents(of: Plan) -> dict[str, object]:
        return {
            group.key: [(of.hosts[bundle.host].name, *bundle[1:]) for bundle in group.bundles]
            for group in of.groups
        }

    healthy, old = _healthy_keys(before), contents(Snapshot(before).plan)
    return {key for key, bundles in contents(plan).items() if key not in healthy or old.get(key) != bundles}
