"""What each node has left for new pods, once all that is bound or promised there has been counted."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from rlplacement.api.spelling import natural_order
from rlplacement.api.summary import closest_domain
from rlplacement.topology.gpu_kinds import GpuKind, gpu_kind_of_node
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import RACK_LEVEL, Level, domains_of, once_for_each_rack
from rlplacement.topology.pods import ONE_PER_NODE, Amounts, amounts_of, pods_that_fit, short_of

_ZERO, _ONE = Decimal(0), Decimal(1)
_MAX_PODS_PER_NODE = 10_000

# A node's name, and what one pod takes from that node.
NodeUse = tuple[str, Amounts]


class Domain(NamedTuple):
    """The nodes that share a domain with this node at this depth. At depth -1 those are all nodes."""

    depth: int
    node: str


EVERYWHERE = Domain(-1, "")


@dataclass
class _Room:
    """How many pods of one shape fit. It keeps the shape, so that the shape's id is not reused."""

    shape: PodShape
    on_node: dict[str, int]
    # By depth and then by `NodeCapacity.domain`. A depth is added when it is first asked for.
    in_domain: dict[int, Counter[Hashable]] = field(default_factory=dict)
    by_gpu_kind: Counter[GpuKind] | None = None
    # This is forgotten whenever resources are taken.
    description: str | None = None


class NodeCapacity:
    """A running account of free resources, which a search changes as it tries pods on nodes.

    A `depth` is a level's position, from 0 for the widest to `node_depth` for the node itself.
    """

    def __init__(
        self,
        nodes: Iterable[Mapping[str, Any]],
        levels: Sequence[Level],
        used: Iterable[NodeUse] = (),
        avoided: Collection[str] = (),
    ) -> None:
        """`avoided` names the nodes on which the scheduler has just refused a pod."""
        self.nodes = {node["metadata"]["name"]: node for node in nodes}
        self.levels, self.node_depth, self._avoided = levels, len(levels), avoided
        self.level_names = tuple(level.name for level in levels)
        self.domains = once_for_each_rack(
            domains_of, {name: self.labels(name) for name in self.nodes}, levels
        )
        self._domain_order = {each: list(map(natural_order, each)) for each in set(self.domains.values())}
        # Amounts may go below zero here, so that whatever was taken can be given back exactly.
        self._free = {name: self.allocatable(name) for name in self.nodes}
        # The key is the shape's id.
        self._rooms: dict[int, _Room] = {}
        self._members: dict[int, dict[Hashable, list[str]]] = {}
        self._unlabelled: dict[int, list[str]] = {}
        self._parts: dict[tuple[int, Hashable, int], list[Domain]] = {}
        for node, amounts in used:
            self.take(node, amounts)

    def labels(self, node: str) -> Mapping[str, str]:
        return self.nodes[node]["metadata"].get("labels") or {}

    def allocatable(self, node: str) -> dict[str, Decimal]:
        return amounts_of((self.nodes[node].get("status") or {}).get("allocatable"))

    def sort_key(self, node: str) -> tuple[list[str], str]:
        """Sorts nodes along the topology, so that those of one domain are next to each other."""
        return self._domain_order[self.domains[node]], natural_order(node)

    @cached_property
    def sorted_nodes(self) -> list[str]:
        return sorted(self.nodes, key=self.sort_key)

    @cached_property
    def gpu_kinds(self) -> dict[str, GpuKind]:
        return {name: gpu_kind_of_node(node) for name, node in self.nodes.items()}

    @cached_property
    def _domain_keys(self) -> dict[str, tuple[Hashable, ...]]:
        depths = range(self.node_depth + 1)
        return {
            name: tuple(closest_domain(name, domains, depth) for depth in depths)
            for name, domains in self.domains.items()
        }

    def domain(self, node: str, depth: int) -> Hashable:
        """A value that two nodes share only if they are known to be in one domain at this depth."""
        return self._domain_keys[node][depth] if depth >= 0 else None

    def nodes_in(self, domain: Domain) -> list[str]:
        depth = domain.depth
        if depth not in self._members:
            parts = self.split_by_domain(self.sorted_nodes, depth) if depth >= 0 else [self.sorted_nodes]
            self._members[depth] = {self.domain(nodes[0], depth): nodes for nodes in parts if nodes}
        return self._members[depth].get(self.domain(domain.node, depth), [])

    def parts_of(self, domain: Domain, depth: int) -> list[Domain]:
        """Splits a domain into those at this depth, in the order of the topology."""
        key = domain.depth, self.domain(domain.node, domain.depth), depth
        if key not in self._parts:
            self._parts[key] = [
                Domain(depth, nodes[0]) for nodes in self.split_by_domain(self.nodes_in(domain), depth)
            ]
        return self._parts[key]

    def is_labelled(self, node: str, depth: int) -> bool:
        return depth == self.node_depth or self.domains[node][depth] is not None

    def unlabelled_nodes(self, depth: int) -> list[str]:
        if depth not in self._unlabelled:
            self._unlabelled[depth] = [node for node in self.nodes if not self.is_labelled(node, depth)]
        return self._unlabelled[depth]

    def lacks_rack(self, node: str) -> bool:
        """Whether a pod's replica would stand in for the node's rack."""
        levels = self.level_names
        return RACK_LEVEL in levels and not self.is_labelled(node, levels.index(RACK_LEVEL))

    def split_by_domain(self, nodes: Iterable[str], depth: int) -> list[list[str]]:
        parts: dict[Hashable, list[str]] = {}
        for node in nodes:
            parts.setdefault(self._domain_keys[node][depth], []).append(node)
        return list(parts.values())

    def closeness(self, node: str, other: str | None) -> int:
        """The number of depths at which the two nodes share a domain."""
        theirs = self._domain_keys.get(other or "", ())
        return sum(mine == same for mine, same in zip(self._domain_keys[node], theirs, strict=False))

    def take(self, node: str, amounts: Amounts, times: int = 1) -> None:
        if (free := self._free.get(node)) is None:
            return
        for name, amount in amounts.items():
            if name in free or name.startswith(ONE_PER_NODE):
                free[name] = free.get(name, _ONE) - amount * times
        for room in self._rooms.values():
            room.description = None
            if node in room.on_node:
                change = self._count(room.shape, node) - room.on_node[node]
                room.on_node[node] += change
                for depth, sums in room.in_domain.items():
                    sums[self.domain(node, depth)] += change
                if room.by_gpu_kind is not None:
                    room.by_gpu_kind[self.gpu_kinds[node]] += change

    def give_back(self, node: str, amounts: Amounts, times: int = 1) -> None:
        self.take(node, amounts, -times)

    def free(self, node: str) -> dict[str, Decimal]:
        return {name: max(_ZERO, amount) for name, amount in self._free[node].items()}

    def overdrawn(self) -> dict[tuple[str, str], Decimal]:
        """By node and resource, how much more has been taken than there is."""
        return {(node, name): -n for node, free in self._free.items() for name, n in free.items() if n < 0}

    def room_for(self, shape: PodShape) -> Mapping[str, int]:
        """How many such pods fit on each node that admits them. The mapping follows later changes."""
        if id(shape) not in self._rooms:
            admitting = (
                node
                for node in self.sorted_nodes
                if node not in self._avoided and not shape.rules.rejects(self.nodes[node])
            )
            self._rooms[id(shape)] = _Room(shape, {node: self._count(shape, node) for node in admitting})
        return self._rooms[id(shape)].on_node

    def room_in_domains(self, shape: PodShape, depth: int) -> Counter[Hashable]:
        """Sums `room_for` by `domain`. The mapping follows later changes."""
        on_node, known = self.room_for(shape), self._rooms[id(shape)].in_domain
        if depth not in known:
            known[depth] = Counter()
            for node, pods in on_node.items():
                known[depth][self.domain(node, depth)] += pods
        return known[depth]

    def room_by_gpu_kind(self, shape: PodShape) -> Counter[GpuKind]:
        """Sums `room_for` by the nodes' kind of GPU. The mapping follows later changes."""
        on_node, room = self.room_for(shape), self._rooms[id(shape)]
        if room.by_gpu_kind is None:
            room.by_gpu_kind = Counter()
            for node, pods in on_node.items():
                room.by_gpu_kind[self.gpu_kinds[node]] += pods
        return room.by_gpu_kind

    def nodes_without_room(self, *shapes: PodShape) -> Counter[str]:
        """Counts the nodes that can take none of these pods, by what stops the first of them."""
        rooms = [self.room_for(shape) for shape in shapes]
        full = (node for node in self.sorted_nodes if not any(room.get(node) for room in rooms))
        return Counter(self._why_no_room(shapes[0], node) for node in full)

    def describe_nodes_without_room(self, shape: PodShape) -> str:
        """Words with which to end a refusal, or nothing if every node has room."""
        self.room_for(shape)
        if (room := self._rooms[id(shape)]).description is None:
            causes = ", ".join(f"{n} {cause}" for cause, n in sorted(self.nodes_without_room(shape).items()))
            room.description = f"; nodes left out: {causes}" if causes else ""
        return room.description

    def _why_no_room(self, shape: PodShape, node: str) -> str:
        if cause := shape.rules.rejects(self.nodes[node]):
            return cause
        if resource := short_of(shape.requests, self.allocatable(node)):
            # Such a node must not look like one that would have room once others have left it.
            return f"too small in {resource}"
        resource = short_of(shape.requests, self._free[node])
        return f"short of {resource}" if resource else "just refused by the scheduler"

    def _count(self, shape: PodShape, node: str) -> int:
        return pods_that_fit(shape.requests, self._free[node], _MAX_PODS_PER_NODE)
