"""Every write about a placement. Each is conditional on the version that the decision was made from."""

import logging
import time
from datetime import datetime

from rlplacement.api import names
from rlplacement.api.record import Record, encode_record
from rlplacement.api.status import condition_of
from rlplacement.controller import metrics
from rlplacement.controller.cache import Cache
from rlplacement.controller.events import post_event
from rlplacement.controller.objects import Placement, StoredPlan, read_placement, read_stored_plan
from rlplacement.controller.plan_store import write_plan
from rlplacement.controller.status import events_for
from rlplacement.runtime.kube import PLACEMENTS, PLANS, Json, Kube, KubeError

log = logging.getLogger(__name__)


class Writer:
    """Lives for one step, and follows the versions of its own writes only."""

    def __init__(self, kube: Kube, cache: Cache, placement: Placement, stored: StoredPlan | None) -> None:
        self._kube, self._cache, self._stored = kube, cache, stored
        self.placement = placement

    async def protect(self) -> None:
        await self._set_finalizers([*self.placement.finalizers, names.FINALIZER])

    async def let_go(self) -> None:
        await self._set_finalizers([each for each in self.placement.finalizers if each != names.FINALIZER])

    async def set_status(self, status: Json) -> None:
        old = self.placement.status
        if status == old:
            return
        await self._patch("/status", {"op": "add", "path": "/status", "value": status})
        self._time_readiness(old, status)
        for event in events_for(old, status):
            log.info(event.message, extra={"reason": event.reason, **self.log_fields})
            await post_event(self._kube, names.API_VERSION, names.KIND, self.placement, event)

    async def store(self, record: Record) -> None:
        placement, stored = self.placement, self._stored
        path = PLANS.path(placement.namespace, placement.name)
        if stored and stored.owner_uid != placement.uid:
            # An earlier placement of this name left it, and the garbage collector has not come yet.
            await self._kube.delete(path, uid=stored.uid)
            stored = None
        kind = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        answer = await write_plan(
            self._kube,
            self._cache,
            placement.name,
            encode_record(record),
            owner=placement,
            kind=kind,
            over=stored,
        )
        self._stored = read_stored_plan(answer, record)
        self._cache.plans.put(self._stored)

    @property
    def log_fields(self) -> dict[str, str]:
        return {"namespace": self.placement.namespace, "placement": self.placement.name}

    async def _set_finalizers(self, finalizers: list[str]) -> None:
        await self._patch("", {"op": "add", "path": "/metadata/finalizers", "value": finalizers})

    async def _patch(self, subresource: str, change: Json) -> None:
        old = self.placement
        # A stale version here makes the API server answer 409.
        guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": str(old.version)}
        try:
            answer = await self._kube.patch(
                PLACEMENTS.path(old.namespace, old.name) + subresource, [guard, change]
            )
        except KubeError as error:
            if error.status == 404:
                self._cache.placements.drop(old)
                raise KubeError(409, f"{old.name} is gone") from None
            raise
        self.placement = read_placement(answer, old.levels)
        cached = self._cache.placements.get(old.namespace, old.name)
        if cached and cached.uid == old.uid:
            self._cache.placements.put(self.placement)

    def _time_readiness(self, old: Json, new: Json) -> None:
        before = condition_of(old, "Ready")
        if condition_of(new, "Ready")["status"] == "True" and before.get("status") == "False":
            since = datetime.fromisoformat(before["lastTransitionTime"]).timestamp()
            metrics.TIME_TO_READY.observe(max(0, time.time() - since))
