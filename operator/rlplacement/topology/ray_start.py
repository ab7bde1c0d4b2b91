"""Finds a pod's Ray container, and works out the resources that `ray start` will offer in it."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from rlplacement.api.quantity import parse_quantity
from rlplacement.topology.nodes import is_gpu_resource, ray_accelerator
from rlplacement.topology.pods import amounts_of

Container = Mapping[str, Any]

# KubeRay puts the command that it has generated in this variable, whether or not the container runs it.
GENERATED_VARIABLE = "KUBERAY_GEN_RAY_START_CMD"

_MIG_SLICE = re.compile(r"nvidia\.com/mig-\d+g\.\d+gb$")
# A flag with a plain number, or with JSON in any quoting. What a shell would expand can't be known.
_START_FLAG = re.compile(
    r"""--(num-cpus|num-gpus|memory|object-store-memory|resources)[= ]+['"\\]*(?:(\d+)\b|(\{[^{}$]*\}))"""
)
# These are Ray's defaults for the size of its object store.
_OBJECT_STORE_SHARE, _LARGEST_OBJECT_STORE = 0.3, 200 * 10**9


@dataclass(frozen=True)
class RayResources:
    gpus: int = 0
    # These are None where nothing sets them.
    cpu: float | None = None
    memory: int | None = None
    custom: Mapping[str, float] = field(default_factory=dict)
    object_store: int | None = None
    # Nothing sets the number of GPUs, so Ray offers those that it finds, which can only come from claims.
    detects_gpus: bool = field(default=False, compare=False)

    def amounts(self, node_cpu: float, node_memory: int) -> dict[str, float]:
        """Where nothing sets the CPUs or the memory, Ray offers what it sees of the whole node."""
        cpu = node_cpu if self.cpu is None else self.cpu
        memory = _less_object_store(node_memory, self.object_store) if self.memory is None else self.memory
        return {**self.custom, "GPU": self.gpus, "CPU": cpu, "memory": memory}


def ray_container_index(containers: Sequence[Container]) -> int:
    # KubeRay puts it first, but another webhook may have put a sidecar in front.
    return next((i for i, each in enumerate(containers) if find_variable(each, GENERATED_VARIABLE)), 0)


def ray_container(pod_spec: Mapping[str, Any]) -> Container:
    containers: Sequence[Container] = pod_spec.get("containers") or [{}]
    return containers[ray_container_index(containers)]


def find_variable(container: Container, name: str) -> Mapping[str, Any]:
    # If a variable is defined twice, Kubernetes uses the last definition.
    return next((each for each in reversed(container.get("env") or ()) if each["name"] == name), {})


def only_generated_variable(variables: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The part of a container's `env` that this module reads. The rest may be large, or secret."""
    return [each for each in variables if each.get("name") == GENERATED_VARIABLE]


def resources_at_start(
    group: Mapping[str, Any], container: Container, gpu_resources: Sequence[str]
) -> RayResources:
    """`group` is the container's KubeRay group. Raises ValueError for a flag that can't be read."""
    resources = container.get("resources") or {}
    limits = {name: amount for name, amount in amounts_of(resources.get("limits")).items() if amount}
    command = " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
    # A later source overrides an earlier one, as it does in KubeRay and then in `ray start`.
    flags: dict[str, Any] = {
        "num-cpus": limits.get("cpu") or amounts_of(resources.get("requests")).get("cpu") or None,
        "num-gpus": next((limits[name] for name in sorted(limits) if _is_gpu(name, gpu_resources)), None),
    }
    if "ray start" in command and GENERATED_VARIABLE not in command:
        # KubeRay adds nothing to a command that starts Ray by itself.
        flags |= _flags_in(command.partition("ray start")[2])
    else:
        flags |= {"memory": limits.get("memory"), **(group.get("rayStartParams") or {})}
        flags |= _group_flags(group.get("resources") or {}, gpu_resources)
        flags |= _flags_in(find_variable(container, GENERATED_VARIABLE).get("value") or "")
        flags |= _flags_in(command.partition(GENERATED_VARIABLE)[2])
    cpu, gpus, memory, object_store = (
        _whole_number_flag(flags, name) for name in ("num-cpus", "num-gpus", "memory", "object-store-memory")
    )
    if memory is None and "memory" in limits:
        memory = _less_object_store(int(limits["memory"]), object_store)
    custom = {
        ray_name: float(amount) for name, amount in limits.items() if (ray_name := ray_accelerator(name))
    }
    return RayResources(
        gpus=gpus or 0,
        cpu=None if cpu is None else float(cpu),
        memory=memory,
        custom=custom | _custom_resources(flags.get("resources")),
        object_store=object_store if memory is None else None,
        detects_gpus=gpus is None,
    )


def _less_object_store(memory: int, object_store: int | None) -> int:
    if object_store is None:
        object_store = min(int(memory * _OBJECT_STORE_SHARE), _LARGEST_OBJECT_STORE)
    return max(0, memory - object_store)


def _is_gpu(name: str, gpu_resources: Sequence[str]) -> bool:
    return name.endswith("gpu") or is_gpu_resource(name, gpu_resources) or bool(_MIG_SLICE.search(name))


def _group_flags(resources: Mapping[str, Any], gpu_resources: Sequence[str]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    custom = {}
    for name, amount in amounts_of(resources).items():
        if flag := {"cpu": "num-cpus", "memory": "memory"}.get(name.lower()):
            flags[flag] = amount
        elif _is_gpu(name.lower(), gpu_resources):
            flags["num-gpus"] = amount
        else:
            custom[name] = float(amount)
    return flags | ({"resources": json.dumps(custom)} if custom else {})


def _flags_in(text: str) -> dict[str, str]:
    return {name: number or amounts for name, number, amounts in _START_FLAG.findall(text)}


def _whole_number_flag(flags: Mapping[str, Any], name: str) -> int | None:
    value = flags.get(name)
    if value is None or isinstance(value, Decimal):
        return None if value is None else math.ceil(value)
    try:
        return max(0, math.ceil(parse_quantity(str(value).strip("'\" "))))
    except ValueError:
        raise ValueError(f"rayStartParams.{name} is {str(value)[:40]!r}, not a number") from None


def _custom_resources(text: object) -> dict[str, float]:
    if not text:
        return {}
    # People write both '{"a": 1}' and "{\"a\": 1}", with the quotes, since a shell reads it.
    try:
        amounts = json.loads(str(text).strip("'\"` ").replace("\\", ""))
        return {name: float(parse_quantity(amount)) for name, amount in amounts.items()}
    except (ValueError, AttributeError, RecursionError):
        raise ValueError(f"rayStartParams.resources is {str(text)[:60]!r}, not JSON of numbers") from None
