"""Collects the nodes chosen for each batch of pods into a new slot table, with waiting pods and Events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from rlplacement.api.selector import Selector
from rlplacement.api.spelling import counted, some
from rlplacement.planner.pods.constraints import PendingPod, PodConstraints, SameDomain
from rlplacement.steering.batches import Batch
from rlplacement.steering.constraints import (
    STRICTEST_FIRST,
    constraints_of_plans,
    host_keys,
    latest_selectors,
    nodes_of_escaped_pods,
    nodes_of_unsteered_hosts,
    replica_constraints,
)
from rlplacement.steering.pod_shapes import PodShapes
from rlplacement.steering.slot_lifecycle import promised_room
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.steering.snapshot import ClusterEvent, SlotAssignment, WaitingPods, pods_of
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.levels import replica_rack
from rlplacement.topology.objects import Pod
from rlplacement.topology.pods import Amounts

_MAX_CLAIMS_LISTED = 3


@dataclass(frozen=True)
class Decision:
    table: SlotTable
    # These are the pods of the batches that got no nodes.
    waiting: tuple[WaitingPods, ...] = ()
    events: tuple[ClusterEvent, ...] = ()


class DecisionBuilder:
    """Each batch sees the nodes and the free room that the batches before it have left."""

    def __init__(self, batches: Sequence[Batch], pods: PodShapes, used: Iterable[NodeUse]) -> None:
        self.snapshot = snapshot = pods.snapshot
        self.table, self.shapes, self._affinity_sets = snapshot.table, pods.shapes, pods.affinity_sets
        self.waiting: list[WaitingPods] = []
        self.events: list[ClusterEvent] = []
        self.sent: list[SlotAssignment] = []
        self._assignments = [each for batch in batches for each in batch.assignments]
        self._promised = promised_room(snapshot)
        own = [*snapshot.use_of_bound_pods(), *self._promised.values()]
        avoided = {node for node, until in self.table.avoided_nodes.items() if until > snapshot.now}
        self.capacity = NodeCapacity(snapshot.nodes.values(), snapshot.levels, [*used, *own], avoided)
        # The nodes of all that new pods may have constraints with, by slot id or another unique key.
        self.placed = {key: node for key, node in self._known_nodes() if node and node in snapshot.nodes}

    def _known_nodes(self) -> Iterator[tuple[str, str | None]]:
        yield from nodes_of_unsteered_hosts(self.snapshot).items()
        for slot in self.table.slots.values():
            if pod := self.snapshot.occupant(slot):
                yield slot.id, self.node_of(pod)
        for pods in self.snapshot.pods_by_replica.values():
            yield from nodes_of_escaped_pods(self.snapshot, pods[0]).items()

    @cached_property
    def constraints(self) -> list[PodConstraints]:
        """Sets of constraints to try, from the strictest down to only what the specs require."""
        within = self.asked_by_pods(self._assignments)
        levels = STRICTEST_FIRST if self.snapshot.reservations else STRICTEST_FIRST[-1:]
        return [constraints_of_plans(self.snapshot, strictness, within) for strictness in levels]

    @cached_property
    def required_of_parts(self) -> PodConstraints:
        """What is required of segments and replicas, without what keeps the whole job together."""
        required = self.constraints[-1]
        return replace(required, same_domain=[each for each in required.same_domain if not each.whole_job])

    @cached_property
    def latest_selectors(self) -> dict[str, list[Selector]]:
        return latest_selectors(self.snapshot, [*self._assignments, *self._running()])

    def _running(self) -> Iterator[SlotAssignment]:
        pods = self.snapshot.pods
        return (
            SlotAssignment(slot, pods[uid]) for uid, slot in self.snapshot.table.by_pod.items() if uid in pods
        )

    @cached_property
    def planned_slots(self) -> dict[str, set[str]]:
        """By placement, the keys of the hosts of its plan."""
        reserved = ((name, each.reservation) for name, each in sorted(self.snapshot.placements.items()))
        return {name: set(host_keys(self.snapshot, own)) for name, own in reserved if own}

    def asked_by_pods(self, assignments: Iterable[SlotAssignment]) -> list[SameDomain]:
        """The slots that must share a domain whatever the plan, for `replica-within` or a pod affinity."""
        return [*replica_constraints(self.snapshot, assignments), *self._affinity_sets]

    def node_of(self, pod: Pod) -> str | None:
        """The node to which the pod is bound or has been sent."""
        slot = self.table.by_pod.get(pod.uid)
        return pod.node or (slot.node if slot else None)

    def pending_pod(self, assignment: SlotAssignment, near: str | None) -> PendingPod:
        slot, pod = assignment
        return PendingPod(slot.id, self.shapes[pod.uid], near, slot.replica_id, replica_rack(pod.labels))

    def placed_except(self, assignments: Iterable[SlotAssignment]) -> Mapping[str, str]:
        own = {each.slot.id for each in assignments}
        if self.placed.keys().isdisjoint(own):
            return self.placed
        return {key: node for key, node in self.placed.items() if key not in own}

    def supports_scheduling_rules(self, assignments: Sequence[SlotAssignment]) -> bool:
        """Whether we can evaluate every pod's scheduling rules. If not, the batch is recorded as waiting."""
        for _, pod in assignments:
            if message := self.shapes[pod.uid].why_not_steerable:
                self.waiting.append(WaitingPods("CannotSteer", message, pods_of(assignments)))
                return False
        return True

    @contextmanager
    def with_room_freed(self, assignments: Iterable[SlotAssignment]) -> Iterator[None]:
        """Within this block, what these pods hold and what their slots were promised counts as free."""
        freed: list[tuple[str, Amounts, str | None]] = []
        for slot, pod in assignments:
            if node := self.node_of(pod):
                freed.append((node, self.snapshot.pods[pod.uid].requests, None))
            elif slot.id in self._promised:
                freed.append((*self._promised[slot.id], slot.id))
        for node, amounts, _ in freed:
            self.capacity.give_back(node, amounts)
        yield
        for node, amounts, slot_id in freed:
            # A slot that has been given a new node meanwhile no longer needs its old promise.
            if slot_id is None or slot_id in self._promised:
                self.capacity.take(node, amounts)

    def send(self, assignments: Iterable[SlotAssignment], nodes: Mapping[str, str]) -> None:
        """Only records the pods' nodes, whose resources the search has already taken from `capacity`."""
        for slot, pod in assignments:
            sent = slot._replace(node=nodes[slot.id], pod=pod.uid, since=self.snapshot.now, leaving=False)
            self.sent.append(SlotAssignment(sent, pod))
            self.placed[slot.id] = sent.node
            self._promised.pop(slot.id, None)

    def retry(self, slots: Sequence[Slot], retry_keys: Iterable[str]) -> None:
        """Records slots whose pods are to be deleted, or whose next pods should go to other nodes."""
        restarted = (slot._replace(since=self.snapshot.now) for slot in slots)
        self.table = self.table.with_slots(restarted).with_retry(retry_keys)
        for slot in slots:
            self.placed.pop(slot.id, None)
            self._promised.pop(slot.id, None)

    def build(self) -> Decision:
        """New slots get the lowest node ranks that are free, in the order of the topology."""
        taken = {slot.rank for slot in self.table.slots.values()}
        ranks = (rank for rank in count(1) if rank not in taken)
        sent = sorted((each.slot for each in self.sent), key=lambda s: (self.capacity.sort_key(s.node), s))
        table = self.table.with_slots(slot if slot.rank else slot._replace(rank=next(ranks)) for slot in sent)
        summary = [ClusterEvent("Steered", self._describe_sent())] if sent else []
        return Decision(table, tuple(self.waiting), (*self.events, *summary))

    def _describe_sent(self) -> str:
        capacity, nodes = self.capacity, {each.slot.node for each in self.sent}
        text = f"sent {counted(len(self.sent), 'pod')} to {counted(len(nodes), 'node')}"
        if all(capacity.domains[node][-1] for node in nodes):
            domains = capacity.split_by_domain(nodes, capacity.node_depth - 1)
            text += f" in {counted(len(domains), capacity.level_names[-1])}"
        if claims := sorted(
            {claim for _, pod in self.sent for claim in self.shapes[pod.uid].unjudged_claims}
        ):
            text += f"; left to the scheduler: {some(claims, _MAX_CLAIMS_LISTED)}"
        return text
