"""Finds the rack for a small new job, so that its plan need not read every node.

All pods of a worker group are alike, so no plan beats one in a single rack, and the planner would choose
the tightest rack that has room. The search there counts everything afresh, and is repeated on all nodes if
it falls short. So a count that is out of date here costs at most a tighter fit.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.clients import Clients
from rlplacement.controller.usage import Usage
from rlplacement.steering.observed import Observed
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.gpu_kinds import GpuKind
from rlplacement.topology.inventory import ROUNDING_ERROR
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import Level

# No event tells us of other people's pods, so all nodes are counted again after this long.
_RECOUNT_SECONDS = 30


class _NodeRoom(NamedTuple):
    # The node's domain at each level, and a value that sorts those along the topology.
    domains: tuple[Hashable, ...]
    order: tuple[str, ...]
    gpu_kind: GpuKind
    pods: int


@dataclass
class _Count:
    """How many pods of one shape fit on each node that has room."""

    expires: float
    changed_nodes: set[str]
    by_node: dict[str, _NodeRoom] = field(default_factory=dict)


class Racks:
    def __init__(self, clients: Clients, usage: Usage) -> None:
        self._clients, self._usage = clients, usage
        # By what the pods ask of a node.
        self._counts: dict[str, _Count] = {}

    def note_change(self, nodes: Collection[str]) -> None:
        self._counts = {key: each for key, each in self._counts.items() if time.time() < each.expires}
        for count in self._counts.values():
            count.changed_nodes.update(nodes)

    async def tightest(self, namespace: str, observed: Observed, placement: str) -> set[str]:
        """The nodes with room in the best rack for the placement. It is empty if all must be searched."""
        if (wanted := _pods_for_one_rack(observed, placement)) is None:
            return set()
        (shape, pods), nodes = wanted, self._clients.cache.nodes.within("")
        key = repr((shape.requests, shape.rules))
        if key not in self._counts:
            self._counts[key] = _Count(time.time() + _RECOUNT_SECONDS, set(nodes))
        count = self._counts[key]
        changed, count.changed_nodes = count.changed_nodes, set()
        bodies, used = [nodes[n].body for n in changed if n in nodes], list(self._usage.on_nodes(changed))
        found = await self._clients.subprocesses.in_thread(
            namespace, _room_by_node, bodies, observed.levels, used, shape
        )
        for name in changed:
            count.by_node.pop(name, None)
        count.by_node |= found
        return _tightest_rack(count.by_node, pods)


def _pods_for_one_rack(observed: Observed, placement: str) -> tuple[PodShape, int] | None:
    """A new job's pod shape and fewest pods, unless anything but their room could decide between racks."""
    spec, groups = observed.placements[placement].spec, list(observed.groups_sized_by(placement).values())
    if len(groups) != 1 or observed.just_failed or not all(pod.head for pod in observed.pods.values()):
        return None
    assert isinstance(spec, PlacementSpec)
    shape = groups[0].shape
    # Where nothing sets a pod's CPUs or memory, Ray offers those of its node.
    are_alike = shape.ray.gpus and shape.ray.cpu is not None and shape.ray.memory is not None
    spreads = spec.pools or spec.repair.spare_hosts_per or (spec.topology and spec.topology.max_hosts_per)
    selects = any(each.spread or each.node_selector for each in spec.components)
    if not are_alike or spreads or selects or spec.use_head or shape.affinity or shape.claims:
        return None
    needs = [spec.wanted_replicas(each) * each.workers * each.resources.gpu for each in spec.components]
    gpus = sum(needs) if (spec.strategy, spec.env_strategy) == ("Disaggregate", "Default") else max(needs)
    return shape, math.ceil(gpus / shape.ray.gpus - ROUNDING_ERROR)


def _room_by_node(
    nodes: Iterable[Mapping[str, Any]], levels: tuple[Level, ...], used: Iterable[NodeUse], shape: PodShape
) -> dict[str, _NodeRoom]:
    capacity = NodeCapacity(nodes, levels, used)
    return {
        name: _NodeRoom(
            tuple(capacity.domain(name, depth) for depth in range(len(levels))),
            tuple(capacity.sort_key(name)[0]),
            capacity.gpu_kinds[name],
            pods,
        )
        for name, pods in capacity.room_for(shape).items()
        if pods
    }


def _tightest_rack(by_node: Mapping[str, _NodeRoom], pods: int) -> set[str]:
    """As in a plan's cost, the room that is left in a wider domain counts before that in a narrower one."""
    alike, room = Counter(by_node.values()), Counter[tuple[int, Hashable]]()
    for each, nodes in alike.items():
        for depth_and_domain in enumerate(each.domains):
            room[depth_and_domain] += nodes * each.pods
    sized = (([room[at] for at in enumerate(each.domains)], each.order, each.domains) for each in alike)
    best = min((each for each in sized if each[0][-1] >= pods), key=lambda each: each[:2], default=None)
    found = {name: each for name, each in by_node.items() if best and each.domains == best[2]}
    return set(found) if len({each.gpu_kind for each in found.values()}) == 1 else set()
