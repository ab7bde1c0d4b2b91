"""Finds other nodes for the steered pods that an evacuation wants to leave.

This is for a job that has no other host to move to. Its pods are deleted once the driver has left them,
their replacements get the same slots on the new nodes, and Ray restores the groups there.
"""

from collections.abc import Sequence

from rlplacement.api import names
from rlplacement.steering.batches import GatedPods, batches_without_plan
from rlplacement.steering.decision import DecisionBuilder
from rlplacement.steering.pod_shapes import PodDetails, read_shapes
from rlplacement.steering.slot_lifecycle import mark_leaving
from rlplacement.steering.slots import Slot
from rlplacement.steering.snapshot import ClusterSnapshot, SlotAssignment
from rlplacement.steering.without_plan import find_nodes_with_moves
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.levels import label_value


def pods_to_relocate(snapshot: ClusterSnapshot, placement: str) -> list[SlotAssignment]:
    """Sizing removes the unused replicas of its own groups, so those are left out."""
    sized = {name for name, group in snapshot.groups.items() if group.sized_by}
    leaving = [
        SlotAssignment(slot, pod)
        for pod in snapshot.pods_to_evacuate(placement)
        if pod.steered_for == placement and (slot := snapshot.table.by_pod.get(pod.uid)) and not slot.leaving
    ]
    in_use = {pod.replica_key for slot, pod in leaving if snapshot.has_bundles(slot)}
    return [each for each in leaving if each.pod.replica_key in in_use or each.pod.group not in sized]


def find_relocations(
    snapshot: ClusterSnapshot,
    placement: str,
    details: PodDetails,
    used: Sequence[NodeUse],
    gpu_resources: Sequence[str],
) -> list[list[Slot]]:
    """Each list has slots whose pods must be replaced together, marked as leaving, with their new nodes."""
    batches = batches_without_plan(snapshot, pods_to_relocate(snapshot, placement))
    builder = DecisionBuilder(
        batches, read_shapes(GatedPods(snapshot, tuple(batches)), details, gpu_resources), used
    )
    others = (each.reservation for name, each in snapshot.placements.items() if name != placement)
    pins_of_others = {pin for each in others if each for pin in each.pins}
    found = []
    for batch in batches:
        if not builder.supports_scheduling_rules(batch.assignments):
            continue
        with builder.with_room_freed(batch.assignments):
            running, nodes = find_nodes_with_moves(builder, batch)
        if nodes is None:
            continue
        moving = [slot for slot, pod in (*batch.assignments, *running) if nodes[slot.id] != pod.node]
        slots = [
            slot._replace(node=nodes.get(slot.id, slot.node), since=snapshot.now)
            for slot in mark_leaving(snapshot, moving)
        ]
        builder.placed |= nodes
        # Another placement has not asked for its groups to be moved.
        if slots and pins_of_others.isdisjoint((names.SLOT_ID, label_value(slot.id)) for slot in slots):
            found.append(slots)
    return found
