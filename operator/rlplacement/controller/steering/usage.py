"""What the pods of all namespaces take from the nodes. They are listed only while something is steered."""

import asyncio
import time
from collections.abc import Iterator

from rlplacement.controller.clients import Clients
from rlplacement.runtime.kube import PODS
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.kuberay import is_ray_pod
from rlplacement.topology.pods import Amounts, pod_requests

_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
# Clusters that wait for room share one list, so that listing takes at most this share of the time.
_LISTING_SHARE = 0.2


class Usage:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._listing, self._expires = asyncio.Lock(), 0.0
        self._unwatched: list[NodeUse] = []

    async def refresh(self) -> None:
        """Lists the pods that the cache does not watch, unless that was done a moment ago."""
        async with self._listing:
            began = time.monotonic()
            if began < self._expires:
                return
            found, distinct = [], dict[object, Amounts]()
            async for pod in self._clients.kube.items(PODS.path(), _UNFINISHED):
                metadata = pod["metadata"]
                node = pod["spec"].get("nodeName") or (pod.get("status") or {}).get("nominatedNodeName")
                if node and not (
                    is_ray_pod(metadata) and self._clients.settings.serves(metadata["namespace"])
                ):
                    requests = pod_requests(pod["spec"])
                    found.append((node, distinct.setdefault(tuple(requests.items()), requests)))
            self._unwatched, self._expires = found, began + (time.monotonic() - began) / _LISTING_SHARE

    def expire(self) -> None:
        self._expires = 0

    def of_bound_pods(self, *, except_cluster: str) -> Iterator[NodeUse]:
        """Yields the node and the requests of each bound pod outside one RayCluster.

        Ray pods come from the same cache as the slots, so that each counts once: as bound or as promised.
        """
        yield from self._unwatched
        for pod in self._clients.cache.pods:
            if pod.node and pod.owner_uid != except_cluster and not pod.ended:
                yield pod.node, pod.requests
