"""Finds a pod for a slot that KubeRay will not fill, as when `replicas` was lowered and it chose a busy pod.

A Ray node's labels cannot change. So an idle pod is deleted, and its replacement gets the slot.
"""

from rlplacement.api.spelling import some
from rlplacement.steering.idle_pods import is_idle, unplanned_replicas
from rlplacement.steering.observed import Observed
from rlplacement.steering.pod_moves import start_move
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.topology.objects import Pod

# A placement that can repair itself at once may want the idle pod as it is, and takes it within this time.
_WAIT_SECONDS = 10


def abandoned_slots(observed: Observed) -> dict[str, list[Slot]]:
    """By worker group, the slots that bundles wait for and no pod is coming to, if it has a pod to give."""
    found = {}
    for name, group in observed.groups.items():
        if not (vacant := observed.vacant_slots(name)[len(observed.pods_without_slots(name)) :]):
            continue
        pods = [pod for pod in observed.pods.values() if pod.group == name and not pod.head]
        # Until KubeRay has finished, it is not known which pods are left.
        if not group.steered_for or len(pods) != group.shape.count or any(pod.terminating for pod in pods):
            continue
        if group.shape.why_not_steerable:
            # The idle pod's replacement would stay gated.
            continue
        if any(slot.leaving and slot.pod in observed.pods for slot in observed.table.slots.values()):
            continue
        # A replacement that escaped the gate may have the slot's node. The placement is replanned onto it.
        escaped = [pod for pod in pods if not pod.gated and pod.uid not in observed.table.by_pod]
        vacant = [slot for slot in vacant if not any(pod.created > slot.since for pod in escaped)]
        if vacant and _steered_and_unplanned(observed, name):
            found[name] = vacant
    return found


def take_over_slots(
    observed: Observed, abandoned: dict[str, list[Slot]]
) -> tuple[SlotTable, list[ClusterEvent]]:
    table, events = observed.table, []
    for group, vacant in abandoned.items():
        if any(
            observed.now < loss.at + _WAIT_SECONDS
            for slot in vacant
            if (loss := observed.lost_pods.get(slot.pod))
        ):
            continue
        pods: list[Pod] = []
        for replica in _steered_and_unplanned(observed, group):
            if len(pods) < len(vacant) and is_idle(observed, replica):
                pods += replica
        if pods:
            table = start_move(observed, table, [table.by_pod[pod.uid] for pod in pods])
            message = (
                f"KubeRay makes no pod for slot {some([slot.id for slot in vacant])}; "
                f"deleting the idle {some([pod.name for pod in pods])}, whose replacement will take over"
            )
            events.append(ClusterEvent("TakingOverSlot", message))
    return table, events


def _steered_and_unplanned(observed: Observed, group: str) -> list[list[Pod]]:
    replicas = unplanned_replicas(observed, group)
    return [pods for pods in replicas if all(pod.uid in observed.table.by_pod for pod in pods)]
