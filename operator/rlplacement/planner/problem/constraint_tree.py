"""Nests the same-domain constraints into a tree whose leaves are units, and finds its identical nodes.

In the searches, "node" always means a node of this tree, never a Kubernetes or Ray node.

Required constraints always nest, because two that share a unit lie together in a domain of the wider level.
An optional one may overlap another only in part. It is then listed as `crossing`, and its node merely keeps
its units close.

Most nodes are uniform: they hold units of one type under evenly nested segments. For those only the number
of units on each host matters, which is what keeps the search small.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np

from rlplacement.planner.inputs.bulk import as_array, select
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.overlaps import lowest_connected
from rlplacement.planner.problem.rules import UnitType
from rlplacement.planner.problem.units import SameDomain, Units


class SegmentRule(NamedTuple):
    """Each `size` consecutive units of a uniform node must, or should, share a domain at these depths."""

    size: int
    required: int
    preferred: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class NodeShape:
    """What identical nodes have in common. Equal shapes are the same object."""

    # The number of units in the node, and how much of the job's main resource they need.
    size: int
    amount: int
    # The depths at which the node must, and should, lie in one domain.
    required: int = 0
    preferred: tuple[int, ...] = ()
    # The number of replicas that consist of exactly this node's units.
    replicas: int = 0
    # Only a uniform node has a unit type, and segments, which run from small to large.
    unit_type: UnitType | None = None
    segments: tuple[SegmentRule, ...] = ()
    # The shape of all the children of a uniform node.
    child: "NodeShape | None" = None
    # Whether the node should span as few domains as it can, which a segment of a uniform node cannot say.
    compact: bool = False

    def required_runs(self) -> list[tuple[int, int]]:
        """Lists how many consecutive units must share a domain, and at which depth, from large to small."""
        rules = [
            (self.size, self.required),
            *((each.size, each.required) for each in reversed(self.segments)),
        ]
        return [(size, depth) for size, depth in rules if depth]

    def multiples(self, tree: DomainTree, kept: int = 0) -> list[int]:
        """For each depth, gives the number of which a domain must hold a multiple to split no segment.

        It counts the required segments, and the `kept` smallest preferred ones.
        """
        required = [(each.size, each.required) for each in self.segments]
        preferred = [(each.size, depth) for each in self.segments for depth in each.preferred]
        rules = [(size, depth) for size, depth in required + preferred[:kept] if depth]
        depths = range(tree.host_depth + 1)
        return [max((size for size, depth in rules if depth >= wider), default=1) for wider in depths]


class ConstraintNode(NamedTuple):
    """A same-domain constraint with the nodes inside it, grouped by shape, or a single unit."""

    shape: NodeShape
    # All nodes of one shape list their units in corresponding order.
    units: Sequence[int]
    # A uniform node does not list its children, since its shape implies them and few searches need them.
    listed_children: "dict[NodeShape, list[ConstraintNode]] | None" = None

    @property
    def children(self) -> "dict[NodeShape, list[ConstraintNode]]":
        if child := self.shape.child:
            starts = range(0, len(self.units), child.size)
            return {child: [ConstraintNode(child, self.units[at : at + child.size]) for at in starts]}
        return self.listed_children or {}

    def walk(self) -> "Iterator[tuple[NodeShape, list[ConstraintNode]]]":
        """Yields the nodes below this one by shape, without entering uniform nodes."""
        for shape, nodes in self.children.items():
            yield shape, nodes
            if shape.unit_type is None:
                for node in nodes:
                    yield from node.walk()

    def only(self, wanted: "Callable[[ConstraintNode], bool]") -> "ConstraintNode":
        """Returns this node with only some of its children. Its shape is still that of the whole."""
        children = {
            shape: own for shape, nodes in self.children.items() if (own := list(filter(wanted, nodes)))
        }
        return ConstraintNode(self.shape, units_of(chain.from_iterable(children.values())), children)


def units_of(nodes: Iterable[ConstraintNode]) -> Sequence[int]:
    """Lists the units of one node after another, as a range if they are consecutive."""
    parts = [node.units for node in nodes]
    starts = [each[0] for each in parts if type(each) is range or len(each) == 1]
    if parts and starts == list(accumulate(map(len, parts[:-1]), initial=parts[0][0])):
        return range(starts[0], parts[-1][-1] + 1)
    return list(chain.from_iterable(parts))


@dataclass(slots=True)
class _DraftNode:
    size: int
    required: int = 0
    preferred: tuple[int, ...] = ()
    replicas: int = 0
    compact: bool = False


class ConstraintTree:
    def __init__(self, units: Units) -> None:
        self.units = units
        # Units and draft nodes share one numbering: the units, then the root, then the other nodes.
        self._root, self._run_of = units.count, memoryview(units.run_of)
        self._drafts = {self._root: _DraftNode(units.count)}
        self._shapes: dict[object, NodeShape] = {}
        self._order: dict[NodeShape, int] = {}
        # The node of each required constraint on consecutive units, by those units.
        self._required_nodes: dict[Sequence[int], int] = {}
        self.crossing = list(units.near)
        self._parent = self._add_required()
        for constraint in sorted(units.optional, key=lambda each: len(each.units)):
            self._add_optional(constraint)
        self.root = self._freeze()

    def crossing_by_unit(self) -> list[tuple[int, ...]]:
        """Lists each unit's positions in `crossing`. Units that differ in these are not interchangeable."""
        return self.units.by_unit((unit, at) for at, each in enumerate(self.crossing) for unit in each.units)

    def _add_required(self) -> list[int]:
        """Adds a node for each set of units that must share a domain, and returns each number's parent."""
        # `tops` has the largest node around each unit so far, and `lowest` the first unit of that node.
        units = lowest = np.arange(self.units.count)
        parents, tops = np.full(len(units) + 1, self._root), units.copy()
        for depth, rows in sorted(self.units.required.items(), reverse=True):
            heads = np.flatnonzero(lowest == units)
            lowest = lowest_connected(len(units), [lowest[each] for each in rows])[lowest]
            is_new = np.bincount(lowest[heads], minlength=len(units)) > 1
            firsts, numbers, lasts = np.flatnonzero(is_new), len(parents) - 1 + is_new.cumsum(), units.copy()
            joined = heads[is_new[lowest[heads]]]
            parents[tops[joined]] = numbers[lowest[joined]]
            tops = np.where(is_new[lowest], numbers[lowest], tops)
            np.maximum.at(lasts, lowest, units)
            sizes, numbers = np.bincount(lowest)[firsts].tolist(), numbers[firsts].tolist()
            self._drafts.update(zip(numbers, map(_DraftNode, sizes, repeat(depth)), strict=True))
            for number, first, last, size in zip(
                numbers, firsts.tolist(), lasts[firsts].tolist(), sizes, strict=True
            ):
                if last - first < size:
                    self._required_nodes[range(first, last + 1)] = number
            parents = np.append(parents, np.full(len(firsts), self._root))
        return list(parents.tolist())

    def _size(self, numbers: Collection[int]) -> int:
        return sum([1 if each < self._root else self._drafts[each].size for each in numbers])

    def _path_to_root(self, number: int) -> list[int]:
        path = [number]
        while path[-1] != self._root:
            path.append(self._parent[path[-1]])
        return path

    def _common_ancestor(self, units: Sequence[int]) -> tuple[int, set[int]]:
        """Returns the smallest node that holds all these units, and the parts of it that hold some."""
        if same := self._required_nodes.get(units):
            return same, {same}
        parent, path = self._parent, self._path_to_root(units[0])
        heights = {number: height for height, number in enumerate(path)}
        arrivals: dict[int, set[int]] = {}
        climbing = set(units)
        while climbing:
            parents = {parent[each] for each in climbing}
            for reached in parents & heights.keys():
                arrived = climbing if len(parents) == 1 else {e for e in climbing if parent[e] == reached}
                arrivals.setdefault(heights[reached], set()).update(arrived)
            climbing = parents - heights.keys()
        height = max(arrivals)
        return path[height], arrivals[height] | {path[height - 1]}

    def _add_optional(self, constraint: SameDomain) -> None:
        (node, children), preferred = self._common_ancestor(constraint.units), constraint.preferred
        if preferred and any(self._drafts[each].required >= preferred for each in self._path_to_root(node)):
            return
        size = self._drafts[node].size if node in children else self._size(children)
        nests_exactly = size == len(constraint.units)
        if not nests_exactly:
            self.crossing.append(constraint)
            # Wrapping an optional node that it crosses could pile up a chain as long as the job.
            if any(each > self._root and not self._drafts[each].required for each in children):
                children = {e for e in children if e < self._root or self._drafts[e].required}
                size = self._size(children)
            if len(children) < 2:
                return
        if node == self._root or size < self._drafts[node].size:
            self._parent.append(node)
            node = len(self._parent) - 1
            self._drafts[node] = _DraftNode(size)
            for child in children:
                self._parent[child] = node
        draft = self._drafts[node]
        draft.compact |= constraint.is_replica or not nests_exactly
        if nests_exactly:
            draft.replicas += constraint.is_replica
            draft.preferred = tuple(sorted((*draft.preferred, preferred))) if preferred else draft.preferred

    def _freeze(self) -> ConstraintNode:
        parents = as_array(self._parent)
        parents[self._root] = -1
        order = np.argsort(parents, kind="stable")
        ends = np.searchsorted(parents[order], np.arange(self._root, len(parents) + 1))
        rows = np.array([ends[:-1], ends[1:], order[ends[:-1]], order[ends[1:] - 1] + 1]).T.tolist()
        children = [
            range(low, high) if high - low == j - i else order[i:j].tolist() for i, j, low, high in rows
        ]
        for unit_type in self.units.type_counts:
            self._register(unit_type, NodeShape(1, unit_type.demand[0], unit_type=unit_type))
        return self._build(self._root, children)

    def _build(self, number: int, numbers_below: Sequence[Sequence[int]]) -> ConstraintNode:
        below, types = numbers_below[number - self._root], self.units.types
        # Most nodes have only units of one type, and no node is made for each of those.
        if below[-1] < self._root and (
            self._run_of[below[0]] == self._run_of[below[-1]] or len(set(select(types, below))) == 1
        ):
            shape = self._shape_of(number, ((self._shapes[types[below[0]]], len(below)),), below)
            if shape.unit_type:
                return ConstraintNode(shape, below)
        children: dict[NodeShape, list[ConstraintNode]] = {}
        for child in below:
            if child < self._root:
                node = ConstraintNode(self._shapes[types[child]], (child,))
            else:
                node = self._build(child, numbers_below)
            children.setdefault(node.shape, []).append(node)
        if len(children) > 1:
            children = {shape: children[shape] for shape in sorted(children, key=self._order.__getitem__)}
        units = units_of(chain.from_iterable(children.values()))
        counts = tuple([(shape, len(nodes)) for shape, nodes in children.items()])
        shape = self._shape_of(number, counts, units)
        return ConstraintNode(shape, units, None if shape.unit_type else children)

    def _register(self, key: object, shape: NodeShape) -> NodeShape:
        self._shapes[key] = shape
        self._order[shape] = len(self._order)
        return shape

    def _shape_of(
        self, number: int, counts: Sequence[tuple[NodeShape, int]], units: Sequence[int]
    ) -> NodeShape:
        draft, replica_ids, first = self._drafts[number], self.units.replica_ids, counts[0][0]
        uniform = (
            number != self._root
            and len(counts) == 1
            and first.unit_type is not None
            and not first.compact
            and (not self.units.rules.spreads or len({replica_ids[unit] for unit in units}) == 1)
        )
        key = (draft.required, draft.preferred, draft.replicas, draft.compact, uniform, counts)
        if key in self._shapes:
            return self._shapes[key]
        inner = (SegmentRule(first.size, first.required, first.preferred),) if first.size > 1 else ()
        shape = NodeShape(
            size=len(units),
            amount=sum(shape.amount * copies for shape, copies in counts),
            required=draft.required,
            preferred=draft.preferred,
            replicas=draft.replicas,
            unit_type=first.unit_type if uniform else None,
            segments=first.segments + inner if uniform else (),
            child=first if uniform else None,
            compact=draft.compact,
        )
        return self._register(key, shape)
