"""All that is known about one RayCluster when its pods are steered, and what can be said back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.steering.slots import Slot, SlotTable, placement_scope
from rlplacement.topology.levels import Level, label_value
from rlplacement.topology.pods import Amounts


@dataclass(frozen=True, kw_only=True)
class RayPod:
    name: str
    uid: str
    group: str
    head: bool = False
    created: float = 0
    # What it asks for: a placement's name, and a level.
    steer: str | None = None
    within: str | None = None
    # From KubeRay's RayMultiHostIndexing. Pods with one replica name are deleted together.
    replica_name: str | None = None
    replica_index: int | None = None
    host_index: int | None = None
    gates: tuple[str, ...] = ()
    node: str | None = None
    deleted: bool = False
    # Its containers have stopped for good.
    ended: bool = False
    # Its slot, as its own annotations have it, and whether Ray was told.
    slot: Slot | None = None
    labelled: bool = True

    @property
    def gated(self) -> bool:
        return names.STEERING_GATE in self.gates

    @property
    def going(self) -> bool:
        return self.deleted or self.ended


@dataclass(frozen=True)
class WorkerGroup:
    # Pods, not replicas.
    desired: int
    hosts_per_replica: int = 1
    # What its template asks for.
    steer: str | None = None
    requests: Amounts = field(default_factory=dict)


@dataclass(frozen=True)
class PlacementState:
    """An RLPlacement on this cluster."""

    # The latest spec, or what is wrong with it.
    spec: PlacementSpec | str
    reservation: Reservation | None = None
    # Whether the reservation was made for the latest spec.
    current: bool = False


class Departure(NamedTuple):
    """When a slot's pod was first seen gone, and whether it may have been running still."""

    at: float
    running: bool


class LiveRay(NamedTuple):
    """The `slot-id` labels of the live Ray nodes."""

    ids: frozenset[str]
    seen_at: float


Reason = Literal["WaitingForPods", "WaitingForPlacement", "WaitingForSlot", "CannotSteer", "DoesNotFit"]


class Hold(NamedTuple):
    """Why some pods stay gated."""

    reason: Reason
    message: str
    pods: tuple[RayPod, ...]


class Notice(NamedTuple):
    """Something that was done, or given up, for an Event."""

    reason: Literal["Steered", "SteeringAgain", "SteeringGaveUp", "MovingPods", "ReplacingPod"]
    message: str


class Seat(NamedTuple):
    """A slot with the pod that has it, or with the gated pod that is to get it."""

    slot: Slot
    pod: RayPod


def pods_of(seats: Iterable[Seat]) -> tuple[RayPod, ...]:
    return tuple(seat.pod for seat in seats)


@dataclass(frozen=True, kw_only=True)
class Scene:
    now: float
    levels: tuple[Level, ...]
    # By name, as Kubernetes has them.
    nodes: Mapping[str, Mapping[str, Any]]
    groups: Mapping[str, WorkerGroup]
    # By UID.
    pods: Mapping[str, RayPod]
    table: SlotTable = field(default_factory=SlotTable)
    # By name.
    placements: Mapping[str, PlacementState] = field(default_factory=dict)
    # None while Ray can't be asked.
    ray: LiveRay | None = None
    # By pod UID.
    departures: Mapping[str, Departure] = field(default_factory=dict)
    # By pod UID, what the scheduler said of a pod that it could not bind.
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
    def _pins(self) -> set[str]:
        return {value for each in self.reservations for label, value in each.pins if label == names.SLOT_ID}

    @cached_property
    def _present(self) -> Counter[str]:
        return Counter(pod.group for pod in self.pods.values() if not pod.going and not pod.head)

    @cached_property
    def replica_pods(self) -> dict[str | None, list[RayPod]]:
        """By KubeRay's replica name, the pods that are there to stay."""
        found: dict[str | None, list[RayPod]] = {}
        for pod in self.pods.values():
            if pod.replica_name and not pod.going:
                found.setdefault(pod.replica_name, []).append(pod)
        return found

    def pinned(self, slot: Slot) -> bool:
        """Whether a placement has bundles that wait for this slot."""
        return label_value(slot.id) in self._pins

    def occupant(self, slot: Slot) -> RayPod | None:
        """The slot's pod, if it is there to stay."""
        pod = self.pods.get(slot.pod)
        return pod if pod and not pod.going and not slot.leaving else None

    def missing(self, group: str) -> int:
        """How many pods KubeRay has yet to create."""
        return max(0, self.groups[group].desired - self._present[group]) if group in self.groups else 0

    def scope(self, slot: Slot, pod: RayPod) -> str:
        """What a retry is counted against: the placement until it is reserved, and the replica after."""
        placement = self.placements.get(pod.steer or "")
        if pod.steer and placement and not placement.reservation:
            return placement_scope(pod.steer)
        return slot.replica_id
