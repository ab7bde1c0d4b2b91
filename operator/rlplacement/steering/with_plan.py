"""Sends a placement's gated pods to nodes on which a new plan fits: all of the pods, or none."""

from collections.abc import Sequence

from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner import Refusal
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.pods.planning import PodPlan
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.steering.batches import Batch, batches_without_plan, why_not_plan_yet
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.pod_planning import plan_on_pods
from rlplacement.steering.slot_lifecycle import MAX_RETRIES, mark_leaving
from rlplacement.steering.slots import placement_retry_key
from rlplacement.steering.snapshot import (
    ClusterEvent,
    ClusterSnapshot,
    SlotAssignment,
    WaitingPods,
    pods_of,
)
from rlplacement.steering.without_plan import send_without_plan

# Until a placement is reserved, pods that were sent no longer ago than this may be deleted to start over.
_START_OVER_SECONDS = 900


def send_with_plan(builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment]) -> None:
    snapshot = builder.snapshot
    planned = plan_on_pods(builder, placement, assignments)
    if isinstance(planned.outcome, Refusal) and snapshot.pods_to_evacuate(placement):
        planned = plan_on_pods(builder, placement, assignments, evacuate=False)
    if not planned.nodes and _move_idle_pods(builder, placement, assignments, planned):
        return
    if not isinstance(planned.outcome, Refusal):
        _send(builder, placement, assignments, planned)
    elif not _start_over(builder, placement, assignments):
        if snapshot.lacks_pods_despite_edit(placement):
            nodes = plan_on_pods(builder, placement, assignments, without_edit=True, explain=False).nodes
            builder.send([each for each in assignments if each.slot.id in nodes], nodes)
            assignments = [each for each in assignments if each.slot.id not in nodes]
        others = {
            name: each.reservation.summary.gpus
            for name, each in snapshot.placements.items()
            if each.reservation and name != placement
        }
        message = "; ".join(filter(None, [planned.outcome.reason, held_by_others(others)]))
        if assignments:
            builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(assignments)))


def send_for_pending_edits(builder: DecisionBuilder, batches: Sequence[Batch]) -> list[Batch]:
    """Sends replacements to where an edit that is not in force yet would fit, and returns the other batches.

    An edit never moves a running pod, so deleting pods is how users make room for one.
    """
    snapshot, left = builder.snapshot, list(batches)
    for name, placement in sorted(snapshot.placements.items()):
        own = [batch for batch in left if all(pod.steered_for == name for _, pod in batch.assignments)]
        edited = placement.reservation and not placement.up_to_date
        if edited and not all(batch.plan_for for batch in own) and not why_not_plan_yet(snapshot, name):
            assignments = [each for batch in own for each in batch.assignments]
            with builder.with_room_freed(assignments):
                planned = plan_on_pods(builder, name, assignments, explain=False)
                if not isinstance(planned.outcome, Refusal):
                    _send(builder, name, assignments, planned)
                    left = [batch for batch in left if batch not in own]
    return left


def _send(
    builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment], planned: PodPlan
) -> None:
    """Pods that could become a missing replica stay gated, as they could not move when room appears."""
    builder.send([each for each in assignments if each.slot.id in planned.nodes], planned.nodes)
    left = [each for each in assignments if each.slot.id not in planned.nodes]
    spec = builder.snapshot.placements[placement].spec
    assert isinstance(spec, PlacementSpec)
    lacking = {each.component for each in planned.shortfall.replicas} if planned.shortfall else set()
    smallest = min(
        (gpus_for(each, each.workers) for each in spec.components if each.name in lacking), default=0
    )
    if left and planned.shortfall:
        unused = [*left, *_idle_pods(builder.snapshot, placement)]
        if sum(builder.shapes[pod.uid].ray.gpus for _, pod in unused) >= smallest:
            message = f"there is no room for more: {planned.shortfall}"
            builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(left)))
            return
    for batch in batches_without_plan(builder.snapshot, left):
        send_without_plan(builder, batch)


def _idle_pods(snapshot: ClusterSnapshot, placement: str) -> list[SlotAssignment]:
    """The placement's idle pods. Those of sized groups are left out, since sizing removes them."""
    groups = (
        n for n, group in snapshot.groups.items() if group.steered_for == placement and not group.sized_by
    )
    return [
        SlotAssignment(slot, pod)
        for name in groups
        for replica in unplanned_replicas(snapshot, name)
        if is_idle(snapshot, replica)
        for pod in replica
        if (slot := snapshot.table.by_pod.get(pod.uid))
    ]


def _move_idle_pods(
    builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment], planned: PodPlan
) -> bool:
    """Replaces idle pods if a missing replica could then return, such as the survivors of that replica."""
    snapshot, state = builder.snapshot, builder.snapshot.placements[placement]
    if not (state.reservation and state.up_to_date and state.reservation.spec.repair.replan):
        return False
    if planned.is_complete or not (idle := _idle_pods(snapshot, placement)):
        return False
    with builder.with_room_freed(idle):
        moved = plan_on_pods(builder, placement, [*assignments, *idle], explain=False)
    taken = set(moved.nodes.values())
    in_the_way = [
        slot
        for slot, pod in idle
        if moved.nodes.get(slot.id) != pod.node and (slot.id in moved.nodes or pod.node in taken)
    ]
    if not (in_the_way and moved.is_better_than(planned)):
        for slot, pod in (each for each in (*assignments, *idle) if each.slot.id in moved.nodes):
            builder.capacity.give_back(moved.nodes[slot.id], builder.shapes[pod.uid].requests)
        return False
    builder.retry(mark_leaving(snapshot, in_the_way), ())
    message = f"replacing {counted(len(in_the_way), 'idle pod')}, so that {placement} gets what it lacks"
    builder.events.append(ClusterEvent("MovingPods", message))
    builder.waiting.append(WaitingPods("WaitingForPods", message, pods_of(assignments)))
    return True


def _start_over(builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment]) -> bool:
    """Deletes the pods that were sent earlier, if the job does not fit around them but would without them."""
    snapshot, key = builder.snapshot, placement_retry_key(placement)
    earlier = [
        SlotAssignment(slot, pod)
        for slot in snapshot.table.slots.values()
        if (pod := snapshot.occupant(slot)) and pod.steered_for == placement
    ]
    retries = snapshot.table.retries.get(key, 0)
    recent = retries or all(snapshot.now < each.slot.since + _START_OVER_SECONDS for each in earlier)
    replacing = any(each.slot.node for each in assignments)
    if not (earlier and recent and replacing) or snapshot.reservations or retries >= MAX_RETRIES:
        return False
    with builder.with_room_freed(earlier):
        if isinstance(
            plan_on_pods(builder, placement, [*assignments, *earlier], explain=False).outcome, Refusal
        ):
            return False
    builder.retry(mark_leaving(snapshot, [each.slot for each in earlier]), [key])
    message = f"{placement} no longer fits around the pods that were sent first, so all are sent anew"
    builder.events.append(ClusterEvent("SteeringAgain", f"{message}; retry {retries + 1} of {MAX_RETRIES}"))
    builder.waiting.append(WaitingPods("WaitingForPods", message, pods_of(assignments)))
    return True
