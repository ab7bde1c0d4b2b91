"""The objects of Dynamic Resource Allocation, cut down to what is needed to count devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.topology.device_selectors import Properties, properties_of, selected_properties
from rlplacement.topology.gpu_kinds import GpuKind, gpu_kind_of_devices

API_VERSION = "resource.k8s.io/v1"
# The kinds with their plurals, in the order in which a catalog must be given them.
PLURALS = {
    "DeviceClass": "deviceclasses",
    "ResourceClaimTemplate": "resourceclaimtemplates",
    "ResourceSlice": "resourceslices",
    "ResourceClaim": "resourceclaims",
}
COMPUTE_DOMAIN_DRIVER = "compute-domain.nvidia.com"

# The scheduler marks the claims that it makes itself for a pod's extended resources with this annotation.
_FOR_EXTENDED_RESOURCE = "resource.kubernetes.io/extended-resource-claim"

Json = Mapping[str, Any]


class DeviceClass(NamedTuple):
    # This is None if its selectors cannot be read.
    properties: Properties | None
    # Pods may ask for the class's devices under this name, as they would from a device plugin.
    extended_resource: str | None


class DeviceRequest(NamedTuple):
    device_class: str
    devices: int
    # What the request selects beyond its class.
    properties: Properties


@dataclass(frozen=True)
class ClaimTemplate:
    requests: tuple[DeviceRequest, ...]
    # The features of the claim that counting does not cover.
    unjudged: tuple[str, ...] = ()
    # The UID of the NVIDIA ComputeDomain whose channel it claims.
    compute_domain: str | None = None


class Device(NamedTuple):
    # This is None for a device that several nodes can reach.
    node: str | None
    properties: Properties
    # Several claims can be given this device, or parts of one piece of hardware.
    shareable: bool


class Allocation(NamedTuple):
    # The UID of the pod for which the claim was made, if there is one.
    owner: str | None
    # Each is a driver, a pool and a device's name.
    devices: tuple[tuple[str, str, str], ...]
    for_extended_resource: bool


@dataclass
class DeviceCatalog:
    # If the objects could not be listed, this says why.
    unavailable: str | None = None
    classes: dict[str, DeviceClass] = field(default_factory=dict)
    # By namespace and name.
    templates: dict[tuple[str, str], ClaimTemplate] = field(default_factory=dict)
    # By driver and pool, and then by name. Tainted devices are left out.
    pools: dict[tuple[str, str], dict[str, Device]] = field(default_factory=dict)
    allocations: list[Allocation] = field(default_factory=list)
    # By node, the kind of the GPUs that can be claimed there.
    gpu_kinds: dict[str, GpuKind] = field(default_factory=dict)
    _generations: dict[tuple[str, str], int] = field(default_factory=dict)
    # Devices keep only the properties that something selects, so that thousands of them share one set.
    _selected: set[str] = field(default_factory=set)
    _distinct: dict[Properties, Properties] = field(default_factory=dict)

    def add(self, kind: str, body: Json) -> None:
        metadata, spec = body.get("metadata") or {}, body.get("spec") or {}
        if kind == "DeviceClass":
            properties = selected_properties(spec.get("selectors"))
            self.classes[metadata["name"]] = DeviceClass(properties, spec.get("extendedResourceName"))
            self._selected |= properties or set()
        elif kind == "ResourceClaimTemplate":
            template = _read_template((spec.get("spec") or {}).get("devices") or {})
            self.templates[metadata.get("namespace", ""), metadata["name"]] = template
            self._selected.update(*(request.properties for request in template.requests))
        elif kind == "ResourceSlice":
            self._add_slice(spec)
        elif allocation := (body.get("status") or {}).get("allocation"):
            self.allocations.append(_read_allocation(metadata, allocation))

    def _add_slice(self, spec: Json) -> None:
        key, generation = (spec["driver"], spec["pool"]["name"]), spec["pool"].get("generation", 0)
        # While a driver rewrites a pool, only the slices of its latest generation count.
        if generation < self._generations.get(key, generation):
            return
        if generation != self._generations.get(key):
            self._generations[key], self.pools[key] = generation, {}
        if (node := spec.get("nodeName")) and (
            kind := gpu_kind_of_devices(key[0], spec.get("devices") or ())
        ):
            # A driver may list a node's whole GPUs and their possible partitions in different slices.
            self.gpu_kinds[node] = min(kind, self.gpu_kinds.get(node, kind), key=lambda each: each.is_sliced)
        for device in spec.get("devices") or ():
            if any(each.get("effect") in ("NoSchedule", "NoExecute") for each in device.get("taints") or ()):
                continue
            properties = properties_of(device, spec["driver"]) & self._selected
            self.pools[key][device["name"]] = Device(
                spec.get("nodeName") or device.get("nodeName"),
                self._distinct.setdefault(properties, properties),
                bool(device.get("allowMultipleAllocations") or device.get("consumesCounters")),
            )


def _read_template(devices: Json) -> ClaimTemplate:
    requests, unjudged = [], ["constraints"] if devices.get("constraints") else []
    for request in devices.get("requests") or ():
        if not (exactly := request.get("exactly")):
            unjudged.append("firstAvailable" if request.get("firstAvailable") else "an older API version")
        elif exactly.get("allocationMode") == "All":
            unjudged.append("allocationMode: All")
        elif features := [name for name in ("adminAccess", "tolerations", "capacity") if exactly.get(name)]:
            unjudged += features
        else:
            properties = selected_properties(exactly.get("selectors"))
            unjudged += ["a CEL selector beyond == and &&"] if properties is None else []
            count = exactly.get("count") or 1
            requests.append(DeviceRequest(exactly["deviceClassName"], count, properties or frozenset()))
    domains = (
        (opaque.get("parameters") or {}).get("domainID")
        for config in devices.get("config") or ()
        if (opaque := config.get("opaque") or {}).get("driver") == COMPUTE_DOMAIN_DRIVER
        # The API server takes any JSON as the parameters.
        and isinstance(opaque.get("parameters"), Mapping)
    )
    domain = next((each for each in domains if isinstance(each, str)), None)
    return ClaimTemplate(tuple(requests), tuple(dict.fromkeys(unjudged)), domain)


def _read_allocation(metadata: Json, allocation: Json) -> Allocation:
    results = (allocation.get("devices") or {}).get("results") or ()
    owners = metadata.get("ownerReferences") or ()
    return Allocation(
        next((owner.get("uid") for owner in owners if owner.get("kind") == "Pod"), None),
        tuple(
            (each["driver"], each["pool"], each["device"]) for each in results if not each.get("adminAccess")
        ),
        _FOR_EXTENDED_RESOURCE in (metadata.get("annotations") or {}),
    )
