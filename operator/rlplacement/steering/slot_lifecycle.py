"""Looks after the pods that have slots: which must be deleted, and when a slot is free for the next pod."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.spelling import some
from rlplacement.steering.demand import lacks_pods, may_add_pods, version_of
from rlplacement.steering.gate_patch import slot_in_annotations
from rlplacement.steering.idle_pods import escaped_replicas, is_idle
from rlplacement.steering.node_requests import review_request
from rlplacement.steering.observed import Observed, PodInSlot, PodLoss
from rlplacement.steering.pod_moves import start_move, withdraw_needless_moves
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.slots import Slot, SlotTable, placement_retry_key
from rlplacement.steering.takeover import abandoned_slots, take_over_slots
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.levels import label_value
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
    # Whether a pod would be replaced if Ray showed it to be idle.
    awaits_idle_pod: bool


def reconcile_slots(observed: Observed) -> SlotUpdate:
    steps = _adopt_slots_from_pods, _forget_finished_retries, _forget_outdated_assignments
    for step in (*steps, withdraw_needless_moves):
        if (table := step(observed)) is not observed.table:
            observed = replace(observed, table=table)
    table, events = _retry_unschedulable_pods(observed)
    if (abandoned := abandoned_slots(observed)) and not events:
        table, events = take_over_slots(observed, abandoned)
    table, given_back = review_request(observed, table)
    events += given_back
    dead = []
    for pod in (observed.pods[uid] for uid in sorted(observed.on_unready_nodes)):
        if (
            (slot := table.by_pod.get(pod.uid)) is None
            and pod.terminating
            and observed.is_replaced_early(pod)
        ):
            # Such a pod gave up its slot when Ray had lost it.
            dead.append(pod)
        elif _is_steered(observed, pod) and _is_lost_to_ray(observed, slot, pod):
            dead.append(pod)
            lost = f"slot {slot.id}" if slot else "its worker"
            message = f"node {pod.node} is not Ready and Ray has lost {lost}; deleting {pod.name}"
            events.append(ClusterEvent("ReplacingPod", message))
    for pod in (observed.pods[uid] for uid in sorted(observed.silent_pods)):
        if not pod.terminating:
            message = f"Ray has lost {pod.name}, and node {pod.node} has said nothing of it; evicting the pod"
            events.append(ClusterEvent("ReplacingPod", message))
    escaped = escaped_replicas(observed)
    if idle := sorted(pod.name for each in escaped if is_idle(observed, each) for pod in each):
        message = f"evicting {some(idle)}, which started with no gate and which the job cannot use"
        events.append(ClusterEvent("ReplacingPod", message))
    # A pod that the scheduler has refused has an Event of its own.
    ignored = [
        each for each in overdue_pods(observed, PROMISE_SECONDS) if each.pod.uid not in observed.unschedulable
    ]
    for slot, pod in ignored[:1]:
        message = f"{pod.name} is still not bound to {slot.node} after {PROMISE_SECONDS} s"
        events.append(ClusterEvent("SteeringGaveUp", f"{message}; other clusters may now take that room"))
    return SlotUpdate(table, tuple(dead), tuple(events), bool(abandoned or escaped))


def why_slot_is_taken(observed: Observed, slot: Slot) -> str | None:
    """Why the slot cannot go to a new pod yet. Two Ray nodes with one `slot-id` would share its bundles."""
    if slot.pod in observed.silent_pods:
        return None
    loss = observed.lost_pods.get(slot.pod) if slot.pod else PodLoss(0, may_be_running=False)
    if loss is None:
        return f"the last pod of slot {slot.id} has not ended yet"
    if observed.ray:
        dead = observed.ray.began_at >= loss.at and label_value(slot.id) not in observed.ray.live_slots
    else:
        waited = not observed.has_bundles(slot) and observed.now >= loss.at + PRESUMED_DEAD_SECONDS
        dead = waited or not loss.may_be_running
    return None if dead else f"the last Ray node of slot {slot.id} is not known to be dead yet"


def promised_room(observed: Observed) -> dict[str, NodeUse]:
    """By slot id, the room that is kept for a pod on its way, or for the replacement of a lost pod."""
    gated_groups = {pod.group for pod in observed.pods.values() if pod.gated}

    def awaits_pod(slot: Slot) -> bool:
        if pod := observed.occupant(slot):
            return pod.node is None
        if slot.id in observed.table.assigned:
            return True
        coming = slot.group in gated_groups or observed.pods_to_come(slot.group) or slot.pod in observed.pods
        return bool(coming) and observed.has_bundles(slot) and slot.id not in observed.given_up_slots

    templates = {name: group.shape.requests for name, group in observed.groups.items()}
    return {
        slot.id: (
            slot.node,
            pod.requests if (pod := observed.pods.get(slot.pod)) else templates.get(slot.group, {}),
        )
        for slot in filter(awaits_pod, observed.table.slots.values())
    }


def room_kept_from_others(observed: Observed) -> Iterator[NodeUse]:
    """The promises that have not expired. Otherwise a pod that never binds would hold a node for ever."""
    for slot_id, use in promised_room(observed).items():
        slot = observed.table.slots[slot_id]
        loss = observed.lost_pods.get(slot.pod)
        if observed.now < max(slot.since, loss.at if loss else 0) + PROMISE_SECONDS:
            yield use


def is_at_rest(observed: Observed) -> bool:
    """Whether only a change in Kubernetes can bring more work, so that there is no need to check again."""
    in_doubt = observed.on_unready_nodes | observed.missing_from_ray.keys()
    return not any(_is_steered(observed, observed.pods[uid]) for uid in in_doubt) and all(
        pod.node for uid in observed.table.by_pod if (pod := observed.pods.get(uid))
    )


def overdue_pods(observed: Observed, seconds: float = BIND_SECONDS) -> list[PodInSlot]:
    """The pods that were sent to a node at least this long ago, and are still not bound."""
    slots = (slot for slot in observed.table.slots.values() if observed.now >= slot.since + seconds)
    return [PodInSlot(slot, pod) for slot in slots if (pod := observed.occupant(slot)) and not pod.node]


def _adopt_slots_from_pods(observed: Observed) -> SlotTable:
    """Pods carry their slots, so a table that was deleted or restored from a backup can be put right."""
    table = observed.table
    return table.with_slots(
        slot._replace(pod=pod.uid, since=observed.now)
        for pod in observed.pods.values()
        if pod.uid not in table.by_pod and not pod.gated and not pod.terminating
        if (pod.steered_for or pod.replica_within) and (slot := slot_in_annotations(pod.annotations))
        if slot.id not in table.slots or table.slots[slot.id].pod not in observed.pods
    )


def _forget_finished_retries(observed: Observed) -> SlotTable:
    """A replica or a placement starts counting afresh once all of its pods are bound."""
    table = observed.table
    if not table.retries:
        return table
    bound = {slot.id for slot in table.slots.values() if (pod := observed.occupant(slot)) and pod.node}
    unfinished = {slot.replica_id for slot in table.slots.values() if slot.id not in bound}
    for name, placement in observed.placements.items():
        pods = [pod for pod in observed.pods.values() if pod.steered_for == name and not pod.head]
        if not placement.reservation and (
            not pods
            or any(observed.pods_to_come(pod.group) or not pod.node or pod.terminating for pod in pods)
            or any(slot.leaving for slot in table.slots.values())
        ):
            unfinished.add(placement_retry_key(name))
    # The slots are dropped when all of their pods are gone, and the count must outlive that.
    unfinished |= {key for key in table.retries if "/" not in key and key not in table.replicas}
    return replace(table, retries={key: count for key, count in table.retries.items() if key in unfinished})


def _forget_outdated_assignments(observed: Observed) -> SlotTable:
    """An assignment ends once it is reserved, if its new pods will not come, or if it has lost a pod."""
    table = observed.table
    silent = {s.id for s in map(table.by_pod.get, observed.silent_pods) if s and observed.occupant(s)}
    for name, assignment in observed.table.assignments.items():
        is_current = lacks_pods(observed, name) and assignment.made_for == version_of(observed, name)
        since = min((slot.since for slot in observed.unfilled_slots(name)), default=None)
        is_in_vain = since and (not may_add_pods(observed, name) or observed.now > since + PROMISE_SECONDS)
        if not is_current or is_in_vain or not silent.isdisjoint(assignment.hosts):
            table = table.without_assignment(name)
    return table


def _retry_unschedulable_pods(observed: Observed) -> tuple[SlotTable, list[ClusterEvent]]:
    """A pod cannot be gated again, so one that its node will not take is deleted for KubeRay to replace."""
    table, now = observed.table, observed.now
    refused: dict[str, list[Slot]] = {}
    for slot, pod in overdue_pods(observed):
        # A pod that only asked for the node is on its way out.
        if pod.uid in observed.unschedulable and slot.node not in observed.held_nodes.values():
            refused.setdefault(_retry_key(observed, slot, pod), []).append(slot)
    events = []
    for key, slots in refused.items():
        first, retries = slots[0], table.retries.get(key, 0)
        problem = f"{observed.pods[first.pod].name} could not be bound to {first.node}"
        said = f"The scheduler said: {observed.unschedulable[first.pod]}"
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
        table = replace(start_move(observed, table, slots).with_retry([key]), avoided_nodes=avoided)
    return table, events


def _retry_key(observed: Observed, slot: Slot, pod: Pod) -> str:
    """A retry counts against the pod's placement until that is reserved, and then against its replica."""
    placement = observed.placements.get(name := pod.steered_for or "")
    return placement_retry_key(name) if placement and not placement.reservation else slot.replica_id


def _is_steered(observed: Observed, pod: Pod) -> bool:
    """This includes a worker that has no slot because it was created while the webhook was down."""
    return pod.uid in observed.table.by_pod or (pod.steered_for is not None and not pod.head)


def _is_lost_to_ray(observed: Observed, slot: Slot | None, pod: Pod) -> bool:
    """A node can be NotReady for a while as its pods run on, so it is dead only if this holds too."""
    if observed.ray is None or not observed.has_recent_poll:
        return False
    # If Ray was never told the pod's slot, the slot's absence there proves nothing.
    if slot and f"{names.SLOT_ID}=" in pod.annotations.get(names.RAY_LABELS_ANNOTATION, ""):
        return label_value(slot.id) not in observed.ray.live_slots
    return observed.ray.live_pods is not None and pod.name not in observed.ray.live_pods
