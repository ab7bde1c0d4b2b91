"""RLinf: the `cluster` section of its config, written from a placement.

RLinf uses no placement groups and asks Ray for no GPUs. It finds a node by its node rank, and numbers a
component's processes along those.
"""

import contextlib
import importlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from rlplacement.client import probes
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement
from rlplacement.frameworks.patching import Function, replaces
from rlplacement.frameworks.rlinf_groups import NodeGroups
from rlplacement.frameworks.rlinf_ranks import rank_map as rank_map
from rlplacement.frameworks.rlinf_section import NODE_RANK_VARIABLE, Settings, section_for

_TENSOR_PARALLEL_SIZES = {
    "actor": "actor.model.tensor_model_parallel_size",
    "critic": "critic.model.tensor_model_parallel_size",
    "inference": "inference.model.tensor_model_parallel_size",
    "rollout": "rollout.tensor_parallel_size",
}
# By Ray node id, once this process has given RLinf node ranks in place of the nodes' own.
_node_ranks: dict[str, int] = {}


def configure(
    config: Any, name: str, *, address: str = "auto", timeout: float | None = 600, by_node_group: bool = False
) -> None:
    """Writes the placement into RLinf's config. Call it before `Cluster` or `validate_cfg`, in their process.

    Where the nodes' own ranks would break a range of GPUs, RLinf is given node ranks that follow the plan.
    """
    from omegaconf import open_dict

    with _connected(address):
        placement = connect(name, timeout=timeout)
        ranked = _in_rank_order(_own_ranks(placement))
        section = section_for(
            placement, ranked, settings_of(config), by_node_group=by_node_group, may_renumber=True
        )
    with open_dict(config.cluster):
        for key, value in section.fields.items():
            config.cluster[key] = value
    if section.nodes != ranked or _node_ranks:
        _renumber_nodes(section.nodes)


def cluster_config(
    name: str, *, address: str = "auto", timeout: float | None = 600, by_node_group: bool = False
) -> dict[str, Any]:
    """`num_nodes`, `node_groups` and `component_placement`, for the nodes' own RLINF_NODE_RANK."""
    with _connected(address):
        placement = connect(name, timeout=timeout)
        ranks = _own_ranks(placement)
        if ranked := _in_rank_order(ranks):
            return config_for(placement, ranked, by_node_group=by_node_group)
    seen = ", ".join(f"{node.host}={rank or 'unset'}" for node, rank in list(ranks.items())[:8])
    raise PlacementError(
        f"RLinf needs {NODE_RANK_VARIABLE} to run from 0 to {len(ranks) - 1} on the Ray nodes, the head "
        f"included, and they have {seen}. Set it before `ray start`, or steer the pods with the "
        f"annotation `rlplacement.io/node-rank-variable: {NODE_RANK_VARIABLE}`"
    )


def config_for(placement: Placement, nodes: Sequence[Node], *, by_node_group: bool = False) -> dict[str, Any]:
    """The config for these nodes, which are in the order of their RLINF_NODE_RANK."""
    settings = Settings(NodeGroups({}), tensor_parallel={})
    return section_for(placement, nodes, settings, by_node_group=by_node_group, may_renumber=False).fields


def settings_of(config: Any) -> Settings:
    from omegaconf import OmegaConf

    cluster: Any = OmegaConf.to_container(config.cluster, resolve=True)
    sizes = {name: OmegaConf.select(config, path) for name, path in _TENSOR_PARALLEL_SIZES.items()}
    # Embodied configs give their rollout no such size, and use a placement that allows gaps.
    tensor_parallel = {name: size for name, size in sizes.items() if size and sizes["rollout"]}
    return Settings(NodeGroups(cluster), tensor_parallel, bool(cluster.get("auto_scheduler")))


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Leaves Ray unconnected if it was, because RLinf insists on connecting by itself."""
    if ray.is_initialized():
        yield
        return
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def _own_ranks(placement: Placement) -> dict[Node, str | None]:
    if len(placement.nodes) == 1:
        return {placement.nodes[0]: "0"}
    found = probes.processes([node.node_id for node in placement.nodes], variables=[NODE_RANK_VARIABLE])
    return {node: found[node.node_id].variables.get(NODE_RANK_VARIABLE) for node in placement.nodes}


def _in_rank_order(ranks: dict[Node, str | None]) -> list[Node] | None:
    if set(ranks.values()) != {str(rank) for rank in range(len(ranks))}:
        return None
    return sorted(ranks, key=lambda node: int(ranks[node] or 0))


def _renumber_nodes(nodes: Sequence[Node]) -> None:
    """RLinf learns each node's rank from an actor that it starts there, so this sets it for that actor."""
    _node_ranks.clear()
    _node_ranks.update({node.node_id: rank for rank, node in enumerate(nodes)})

    @replaces(importlib.import_module("rlinf.scheduler.cluster.node")._RemoteNodeProbe, "options")
    def with_rank(original: Function, **options: Any) -> Any:
        # A node that is newer than the plan gets a rank past `num_nodes`, and RLinf leaves it out.
        rank = _node_ranks.setdefault(options["scheduling_strategy"].node_id, len(_node_ranks))
        return original(**options, runtime_env={"env_vars": {NODE_RANK_VARIABLE: str(rank)}})
