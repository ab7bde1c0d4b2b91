"""Gathers what decisions rest on, from the cache and from the latest poll of Ray."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.incidents import with_notice_for
from rlplacement.api.record import Record, Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.apply.groups import RetryState
from rlplacement.controller.apply.pods import ClusterPods
from rlplacement.controller.cache import Cache
from rlplacement.controller.clients import Clients
from rlplacement.controller.health import Health, assess_health
from rlplacement.controller.moves import Moves, advance_moves
from rlplacement.controller.objects import Placement, RLPlan
from rlplacement.controller.observed import ObservedPlacement, SteeringReport
from rlplacement.controller.ray_view import Outage, RayView
from rlplacement.controller.targets import Target, placements_on, target_of
from rlplacement.steering.observed import Observed, PlacementState, PodLoss, RayPoll
from rlplacement.steering.sizing.report import DISABLED, NOT_JUDGED_YET
from rlplacement.steering.sizing.resizing import has_added_pods
from rlplacement.steering.slot_lifecycle import BIND_SECONDS, overdue_pods
from rlplacement.steering.slots import SlotTable
from rlplacement.topology.kuberay import WorkerGroup
from rlplacement.topology.objects import Pod, RayCluster
from rlplacement.topology.ray_resources import use_in_ray


class Observer:
    """Observes one cluster. Losing what it remembers only makes a replacement pod wait longer."""

    def __init__(self, clients: Clients) -> None:
        self._clients, self._cache = clients, clients.cache
        # These four are by pod UID. The second has the session of Ray in which a ready pod was seen.
        self.lost_pods: dict[str, PodLoss] = {}
        self._seen_in_ray: dict[str, str] = {}
        self._missing_from_ray: dict[str, float] = {}
        self._unschedulable: dict[str, str] = {}
        self._ask_scheduler_at = 0.0
        # By placement UID, each health with the values that it was made from.
        self.healths: dict[str, tuple[Sequence[object], Health]] = {}

    def note_change(self, pod: Pod) -> None:
        if not pod.ready:
            self._seen_in_ray.pop(pod.uid, None)
        is_gone = pod.ended or not self._cache.pods.get(pod.namespace, pod.name)
        if is_gone and names.SLOT_ANNOTATION in pod.annotations:
            # A kubelet reports a pod's end before it lets the pod go, so one that was Running was forced out.
            self.lost_pods.setdefault(pod.uid, PodLoss(time.time(), pod.phase == "Running"))

    async def cluster(
        self,
        cluster: RayCluster,
        stored: RLPlan | None,
        ray: RayView | Outage | None,
        why_not_size: Callable[[Collection[WorkerGroup]], object],
    ) -> Observed:
        table = stored.slots if stored else SlotTable()
        observed = observe_pods(self._clients, cluster, table, lambda groups: not why_not_size(groups))
        self.lost_pods = {
            uid: self.lost_pods.get(uid) or PodLoss(observed.now, may_be_running=pod is None)
            for uid in table.by_pod
            if uid and ((pod := observed.pods.get(uid)) is None or pod.ended)
        }
        lost_pods = dict(self.lost_pods)
        if observed.now >= self._ask_scheduler_at and overdue_pods(observed):
            self._unschedulable = await ClusterPods(self._clients, cluster).unschedulable()
            self._ask_scheduler_at = time.time() + BIND_SECONDS / 2
        placements = placements_on(cluster, self._cache)
        failed = (self._cache.failed_nodes_of(each).last_choice for each in placements)
        poll = _summarise(ray, {each.uid for each in placements}) if isinstance(ray, RayView) else None
        if poll and isinstance(ray, RayView):
            self._note_pods_in_ray(observed, ray.session, poll.live_slots)
        return replace(
            observed,
            missing_from_ray=self._missing_from_ray if poll else {},
            nodes=self._cache.nodes_seen_by(cluster),
            ray=poll,
            just_failed=frozenset().union(*failed),
            lost_pods=lost_pods,
            unschedulable=self._unschedulable,
        )

    def _note_pods_in_ray(self, observed: Observed, session: str, live_slots: Collection[str]) -> None:
        """A pod that is still starting was never in Ray, and one whose head has restarted not in this Ray."""
        seen, missing = {}, {}
        for label, slot in observed.table.by_label.items():
            if not ((pod := observed.pods.get(uid := slot.pod)) and pod.ready):
                continue
            if label in live_slots:
                seen[uid] = session
            elif self._seen_in_ray.get(uid) == session:
                seen[uid], missing[uid] = session, self._missing_from_ray.get(uid, observed.now)
        self._seen_in_ray, self._missing_from_ray = seen, missing

    async def placement(
        self,
        placement: Placement,
        target: Target,
        ray: RayView | Outage | None,
        retries: RetryState,
        steering: SteeringReport,
    ) -> ObservedPlacement:
        cache, settings, cluster = self._cache, self._clients.settings, target.cluster
        stored_plan, stored = cache.plans.get(placement.namespace, placement.name), cache.record_of(placement)
        record, spec = record_in(cache, placement, target), spec_to_follow(cache, placement, target)
        health, moves = None, Moves()
        if isinstance(ray, RayView):
            ray = replace(
                ray, hosts=ray.hosts.seen_by(placement.name, cache.nodes_avoided_by(placement), spec)
            )
            health = await self._health(placement, record.reservation, ray) if record.reservation else None
        if isinstance(ray, RayView) and health and spec and not target.inactive:
            # An edit's moves are withdrawn once it is in force, has been replaced, or has failed.
            failed = retries.failed_attempts.get("spec")
            is_over = placement.generation in (health.reservation.generation, failed and failed.generation)
            moves = advance_moves(
                record.moves,
                placement.uid,
                health,
                ray,
                policy=with_notice_for(spec.repair, cache.history_of(placement)),
                pending_edit=None if is_over else placement.generation,
                replaceable_slots=steering.replaceable_slots,
                slots_to_vacate=steering.slots_to_vacate if spec.repair.evacuate else (),
                settings=settings,
                now=time.time(),
            )
        return ObservedPlacement(
            now=time.time(),
            settings=settings,
            placement=placement,
            target=target,
            stored_plan=stored_plan,
            record=record,
            unreadable=stored if isinstance(stored, UnreadableFormat) else None,
            ray=ray,
            health=health,
            moves=moves,
            just_failed=frozenset(cache.failed_nodes_of(placement).last_choice),
            failed_attempts=dict(retries.failed_attempts),
            job_failure=retries.job_failure,
            steering=self._about_latest_spec(steering, placement, target),
            placement_names={each.uid: each.name for each in cache.placements_about(cluster)}
            if cluster
            else {},
            unbound_workers=self._unbound_workers(cluster, ray) if cluster else 0,
        )

    def _about_latest_spec(
        self, report: SteeringReport, placement: Placement, target: Target
    ) -> SteeringReport:
        """The placement may have been edited since its pods were looked at."""
        if report.generation != placement.generation:
            report = report._replace(sizing=NOT_JUDGED_YET, assignment=None)
        cluster = None if target.inactive else target.cluster
        asked = {group.sized_by for group in cluster.groups or ()} if cluster else set()
        is_only = (
            cluster and names.ONLY_PLACEMENT in asked and placements_on(cluster, self._cache) == [placement]
        )
        if placement.name not in asked and not is_only:
            return report._replace(sizing=None)
        return report if self._clients.settings.steering else report._replace(sizing=DISABLED)

    async def _health(self, placement: Placement, reservation: Reservation, ray: RayView) -> Health:
        inputs, last = (reservation, ray.groups, ray.hosts), self.healths.get(placement.uid)
        if last is None or any(old is not new for old, new in zip(last[0], inputs, strict=True)):
            arguments = placement.uid, reservation, ray.groups, ray.hosts.all, self._clients.settings.levels
            health = await self._clients.subprocesses.in_thread(
                placement.namespace, assess_health, *arguments
            )
            last = self.healths[placement.uid] = inputs, health
        return last[1]

    def _unbound_workers(self, cluster: RayCluster, ray: RayView | Outage | None) -> int:
        if not isinstance(ray, RayView) or ray.hosts.workers >= cluster.desired_workers:
            return 0
        pods = [pod for pod in self._cache.pods_of(cluster) if not (pod.head or pod.terminating)]
        refused = max(0, cluster.desired_workers - len(pods)) if cluster.cannot_create_workers else 0
        return refused + sum(pod.node is None or pod.asks_for_node for pod in pods)


def is_steered(cluster: RayCluster, clients: Clients) -> bool:
    if cluster.stopped_because or not clients.settings.steering:
        return False
    if clients.cache.slots_of(cluster) or any(group.sized_by for group in cluster.groups or ()):
        return True
    pods = clients.cache.pods_of(cluster)
    return any(pod.gated or pod.steered_for or names.SLOT_ANNOTATION in pod.annotations for pod in pods)


def has_leftovers(cluster: RayCluster, clients: Clients) -> bool:
    """Whether groups or pods may have to be removed, even if the cluster has no placement any more."""
    sizes = clients.settings.sizing and clients.settings.steering
    return bool(clients.cache.plans_left_to(cluster)) or (sizes and has_added_pods(cluster))


def record_in(cache: Cache, placement: Placement, target: Target) -> Record:
    """What is stored about the placement in this cluster. Only the two counters outlast a cluster."""
    if isinstance(record := cache.record_of(placement), UnreadableFormat):
        return Record()
    if target.cluster and record.cluster_uid != target.cluster.uid:
        return Record(target.cluster.uid, revision=record.revision, sequence=record.sequence)
    return record


def spec_to_follow(cache: Cache, placement: Placement, target: Target) -> PlacementSpec | None:
    """The latest spec, or after an invalid edit that of the plan in force."""
    if isinstance(placement.spec, PlacementSpec):
        return placement.spec
    reservation = record_in(cache, placement, target).reservation
    return reservation.spec if reservation else None


def placement_state(cache: Cache, placement: Placement) -> PlacementState:
    """All that steering reads of a placement and its record. Whether it is sized depends on the cluster."""
    target, spec = target_of(placement, cache), placement.spec
    record = record_in(cache, placement, target)
    return PlacementState(
        spec=spec if isinstance(spec, PlacementSpec) else str(spec),
        reservation=record.reservation,
        up_to_date=record.reservation is not None and record.reservation.generation == placement.generation,
        avoided_nodes=cache.nodes_avoided_by(placement),
        broken=record.broken_since,
        has_ended=target.inactive is not None,
        uid=placement.uid,
        generation=placement.generation,
        vacated_slots=frozenset(slot for m in record.moves if m.phase == "Ready" for slot in m.slots),
    )


def observe_pods(
    clients: Clients,
    cluster: RayCluster,
    table: SlotTable,
    may_size: Callable[[Collection[WorkerGroup]], bool] = lambda _: False,
) -> Observed:
    """This has neither the nodes nor Ray's state, and is enough to tell what room the cluster takes."""
    cache, now, doomed = clients.cache, time.time(), cluster.workers_to_delete
    placements = placements_on(cluster, cache)
    # In a pod template, "*" stands for the only placement.
    only = placements[0].name if len(placements) == 1 else None
    groups = [each.for_only_placement(only) if only else each for each in cluster.groups or ()]

    def as_it_will_be(pod: Pod) -> Pod:
        if only and pod.steered_for == names.ONLY_PLACEMENT:
            pod = replace(pod, annotations={**pod.annotations, names.STEER: only})
        if pod.asks_for_node and not pod.terminating:
            pod = replace(pod, gates=(names.STEERING_GATE,), node=None)
        # KubeRay is about to delete such a pod.
        return replace(pod, deleted=now) if pod.name in doomed and not pod.terminating else pod

    def state_of(placement: Placement) -> PlacementState:
        state, sized = placement_state(cache, placement), [g for g in groups if g.sized_by == placement.name]
        return replace(state, is_sized=bool(sized) and not state.has_ended and may_size(sized))

    return Observed(
        now=now,
        name=cluster.name,
        levels=clients.settings.levels,
        nodes={},
        groups={each.shape.group: each for each in groups},
        placements={each.name: state_of(each) for each in placements},
        pods={pod.uid: as_it_will_be(pod) for pod in cache.pods_of(cluster)},
        held_nodes={pod.uid: pod.node for pod in cache.pods_of(cluster) if pod.node and pod.asks_for_node},
        table=table,
        cannot_create_workers=cluster.cannot_create_workers,
    )


def _summarise(view: RayView, placement_uids: set[str]) -> RayPoll:
    """The groups of these placements are left out, because their stored plans are more up to date."""
    pod_names, busy_pods = view.hosts.pod_names, None
    uses = use_in_ray((group for group in view.groups if group.owner not in placement_uids), view.actors)
    if view.has_all_actors and view.nodes_with_tasks is not None:
        busy = {node for group in view.groups for node in group.nodes} | {actor.node for actor in view.actors}
        busy |= view.nodes_with_tasks
        # What runs on a Ray node whose pod is not known could be on any of them.
        if all(pod_names.get(node, "gone") for node in busy):
            busy_pods = frozenset(filter(None, map(pod_names.get, busy)))
    return RayPoll(
        view.polled_at,
        view.hosts.slots,
        [(pod, amounts) for node, amounts in uses if (pod := pod_names.get(node))],
        busy_pods,
        frozenset(filter(None, pod_names.values())) if all(pod_names.values()) else None,
        view.workers_changed_at,
    )
