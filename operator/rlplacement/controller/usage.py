"""What the pods and claims of all namespaces take from the nodes, listed only while something is steered."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.observer import observe_pods
from rlplacement.runtime.kube import PODS, Kind, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.steering.observed import PodLoss
from rlplacement.steering.slot_lifecycle import room_kept_from_others
from rlplacement.steering.slots import SlotTable
from rlplacement.topology import device_catalog
from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.device_catalog import DeviceCatalog
from rlplacement.topology.devices import DeviceCounter
from rlplacement.topology.holders import Holder, gpus_by_holder, holder_of
from rlplacement.topology.kuberay import RAY_PODS
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.topology.objects import RayCluster
from rlplacement.topology.pods import Amounts, pod_requests

T = TypeVar("T")

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_NO_DEVICES = DeviceCounter(DeviceCatalog(), "", ())
# Clusters that wait for room share one list, so that listing takes at most this share of the time.
_LISTING_SHARE = 0.2
_WHY_NO_CATALOG = {
    403: "the controller may not list devices",
    404: f"the cluster does not serve {device_catalog.API_VERSION}",
}


class _SharedListing(Generic[T]):
    """Lists something, unless that was done a moment ago."""

    def __init__(self, fetch: Callable[[], Awaitable[T]], empty: T) -> None:
        self._fetch, self._lock = fetch, asyncio.Lock()
        self.latest, self.expires = empty, 0.0

    async def refresh(self) -> T:
        async with self._lock:
            if (began := time.monotonic()) >= self.expires:
                self.latest = await self._fetch()
                self.expires = began + (time.monotonic() - began) / _LISTING_SHARE
        return self.latest


class Usage:
    def __init__(self, clients: Clients, lost_pods_of: Callable[[ClusterKey], Mapping[str, PodLoss]]) -> None:
        self._clients, self._lost_pods_of = clients, lost_pods_of
        self._being_stored: dict[ClusterKey, SlotTable] = {}
        # The owners of the unwatched pods that have GPUs, as of the latest list.
        self._holders: list[tuple[Holder, Amounts]] = []
        self._unwatched = _SharedListing[dict[str, list[Amounts]]](self._list_unwatched_pods, {})
        self._catalog = _SharedListing(self._list_devices, DeviceCatalog())

    async def refresh(self) -> None:
        await self._unwatched.refresh()

    async def device_catalog(self) -> DeviceCatalog:
        return await self._catalog.refresh()

    def expire(self) -> None:
        self._unwatched.expires = self._catalog.expires = 0

    @contextlib.contextmanager
    def storing(self, cluster: RayCluster, table: SlotTable) -> Iterator[None]:
        """Other clusters keep off the table's nodes from now on, and not only once it is stored."""
        self._being_stored[ClusterKey.of(cluster)] = table
        try:
            yield
        finally:
            self._being_stored.pop(ClusterKey.of(cluster), None)

    def on_nodes(
        self, nodes: Collection[str], devices: DeviceCounter = _NO_DEVICES, *, except_cluster: str = ""
    ) -> Iterator[NodeUse]:
        """What pods hold on these nodes, and what has been promised there. A cluster is named by its UID.

        Ray pods come from the same cache as the slots, so that each counts once: as bound or as promised.
        """
        cache = self._clients.cache
        for node in nodes:
            for amounts in self._unwatched.latest.get(node, ()):
                yield node, amounts
            for pod in cache.pods_on(node):
                if pod.owner_uid != except_cluster and not pod.ended:
                    yield node, devices.pod_with_devices(pod).requests
        claimed = devices.allocated(except_pods=(pod.uid for pod in cache.pods if not pod.ended))
        yield from (use for use in claimed if use[0] in nodes)
        for key in sorted(set(self._being_stored).union(*map(cache.clusters_on, nodes))):
            if key.uid != except_cluster and (cluster := cache.cluster(key)) and not cluster.stopped_because:
                # A table that cannot be read is reported by its own cluster's pass.
                with contextlib.suppress(UnreadableFormat):
                    yield from (use for use in self._promised_to(cluster, devices) if use[0] in nodes)

    def gpus_held_by_others(self, asking: RayCluster) -> Counter[str]:
        """By owner in the cluster's own namespace, and as one sum for the rest."""
        others = (pod for pod in self._clients.cache.pods if pod.owner_uid != asking.uid)
        watched = (
            (holder_of({"namespace": pod.namespace, "labels": pod.labels}), pod.requests)
            for pod in others
            if pod.node and not pod.ended
        )
        return gpus_by_holder(
            [*self._holders, *watched], self._clients.settings.gpu_resources, tenant=asking.namespace
        )

    def _promised_to(self, cluster: RayCluster, devices: DeviceCounter) -> Iterator[NodeUse]:
        cache, key = self._clients.cache, ClusterKey.of(cluster)
        stored = cache.slots_of(cluster)
        table = self._being_stored.get(key) or (stored.slots if stored else SlotTable())
        running = {pod.uid for pod in cache.pods_of(cluster) if pod.node and not pod.terminating}
        if any(slot.leaving or slot.pod not in running for slot in table.slots.values()):
            observed = observe_pods(self._clients, cluster, table).with_devices(devices, cluster.namespace)
            yield from room_kept_from_others(replace(observed, lost_pods=self._lost_pods_of(key)))

    async def _list_unwatched_pods(self) -> dict[str, list[Amounts]]:
        found, holders, distinct = dict[str, list[Amounts]](), [], dict[object, Amounts]()
        for namespace, params in _lists_of_unwatched_pods(self._clients.settings):
            async for pod in self._clients.kube.items(PODS.path(namespace), params):
                if node := pod["spec"].get("nodeName") or (pod.get("status") or {}).get("nominatedNodeName"):
                    requests = pod_requests(pod["spec"])
                    found.setdefault(node, []).append(distinct.setdefault(tuple(requests.items()), requests))
                    if any(is_gpu_resource(name, self._clients.settings.gpu_resources) for name in requests):
                        holders.append((holder_of(pod["metadata"]), found[node][-1]))
        self._holders = holders
        return found

    async def _list_devices(self) -> DeviceCatalog:
        catalog = DeviceCatalog()
        try:
            for kind, plural in device_catalog.PLURALS.items():
                async for body in self._clients.kube.items(Kind(device_catalog.API_VERSION, plural).path()):
                    catalog.add(kind, body)
        except KubeError as error:
            if error.status not in _WHY_NO_CATALOG:
                raise
            return DeviceCatalog(unavailable=_WHY_NO_CATALOG[error.status])
        return catalog


def _lists_of_unwatched_pods(settings: Settings) -> Iterator[tuple[str | None, dict[str, str]]]:
    """The namespace and query of each list. Together they have each pod once that the cache has not."""

    def query(labels: str, *fields: str) -> dict[str, str]:
        return {"labelSelector": labels, "fieldSelector": ",".join([_UNFINISHED, *fields])}

    yield None, query(f"{names.KUBERAY_NODE_TYPE} notin (head,worker)")
    yield None, query(f"{names.KUBERAY_NODE_TYPE} in (head,worker),!{names.KUBERAY_CLUSTER}")
    if settings.namespaces:
        served = filter(settings.serves, settings.namespaces)
        yield None, query(RAY_PODS, *(f"metadata.namespace!={each}" for each in served))
    else:
        yield from ((each, query(RAY_PODS)) for each in sorted(set(settings.excluded_namespaces)))
