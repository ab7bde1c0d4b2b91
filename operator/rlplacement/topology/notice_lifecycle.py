"""When a notice begins and when it ends."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlplacement.api.quantity import parse_quantity
from rlplacement.topology.node_rules import NodeRules
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.topology.notices import Notice, NoticeTable
from rlplacement.topology.objects import Node, Pod
from rlplacement.topology.risk import (
    AVOIDED_BY_PLACEMENT,
    Signal,
    Strength,
    end_of_node,
    signals_of,
    strength_of,
)


@dataclass(frozen=True, kw_only=True)
class ClusterOnNodes:
    """One RayCluster's pods, and the nodes of the whole Kubernetes cluster."""

    now: float
    nodes: Mapping[str, Node]
    pods: Sequence[Pod]
    # By the name of each of the cluster's placements, the nodes that its annotation names.
    avoided_nodes: Mapping[str, Collection[str]]
    # After this long, an eviction that has not been carried out counts as abandoned.
    eviction_seconds: float
    gpu_resources: Sequence[str]

    @cached_property
    def pods_on(self) -> dict[str, list[Pod]]:
        found = defaultdict(list)
        for pod in self.pods:
            if pod.node and pod.node in self.nodes:
                found[pod.node].append(pod)
        return dict(found)

    def signals_on(self, name: str) -> list[Signal]:
        """A taint counts unless each of the cluster's pods on the node was meant to tolerate it."""
        node = self.nodes[name].body
        pods = self.pods_on.get(name, ())
        if not (signals := signals_of(node) or self._vanished_gpus(node, pods)):
            return []
        rules = [NodeRules(tolerations=pod.tolerations) for pod in pods] or [NodeRules()]
        return [signal for signal in signals if any(each.is_threatened_by(signal) for each in rules)]

    @cached_property
    def _requested_gpus(self) -> list[str]:
        requested = set[str]().union(*(pod.requests for pod in self.pods))
        return sorted(name for name in requested if is_gpu_resource(name, self.gpu_resources))

    def _vanished_gpus(self, node: Mapping[str, Any], pods: Sequence[Pod]) -> list[Signal]:
        """A device plugin that restarts without a GPU lowers `capacity` too. Only the pods then show it."""
        found = []
        for name in self._requested_gpus:
            if amount := node["status"]["allocatable"].get(name):
                left = parse_quantity(amount)
                given = sum(pod.requests.get(name, 0) for pod in pods if not pod.ended)
                # With none left, the pods may have theirs from a DRA driver.
                if 0 < left < given:
                    found.append(Signal(f"missing {given - left} of {given} GPUs", missing_gpus=True))
        return found


def next_notices(table: NoticeTable, cluster: ClusterOnNodes, blip_seconds: float) -> NoticeTable:
    """A node's notice keeps its date for as long as any signal lasts, unless a stronger one comes.

    It also outlasts the pods on its node, so that a new pod there does not start it afresh.
    """
    old = {each.node: each for each in table.notices if not each.placement and not each.pod}
    notices, missing_since = [*_for_evicted_pods(table, cluster), *_for_avoided_nodes(table, cluster)], {}
    for name in {*cluster.pods_on, *old} & cluster.nodes.keys():
        if not (signals := cluster.signals_on(name)):
            continue
        last, since = old.get(name), table.gpus_missing_since.get(name, cluster.now)
        if not last and all(each.missing_gpus for each in signals) and cluster.now < since + blip_seconds:
            missing_since[name] = since
            continue
        ends_at = end_of_node(signals, cluster.nodes[name].labels, cluster.now)
        new = Notice(name, signals[0].cause, cluster.now, strength=strength_of(signals), ends_at=ends_at)
        if last and new.strength <= last.strength:
            new = new._replace(since=last.since)
        if last and new.strength == last.strength == Strength.COUNTDOWN:
            new = new._replace(ends_at=min(ends_at, last.ends_at))
        notices.append(new)
    return NoticeTable(tuple(sorted(notices)), missing_since)


def _for_evicted_pods(table: NoticeTable, cluster: ClusterOnNodes) -> Iterator[Notice]:
    """Only the webhook starts these. Nothing says when an evictor gives up, except a change to the node."""
    bound = {(pod.node, pod.name) for pod in cluster.pods}
    for notice in table.notices:
        node = cluster.nodes.get(notice.node)
        if node is None or (notice.node, notice.pod) not in bound:
            continue
        is_same = node.version < notice.node_version or strength_of(signals_of(node.body)) == notice.strength
        if is_same and cluster.now < notice.since + cluster.eviction_seconds:
            yield notice


def _for_avoided_nodes(table: NoticeTable, cluster: ClusterOnNodes) -> Iterator[Notice]:
    old = {(each.node, each.placement): each for each in table.notices}
    for placement, nodes in cluster.avoided_nodes.items():
        for name in cluster.pods_on.keys() & nodes:
            yield old.get((name, placement)) or Notice(name, AVOIDED_BY_PLACEMENT, cluster.now, placement)
