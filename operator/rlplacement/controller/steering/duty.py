"""Steers each RayCluster that has gated pods or slots: gather, decide, store, act.

Clusters decide in turn, and each stores its choices before the next looks, so no two count on the same
room. At rest nothing is read or written.
"""

import asyncio
import time
from dataclasses import dataclass, field, replace

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import Node, Object, Pod, RayCluster, StoredPlan
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.steering.pods import ClusterPods
from rlplacement.controller.steering.reporter import Reporter
from rlplacement.controller.steering.scenes import ray_pod, scene_of
from rlplacement.controller.steering.tables import Tables, table_name
from rlplacement.controller.steering.usage import Usage
from rlplacement.runtime.kube import RAY_CLUSTERS, Json, Kube
from rlplacement.runtime.settings import Settings
from rlplacement.steering.deciding import Decision, decide
from rlplacement.steering.room import needs_of
from rlplacement.steering.scene import Departure, Hold, Reason, Scene, Seat
from rlplacement.steering.triage import Triage, triage
from rlplacement.steering.upkeep import BIND_SECONDS, is_settled, promises, tend
from rlplacement.topology.pods import Amounts

_DEBOUNCE_SECONDS = 0.2
# Neither Ray's nodes nor other people's pods are watched, so whatever waits for them polls.
_POLL_SECONDS = 1
_RETRY_SECONDS = 4
# Pods that do not fit are tried again for at most this part of the time.
_RETRY_SHARE = 0.1

# A namespace and a RayCluster's UID.
Key = tuple[str, str]


@dataclass
class _ClusterMemory:
    """What is remembered about one cluster. Losing it only makes a hand-over wait longer."""

    reporter: Reporter
    # By pod UID.
    departures: dict[str, Departure] = field(default_factory=dict)
    unschedulable: dict[str, str] = field(default_factory=dict)
    ask_scheduler_at: float = 0
    # The tasks that last came to nothing, why, and when they are worth trying again.
    failed_tasks: object = None
    refusals: tuple[Hold, ...] = ()
    retry_at: float = 0


class Steering:
    def __init__(self, cache: Cache, kube: Kube, settings: Settings) -> None:
        self._cache, self._kube, self._settings = cache, kube, settings
        self._tables, self._usage = Tables(cache, kube), Usage(cache, kube, settings)
        self._remembered: dict[Key, _ClusterMemory] = {}
        self._turn = asyncio.Lock()
        self.queue = WorkQueue[Key](self._look, debounce=_DEBOUNCE_SECONDS)

    async def run(self) -> None:
        try:
            with self._cache.listening(self._on_change):
                for each in sorted([*self._cache.pods, *self._cache.plans], key=lambda each: each.created):
                    self._on_change(each)
                await asyncio.Event().wait()
        finally:
            await self.queue.close()
            for known in self._remembered.values():
                known.reporter.close()

    def _on_change(self, changed: Object) -> None:
        if isinstance(changed, Pod):
            self._on_pod(changed)
        elif isinstance(changed, StoredPlan) and changed.name == table_name(changed.owner_uid or ""):
            self.queue.wake((changed.namespace, changed.owner_uid or ""))
        else:
            for key in self._remembered:
                if key[0] == changed.namespace or (isinstance(changed, Node) and self._uses(key, changed)):
                    self.queue.wake(key)

    def _on_pod(self, pod: Pod) -> None:
        key = pod.namespace, pod.owner_uid or ""
        slotted = names.SLOT_ANNOTATION in pod.annotations
        if slotted and key in self._remembered and self._cache.pods.get(pod.namespace, pod.name) is None:
            # A kubelet reports a pod's end before it lets the pod go. This one was forced out.
            self._remembered[key].departures.setdefault(
                pod.uid, Departure(time.time(), pod.phase == "Running")
            )
        if slotted or names.STEERING_GATE in pod.gates or key in self._remembered:
            self.queue.wake(key)

    def _uses(self, key: Key, node: Node) -> bool:
        pods = self._cache.pods.within(key[0]).values()
        return any(pod.node == node.name and pod.owner_uid == key[1] for pod in pods)

    async def _look(self, key: Key) -> float | None:
        if key not in self._remembered:
            self._remembered[key] = _ClusterMemory(Reporter(self._cache, self._kube, key[0]))
        known = self._remembered[key]
        clusters = self._cache.clusters.within(key[0]).values()
        cluster = next((each for each in clusters if each.uid == key[1]), None)
        if cluster is None:
            if await self._hold_all(key, None, "WaitingForPods", "no RayCluster owns them"):
                return _RETRY_SECONDS
            self._close(key)
        elif not _runs(cluster):
            await known.reporter.report(cluster, (), (), time.time())
        elif cluster.groups is None:
            unreadable = "the resources or rayStartParams of a worker group cannot be read"
            return _RETRY_SECONDS if await self._hold_all(key, cluster, "CannotSteer", unreadable) else None
        else:
            return await self._steer_or_say_why_not(key, cluster)
        return None

    async def _steer_or_say_why_not(self, key: Key, cluster: RayCluster) -> float | None:
        try:
            return await self._steer(self._remembered[key], cluster)
        except UnreadableFormat as error:
            advice = f"{error}; or delete RLPlan {table_name(cluster.uid)} to have it made from the pods"
            return _RETRY_SECONDS if await self._hold_all(key, cluster, "CannotSteer", advice) else None
        except Exception as error:
            await self._hold_all(
                key, cluster, "WaitingForPods", f"steering failed and will try again: {error}"
            )
            raise

    async def _hold_all(self, key: Key, cluster: RayCluster | None, reason: Reason, message: str) -> bool:
        """False if no pod is gated."""
        own = (ray_pod(p) for p in self._cache.pods.within(key[0]).values() if (p.owner_uid or "") == key[1])
        gated = tuple(pod for pod in own if pod.gated and not pod.going)
        holds = [Hold(reason, message, gated)] if gated else []
        await self._remembered[key].reporter.report(cluster, holds, (), time.time())
        return bool(gated)

    def _close(self, key: Key) -> None:
        self._remembered.pop(key).reporter.close()
        self._tables.forget(key[1])
        if not self._remembered:
            self._usage.forget()

    async def _steer(self, known: _ClusterMemory, cluster: RayCluster) -> float | None:
        pods = ClusterPods(self._cache, self._kube, cluster)
        bodies: dict[str, Json] = {}
        async with self._turn:
            stored, before = self._tables.stored(cluster), self._tables.read(cluster)
            scene = await self._gather(known, cluster, pods)
            upkeep = tend(scene)
            tasks = triage(replace(scene, table=upkeep.table))
            decision = Decision(upkeep.table, tasks.holds)
            if tasks.fills or tasks.launches:
                decision, bodies = await self._decide(known, cluster, tasks, pods)
            if decision.table != before:
                await self._tables.write(cluster, decision.table, stored)

        scene = replace(scene, table=decision.table)
        slots = [
            Seat(slot, scene.pods[slot.pod]) for slot in scene.table.slots.values() if slot.pod in scene.pods
        ]
        holds = list(decision.holds)
        if gated := [seat for seat in slots if seat.pod.gated and scene.occupant(seat.slot)]:
            holds += await pods.release(gated, bodies or await pods.bodies(unbound_only=True))
        await pods.delete(upkeep.stranded, force=True)
        await pods.delete(pod for slot, pod in slots if slot.leaving and not pod.going)
        await known.reporter.report(cluster, holds, [*upkeep.notices, *decision.notices], scene.now)
        return None if not holds and is_settled(scene) else _POLL_SECONDS

    async def _gather(self, known: _ClusterMemory, cluster: RayCluster, pods: ClusterPods) -> Scene:
        scene = scene_of(cluster, self._tables.read(cluster), self._cache, self._settings)
        known.departures = {
            uid: known.departures.get(uid) or Departure(scene.now, running=pod is None)
            for uid in scene.table.by_pod
            if (pod := scene.pods.get(uid)) is None or pod.ended
        }
        if scene.now >= known.ask_scheduler_at and any(
            (pod := scene.occupant(slot)) and not pod.node and scene.now >= slot.since + BIND_SECONDS
            for slot in scene.table.slots.values()
        ):
            known.unschedulable = await pods.unschedulable()
            known.ask_scheduler_at = time.time() + BIND_SECONDS / 2
        return replace(
            await self._with_templates(cluster, scene),
            nodes={node.name: node.body for node in self._cache.nodes},
            departures=dict(known.departures),
            unschedulable=known.unschedulable,
        )

    async def _with_templates(self, cluster: RayCluster, scene: Scene) -> Scene:
        """Only its template says whether a group that has no pod yet must be waited for."""
        begun = {pod.group for pod in scene.pods.values()}
        unseen = {name for name, group in scene.groups.items() if group.desired and name not in begun}
        if not unseen or not any(pod.gated and pod.steer for pod in scene.pods.values()):
            return scene
        body = await self._kube.get(RAY_CLUSTERS.path(cluster.namespace, cluster.name))
        groups = dict(scene.groups)
        for group in body["spec"].get("workerGroupSpecs") or () if body else ():
            if (name := group["groupName"]) in unseen:
                steer = names.requested(group["template"].get("metadata") or {}, names.STEER)
                groups[name] = replace(groups[name], steer=steer)
        return replace(scene, groups=groups)

    async def _decide(
        self, known: _ClusterMemory, cluster: RayCluster, tasks: Triage, pods: ClusterPods
    ) -> tuple[Decision, dict[str, Json]]:
        scene = tasks.scene
        asked = (tasks.fills, tasks.launches, scene.placements, scene.table)
        if asked == known.failed_tasks and scene.now < known.retry_at:
            return Decision(scene.table, (*tasks.holds, *known.refusals)), {}
        bodies = await pods.bodies()
        if any(uid not in bodies for uid, pod in scene.pods.items() if not pod.going):
            # A pod has just gone, and its event will bring us back.
            return Decision(scene.table, (*tasks.holds, *known.refusals)), {}
        await self._usage.refresh()
        taken = [*self._usage.of_bound_pods(but_of=cluster.uid), *self._promised_to_others(cluster)]
        gone: Json = {"metadata": {}, "spec": {}}
        objects = {uid: (pod.group, bodies.get(uid, gone)) for uid, pod in scene.pods.items()}
        gpus = self._settings.gpu_resources
        decision = await asyncio.to_thread(lambda: decide(tasks, needs_of(objects, gpus), taken))
        known.failed_tasks, known.refusals = asked, decision.holds[len(tasks.holds) :]
        known.retry_at = time.time() + max(_RETRY_SECONDS, (time.time() - scene.now) / _RETRY_SHARE)
        if decision.table != scene.table:
            known.failed_tasks = None
            self._usage.forget()
        return decision, bodies

    def _promised_to_others(self, asking: RayCluster) -> list[tuple[str, Amounts]]:
        promised: list[tuple[str, Amounts]] = []
        for cluster in self._cache.clusters:
            if cluster.uid != asking.uid and _runs(cluster) and self._tables.stored(cluster):
                try:
                    scene = scene_of(cluster, self._tables.read(cluster), self._cache, self._settings)
                except UnreadableFormat:
                    # That cluster's own look reports it.
                    continue
                promised += promises(scene, self._usage.demands).values()
        return promised


def _runs(cluster: RayCluster) -> bool:
    return cluster.deleted is None and not cluster.suspended
