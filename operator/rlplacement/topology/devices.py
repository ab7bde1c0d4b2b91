"""Counts claimed devices as if they were extended resources, so that nothing else has to know about claims.

Each kind of device that the pods in question ask for becomes one resource of the nodes. What cannot be
counted is left out and named, so a count never refuses a node that the scheduler would take.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import takewhile
from typing import Any

from rlplacement.topology.capacity import NodeUse
from rlplacement.topology.device_catalog import Device, DeviceCatalog, DeviceRequest
from rlplacement.topology.device_selectors import Properties
from rlplacement.topology.gpu_kinds import KIND_OF_DEVICES
from rlplacement.topology.kuberay import PodClaim, PodShape
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.topology.objects import Pod
from rlplacement.topology.pods import Amounts, add_amounts

# Every device is compared with every kind, and a tenant chooses how many kinds there are.
MAX_KINDS = 16


def is_gpu_class(name: str) -> bool:
    """The GPU drivers of NVIDIA, AMD and Intel all name their class like `gpu.nvidia.com`."""
    return name.startswith("gpu.")


def needs_catalog(
    pods: Collection[Pod | PodShape], nodes: Iterable[Mapping[str, Any]], gpu_resources: Sequence[str]
) -> bool:
    """Whether the pods have claims, or ask for GPUs that no device plugin offers."""
    gpus = {name for pod in pods for name in pod.requests if is_gpu_resource(name, gpu_resources)}
    for node in takewhile(lambda _: gpus, nodes):
        gpus.difference_update(_allocatable(node))
    return bool(gpus) or any(pod.claims for pod in pods)


class DeviceCounter:
    def __init__(
        self,
        catalog: DeviceCatalog,
        namespace: str,
        pods: Iterable[Pod | PodShape],
        *,
        whole_nodes: bool = False,
    ) -> None:
        """Counts what these pods of this namespace ask for or, with `whole_nodes`, all GPUs."""
        self._catalog, self._namespace = catalog, namespace
        pods = list(pods)
        requested = {name for pod in pods for name in pod.requests}
        # These GPUs count only on nodes where no device plugin offers any, as they may be the same ones.
        self._gpus = {
            each.extended_resource or f"{name}/gpu": each.properties
            for name, each in catalog.classes.items()
            if each.properties is not None
            and (is_gpu_class(name) if whole_nodes else each.extended_resource in requested)
        }
        kinds = dict(self._gpus)
        for claim in dict.fromkeys(claim for pod in pods for claim in pod.claims):
            for request, properties in self._requests(namespace, claim):
                if len(kinds) < MAX_KINDS:
                    name = f"{request.device_class} devices"
                    kinds[name] = catalog.classes[request.device_class].properties or frozenset()
                    if properties not in kinds.values():
                        kinds[f"{name} of kind {len(kinds)}, as {claim.template} selects"] = properties
        devices = [device for pool in catalog.pools.values() for device in pool.values()] if kinds else []
        shared = {device.properties for device in devices if device.shareable or not device.node}
        self._shared = {properties for properties in kinds.values() if any(properties <= s for s in shared)}
        self._kinds = {
            name: properties for name, properties in kinds.items() if properties not in self._shared
        }
        self._totals = self._count_by_node(devices)
        self._held: dict[str | None, list[NodeUse]] = defaultdict(list)
        for allocation in catalog.allocations if self._kinds else ():
            found = (catalog.pools.get(key[:2], {}).get(key[2]) for key in allocation.devices)
            for node, amounts in self._count_by_node(filter(None, found)).items():
                if allocation.for_extended_resource:
                    # The pod's own requests have these already.
                    amounts = {name: n for name, n in amounts.items() if name not in self._gpus}
                self._held[allocation.owner].append((node, amounts))

    def node_with_devices(self, node: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (totals := self._totals.get(node["metadata"]["name"])):
            return node
        listed = _allocatable(node)
        has_plugin = any(is_gpu_resource(name) and str(amount) != "0" for name, amount in listed.items())
        added = {name: str(n) for name, n in totals.items() if not (has_plugin and name in self._gpus)}
        kind = None if has_plugin else self._catalog.gpu_kinds.get(node["metadata"]["name"])
        status = {**(node.get("status") or {}), "allocatable": {**listed, **added}, KIND_OF_DEVICES: kind}
        return {**node, "status": status}

    def shape_with_devices(self, shape: PodShape) -> PodShape:
        if not shape.claims:
            return shape
        templates = [
            (each, self._catalog.templates.get((self._namespace, each.template))) for each in shape.claims
        ]
        known = [(claim, template) for claim, template in templates if template]
        domain = next((template.compute_domain for _, template in known if template.compute_domain), None)
        claimed_gpus = sum(
            request.devices
            for claim, template in known
            for request in template.requests
            if claim.in_ray_container and is_gpu_class(request.device_class)
        )
        return replace(
            shape,
            requests=add_amounts(shape.requests, self.asked_by(self._namespace, shape.claims)),
            rules=replace(shape.rules, compute_domain=domain),
            ray=replace(shape.ray, gpus=claimed_gpus) if shape.ray.detects_gpus else shape.ray,
            unjudged_claims=tuple(
                f"the claim {claim.name} ({why})"
                for claim in shape.claims
                if (why := self._why_unjudged(claim))
            ),
        )

    def pod_with_devices(self, pod: Pod) -> Pod:
        """Its requests get what its claims were allocated or, until that is known, what they ask for."""
        if not self._kinds or not (pod.claims or pod.uid in self._held):
            return pod
        held = [amounts for _, amounts in self._held.get(pod.uid, ())]
        return replace(
            pod, requests=add_amounts(pod.requests, *held or [self.asked_by(pod.namespace, pod.claims)])
        )

    def asked_by(self, namespace: str, claims: Iterable[PodClaim]) -> Amounts:
        asked = Counter[str]()
        for claim in claims if self._kinds else ():
            for request, properties in self._requests(namespace, claim):
                asked.update(
                    {name: request.devices for name, kind in self._kinds.items() if kind <= properties}
                )
        return {name: Decimal(count) for name, count in asked.items()}

    def allocated(self, *, except_pods: Iterable[str]) -> list[NodeUse]:
        """What all claims hold, but for those that were made for the pods with these UIDs."""
        excepted = set(except_pods if self._held else ())
        return [use for owner, uses in self._held.items() if owner not in excepted for use in uses]

    def _requests(self, namespace: str, claim: PodClaim) -> Iterator[tuple[DeviceRequest, Properties]]:
        """The claim's requests whose class can be read, each with all that it selects."""
        template = self._catalog.templates.get((namespace, claim.template))
        for request in template.requests if template else ():
            device_class = self._catalog.classes.get(request.device_class)
            if device_class and device_class.properties is not None:
                yield request, device_class.properties | request.properties

    def _count_by_node(self, devices: Iterable[Device]) -> dict[str, dict[str, Decimal]]:
        found: dict[str, dict[str, Decimal]] = {}
        for (node, properties, _), count in Counter(devices).items():
            if node:
                matching = {name: Decimal(count) for name, kind in self._kinds.items() if kind <= properties}
                found[node] = add_amounts(found.get(node, {}), matching)
        return found

    def _why_unjudged(self, claim: PodClaim) -> str | None:
        if self._catalog.unavailable:
            return self._catalog.unavailable
        if not claim.template:
            return "it names a ResourceClaim that pods share"
        if not (template := self._catalog.templates.get((self._namespace, claim.template))):
            return f"ResourceClaimTemplate {claim.template} was not found"
        for name in (request.device_class for request in template.requests):
            if name not in self._catalog.classes:
                return f"DeviceClass {name} was not found"
            if self._catalog.classes[name].properties is None:
                return f"DeviceClass {name} has a CEL selector beyond == and &&"
        for request, properties in self._requests(self._namespace, claim):
            if properties in self._shared:
                return f"devices of {request.device_class} are shared between claims or nodes"
            if properties not in self._kinds.values():
                return f"the pods ask for over {MAX_KINDS} kinds of device"
        return f"it has {' and '.join(template.unjudged)}" if template.unjudged else None


def _allocatable(node: Mapping[str, Any]) -> Mapping[str, Any]:
    return (node.get("status") or {}).get("allocatable") or {}
