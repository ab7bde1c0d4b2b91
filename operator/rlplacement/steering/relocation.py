"""Finds other nodes for the steered pods that an evacuation wants to leave.

This is for a job that has no other host to move to. Its pods are deleted once the driver has left them,
their replacements get the same slots on the new nodes, and Ray restores the groups there.
"""

from collections.abc import Mapping, Sequence

from rlplacement.api import names
from rlplacement.api.spelling import some
from rlplacement.steering.batches import Batch
from rlplacement.steering.decision import Decision, DecisionBuilder
from rlplacement.steering.idle_pods import is_idle
from rlplacement.steering.observed import Observed, PodInSlot
from rlplacement.steering.pod_moves import cannot_evict, start_move, with_whole_replicas
from rlplacement.steering.reports import ClusterEvent
from rlplacement.steering.slots import Slot
from rlplacement.steering.without_plan import find_nodes_with_moves
from rlplacement.topology.levels import label_value


def pods_to_relocate(observed: Observed, placement: str) -> list[PodInSlot]:
    """Sizing removes the unused replicas of its own groups, so those are left out."""
    sized = {name for name, group in observed.groups.items() if group.sized_by}
    leaving = [
        PodInSlot(slot, pod)
        for pod in observed.pods_to_evacuate(placement)
        if pod.steered_for == placement and (slot := observed.table.by_pod.get(pod.uid)) and not slot.leaving
    ]
    in_use = {pod.replica_key for slot, pod in leaving if observed.has_bundles(slot)}
    return [each for each in leaving if each.pod.replica_key in in_use or each.pod.group not in sized]


def find_relocations(builder: DecisionBuilder, placement: str, batches: Sequence[Batch]) -> Decision:
    observed = builder.observed
    others = (each.reservation for name, each in observed.placements.items() if name != placement)
    pins_of_others = {pin for each in others if each for pin in each.pins}
    found = []
    for batch in batches:
        if not builder.supports_scheduling_rules(batch.members):
            continue
        with builder.with_room_freed(batch.members):
            running, nodes = find_nodes_with_moves(builder, batch)
        if nodes is None:
            continue
        moving = [slot for slot, pod in (*batch.members, *running) if nodes[slot.id] != pod.node]
        new_nodes = {slot.id: nodes.get(slot.id, slot.node) for slot in with_whole_replicas(observed, moving)}
        builder.placed.update(nodes)
        # Another placement has not asked for its groups to be moved.
        if new_nodes and pins_of_others.isdisjoint((names.SLOT_ID, label_value(each)) for each in new_nodes):
            found.append(new_nodes)
    return Decision(observed.table, relocations=tuple(found))


def may_leave(observed: Observed, placement: str, slot: Slot) -> bool:
    if observed.has_bundles(slot):
        return label_value(slot.id) in observed.placements[placement].vacated_slots
    return slot.pod not in observed.pods or is_idle(observed, [observed.pods[slot.pod]])


def relocate(observed: Observed, placement: str, found: Decision, refusals: Mapping[str, str]) -> Decision:
    """Starts the moves that drivers have got out of the way of. `refusals` are from a dry run, by pod UID.

    The others are left out, since drivers must not stop for a move that a disruption budget then holds up.
    """
    slots, events = observed.table.slots, cannot_evict(observed, refusals)
    allowed = tuple(each for each in found.relocations if not any(slots[key].pod in refusals for key in each))
    ready = (each for each in allowed if all(may_leave(observed, placement, slots[key]) for key in each))
    if nodes := {key: node for each in ready for key, node in each.items()}:
        message = f"replacing the pods of slot {some(sorted(nodes))}, to leave a node at risk"
        events.append(ClusterEvent("MovingPods", message))
    table = start_move(observed, observed.table, map(slots.__getitem__, nodes), nodes)
    return Decision(table, events=tuple(events), relocations=allowed, unevictable=frozenset(refusals))
