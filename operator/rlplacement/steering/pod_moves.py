"""Starts the replacement of running pods, which is the only way in which a steered pod changes nodes.

The move is stored in the slots before any pod is evicted. KubeRay then makes new pods, which get the slots.
"""

from collections.abc import Iterable, Mapping

from rlplacement.api.spelling import some
from rlplacement.steering.idle_pods import escaped_replicas, is_idle
from rlplacement.steering.observed import Observed
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.topology.objects import Pod


def start_move(
    observed: Observed, table: SlotTable, slots: Iterable[Slot], nodes: Mapping[str, str] | None = None
) -> SlotTable:
    """`nodes` has the new nodes by slot id. A slot that is not in it keeps its node for now."""
    return table.with_slots(
        slot._replace(leaving=True, node=(nodes or {}).get(slot.id, slot.node), since=observed.now)
        for slot in with_whole_replicas(observed, slots)
    )


def withdraw_needless_moves(observed: Observed) -> SlotTable:
    """While a disruption budget holds a pod, its group may be mended, or its node be safe again.

    So a pod with bundles stays if all groups are whole, and no driver has been asked to leave its replica.
    """
    table, states, ray = observed.table, observed.placements.values(), observed.ray
    staying = [
        slot._replace(leaving=False, node=pod.node)
        for slot in table.slots.values()
        if slot.leaving and (pod := observed.pods.get(slot.pod)) and pod.node and not pod.terminating
    ]
    if not (staying and ray and observed.pinned_slots <= ray.live_slots) or any(s.broken for s in states):
        return table
    vacated = {slot.replica_id for s in states for slot in map(table.by_label.get, s.vacated_slots) if slot}
    in_use = {slot.replica_id for slot in staying if observed.has_bundles(slot)} - vacated
    return table.with_slots(slot for slot in staying if slot.replica_id in in_use)


def with_whole_replicas(observed: Observed, slots: Iterable[Slot]) -> list[Slot]:
    """Adds the slots whose pods KubeRay would delete along with these."""
    found = {slot.id: slot for slot in slots}
    for slot in list(found.values()):
        if (pod := observed.pods.get(slot.pod)) and pod.replica_name:
            found |= {other.id: other for other in observed.table.replicas[slot.replica_id]}
    return list(found.values())


def leaving_pods(observed: Observed) -> list[Pod]:
    """The pods to evict now.

    The move of an escaped pod has no slot to be stored in. That of a silent pod is not stored either, so
    that the pod stays if it comes back in time.
    """
    uids = {slot.pod for slot in observed.table.slots.values() if slot.leaving}
    uids -= {pod.uid for pod in pods_awaiting_notice(observed)}
    uids |= {pod.uid for each in escaped_replicas(observed) if is_idle(observed, each) for pod in each}
    pods = map(observed.pods.get, sorted(uids | observed.silent_pods))
    return [pod for pod in pods if pod and not pod.terminating]


def pods_awaiting_notice(observed: Observed) -> list[Pod]:
    """A pod that moves to heal one group may also hold a healthy one, whose driver must first leave it."""
    leaving = {
        label: pod
        for label, slot in observed.table.by_label.items()
        if slot.leaving and (pod := observed.pods.get(slot.pod)) and pod.node and not pod.terminating
    }
    in_use = {
        leaving[slot].replica_key
        for state in (observed.placements.values() if leaving else ())
        if state.reservation and state.repair.evacuate
        for key, slots in state.reservation.slots_by_group.items()
        for slot in slots
        if slot in leaving and key not in state.broken and slot not in state.vacated_slots
    }
    return [pod for pod in leaving.values() if pod.replica_key in in_use]


def cannot_evict(observed: Observed, refusals: Mapping[str, str]) -> list[ClusterEvent]:
    """`refusals` has what the API server said of each pod, by UID."""
    pods = some(sorted(observed.pods[uid].name for uid in refusals))
    return [ClusterEvent("CannotEvict", f"{pods} must move: {min(refusals.values())}")] if refusals else []
