"""The loop that steers each RayCluster with gated pods or slots: it gathers, decides, stores and then acts.

Clusters choose their nodes at the same time, each in a subprocess, so a slow one holds up no other. If
another has taken the chosen room meanwhile, the choice is made again, this time in turns. At rest, the loop
makes no call to the API server.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.poller import STEERING, Pollers
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.ray_view import RayView
from rlplacement.controller.steering.pods import ClusterPods
from rlplacement.controller.steering.relocator import Relocator
from rlplacement.controller.steering.reporter import Reporter
from rlplacement.controller.steering.sizer import PlanningInput, Sizer, SizingResult
from rlplacement.controller.steering.slot_store import SlotStore
from rlplacement.controller.steering.snapshots import cluster_snapshot, summarise_view
from rlplacement.controller.steering.turns import Turns
from rlplacement.controller.steering.usage import Usage
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.controller.targets import clusters_affected_by, placements_on
from rlplacement.runtime.kube import Json, KubeError
from rlplacement.steering.batches import GatedPods, classify_gated_pods
from rlplacement.steering.decision import Decision
from rlplacement.steering.node_choice import choose_nodes, lost_its_room
from rlplacement.steering.pod_shapes import PodDetails
from rlplacement.steering.slot_lifecycle import (
    BIND_SECONDS,
    cannot_evict,
    is_at_rest,
    overdue_pods,
    reconcile_slots,
    room_kept_from_others,
)
from rlplacement.steering.slots import SlotTable
from rlplacement.steering.snapshot import (
    ClusterEvent,
    ClusterSnapshot,
    PodLoss,
    SlotAssignment,
    WaitingPods,
    WaitReason,
    pods_of,
)
from rlplacement.steering.takeover import abandoned_slots, take_over_slots
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.device_catalog import DeviceCatalog
from rlplacement.topology.devices import DeviceCounter, needs_catalog
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.node_rules import affinity_terms
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

_DEBOUNCE_SECONDS = 0.2
# No event tells us of Ray's nodes or of other people's pods, so whatever waits for them checks again.
_CHECK_SECONDS = 1
_RETRY_SECONDS = 4
# Pods that do not fit are tried again for at most this share of the time.
_RETRY_SHARE = 0.1


@dataclass
class _ClusterState:
    """What the leader remembers about one cluster. Losing it only makes a replacement wait longer."""

    reporter: Reporter
    sizer: Sizer
    relocator: Relocator
    # These three are by pod UID.
    lost_pods: dict[str, PodLoss] = field(default_factory=dict)
    unschedulable: dict[str, str] = field(default_factory=dict)
    unevictable: dict[str, str] = field(default_factory=dict)
    ask_scheduler_at: float = 0
    # The input for which no node was found last time, why, and when it is worth trying again.
    refused_input: object = None
    refusals: tuple[WaitingPods, ...] = ()
    retry_at: float = 0
    # Whether another cluster took the nodes that were last chosen.
    lost_room: bool = False

    def close(self) -> None:
        self.reporter.close()
        self.sizer.close()
        self.relocator.close()


class _PodChanges(NamedTuple):
    table: SlotTable
    events: list[ClusterEvent]
    # Whether KubeRay is about to create or delete pods, so that it is too early to choose their nodes.
    resized: bool
    check_again_in: float | None


class SteeringController:
    def __init__(self, clients: Clients, pollers: Pollers) -> None:
        self._clients, self._cache, self._pollers = clients, clients.cache, pollers
        self._slots, self._usage = SlotStore(clients), Usage(clients)
        self._turns = Turns()
        self._states: dict[ClusterKey, _ClusterState] = {}
        self.queue = WorkQueue[ClusterKey](self._reconcile_cluster, debounce=_DEBOUNCE_SECONDS)

    def close(self) -> None:
        for state in self._states.values():
            state.close()

    def on_change(self, changed: Object) -> None:
        if isinstance(changed, Pod):
            self._on_pod_change(changed)
        elif isinstance(changed, Node):
            for key in self._states:
                if any(pod.node == changed.name for pod in self._cache.pods_of(key)):
                    self.queue.add(key)
        else:
            for key in clusters_affected_by(changed, self._cache):
                cluster = self._cache.cluster(key)
                is_sized = cluster and any(group.sized_by for group in cluster.groups or ())
                if key in self._states or is_sized or (cluster and self._slots.stored(cluster)):
                    self.queue.add(key)

    def _on_pod_change(self, pod: Pod) -> None:
        key, has_slot = ClusterKey.of_pod(pod), names.SLOT_ANNOTATION in pod.annotations
        if (
            has_slot
            and key in self._states
            and (pod.ended or not self._cache.pods.get(pod.namespace, pod.name))
        ):
            # A kubelet reports a pod's end before it lets the pod go, so one that was Running was forced out.
            self._states[key].lost_pods.setdefault(pod.uid, PodLoss(time.time(), pod.phase == "Running"))
        if has_slot or pod.gated or key in self._states:
            self.queue.add(key)

    async def _reconcile_cluster(self, key: ClusterKey) -> float | None:
        if key not in self._states:
            self._states[key] = _ClusterState(
                Reporter(self._clients, key), Sizer(self._clients, key), Relocator(self._clients, key)
            )
        state, cluster = self._states[key], self._cache.cluster(key)
        if cluster is None:
            if delay := await self._report_all_gated(key, "WaitingForPods", "no RayCluster owns them"):
                return delay
            self._states.pop(key).close()
            self._slots.forget(key.uid)
            return None
        if cluster.stopped_because:
            await state.reporter.report((), (), time.time())
            return None
        if cluster.groups is None:
            unreadable = "the resources or rayStartParams of a worker group cannot be read"
            return await self._report_all_gated(key, "CannotSteer", unreadable)
        try:
            return await self._steer(key, state, cluster)
        except WorkOutdated:
            return 0
        except UnreadableFormat as error:
            advice = f"delete RLPlan {names.slot_table_name(cluster.uid)} to have it made from the pods"
            return await self._report_all_gated(key, "CannotSteer", f"{error}; or {advice}")
        except Exception as error:
            if not (isinstance(error, KubeError) and error.status == 409):
                await self._report_all_gated(
                    key, "WaitingForPods", f"steering failed and will try again: {error}"
                )
            raise

    async def _report_all_gated(self, key: ClusterKey, reason: WaitReason, message: str) -> float | None:
        """Returns when to check again, which is never if no pod is gated."""
        self._states[key].sizer.report_failure(message)
        gated = tuple(pod for pod in self._cache.pods_of(key) if pod.gated and not pod.terminating)
        await self._states[key].reporter.report(
            [WaitingPods(reason, message, gated)] if gated else [], (), time.time()
        )
        return _RETRY_SECONDS if gated else None

    async def _steer(self, key: ClusterKey, state: _ClusterState, cluster: RayCluster) -> float | None:
        pods, stored = ClusterPods(self._clients, cluster), self._slots.stored(cluster)
        snapshot = await self._snapshot(key, state, cluster, pods)
        update = reconcile_slots(snapshot)
        # This cannot wait for planning, during which a node could recover.
        await pods.force_out(update.pods_on_dead_nodes)
        changes = await self._change_running_pods(
            key, state, cluster, replace(snapshot, table=update.table), pods
        )
        table = changes.table
        # This reads every worker of the stored plans, which is too slow for the event loop.
        gated = await self._clients.subprocesses.in_thread(
            key.namespace, classify_gated_pods, replace(snapshot, table=table)
        )
        decision = Decision(table)
        bodies: Mapping[str, Json] = {}
        if gated.batches and not changes.resized:
            async with self._turns.take(key.namespace) if state.lost_room else contextlib.nullcontext():
                decision, bodies = await self._choose_nodes(key, state, gated, pods)
        if decision.table != snapshot.table:
            # An `await` between the recount in `_choose_nodes` and this would let two clusters take one node.
            await self._slots.write(cluster, decision.table, stored)

        snapshot = replace(snapshot, table=decision.table)
        slots = decision.table.slots.values()
        assigned = [
            SlotAssignment(slot, snapshot.pods[slot.pod]) for slot in slots if slot.pod in snapshot.pods
        ]
        waiting = [*gated.waiting, *decision.waiting]
        if sent := [each for each in assigned if each.pod.gated and snapshot.occupant(each.slot)]:
            waiting += await pods.lift_gates(sent, bodies or await pods.bodies(unbound_only=True))
        leaving = [pod for slot, pod in assigned if slot.leaving and not pod.terminating]
        state.unevictable = await pods.evict(leaving)
        events = [
            *update.events,
            *changes.events,
            *decision.events,
            *cannot_evict(snapshot, state.unevictable),
        ]
        await state.reporter.report(waiting, events, snapshot.now)
        return (
            _CHECK_SECONDS
            if waiting or state.unevictable or not is_at_rest(snapshot)
            else changes.check_again_in
        )

    async def _change_running_pods(
        self,
        key: ClusterKey,
        state: _ClusterState,
        cluster: RayCluster,
        snapshot: ClusterSnapshot,
        pods: ClusterPods,
    ) -> _PodChanges:
        """Sizes the groups or, if that changes nothing, marks the running pods that are to be replaced."""
        specs, fetch = self._specs(key), partial(self._planning_input, key, snapshot, pods)

        def is_outdated() -> bool:
            return self._specs(key) != specs

        sizing = SizingResult()
        if self._clients.settings.sizing:
            sizing = await state.sizer.resize(cluster, snapshot, fetch, is_outdated)
        if sizing.changed_pods:
            return _PodChanges(snapshot.table, sizing.events, resized=True, check_again_in=_CHECK_SECONDS)
        table, events = take_over_slots(snapshot)
        if not events:
            leaving, events = await state.relocator.relocate(snapshot, pods, fetch, is_outdated)
            table = table.with_slots(leaving)
        needs_actors = sizing.needs_actors or state.relocator.has_work or bool(abandoned_slots(snapshot))
        self._pollers.want_actors(key, STEERING, needs_actors)
        delay = _CHECK_SECONDS if needs_actors else _RETRY_SECONDS if sizing.check_again else None
        return _PodChanges(table, events, resized=False, check_again_in=delay)

    async def _snapshot(
        self, key: ClusterKey, state: _ClusterState, cluster: RayCluster, pods: ClusterPods
    ) -> ClusterSnapshot:
        snapshot = cluster_snapshot(self._clients, cluster, self._slots.read(cluster))
        state.lost_pods = {
            uid: state.lost_pods.get(uid) or PodLoss(snapshot.now, may_be_running=pod is None)
            for uid in snapshot.table.by_pod
            if (pod := snapshot.pods.get(uid)) is None or pod.ended
        }
        if snapshot.now >= state.ask_scheduler_at and overdue_pods(snapshot):
            state.unschedulable = await pods.unschedulable()
            state.ask_scheduler_at = time.time() + BIND_SECONDS / 2
        view = poller.view if (poller := self._pollers.get(key)) else None
        placement_uids = {each.uid for each in placements_on(cluster, self._cache)}
        return replace(
            snapshot,
            nodes={name: node.body for name, node in self._cache.nodes_seen_by(cluster).items()},
            ray=summarise_view(view, placement_uids) if isinstance(view, RayView) else None,
            lost_pods=dict(state.lost_pods),
            unschedulable=state.unschedulable,
            unevictable=frozenset(state.unevictable),
        )

    async def _choose_nodes(
        self, key: ClusterKey, state: _ClusterState, gated: GatedPods, pods: ClusterPods
    ) -> tuple[Decision, Mapping[str, Json]]:
        """Also returns the pods' bodies by UID, if they had to be fetched."""
        snapshot, settings = gated.snapshot, self._clients.settings
        asked = (gated.batches, snapshot.placements, snapshot.table)
        if asked == state.refused_input and snapshot.now < state.retry_at:
            return Decision(snapshot.table, state.refusals), {}
        specs = self._specs(key)
        if (fetched := await self._planning_input(key, snapshot, pods)) is None:
            return Decision(snapshot.table, state.refusals), {}
        snapshot, details, used = fetched
        work = partial(choose_nodes, replace(gated, snapshot=snapshot), details, used, settings.gpu_resources)
        try:
            decision = await self._clients.subprocesses.plan(
                key.namespace, work, lambda: self._specs(key) != specs
            )
        except OverLimit as error:
            everyone = pods_of(each for batch in gated.batches for each in batch.assignments)
            stopped = WaitingPods("DoesNotFit", f"planning was stopped, as {error}; will try again", everyone)
            decision = Decision(snapshot.table, (stopped,))
        state.lost_room = lost_its_room(
            snapshot, decision.table, used, self._used_by_others(key, details.devices)
        )
        if state.lost_room:
            raise WorkOutdated
        state.refused_input = asked if decision.table == snapshot.table else None
        state.refusals = decision.waiting
        state.retry_at = time.time() + max(_RETRY_SECONDS, (time.time() - snapshot.now) / _RETRY_SHARE)
        if decision.table != snapshot.table:
            self._usage.expire()
        # The clock for binding starts now, however long the choice took.
        return replace(
            decision, table=decision.table.with_chosen_at(snapshot.now, time.time())
        ), details.bodies

    async def _planning_input(
        self, key: ClusterKey, snapshot: ClusterSnapshot, pods: ClusterPods
    ) -> PlanningInput | None:
        """This is None if a pod has just gone. Its event will bring us back."""
        bodies = await pods.bodies()
        if any(uid not in bodies for uid, pod in snapshot.pods.items() if not pod.terminating):
            return None
        sized = (group.shape for group in snapshot.groups.values() if group.sized_by)
        own: list[Pod | PodShape] = [*snapshot.pods.values(), *sized]
        catalog = DeviceCatalog()
        if needs_catalog(own, snapshot.nodes.values(), self._clients.settings.gpu_resources):
            catalog = await self._usage.device_catalog()
        devices = await self._clients.subprocesses.in_thread(
            key.namespace, DeviceCounter, catalog, key.namespace, own
        )
        has_affinity = any(affinity_terms(body["spec"]) for body in bodies.values())
        has_affinity |= any(group.shape.affinity for group in snapshot.groups.values() if group.sized_by)
        details = PodDetails(
            bodies, devices, await pods.neighbours() if has_affinity else {}, snapshot.groups
        )
        await self._usage.refresh()
        used = list(self._used_by_others(key, devices))
        return PlanningInput(snapshot.with_devices(devices, key.namespace), details, used)

    def _specs(self, key: ClusterKey) -> object:
        """A value that changes when the cluster, or one of its placements, is edited or deleted."""
        cluster = self._cache.cluster(key)
        return cluster and (
            cluster,
            {(each.uid, each.generation) for each in placements_on(cluster, self._cache)},
        )

    def _used_by_others(self, asking: ClusterKey, devices: DeviceCounter) -> Iterator[NodeUse]:
        """What all other pods hold, and what has been promised to other clusters."""
        yield from self._usage.of_bound_pods(devices, except_cluster=asking.uid)
        for cluster in self._cache.clusters:
            if cluster.uid == asking.uid or cluster.stopped_because:
                continue
            try:
                table = self._slots.read(cluster)
            except UnreadableFormat:
                # That cluster's own pass reports it.
                continue
            running = {pod.uid for pod in self._cache.pods_of(cluster) if pod.node and not pod.terminating}
            if any(slot.leaving or slot.pod not in running for slot in table.slots.values()):
                state = self._states.get(ClusterKey(cluster.namespace, cluster.uid))
                snapshot = cluster_snapshot(self._clients, cluster, table).with_devices(
                    devices, cluster.namespace
                )
                yield from room_kept_from_others(
                    replace(snapshot, lost_pods=state.lost_pods if state else {})
                )
