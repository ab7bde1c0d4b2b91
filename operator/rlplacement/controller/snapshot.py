"""Everything that a decision about one placement rests on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.published import Move
from rlplacement.api.record import EditNotice, Pin, Record, Reservation
from rlplacement.controller.evacuation import Evacuation, groups_without_actors
from rlplacement.controller.health import Health
from rlplacement.controller.objects import Placement, RLPlan
from rlplacement.controller.ray_view import Outage, RayView, digest
from rlplacement.controller.status import ReadyCondition
from rlplacement.controller.targets import Target
from rlplacement.runtime.settings import Settings
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import RayCluster

# A plan is made for the latest spec, or else under the spec of the plan in force: to repair that plan, to
# take it off nodes that are at risk, or to add the surplus replicas and spares that it lacks.
Purpose = Literal["spec", "repair", "evacuation", "surplus"]

_SIZING_SECONDS = 3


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
class PlacementSnapshot:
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
    why_pods_are_gated: ReadyCondition | None = None
    # The cluster's worker pods that have no node, and those that KubeRay is not allowed to create.
    unbound_workers: int = 0
    # By each pin that could select it, when a worker pod that is visibly starting was created.
    starting_pods: Mapping[Pin, float] = field(default_factory=dict)
    # This is set if a worker group asks to be sized by the placement.
    sizing: SizingReport | None = None
    evacuation: Evacuation = field(default_factory=Evacuation)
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
    def edit_notice(self) -> EditNotice | None:
        """It is withdrawn once its edit is in force, has been replaced, or has failed."""
        notice, failed = self.record.edit_notice, self.failed_attempts.get("spec")
        if notice is None or self.health is None or self.target.inactive:
            return None
        over = {self.health.reservation.generation, failed and failed.generation}
        return notice if notice.generation == self.placement.generation not in over else None

    @property
    def groups_holding_up_edit(self) -> set[str]:
        if (notice := self.edit_notice) is None or self.health is None or self.now >= notice.deadline:
            return set()
        left = groups_without_actors(self.placement.uid, self.health, self.view)
        return set(notice.groups) - left - self.health.broken.keys()

    def moves(self, reservation: Reservation | None) -> dict[str, Move]:
        """What drivers are told along with this reservation, by group key."""
        moves, notice = self.evacuation.moves(self.now), self.edit_notice
        if notice and reservation and reservation.generation < notice.generation:
            for key in notice.groups:
                deadline = min(notice.deadline, moves[key].deadline) if key in moves else notice.deadline
                moves[key] = Move(deadline=deadline, due=True)
        return moves

    @property
    def awaits_workers(self) -> bool:
        """Whether more workers are on their way. An evacuation waits for them before it gives anything up."""
        # Sizing needs a moment to ask for them.
        if self.sizing and self.now < self.evacuation.began + _SIZING_SECONDS:
            return True
        waited = self.now - self.view.workers_changed_at
        starting = self.view.hosts.workers < self.cluster.desired_workers and not self.why_pods_are_gated
        return starting and waited < min(
            self.settings.settle_timeout_seconds, self.evacuation.notice_seconds / 2
        )

    def hosts_to_keep_running(self, reservation: Reservation | None) -> list[LiveHost]:
        """The hosts with no bundle in the KubeRay replicas that the reservation uses.

        Ray's autoscaler ends idle hosts one by one, and KubeRay deletes a whole replica with any of them.
        `minReplicas` is no protection, as it does not say which of the idle hosts stay.
        """
        if reservation is None or not self.cluster.autoscaling:
            return []
        plan, spares = reservation.plan, {spare.host.name for spare in reservation.spares}
        used = spares | {host.name for host in plan.hosts}
        with_bundles = spares | {
            plan.hosts[each.host].name for group in plan.groups for each in group.bundles
        }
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
            stages = self.evacuation.deadlines, self.evacuation.ready, self.evacuation.replaceable
            return digest(
                [inputs, [sorted(keys) for keys in stages], self.awaits_workers, self.record.revision]
            )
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
