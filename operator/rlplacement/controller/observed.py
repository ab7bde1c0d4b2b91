"""Everything that a decision about one placement rests on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.record import Record, Reservation
from rlplacement.controller.health import Health
from rlplacement.controller.moves import Moves
from rlplacement.controller.objects import Placement, RLPlan
from rlplacement.controller.ray_view import Outage, RayView, digest
from rlplacement.controller.status import ReadyCondition
from rlplacement.controller.targets import Target
from rlplacement.runtime.settings import Settings
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.slots import Assignment
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import RayCluster

# A plan is made for the latest spec, or else under the spec of the plan in force: to repair that plan, to
# take it off nodes that are at risk, or to add the surplus replicas and spares that it lacks.
Purpose = Literal["spec", "repair", "evacuation", "surplus"]
MENDING = ("repair", "evacuation")


class SteeringReport(NamedTuple):
    """What the pass has found out about one placement's pods."""

    # The placement's generation that all this is about.
    generation: int = 0
    # This is set if a worker group asks to be sized by the placement.
    sizing: SizingReport | None = None
    why_gated: ReadyCondition | None = None
    assignment: Assignment | None = None
    # Whether it is being worked out which pods to add.
    is_planning: bool = False
    # The `slot-id` labels of the pods at risk for which other nodes were found, or None during the search.
    replaceable_slots: frozenset[str] | None = frozenset()
    # Those of the pods that must move to heal a group, and that wait for drivers to leave the other groups.
    slots_to_vacate: frozenset[str] = frozenset()


@dataclass(frozen=True)
class FailedAttempt:
    """A refusal or a rollback. Planning again is pointless until something has changed."""

    condition: ReadyCondition
    generation: int
    # A digest of what the attempt was made on. If it is None, only an edit or `retry_at` ends the wait.
    inputs: str | None
    # The ids of the groups and actors that held resources then. If one of them ends, there may be room.
    resource_holders: frozenset[str]
    # This is set where resources could come free without our seeing it.
    retry_at: float | None
    # How many attempts in a row have failed on the same inputs.
    count: int = 1


@dataclass(frozen=True)
class JobFailure:
    """A step that needed a Ray job did not get done."""

    # This is None if the fault lay with the API server, which says nothing about the placement.
    condition: ReadyCondition | None
    retry_at: float
    count: int = 1

    @property
    def to_report(self) -> ReadyCondition | None:
        """The condition for the status. It is None until the second failure, as one may be a blip."""
        return self.condition if self.count > 1 else None


@dataclass(frozen=True, kw_only=True)
class ObservedPlacement:
    now: float
    settings: Settings
    placement: Placement
    target: Target
    # The RLPlan of the placement's name, whoever owns it, and what it says about this placement.
    stored_plan: RLPlan | None = None
    record: Record = field(default_factory=Record)
    unreadable: UnreadableFormat | None = None
    # This is None if there is no cluster, or no need to poll it.
    ray: RayView | Outage | None = None
    # This is set if Ray answered and there is a reservation.
    health: Health | None = None
    failed_attempts: Mapping[Purpose, FailedAttempt] = field(default_factory=dict)
    job_failure: JobFailure | None = None
    steering: SteeringReport = field(default_factory=SteeringReport)
    # The cluster's worker pods that have no node, and those that KubeRay is not allowed to create.
    unbound_workers: int = 0
    moves: Moves = field(default_factory=Moves)
    # The nodes that the placement has just lost, which are its last choice.
    just_failed: frozenset[str] = frozenset()
    # The cluster's placements by UID, for a refusal to name those that hold GPUs.
    placement_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def view(self) -> RayView:
        """For code that runs only if Ray answered."""
        assert isinstance(self.ray, RayView)
        return self.ray

    @property
    def cluster(self) -> RayCluster:
        """For code that runs only if there is a cluster."""
        assert self.target.cluster is not None
        return self.target.cluster

    @property
    def is_ready_with_bad_news(self) -> bool:
        """Whether the job stays Ready although a group has broken, or a node is at risk."""
        damaged = self.health is not None and bool(self.health.broken)
        return self.placement.is_ready and (damaged or any(host.risk for host in self.view.hosts.all))

    @property
    def has_unfinished_work(self) -> bool:
        """Whether a move, a retry or a lack of surplus or spares is open, although the job may be Ready."""
        return bool(self.failed_attempts or self.moves.to_store or (self.health and self.health.shortfall))

    @property
    def awaits_workers(self) -> bool:
        """Whether more workers are on their way. An evacuation waits for them before it gives anything up."""
        waited = self.now - self.view.workers_changed_at
        starting = self.view.hosts.workers < self.cluster.desired_workers and not self.steering.why_gated
        patience = min(self.settings.settle_timeout_seconds, self.moves.notice_seconds / 2)
        return self.steering.is_planning or (starting and waited < patience)

    def hosts_to_keep_running(self, reservation: Reservation | None) -> list[LiveHost]:
        """The hosts with no bundle in the KubeRay replicas that the reservation uses.

        Ray's autoscaler ends idle hosts one by one, and KubeRay deletes a whole replica with any of them.
        `minReplicas` is no protection, as it does not say which of the idle hosts stay.
        """
        if reservation is None or not self.cluster.autoscaling:
            return []
        plan, spares = reservation.plan, {spare.host.name for spare in reservation.spares}
        used = spares | {host.name for host in plan.hosts}
        with_bundles = spares | {plan.hosts[at].name for at in plan.bundles.column("host").numbers}
        replicas = {host.replica_name for host in self.view.hosts.all if host.name in used} - {None}
        return [
            host
            for host in self.view.hosts.all
            if host.replica_name in replicas and host.name not in with_bundles
        ]

    def planning_inputs(self, purpose: Purpose) -> str:
        limits = [(group.min_replicas, group.max_replicas) for group in self.cluster.groups or ()]
        inputs = [self.view.hosts.planning_digest, limits, sorted(self.health.broken if self.health else ())]
        if purpose == "evacuation":
            ready = [each.group for each in self.moves.due if each.phase == "Ready"]
            awaited = self.awaits_workers, self.steering.replaceable_slots is None
            stages = self.moves.at_risk, ready, self.moves.replaceable
            return digest([inputs, [sorted(keys) for keys in stages], awaited, self.record.revision])
        return digest(inputs)

    def resource_holders(self) -> frozenset[str]:
        actors = (actor.id for actor in self.view.actors if actor.resources)
        return frozenset([*(group.id for group in self.view.groups), *actors])

    def why_not_try_again(self, purpose: Purpose) -> ReadyCondition | None:
        """The last refusal or rollback, unless something has happened that could change the outcome."""
        last = self.failed_attempts.get(purpose)
        if last is None or last.generation != self.placement.generation:
            return None
        if last.retry_at is not None and self.now >= last.retry_at:
            return None
        unchanged = (
            last.inputs == self.planning_inputs(purpose) and last.resource_holders <= self.resource_holders()
        )
        return last.condition if last.inputs is None or unchanged else None
