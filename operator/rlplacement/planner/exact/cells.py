"""The variables that say where runs go. A *cell* is a set of runs that nothing tells apart.

One run needs only a count on each host. Several short runs are counted as *pieces* instead: each domain
has so many pieces of each size, joined from its children's pieces by a flow. No variable then names a
replica, so the solver has no symmetric copies to search, and the domains spanned are just the pieces.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from rlplacement.planner.exact.program import Program, Terms, times, value_of
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.counting import Counts, required_multiples, roll_up
from rlplacement.planner.problem.nesting import Nest
from rlplacement.planner.problem.rules import Kind


class Cell:
    """`room` is the most units that each host could take."""

    def __init__(
        self, program: Program, tree: DomainTree, kind: Kind, nests: Sequence[Nest], room: Mapping[int, int]
    ) -> None:
        self._program, self._tree = program, tree
        self.kind, self.nests, self.shape = kind, nests, nests[0].shape
        self.total = len(nests) * self.shape.size
        self._sizes = required_multiples(self.shape.segments, tree.host_depth)
        usable = {host: min(self.total, count) for host, count in room.items() if count}
        holds, self._children = roll_up(tree, usable, self._sizes)
        # By domain: the most units that it could take, and the units in it.
        self.holds = {domain: min(self.total, count) for domain, count in holds.items()}
        self.amount: dict[int, Terms] = {}
        self.broken: Terms = []
        self._define()
        program.equal([term for domain in self.domains(0) for term in self.amount[domain]], self.total)

    def _define(self) -> None:
        raise NotImplementedError

    def counts(self, values: Sequence[int]) -> list[Counts]:
        """For each run."""
        raise NotImplementedError

    def domains(self, depth: int) -> list[int]:
        """Those that could take any unit."""
        layer = [root for root in self._tree.at(0) if self.holds.get(root)]
        for _ in range(depth):
            layer = [child for domain in layer for child in self._children[domain]]
        return layer

    def indicators(self, domain: int) -> Iterable[tuple[Terms, int]]:
        """Sums, each with its most, that are above 0 only if the cell is in this domain."""
        return [(self.amount[domain], self.holds[domain])] if domain in self.amount else []


class Counted(Cell):
    """One run, or any number of single units."""

    def _define(self) -> None:
        program, tree = self._program, self._tree
        for depth in range(tree.host_depth, -1, -1):
            size = self._sizes[depth]
            for domain in self.domains(depth):
                inside = [term for child in self._children.get(domain, ()) for term in self.amount[child]]
                self.amount[domain] = inside
                if depth == tree.host_depth or size > self._sizes[depth + 1]:
                    self.amount[domain] = [(program.variable(self.holds[domain] // size), size)]
                    if inside:
                        program.equal(inside + times(self.amount[domain], -1), 0)
        for step in self.shape.segments:
            for depth in step.preferred:
                self.broken += program.constant(self.total // step.size)
                for domain in self.domains(depth):
                    if most := self.holds[domain] // step.size:
                        whole = program.variable(most)
                        program.at_least([*self.amount[domain], (whole, -step.size)], 0)
                        self.broken.append((whole, -1))

    def counts(self, values: Sequence[int]) -> list[Counts]:
        counts = {host: value_of(self.amount[host], values) for host in self.domains(self._tree.host_depth)}
        if self.shape.size == 1:
            return [{host: 1} for host in sorted(counts) for _ in range(counts[host])]
        return [{host: count for host, count in counts.items() if count}]


class Pieced(Cell):
    """Several runs, as pieces."""

    def _define(self) -> None:
        # By domain, then size.
        self._pieces: dict[int, dict[int, Terms]] = {}
        # By domain: the variable for adding a piece of some size to what has been joined so far.
        self._arcs: dict[int, dict[tuple[int, int], int]] = {}
        program, size = self._program, self.shape.size
        for depth in range(self._tree.host_depth, -1, -1):
            step = size if depth <= self.shape.required else self._sizes[depth]
            for domain in self.domains(depth):
                sizes = range(step, min(size, self.holds[domain]) + 1, step)
                if depth == self._tree.host_depth:
                    self._pieces[domain] = {each: self._count_of(each, domain) for each in sizes}
                else:
                    self._pieces[domain] = self._join(domain, sizes)
                pieces = self._pieces[domain].items()
                self.amount[domain] = [term for each, count in pieces for term in times(count, each)]
        wishes = [(step.size, depth) for step in self.shape.segments for depth in step.preferred]
        for segment, depth in wishes + [(size, depth) for depth in self.shape.preferred]:
            self.broken += program.constant(self.total // segment)
            for domain in self.domains(depth):
                for each, count in self._pieces[domain].items():
                    self.broken += times(count, -(each // segment))

    def _count_of(self, size: int, domain: int) -> Terms:
        return [(self._program.variable(min(len(self.nests), self.holds[domain] // size)), 1)]

    def _offered(self, domain: int) -> dict[int, Terms]:
        offered: dict[int, Terms] = {}
        for child in self._children[domain]:
            for size, count in self._pieces[child].items():
                offered.setdefault(size, []).extend(count)
        return offered

    def _join(self, domain: int, sizes: range) -> dict[int, Terms]:
        program, offered = self._program, self._offered(domain)
        as_they_are = len(self._children[domain]) == 1 or offered.keys() <= {self.shape.size}
        if as_they_are:
            for size in offered.keys() - set(sizes):
                program.at_most(offered[size], 0)
            return {size: count for size, count in offered.items() if size in sizes}
        arcs = {
            (start, size): program.variable(min(self.holds[domain] // (start + size), len(self.nests)))
            for start, size in _arcs(tuple(sorted(offered, reverse=True)), sizes)
        }
        self._arcs[domain] = arcs
        for size, count in offered.items():
            program.equal(count + [(arc, -1) for (_, each), arc in arcs.items() if each == size], 0)
        ending: dict[int, Terms] = {}
        for (start, size), arc in arcs.items():
            ending.setdefault(start + size, []).append((arc, 1))
            if start:
                ending.setdefault(start, []).append((arc, -1))
        pieces = {size: self._count_of(size, domain) for size in ending if size in sizes}
        for size, flow in ending.items():
            program.equal(flow + times(pieces.get(size, ()), -1), 0)
        return pieces

    def present(self, domain: int) -> Terms:
        """The runs with a piece in this domain."""
        return [term for count in self._pieces[domain].values() for term in count]

    def indicators(self, domain: int) -> Iterable[tuple[Terms, int]]:
        if domain not in self.amount:
            return
        yield self.amount[domain], self.holds[domain]
        pieces = self._pieces[domain]
        # Each piece of at least a size takes the place of as many of that size as it holds.
        for size in pieces:
            if self.holds[domain] % size or len(self.nests) * size < self.holds[domain]:
                fitting = [term for each, count in pieces.items() for term in times(count, each // size)]
                yield fitting, min(self.holds[domain] // size, len(self.nests) * (self.shape.size // size))

    def counts(self, values: Sequence[int]) -> list[Counts]:
        return [dict(piece) for piece in self._read(self.domains(0)[0], values)]

    def _read(self, domain: int, values: Sequence[int]) -> list[Counter[int]]:
        wanted = {size: value_of(count, values) for size, count in self._pieces[domain].items()}
        if domain not in self._children:
            return [Counter({domain: size}) for size, count in wanted.items() for _ in range(count)]
        parts = [piece for child in self._children[domain] for piece in self._read(child, values)]
        if domain not in self._arcs:
            return parts
        flow = {arc: values[variable] for arc, variable in self._arcs[domain].items()}
        joined = []
        while parts:
            piece: Counter[int] = Counter()
            while not wanted.get(piece.total()):
                part = next(each for each in parts if flow.get((piece.total(), each.total())))
                flow[piece.total(), part.total()] -= 1
                parts.remove(part)
                piece += part
            wanted[piece.total()] -= 1
            joined.append(piece)
        return joined


@cache
def _arcs(offered: tuple[int, ...], ends: range) -> list[tuple[int, int]]:
    """(start, size) of each step on a way from 0 to one of `ends`, taking larger pieces first."""
    reached, arcs = {0}, []
    for size in offered:
        for start in range(ends.stop - size):
            if start in reached:
                reached.add(start + size)
                arcs.append((start, size))
    useful, kept = set(ends), []
    for start, size in reversed(arcs):
        if start + size in useful:
            useful.add(start)
            kept.append((start, size))
    return kept
