"""The result of one poll of a Ray cluster, as plain values."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from rlplacement.api import names
from rlplacement.api.record import Pin
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.status import ReadyCondition
from rlplacement.reservation.orders import published_nodes
from rlplacement.topology.live_hosts import LiveHost, with_ending_pods_at_risk, with_whole_replicas_at_risk
from rlplacement.topology.ray_state import RayActor, RayGroup


@dataclass(frozen=True)
class Hosts:
    """A cluster's live Ray hosts. The poller reuses the object until they change, so digests are cached."""

    all: tuple[LiveHost, ...]
    # The last result of `seen_by` for each placement, with the arguments that it was made for.
    _seen_by: dict[str, tuple[object, "Hosts"]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def seen_by(self, placement: str, avoided_nodes: frozenset[str], spec: PlacementSpec | None) -> "Hosts":
        """Adds the risks and losses that count for this placement alone.

        One with spares or surplus is repaired at once, so it does not wait for Ray to notice a pod's end.
        """
        avoided = avoided_nodes & self.nodes
        evacuates = spec is not None and spec.repair.evacuate and (bool(avoided) or self._has_pods_to_leave)
        drops_lost = spec is not None and spec.can_start_smaller and self._has_lost_pod
        if not (avoided or evacuates or drops_lost):
            return self
        made_for = avoided, evacuates, drops_lost
        if placement not in self._seen_by or self._seen_by[placement][0] != made_for:
            hosts = tuple(
                host.avoided_by(placement) if host.node in avoided else host
                for host in self.all
                if not (drops_lost and host.pod_is_gone)
            )
            hosts = with_whole_replicas_at_risk(with_ending_pods_at_risk(hosts)) if evacuates else hosts
            self._seen_by[placement] = made_for, replace(self, all=hosts)
        return self._seen_by[placement][1]

    @cached_property
    def _has_pods_to_leave(self) -> bool:
        return any(host.pod_ends_at or (host.risk and host.replica_name) for host in self.all)

    @cached_property
    def _has_lost_pod(self) -> bool:
        return any(host.pod_is_gone for host in self.all)

    @cached_property
    def workers(self) -> int:
        """Counts those that are up. One on a node at risk takes no work, but is not waited for either."""
        return sum(not host.ray.head and host.is_up for host in self.all)

    @cached_property
    def nodes(self) -> frozenset[str]:
        return frozenset(host.node for host in self.all)

    @cached_property
    def pod_names(self) -> dict[str, str | None]:
        """By Ray node id."""
        return {host.ray.id: host.pod_name for host in self.all}

    @cached_property
    def slots(self) -> frozenset[str]:
        """The values of the hosts' `slot-id` labels."""
        return frozenset(slot for host in self.all if (slot := host.ray.labels.get(names.SLOT_ID)))

    @cached_property
    def published_digest(self) -> str:
        # A host's pin changes whenever a second pod could share its node, which is not worth a Ray job.
        return digest([node._replace(pin=("", "")) for node in published_nodes(self.all)])

    @cached_property
    def planning_digest(self) -> str:
        return digest([(h.ray.id, h.domains, h.unusable_because, dict(h.labels)) for h in self.all])


@dataclass(frozen=True)
class RayView:
    # This changes when the head restarts and forgets everything.
    session: str
    hosts: Hosts
    groups: tuple[RayGroup, ...]
    # When the number of live or of desired workers last changed.
    workers_changed_at: float
    # Two views are equal if the second has shown nothing new.
    polled_at: float = field(default=0, compare=False)
    # Actors are listed only while something depends on them, such as a placement that waits for room.
    actors: tuple[RayActor, ...] = ()
    has_all_actors: bool = False
    # This is false if Ray cut a list off, so that something may end without our seeing it.
    complete: bool = True
    # The ids of the Ray nodes on which a task runs. This is None unless all tasks were listed.
    nodes_with_tasks: frozenset[str] | None = None
    # Whether the poll asked for the actors and tasks, which tell steering which pods are in use.
    is_for_steering: bool = False
    # By each pin that could select it, when a worker pod that was visibly starting before the poll was made.
    starting_pods: Mapping[Pin, float] = field(default_factory=dict)
    # Not every poll lists the groups.
    groups_listed_at: float = 0


@dataclass(frozen=True)
class Outage:
    """Ray could not be polled."""

    condition: ReadyCondition
    since: float


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
