"""Nests the same-domain constraints into a tree whose leaves are units, and finds its identical nodes.

In the searches, "node" always means a node of this tree, never a Kubernetes or Ray node. A node is a shape
and a row of units, which has the units of one child after another.

Required constraints always nest, because two that share a unit lie together in a domain of the wider level.
An optional one may overlap another only in part. It is then listed as `crossing`, and its node merely keeps
its units close.

Most nodes are uniform: they hold units of one type under evenly nested segments. For those only the number
of units on each host matters, which is what keeps the search small.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers, as_array
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.overlaps import lowest_connected
from rlplacement.planner.inputs.resources import Demand
from rlplacement.planner.problem.rules import UnitType
from rlplacement.planner.problem.units import SameDomain, Units

# By shape, a row for each node.
Nodes = dict["NodeShape", Numbers]


@dataclass(frozen=True, eq=False)
class NodeShape:
    """What identical nodes have in common. Equal shapes are the same object."""

    # The number of units in the node, and what they need in all.
    size: int
    demand: Demand
    # The depths at which the node must, and should, lie in one domain.
    required: int = 0
    preferred: tuple[int, ...] = ()
    # The number of replicas that consist of exactly this node's units.
    replicas: int = 0
    # Only a uniform node has a unit type, and segments: the shapes inside it, from small to large.
    unit_type: UnitType | None = None
    segments: "tuple[NodeShape, ...]" = ()
    # How many children of each shape the node has.
    children: "tuple[tuple[NodeShape, int], ...]" = ()
    # Whether the node should span as few domains as it can, which a segment of a uniform node cannot say.
    compact: bool = False

    @property
    def amount(self) -> int:
        """How much of the job's main resource the node needs."""
        return self.demand[0]

    def split(self, nodes: Numbers) -> Nodes:
        """Returns the children of one or more nodes of this shape."""
        found, stop = {}, 0
        for shape, copies in self.children:
            start, stop = stop, stop + copies * shape.size
            found[shape] = nodes[..., start:stop].reshape(-1, shape.size)
        return found

    def walk(self) -> "Iterator[tuple[NodeShape, int]]":
        """Counts the nodes below this one by shape, without entering uniform nodes."""
        for shape, copies in self.children:
            yield shape, copies
            if shape.unit_type is None:
                yield from ((inner, copies * count) for inner, count in shape.walk())

    def required_runs(self) -> list[tuple[int, int]]:
        """Lists how many consecutive units must share a domain, and at which depth, from large to small."""
        return [(each.size, each.required) for each in (self, *self.segments[::-1]) if each.required]

    def multiples(self, tree: DomainTree, kept: int = 0) -> list[int]:
        """For each depth, gives the number of which a domain must hold a multiple to split no segment.

        It counts the required segments, and the `kept` smallest preferred ones.
        """
        required = [(each.size, each.required) for each in self.segments]
        preferred = [(each.size, depth) for each in self.segments for depth in each.preferred]
        rules = [(size, depth) for size, depth in required + preferred[:kept] if depth]
        depths = range(tree.host_depth + 1)
        return [max((size for size, depth in rules if depth >= wider), default=1) for wider in depths]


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
        # Units and draft nodes share one numbering: the units but for copies, the root, and the other nodes.
        self._originals = units.is_original.nonzero()[0].tolist()
        self._numbers, self._root = units.is_original.cumsum() - 1, len(self._originals)
        self._drafts = {self._root: _DraftNode(self._root)}
        self._shapes: dict[object, NodeShape] = {}
        self._order: dict[NodeShape, int] = {}
        self.crossing = list(units.near)
        self._parent = self._add_required()
        for constraint in sorted(units.optional, key=lambda each: len(each.units)):
            self._add_optional(constraint)
        # `top` has the children of the root.
        self.top = self._freeze()
        self.root = self._shape_of(self._root, [(shape, len(own)) for shape, own in self.top.items()], ())
        # Units that are in different crossing constraints differ in this, and are not interchangeable.
        self.crossings = np.zeros(units.count, np.int64)
        known: dict[tuple[int, int], int] = {}
        for at, each in enumerate(self.crossing):
            for unit in each.units:
                self.crossings[unit] = known.setdefault((self.crossings[unit], at), len(known) + 1)

    def _add_required(self) -> list[int]:
        """Adds a node for each set of units that must share a domain, and returns each number's parent."""
        # `tops` has the largest node around each unit so far, and `lowest` the first unit of that node.
        units = lowest = np.arange(self._root)
        parents, tops = np.full(len(units) + 1, self._root), units.copy()
        for depth, rows in sorted(self.units.required.items(), reverse=True):
            heads = np.flatnonzero(lowest == units)
            lowest = lowest_connected(len(units), [lowest[self._numbers[each]] for each in rows])[lowest]
            is_new = np.bincount(lowest[heads], minlength=len(units)) > 1
            numbers = len(parents) - 1 + is_new.cumsum()
            joined = heads[is_new[lowest[heads]]]
            parents[tops[joined]] = numbers[lowest[joined]]
            tops = np.where(is_new[lowest], numbers[lowest], tops)
            sizes = np.bincount(lowest, minlength=len(units))[is_new].tolist()
            self._drafts.update(enumerate(map(_DraftNode, sizes, repeat(depth)), len(parents)))
            parents = np.append(parents, np.full(len(sizes), self._root))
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
        node, children = self._common_ancestor(self._numbers[as_array(constraint.units)].tolist())
        preferred = constraint.preferred
        if preferred and any(self._drafts[each].required >= preferred for each in self._path_to_root(node)):
            return
        size = self._size(children)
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

    def _freeze(self) -> Nodes:
        below: list[list[int]] = [[] for _ in self._drafts]
        for number, parent in enumerate(self._parent):
            below[parent - self._root].append(number)
        below[0].remove(self._root)
        for unit_type in self.units.type_counts:
            self._register(unit_type, NodeShape(1, unit_type.demand, unit_type=unit_type))
        top = {}
        for shape, nodes in self._children(self._root, below).items():
            copies = as_array([self.units.copies.get(node[0], 1) for node in nodes])
            offsets = np.arange(copies.sum()) - (copies.cumsum() - copies).repeat(copies)
            top[shape] = np.array(nodes).repeat(copies, axis=0) + shape.size * offsets[:, None]
        return top

    def _children(self, number: int, below: Sequence[list[int]]) -> dict[NodeShape, list[list[int]]]:
        children: dict[NodeShape, list[list[int]]] = {}
        for child in below[number - self._root]:
            if child < self._root:
                shape = self._shapes[self.units.types[(units := [self._originals[child]])[0]]]
            else:
                inner = self._children(child, below)
                units = list(chain.from_iterable(chain.from_iterable(inner.values())))
                shape = self._shape_of(child, [(each, len(own)) for each, own in inner.items()], units)
            children.setdefault(shape, []).append(units)
        return {shape: children[shape] for shape in sorted(children, key=self._order.__getitem__)}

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
        key = (draft.required, draft.preferred, draft.replicas, draft.compact, uniform, *counts)
        if key in self._shapes:
            return self._shapes[key]
        shape = NodeShape(
            size=sum(shape.size * copies for shape, copies in counts),
            demand=tuple(
                map(sum, zip(*([n * copies for n in shape.demand] for shape, copies in counts), strict=True))
            ),
            required=draft.required,
            preferred=draft.preferred,
            replicas=draft.replicas,
            unit_type=first.unit_type if uniform else None,
            segments=(*first.segments, first) if uniform and first.size > 1 else (),
            children=tuple(counts),
            compact=draft.compact,
        )
        return self._register(key, shape)
