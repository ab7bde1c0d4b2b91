"""Writes placements, RLPlans and Events. A change fails unless the object is as it was decided from."""

import logging
import time
from datetime import datetime

from rlplacement.api import names
from rlplacement.api.record import Record, encode_record
from rlplacement.api.status import condition_of
from rlplacement.controller import metrics
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import Placement, RayJob, RLPlan, Written, read_placement, read_rlplan
from rlplacement.controller.status import Event, events_for, timestamp
from rlplacement.runtime.kube import EVENTS, PLACEMENTS, PLANS, RAY_CLUSTERS, RAY_JOBS, Json, Kube, KubeError
from rlplacement.steering.slots import SlotTable, encode_table
from rlplacement.topology.objects import Object, Pod, RayCluster

log = logging.getLogger(__name__)

_TYPES: dict[type[Object], tuple[str, str]] = {
    Placement: (names.API_VERSION, names.KIND),
    RayCluster: (RAY_CLUSTERS.api_version, "RayCluster"),
    RayJob: (RAY_JOBS.api_version, "RayJob"),
    Pod: ("v1", "Pod"),
}
_MAX_EVENT_MESSAGE = 4096


def kind_of(found: Object) -> str:
    return _TYPES[type(found)][1]


def reference_to(found: Object) -> Json:
    return {
        "apiVersion": _TYPES[type(found)][0],
        "kind": kind_of(found),
        "name": found.name,
        "uid": found.uid,
    }


def log_fields(about: Object) -> dict[str, str]:
    return {
        "namespace": about.namespace,
        "cluster" if isinstance(about, RayCluster) else "placement": about.name,
    }


async def write_plan(
    clients: Clients, name: str, spec: Json, owner: Object, over: RLPlan | None, written: Written = None
) -> RLPlan:
    """Fails with 409 unless `over` is still what is stored. `written` saves decoding the spec again."""
    kube, cache = clients.kube, clients.cache
    metadata: Json = {"name": name, "ownerReferences": [reference_to(owner) | {"controller": True}]}
    body = {"apiVersion": names.API_VERSION, "kind": names.PLAN_KIND, "metadata": metadata, "spec": spec}
    if over is None:
        answer = await kube.create(PLANS.path(owner.namespace), body)
    else:
        metadata["resourceVersion"] = str(over.version)
        try:
            answer = await kube.replace(PLANS.path(owner.namespace, name), body)
        except KubeError as error:
            if error.status == 404:
                cache.plans.drop(over)
            raise
    # The next pass must see this, however late its event comes. If that came first, it lacks `written`.
    stored, cached = read_rlplan(answer, written), cache.plans.get(owner.namespace, name)
    (cache.plans.amend if cached and cached.version == stored.version else cache.plans.put)(stored)
    return stored


async def write_slots(clients: Clients, cluster: Object, table: SlotTable, over: RLPlan | None) -> RLPlan:
    return await write_plan(
        clients, names.slot_table_name(cluster.uid), encode_table(table), cluster, over, table
    )


async def post_event(kube: Kube, about: Object, event: Event) -> None:
    """Events are for people, so a failure to post one stops nothing."""
    # An Event on a pod only repeats one on its cluster.
    if not isinstance(about, Pod):
        log.info(event.message, extra={"reason": event.reason, **log_fields(about)})
    now = timestamp(time.time())
    body = {
        "metadata": {"generateName": f"{about.name[:200].rstrip('.-')}-"},
        "involvedObject": reference_to(about) | {"namespace": about.namespace},
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_MAX_EVENT_MESSAGE],
        "source": {"component": "rlplacement"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(EVENTS.path(about.namespace), body)
    except KubeError as error:
        log.warning("could not post an Event: %s", error)


class Writer:
    """Writes about one placement for one step. Only its own writes move the versions that it expects."""

    def __init__(self, clients: Clients, placement: Placement, stored: RLPlan | None) -> None:
        self._clients, self._kube, self._cache = clients, clients.kube, clients.cache
        self.placement, self._stored = placement, stored

    async def add_finalizer(self) -> None:
        await self._set_finalizers([*self.placement.finalizers, names.FINALIZER])

    async def remove_finalizer(self) -> None:
        await self._set_finalizers([each for each in self.placement.finalizers if each != names.FINALIZER])

    async def set_status(self, status: Json) -> None:
        old = self.placement.status
        if status == old:
            return
        await self._patch("/status", {"op": "add", "path": "/status", "value": status})
        self._observe_time_to_ready(old, status)
        for event in events_for(old, status):
            await self.post(event)

    async def post(self, event: Event) -> None:
        await post_event(self._kube, self.placement, event)

    async def leave_plan_to(self, cluster: Object) -> None:
        """Makes the cluster the plan's owner, so that a later leader sees that there are groups to sweep."""
        if stored := self._stored:
            await write_plan(self._clients, stored.name, stored.raw_spec, cluster, stored)

    async def store(self, record: Record) -> None:
        placement, stored = self.placement, self._stored
        path = PLANS.path(placement.namespace, placement.name)
        if stored and stored.owner_uid != placement.uid:
            # An earlier placement of this name left it, and the garbage collector has not come yet.
            await self._kube.delete(path, uid=stored.uid)
            stored = None
        spec = encode_record(record)
        self._stored = await write_plan(self._clients, placement.name, spec, placement, stored, record)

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

    def _observe_time_to_ready(self, old: Json, new: Json) -> None:
        before = condition_of(old, "Ready")
        if condition_of(new, "Ready")["status"] == "True" and before.get("status") == "False":
            since = datetime.fromisoformat(before["lastTransitionTime"]).timestamp()
            metrics.TIME_TO_READY.observe(max(0, time.time() - since))
