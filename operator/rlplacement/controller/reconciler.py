"""The reconciler. Each pass takes one Ray cluster from what is observed to what is stored, and applies that.

To follow a lost node, read `_steer` and then `_place`:

1. The poller sees that Ray has lost a host. The placement's groups count as broken, so `decide` has the
   status and the drivers told, and gives the groups time to heal.
2. Once Kubernetes too finds the node NotReady, `reconcile_slots` has its pod forced out. A sized group does
   not wait for that: its silent pod is among the `leaving_pods`, and `resize` asks for another at once.
3. KubeRay makes a new pod, which waits at its gate. A search stores a node for it in the lost pod's slot.
   If no node has room, the pod is let through to ask a node autoscaler for one.
4. The next pass lifts the gate. Ray restores the groups, as they are pinned to the slot.
5. If that takes too long, or a spare is at hand, `decide` has the broken groups planned again instead.

A pass is short. Searches for nodes and Ray jobs can take minutes, so they run beside the passes.
"""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.apply.events import Reporter
from rlplacement.controller.apply.groups import RetryState, StepRunner
from rlplacement.controller.apply.pods import ClusterPods
from rlplacement.controller.apply.sizes import Sizer
from rlplacement.controller.apply.sweeps import Sweeper
from rlplacement.controller.assigner import Assigner
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.decide import JobStep, UpdateStatus, decide, may_start, urgency
from rlplacement.controller.notices import update_notices
from rlplacement.controller.objects import Placement, RLPlan
from rlplacement.controller.observed import ObservedPlacement, SteeringReport
from rlplacement.controller.observer import (
    Observer,
    has_leftovers,
    is_steered,
    placement_state,
    record_in,
    spec_to_follow,
)
from rlplacement.controller.poller import EVACUATION, REFUSAL, STEERING, Poller
from rlplacement.controller.pollers import PODS_PER_SECOND, Pollers
from rlplacement.controller.queue import Tasks, WorkQueue, log_failure
from rlplacement.controller.racks import Racks
from rlplacement.controller.ray_view import Outage, RayView
from rlplacement.controller.status import RESERVED
from rlplacement.controller.targets import Target, clusters_affected_by, placements_of
from rlplacement.controller.turns import Turns
from rlplacement.controller.usage import Usage
from rlplacement.controller.writer import write_slots
from rlplacement.runtime.kube import KubeError
from rlplacement.steering.node_requests import pods_done_asking
from rlplacement.steering.observed import PlacementState
from rlplacement.steering.pod_moves import cannot_evict, leaving_pods, pods_awaiting_notice
from rlplacement.steering.reports import WaitingPods, WaitReason
from rlplacement.steering.searches import needed_searches
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.steering.slot_lifecycle import is_at_rest, reconcile_slots
from rlplacement.topology.levels import label_value
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

# No event tells us of Ray's nodes or of the passing of time, so whatever waits for them checks again.
_CHECK_SECONDS = 1
_RETRY_SECONDS = 4
_CONFLICT_SECONDS = 0.2
# An assignment whose pods never come is given up after some minutes.
_ASSIGNMENT_SECONDS = 30


class Reconciler:
    """Passes each change on to the clusters that it concerns."""

    def __init__(self, clients: Clients) -> None:
        self.clients = clients
        self.queue = WorkQueue[ClusterKey](self._reconcile)
        self.tasks = Tasks[tuple[ClusterKey, str]]()
        self.pollers = Pollers(clients, after_poll=self._start_pass)
        self.usage, self.turns = Usage(clients, lambda key: self._of(key).observer.lost_pods), Turns()
        self.racks = Racks(clients, self.usage)
        self._clusters: dict[ClusterKey, _ClusterReconciler] = {}

    def close(self) -> None:
        for each in self._clusters.values():
            each.reporter.close()

    def on_change(self, changed: Object) -> None:
        if node := changed.node if isinstance(changed, Pod) else isinstance(changed, Node) and changed.name:
            self.racks.note_change([node])
        for key in clusters_affected_by(changed, self.clients.cache):
            self.pollers.on_change(key, changed)
            if node:
                self._of(key).unchecked_nodes.add(node)
            if isinstance(changed, Pod):
                self._of(key).observer.note_change(changed)
            # The pass sees for itself whether a placement or its record has changed for steering.
            is_record = isinstance(changed, RLPlan) and changed.owner_uid != key.uid
            self._start_pass(key, not (is_record or isinstance(changed, Placement)))

    def _start_pass(self, key: ClusterKey, concerns_pods: bool) -> None:
        self._of(key).steer_again() if concerns_pods else self.queue.add(key)

    def _of(self, key: ClusterKey) -> "_ClusterReconciler":
        if key not in self._clusters:
            self._clusters[key] = _ClusterReconciler(self, key)
        return self._clusters[key]

    async def _reconcile(self, key: ClusterKey) -> float | None:
        if (pause := await self._of(key).reconcile()) < math.inf:
            return pause
        if not self.clients.cache.cluster(key):
            self._clusters.pop(key).reporter.close()
        return None


class _ClusterReconciler:
    """Whatever it remembers between passes can be lost, as it is when the leader changes."""

    def __init__(self, shared: Reconciler, key: ClusterKey) -> None:
        self._clients = clients = shared.clients
        self._key, self._cache, self._usage = key, clients.cache, shared.usage
        self._queue, self._tasks, self._pollers = shared.queue, shared.tasks, shared.pollers
        self.observer, self.reporter = Observer(clients), Reporter(clients, key)
        self._assigner = Assigner(clients, shared.usage, shared.racks, shared.turns)
        self._sizer, self._sweeper = Sizer(clients), Sweeper(clients)
        # The pods are looked at only after a change in Kubernetes, or from this time on. In a large
        # cluster the changes of a moment are taken together, as each look costs time for every pod.
        self._steer_at = self._rested_at = 0.0
        self._placement_states: list[PlacementState] = []
        # These nodes have changed, or their pods have, since the notices were last brought up to date.
        self.unchecked_nodes = {pod.node for pod in self._cache.pods_of(key) if pod.node}
        # The UIDs of the pods that should leave, and whose evictions were refused, if only in a dry run.
        self._unevictable = frozenset[str]()
        # By placement name.
        self._reports: dict[str, SteeringReport] = {}
        # By placement UID, what has failed, and the step that is running with what it was decided from.
        self._retries: dict[str, RetryState] = {}
        self._running: dict[str, tuple[JobStep, ObservedPlacement]] = {}

    def steer_again(self) -> None:
        self._steer_at = min(self._steer_at, self._rested_at)
        self._queue.add(self._key)

    async def reconcile(self) -> float:
        """Returns the seconds until the next pass."""
        placements = placements_of(self._key, self._cache)
        if poller := self._poller_if_needed(placements):
            poller.is_at_rest = False
        states = [placement_state(self._cache, each) for each, _ in placements if each.deleted is None]
        if states != self._placement_states:
            self._steer_at = min(self._steer_at, self._rested_at)
        self._placement_states = states
        if (began := time.time()) >= self._steer_at:
            pods = len(self._cache.pods_of(self._key))
            self._steer_at, self._rested_at = math.inf, began + pods / PODS_PER_SECOND
            pause = await self._try_to_steer(poller)
            self._steer_at = min(self._steer_at, began + max(pause, pods / PODS_PER_SECOND * 5))
        # The view may not show what the last job did. The end of the next poll then brings us back.
        if not (poller and poller.outdated):
            await self._place(poller)
        must_retry = poller and any(each.job_failure for each in self._retries.values())
        return min(max(0, self._steer_at - time.time()), _CHECK_SECONDS if must_retry else math.inf)

    async def _try_to_steer(self, poller: Poller | None) -> float:
        """Returns the seconds until the next look at the pods. A failure must not hold up any status."""
        if (cluster := self._cache.cluster(self._key)) is None:
            return await self._give_up("WaitingForPods", "no RayCluster owns them")
        try:
            pause = await update_notices(self._clients, cluster, self.unchecked_nodes)
            if not is_steered(cluster, self._clients):
                self._reports = {}
                await self.reporter.report((), (), time.time())
                return pause
            if cluster.groups is None:
                unreadable = "the resources or rayStartParams of a worker group cannot be read"
                return min(pause, await self._give_up("CannotSteer", unreadable))
            return min(pause, await self._steer(cluster, poller))
        except UnreadableFormat as error:
            advice = f"delete RLPlan {names.slot_table_name(cluster.uid)} to have it made from the pods"
            await self._give_up("CannotSteer", f"{error}; or {advice}")
        except Exception as error:
            log_failure(self._key, error)
            if isinstance(error, KubeError) and error.status == 409:
                return _CONFLICT_SECONDS
            await self._give_up("WaitingForPods", f"steering failed and will try again: {error}")
        return _RETRY_SECONDS

    async def _steer(self, cluster: RayCluster, poller: Poller | None) -> float:
        clients, assigner, sizer = self._clients, self._assigner, self._sizer
        pods, stored = ClusterPods(clients, cluster), self._cache.slots_of(cluster)
        ray = poller.view if poller else None

        # 1. Observe the pods, their slots and their nodes.
        observed = await self.observer.cluster(cluster, stored, ray, partial(sizer.why_not_size, cluster))
        observed = replace(observed, unevictable=self._unevictable)

        # 2. Store what follows from that with no planning, and clear the slots that are on dead nodes.
        update = reconcile_slots(observed)
        await pods.delete(update.pods_on_dead_nodes, force=True)
        if update.table != observed.table:
            stored = await write_slots(clients, cluster, update.table, stored)
            observed = replace(observed, table=update.table)

        # 3. Apply what is stored: the groups' sizes, the gates and the evictions.
        resized = await sizer.resize(cluster, observed)
        waiting = await pods.lift_gates(observed)
        refusals = await pods.evict(leaving_pods(observed))
        # Drivers are asked to leave a pod only if its disruption budget would then let it go.
        refusals |= await pods.evict(in_use := pods_awaiting_notice(observed), dry_run=True)
        to_vacate = frozenset(
            label_value(observed.table.by_pod[p.uid].id) for p in in_use if p.uid not in refusals
        )
        await pods.delete(pods_done_asking(observed))

        # 4. Assign nodes to the pods that have none, and to those that are still to be added.
        needed = await clients.subprocesses.in_thread(cluster.namespace, needed_searches, observed)
        knows_ray = not poller or isinstance(ray, Outage) or (ray is not None and ray.is_for_steering)
        for search in () if resized.changed else assigner.due(needed, knows_ray=knows_ray):
            # Pods that heal have the first right to the free nodes, and never wait for a plan.
            if (self._key, "search") not in self._tasks:
                name = self._key, "plan" if search.kind == "plan" else "search"
                work = partial(assigner.run, search, cluster, needed.observed, stored)
                self._tasks.start(name, work, then=self.steer_again)

        # 5. Report.
        waiting += [*needed.waiting, *assigner.refusals(needed)]
        events = [*update.events, *resized.events, *assigner.take_events()]
        events += cannot_evict(observed, refusals)
        self._unevictable = assigner.unevictable(needed).union(refusals)
        why_gated = await self.reporter.report(waiting, events, observed.now)
        self._reports = {}
        for placement in observed.placements:
            found = assigner.report(needed, placement)
            sizing = sizer.report(cluster, observed, placement, found.sizing)
            self._reports[placement] = found._replace(
                sizing=sizing, why_gated=why_gated.get(placement), slots_to_vacate=to_vacate
            )

        needs_actors = assigner.needs_actors(needed, is_planning=(self._key, "plan") in self._tasks)
        needs_actors |= resized.waits_for_idle_pods or update.awaits_idle_pod
        self._pollers.want_actors(self._key, STEERING, needs_actors)
        if waiting or needs_actors or refusals or in_use or not is_at_rest(observed):
            return _CHECK_SECONDS
        # Time alone ends a grace period, and the patience with pods that were never gated.
        stalled = (
            each.broken or (each.is_stalled and not each.is_sized) for each in observed.placements.values()
        )
        if needed.searches or sizer.is_held_up or any(stalled):
            return _RETRY_SECONDS
        return _ASSIGNMENT_SECONDS if update.table.assignments else math.inf

    async def _give_up(self, reason: WaitReason, message: str) -> float:
        """Says why no pod can be steered. A placement must hear of it, or it would wait to be sized."""
        gated = tuple(pod for pod in self._cache.pods_of(self._key) if pod.gated and not pod.terminating)
        why_gated = await self.reporter.report([WaitingPods(reason, message, gated)], (), time.time())
        sizing = SizingReport("CannotSize", message)
        self._reports = {
            each.name: SteeringReport(each.generation, sizing, why_gated.get(each.name))
            for each, _ in placements_of(self._key, self._cache)
        }
        return _RETRY_SECONDS if gated else math.inf

    async def _place(self, poller: Poller | None) -> None:
        placements, ray = placements_of(self._key, self._cache), poller.view if poller else None
        # A job that ends during this pass leaves the view outdated, so the pass must not start its successor.
        running, is_sweeping = dict(self._running), (self._key, "sweep") in self._tasks
        due: list[tuple[JobStep, StepRunner]] = []
        failure, has_due_moves, at_rest = None, False, 0
        for placement, target in placements:
            try:
                # 6. Observe the placement's groups, and advance its moves.
                retries = self._retries.setdefault(placement.uid, RetryState())
                report = self._reports.get(placement.name, SteeringReport())
                observed = await self.observer.placement(placement, target, ray, retries, report)
                has_due_moves |= bool(observed.moves.due)

                # 7. Decide on its next step. One that needs no Ray job is taken at once.
                runner = StepRunner(self._clients, poller, observed, retries)
                if placement.uid in running:
                    await runner.report_damage_since(running[placement.uid][1])
                elif isinstance(step := decide(observed), JobStep):
                    await runner.report_before(step)
                    due.append((step, runner))
                else:
                    await runner.run(step)
                    at_rest += step == UpdateStatus(RESERVED) and not observed.has_unfinished_work
            except Exception as error:
                if isinstance(error, KubeError) and error.retryable:
                    raise
                # What only this placement trips over must not keep the others from their turn.
                failure = error
        self._pollers.want_actors(self._key, EVACUATION, has_due_moves)

        # 8. Start the steps that change Ray's groups, or tell drivers of them.
        if poller and isinstance(ray, RayView):
            own = {placement.uid for placement, _ in placements}
            if not (running or is_sweeping) and (gone := await self._sweeper.due(self._key, ray, own)):
                self._start_job("sweep", partial(self._sweeper.sweep, poller, gone))
            for step, runner in sorted(due, key=lambda each: urgency(each[0])):
                if may_start(step, (each for each, _ in (running | self._running).values())):
                    self._running[runner.observed.placement.uid] = step, runner.observed
                    self._start_job(
                        runner.observed.placement.uid,
                        partial(runner.run_job, step, self._usage.device_catalog),
                    )
            self._watch_for_room()
            poller.is_at_rest = 0 < at_rest == len(placements)
        if failure:
            raise failure

    def _start_job(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        def finish() -> None:
            self._running.pop(name, None)
            self._watch_for_room()
            self._pollers.refresh(self._key)
            self._queue.add(self._key)

        self._tasks.start((self._key, name), work, then=finish)

    def _watch_for_room(self) -> None:
        """The end of an actor may make room for a plan that was refused."""
        self._pollers.want_actors(self._key, REFUSAL, any(r.failed_attempts for r in self._retries.values()))

    def _poller_if_needed(self, placements: list[tuple[Placement, Target]]) -> Poller | None:
        cache, key, poller = self._cache, self._key, self._pollers.get(self._key)
        cluster = cache.cluster(key)
        for uid in self._retries.keys() - {each.uid for each, _ in placements} - self._running.keys():
            self.observer.healths.pop(uid, None)
            self._sweeper.unreleased |= set() if self._retries.pop(uid).released else {uid}
        active = [(each, target) for each, target in placements if not target.inactive]
        holds_groups = any(record_in(cache, *each).reservation for each in placements)
        has_jobs = poller is not None and bool(self._running or poller.has_jobs_in_ray)
        is_needed = active or holds_groups or has_jobs or self._sweeper.unreleased
        if not cluster or cluster.suspended or not (is_needed or has_leftovers(cluster, self._clients)):
            self._pollers.stop(key)
            self._sweeper.unreleased.clear()
            return None
        poller, specs = self._pollers.start(key), (spec_to_follow(cache, *each) for each in active)
        poller.wants_quick_moves = any(spec and spec.repair.wants_quick_moves for spec in specs)
        return poller
