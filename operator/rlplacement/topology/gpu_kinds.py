"""Tells which GPUs are alike, from the resources and the labels of their nodes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

# If a node has GPUs of several makers, the first counts: Intel's is then most likely part of the processor.
_MAKERS = {"nvidia.com/": "NVIDIA", "amd.com/gpu": "AMD", "gpu.intel.com/": "Intel"}
# Ray gives its node this label if it can read the model from the GPUs' driver.
RAY_MODEL_KEY = "ray.io/accelerator-type"
# The first of these labels that a node has names its model.
_MODEL_KEYS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "gpu.intel.com/product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    RAY_MODEL_KEY,
)
_SHARING_KEYS = (
    "nvidia.com/gpu.replicas",
    "nvidia.com/gpu.sharing-strategy",
    "cloud.google.com/gke-gpu-sharing-strategy",
    "cloud.google.com/gke-gpu-partition-size",
)
_NOT_SHARED = (None, "", "none", "0", "1")
# For each driver of claimed GPUs, their maker, and what stands for a space in its label for the model.
_DRIVERS = {"gpu.nvidia.com": ("NVIDIA", "-"), "gpu.amd.com": ("AMD", "_"), "gpu.intel.com": ("Intel", "_")}
_SLICE_TYPES = {"mig", "amdgpu-partition"}
# `DeviceCounter` puts the kind of a node's claimed GPUs into its status, under this key.
KIND_OF_DEVICES = "rlplacement.io/gpu-kind"


class GpuKind(NamedTuple):
    # These two are empty where nothing says.
    maker: str = ""
    model: str = ""
    # Whether what the node counts as one GPU is a time slice or a partition of one.
    is_sliced: bool = False

    def is_among(self, kinds: "GpuKinds") -> bool:
        return self in kinds or self == UNKNOWN_KIND

    def completed_by(self, other: "GpuKind") -> "GpuKind":
        return GpuKind(
            self.maker or other.maker, self.model or other.model, self.is_sliced or other.is_sliced
        )

    def __str__(self) -> str:
        return f"{'slices of ' if self.is_sliced else ''}{self.model or self.maker or 'GPUs'}"


# This goes with any kind, since a host of which nothing is known must not break a replica.
UNKNOWN_KIND = GpuKind()
GpuKinds = frozenset[GpuKind]


def gpu_kind(labels: Mapping[str, str], allocatable: Mapping[str, Any]) -> GpuKind:
    offered = tuple([name for name, amount in allocatable.items() if "/" in name and str(amount) != "0"])
    return _kind(offered, tuple(map(labels.get, _MODEL_KEYS)), tuple(map(labels.get, _SHARING_KEYS)))


def gpu_kind_of_node(node: Mapping[str, Any]) -> GpuKind:
    status = node.get("status") or {}
    kind = gpu_kind(node["metadata"].get("labels") or {}, status.get("allocatable") or {})
    return kind.completed_by(claimed) if isinstance(claimed := status.get(KIND_OF_DEVICES), GpuKind) else kind


def gpu_kind_of_devices(driver: str, devices: Sequence[Mapping[str, Any]]) -> GpuKind | None:
    """Reads the devices of a ResourceSlice, if they are GPUs. Models are spelled as in the nodes' labels."""
    if driver not in _DRIVERS or not devices:
        return None

    def texts(name: str) -> list[str]:
        return [((each.get("attributes") or {}).get(name) or {}).get("string", "") for each in devices]

    maker, space = _DRIVERS[driver]
    return GpuKind(maker, max(texts("productName")).replace(" ", space), set(texts("type")) <= _SLICE_TYPES)


@lru_cache(maxsize=1024)
def _kind(
    offered: tuple[str, ...], models: tuple[str | None, ...], sharing: tuple[str | None, ...]
) -> GpuKind:
    gpus = [name for name in offered if "/gpu" in name or "/mig-" in name or name.startswith("gpu.")]
    maker = next((maker for key, maker in _MAKERS.items() if any(key in name for name in gpus)), "")
    model = next(filter(None, models), "")
    is_sliced = (
        any(value not in _NOT_SHARED for value in sharing)
        or model.endswith("-SHARED")
        or "-MIG-" in model
        or bool(gpus and all(name.endswith(".shared") or "/mig-" in name for name in gpus))
    )
    return GpuKind(maker, model.removesuffix("-SHARED"), is_sliced)
