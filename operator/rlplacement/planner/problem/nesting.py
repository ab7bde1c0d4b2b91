"""Nests the ties into a tree, and finds its parts that are alike.

Required ties always nest: two that share a unit lie together in a domain of the wider level. Other ties
may cross these, or each other. Such a tie stays *loose*, and its nest only keeps its units close.

Most of a job is *runs*: units of one kind under evenly nested segments. Only the number of a run's units
on each host matters, which is what makes the search small.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rlplacement.planner.inputs.union_find import leaders
from rlplacement.planner.problem.rules import Kind
from rlplacement.planner.problem.units import Tie, Units


class Step(NamedTuple):
    """Each `size` consecutive units of a run lie in one domain. Depth 0 asks for nothing."""

    size: int
    required: int
    preferred: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Shape:
    """What nests that are alike have in common. Equal shapes are the same object."""

    size: int
    # Of the resource by which domains are measured.
    amount: int
    required: int = 0
    preferred: tuple[int, ...] = ()
    # The replicas that are exactly this nest.
    replicas: int = 0
    # Only a run has a kind, and its segments from small to large.
    kind: Kind | None = None
    segments: tuple[Step, ...] = ()
    # Whether it is only there to keep replicas close, so that it cannot be a mere segment of a run.
    compact: bool = False


class Nest(NamedTuple):
    """A tie or a single unit, with the nests inside it by shape."""

    shape: Shape
    # In the same order for all nests of a shape.
    units: Sequence[int]
    parts: "dict[Shape, list[Nest]]"

    def walk(self) -> "Iterator[tuple[Shape, list[Nest]]]":
        """The parts at all depths, down to runs."""
        for shape, nests in self.parts.items():
            yield shape, nests
            if shape.kind is None:
                for nest in nests:
                    yield from nest.walk()


@dataclass
class _Draft:
    size: int
    required: int = 0
    preferred: list[int] = field(default_factory=list)
    replicas: int = 0
    compact: bool = False


_NO_PARTS: dict[Shape, list[Nest]] = {}


class Nesting:
    def __init__(self, units: Units) -> None:
        self._units = units
        # Units and drafts share one numbering, units first.
        self._root = units.count
        self._parent = [self._root] * (units.count + 1)
        self._drafts = {self._root: _Draft(units.count)}
        self._shapes: dict[object, Shape] = {}
        self._order: dict[Shape, int] = {}
        self.loose = list(units.near)
        self._nest_required()
        for tie in sorted(units.ties, key=lambda tie: len(tie.units)):
            self._insert(tie)
        self.root = self._freeze()

    def loose_ties_by_unit(self) -> list[tuple[int, ...]]:
        """As positions in `loose`. Units that differ in these cannot stand in for each other."""
        ties: list[tuple[int, ...]] = [()] * self._units.count
        for index, tie in enumerate(self.loose):
            for unit in tie.units:
                ties[unit] += (index,)
        return ties

    def _add(self, draft: _Draft, children: Sequence[int] | set[int], parent: int) -> int:
        number = len(self._parent)
        self._parent.append(parent)
        self._drafts[number] = draft
        for child in children:
            self._parent[child] = number
        return number

    def _nest_required(self) -> None:
        tops = list(range(self._units.count))
        for depth, ties in sorted(self._units.required.items(), reverse=True):
            leader = leaders(len(self._parent), ([tops[unit] for unit in tie] for tie in ties))
            joined: dict[int, list[int]] = {}
            for top in dict.fromkeys(tops):
                joined.setdefault(leader[top], []).append(top)
            for children in joined.values():
                if len(children) > 1:
                    self._add(_Draft(self._size(children), depth), children, self._root)
            tops = [top if self._parent[top] == self._root else self._parent[top] for top in tops]

    def _size(self, numbers: Sequence[int] | set[int]) -> int:
        return sum([1 if each < self._root else self._drafts[each].size for each in numbers])

    def _path(self, number: int) -> list[int]:
        path = [number]
        while path[-1] != self._root:
            path.append(self._parent[path[-1]])
        return path

    def _meeting(self, units: Sequence[int]) -> tuple[int, set[int]]:
        """The smallest nest that holds all these units, and its children that hold some."""
        parent = self._parent
        path = self._path(units[0])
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

    def _insert(self, tie: Tie) -> None:
        holder, children = self._meeting(tie.units)
        if tie.preferred and any(self._drafts[each].required >= tie.preferred for each in self._path(holder)):
            return
        size = self._size(children)
        exact = size == len(tie.units)
        if not exact:
            self.loose.append(tie)
            # Nesting over an optional nest that it crosses could pile up a chain as long as the job.
            if any(each > self._root and not self._drafts[each].required for each in children):
                children = {e for e in children if e < self._root or self._drafts[e].required}
                size = self._size(children)
            if len(children) < 2:
                return
        if holder == self._root or size < self._drafts[holder].size:
            holder = self._add(_Draft(size), children, holder)
        draft = self._drafts[holder]
        draft.compact |= tie.replica or not exact
        if exact:
            draft.replicas += tie.replica
            draft.preferred += [tie.preferred] if tie.preferred else []

    def _freeze(self) -> Nest:
        children: dict[int, list[int]] = {number: [] for number in self._drafts}
        for number, parent in enumerate(self._parent):
            if number != self._root:
                children[parent].append(number)
        for kind in dict.fromkeys(self._units.kinds):
            self._shape(kind, Shape(1, kind.demand[0], kind=kind))
        return self._frozen(self._root, children)

    def _frozen(self, number: int, children: Mapping[int, Sequence[int]]) -> Nest:
        kinds, shapes = self._units.kinds, self._shapes
        parts: dict[Shape, list[Nest]] = {}
        for child in children[number]:
            is_unit = child < self._root
            nest = (
                Nest(shapes[kinds[child]], (child,), _NO_PARTS) if is_unit else self._frozen(child, children)
            )
            parts.setdefault(nest.shape, []).append(nest)
        if len(parts) > 1:
            parts = {shape: parts[shape] for shape in sorted(parts, key=self._order.__getitem__)}
        units = [unit for nests in parts.values() for nest in nests for unit in nest.units]
        return Nest(self._shape_of(number, parts, units), units, parts)

    def _shape(self, key: object, shape: Shape) -> Shape:
        self._shapes[key] = shape
        self._order[shape] = len(self._order)
        return shape

    def _shape_of(self, number: int, parts: dict[Shape, list[Nest]], units: Sequence[int]) -> Shape:
        draft, claims = self._drafts[number], self._units.claims
        preferred = tuple(sorted(draft.preferred))
        first = next(iter(parts))
        is_run = (
            number != self._root
            and len(parts) == 1
            and first.kind is not None
            and not first.compact
            and (not self._units.rules.spreads or len({claims[unit] for unit in units}) == 1)
        )
        counts = tuple([(shape, len(nests)) for shape, nests in parts.items()])
        key = (draft.required, preferred, draft.replicas, draft.compact, is_run, counts)
        if key in self._shapes:
            return self._shapes[key]
        inner = (Step(first.size, first.required, first.preferred),) if first.size > 1 else ()
        shape = Shape(
            size=len(units),
            amount=sum(shape.amount * count for shape, count in counts),
            required=draft.required,
            preferred=preferred,
            replicas=draft.replicas,
            kind=first.kind if is_run else None,
            segments=first.segments + inner if is_run else (),
            compact=draft.compact,
        )
        return self._shape(key, shape)
