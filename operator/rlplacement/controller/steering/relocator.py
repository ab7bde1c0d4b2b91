"""Replaces the steered pods of one RayCluster that are at risk, once drivers have left them."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from rlplacement.api.spelling import some
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.steering.pods import ClusterPods
from rlplacement.controller.steering.sizer import PlanningInput, next_look
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.steering.idle_pods import is_idle
from rlplacement.steering.relocation import find_relocations, pods_to_relocate
from rlplacement.steering.slot_lifecycle import cannot_evict
from rlplacement.steering.slots import Slot
from rlplacement.steering.snapshot import ClusterEvent, ClusterSnapshot
from rlplacement.topology.levels import label_value


class _KnownRelocations(NamedTuple):
    made_from: object
    relocations: list[list[Slot]]
    # By UID, why pods that have a new node may not be evicted.
    refusals: dict[str, str]
    look_again_at: float


class Relocator:
    def __init__(self, clients: Clients, key: ClusterKey) -> None:
        self._clients, self._cache, self._key = clients, clients.cache, key
        # By the name of each placement that has pods to relocate.
        self._known: dict[str, _KnownRelocations] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._known)

    def close(self) -> None:
        self._cache.replaceable_slots.set(self._key, {})

    async def relocate(
        self,
        snapshot: ClusterSnapshot,
        cluster_pods: ClusterPods,
        fetch: Callable[[], Awaitable[PlanningInput | None]],
        is_outdated: Callable[[], bool],
    ) -> tuple[list[Slot], list[ClusterEvent]]:
        """Returns the slots whose pods are to be deleted now."""
        known, leaving, replaceable = {}, list[Slot](), dict[str, set[str]]()
        events = []
        for name in snapshot.placements:
            if not (pods := pods_to_relocate(snapshot, name)):
                continue
            made_from, last = (
                ([slot for slot, _ in pods], snapshot.table, snapshot.placements),
                self._known.get(name),
            )
            # Others may have taken the room since it was found, so it is looked for again before a pod goes.
            if (
                not last
                or last.made_from != made_from
                or snapshot.now >= last.look_again_at
                or self._ready(snapshot, name, last)
            ):
                found = await self._find(name, fetch, is_outdated)
                # Drivers must not stop for a move that a PodDisruptionBudget would then hold up.
                moving = (snapshot.pods[s.pod] for slots in found for s in slots if s.pod in snapshot.pods)
                refused = await cluster_pods.evict(moving, dry_run=True)
                allowed = [slots for slots in found if not any(slot.pod in refused for slot in slots)]
                last = _KnownRelocations(made_from, allowed, refused, next_look(snapshot.now))
            events += cannot_evict(snapshot, last.refusals)
            known[name] = last
            replaceable[name] = {label_value(slot.id) for slots in last.relocations for slot in slots}
            # The next placement's search would not know of the room that these take.
            leaving = leaving or self._ready(snapshot, name, last)
        # Drivers must not be invited back into pods that are on their way out.
        for slot in snapshot.table.slots.values():
            if slot.leaving and (pod := snapshot.pods.get(slot.pod)) and pod.steered_for:
                replaceable.setdefault(pod.steered_for, set()).add(label_value(slot.id))
        self._known = known
        self._cache.replaceable_slots.set(
            self._key, {name: frozenset(each) for name, each in replaceable.items()}
        )
        message = (
            f"replacing the pods of slot {some(sorted(slot.id for slot in leaving))}, to leave a node at risk"
        )
        return leaving, [*events, ClusterEvent("MovingPods", message)] if leaving else events

    async def _find(
        self, name: str, fetch: Callable[[], Awaitable[PlanningInput | None]], is_outdated: Callable[[], bool]
    ) -> list[list[Slot]]:
        if (fetched := await fetch()) is None:
            raise WorkOutdated
        work = partial(
            find_relocations,
            fetched.snapshot,
            name,
            fetched.details,
            fetched.used,
            self._clients.settings.gpu_resources,
        )
        try:
            return await self._clients.subprocesses.plan(self._key.namespace, work, is_outdated)
        except OverLimit:
            return []

    def _ready(self, snapshot: ClusterSnapshot, name: str, known: _KnownRelocations) -> list[Slot]:
        vacated = self._cache.vacated_slots.get(self._key, name) or ()

        def is_ready(slot: Slot) -> bool:
            if snapshot.has_bundles(slot):
                return label_value(slot.id) in vacated
            return slot.pod not in snapshot.pods or is_idle(snapshot, [snapshot.pods[slot.pod]])

        return [slot for slots in known.relocations if all(map(is_ready, slots)) for slot in slots]
