"""Starts the replacement of running pods, which is the only way in which a steered pod changes nodes.

The move is stored in the slots before any pod is evicted. KubeRay then makes new pods, which get the slots.
"""

from collections.abc import Iterable, Mapping

from rlplacement.api.spelling import some
from rlplacement.steering.node_requests import pods_done_asking
from rlplacement.steering.observed import ClusterEvent, Observed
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


def with_whole_replicas(observed: Observed, slots: Iterable[Slot]) -> list[Slot]:
    """Adds the slots whose pods KubeRay would delete along with these."""
    found = {slot.id: slot for slot in slots}
    for slot in list(found.values()):
        if (pod := observed.pods.get(slot.pod)) and pod.replica_name:
            found |= {other.id: other for other in observed.table.replicas[slot.replica_id]}
    return list(found.values())


def leaving_pods(observed: Observed) -> list[Pod]:
    """A silent pod's move is not stored, so that it stays if it comes back before it could be evicted."""
    uids = {slot.pod for slot in observed.table.slots.values() if slot.leaving} | observed.silent_pods
    pods = map(observed.pods.get, sorted(uids | pods_done_asking(observed)))
    return [pod for pod in pods if pod and not pod.terminating]


def cannot_evict(observed: Observed, refusals: Mapping[str, str]) -> list[ClusterEvent]:
    """`refusals` has what the API server said of each pod, by UID."""
    pods = some(sorted(observed.pods[uid].name for uid in refusals))
    return [ClusterEvent("CannotEvict", f"{pods} must move: {min(refusals.values())}")] if refusals else []
