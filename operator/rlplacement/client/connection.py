"""The driver's entry points: `connect` and `reserve`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.names import KIND
from rlplacement.api.parsing import parse_spec
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.yaml_reader import Malformed, YamlReader
from rlplacement.client import launcher_link, probes, ray_state
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import owned_by_operator
from rlplacement.client.waiting import only_name, wait_for_ready
from rlplacement.topology.plain_hosts import DEFAULT_LEVEL_NAMES
from rlplacement.topology.ray_state import HEAD_RESOURCE

SpecSource = str | os.PathLike[str] | Mapping[str, Any] | PlacementSpec

# KubeRay sets it in every Ray container.
_KUBERAY_VARIABLE = "KUBERAY_GEN_RAY_START_CMD"
_NAME_OF_UNNAMED_FALLBACK = "default"


def connect(
    name: str | None = None,
    *,
    timeout: float | None = 600,
    min_generation: int = 0,
    fail_fast: bool = False,
    fallback: SpecSource | None = None,
) -> Placement:
    """Waits until the placement is Ready and its groups are really there.

    With no name, it is the one that `rlplacement run` has chosen, or else the cluster's only one.
    Raises `NotReady` with the operator's reason after `timeout` seconds. It waits after a refusal too,
    since nodes may still join, unless `fail_fast` is set. If the cluster is not KubeRay's, there is no
    operator to wait for, and a `fallback` spec is reserved instead.
    """
    if name is not None:
        _require_name(name)
    name = name or launcher_link.placement_name()
    ray_state.require_ray()
    if fallback is not None:
        local_name = name or only_name() or _NAME_OF_UNNAMED_FALLBACK
        if not owned_by_operator(ray_state.published(local_name)) and not _on_kuberay():
            return reserve(local_name, fallback)
    return Placement(wait_for_ready(name, timeout, min_generation, fail_fast))


def reserve(name: str, spec: SpecSource, *, levels: Iterable[str] = DEFAULT_LEVEL_NAMES) -> Placement:
    """Plans from the nodes' Ray labels and reserves the groups, with no operator. They stay until released.

    Call it again to edit or repair the placement. It keeps as many of the existing groups as it can.
    """
    # The planner is loaded only by drivers that plan.
    from rlplacement.client import plain_ray

    _require_name(name)
    parsed = read_spec(spec, name)
    level_names = read_names("levels", levels)
    ray_state.require_ray()
    plain_ray.reserve(name, parsed, level_names)
    return Placement(wait_for_ready(name, timeout=0, min_generation=0, fail_fast=True), release_on_exit=True)


def read_spec(source: SpecSource, name: str) -> PlacementSpec:
    """Reads a manifest file, a resource as plain data, or a bare spec."""
    if isinstance(source, PlacementSpec):
        return source
    data: object = source if isinstance(source, Mapping) else _placement_in(Path(source), name)
    if isinstance(data, Mapping) and "spec" in data:
        data = data["spec"]
    # Plain Ray has no cluster object to refer to.
    return parse_spec({"clusterRef": {"name": "ray"}, **data} if isinstance(data, Mapping) else data)


def read_names(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    """Reads the names once, since a generator would be empty the second time."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names, not {names!r}")
    found = tuple(names)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{argument} must be a list of names, not {list(found)!r}")
    return found


def _placement_in(path: Path, name: str) -> object:
    reader = YamlReader(as_text=False, trim=lambda mapping: mapping, warn=warnings.warn)
    try:
        documents = [each for each in reader.read(path.read_bytes()) if isinstance(each, dict)]
    except Malformed as error:
        raise InvalidSpec(str(path), str(error)) from None
    found = [each for each in documents if each.get("kind", KIND) == KIND]
    if len(found) > 1:
        found = [each for each in found if (each.get("metadata") or {}).get("name") == name]
    if len(found) != 1:
        raise InvalidSpec(str(path), f"must hold one {KIND}, or one that is named {name!r}")
    return found[0]


def _require_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"the first argument is the placement's name, not {name!r}")


def _on_kuberay() -> bool:
    """Looks for KubeRay's variable on the head, since the driver may run outside the cluster."""
    nodes = ray_state.live_nodes()
    heads = [node_id for node_id, node in nodes.items() if HEAD_RESOURCE in node["Resources"]]
    return any(each.variables for each in probes.processes(heads, variables=[_KUBERAY_VARIABLE]).values())
