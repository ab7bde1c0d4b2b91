"""What the pods of all namespaces take from the nodes. They are listed only when something is steered."""

import time
from collections.abc import Iterator

from rlplacement.controller.cache import Cache
from rlplacement.runtime.kube import PODS, Kube
from rlplacement.runtime.settings import Settings
from rlplacement.steering.room import demands
from rlplacement.topology.kuberay import is_ray_pod
from rlplacement.topology.pods import ENDED_PHASES, Amounts

_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
# Clusters that wait for room share a list, so that listing takes at most this part of the time.
_LISTING_SHARE = 0.2


class Usage:
    def __init__(self, cache: Cache, kube: Kube, settings: Settings) -> None:
        self._cache, self._kube, self._settings = cache, kube, settings
        self._expires = 0.0
        self._others: list[tuple[str, Amounts]] = []
        # Of KubeRay's pods, by UID. Their nodes are taken from the cache, as the promises are: a pod that
        # is bound while the list is read must count as one or the other.
        self.demands: dict[str, Amounts] = {}

    async def refresh(self) -> None:
        began = time.monotonic()
        if began < self._expires:
            return
        others, own = [], {}
        alike: dict[object, Amounts] = {}
        async for pod in self._kube.items(PODS.path(), _UNFINISHED):
            amounts: Amounts = demands(pod["spec"])
            amounts = alike.setdefault(tuple(amounts.items()), amounts)
            if is_ray_pod(pod["metadata"]) and self._settings.serves(pod["metadata"]["namespace"]):
                own[pod["metadata"]["uid"]] = amounts
            elif node := pod["spec"].get("nodeName") or (pod.get("status") or {}).get("nominatedNodeName"):
                others.append((node, amounts))
        self._others, self.demands = others, own
        self._expires = began + (time.monotonic() - began) / _LISTING_SHARE

    def forget(self) -> None:
        self._expires, self._others, self.demands = 0, [], {}

    def of_bound_pods(self, *, but_of: str) -> Iterator[tuple[str, Amounts]]:
        """The node and the demands of each, except those of the RayCluster with this UID."""
        yield from self._others
        for pod in self._cache.pods:
            if pod.node and pod.owner_uid != but_of and pod.phase not in ENDED_PHASES:
                yield pod.node, self.demands.get(pod.uid, pod.requests)
