"""Whether a Kubernetes node is usable, and which of its resources are GPUs or other accelerators."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe")
# Ray knows these accelerators as custom resources, not as GPUs.
RAY_ACCELERATORS = ("NPU", "TPU", "neuron_cores", "HPU")

NOT_READY, CORDONED = "not Ready", "cordoned"

_ACCELERATORS = {"aws.amazon.com/neuroncore": "neuron_cores", "google.com/tpu": "TPU"}
_ASCEND_NPU = re.compile(r"huawei\.com/(npu|ascend.*(?<!-memory)(?<!-core))", re.IGNORECASE)


def unusable_because(node: Mapping[str, Any]) -> str | None:
    """Why the node takes no pod at all, if that is so. `node_rules` has the other reasons to stay away."""
    for each in (node.get("status") or {}).get("conditions") or ():
        if each.get("type") == "Ready" and each.get("status") == "True":
            return CORDONED if (node.get("spec") or {}).get("unschedulable") else None
    return NOT_READY


def is_gpu_resource(name: str, gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES) -> bool:
    # KubeRay, too, counts any vendor's resource that ends in "gpu".
    return name in gpu_resources or name.endswith("/gpu")


def ray_accelerator(name: str) -> str | None:
    """The Ray custom resource that KubeRay makes of a container's limit of this name, if it makes one."""
    return "NPU" if _ASCEND_NPU.fullmatch(name) else _ACCELERATORS.get(name)
