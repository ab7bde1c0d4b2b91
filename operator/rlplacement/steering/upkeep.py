"""Minds the pods that have slots: which of them must go, and when a slot is free for the next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rlplacement.steering.scene import Departure, Notice, RayPod, Scene
from rlplacement.steering.slots import Slot, SlotTable, placement_scope
from rlplacement.topology.levels import label_value
from rlplacement.topology.nodes import unusable_because
from rlplacement.topology.pods import Amounts

MAX_RETRIES = 5
# How long the scheduler has to bind a pod before its refusal counts.
BIND_SECONDS = 10
SHUN_SECONDS = 120
# Ray notices a lost node well within this. It is waited out only where Ray can't be asked.
PRESUMED_DEAD_SECONDS = 30
_FRESH_SECONDS = 15


@dataclass(frozen=True)
class Upkeep:
    table: SlotTable
    # Pods on dead nodes. No kubelet will ever confirm their end, and until then KubeRay replaces none.
    stranded: tuple[RayPod, ...]
    notices: tuple[Notice, ...]


def tend(scene: Scene) -> Upkeep:
    scene = replace(scene, table=_adopted(scene))
    scene = replace(scene, table=_forgiven(scene))
    table, notices = _without_refused(scene)
    stranded = [
        (slot, pod)
        for slot in table.slots.values()
        if (pod := scene.pods.get(slot.pod)) and _is_stranded(scene, slot, pod)
    ]
    notices += [
        Notice(
            "ReplacingPod",
            f"node {pod.node} is not Ready and Ray has lost slot {slot.id}; deleting {pod.name}",
        )
        for slot, pod in stranded
    ]
    return Upkeep(table, tuple(pod for _, pod in stranded), tuple(notices))


def leaving(scene: Scene, slots: list[Slot]) -> list[Slot]:
    """The slots, and those whose pods KubeRay would delete with theirs, marked as leaving."""
    found = {slot.id: slot for slot in slots}
    for slot in slots:
        if scene.pods[slot.pod].replica_name:
            found = {mate.id: mate for mate in scene.table.replicas[slot.replica_id]} | found
    return [slot._replace(leaving=True) for slot in found.values()]


def still_taken(scene: Scene, slot: Slot) -> str | None:
    """Why the slot can't be handed on yet. Two Ray nodes with one `slot-id` would share its bundles."""
    departure = scene.departures.get(slot.pod) if slot.pod else Departure(0, running=False)
    if departure is None:
        return f"the last pod of slot {slot.id} has not ended yet"
    if scene.ray:
        dead = scene.ray.seen_at >= departure.at and label_value(slot.id) not in scene.ray.ids
    else:
        waited = not scene.pinned(slot) and scene.now >= departure.at + PRESUMED_DEAD_SECONDS
        dead = waited or not departure.running
    return None if dead else f"the last Ray node of slot {slot.id} is not known to be dead yet"


def promises(scene: Scene, demands: Mapping[str, Amounts]) -> dict[str, tuple[str, Amounts]]:
    """By slot id, the node and the room that no bound pod shows yet. `demands` is by pod UID.

    Room is promised to a slot whose pod is on its way, and to one that is healing.
    """
    templates = {name: group.requests for name, group in scene.groups.items()}
    waiting = {pod.group for pod in scene.pods.values() if pod.gated}

    def is_promised(slot: Slot) -> bool:
        if pod := scene.occupant(slot):
            return pod.node is None
        coming = slot.group in waiting or scene.missing(slot.group) > 0 or slot.pod in scene.pods
        return coming and scene.pinned(slot)

    return {
        slot.id: (slot.node, demands.get(slot.pod) or templates.get(slot.group, {}))
        for slot in filter(is_promised, scene.table.slots.values())
    }


def is_settled(scene: Scene) -> bool:
    """Whether only an event in Kubernetes can bring more to do."""
    pods = (pod for uid in scene.table.by_pod if (pod := scene.pods.get(uid)))
    return not any(pod.node is None or on_lost_node(scene, pod) for pod in pods)


def on_lost_node(scene: Scene, pod: RayPod) -> bool:
    node = scene.nodes.get(pod.node or "")
    return pod.node is not None and (node is None or unusable_because(node) == "not Ready")


def _adopted(scene: Scene) -> SlotTable:
    """Pods carry their slots, so a table that was deleted or restored from a backup can be made good."""
    table = scene.table
    return table.with_slots(
        pod.slot._replace(pod=pod.uid, since=scene.now)
        for pod in scene.pods.values()
        if pod.slot and not pod.gated and not pod.going and pod.uid not in table.by_pod
        if pod.slot.id not in table.slots or table.slots[pod.slot.id].pod not in scene.pods
    )


def _forgiven(scene: Scene) -> SlotTable:
    """Forgets the retries of whatever is wholly bound."""
    table = scene.table
    if not table.retries:
        return table
    bound = {slot.id for slot in table.slots.values() if (pod := scene.occupant(slot)) and pod.node}
    unsettled = {slot.replica_id for slot in table.slots.values() if slot.id not in bound}
    for name, placement in scene.placements.items():
        pods = [pod for pod in scene.pods.values() if pod.steer == name and not pod.head]
        if not placement.reservation and (
            not pods
            or any(scene.missing(pod.group) or not pod.node or pod.going for pod in pods)
            or any(slot.leaving for slot in table.slots.values())
        ):
            unsettled.add(placement_scope(name))
    # Slots are forgotten when all of their pods are gone; the count is not.
    unsettled |= {scope for scope in table.retries if "/" not in scope and scope not in table.replicas}
    return replace(table, retries={scope: n for scope, n in table.retries.items() if scope in unsettled})


def _without_refused(scene: Scene) -> tuple[SlotTable, list[Notice]]:
    """A pod can't be gated again, so one that its node won't take is deleted, for KubeRay to replace."""
    table = scene.table
    refused: dict[str, list[Slot]] = {}
    for slot in table.slots.values():
        pod = scene.occupant(slot)
        if pod and not pod.node and pod.uid in scene.unschedulable and scene.now >= slot.since + BIND_SECONDS:
            refused.setdefault(scene.scope(slot, pod), []).append(slot)
    notices = []
    for scope, slots in refused.items():
        first, retries = slots[0], table.retries.get(scope, 0)
        problem = f"{scene.pods[first.pod].name} could not be bound to {first.node}"
        said = f"The scheduler said: {scene.unschedulable[first.pod]}"
        if retries >= MAX_RETRIES:
            advice = "it stays Pending for that node; delete it to try once more"
            notices.append(Notice("SteeringGaveUp", f"{problem}, after {retries} retries; {advice}. {said}"))
            continue
        notices.append(Notice("SteeringAgain", f"{problem}; retry {retries + 1} of {MAX_RETRIES}. {said}"))
        shunned = {node: until for node, until in table.shunned.items() if until > scene.now}
        shunned |= {slot.node: scene.now + SHUN_SECONDS for slot in slots}
        table = replace(table.with_slots(leaving(scene, slots)).with_retry([scope]), shunned=shunned)
    return table, notices


def _is_stranded(scene: Scene, slot: Slot, pod: RayPod) -> bool:
    # Ray's word is needed: a node can be NotReady for a moment while all of its pods run on.
    return (
        scene.ray is not None
        and scene.now - scene.ray.seen_at < _FRESH_SECONDS
        and pod.labelled
        and on_lost_node(scene, pod)
        and label_value(slot.id) not in scene.ray.ids
    )
