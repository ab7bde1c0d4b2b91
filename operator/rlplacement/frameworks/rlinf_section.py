"""Writes the `cluster` section of RLinf's config for a placement, and checks the rest of the config."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlplacement.api.names import HOST_LEVEL
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement
from rlplacement.frameworks.rlinf_groups import ALL_GPUS, ALL_NODES, NodeGroups
from rlplacement.frameworks.rlinf_ranks import Numbering, choose_numbering, rank_map
from rlplacement.frameworks.segments import is_split, remedy, spec_of

NODE_RANK_VARIABLE = "RLINF_NODE_RANK"

logger = logging.getLogger("rlplacement")


@dataclass(frozen=True)
class Settings:
    """What RLinf's config says that matters to a placement."""

    groups: NodeGroups
    # By component. Only configs for `ModelParallelComponentPlacement` have these.
    tensor_parallel: Mapping[str, int]
    auto_scheduler: bool = False


class Section(NamedTuple):
    fields: dict[str, Any]
    # In the order of the node ranks that `fields` uses.
    nodes: Sequence[Node]


def section_for(
    placement: Placement,
    ranked: Sequence[Node] | None,
    settings: Settings,
    *,
    by_node_group: bool,
    may_renumber: bool,
) -> Section:
    """`ranked` has the nodes in the order of their RLINF_NODE_RANK, if they all have one."""
    groups = settings.groups
    parts = _join_parts(placement, groups)
    labels = _moving_groups(placement, groups, parts, by_node_group)
    staying = [label for label in groups.by_label if all(label not in each for each in labels.values())]
    if staying and not ranked:
        raise PlacementError(
            f"node group {staying[0]} names nodes by their {NODE_RANK_VARIABLE}, which must run from 0 to "
            f"{len(placement.nodes) - 1} on the Ray nodes. Set it, or give the group's components "
            "a nodeSelector"
        )
    may_renumber = may_renumber and not staying
    # RLinf's auto scheduler needs the components in the order of the pool, from GPU 0.
    own_order = None if settings.auto_scheduler and may_renumber else ranked
    numbering = choose_numbering(placement, own_order, may_renumber=may_renumber)
    _check(placement, numbering, settings, parts)

    hosts = _hosts_of_groups(placement, numbering, groups, parts, labels)
    # A placement on hardware counts devices, such as robots, and so stays as it is written.
    placements = {name: each for name, each in groups.placements.items() if groups.is_on_hardware(name)}
    for name in parts:
        if name not in placements:
            # The model-parallel placement reads every range as the whole cluster's, whatever its node group.
            named = [] if settings.tensor_parallel else labels[name]
            within = [numbering.nodes[rank] for label in named for rank in hosts[label]]
            placements[name] = _placement(numbering, parts[name], named, within, groups)
    node_groups = [
        groups.moved(label, hosts[label]) if label in hosts else groups.by_label[label]
        for label in dict.fromkeys([*groups.by_label, *hosts])
    ]
    fields = {"num_nodes": len(numbering.nodes), "node_groups": node_groups}
    return Section(fields | {"component_placement": placements}, numbering.nodes)


def _moving_groups(
    placement: Placement, groups: NodeGroups, parts: Mapping[str, Sequence[str]], by_node_group: bool
) -> dict[str, list[str]]:
    """For each of RLinf's components, the labels of the node groups that move to its hosts."""
    labels = {}
    for name in parts:
        component, named = placement[name], groups.labels_of(name)
        if groups.is_on_hardware(name) and not spec_of(placement, name).node_selector:
            named = []
        elif by_node_group and not named and component.pool and spec_of(placement, name).resources.gpu:
            named = [_pool_label(component.pool)]
        labels[name] = named
    return labels


def _hosts_of_groups(
    placement: Placement,
    numbering: Numbering,
    groups: NodeGroups,
    parts: Mapping[str, Sequence[str]],
    labels: Mapping[str, Sequence[str]],
) -> dict[str, list[int]]:
    """The node ranks of each group that moves, and of a new group for each pool."""
    node_rank = {node: rank for rank, node in enumerate(numbering.nodes)}
    used: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for name, its_parts in parts.items():
        for part in its_parts:
            ranks = {node_rank[each.node] for each in numbering.processes[part]}
            if labels[name]:
                used[tuple(labels[name])] |= ranks
            if (pool := placement[part].pool) and _pool_label(pool) not in groups.by_label:
                used[(_pool_label(pool),)] |= ranks
    return groups.hosts_by_label(used)


def _pool_label(pool: str) -> str:
    return f"{pool}_pool" if pool in (ALL_GPUS, ALL_NODES) else pool


def _join_parts(placement: Placement, groups: NodeGroups) -> dict[str, list[str]]:
    """The placement's components that make up each of RLinf's.

    A component's workers are all of one size, so `rlplacement import` writes the rest as `env-2` and so on.
    """
    parts: dict[str, list[str]] = {}
    imported = placement.spec.strategy == "Manual"
    for name in placement:
        match = re.fullmatch(r"(.+)-(\d+)", name)
        follows = match and match[1] in parts and int(match[2]) == len(parts[match[1]]) + 1
        joins = follows and imported and name not in groups.placements
        parts.setdefault(match[1] if match and joins else name, []).append(name)
    return parts


def _placement(
    numbering: Numbering,
    parts: Sequence[str],
    labels: Sequence[str],
    within: Sequence[Node],
    groups: NodeGroups,
) -> Any:
    on_gpus = bool(numbering.processes[parts[0]][0].gpu_ids)
    # A group's resources are its GPUs if it has any, and otherwise its nodes.
    counts_gpus = any(node.gpu_ranks for node in within) and not groups.has("ignore_hardware", labels)
    if labels and on_gpus != counts_gpus:
        if groups.has("env_configs", labels):
            raise PlacementError(
                f"{parts[0]} has {'' if on_gpus else 'no '}GPUs in the placement: to keep its `env_configs`, "
                f"set `ignore_hardware: {str(not on_gpus).lower()}` on node group {','.join(labels)}"
            )
        labels, within = [], []
    text = rank_map(sorted(ranks for part in parts for ranks in numbering.ranks(part, within)))
    if on_gpus and not labels:
        return text
    return {"node_group": ",".join(labels) or ALL_NODES, "placement": text}


def _check(
    placement: Placement, numbering: Numbering, settings: Settings, parts: Mapping[str, Sequence[str]]
) -> None:
    groups = settings.groups
    for name in groups.placements:
        if name not in parts and not groups.is_on_hardware(name):
            logger.warning(
                "RLinf's config places %s: add a component of that name to %s", name, placement.name
            )
    for name, component in placement.items():
        if [each.node for each in numbering.in_rlinf_order(name)] != [worker.node for worker in component]:
            logger.warning(
                "RLinf numbers the ranks of %s not as planned; required constraints still hold", name
            )
    if settings.tensor_parallel and (gaps := numbering.with_gaps()):
        per_host = len(numbering.processes[gaps[0]][0].node.gpu_ranks)
        raise PlacementError(
            f"RLinf's model-parallel placement needs one unbroken range of GPUs for {gaps[0]}, and the plan "
            f"leaves a gap: use `strategy: Manual` with one pool of `gpusPerHost: {per_host}`, and ranges "
            "that leave none of its GPUs out"
        )
    for wanted in numbering.spec.components:
        size = settings.tensor_parallel.get(wanted.name, 1)
        gpus = [(node, gpu) for node, ids in numbering.in_rlinf_order(wanted.name) for gpu in ids]
        nodes = [node for node, _ in dict.fromkeys(gpus)]
        if len(nodes) % size:
            raise PlacementError(
                f"RLinf's tensor-parallel size for {wanted.name} is {size}, and the placement gives it "
                f"{len(nodes)} GPUs: give it a multiple of {size}"
            )
        if nodes and size <= len(nodes[0].gpu_ranks) and is_split(nodes, size, HOST_LEVEL):
            raise PlacementError(
                f"the plan splits a tensor-parallel group of {wanted.name} over hosts: "
                f"{remedy(wanted, size, HOST_LEVEL)}"
            )
