"""Holds off the eviction of a pod that has bundles of a placement with `repair.evacuate`.

The answer is 429, as from a PodDisruptionBudget, so drains and autoscalers try again. Unlike a budget, the
hold cannot outlast the operator: each call works the deadline out afresh, and the webhook fails open.

A drain evicts right after it cordons, before the controller has seen anything, and some evictors do not
cordon at all. So this reads the API server and no cache, and starts the notice itself if there is none.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.history import History, decode_history
from rlplacement.api.incidents import with_notice_for
from rlplacement.api.record import decode_record
from rlplacement.api.spec import Repair
from rlplacement.runtime.kube import NODES, PLACEMENTS, PLANS, PODS, RAY_CLUSTERS, Json, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.topology.hosts import BundleHolders, bundle_holders
from rlplacement.topology.notices import (
    EVICTION_REQUESTED,
    Notice,
    NoticeTable,
    Risk,
    decode_notices,
    encode_notices,
    risk_in,
)
from rlplacement.topology.risk import end_of_node, find_signals, strength_of
from rlplacement.webhook.verdict import Verdict

_IGNORED = Verdict("ignored")
# The controller and the other replicas store notices too, and any of them may be first.
_MAX_WRITE_ATTEMPTS = 8
# Tenants decide how large their placements are, so a page of them must be short.
_SHORT_PAGES = {"limit": "20"}


class _Worker(NamedTuple):
    """A running worker pod of a RayCluster."""

    namespace: str
    name: str
    node: str
    # The pod's reference to its RayCluster.
    owner: Json
    body: Json


class EvictionHook:
    def __init__(self, settings: Settings, kube: Kube) -> None:
        self._settings, self._kube = settings, kube
        self._namespace_locks = WeakValueDictionary[str, asyncio.Lock]()

    async def review(self, request: Json) -> Verdict:
        if not self._settings.serves(request["namespace"]):
            return _IGNORED
        # A drain evicts all of a node's pods at once. Taking turns bounds the memory that one tenant needs.
        async with self._namespace_locks.setdefault(request["namespace"], asyncio.Lock()):
            pod = await self._running_worker(request["namespace"], request["name"])
            notice_seconds = {name: seconds async for name, seconds in self._evacuating(pod)} if pod else {}
            if pod is None or not notice_seconds:
                return _IGNORED
            if _is_dry_run(request):
                # A dry run starts no notice, so one that was held would be retried for ever.
                longest = self._settings.notice_length(max(notice_seconds.values()))
                warning = f"a real eviction of {pod.name} may be held for up to {longest:.0f} s"
                return Verdict("ignored", warnings=(warning,))
            risk = await self._start_notice(pod)
        deadline, placement = max(
            (self._settings.notice_deadline(risk, seconds), name) for name, seconds in notice_seconds.items()
        )
        if (left := math.ceil(deadline - time.time())) <= 0:
            return Verdict("notice_up")
        held = f"{names.KIND} {placement} is moving its work off this pod, for at most {left} s more"
        return Verdict("held", try_again_because=held)

    async def _running_worker(self, namespace: str, name: str) -> _Worker | None:
        pod = await self._kube.get(PODS.path(namespace, name))
        if pod is None or pod["status"].get("phase") != "Running" or pod["metadata"].get("deletionTimestamp"):
            return None
        metadata = pod["metadata"]
        owner = next((each for each in metadata.get("ownerReferences") or () if each.get("controller")), None)
        if owner is None or (metadata.get("labels") or {}).get(names.KUBERAY_NODE_TYPE) != "worker":
            return None
        return _Worker(namespace, name, pod["spec"]["nodeName"], owner, pod)

    async def _evacuating(self, pod: _Worker) -> AsyncIterator[tuple[str, int]]:
        """Yields the name and `noticeSeconds` of each placement that would move bundles off this pod."""
        async for placement in self._kube.items(PLACEMENTS.path(pod.namespace), _SHORT_PAGES):
            metadata, status = placement["metadata"], placement.get("status") or {}
            if metadata.get("deletionTimestamp") or status.get("cluster") != pod.owner["name"]:
                continue
            repair = Repair.model_validate(placement["spec"].get("repair") or {})
            if not repair.evacuate or not self._settings.notice_length(repair.notice_seconds):
                continue
            stored = await self._kube.get(PLANS.path(pod.namespace, metadata["name"]))
            if stored and _is_owned_by(stored, metadata["uid"]):
                spec = tuple(stored["spec"].items())
                holders = await asyncio.to_thread(_holders_in_record, spec, pod.owner["uid"])
                if await self._takes_bundles_along(pod, holders):
                    history = await self._history(pod.namespace, metadata["uid"])
                    yield metadata["name"], with_notice_for(repair, history).notice_seconds

    async def _history(self, namespace: str, uid: str) -> History | None:
        stored = await self._kube.get(PLANS.path(namespace, names.history_name(uid)))
        with contextlib.suppress(UnreadableFormat):
            return decode_history(stored["spec"]) if stored else None
        return None

    async def _takes_bundles_along(self, pod: _Worker, holders: BundleHolders) -> bool:
        """KubeRay deletes a whole replica with any of its pods, even one that is idle."""
        if holders.include(*_identity(pod.body)):
            return True
        labels = pod.body["metadata"]["labels"]
        if names.KUBERAY_REPLICA_NAME not in labels:
            return False
        keys = names.KUBERAY_CLUSTER, names.KUBERAY_REPLICA_NAME
        query = _SHORT_PAGES | {"labelSelector": ",".join(f"{key}={labels.get(key, '')}" for key in keys)}
        replica = self._kube.items(PODS.path(pod.namespace), query)
        return any([holders.include(*_identity(each)) async for each in replica])

    async def _start_notice(self, pod: _Worker) -> Risk:
        """The first eviction starts a notice that the tenant cannot withdraw, whatever signal came before."""
        path = PLANS.path(pod.namespace, names.notice_table_name(pod.owner["uid"]))
        new = await self._new_notice(pod)
        for _ in range(_MAX_WRITE_ATTEMPTS):
            stored = await self._kube.get(path)
            table = decode_notices(stored["spec"]) if stored else NoticeTable()
            if not any((each.pod, each.strength) == (new.pod, new.strength) for each in table.notices):
                others = (each for each in table.notices if each.pod != pod.name)
                table = replace(table, notices=tuple(sorted([*others, new])))
                try:
                    await self._store(pod, table, stored)
                except KubeError as error:
                    if error.status != 409:
                        raise
                    continue
            on_node = (each for each in table.notices if each.node == pod.node)
            if risk := risk_in(on_node, pod=pod.name, placement=None):
                return risk
        raise KubeError(409, f"{path} keeps changing")

    async def _new_notice(self, pod: _Worker) -> Notice:
        """It lasts only while the node's signals stay as strong, so that an uncordon calls it off."""
        node, now = await self._kube.request("GET", NODES.path(None, pod.node)), time.time()
        signals = list(find_signals(node, self._settings.risk_signals, self._settings.gpu_resources, now))
        return Notice(
            pod.node,
            next((each.cause for each in signals if each.strength), EVICTION_REQUESTED),
            now,
            pod=pod.name,
            node_version=int(node["metadata"]["resourceVersion"]),
            strength=strength_of(signals),
            ends_at=end_of_node(signals, node["metadata"].get("labels") or {}, now),
        )

    async def _store(self, pod: _Worker, table: NoticeTable, over: Json | None) -> None:
        """Fails with 409 unless `over` is still what is stored."""
        name, spec = names.notice_table_name(pod.owner["uid"]), encode_notices(table)
        if over:
            await self._kube.replace(PLANS.path(pod.namespace, name), over | {"spec": spec})
            return
        owner = {"apiVersion": RAY_CLUSTERS.api_version, "kind": "RayCluster", "controller": True}
        owner |= {"name": pod.owner["name"], "uid": pod.owner["uid"]}
        metadata = {"name": name, "ownerReferences": [owner]}
        body = {"apiVersion": names.API_VERSION, "kind": names.PLAN_KIND, "metadata": metadata, "spec": spec}
        await self._kube.create(PLANS.path(pod.namespace), body)


def _identity(pod: Json) -> tuple[str, str, str | None]:
    """The pod's name, node and slot, by any of which a plan may know it."""
    slot_id = (pod["metadata"].get("annotations") or {}).get(names.SLOT_ANNOTATION)
    return pod["metadata"]["name"], pod["spec"].get("nodeName", ""), slot_id


def _is_dry_run(request: Json) -> bool:
    """`kubectl drain --dry-run=server` says so only inside the Eviction."""
    return bool(request.get("dryRun") or (request["object"].get("deleteOptions") or {}).get("dryRun"))


def _is_owned_by(found: Json, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in found["metadata"].get("ownerReferences") or ())


@lru_cache(maxsize=16)
def _holders_in_record(spec: tuple[tuple[str, object], ...], cluster_uid: str) -> BundleHolders:
    """A drain asks about each pod every few seconds, and a large plan is slow to decode."""
    record = decode_record(dict(spec))
    in_force = record.reservation if record.cluster_uid == cluster_uid else None
    return bundle_holders(in_force) if in_force else BundleHolders()
