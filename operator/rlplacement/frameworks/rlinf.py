"""RLinf: the `cluster` section of its config, written from a placement.

RLinf uses no placement groups and asks Ray for no GPUs. It finds a node by its RLINF_NODE_RANK, and
numbers a component's processes along those.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import ray

from rlplacement.api import spec
from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.ranges import format_ranges
from rlplacement.api.summary import closest_domain
from rlplacement.client import probes
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement
from rlplacement.client.worker import Worker

NODE_RANK_VARIABLE = "RLINF_NODE_RANK"
# RLinf's own groups: all accelerators, and all nodes with no regard to accelerators.
_ALL_GPUS, _ALL_NODES = "cluster", "node"

logger = logging.getLogger("rlplacement")

# The ranks of the GPUs, or the rank of the node, that one process runs on.
_Ranks = tuple[int, ...]


def configure(
    config: Any, name: str, *, address: str = "auto", timeout: float | None = 600, by_node_group: bool = False
) -> None:
    """Writes `cluster_config` into RLinf's config. Call it before `Cluster` or `validate_cfg`."""
    from omegaconf import open_dict

    section = cluster_config(name, address=address, timeout=timeout, by_node_group=by_node_group)
    with open_dict(config.cluster):
        for key, value in section.items():
            config.cluster[key] = value


def cluster_config(
    name: str, *, address: str = "auto", timeout: float | None = 600, by_node_group: bool = False
) -> dict[str, Any]:
    """`num_nodes`, `node_groups` and `component_placement`. Ray is left unconnected, as RLinf requires."""
    connected = ray.is_initialized()
    if not connected:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    try:
        placement = connect(name, timeout=timeout)
        return config_for(placement, _nodes_by_rank(placement), by_node_group=by_node_group)
    finally:
        if not connected:
            ray.shutdown()


def _nodes_by_rank(placement: Placement) -> list[Node]:
    if len(placement.nodes) == 1:
        return list(placement.nodes)
    found = probes.processes([node.node_id for node in placement.nodes], variables=[NODE_RANK_VARIABLE])
    ranks = {node: found[node.node_id].variables.get(NODE_RANK_VARIABLE) for node in placement.nodes}
    if set(ranks.values()) != {str(rank) for rank in range(len(ranks))}:
        seen = ", ".join(f"{node.host}={rank or 'unset'}" for node, rank in list(ranks.items())[:8])
        raise PlacementError(
            f"RLinf needs {NODE_RANK_VARIABLE} to run from 0 to {len(ranks) - 1} on the Ray nodes, the head "
            f"included, and they have {seen}. Set it before `ray start`, or steer the pods with the "
            f"annotation `rlplacement.io/node-rank-variable: {NODE_RANK_VARIABLE}`"
        )
    return sorted(ranks, key=lambda node: int(ranks[node] or 0))


def config_for(placement: Placement, nodes: Sequence[Node], *, by_node_group: bool = False) -> dict[str, Any]:
    """The config for these nodes, which are in the order of their RLINF_NODE_RANK."""
    node_rank = {node: rank for rank, node in enumerate(nodes)}
    pools = {name: sorted(members, key=node_rank.__getitem__) for name, members in placement.pools.items()}
    labels = {name: f"{name}_pool" if name in (_ALL_GPUS, _ALL_NODES) else name for name in pools}
    wanted = {component.name: component for component in placement.spec.components}
    placements: dict[str, Any] = {}
    ranks: Sequence[_Ranks]
    for name, component in placement.items():
        if not all(worker.group_id for worker in component):
            raise PlacementError("RLinf needs a node for each worker, which RayDefault does not give")
        if not component[0].resources.gpu:
            label, ranks = _ALL_NODES, [(node_rank[worker.node],) for worker in component if worker.node]
        elif by_node_group and component.pool:
            label, ranks = labels[component.pool], _gpu_ranks(component, pools[component.pool])
        else:
            label, ranks = _ALL_GPUS, _gpu_ranks(component, nodes)
        _check_order(component, ranks, wanted[name])
        text = rank_map(sorted(ranks))
        placements[name] = text if label == _ALL_GPUS else {"node_group": label, "placement": text}
    return {
        "num_nodes": len(nodes),
        "node_groups": [
            {"label": labels[name], "node_ranks": format_ranges(node_rank[node] for node in members)}
            for name, members in pools.items()
        ],
        "component_placement": placements,
    }


def _gpu_ranks(component: Component, nodes: Sequence[Node]) -> list[_Ranks]:
    before = dict(zip(nodes, accumulate((len(node.gpu_ranks) for node in nodes), initial=0), strict=False))
    return [_worker_gpu_ranks(worker, before) for worker in component]


def _worker_gpu_ranks(worker: Worker, gpus_before: Mapping[Node, int]) -> _Ranks:
    assert worker.node is not None
    ids = worker.gpu_ids()
    if not all(gpu.isdigit() and int(gpu) < len(worker.node.gpu_ranks) for gpu in ids):
        raise PlacementError(
            f"RLinf numbers all of a node's GPUs from 0, but Ray has only some of those on {worker.host}"
        )
    ranks = sorted(gpus_before[worker.node] + int(gpu) for gpu in ids)
    if ranks[-1] - ranks[0] >= len(ranks):
        raise PlacementError(f"RLinf needs consecutive GPUs for {worker}, and Ray gave it {', '.join(ids)}")
    return tuple(ranks)


def _check_order(component: Component, ranks: Sequence[_Ranks], wanted: spec.Component) -> None:
    """RLinf renumbers workers in node-rank order. Raises if that would break a `required` constraint."""
    renumbered = [component[at] for at in sorted(range(len(ranks)), key=ranks.__getitem__)]
    if [worker.host for worker in renumbered] == [worker.host for worker in component]:
        return
    runs = [(segment.size, segment.required) for segment in wanted.segments]
    runs.append((wanted.workers, wanted.topology.required if wanted.topology else None))
    for size, level in runs:
        starts = range(0, len(renumbered), size)
        if level and any(len({_domain(w, level) for w in renumbered[at : at + size]}) > 1 for at in starts):
            raise PlacementError(
                f"RLinf numbers ranks along {NODE_RANK_VARIABLE}, which would split a run of {size} ranks "
                f"of {component.name} over more than one {level}: number the nodes along the topology"
            )
    logger.warning(
        "RLinf numbers the ranks of %s along %s, not as planned; required constraints still hold",
        component.name,
        NODE_RANK_VARIABLE,
    )


def _domain(worker: Worker, level: str) -> object:
    wider = tuple(domain for name, domain in worker.domains.items() if name != HOST_LEVEL)
    return closest_domain(worker.host or "", wider, list(worker.domains).index(level))


def rank_map(ranks: Sequence[_Ranks]) -> str:
    """RLinf's `resources:processes` parts, for processes on these ascending resource ranks."""
    # The first and last resource, the first and last process, and how many of each go together.
    parts: list[tuple[int, int, int, int, tuple[int, int]]] = []
    process = 0
    for resources, sharers in Counter(ranks).items():
        first, first_process, shape = resources[0], process, (len(resources), sharers)
        if parts and parts[-1][1] + 1 == first and parts[-1][4] == shape:
            first, _, first_process, _, _ = parts.pop()
        process += sharers
        parts.append((first, resources[-1], first_process, process - 1, shape))
    return ",".join(
        f"{format_ranges(range(first, last + 1))}:{format_ranges(range(first_process, last_process + 1))}"
        for first, last, first_process, last_process, _ in parts
    )
