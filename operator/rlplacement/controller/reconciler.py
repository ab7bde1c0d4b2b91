"""Looks after the placements of each Ray cluster, one at a time and oldest first.

The unit of work is the cluster, so placements never race for its GPUs, and share one poll of it.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import aiohttp

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.published import LOCAL_UID_PREFIX
from rlplacement.api.record import Record
from rlplacement.controller.act import Action, Memory
from rlplacement.controller.cache import Cache, LiveSlots
from rlplacement.controller.decide import Announce, Release, Replan, Step, decide
from rlplacement.controller.health import Health, assess
from rlplacement.controller.objects import Node, Object, Placement, Pod, RayCluster, StoredPlan
from rlplacement.controller.observer import Observer
from rlplacement.controller.queue import WorkQueue
from rlplacement.controller.snapshot import Snapshot
from rlplacement.controller.targets import Target, target_of
from rlplacement.controller.view import Outage, RayView
from rlplacement.controller.writer import Writer
from rlplacement.reservation.dashboard import RayError
from rlplacement.reservation.groups import owner_of
from rlplacement.reservation.orders import release_order
from rlplacement.reservation.survey import Applied
from rlplacement.runtime.kube import PLACEMENTS, Kube, KubeError
from rlplacement.runtime.settings import Settings

log = logging.getLogger(__name__)

_EAGER_POLL_SECONDS = 1

# A namespace and a RayCluster's UID; "" for the namespace's placements that have no cluster.
Key = tuple[str, str]


@dataclass
class _ClusterMemory:
    """What is remembered about one cluster."""

    observer: Observer
    # By placement UID.
    memories: dict[str, Memory] = field(default_factory=dict)
    assessed: dict[str, tuple[Sequence[object], Health]] = field(default_factory=dict)


class Reconciler:
    def __init__(self, cache: Cache, kube: Kube, session: aiohttp.ClientSession, settings: Settings) -> None:
        self._cache, self._kube, self._session, self._settings = cache, kube, session, settings
        self._remembered: dict[Key, _ClusterMemory] = {}
        self.queue = WorkQueue[Key](self._look)

    async def run(self) -> None:
        try:
            with self._cache.listening(self._on_change):
                for placement in self._cache.placements:
                    self.queue.wake(self._key(placement))
                await asyncio.Event().wait()
        finally:
            await self.queue.close()
            self._cache.live_slots.clear()

    def _on_change(self, changed: Object) -> None:
        if isinstance(changed, Pod):
            keys = self._remembered.keys() & {(changed.namespace, changed.owner_uid or "")}
        elif isinstance(changed, Node):
            keys = {key for key, known in self._remembered.items() if known.observer.uses(changed.name)}
        elif isinstance(changed, Placement | StoredPlan):
            placement = self._cache.placements.get(changed.namespace, changed.name)
            keys = {self._key(placement)} if placement else set()
            keys |= {key for key, known in self._remembered.items() if changed.uid in known.memories}
        else:
            keys = {self._key(each) for each in self._cache.placements.within(changed.namespace).values()}
        for key in keys:
            self.queue.wake(key)

    def _key(self, placement: Placement) -> Key:
        cluster = target_of(placement, self._cache).cluster
        return placement.namespace, cluster.uid if cluster else ""

    def _placements(self, key: Key) -> list[tuple[Placement, Target]]:
        found = [
            (each, target_of(each, self._cache)) for each in self._cache.placements.within(key[0]).values()
        ]
        mine = [
            (each, target)
            for each, target in found
            if (target.cluster.uid if target.cluster else "") == key[1]
        ]
        return sorted(mine, key=lambda pair: (pair[0].created, pair[0].name))

    async def _look(self, key: Key) -> float | None:
        namespace, uid = key
        cluster = next(
            (each for each in self._cache.clusters.within(namespace).values() if each.uid == uid), None
        )
        if key not in self._remembered:
            self._remembered[key] = _ClusterMemory(
                Observer(self._cache, self._kube, self._session, self._settings)
            )
        known = self._remembered[key]
        ray = await self._observe(key, known, cluster)
        placements = self._placements(key)

        jobs: list[tuple[Action, Step]] = []
        failure = None
        for placement, target in placements:
            try:
                jobs += await self._attend(known, placement, target, ray)
            except Exception as error:
                if isinstance(error, KubeError) and error.passing:
                    raise
                failure = error
        present = {placement.uid for placement, _ in placements}
        # One job, then a fresh look. What frees resources or warns drivers comes before new plans.
        if isinstance(ray, RayView) and await self._sweep(known, namespace, ray, present):
            return 0
        if jobs:
            action, step = min(jobs, key=lambda job: (Release, Announce, Replan).index(type(job[1])))
            await action.take(step)
            return 0
        if failure:
            raise failure
        if ray is None:
            del self._remembered[key]
            return None
        return self._poll_seconds(cluster, ray, known)

    async def _observe(
        self, key: Key, known: _ClusterMemory, cluster: RayCluster | None
    ) -> RayView | Outage | None:
        ray, began = None, time.time()
        if cluster and not cluster.suspended and self._needs_ray(key, known):
            waiting = any(memory.setbacks for memory in known.memories.values())
            ray = await known.observer.look(cluster, with_actors=waiting)
        if isinstance(ray, RayView):
            self._cache.live_slots[key[1]] = LiveSlots(ray.hosts.slots, began)
        else:
            self._cache.live_slots.pop(key[1], None)
        return ray

    async def _attend(
        self, known: _ClusterMemory, placement: Placement, target: Target, ray: RayView | Outage | None
    ) -> list[tuple[Action, Step]]:
        """Takes the placement's next step, or hands it back if it needs a job."""
        action = await self._gather(known, placement, target, ray)
        step = decide(action.snapshot)
        if isinstance(step, Announce | Replan):
            await action.warn(step)
        if isinstance(step, Release | Announce | Replan):
            return [(action, step)]
        await action.take(step)
        return []

    def _needs_ray(self, key: Key, known: _ClusterMemory) -> bool:
        placements = self._placements(key)
        vanished = known.memories.keys() - {placement.uid for placement, _ in placements}
        if known.observer.janitor.busy or any(not known.memories[uid].released for uid in vanished):
            return True
        return any(
            target.idle is None or self._record(placement, target)[0].reservation
            for placement, target in placements
        )

    def _poll_seconds(
        self, cluster: RayCluster | None, ray: RayView | Outage, known: _ClusterMemory
    ) -> float:
        """Faster for a while after a change, when a node is likely to join or a job to be due again."""
        since = ray.settled_since if isinstance(ray, RayView) else ray.since
        incomplete = isinstance(ray, Outage) or (
            cluster is not None and ray.hosts.workers != cluster.desired_workers
        )
        retrying = any(memory.failure for memory in known.memories.values())
        if retrying or (incomplete and time.time() - since < self._settings.settle_timeout_seconds):
            return min(_EAGER_POLL_SECONDS, self._settings.poll_interval_seconds)
        return self._settings.poll_interval_seconds

    def _record(self, placement: Placement, target: Target) -> tuple[Record, UnreadableFormat | None]:
        stored = self._cache.plans.get(placement.namespace, placement.name)
        record = stored.record if stored and stored.owner_uid == placement.uid else Record()
        if isinstance(record, UnreadableFormat):
            return Record(), record
        if target.cluster and record.cluster_uid != target.cluster.uid:
            return Record(target.cluster.uid, revision=record.revision, sequence=record.sequence), None
        return record, None

    async def _gather(
        self, known: _ClusterMemory, placement: Placement, target: Target, ray: RayView | Outage | None
    ) -> Action:
        memory = known.memories.setdefault(placement.uid, Memory())
        writer = Writer(
            self._kube, self._cache, placement, self._cache.plans.get(placement.namespace, placement.name)
        )
        record, unreadable = self._record(placement, target)
        snapshot = Snapshot(
            time.time(),
            self._settings,
            placement,
            target,
            record,
            unreadable,
            ray,
            None,
            dict(memory.setbacks),
            memory.failure,
            self._cache.steering_notes.get((placement.namespace, placement.name)),
        )
        if isinstance(ray, RayView) and record.reservation:
            inputs = (record.reservation, ray.groups, ray.hosts)
            last = known.assessed.get(placement.uid)
            if last is None or any(old is not new for old, new in zip(last[0], inputs, strict=True)):
                health = await asyncio.to_thread(
                    assess,
                    placement.uid,
                    record.reservation,
                    ray.groups,
                    ray.hosts.all,
                    self._settings.level_names,
                )
                known.assessed[placement.uid] = last = (inputs, health)
            snapshot = replace(snapshot, health=last[1])
        return Action(snapshot, writer, known.observer, memory)

    async def _sweep(self, known: _ClusterMemory, namespace: str, ray: RayView, present: set[str]) -> bool:
        """Frees what placements left behind when they were deleted while Ray was out of reach."""
        suspects = {uid for uid, memory in known.memories.items() if not memory.released}
        suspects |= {
            uid
            for group in ray.groups
            if (uid := owner_of(group.name)) and not uid.startswith(LOCAL_UID_PREFIX)
        }
        suspects -= {each.uid for each in self._cache.placements.within(namespace).values()}
        if suspects:
            # Releasing is final, so the cache is not trusted with it.
            listed = self._kube.items(PLACEMENTS.path(namespace), metadata_only=True)
            suspects -= {item["metadata"]["uid"] async for item in listed}
        if suspects:
            try:
                await known.observer.run(
                    release_order(suspects, deadline=self._settings.reserve_timeout_seconds), Applied
                )
            except RayError as error:
                log.warning("could not sweep the groups of deleted placements: %s", error)
                return False
            log.info(
                "swept the groups of deleted placements",
                extra={"namespace": namespace, "uids": sorted(suspects)},
            )
        for uid in known.memories.keys() - present:
            del known.memories[uid]
            known.assessed.pop(uid, None)
        return bool(suspects)
