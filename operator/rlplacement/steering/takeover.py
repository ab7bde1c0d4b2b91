"""Finds a pod for a slot that KubeRay will not fill, as when `replicas` was lowered and it chose a busy pod.

A Ray node's labels cannot change. So an idle pod is deleted, and its replacement gets the slot.
"""

from rlplacement.api.spelling import some
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.slot_lifecycle import mark_leaving
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.steering.snapshot import ClusterEvent, ClusterSnapshot
from rlplacement.topology.objects import Pod

# A placement that can repair itself at once may want the idle pod as it is, and takes it within this time.
_WAIT_SECONDS = 10


def abandoned_slots(snapshot: ClusterSnapshot) -> dict[str, list[Slot]]:
    """By worker group, the slots that bundles wait for and no pod is coming to, if it has a pod to give."""
    found = {}
    for name, group in snapshot.groups.items():
        pods = [pod for pod in snapshot.pods.values() if pod.group == name and not pod.head]
        # Until KubeRay has finished, it is not known which pods are left.
        if not group.steered_for or len(pods) != group.shape.count or any(pod.terminating for pod in pods):
            continue
        if group.shape.why_not_steerable:
            # The idle pod's replacement would stay gated.
            continue
        if any(slot.leaving and slot.pod in snapshot.pods for slot in snapshot.table.slots.values()):
            continue
        vacant = snapshot.vacant_slots(name)[len(snapshot.pods_without_slots(name)) :]
        # A replacement that escaped the gate may have the slot's node. The placement is replanned onto it.
        escaped = [pod for pod in pods if not pod.gated and pod.uid not in snapshot.table.by_pod]
        vacant = [slot for slot in vacant if not any(pod.created > slot.since for pod in escaped)]
        if vacant and _steered_and_unplanned(snapshot, name):
            found[name] = vacant
    return found


def take_over_slots(snapshot: ClusterSnapshot) -> tuple[SlotTable, list[ClusterEvent]]:
    table, events = snapshot.table, []
    for group, vacant in abandoned_slots(snapshot).items():
        if any(
            snapshot.now < loss.at + _WAIT_SECONDS
            for slot in vacant
            if (loss := snapshot.lost_pods.get(slot.pod))
        ):
            continue
        pods: list[Pod] = []
        for replica in _steered_and_unplanned(snapshot, group):
            if len(pods) < len(vacant) and is_idle(snapshot, replica):
                pods += replica
        if pods:
            table = table.with_slots(mark_leaving(snapshot, [table.by_pod[pod.uid] for pod in pods]))
            message = (
                f"KubeRay makes no pod for slot {some([slot.id for slot in vacant])}; "
                f"deleting the idle {some([pod.name for pod in pods])}, whose replacement will take over"
            )
            events.append(ClusterEvent("TakingOverSlot", message))
    return table, events


def _steered_and_unplanned(snapshot: ClusterSnapshot, group: str) -> list[list[Pod]]:
    replicas = unplanned_replicas(snapshot, group)
    return [pods for pods in replicas if all(pod.uid in snapshot.table.by_pod for pod in pods)]
