"""Keeps a cluster that was planned under 0.1 on the label keys of 0.1, so that an upgrade rebuilds nothing.

The present keys put some nodes in other domains, and their healthy groups would count as misplaced. Nothing
is stored for this: a plan's own domains show which keys it was made with, and later plans on the same
cluster are made with those too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice

from rlplacement.api.plan import PlannedHost
from rlplacement.topology.levels import DEFAULT_LEVELS, PLACEHOLDERS, RACK_LEVEL, Level, domains_of
from rlplacement.topology.objects import Node

# By level, the default keys that 0.1 did not have there.
_ADDED_KEYS = {
    "block": {"network.topology.nvidia.com/spine"},
    RACK_LEVEL: {
        "network.topology.nvidia.com/accelerator",
        "network.topology.nvidia.com/leaf",
        "topology.k8s.aws/network-node-layer-4",
        "topology.nebius.com/tier-1",
    },
}
_ALL_ADDED_KEYS = frozenset().union(*_ADDED_KEYS.values())
_VOTING_HOSTS = 32


def levels_in_force(
    installed: tuple[Level, ...], planned: Iterable[PlannedHost], nodes: Mapping[str, Node]
) -> tuple[Level, ...]:
    """The levels for a cluster whose stored plans have these hosts."""
    older = levels_of_0_1(installed)
    pairs = (
        (host.domains[-1], nodes[host.node].labels) for host in planned if host.node in nodes and host.domains
    )
    # The hosts vote, so that one node which has been relabelled since decides nothing.
    votes_for_older = 0
    for stored, labels in islice((pair for pair in pairs if _may_differ(pair[1])), _VOTING_HOSTS):
        now, then = domains_of(labels, installed)[-1], domains_of(labels, older)[-1]
        if now != then:
            # Where 0.1 found no label, the plan has no domain or a stand-in, such as a KubeRay replica.
            votes_for_older += 1 if stored != now and then in (None, stored) else -1
    return older if votes_for_older > 0 else installed


def _may_differ(labels: Mapping[str, str]) -> bool:
    return not (_ALL_ADDED_KEYS.isdisjoint(labels) and PLACEHOLDERS.isdisjoint(labels.values()))


def levels_of_0_1(installed: tuple[Level, ...]) -> tuple[Level, ...]:
    added = _ADDED_KEYS if installed == DEFAULT_LEVELS else {}
    return tuple(
        replace(
            level,
            node_labels=tuple(key for key in level.node_labels if key not in added.get(level.name, ())),
            placeholders=frozenset(),
        )
        for level in installed
    )
