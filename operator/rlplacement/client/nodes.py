"""The Ray nodes of a cluster, with their ranks and domains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.published import PublishedNode


@dataclass(frozen=True)
class Node:
    """A Ray node."""

    # The head is 0; the others follow the topology.
    rank: int
    host: str
    node_id: str
    address: str
    # By level, wide to narrow, down to `host`; None where it is unknown.
    domains: Mapping[str, str | None] = field(hash=False)
    # The numbers of all the node's GPUs, counted across the cluster in the order of node ranks.
    gpu_ranks: range
    is_head: bool
    # Selects this node, and also its replacement if that will carry the same label.
    label_selector: Mapping[str, str] = field(hash=False, repr=False)


def rank_nodes(published: Sequence[PublishedNode], levels: Sequence[str]) -> tuple[Node, ...]:
    nodes = []
    gpus_before = 0
    for rank, node in enumerate(published):
        domains = {**dict(zip(levels, node.domains, strict=False)), HOST_LEVEL: node.name}
        gpu_ranks = range(gpus_before, gpus_before + node.gpus)
        gpus_before = gpu_ranks.stop
        pin = dict([node.pin])
        nodes.append(
            Node(rank, node.name, node.ray_node_id, node.address, domains, gpu_ranks, node.head, pin)
        )
    return tuple(nodes)
