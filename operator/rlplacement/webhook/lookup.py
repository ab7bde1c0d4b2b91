"""Looks up the metadata of nodes and of unbound Ray pods: in a watch's cache, or else in the API server.

The caches only save time, so they may leave an object out. A watch that fails empties its cache, so that no
answer is stale for long.
"""

import asyncio
import json
import logging

from rlplacement.api import names
from rlplacement.runtime.kube import METADATA_ONLY, NODES, PODS, Json, Kind, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.webhook import metrics
from rlplacement.webhook.labels import Metadata, Node, asks_for_steering

_UNBOUND_RAY_PODS = {
    "labelSelector": f"{names.KUBERAY_CLUSTER},{names.KUBERAY_NODE_TYPE} in (head,worker)",
    "fieldSelector": "spec.nodeName=",
}
# A binding may need two reads, and both must end within the webhook's default timeout of 10 seconds.
_READ_SECONDS = 4
_RETRY_SECONDS = 2
# Tenants decide how many unbound pods there are and how large they are, so both are limited in the cache.
MAX_CACHED_PODS = 20_000
_MAX_CACHED_POD_BYTES = 4096

log = logging.getLogger(__name__)

# Metadata by namespace and name. It is kept as JSON, whose length tells how much memory it takes.
_Cache = dict[tuple[str | None, str], str]


class Lookup:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self.kube = kube
        self._nodes: _Cache = {}
        self._pods: dict[str | None, _Cache] = {scope: {} for scope in settings.scopes}

    async def run(self) -> None:
        await asyncio.gather(
            self._keep_watching(NODES, None, self._nodes),
            *(self._keep_watching(PODS, scope, pods) for scope, pods in self._pods.items()),
        )

    async def node(self, name: str) -> Node | None:
        cached = self._nodes.get((None, name))
        node = json.loads(cached) if cached else await self._read(NODES, None, name)
        return Node(name, node["labels"]) if node else None

    async def pod(self, namespace: str, name: str, uid: str | None) -> Metadata | None:
        cached = self._pods.get(namespace, self._pods.get(None, {})).get((namespace, name))
        pod: Metadata | None = json.loads(cached) if cached else None
        if pod and pod["uid"] == uid and not _may_be_gated(pod):
            return pod
        return await self._read(PODS, namespace, name)

    async def _read(self, kind: Kind, namespace: str | None, name: str) -> Metadata | None:
        metrics.DIRECT_READS.labels(kind.plural).inc()
        try:
            async with asyncio.timeout(_READ_SECONDS):
                found = await self.kube.request("GET", kind.path(namespace, name), headers=METADATA_ONLY)
        except KubeError as error:
            if error.status == 404:
                return None
            raise
        return _needed_fields(found["metadata"])

    async def _keep_watching(self, kind: Kind, namespace: str | None, cache: _Cache) -> None:
        version = ""
        while True:
            try:
                version = await self._watch(kind, namespace, version, cache)
            except Exception as error:
                # Any error is caught, because a tenant can cause one, such as an event too long to read.
                version = ""
                cache.clear()
                if not isinstance(error, KubeError) or error.status != 410:
                    metrics.ERRORS.labels("watch").inc()
                    log.warning("a watch failed", extra={"error": str(error)})
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _watch(self, kind: Kind, namespace: str | None, version: str, cache: _Cache) -> str:
        """Returns the resource version to go on from.

        A watch from no version starts with an event for each object. That replaces a list, one page of which
        could exceed the memory limit. Those events come in no order, so only a bookmark gives a version.
        """
        if not version:
            cache.clear()
        params = _UNBOUND_RAY_PODS if kind == PODS else {}
        async for event in self.kube.watch(kind.path(namespace), version, params, metadata_only=True):
            metadata = event["object"]["metadata"]
            if event["type"] == "BOOKMARK":
                version = metadata["resourceVersion"]
                continue
            key, text = (metadata.get("namespace"), metadata["name"]), json.dumps(_needed_fields(metadata))
            cache.pop(key, None)
            if event["type"] != "DELETED" and (kind == NODES or self._has_room_for_pod(text)):
                cache[key] = text
        return version

    def _has_room_for_pod(self, text: str) -> bool:
        return len(text) <= _MAX_CACHED_POD_BYTES and sum(map(len, self._pods.values())) < MAX_CACHED_PODS


def _may_be_gated(pod: Metadata) -> bool:
    """The slot is written when the gate is lifted, and the binding can arrive before that watch event."""
    annotations = pod["annotations"]
    lifted = names.SLOT_ANNOTATION in annotations or names.NODE_RANK_ANNOTATION in annotations
    return asks_for_steering(pod) and not lifted


def _needed_fields(metadata: Json) -> Metadata:
    annotations = (metadata.get("annotations") or {}).items()
    return {
        "uid": metadata["uid"],
        "labels": metadata.get("labels") or {},
        "annotations": {key: text for key, text in annotations if key.startswith(names.GROUP)},
    }
