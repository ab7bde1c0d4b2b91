"""The hosts that a plan may use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rlplacement.topology.gpu_kinds import UNKNOWN_KIND, GpuKind
from rlplacement.topology.levels import Domains

# Amounts by Ray's resource names: "GPU", "CPU", "memory" and the custom ones.
RayAmounts = Mapping[str, float]

ROUNDING_ERROR = 1e-6
_BUILT_IN_RESOURCES = ("GPU", "CPU", "memory", "object_store_memory", "bundle")


@dataclass(frozen=True, slots=True)
class Host:
    """One Ray node, with the resources that are free to this placement."""

    name: str
    # The Kubernetes node, which several hosts may share.
    node: str
    domains: Domains
    gpus: int
    cpu: float
    memory: int
    custom: Mapping[str, float] = field(default_factory=dict)
    # A component's nodeSelector is matched against these.
    labels: Mapping[str, str] = field(default_factory=dict)
    head: bool = False
    # The KubeRay group of a pod that has no node yet, and empty for any other host.
    worker_group: str = ""
    # If this is false, as on a cordoned node, the resources are only those that the placement holds there.
    takes_new_groups: bool = True
    gpu_kind: GpuKind = UNKNOWN_KIND


@dataclass(frozen=True)
class Inventory:
    # Wide to narrow, without `host`.
    levels: tuple[str, ...]
    hosts: tuple[Host, ...]
    # Counts the hosts that were left out by cause, such as {"not Ready": 2}, for a refusal to repeat.
    left_out: Mapping[str, int] = field(default_factory=dict)


def build_host(
    name: str,
    node: str,
    domains: Domains,
    free: RayAmounts,
    labels: Mapping[str, str],
    *,
    head: bool = False,
    worker_group: str = "",
    gpu_kind: GpuKind = UNKNOWN_KIND,
) -> Host:
    """Only whole GPUs count, because our bundles never share a GPU with anyone else."""
    custom = {
        resource: round(amount, 4)
        for resource, amount in free.items()
        if resource not in _BUILT_IN_RESOURCES and not resource.startswith("node:")
    }
    gpus = math.floor(free.get("GPU", 0) + ROUNDING_ERROR)
    cpu, memory = round(free.get("CPU", 0), 4), int(free.get("memory", 0))
    return Host(name, node, domains, gpus, cpu, memory, custom, labels, head, worker_group, gpu_kind=gpu_kind)
