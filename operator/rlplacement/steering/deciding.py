"""Carries out a cluster's tasks. The outcome is a new slot table, to be stored before any pod is touched."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, count

from rlplacement.api.spelling import counted
from rlplacement.steering.draft import Draft
from rlplacement.steering.filling import fill
from rlplacement.steering.launching import launch
from rlplacement.steering.room import Needs, Room
from rlplacement.steering.scene import Hold, Notice
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.steering.triage import Triage
from rlplacement.steering.upkeep import promises
from rlplacement.topology.pods import Amounts


@dataclass(frozen=True)
class Decision:
    table: SlotTable
    holds: tuple[Hold, ...] = ()
    notices: tuple[Notice, ...] = ()


def decide(triage: Triage, needs: Mapping[str, Needs], taken: Iterable[tuple[str, Amounts]]) -> Decision:
    """`needs` has each of the cluster's pods, by UID.

    `taken` is what all other bound pods use of each node, and the `promises` of all other clusters.
    """
    scene = triage.scene
    own = promises(scene, {uid: each.shape.requests for uid, each in needs.items()})
    bound = [(p.node, needs[uid].shape.requests) for uid, p in scene.pods.items() if p.node and not p.ended]
    shunned = {node for node, until in scene.table.shunned.items() if until > scene.now}
    room = Room(scene.nodes, scene.levels, chain(taken, bound, own.values()), shunned)
    draft = Draft(triage, needs, room, {slot: amounts for slot, (_, amounts) in own.items()})
    for fill_task in triage.fills:
        fill(draft, fill_task)
    for launch_task in triage.launches:
        launch(draft, launch_task)
    if not draft.sent:
        return Decision(draft.table, tuple(draft.holds), tuple(draft.notices))
    notices = (*draft.notices, Notice("Steered", _summary(draft)))
    return Decision(draft.table.with_slots(_ranked(draft)), tuple(draft.holds), notices)


def _ranked(draft: Draft) -> list[Slot]:
    """New slots get the lowest node ranks that are free, along the topology."""
    taken = {slot.rank for slot in draft.table.slots.values()}
    ranks = (rank for rank in count(1) if rank not in taken)
    slots = sorted((seat.slot for seat in draft.sent), key=lambda s: (draft.room.position(s.node), s))
    return [slot if slot.rank else slot._replace(rank=next(ranks)) for slot in slots]


def _summary(draft: Draft) -> str:
    room, nodes = draft.room, {seat.slot.node for seat in draft.sent}
    text = f"sent {counted(len(draft.sent), 'pod')} to {counted(len(nodes), 'node')}"
    if not all(room.domains[node][-1] for node in nodes):
        return text
    return f"{text} in {counted(len(room.split(nodes, room.node_depth - 1)), room.levels[-1].name)}"
