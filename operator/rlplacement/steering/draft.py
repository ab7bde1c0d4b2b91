"""A decision in the making: each task sees the nodes and the room that those before it have left."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from rlplacement.steering.room import Needs, Room
from rlplacement.steering.rules import (
    RIGOURS,
    Rules,
    escaped_mates,
    plan_rules,
    replica_ties,
    unslotted_hosts,
)
from rlplacement.steering.scene import Hold, Notice, RayPod, Scene, Seat, pods_of
from rlplacement.steering.search import Want
from rlplacement.steering.slots import Slot
from rlplacement.steering.triage import Triage
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.pods import Amounts


class Draft:
    def __init__(
        self, triage: Triage, needs: Mapping[str, Needs], room: Room, promised: Mapping[str, Amounts]
    ) -> None:
        """`promised` is what the room has set aside for each of this cluster's vacant slots."""
        self.scene: Scene = triage.scene
        self.needs, self.room, self._promised = needs, room, dict(promised)
        self._seats = [seat for task in triage.fills for seat in task.seats]
        self.table = self.scene.table
        self.holds = list(triage.holds)
        self.notices: list[Notice] = []
        self.sent: list[Seat] = []
        # By slot id, the nodes that others must keep their rules with.
        self.fixed = {key: node for key, node in self._places() if node and node in room.nodes}

    def _places(self) -> Iterator[tuple[str, str | None]]:
        yield from unslotted_hosts(self.scene).items()
        for slot in self.table.slots.values():
            if pod := self.scene.occupant(slot):
                yield slot.id, self.node_of(pod)
        for pods in self.scene.replica_pods.values():
            yield from escaped_mates(self.scene, pods[0]).items()

    @cached_property
    def rules(self) -> list[Rules]:
        """From those that keep the plans as good as they were, to those that are only required."""
        ties = replica_ties(self.scene, self._seats)
        rigours = RIGOURS if self.scene.reservations else RIGOURS[-1:]
        return [plan_rules(self.scene, rigour, ties) for rigour in rigours]

    def shape(self, pod: RayPod) -> PodShape:
        return self.needs[pod.uid].shape

    def node_of(self, pod: RayPod) -> str | None:
        """Where the pod is, or has been sent."""
        slot = self.table.by_pod.get(pod.uid)
        return pod.node or (slot.node if slot else None)

    def want(self, seat: Seat, near: str | None) -> Want:
        return Want(seat.slot.id, self.shape(seat.pod), near)

    def can_judge(self, seats: Sequence[Seat]) -> bool:
        """Holds the seats if not."""
        for _, pod in seats:
            if rules := self.needs[pod.uid].unjudged:
                message = (
                    f"steering cannot judge {' or '.join(rules)} in the pods of {pod.group}; "
                    "remove that from the template, or do not steer the group"
                )
                self.holds.append(Hold("CannotSteer", message, pods_of(seats)))
                return False
        return True

    @contextmanager
    def vacating(self, seats: Iterable[Seat]) -> Iterator[None]:
        """Meanwhile, the room that these slots or their pods have is free."""
        taken: list[tuple[str, Amounts, str | None]] = []
        for slot, pod in seats:
            if node := self.node_of(pod):
                taken.append((node, self.shape(pod).requests, None))
            elif slot.id in self._promised:
                taken.append((slot.node, self._promised[slot.id], slot.id))
        for node, amounts, _ in taken:
            self.room.give_back(node, amounts)
        yield
        for node, amounts, slot_id in taken:
            if slot_id is None or slot_id in self._promised:
                self.room.take(node, amounts)

    def send(self, seats: Iterable[Seat], nodes: Mapping[str, str]) -> None:
        """The room must have been taken."""
        for slot, pod in seats:
            sent = slot._replace(node=nodes[slot.id], pod=pod.uid, since=self.scene.now, leaving=False)
            self.sent.append(Seat(sent, pod))
            self.fixed[slot.id] = sent.node
            self._promised.pop(slot.id, None)

    def withdraw(self, slots: Sequence[Slot], scopes: Iterable[str]) -> None:
        """Stores slots whose pods are leaving, or whose next pods should go elsewhere."""
        self.table = self.table.with_slots(slots).with_retry(scopes)
        for slot in slots:
            self.fixed.pop(slot.id, None)
            self._promised.pop(slot.id, None)

    def left_out(self, shape: PodShape) -> str:
        """Words that end a refusal."""
        causes: Counter[str] = self.room.left_out(shape)
        listed = ", ".join(f"{count} {cause}" for cause, count in sorted(causes.items()))
        return f"; nodes left out: {listed}" if listed else ""
