"""Chooses nodes for a cluster's batches. The new slot table is stored before any pod is touched."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlplacement.steering.batches import GatedPods
from rlplacement.steering.decision import Decision, DecisionBuilder
from rlplacement.steering.gate_patch import spec_before_steering
from rlplacement.steering.slot_lifecycle import promised_room
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.snapshot import ClusterSnapshot
from rlplacement.steering.with_plan import send_for_pending_edits, send_with_plan
from rlplacement.steering.without_plan import send_without_plan
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.kuberay import PodShape, shape_of_pod


def choose_nodes(
    gated: GatedPods,
    bodies: Mapping[str, Mapping[str, Any]],
    used: Iterable[NodeUse],
    gpu_resources: Sequence[str],
) -> Decision:
    """`bodies` has the cluster's pods by UID, and `used` all that other pods hold or have been promised."""
    shapes, distinct = {}, dict[str, PodShape]()
    for uid, pod in gated.snapshot.pods.items():
        shape = shape_of_pod(
            spec_before_steering(bodies[uid]) if uid in bodies else {}, pod.labels, gpu_resources
        )
        # Equal shapes must be one object, because free room is cached by a shape's identity.
        shapes[uid] = distinct.setdefault(repr(shape), shape)
    builder = DecisionBuilder(gated, shapes, used)
    judged = [batch for batch in gated.batches if builder.supports_scheduling_rules(batch.assignments)]
    for batch in send_for_pending_edits(builder, judged):
        if batch.plan_for:
            send_with_plan(builder, batch.plan_for, batch.assignments)
        else:
            send_without_plan(builder, batch)
    return builder.build()


def lost_its_room(
    snapshot: ClusterSnapshot, chosen: SlotTable, used_then: Iterable[NodeUse], used_now: Iterable[NodeUse]
) -> bool:
    """Whether others have taken so much of a newly chosen node meanwhile that the pods no longer fit."""
    changed = {slot.node for slot in chosen.slots.values() if slot != snapshot.table.slots.get(slot.id)}
    nodes = [snapshot.nodes[name] for name in changed & snapshot.nodes.keys()]
    own = [*snapshot.use_of_bound_pods(), *promised_room(replace(snapshot, table=chosen)).values()]
    then, now = (NodeCapacity(nodes, (), [*own, *used]).overdrawn() for used in (used_then, used_now))
    return any(amount > then.get(key, 0) for key, amount in now.items())
