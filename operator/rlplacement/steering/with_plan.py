"""What a placement's gated pods may need besides a plan: that running pods make room, or no plan at all."""

from collections.abc import Sequence

from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.pods.planning import PodPlan
from rlplacement.steering.batches import Batch, batches_without_plan, why_not_plan_yet
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.observed import Observed, PodInSlot, pods_of
from rlplacement.steering.pod_planning import plan_on_pods
from rlplacement.steering.reports import ClusterEvent, WaitingPods
from rlplacement.steering.slot_lifecycle import MAX_RETRIES
from rlplacement.steering.slots import placement_retry_key
from rlplacement.steering.without_plan import send_without_plan

# Until a placement is reserved, pods that were sent no longer ago than this may be deleted to start over.
_START_OVER_SECONDS = 900


def send_for_pending_edits(builder: DecisionBuilder, batches: Sequence[Batch]) -> list[Batch]:
    """Sends replacements to where an edit that is not in force yet would fit, and returns the other batches.

    An edit never moves a running pod, so deleting pods is how users make room for one.
    """
    observed, left = builder.observed, list(batches)
    for name, placement in sorted(observed.placements.items()):
        own = [batch for batch in left if all(pod.steered_for == name for _, pod in batch.members)]
        edited = placement.reservation and not placement.up_to_date
        if edited and own and not why_not_plan_yet(observed, name):
            members = [each for batch in own for each in batch.members]
            with builder.with_room_freed(members):
                if not (found := plan_on_pods(builder, name, members, explain=False)).is_refused:
                    builder.send(found.chosen, found.planned.nodes)
                    unused = [each for each in members if each.slot.id not in found.planned.nodes]
                    send_unused_pods(builder, name, unused, found.planned)
                    left = [batch for batch in left if batch not in own]
    return left


def send_unused_pods(
    builder: DecisionBuilder, placement: str, left: Sequence[PodInSlot], planned: PodPlan
) -> None:
    """Pods that could become a missing replica stay gated, as they could not move when room appears.

    They do not while an eviction is refused, since a gated pod uses up the job's disruption budget.
    """
    spec = builder.observed.placements[placement].spec
    assert isinstance(spec, PlacementSpec)
    lacking = {each.component for each in planned.shortfall.replicas} if planned.shortfall else set()
    smallest = min(
        (gpus_for(each, each.workers) for each in spec.components if each.name in lacking), default=0
    )
    if left and planned.shortfall and not builder.observed.unevictable:
        unused = [*left, *_idle_pods(builder.observed, placement)]
        if sum(builder.shapes[pod.uid].ray.gpus for _, pod in unused) >= smallest:
            message = f"there is no room for more: {planned.shortfall}"
            builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(left)))
            return
    for batch in batches_without_plan(builder.observed, left):
        send_without_plan(builder, batch)


def _idle_pods(observed: Observed, placement: str) -> list[PodInSlot]:
    """The placement's idle pods. Those of sized groups are left out, since sizing removes them."""
    groups = (
        n for n, group in observed.groups.items() if group.steered_for == placement and not group.sized_by
    )
    return [
        PodInSlot(slot, pod)
        for name in groups
        for replica in unplanned_replicas(observed, name)
        if is_idle(observed, replica)
        for pod in replica
        if (slot := observed.table.by_pod.get(pod.uid))
    ]


def move_idle_pods(
    builder: DecisionBuilder, placement: str, members: Sequence[PodInSlot], planned: PodPlan
) -> bool:
    """Replaces idle pods if a missing replica could then return, such as the survivors of that replica."""
    observed, state = builder.observed, builder.observed.placements[placement]
    if not (state.reservation and state.up_to_date and state.reservation.spec.repair.replan):
        return False
    if planned.is_complete or not (idle := _idle_pods(observed, placement)):
        return False
    with builder.with_room_freed(idle):
        moved = plan_on_pods(builder, placement, [*members, *idle], explain=False).planned
    taken = set(moved.nodes.values())
    in_the_way = [
        slot
        for slot, pod in idle
        if moved.nodes.get(slot.id) != pod.node and (slot.id in moved.nodes or pod.node in taken)
    ]
    if not (in_the_way and moved.is_better_than(planned)):
        for slot, pod in (each for each in (*members, *idle) if each.slot.id in moved.nodes):
            builder.capacity.give_back(moved.nodes[slot.id], builder.shapes[pod.uid].requests)
        return False
    message = f"replacing {counted(len(in_the_way), 'idle pod')}, so that {placement} gets what it lacks"
    builder.move(in_the_way, {}, ClusterEvent("MovingPods", message), members)
    return True


def start_over(builder: DecisionBuilder, placement: str, members: Sequence[PodInSlot]) -> bool:
    """Deletes the pods that were sent earlier, if the job does not fit around them but would without them."""
    observed, key = builder.observed, placement_retry_key(placement)
    earlier = [
        PodInSlot(slot, pod)
        for slot in observed.table.slots.values()
        if (pod := observed.occupant(slot)) and pod.steered_for == placement
    ]
    retries = observed.table.retries.get(key, 0)
    recent = retries or all(observed.now < each.slot.since + _START_OVER_SECONDS for each in earlier)
    replacing = any(each.slot.node for each in members)
    if not (earlier and recent and replacing) or observed.reservations or retries >= MAX_RETRIES:
        return False
    with builder.with_room_freed(earlier):
        if plan_on_pods(builder, placement, [*members, *earlier], explain=False).is_refused:
            return False
    message = f"{placement} no longer fits around the pods that were sent first, so all are sent anew"
    event = ClusterEvent("SteeringAgain", f"{message}; retry {retries + 1} of {MAX_RETRIES}")
    builder.move([each.slot for each in earlier], {}, event, members)
    builder.table = builder.table.with_retry([key])
    return True
