"""Looks after the pods that have slots: which must be deleted, and when a slot is free for the next pod."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.spelling import some
from rlplacement.steering.gate_patch import slot_in_annotations
from rlplacement.steering.slots import Slot, SlotTable, placement_retry_key
from rlplacement.steering.snapshot import ClusterEvent, ClusterSnapshot, PodLoss, SlotAssignment
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.levels import label_value
from rlplacement.topology.nodes import unusable_because
from rlplacement.topology.objects import Pod

MAX_RETRIES = 5
# The scheduler has this long to bind a pod before its refusal counts.
BIND_SECONDS = 10
# A node on which the scheduler has refused a pod is left out for this long.
AVOID_NODE_SECONDS = 120
# Other clusters keep off a slot's node for this long while no pod is bound there.
PROMISE_SECONDS = 300
# Ray notices a lost node well within this time. It is waited out only where Ray cannot be asked.
PRESUMED_DEAD_SECONDS = 30


@dataclass(frozen=True)
class SlotUpdate:
    table: SlotTable
    # No kubelet will ever confirm the end of these pods, and KubeRay replaces none until it is gone.
    pods_on_dead_nodes: tuple[Pod, ...]
    events: tuple[ClusterEvent, ...]


def reconcile_slots(snapshot: ClusterSnapshot) -> SlotUpdate:
    snapshot = replace(snapshot, table=_adopt_slots_from_pods(snapshot))
    snapshot = replace(snapshot, table=_forget_finished_retries(snapshot))
    table, events = _retry_unschedulable_pods(snapshot)
    dead = []
    for slot in table.slots.values():
        if (pod := snapshot.pods.get(slot.pod)) and _is_on_dead_node(snapshot, slot, pod):
            dead.append(pod)
            message = f"node {pod.node} is not Ready and Ray has lost slot {slot.id}; deleting {pod.name}"
            events.append(ClusterEvent("ReplacingPod", message))
    # A pod that the scheduler has refused has an Event of its own.
    ignored = [
        each for each in overdue_pods(snapshot, PROMISE_SECONDS) if each.pod.uid not in snapshot.unschedulable
    ]
    for slot, pod in ignored[:1]:
        message = f"{pod.name} is still not bound to {slot.node} after {PROMISE_SECONDS} s"
        events.append(ClusterEvent("SteeringGaveUp", f"{message}; other clusters may now take that room"))
    return SlotUpdate(table, tuple(dead), tuple(events))


def mark_leaving(snapshot: ClusterSnapshot, slots: list[Slot]) -> list[Slot]:
    """Marks the slots' pods for deletion, along with those that KubeRay would delete with them anyway."""
    found = {slot.id: slot for slot in slots}
    for slot in slots:
        if snapshot.pods[slot.pod].replica_name:
            found = {other.id: other for other in snapshot.table.replicas[slot.replica_id]} | found
    return [slot._replace(leaving=True) for slot in found.values()]


def cannot_evict(snapshot: ClusterSnapshot, refusals: Mapping[str, str]) -> list[ClusterEvent]:
    """`refusals` has what the API server said of each pod, by UID."""
    pods = some(sorted(snapshot.pods[uid].name for uid in refusals))
    return [ClusterEvent("CannotEvict", f"{pods} must move: {min(refusals.values())}")] if refusals else []


def why_slot_is_taken(snapshot: ClusterSnapshot, slot: Slot) -> str | None:
    """Why the slot cannot go to a new pod yet. Two Ray nodes with one `slot-id` would share its bundles."""
    loss = snapshot.lost_pods.get(slot.pod) if slot.pod else PodLoss(0, may_be_running=False)
    if loss is None:
        return f"the last pod of slot {slot.id} has not ended yet"
    if snapshot.ray:
        dead = snapshot.ray.began_at >= loss.at and label_value(slot.id) not in snapshot.ray.live_slots
    else:
        waited = not snapshot.has_bundles(slot) and snapshot.now >= loss.at + PRESUMED_DEAD_SECONDS
        dead = waited or not loss.may_be_running
    return None if dead else f"the last Ray node of slot {slot.id} is not known to be dead yet"


def promised_room(snapshot: ClusterSnapshot) -> dict[str, NodeUse]:
    """By slot id, the room that is kept for a pod on its way, or for the replacement of a lost pod."""
    gated_groups = {pod.group for pod in snapshot.pods.values() if pod.gated}

    def awaits_pod(slot: Slot) -> bool:
        if pod := snapshot.occupant(slot):
            return pod.node is None
        coming = slot.group in gated_groups or snapshot.pods_to_come(slot.group) or slot.pod in snapshot.pods
        return bool(coming) and snapshot.has_bundles(slot)

    templates = {name: group.shape.requests for name, group in snapshot.groups.items()}
    return {
        slot.id: (
            slot.node,
            pod.requests if (pod := snapshot.pods.get(slot.pod)) else templates.get(slot.group, {}),
        )
        for slot in filter(awaits_pod, snapshot.table.slots.values())
    }


def room_kept_from_others(snapshot: ClusterSnapshot) -> Iterator[NodeUse]:
    """The promises that have not expired. Otherwise a pod that never binds would hold a node for ever."""
    for slot_id, use in promised_room(snapshot).items():
        slot = snapshot.table.slots[slot_id]
        loss = snapshot.lost_pods.get(slot.pod)
        if snapshot.now < max(slot.since, loss.at if loss else 0) + PROMISE_SECONDS:
            yield use


def is_at_rest(snapshot: ClusterSnapshot) -> bool:
    """Whether only a change in Kubernetes can bring more work, so that there is no need to check again."""
    pods = (pod for uid in snapshot.table.by_pod if (pod := snapshot.pods.get(uid)))
    return not any(pod.node is None or is_on_unready_node(snapshot, pod) for pod in pods)


def is_on_unready_node(snapshot: ClusterSnapshot, pod: Pod) -> bool:
    node = snapshot.nodes.get(pod.node or "")
    return pod.node is not None and (node is None or unusable_because(node) == "not Ready")


def overdue_pods(snapshot: ClusterSnapshot, seconds: float = BIND_SECONDS) -> list[SlotAssignment]:
    """The pods that were sent to a node at least this long ago, and are still not bound."""
    slots = (slot for slot in snapshot.table.slots.values() if snapshot.now >= slot.since + seconds)
    return [SlotAssignment(slot, pod) for slot in slots if (pod := snapshot.occupant(slot)) and not pod.node]


def _adopt_slots_from_pods(snapshot: ClusterSnapshot) -> SlotTable:
    """Pods carry their slots, so a table that was deleted or restored from a backup can be put right."""
    table = snapshot.table
    return table.with_slots(
        slot._replace(pod=pod.uid, since=snapshot.now)
        for pod in snapshot.pods.values()
        if pod.uid not in table.by_pod and not pod.gated and not pod.terminating
        if (pod.steered_for or pod.replica_within) and (slot := slot_in_annotations(pod.annotations))
        if slot.id not in table.slots or table.slots[slot.id].pod not in snapshot.pods
    )


def _forget_finished_retries(snapshot: ClusterSnapshot) -> SlotTable:
    """A replica or a placement starts counting afresh once all of its pods are bound."""
    table = snapshot.table
    if not table.retries:
        return table
    bound = {slot.id for slot in table.slots.values() if (pod := snapshot.occupant(slot)) and pod.node}
    unfinished = {slot.replica_id for slot in table.slots.values() if slot.id not in bound}
    for name, placement in snapshot.placements.items():
        pods = [pod for pod in snapshot.pods.values() if pod.steered_for == name and not pod.head]
        if not placement.reservation and (
            not pods
            or any(snapshot.pods_to_come(pod.group) or not pod.node or pod.terminating for pod in pods)
            or any(slot.leaving for slot in table.slots.values())
        ):
            unfinished.add(placement_retry_key(name))
    # The slots are dropped when all of their pods are gone, and the count must outlive that.
    unfinished |= {key for key in table.retries if "/" not in key and key not in table.replicas}
    return replace(table, retries={key: count for key, count in table.retries.items() if key in unfinished})


def _retry_unschedulable_pods(snapshot: ClusterSnapshot) -> tuple[SlotTable, list[ClusterEvent]]:
    """A pod cannot be gated again, so one that its node will not take is deleted for KubeRay to replace."""
    table, now = snapshot.table, snapshot.now
    refused: dict[str, list[Slot]] = {}
    for slot, pod in overdue_pods(snapshot):
        if pod.uid in snapshot.unschedulable:
            refused.setdefault(snapshot.retry_key(slot, pod), []).append(slot)
    events = []
    for key, slots in refused.items():
        first, retries = slots[0], table.retries.get(key, 0)
        problem = f"{snapshot.pods[first.pod].name} could not be bound to {first.node}"
        said = f"The scheduler said: {snapshot.unschedulable[first.pod]}"
        if retries >= MAX_RETRIES:
            advice = "it stays Pending for that node; delete it to try once more"
            events.append(
                ClusterEvent("SteeringGaveUp", f"{problem}, after {retries} retries; {advice}. {said}")
            )
            continue
        events.append(
            ClusterEvent("SteeringAgain", f"{problem}; retry {retries + 1} of {MAX_RETRIES}. {said}")
        )
        avoided = {node: until for node, until in table.avoided_nodes.items() if until > now}
        avoided |= {slot.node: now + AVOID_NODE_SECONDS for slot in slots}
        table = replace(
            table.with_slots(mark_leaving(snapshot, slots)).with_retry([key]), avoided_nodes=avoided
        )
    return table, events


def _is_on_dead_node(snapshot: ClusterSnapshot, slot: Slot, pod: Pod) -> bool:
    """Ray must have lost the slot too, because a node can be NotReady for a while as its pods run on."""
    return (
        snapshot.ray is not None
        and snapshot.has_recent_poll
        # If Ray was never told the pod's slot, the slot's absence there proves nothing.
        and f"{names.SLOT_ID}=" in pod.annotations.get(names.RAY_LABELS_ANNOTATION, "")
        and is_on_unready_node(snapshot, pod)
        and label_value(slot.id) not in snapshot.ray.live_slots
    )
