"""Chooses nodes for a cluster's batches. The new slot table is stored before any pod is touched."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlplacement.steering.batches import GatedPods
from rlplacement.steering.decision import Decision, DecisionBuilder
from rlplacement.steering.pod_shapes import PodDetails, read_shapes
from rlplacement.steering.slot_lifecycle import promised_room
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.snapshot import ClusterSnapshot
from rlplacement.steering.with_plan import send_for_pending_edits, send_with_plan
from rlplacement.steering.without_plan import send_back_to_old_nodes, send_without_plan
from rlplacement.topology.capacity import NodeCapacity, NodeUse


def choose_nodes(
    gated: GatedPods, details: PodDetails, used: Iterable[NodeUse], gpu_resources: Sequence[str]
) -> Decision:
    """`used` is all that other pods hold or have been promised."""
    builder = DecisionBuilder(gated.batches, read_shapes(gated, details, gpu_resources), used)
    judged = [batch for batch in gated.batches if builder.supports_scheduling_rules(batch.assignments)]
    for batch in send_back_to_old_nodes(builder, send_for_pending_edits(builder, judged)):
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
