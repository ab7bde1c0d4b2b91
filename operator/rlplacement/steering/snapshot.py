"""All that steering knows about one RayCluster, and the values in which it reports back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.steering.slots import Slot, SlotTable, placement_retry_key
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.levels import Level, label_value
from rlplacement.topology.objects import Pod
from rlplacement.topology.pods import add_amounts
from rlplacement.topology.ray_resources import ResourceUse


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


WaitReason = Literal["WaitingForPods", "WaitingForPlacement", "WaitingForSlot", "CannotSteer", "DoesNotFit"]


class WaitingPods(NamedTuple):
    """Pods that stay gated for now, and why."""

    reason: WaitReason
    message: str
    pods: tuple[Pod, ...]


class ClusterEvent(NamedTuple):
    """Something that steering did or gave up, to be posted as an Event on the RayCluster."""

    reason: Literal["Steered", "SteeringAgain", "SteeringGaveUp", "MovingPods", "ReplacingPod"]
    message: str


class SlotAssignment(NamedTuple):
    """A slot with the pod that has it, or with the gated pod that is to get it."""

    slot: Slot
    pod: Pod


def pods_of(assignments: Iterable[SlotAssignment]) -> tuple[Pod, ...]:
    return tuple(each.pod for each in assignments)


@dataclass(frozen=True, kw_only=True)
class ClusterSnapshot:
    now: float
    levels: tuple[Level, ...]
    # Nodes, worker groups and placements are by name, and pods by UID.
    nodes: Mapping[str, Mapping[str, Any]]
    groups: Mapping[str, WorkerGroup]
    placements: Mapping[str, PlacementState]
    pods: Mapping[str, Pod]
    table: SlotTable
    # This is None while Ray cannot be asked.
    ray: RayPoll | None = None
    lost_pods: Mapping[str, PodLoss] = field(default_factory=dict)
    # By pod UID, what the scheduler said about a pod that it could not bind.
    unschedulable: Mapping[str, str] = field(default_factory=dict)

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
    def _pinned_slots(self) -> set[str]:
        return {value for each in self.reservations for label, value in each.pins if label == names.SLOT_ID}

    @cached_property
    def _pod_counts(self) -> Counter[str]:
        return Counter(pod.group for pod in self.pods.values() if not pod.terminating and not pod.head)

    def with_devices(self, devices: DeviceCounter, namespace: str) -> "ClusterSnapshot":
        """Adds the counted devices to what the nodes have, and to what the pods and their templates take."""
        groups = {}
        for name, group in self.groups.items():
            requests = add_amounts(group.shape.requests, devices.asked_by(namespace, group.shape.claims))
            groups[name] = replace(group, shape=replace(group.shape, requests=requests))
        return replace(
            self,
            nodes={name: devices.node_with_devices(node) for name, node in self.nodes.items()},
            pods={uid: devices.pod_with_devices(pod) for uid, pod in self.pods.items()},
            groups=groups,
        )

    def use_of_bound_pods(self) -> list[NodeUse]:
        return [(pod.node, pod.requests) for pod in self.pods.values() if pod.node and not pod.ended]

    def has_bundles(self, slot: Slot) -> bool:
        """Whether a placement has pinned bundles to this slot."""
        return label_value(slot.id) in self._pinned_slots

    def occupant(self, slot: Slot) -> Pod | None:
        """The slot's pod, unless it is terminating or about to be deleted."""
        pod = self.pods.get(slot.pod)
        return pod if pod and not pod.terminating and not slot.leaving else None

    def pods_to_come(self, group: str) -> int:
        """How many pods of a worker group KubeRay has yet to create."""
        return max(0, self.groups[group].shape.count - self._pod_counts[group]) if group in self.groups else 0

    def retry_key(self, slot: Slot, pod: Pod) -> str:
        """A retry counts against the pod's placement until that is reserved, and then against its replica."""
        placement = self.placements.get(pod.steered_for or "")
        if pod.steered_for and placement and not placement.reservation:
            return placement_retry_key(pod.steered_for)
        return slot.replica_id
