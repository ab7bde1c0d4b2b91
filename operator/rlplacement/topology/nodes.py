"""Reads Kubernetes Node objects."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlplacement.api.quantity import parse_quantity
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import Level, domains_of

DEFAULT_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe")


def unusable_because(node: Mapping[str, Any]) -> str | None:
    """Why no new work should go to this node, if that is so."""
    conditions = (node.get("status") or {}).get("conditions") or ()
    if not any(each.get("type") == "Ready" and each.get("status") == "True" for each in conditions):
        return "not Ready"
    if (node.get("spec") or {}).get("unschedulable"):
        return "cordoned"
    return None


def is_gpu_resource(name: str, gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES) -> bool:
    # KubeRay, too, counts any vendor's resource that ends in "gpu".
    return name in gpu_resources or name.endswith("/gpu")


def inventory_of_nodes(
    nodes: Iterable[Mapping[str, Any]],
    levels: Sequence[Level],
    gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES,
) -> Inventory:
    """Takes each usable node as a host, as if one Ray pod filled it."""
    hosts = []
    left_out: Counter[str] = Counter()
    for node in nodes:
        if cause := unusable_because(node):
            left_out[cause] += 1
            continue
        name = node["metadata"]["name"]
        labels = node["metadata"].get("labels") or {}
        free = {
            key: parse_quantity(value) for key, value in (node["status"].get("allocatable") or {}).items()
        }
        gpus = [key for key in free if is_gpu_resource(key, gpu_resources)]
        hosts.append(
            Host(
                name=name,
                node=name,
                domains=domains_of(labels, levels),
                gpus=sum(math.floor(free.pop(key)) for key in gpus),
                cpu=float(free.pop("cpu", 0)),
                memory=int(free.pop("memory", 0)),
                custom={key: float(amount) for key, amount in free.items()},
                labels=labels,
            )
        )
    return Inventory(tuple(level.name for level in levels), tuple(hosts), dict(left_out))
