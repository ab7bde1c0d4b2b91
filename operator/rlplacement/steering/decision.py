"""Collects the nodes chosen for each batch of pods into a new slot table, with waiting pods and Events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from rlplacement.api.selector import Selector
from rlplacement.api.spelling import counted, some
from rlplacement.planner.pods.constraints import PendingPod, PodConstraints, SameDomain, connected_sets
from rlplacement.steering.batches import Batch
from rlplacement.steering.constraints import (
    STRICTEST_FIRST,
    constraints_of_plans,
    host_keys,
    hosts_of_gpu_replicas,
    latest_selectors,
    nodes_of_escaped_pods,
    nodes_of_unsteered_hosts,
    replica_constraints,
)
from rlplacement.steering.observed import PodInSlot, pods_of
from rlplacement.steering.pod_moves import start_move
from rlplacement.steering.pod_shapes import PodShapes
from rlplacement.steering.reports import ClusterEvent, WaitingPods
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.slot_lifecycle import promised_room
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKinds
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
    # What a placement's `Sized` condition should say.
    sizing: SizingReport | None = None
    # Each has the new nodes, by slot id, of pods at risk that must be replaced together.
    relocations: tuple[Mapping[str, str], ...] = ()
    # The UIDs of the pods at risk that have other nodes to go to, but may not be evicted.
    unevictable: frozenset[str] = frozenset()

    def noting(self, note: str) -> "Decision":
        """Adds to the end of each message about a lack of room."""
        sizing, end = self.sizing, f"; {note}" if note else ""
        waiting = (
            w._replace(message=w.message + end) if w.reason == "DoesNotFit" else w for w in self.waiting
        )
        if sizing and sizing.reason == "DoesNotFit":
            sizing = replace(sizing, message=sizing.message + end)
        return replace(self, waiting=tuple(waiting), sizing=sizing)


class DecisionBuilder:
    """Each batch sees the nodes and the free room that the batches before it have left."""

    def __init__(self, batches: Sequence[Batch], pods: PodShapes, used: Iterable[NodeUse]) -> None:
        self.observed = observed = pods.observed
        self.table, self.shapes, self._affinity_sets = observed.table, pods.shapes, pods.affinity_sets
        self.waiting: list[WaitingPods] = []
        self.events: list[ClusterEvent] = []
        self.sent: list[PodInSlot] = []
        self._members = [each for batch in batches for each in batch.members]
        self._promised = promised_room(observed)
        own = [*observed.use_of_bound_pods(), *self._promised.values()]
        avoided = {node for node, until in self.table.avoided_nodes.items() if until > observed.now}
        self.capacity = NodeCapacity(
            observed.nodes.values(), observed.levels, [*used, *own], avoided | observed.just_failed
        )
        self._chosen: list[Slot] = []

    @cached_property
    def placed(self) -> dict[str, str]:
        """The nodes of all that new pods may have constraints with, by slot id or another unique key."""
        return {key: node for key, node in self._known_nodes() if node and node in self.observed.nodes}

    def _known_nodes(self) -> Iterator[tuple[str, str | None]]:
        yield from nodes_of_unsteered_hosts(self.observed).items()
        for slot in self.table.slots.values():
            if pod := self.observed.occupant(slot):
                yield slot.id, self.node_of(pod)
        for pods in self.observed.pods_by_replica.values():
            yield from nodes_of_escaped_pods(self.observed, pods[0]).items()

    @cached_property
    def constraints(self) -> list[PodConstraints]:
        """Sets of constraints to try, from the strictest down to only what the specs require."""
        within = self.asked_by_pods(self._members)
        levels = STRICTEST_FIRST if self.observed.reservations else STRICTEST_FIRST[-1:]
        return [constraints_of_plans(self.observed, strictness, within) for strictness in levels]

    @cached_property
    def required_of_parts(self) -> PodConstraints:
        """What is required of segments and replicas, without what keeps the whole job together."""
        required = self.constraints[-1]
        return replace(required, same_domain=[each for each in required.same_domain if not each.whole_job])

    @cached_property
    def latest_selectors(self) -> dict[str, list[Selector]]:
        return latest_selectors(self.observed, [*self._members, *self._running()])

    def _running(self) -> Iterator[PodInSlot]:
        pods = self.observed.pods
        return (PodInSlot(slot, pods[uid]) for uid, slot in self.observed.table.by_pod.items() if uid in pods)

    @cached_property
    def planned_slots(self) -> dict[str, set[str]]:
        """By placement, the keys of the hosts of its plan."""
        reserved = ((name, each.reservation) for name, each in sorted(self.observed.placements.items()))
        return {name: set(host_keys(self.observed, own)) for name, own in reserved if own}

    @cached_property
    def gpu_kinds(self) -> GpuKinds:
        return frozenset(self.capacity.gpu_kinds.values()) - {UNKNOWN_KIND}

    @cached_property
    def slots_sharing_replicas(self) -> dict[str, frozenset[str]]:
        """By slot id, the slots that should have GPUs of one kind, because replicas tie them together."""
        return connected_sets(hosts_of_gpu_replicas(self.observed))

    def asked_by_pods(self, members: Iterable[PodInSlot]) -> list[SameDomain]:
        """The slots that must share a domain whatever the plan, for `replica-within` or a pod affinity."""
        return [*replica_constraints(self.observed, members), *self._affinity_sets]

    def node_of(self, pod: Pod) -> str | None:
        """The node to which the pod is bound or has been sent."""
        slot = self.table.by_pod.get(pod.uid)
        return pod.node or (slot.node if slot else None)

    def pending_pod(self, member: PodInSlot, near: str | None) -> PendingPod:
        slot, pod = member
        return PendingPod(slot.id, self.shapes[pod.uid], near, slot.replica_id, replica_rack(pod.labels))

    def placed_except(self, members: Iterable[PodInSlot]) -> Mapping[str, str]:
        own = {each.slot.id for each in members}
        if self.placed.keys().isdisjoint(own):
            return self.placed
        return {key: node for key, node in self.placed.items() if key not in own}

    def supports_scheduling_rules(self, members: Sequence[PodInSlot]) -> bool:
        """Whether we can evaluate every pod's scheduling rules. If not, the batch is recorded as waiting."""
        for _, pod in members:
            if message := self.shapes[pod.uid].why_not_steerable:
                self.waiting.append(WaitingPods("CannotSteer", message, pods_of(members)))
                return False
        return True

    @contextmanager
    def with_room_freed(self, members: Iterable[PodInSlot]) -> Iterator[None]:
        """Within this block, what these pods hold and what their slots were promised counts as free."""
        freed: list[tuple[str, Amounts, str | None]] = []
        for slot, pod in members:
            if node := self.node_of(pod):
                freed.append((node, self.observed.pods[pod.uid].requests, None))
            elif slot.id in self._promised:
                freed.append((*self._promised[slot.id], slot.id))
        for node, amounts, _ in freed:
            self.capacity.give_back(node, amounts)
        yield
        for node, amounts, slot_id in freed:
            # A slot that has been given a new node meanwhile no longer needs its old promise.
            if slot_id is None or slot_id in self._promised:
                self.capacity.take(node, amounts)

    def send(self, members: Iterable[PodInSlot], nodes: Mapping[str, str]) -> None:
        """Only records the pods' nodes, whose resources the search has already taken from `capacity`."""
        for slot, pod in members:
            sent = slot._replace(node=nodes[slot.id], pod=pod.uid, since=self.observed.now, leaving=False)
            self.sent.append(PodInSlot(sent, pod))
            self._chosen.append(sent)
            self.placed[slot.id] = sent.node
            self._promised.pop(slot.id, None)

    def promise(self, slots: Iterable[Slot], nodes: Mapping[str, str]) -> None:
        """Records the nodes to which the slots' next pods are to go."""
        for slot in slots:
            self._chosen.append(slot._replace(node=nodes[slot.id], since=self.observed.now))
            self._promised.pop(slot.id, None)

    def move(
        self, slots: Sequence[Slot], nodes: Mapping[str, str], why: ClusterEvent, held_up: Sequence[PodInSlot]
    ) -> None:
        """Has the slots' running pods replaced. The gated pods in `held_up` wait until that is done."""
        self.table = start_move(self.observed, self.table, slots, nodes)
        self.events.append(why)
        self.waiting.append(WaitingPods("WaitingForPods", why.message, pods_of(held_up)))
        for slot in slots:
            self.placed.pop(slot.id, None)

    def build(self) -> Decision:
        """New slots get the lowest node ranks that are free, in the order of the topology."""
        taken = {slot.rank for slot in self.table.slots.values()}
        ranks = (rank for rank in count(1) if rank not in taken)
        chosen = sorted(self._chosen, key=lambda slot: (self.capacity.sort_key(slot.node), slot))
        table = self.table.with_slots(
            each if each.rank else each._replace(rank=next(ranks)) for each in chosen
        )
        summary = [ClusterEvent("Steered", self._describe_sent())] if self.sent else []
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
