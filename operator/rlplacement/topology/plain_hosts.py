"""The hosts of a Ray cluster with no Kubernetes, where the nodes' Ray labels are the topology."""

from collections import Counter
from collections.abc import Sequence

from rlplacement.api import names
from rlplacement.topology.gpu_kinds import gpu_kind
from rlplacement.topology.levels import DEFAULT_LEVELS, Domains, Level, check_levels, domains_of
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.ray_state import RayNode

DEFAULT_LEVEL_NAMES = tuple(level.name for level in DEFAULT_LEVELS)
_RAYS_OWN = {"zone": (names.RAY_ZONE,), "rack": (names.RAY_GPU_DOMAIN,)}
_KUBERNETES = {level.name: level.node_labels for level in DEFAULT_LEVELS}


def levels_named(level_names: Sequence[str]) -> list[Level]:
    levels = [
        Level(name, (names.level_label(name), *_RAYS_OWN.get(name, ()), *_KUBERNETES.get(name, ())))
        for name in level_names
    ]
    check_levels(levels)
    return levels


def plain_hosts(nodes: Sequence[RayNode], levels: Sequence[Level]) -> list[LiveHost]:
    machines = [node.labels.get(names.HOST_ID) or node.address for node in nodes]
    on_machine = Counter(machines)
    return [
        LiveHost(
            ray=node,
            name=machine if on_machine[machine] == 1 else f"{machine}-{node.id[:8]}",
            node=machine,
            labels=node.labels,
            domains=domains,
            pin=(names.RAY_NODE_ID, node.id),
            gpu_kind=gpu_kind(node.labels, {}),
        )
        for node, machine, domains in zip(nodes, machines, _domains(nodes, levels), strict=True)
    ]


def _domains(nodes: Sequence[RayNode], levels: Sequence[Level]) -> list[Domains]:
    """The labels' own values, unless one stands for two domains, such as rack r1 of two zones."""
    paths = [domains_of(node.labels, levels) for node in nodes]
    values = [
        tuple(node.labels[key] if (key := level.key_on(node.labels)) else None for level in levels)
        for node in nodes
    ]

    def count(domains: Sequence[Domains]) -> int:
        return len({place for each in domains for place in enumerate(each)})

    return values if count(values) == count(paths) else paths
