"""The metadata of nodes and of unbound Ray pods: from a watch, or else read directly.

The watches only save time. One that fails forgets all that it knew, so an answer is never long stale.
"""

import asyncio
import logging
from collections.abc import Mapping

from rlplacement.api import names
from rlplacement.runtime.kube import NODES, PODS, Json, Kind, Kube, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.webhook import metrics
from rlplacement.webhook.labels import Metadata, Node, asks_for_steering

_UNBOUND_RAY_PODS = {
    "labelSelector": f"{names.KUBERAY_CLUSTER},{names.KUBERAY_NODE_TYPE} in (head,worker)",
    "fieldSelector": "spec.nodeName=",
}
_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
# Two reads fit in the API server's patience.
_READ_SECONDS = 4
_RETRY_SECONDS = 2

log = logging.getLogger(__name__)

# Metadata by namespace and name.
_Watched = dict[tuple[str | None, str], Metadata]


class Lookup:
    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._nodes: _Watched = {}
        # None stands for all namespaces.
        self._pods: dict[str | None, _Watched] = {scope: {} for scope in settings.namespaces or (None,)}

    async def run(self) -> None:
        await asyncio.gather(
            self._follow(NODES.path(), {}, self._nodes),
            *(self._follow(PODS.path(scope), _UNBOUND_RAY_PODS, pods) for scope, pods in self._pods.items()),
        )

    async def node(self, name: str) -> Node | None:
        found = self._nodes.get((None, name)) or await self._read(NODES, None, name)
        return Node(name, found["labels"]) if found else None

    async def pod(self, namespace: str, name: str, uid: str | None) -> Metadata | None:
        pod = self._pods.get(namespace, self._pods.get(None, {})).get((namespace, name))
        if pod and pod["uid"] == uid and not _may_be_gated(pod):
            return pod
        return await self._read(PODS, namespace, name)

    async def _read(self, kind: Kind, namespace: str | None, name: str) -> Metadata | None:
        metrics.DIRECT_READS.labels(kind.plural).inc()
        try:
            async with asyncio.timeout(_READ_SECONDS):
                found = await self._kube.request("GET", kind.path(namespace, name), headers=_METADATA_ONLY)
        except KubeError as error:
            if error.status == 404:
                return None
            raise
        return _essentials(found["metadata"])

    async def _follow(self, path: str, params: Mapping[str, str], watched: _Watched) -> None:
        while True:
            try:
                version = await self._list(path, params, watched)
                while True:
                    version = await self._watch(path, params, version, watched)
            except KubeError as error:
                watched.clear()
                if error.status != 410:
                    metrics.ERRORS.labels("watch").inc()
                    log.warning("a watch failed", extra={"error": str(error)})
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _list(self, path: str, params: Mapping[str, str], watched: _Watched) -> str:
        async for page in self._kube.pages(path, params, metadata_only=True):
            version: str = page["metadata"]["resourceVersion"]
            watched.update((_key(item), _essentials(item["metadata"])) for item in page["items"] or ())
        return version

    async def _watch(self, path: str, params: Mapping[str, str], version: str, watched: _Watched) -> str:
        async for event in self._kube.watch(path, version, params, metadata_only=True):
            item = event["object"]
            version = item["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                watched.pop(_key(item), None)
            elif event["type"] != "BOOKMARK":
                watched[_key(item)] = _essentials(item["metadata"])
        return version


def _may_be_gated(pod: Metadata) -> bool:
    """The patch that lifts the gate brings the slot, and the binding can arrive before that event."""
    annotations = pod["annotations"]
    lifted = names.SLOT_ANNOTATION in annotations or names.NODE_RANK_ANNOTATION in annotations
    return asks_for_steering(pod) and not lifted


def _key(item: Json) -> tuple[str | None, str]:
    return item["metadata"].get("namespace"), item["metadata"]["name"]


def _essentials(metadata: Json) -> Metadata:
    annotations = (metadata.get("annotations") or {}).items()
    return {
        "uid": metadata["uid"],
        "labels": metadata.get("labels") or {},
        "annotations": {key: text for key, text in annotations if key.startswith(names.GROUP)},
    }
