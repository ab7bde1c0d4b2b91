"""The driver's entry points: `connect` and `reserve`."""

from collections.abc import Sequence

from rlplacement.client import probes, ray_state
from rlplacement.client.placement import Placement
from rlplacement.client.snapshot import owned_by_operator
from rlplacement.client.spec_source import SpecSource, read_spec
from rlplacement.client.waiting import wait_for_ready
from rlplacement.topology.plain_hosts import DEFAULT_LEVEL_NAMES
from rlplacement.topology.ray_state import HEAD_RESOURCE

# KubeRay sets it in every Ray container.
_KUBERAY_VARIABLE = "KUBERAY_GEN_RAY_START_CMD"


def connect(
    name: str,
    *,
    timeout: float | None = 600,
    min_generation: int = 0,
    fail_fast: bool = False,
    fallback: SpecSource | None = None,
) -> Placement:
    """Waits until the placement is Ready and its groups are really there.

    Raises `NotReady` with the operator's reason after `timeout` seconds. It waits after a refusal too,
    since nodes may still join, unless `fail_fast` is set. If the cluster is not KubeRay's, there is no
    operator to wait for, and a `fallback` spec is reserved instead.
    """
    _require_name(name)
    ray_state.require_ray()
    if fallback is not None and not owned_by_operator(ray_state.published(name)) and not _on_kuberay():
        return reserve(name, fallback)
    return Placement(wait_for_ready(name, timeout, min_generation, fail_fast))


def reserve(name: str, spec: SpecSource, *, levels: Sequence[str] = DEFAULT_LEVEL_NAMES) -> Placement:
    """Plans from the nodes' Ray labels and reserves the groups, with no operator. They stay until released.

    Call it again to edit or repair the placement. It keeps as many of the existing groups as it can.
    """
    # The planner is loaded only by drivers that plan.
    from rlplacement.client import plain_ray

    _require_name(name)
    parsed = read_spec(spec, name)
    ray_state.require_ray()
    plain_ray.reserve(name, parsed, levels)
    return Placement(wait_for_ready(name, timeout=0, min_generation=0, fail_fast=True), release_on_exit=True)


def _require_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"the first argument is the placement's name, not {name!r}")


def _on_kuberay() -> bool:
    """Looks for KubeRay's variable on the head, since the driver may run outside the cluster."""
    nodes = ray_state.live_nodes()
    heads = [node_id for node_id, node in nodes.items() if HEAD_RESOURCE in node["Resources"]]
    return any(each.variables for each in probes.processes(heads, variables=[_KUBERAY_VARIABLE]).values())
