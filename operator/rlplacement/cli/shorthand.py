"""Nodes made up from a shape such as `4x18x4`: 4 racks of 18 hosts with 4 GPUs."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from rlplacement.api.quantity import parse_quantity
from rlplacement.cli.messages import BadInput
from rlplacement.topology.levels import Level
from rlplacement.topology.pod_affinity import HOSTNAME_KEY

GPU_RESOURCE = "nvidia.com/gpu"
EXAMPLE = "racks x hosts x GPUs, such as 4x18x4 or 4x18x4,cpu=96,memory=1Ti"

_SHAPE = re.compile(r"\d{1,9}(?:[xX×]\d{1,9})+(?:,.*)?", re.ASCII)
_MAX_HOSTS = 100_000
_MAX_GPUS = 1024
_CPUS_PER_GPU = 32
_GIB_PER_GPU = 256


def is_shorthand(text: str) -> bool:
    return bool(_SHAPE.fullmatch(text))


def nodes_of_shorthand(text: str, levels: Sequence[Level]) -> list[dict[str, Any]]:
    """The numbers before hosts and GPUs go to the narrowest levels; each wider level has one domain."""
    shape, *options = text.split(",")
    *domains, hosts, gpus = (int(number) for number in re.split("[xX×]", shape))
    if len(domains) > len(levels):
        form = " x ".join([*(f"{level.name}s" for level in levels), "hosts", "GPUs"])
        raise BadInput(f"--nodes {text}: too many numbers; the longest form is {form}")
    if not 0 < math.prod(domains) * hosts <= _MAX_HOSTS or gpus > _MAX_GPUS:
        raise BadInput(
            f"--nodes {text}: expected 1 to {_MAX_HOSTS:,} hosts with up to {_MAX_GPUS:,} GPUs each"
        )
    status = {
        "allocatable": _allocatable(text, gpus, options),
        "conditions": [{"type": "Ready", "status": "True"}],
    }

    counts = [1] * (len(levels) - len(domains)) + domains
    names = [_numbered(level.name[0], count) for level, count in zip(levels, counts, strict=True)]
    nodes = []
    for path in product(*names):
        labels = {level.node_labels[0]: domain for level, domain in zip(levels, path, strict=True)}
        for host in _numbered("h", hosts):
            name = "-".join([*path[len(path) - len(domains) :], host])
            nodes.append(
                {"metadata": {"name": name, "labels": labels | {HOSTNAME_KEY: name}}, "status": status}
            )
    return nodes


def _numbered(letter: str, count: int) -> list[str]:
    return [f"{letter}{number:0{len(str(count - 1))}}" for number in range(count)]


def _allocatable(text: str, gpus: int, options: Sequence[str]) -> dict[str, str]:
    scale = max(gpus, 2)
    allocatable = {
        GPU_RESOURCE: str(gpus),
        "cpu": str(_CPUS_PER_GPU * scale),
        "memory": f"{_GIB_PER_GPU * scale}Gi",
    }
    for option in options:
        name, _, amount = (part.strip() for part in option.partition("="))
        try:
            if not name or not 0 <= parse_quantity(amount) < 2**63:
                raise ValueError
        except ValueError:
            raise BadInput(
                f"--nodes {text}: {option!r} is not a resource and its amount, such as cpu=96"
            ) from None
        allocatable[name] = amount
    return allocatable
