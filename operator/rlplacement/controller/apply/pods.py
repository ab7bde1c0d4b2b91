"""Every read and write of one cluster's pods."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from rlplacement.api import names
from rlplacement.controller import metrics
from rlplacement.controller.clients import Clients
from rlplacement.controller.objects import read_pod
from rlplacement.controller.quota import MAX_POD_LIST_MIB
from rlplacement.runtime.kube import PODS, Json, KubeError
from rlplacement.steering.gate_patch import ask_for_node_patch, lift_gate_patch
from rlplacement.steering.node_requests import hostnames_to_keep_off, pods_to_let_through
from rlplacement.steering.observed import Observed
from rlplacement.steering.reports import WaitingPods
from rlplacement.topology.objects import Pod, RayCluster
from rlplacement.topology.pod_affinity import FixedPod
from rlplacement.topology.pods import BOUND_AND_UNFINISHED
from rlplacement.topology.ray_start import only_generated_variable

log = logging.getLogger(__name__)

T = TypeVar("T")

_CALLS_AT_ONCE = 16
# The second status says that another pod has the name now.
_ALREADY_GONE = (404, 409)
_CONTAINER_FIELDS = ("command", "args", "ports", "resources", "restartPolicy")
_UNSCHEDULABLE_REASONS = ("Unschedulable", "SchedulerError")


async def for_each(items: Iterable[T], call: Callable[[T], Awaitable[None]]) -> None:
    """Makes a few calls at a time. All items are tried, and the first error is raised at the end."""
    listed = list(items)
    queue, errors = iter(listed), []

    async def work() -> None:
        for item in queue:
            try:
                await call(item)
            except KubeError as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in listed[:_CALLS_AT_ONCE]))
    if errors:
        raise errors[0]


class ClusterPods:
    def __init__(self, clients: Clients, cluster: RayCluster) -> None:
        self._cache, self._kube, self._cluster = clients.cache, clients.kube, cluster

    async def bodies(self, *, unbound_only: bool = False) -> dict[str, Json]:
        """Fetches the pods by UID, because the cache does not keep their specs."""
        params = {"labelSelector": f"{names.KUBERAY_CLUSTER}={self._cluster.name}"}
        # A pod that asks for a node counts as gated, even once it has one.
        if unbound_only and not any(pod.asks_for_node for pod in self._cache.pods_of(self._cluster)):
            params["fieldSelector"] = "spec.nodeName="
        listed = self._list(params)
        return {pod["metadata"]["uid"]: scheduling_fields(pod) async for pod in listed}

    async def neighbours(self) -> dict[str, FixedPod]:
        """All bound pods of the namespace by UID, since any of them may be what an affinity selects."""
        listed = self._list({"fieldSelector": BOUND_AND_UNFINISHED})
        return {
            pod["metadata"]["uid"]: FixedPod(pod["metadata"].get("labels") or {}, pod["spec"]["nodeName"])
            async for pod in listed
        }

    async def unschedulable(self) -> dict[str, str]:
        """What the scheduler said of each pod that it has refused, unless it is making room for it."""
        return {
            uid: condition.get("message", "")
            for uid, pod in (await self.bodies(unbound_only=True)).items()
            for condition in pod["status"].get("conditions") or ()
            if condition.get("reason") in _UNSCHEDULABLE_REASONS
            and not pod["status"].get("nominatedNodeName")
        }

    async def lift_gates(self, observed: Observed) -> list[WaitingPods]:
        """Lets the pods go that have been sent. Returns those whose patch was refused, as by a policy."""
        patches: dict[str, Callable[[Json], list[Json]]] = {
            pod.uid: partial(lift_gate_patch, slot=slot)
            for slot in observed.table.slots.values()
            if (pod := observed.occupant(slot)) and pod.gated and not pod.asks_for_node
        }
        asking = pods_to_let_through(observed)
        samples = {pod.group: pod for pod in asking}
        keep_off = {group: hostnames_to_keep_off(observed, pod) for group, pod in samples.items()}
        for pod in asking:
            patches[pod.uid] = partial(ask_for_node_patch, uid=pod.uid, keep_off=keep_off[pod.group])
        bodies, refused = await self.bodies(unbound_only=True) if patches else {}, []

        async def lift_gate(pod: Pod) -> None:
            body = bodies.get(pod.uid)
            if body is None or {"name": names.STEERING_GATE} not in body["spec"].get("schedulingGates", ()):
                return
            try:
                answer = await self._kube.patch(self._path(pod), patches[pod.uid](body))
            except KubeError as error:
                if error.status != 404:
                    log.warning("could not lift a gate: %s", error)
                    cause = str(error).replace(pod.name, "POD")
                    refused.append(
                        WaitingPods("WaitingForPods", f"the gate could not be lifted: {cause}", (pod,))
                    )
                return
            metrics.SENT_PODS.inc()
            cached = self._cache.pods.get(self._cluster.namespace, pod.name)
            if cached and cached.uid == pod.uid:
                self._cache.pods.put(read_pod(answer))

        await for_each((observed.pods[uid] for uid in patches), lift_gate)
        return refused

    async def evict(self, pods: Iterable[Pod], *, dry_run: bool = False) -> dict[str, str]:
        """Returns why each pod stays that may not go now, as for its PodDisruptionBudget, by UID."""
        refused = {}

        async def evict_one(pod: Pod) -> None:
            options = {"preconditions": {"uid": pod.uid}, **({"dryRun": ["All"]} if dry_run else {})}
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
            try:
                await self._kube.create(f"{self._path(pod)}/eviction", eviction | {"deleteOptions": options})
            except KubeError as error:
                if not error.status:
                    raise
                if error.status not in _ALREADY_GONE:
                    refused[pod.uid] = str(error).partition("/eviction: ")[2]
            else:
                metrics.DELETED_PODS.inc(not dry_run)

        await for_each(pods, evict_one)
        return refused

    async def delete(self, pods: Iterable[Pod], *, force: bool = False) -> None:
        """This is only for pods that hold no live bundle. On a dead node, no kubelet confirms a pod's end."""

        async def delete_one(pod: Pod) -> None:
            options = {"preconditions": {"uid": pod.uid}, **({"gracePeriodSeconds": 0} if force else {})}
            try:
                await self._kube.request("DELETE", self._path(pod), body=options)
            except KubeError as error:
                if error.status not in _ALREADY_GONE:
                    raise
            else:
                metrics.DELETED_PODS.inc()

        await for_each(pods, delete_one)

    def _list(self, params: Mapping[str, str]) -> AsyncIterator[Json]:
        return self._kube.items(PODS.path(self._cluster.namespace), params, max_mib=MAX_POD_LIST_MIB)

    def _path(self, pod: Pod) -> str:
        return PODS.path(self._cluster.namespace, pod.name)


def scheduling_fields(pod: Json) -> Json:
    """Most of a pod is its variables, mounts and probes, and there may be thousands."""
    containers = {
        kind: [
            {key: each[key] for key in _CONTAINER_FIELDS if key in each}
            | {"env": only_generated_variable(each.get("env") or ())}
            for each in pod["spec"].get(kind, ())
        ]
        for kind in ("containers", "initContainers")
    }
    return {
        "metadata": {key: pod["metadata"].get(key) or {} for key in ("annotations", "labels")},
        "spec": pod["spec"] | containers | {"volumes": ()},
        "status": {key: pod["status"].get(key) for key in ("conditions", "nominatedNodeName")},
    }
