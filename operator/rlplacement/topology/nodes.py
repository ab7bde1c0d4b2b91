"""Whether a Kubernetes node is usable, and which of its resources are GPUs."""

from collections.abc import Mapping, Sequence
from typing import Any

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
