"""All that is known of one RayCluster's pods, slots and nodes, and which slots are therefore vacant."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec, Repair
from rlplacement.planner.replicas.shortfall import shortfall_of
from rlplacement.steering.slots import Slot, SlotTable
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.hosts import pinned_hosts
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.levels import Level, label_value
from rlplacement.topology.nodes import NOT_READY, unusable_because
from rlplacement.topology.notices import notices_of, risk_of
from rlplacement.topology.objects import Pod
from rlplacement.topology.pods import add_amounts
from rlplacement.topology.ray_resources import ResourceUse

# No pod is deleted on the word of a poll that is older than this.
_MAX_POLL_AGE_SECONDS = 15
# A kubelet reports the end of a container within this time.
_KUBELET_REPORT_SECONDS = 3


@dataclass(frozen=True)
class PlacementState:
    """An RLPlacement that refers to this cluster."""

    # This is the latest spec or, if that is invalid, a sentence that says why.
    spec: PlacementSpec | str
    reservation: Reservation | None = None
    # Whether the reservation was made for the latest spec.
    up_to_date: bool = False
    # The nodes that the placement's annotation names. The pods that are steered for it stay off them.
    avoided_nodes: frozenset[str] = frozenset()
    # By key, since when each of the reservation's broken groups has been so.
    broken: Mapping[str, float] = field(default_factory=dict)
    # Whether its RayJob has finished, so that it wants no pods.
    has_ended: bool = False
    uid: str = ""
    generation: int = 0
    # Whether sizing may change its worker groups now.
    is_sized: bool = False
    # The `slot-id` labels of the pods that its stored moves are ready to replace.
    vacated_slots: frozenset[str] = frozenset()

    @cached_property
    def is_complete(self) -> bool:
        """Whether the latest spec is reserved with all of its surplus replicas and spares."""
        return self.up_to_date and self.reservation is not None and not shortfall_of(self.reservation)

    @property
    def is_stalled(self) -> bool:
        """Whether the job should run, and has no groups or broken ones."""
        is_wanted = isinstance(self.spec, PlacementSpec) and not self.has_ended
        return is_wanted and (self.reservation is None or bool(self.broken))

    @property
    def repair(self) -> Repair:
        """The latest policy, or after an invalid edit that of the plan in force."""
        spec = self.spec if isinstance(self.spec, PlacementSpec) else self.without_edit().spec
        return spec.repair if isinstance(spec, PlacementSpec) else Repair()

    def without_edit(self) -> "PlacementState":
        """The placement as it runs while its latest spec is refused."""
        return replace(self, spec=self.reservation.spec, up_to_date=True) if self.reservation else self


class PodLoss(NamedTuple):
    """When a slot's pod was first seen gone. A pod that was deleted by force may still be running."""

    at: float
    may_be_running: bool


class RayPoll(NamedTuple):
    """What steering needs from the latest poll of Ray."""

    began_at: float
    # The `slot-id` labels of the live Ray nodes.
    live_slots: frozenset[str]
    # What groups and actors that belong to no placement hold, by pod name.
    foreign_use: Sequence[ResourceUse] = ()
    # The names of the pods that have a bundle, an actor or a task, or None unless all of those were listed.
    busy_pods: frozenset[str] | None = None
    # The names of the pods of the live Ray nodes, or None unless all of those are known.
    live_pods: frozenset[str] | None = None
    # When the number of live or of desired workers last changed.
    workers_changed_at: float = 0


class PodInSlot(NamedTuple):
    """A slot with the pod that has it, or with the gated pod that is to get it."""

    slot: Slot
    pod: Pod


def pods_of(members: Iterable[PodInSlot]) -> tuple[Pod, ...]:
    return tuple(each.pod for each in members)


@dataclass(frozen=True, kw_only=True)
class Observed:
    now: float
    # The RayCluster's name.
    name: str = ""
    levels: tuple[Level, ...]
    # Nodes, worker groups and placements are by name, and pods by UID.
    nodes: Mapping[str, Mapping[str, Any]]
    groups: Mapping[str, WorkerGroup]
    placements: Mapping[str, PlacementState]
    pods: Mapping[str, Pod]
    table: SlotTable
    # See `RayCluster`.
    cannot_create_workers: bool = False
    # The nodes that the placements have just lost. A search first tries to do without them.
    just_failed: frozenset[str] = frozenset()
    # This is None while Ray cannot be asked.
    ray: RayPoll | None = None
    lost_pods: Mapping[str, PodLoss] = field(default_factory=dict)
    # By pod UID, since when Ray has lost each pod that Kubernetes still calls ready.
    missing_from_ray: Mapping[str, float] = field(default_factory=dict)
    # By UID, the node of each pod that has asked for one and got it. Among `pods`, it still counts as gated.
    held_nodes: Mapping[str, str] = field(default_factory=dict)
    # By pod UID, what the scheduler said about a pod that it could not bind.
    unschedulable: Mapping[str, str] = field(default_factory=dict)
    # The UIDs of the pods whose eviction was last refused.
    unevictable: frozenset[str] = frozenset()

    @property
    def level_names(self) -> tuple[str, ...]:
        return tuple(level.name for level in self.levels)

    @cached_property
    def depths(self) -> dict[str, int]:
        """Each level's position, with `host` last."""
        return {name: depth for depth, name in enumerate((*self.level_names, names.HOST_LEVEL))}

    @cached_property
    def reservations(self) -> list[Reservation]:
        return [each.reservation for each in self.placements.values() if each.reservation]

    @cached_property
    def pods_by_replica(self) -> dict[str | None, list[Pod]]:
        """The pods that are not terminating, by KubeRay's replica name."""
        found: dict[str | None, list[Pod]] = {}
        for pod in self.pods.values():
            if pod.replica_name and not pod.terminating:
                found.setdefault(pod.replica_name, []).append(pod)
        return found

    @cached_property
    def pinned_slots(self) -> set[str]:
        """The `slot-id` labels of the slots that have bundles."""
        return {value for each in self.reservations for label, value in each.pins if label == names.SLOT_ID}

    @property
    def has_recent_poll(self) -> bool:
        return self.ray is not None and self.now - self.ray.began_at < _MAX_POLL_AGE_SECONDS

    @cached_property
    def pod_counts(self) -> Counter[str]:
        """By worker group, the pods that are not terminating."""
        return Counter(pod.group for pod in self.pods.values() if not pod.terminating and not pod.head)

    def with_devices(self, devices: DeviceCounter, namespace: str) -> "Observed":
        """Adds the counted devices to what the nodes have, and to what the pods and their templates take."""
        groups = {}
        for name, group in self.groups.items():
            requests = add_amounts(group.shape.requests, devices.asked_by(namespace, group.shape.claims))
            groups[name] = replace(
                group, shape=replace(devices.shape_with_devices(group.shape), requests=requests)
            )
        return replace(
            self,
            nodes={name: devices.node_with_devices(node) for name, node in self.nodes.items()},
            pods={uid: devices.pod_with_devices(pod) for uid, pod in self.pods.items()},
            groups=groups,
        )

    def use_of_bound_pods(self) -> list[NodeUse]:
        return [(pod.node, pod.requests) for pod in self.pods.values() if pod.node and not pod.ended]

    @cached_property
    def on_unready_nodes(self) -> set[str]:
        """The UIDs of the pods whose nodes are NotReady or gone."""
        used = self.nodes.keys() & {pod.node for pod in self.pods.values()}
        ready = {name for name in used if unusable_because(self.nodes[name]) != NOT_READY}
        return {uid for uid, pod in self.pods.items() if pod.node and pod.node not in ready}

    def has_bundles(self, slot: Slot) -> bool:
        """Whether a placement has pinned bundles to this slot."""
        return label_value(slot.id) in self.pinned_slots

    @cached_property
    def pods_in_plans(self) -> set[str]:
        """By UID. A pod that escaped the gate has no slot, so its host is named after it or its node."""
        found = {slot.pod for label, slot in self.table.by_label.items() if label in self.pinned_slots}
        if hosts := set[str]().union(*(pinned_hosts(each)[1] for each in self.reservations)):
            found |= {uid for uid, pod in self.pods.items() if pod.name in hosts or pod.node in hosts}
        return found

    def pods_to_evacuate(self, placement: str) -> list[Pod]:
        """The worker pods on nodes that the placement wants to leave, and the rest of their replicas."""
        spec = self.placements[placement].spec
        if not (isinstance(spec, PlacementSpec) and spec.repair.evacuate):
            return []
        at_risk = {
            pod.replica_key
            for pod in self._workers_with_notices
            if risk_of(self.nodes[pod.node or ""], pod=pod.name, placement=placement)
        }
        return [pod for pod in self._bound_workers if pod.replica_key in at_risk] if at_risk else []

    @cached_property
    def _bound_workers(self) -> list[Pod]:
        return [
            pod for pod in self.pods.values() if pod.node in self.nodes and not (pod.head or pod.terminating)
        ]

    @cached_property
    def _workers_with_notices(self) -> list[Pod]:
        return [pod for pod in self._bound_workers if notices_of(self.nodes[pod.node or ""])]

    def _sizer_of(self, group_name: str) -> str | None:
        """The placement that can have a pod of this group replaced before the pod has ended, if any.

        KubeRay makes no pod at all while a replica of several hosts is terminating.
        """
        group = self.groups.get(group_name)
        state = self.placements.get(group.sized_by or "") if group else None
        is_single_host = group is not None and group.shape.hosts_per_replica == 1
        return group.sized_by if group and state and state.is_sized and is_single_host else None

    @cached_property
    def silent_pods(self) -> set[str]:
        """The UIDs of the pods that Ray has lost, and whose kubelets have said nothing of it.

        Kubernetes needs most of a minute to find such a node NotReady, so sizing replaces them first.
        """
        overdue = (
            self.pods[uid]
            for uid, since in self.missing_from_ray.items()
            if self.ray and self.ray.began_at > since and self.now >= since + _KUBELET_REPORT_SECONDS
        )
        return {pod.uid for pod in overdue if self._sizer_of(pod.group)}

    @cached_property
    def given_up_slots(self) -> set[str]:
        """The ids of the slots whose groups go to new pods in other slots, and do not wait to heal.

        A deleted pod keeps its slot for as long as it works on, so its evacuation cannot use that slot.
        """

        def is_given_up(slot: Slot, placement: str) -> bool:
            assignment, pod = self.table.assignments.get(placement), self.pods.get(slot.pod)
            if assignment and assignment.is_complete:
                return slot.id not in assignment.hosts
            spec, live = self.placements[placement].spec, self.ray.live_slots if self.ray else ()
            works_on = pod is not None and not pod.ended and label_value(slot.id) in live
            return (
                works_on and isinstance(spec, PlacementSpec) and spec.repair.evacuate and spec.repair.replan
            )

        return {
            slot.id
            for slot in self.empty_slots
            if self.has_bundles(slot) and not slot.leaving
            if (placement := self._sizer_of(slot.group)) and is_given_up(slot, placement)
        }

    def terminating_pods(self, group: str) -> list[Pod]:
        """Those that KubeRay still counts among a group's replicas, so that it does not replace them."""
        named = self.groups[group].workers_to_delete
        return [p for p in self.pods.values() if p.terminating and p.group == group and p.name not in named]

    def is_replaced_early(self, pod: Pod) -> bool:
        """Whether this terminating pod's groups can have another pod before this one has ended."""
        slot = self.table.by_pod.get(pod.uid)
        has_left_its_slot = slot is None and names.SLOT_ANNOTATION in pod.annotations
        is_given_up = slot is not None and slot.id in self.given_up_slots
        return has_left_its_slot or is_given_up or pod.uid in self.silent_pods

    def count_replaced_early(self, group: str) -> int:
        return sum(map(self.is_replaced_early, self.terminating_pods(group)))

    @cached_property
    def empty_slots(self) -> list[Slot]:
        """A slot whose pod may not be evicted is left out: a pod that waited for it would use the budget."""
        empty = (slot for slot in self.table.slots.values() if not self.occupant(slot))
        return sorted(slot for slot in empty if slot.pod not in self.unevictable)

    def vacant_slots(self, group: str) -> list[Slot]:
        """The slots that have no pod, of the replicas in which bundles are waiting for one."""
        vacant = [s for s in self.empty_slots if s.group == group and s.id not in self.given_up_slots]
        awaited = {slot.replica_id for slot in vacant if self.has_bundles(slot)}
        return [slot for slot in vacant if slot.replica_id in awaited]

    def groups_sized_by(self, placement: str) -> dict[str, WorkerGroup]:
        return {name: group for name, group in self.groups.items() if group.sized_by == placement}

    @cached_property
    def unsent_pods(self) -> list[Pod]:
        """The gated pods that have not been given a node."""
        gated = (pod for pod in self.pods.values() if pod.gates and pod.gated and not pod.terminating)
        return [pod for pod in gated if pod.uid not in self.table.by_pod]

    def pods_without_slots(self, group: str) -> list[Pod]:
        return [pod for pod in self.unsent_pods if pod.group == group]

    def unfilled_slots(self, placement: str) -> list[Slot]:
        """The slots to which the placement's assignment has given nodes, and which wait for new pods."""
        assignment = self.table.assignments.get(placement)
        hosts = set(assignment.hosts if assignment and self.empty_slots else ())
        return [slot for slot in self.empty_slots if slot.id in hosts and not self.has_bundles(slot)]

    def occupant(self, slot: Slot) -> Pod | None:
        """The slot's pod, unless it is terminating or about to be deleted."""
        pod = self.pods.get(slot.pod)
        return pod if pod and not pod.terminating and not slot.leaving else None

    def pods_to_come(self, group: str) -> int:
        """How many pods of a worker group KubeRay has yet to create, of those that anything waits for."""
        if (
            group not in self.groups
            or (missing := self.groups[group].shape.count - self.pod_counts[group]) <= 0
        ):
            return 0
        return max(0, missing - self.count_replaced_early(group))
