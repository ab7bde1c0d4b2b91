"""Sends a placement's gated pods to nodes on which a new plan fits: all of the pods, or none."""

from collections.abc import Sequence

from rlplacement.api.record import Reservation
from rlplacement.api.replicas import count_replicas
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner import Previous, Refusal
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.inputs.replica_counts import keeps_healthy_groups
from rlplacement.planner.pods.planning import PodPlan, plan_pods
from rlplacement.planner.refusal.wording import held_by_others
from rlplacement.steering.batches import Batch, batches_without_plan, why_not_plan_yet
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.slot_lifecycle import MAX_RETRIES, mark_leaving
from rlplacement.steering.slots import placement_retry_key
from rlplacement.steering.snapshot import (
    ClusterEvent,
    ClusterSnapshot,
    PlacementState,
    SlotAssignment,
    WaitingPods,
    pods_of,
)
from rlplacement.steering.without_plan import send_without_plan
from rlplacement.topology.hosts import PlacedPod, running_hosts
from rlplacement.topology.inventory import Host
from rlplacement.topology.levels import replica_rack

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


def plan_on_pods(
    builder: DecisionBuilder,
    placement: str,
    assignments: Sequence[SlotAssignment],
    *,
    previous: Previous | None = None,
    evacuate: bool = True,
    without_edit: bool = False,
    explain: bool = True,
) -> PodPlan:
    """Plans the latest spec on these pods and the running ones, by default around the plan in force.

    With `evacuate`, the running pods that the placement wants to leave are not among them.
    """
    snapshot, state = builder.snapshot, builder.snapshot.placements[placement]
    state = state.without_edit() if without_edit else state
    assert isinstance(state.spec, PlacementSpec)
    sized = {name for name, group in snapshot.groups.items() if group.sized_by}
    leaving = {pod.name for pod in snapshot.pods_to_evacuate(placement)} if evacuate else ()
    running = [
        host for pod, host in usable_hosts(builder, placement, assignments).items() if pod not in leaving
    ]

    def plan(spec: PlacementSpec, *, explain: bool) -> PodPlan:
        pods = [
            builder.pending_pod(each, each.slot.node)._replace(
                optional=spec.can_start_smaller or each.pod.group in sized
            )
            for each in sorted(assignments, key=lambda each: each.slot)
        ]
        return plan_pods(
            spec,
            pods,
            builder.capacity,
            running=running,
            placed=builder.placed_except(assignments),
            same_domain=builder.asked_by_pods(assignments),
            previous=previous or _plan_in_force(state, running),
            explain=explain,
        )

    # A repair has given up replicas that are needed. They return one by one, as surplus ones would.
    if state.reservation and state.up_to_date and (lowered := _needing_no_more(state.reservation)):
        whole = plan(state.spec, explain=explain)
        part = plan(lowered, explain=False) if isinstance(whole.outcome, Refusal) else whole
        return part if part.nodes else whole
    return plan(state.spec, explain=explain)


def _needing_no_more(reservation: Reservation) -> PlacementSpec | None:
    """The spec with its minimums lowered to what the plan has, or None if the plan meets them."""
    spec = reservation.spec
    counts = count_replicas(spec, reservation.plan)
    placed = {each.component: each.placed for each in counts if each.placed < each.needed}
    components = tuple(
        each.model_copy(update={"min_replicas": placed[each.name]}) if each.name in placed else each
        for each in spec.components
    )
    return spec.model_copy(update={"components": components}) if placed else None


def _plan_in_force(state: PlacementState, running: Sequence[Host]) -> Previous | None:
    if state.reservation is None or not isinstance(state.spec, PlacementSpec):
        return None
    plan, live = state.reservation.plan, {host.name for host in running}
    lost = {position for position, host in enumerate(plan.hosts) if host.name not in live}
    broken = frozenset(group.key for group in plan.groups if any(each.host in lost for each in group.bundles))
    return Previous(plan, broken, repair=keeps_healthy_groups(state.reservation.spec, state.spec))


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
    unused = [*left, *_idle_pods(builder.snapshot, placement)]
    if left and planned.shortfall and sum(builder.shapes[pod.uid].ray.gpus for _, pod in unused) >= smallest:
        message = f"there is no room for more: {planned.shortfall}"
        builder.waiting.append(WaitingPods("DoesNotFit", message, pods_of(left)))
        return
    for batch in batches_without_plan(builder.snapshot, left):
        send_without_plan(builder, batch)


def usable_hosts(
    builder: DecisionBuilder, placement: str, planned: Sequence[SlotAssignment]
) -> dict[str, Host]:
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
            slot_id, rack = slot.id if slot else None, replica_rack(pod.labels)
            is_taken = pod.sized_by not in (None, placement)
            pods.append(PlacedPod(pod.name, node, builder.shapes[pod.uid], slot_id, rack, is_taken))
    own = snapshot.placements[placement].reservation
    others = [each for each in snapshot.reservations if each is not own]
    return running_hosts(
        pods, builder.capacity, own, others, snapshot.ray.foreign_use if snapshot.ray else ()
    )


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
