"""Sends a placement's gated pods to nodes on which a new plan fits: all of the pods, or none."""

from collections.abc import Sequence

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner import Previous, Refusal
from rlplacement.planner.pods.planning import PodPlan, plan_pods
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.steering.batches import Batch, why_not_plan_yet
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.slot_lifecycle import MAX_RETRIES, mark_leaving
from rlplacement.steering.slots import placement_retry_key
from rlplacement.steering.snapshot import ClusterEvent, SlotAssignment, WaitingPods, pods_of
from rlplacement.topology.hosts import PlacedPod, running_hosts
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import replica_rack

# Until a placement is reserved, pods that were sent no longer ago than this may be deleted to start over.
_START_OVER_SECONDS = 900


def send_with_plan(builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment]) -> None:
    planned = _plan(builder, placement, assignments)
    if not isinstance(planned.outcome, Refusal):
        builder.send(assignments, planned.nodes)
    elif not _start_over(builder, placement, assignments):
        others = {
            name: each.reservation.summary.gpus
            for name, each in builder.snapshot.placements.items()
            if each.reservation and name != placement
        }
        message = "; ".join(filter(None, [planned.outcome.reason, held_by_others(others)]))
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
                planned = _plan(builder, name, assignments, explain=False)
                if not isinstance(planned.outcome, Refusal):
                    builder.send(assignments, planned.nodes)
                    left = [batch for batch in left if batch not in own]
    return left


def _plan(
    builder: DecisionBuilder, placement: str, assignments: Sequence[SlotAssignment], *, explain: bool = True
) -> PodPlan:
    state = builder.snapshot.placements[placement]
    assert isinstance(state.spec, PlacementSpec)
    return plan_pods(
        state.spec,
        [builder.pending_pod(each, each.slot.node) for each in sorted(assignments, key=lambda a: a.slot)],
        builder.capacity,
        running=_running_hosts(builder, placement, assignments),
        placed=builder.placed_except(assignments),
        same_domain=builder.asked_by_pods(assignments),
        previous=Previous(state.reservation.plan) if state.reservation else None,
        explain=explain,
    )


def _running_hosts(builder: DecisionBuilder, placement: str, planned: Sequence[SlotAssignment]) -> list[Host]:
    """What the placement may use of the cluster's pods that have nodes, other than those being planned."""
    snapshot, being_planned = builder.snapshot, {pod.uid for _, pod in planned}
    slots = builder.table.by_pod | {pod.uid: slot for slot, pod in builder.sent}
    # A placement that has yet to reserve will want all of the pods that were steered for it.
    shared = {None, placement, *(name for name, each in snapshot.placements.items() if each.up_to_date)}
    pods = []
    for pod in sorted(snapshot.pods.values(), key=lambda pod: (pod.head, pod.name)):
        slot = slots.get(pod.uid)
        node = pod.node or (slot.node if slot else "")
        available = pod.head or pod.steered_for in shared
        if available and node in snapshot.nodes and not pod.terminating and pod.uid not in being_planned:
            slot_id = slot.id if slot else None
            pods.append(PlacedPod(pod.name, node, builder.shapes[pod.uid], slot_id, replica_rack(pod.labels)))
    own = snapshot.placements[placement].reservation
    others = [each for each in snapshot.reservations if each is not own]
    return running_hosts(
        pods, builder.capacity, own, others, snapshot.ray.foreign_use if snapshot.ray else ()
    )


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
        if isinstance(_plan(builder, placement, [*assignments, *earlier], explain=False).outcome, Refusal):
            return False
    builder.retry(mark_leaving(snapshot, [each.slot for each in earlier]), [key])
    message = f"{placement} no longer fits around the pods that were sent first, so all are sent anew"
    builder.events.append(ClusterEvent("SteeringAgain", f"{message}; retry {retries + 1} of {MAX_RETRIES}"))
    builder.waiting.append(WaitingPods("WaitingForPods", message, pods_of(assignments)))
    return True
