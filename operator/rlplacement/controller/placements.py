"""The loop that reconciles the placements of each Ray cluster.

The unit of work is the cluster, so its placements never race for its GPUs: one Ray job runs at a time, for
the oldest placement first. A job can take minutes, so it runs apart from the passes that keep statuses fresh.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.published import LOCAL_UID_PREFIX
from rlplacement.api.record import Pin, Record
from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.decide import JobStep, Publish, ReleaseGroups, Replan, decide
from rlplacement.controller.evacuation import Evacuation, assess_evacuation
from rlplacement.controller.health import Health, assess_health
from rlplacement.controller.objects import Placement
from rlplacement.controller.poller import EVACUATION, Poller, Pollers
from rlplacement.controller.queue import WorkQueue, backoff_seconds
from rlplacement.controller.ray_view import Outage, RayView
from rlplacement.controller.snapshot import PlacementSnapshot
from rlplacement.controller.steps import RetryState, StepRunner
from rlplacement.controller.targets import (
    Target,
    clusters_affected_by,
    only_placement,
    placements_affected_by,
    target_of,
)
from rlplacement.reservation.dashboard import RayError
from rlplacement.reservation.orders import OrderResult, release_order
from rlplacement.runtime.kube import PLACEMENTS, PLANS, KubeError
from rlplacement.steering.sizing.report import DISABLED, NOT_JUDGED_YET, SizingReport
from rlplacement.steering.sizing.resizing import has_added_pods
from rlplacement.topology.levels import label_value
from rlplacement.topology.nodes import NOT_READY, unusable_because
from rlplacement.topology.objects import Object, RayCluster

log = logging.getLogger(__name__)

# What frees resources or warns drivers comes before new plans.
_JOB_ORDER = (ReleaseGroups, Publish, Replan)
_RETRY_CHECK_SECONDS = 1
_FIRST_SWEEP_PAUSE_SECONDS = 10
_LONGEST_SWEEP_PAUSE_SECONDS = 600


@dataclass
class _ClusterState:
    """What the leader remembers about one cluster between passes."""

    # These two are by placement UID. A health is kept with the values that it was made from.
    retries: dict[str, RetryState] = field(default_factory=dict)
    healths: dict[str, tuple[Sequence[object], Health]] = field(default_factory=dict)
    # The step whose Ray jobs are running or about to, and its snapshot unless it is a sweep.
    running: Callable[[], Awaitable[None]] | None = None
    running_from: PlacementSnapshot | None = None
    sweeps_in_a_row: int = 0
    sweep_at: float = 0


def _urgency(step: JobStep) -> tuple[int, bool]:
    """No placement gets a surplus replica while another is waiting for what it needs."""
    return _JOB_ORDER.index(type(step)), isinstance(step, Replan) and step.purpose == "surplus"


class PlacementController:
    def __init__(self, clients: Clients) -> None:
        self._clients, self._cache = clients, clients.cache
        self._states: dict[ClusterKey, _ClusterState] = {}
        self.queue = WorkQueue[ClusterKey](self._reconcile_cluster)
        self.jobs = WorkQueue[ClusterKey](self._run_job, debounce=0)
        self.pollers = Pollers(clients, after_poll=self.queue.add)

    def on_change(self, changed: Object) -> None:
        self.pollers.on_change(changed)
        keys = clusters_affected_by(changed, self._cache)
        if not all(
            target_of(each, self._cache).cluster for each in placements_affected_by(changed, self._cache)
        ):
            # Those that have no cluster are reconciled under this key.
            keys.add(ClusterKey(changed.namespace, ""))
        for key in keys:
            self.queue.add(key)

    def _has_leftovers(self, cluster: RayCluster) -> bool:
        """Whether groups or pods may have to be removed, even if the cluster has no placement any more."""
        sizes = self._clients.settings.sizing and self._clients.settings.steering
        return bool(self._cache.plans_left_to(cluster)) or (sizes and has_added_pods(cluster))

    def _key_of(self, placement: Placement, target: Target) -> ClusterKey:
        return ClusterKey(placement.namespace, target.cluster.uid if target.cluster else "")

    def _placements_of(self, key: ClusterKey) -> list[tuple[Placement, Target]]:
        """The cluster's placements, oldest first."""
        cluster = self._cache.cluster(key)
        everyone = self._cache.placements.within(key.namespace).values()
        candidates = self._cache.placements_about(cluster) if cluster else everyone
        oldest_first = sorted(candidates, key=lambda each: (each.created, each.name))
        pairs = ((placement, target_of(placement, self._cache)) for placement in oldest_first)
        return [pair for pair in pairs if self._key_of(*pair) == key]

    async def _reconcile_cluster(self, key: ClusterKey) -> float | None:
        state, placements = self._states.setdefault(key, _ClusterState()), self._placements_of(key)
        poller = self._poller_if_needed(key, state, placements)
        if poller and poller.outdated:
            # The view may not show what the last job did. The end of the next poll brings us back.
            return None
        # A job that ends during this pass leaves its view outdated, so the pass must not start another.
        ray, step_was_running, running_from = (
            poller.view if poller else None,
            bool(state.running),
            state.running_from,
        )

        due: list[tuple[StepRunner, JobStep]] = []
        evacuations: dict[str, Evacuation] = {}
        has_edit_notice = False
        failure = None
        for placement, target in placements:
            try:
                snapshot = await self._snapshot(state, placement, target, ray)
                evacuations[placement.name] = snapshot.evacuation
                has_edit_notice |= snapshot.edit_notice is not None
                runner = StepRunner(self._clients, poller, snapshot, state.retries[placement.uid])
                if running_from and running_from.placement.uid == placement.uid:
                    await runner.report_damage_since(running_from)
                elif isinstance(step := decide(snapshot), JobStep):
                    await runner.report_before(step)
                    due.append((runner, step))
                else:
                    await runner.run(step)
            except Exception as error:
                if isinstance(error, KubeError) and error.retryable:
                    raise
                # What only this placement trips over must not keep the others from their turn.
                failure = error
        vacated = {name: each.vacated_slots for name, each in evacuations.items() if each.vacated_slots}
        self._cache.vacated_slots.set(key, vacated)
        self.pollers.want_actors(
            key, EVACUATION, has_edit_notice or any(each.due for each in evacuations.values())
        )
        if poller and isinstance(ray, RayView) and not step_was_running:
            await self._start_next_job(key, state, poller, ray, due)
        if failure:
            raise failure
        if poller is None and state.running is None:
            del self._states[key]
        return (
            _RETRY_CHECK_SECONDS
            if poller and any(each.job_failure for each in state.retries.values())
            else None
        )

    def _poller_if_needed(
        self, key: ClusterKey, state: _ClusterState, placements: Sequence[tuple[Placement, Target]]
    ) -> Poller | None:
        cluster, poller = self._cache.cluster(key), self.pollers.get(key)
        vanished = state.retries.keys() - {placement.uid for placement, _ in placements}
        needed = (
            (poller and (state.running or poller.has_jobs_in_ray))
            or (cluster and self._has_leftovers(cluster))
            or any(not state.retries[uid].released for uid in vanished)
            or any(
                not target.inactive or self._record(each, target)[0].reservation
                for each, target in placements
            )
        )
        if cluster and not cluster.suspended and needed:
            poller = self.pollers.start(key)
            specs = (self._spec_to_follow(each, target) for each, target in placements if not target.inactive)
            poller.wants_quick_moves = any(spec and spec.repair.wants_quick_moves for spec in specs)
            return poller
        self.pollers.stop(key)
        return None

    def _record(self, placement: Placement, target: Target) -> tuple[Record, UnreadableFormat | None]:
        record = self._cache.record_of(placement)
        if isinstance(record, UnreadableFormat):
            return Record(), record
        if target.cluster and record.cluster_uid != target.cluster.uid:
            return Record(target.cluster.uid, revision=record.revision, sequence=record.sequence), None
        return record, None

    def _spec_to_follow(self, placement: Placement, target: Target) -> PlacementSpec | None:
        """The latest spec, or after an invalid edit that of the plan in force."""
        if isinstance(placement.spec, PlacementSpec):
            return placement.spec
        reservation = self._record(placement, target)[0].reservation
        return reservation.spec if reservation else None

    async def _snapshot(
        self, state: _ClusterState, placement: Placement, target: Target, ray: RayView | Outage | None
    ) -> PlacementSnapshot:
        settings, retries = self._clients.settings, state.retries.setdefault(placement.uid, RetryState())
        stored_plan = self._cache.plans.get(placement.namespace, placement.name)
        record, unreadable = self._record(placement, target)
        spec = self._spec_to_follow(placement, target)
        if isinstance(ray, RayView):
            ray = replace(ray, hosts=ray.hosts.seen_by(placement.name, placement.avoided_nodes, spec))
        health = None
        if isinstance(ray, RayView) and record.reservation:
            inputs = (record.reservation, ray.groups, ray.hosts)
            last = state.healths.get(placement.uid)
            if last is None or any(old is not new for old, new in zip(last[0], inputs, strict=True)):
                assess = partial(assess_health, placement.uid, record.reservation, ray.groups, ray.hosts.all)
                health = await self._clients.subprocesses.in_thread(
                    placement.namespace, assess, settings.levels
                )
                last = state.healths[placement.uid] = inputs, health
            health = last[1]
        key, evacuation = self._key_of(placement, target), Evacuation()
        if isinstance(ray, RayView) and health and spec and not target.inactive:
            evacuation = assess_evacuation(
                placement.uid,
                health,
                record,
                ray,
                policy=spec.repair,
                replaceable_slots=self._cache.replaceable_slots.get(key, placement.name) or (),
                settings=settings,
                now=time.time(),
            )
        neighbours = self._cache.placements_about(target.cluster) if target.cluster else ()
        return PlacementSnapshot(
            now=time.time(),
            settings=settings,
            placement=placement,
            target=target,
            record=record,
            unreadable=unreadable,
            ray=ray,
            health=health,
            stored_plan=stored_plan,
            failed_attempts=dict(retries.failed_attempts),
            job_failure=retries.job_failure,
            placement_names={each.uid: each.name for each in neighbours},
            unbound_workers=self._unbound_workers(target.cluster) if target.cluster else 0,
            starting_pods=self._starting_pods(target.cluster)
            if target.cluster and health and health.broken
            else {},
            sizing=self._sizing_of(placement, target),
            why_pods_are_gated=self._cache.why_pods_are_gated.get(key, placement.name),
            evacuation=evacuation,
        )

    def _unbound_workers(self, cluster: RayCluster) -> int:
        pods = [pod for pod in self._cache.pods_of(cluster) if not (pod.head or pod.terminating)]
        refused = max(0, cluster.desired_workers - len(pods)) if cluster.cannot_create_workers else 0
        return refused + sum(pod.node is None for pod in pods)

    def _starting_pods(self, cluster: RayCluster) -> dict[Pin, float]:
        found = {}
        for pod in self._cache.pods_of(cluster):
            node = self._cache.nodes.get("", pod.node or "")
            if pod.starting and not pod.terminating and node and unusable_because(node.body) != NOT_READY:
                slot = pod.annotations.get(names.SLOT_ANNOTATION)
                pin = (names.SLOT_ID, label_value(slot)) if slot else (names.HOST_ID, label_value(node.name))
                found[pin] = pod.created
        return found

    def _sizing_of(self, placement: Placement, target: Target) -> SizingReport | None:
        groups = (target.cluster.groups or ()) if target.cluster and not target.inactive else ()
        asked = {group.sized_by for group in groups}
        if target.cluster and names.ONLY_PLACEMENT in asked:
            asked.add(only_placement(target.cluster, self._cache))
        if placement.name not in asked:
            return None
        if not (self._clients.settings.sizing and self._clients.settings.steering):
            return DISABLED
        report = self._cache.sizing_reports.get(self._key_of(placement, target), placement.name)
        return report if report and report.generation == placement.generation else NOT_JUDGED_YET

    async def _start_next_job(
        self,
        key: ClusterKey,
        state: _ClusterState,
        poller: Poller,
        ray: RayView,
        due: Sequence[tuple[StepRunner, JobStep]],
    ) -> None:
        if orphans := await self._deleted_owners(key, state, ray):
            state.running = partial(self._sweep, state, poller, orphans)
        elif due:
            runner, step = min(due, key=lambda each: _urgency(each[1]))
            state.running, state.running_from = partial(runner.run_job, step), runner.snapshot
        if state.running:
            self.jobs.add(key)
        poller.actors_wanted_by["placements"] = any(each.failed_attempts for each in state.retries.values())

    async def _run_job(self, key: ClusterKey) -> None:
        state = self._states.get(key)
        if state is None or state.running is None:
            return
        try:
            await state.running()
        finally:
            state.running = state.running_from = None
            if poller := self.pollers.get(key):
                poller.end_survey()
                poller.actors_wanted_by["placements"] = any(
                    each.failed_attempts for each in state.retries.values()
                )
            self.pollers.refresh(key)
            self.queue.add(key)

    async def _deleted_owners(self, key: ClusterKey, state: _ClusterState, ray: RayView) -> set[str]:
        """The UIDs of placements that were deleted while Ray was out of reach, if a sweep is due."""
        uids = {uid for uid, retries in state.retries.items() if not retries.released}
        uids |= {
            group.owner
            for group in ray.groups
            if group.owner and not group.owner.startswith(LOCAL_UID_PREFIX)
        }
        own = {placement.uid for placement, _ in self._placements_of(key)}
        if uids := uids - own:
            uids -= {each.uid for each in self._cache.placements.within(key.namespace).values()}
        for uid in state.retries.keys() - uids - own:
            del state.retries[uid]
            state.healths.pop(uid, None)
        if not uids:
            state.sweeps_in_a_row = 0
            await self._delete_plans_left_behind(key)
        if not uids or time.monotonic() < state.sweep_at:
            return set()
        # Releasing is final, so the cache is not trusted with it.
        listed = self._clients.kube.items(PLACEMENTS.path(key.namespace), metadata_only=True)
        return uids - {item["metadata"]["uid"] async for item in listed}

    async def _delete_plans_left_behind(self, key: ClusterKey) -> None:
        cluster, placements = self._cache.cluster(key), self._cache.placements.within(key.namespace)
        for plan in self._cache.plans_left_to(cluster) if cluster else ():
            # Its placement may not have gone yet.
            if plan.name not in placements:
                await self._clients.kube.delete(PLANS.path(plan.namespace, plan.name), uid=plan.uid)

    async def _sweep(self, state: _ClusterState, poller: Poller, uids: set[str]) -> None:
        """Sweeps pause for ever longer, so that groups which keep coming back cannot starve other jobs."""
        try:
            deadline = self._clients.settings.reserve_timeout_seconds
            await poller.run_job(release_order(uids, deadline=deadline), OrderResult)
        except RayError as error:
            log.warning("could not sweep the groups of deleted placements: %s", error)
        else:
            log.info("swept the groups of deleted placements", extra={"uids": sorted(uids)[:20]})
            for uid in uids & state.retries.keys():
                state.retries[uid].released = True
        state.sweeps_in_a_row += 1
        pause = backoff_seconds(
            state.sweeps_in_a_row, _FIRST_SWEEP_PAUSE_SECONDS, _LONGEST_SWEEP_PAUSE_SECONDS
        )
        state.sweep_at = time.monotonic() + pause
