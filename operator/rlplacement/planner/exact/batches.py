"""Integer variables that place identical nodes of the constraint tree, such as replicas, on hosts.

A single node needs only a count on each host. Several small nodes are counted in pieces instead, where a
piece is the part of one node that lies in one domain. Each domain has so many pieces of each size, joined
from its children's pieces by a flow. No variable then names a replica, so the solver has no symmetric
copies to search, and the number of domains spanned is just the number of pieces.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import groupby

from rlplacement.planner.exact.program import Program, Terms, times, value_of
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.constraint_tree import NodeShape

# An amount for each host number.
Counts = dict[int, int]


class NodeBatch:
    """`on_host` is the most units that each host could take."""

    def __init__(
        self,
        program: Program,
        tree: DomainTree,
        shape: NodeShape,
        nodes: Sequence[list[int]],
        on_host: Counts,
    ) -> None:
        self._program, self._tree = program, tree
        assert shape.unit_type
        self.unit_type, self.nodes, self.shape = shape.unit_type, nodes, shape
        self.total = len(nodes) * self.shape.size
        self._multiples = self.shape.multiples(tree)
        size = self._multiples[-1]
        # For each domain, the most units that it could take, and the expression for the units in it.
        self.capacity = {host: min(self.total, n) // size * size for host, n in on_host.items() if n >= size}
        # The children of each domain that could take any unit.
        self._children: dict[int, list[int]] = {}
        layer = sorted(self.capacity)
        for depth in reversed(range(tree.host_depth)):
            size, below, layer = self._multiples[depth], layer, []
            for parent, same in groupby(below, partial(tree.domain_around, depth)):
                own = self._children[parent] = list(same)
                self.capacity[parent] = min(
                    self.total, sum(self.capacity[each] for each in own) // size * size
                )
                layer += [parent] if self.capacity[parent] else []
        self.amount: dict[int, Terms] = {}
        # The expression for the number of preferred constraints that the batch breaks.
        self.broken: Terms = []
        self._add_variables()
        program.equal([term for domain in self.domains(0) for term in self.amount[domain]], self.total)

    def _add_variables(self) -> None:
        raise NotImplementedError

    def counts(self, values: Sequence[int]) -> list[Counts]:
        """Reads from a solution the units that each node has on each host."""
        raise NotImplementedError

    def domains(self, depth: int) -> list[int]:
        """Returns the domains at this depth that could take any unit."""
        layer = [root for root in self._tree.domains_at(0) if self.capacity.get(root)]
        for _ in range(depth):
            layer = [child for domain in layer for child in self._children[domain]]
        return layer

    def indicators(self, domain: int) -> Iterable[tuple[Terms, int]]:
        """Returns sums that are above 0 only if the batch is in this domain, each with its upper bound."""
        return [(self.amount[domain], self.capacity[domain])] if domain in self.amount else []


class CountedBatch(NodeBatch):
    """One node, or any number of single units, with a variable for the count on each host."""

    def _add_variables(self) -> None:
        program, tree = self._program, self._tree
        for depth in range(tree.host_depth, -1, -1):
            size = self._multiples[depth]
            for domain in self.domains(depth):
                inside = [term for child in self._children.get(domain, ()) for term in self.amount[child]]
                self.amount[domain] = inside
                if depth == tree.host_depth or size > self._multiples[depth + 1]:
                    self.amount[domain] = [(program.variable(self.capacity[domain] // size), size)]
                    if inside:
                        program.equal(inside + times(self.amount[domain], -1), 0)
        for step in self.shape.segments:
            for depth in step.preferred:
                self.broken += program.constant(self.total // step.size)
                for domain in self.domains(depth):
                    if most := self.capacity[domain] // step.size:
                        whole = program.variable(most)
                        program.at_least([*self.amount[domain], (whole, -step.size)], 0)
                        self.broken.append((whole, -1))

    def counts(self, values: Sequence[int]) -> list[Counts]:
        counts = {host: value_of(self.amount[host], values) for host in self.domains(self._tree.host_depth)}
        if self.shape.size == 1:
            return [{host: 1} for host in sorted(counts) for _ in range(counts[host])]
        return [{host: count for host, count in counts.items() if count}]


class PieceBatch(NodeBatch):
    """Several nodes, with a variable for the number of pieces of each size in each domain."""

    def _add_variables(self) -> None:
        # `_pieces[domain][size]` is the expression for the number of such pieces.
        self._pieces: dict[int, dict[int, Terms]] = {}
        # `_arcs[domain][start, size]` counts the pieces of `size` that are appended to `start` units.
        self._arcs: dict[int, dict[tuple[int, int], int]] = {}
        program, size = self._program, self.shape.size
        for depth in range(self._tree.host_depth, -1, -1):
            step = size if depth <= self.shape.required else self._multiples[depth]
            for domain in self.domains(depth):
                sizes = range(step, min(size, self.capacity[domain]) + 1, step)
                if depth == self._tree.host_depth:
                    self._pieces[domain] = {each: self._count_of(each, domain) for each in sizes}
                else:
                    self._pieces[domain] = self._join(domain, sizes)
                pieces = self._pieces[domain].items()
                self.amount[domain] = [term for each, count in pieces for term in times(count, each)]
        preferred = [(step.size, depth) for step in self.shape.segments for depth in step.preferred]
        for segment, depth in preferred + [(size, depth) for depth in self.shape.preferred]:
            self.broken += program.constant(self.total // segment)
            for domain in self.domains(depth):
                for each, count in self._pieces[domain].items():
                    self.broken += times(count, -(each // segment))

    def _count_of(self, size: int, domain: int) -> Terms:
        return [(self._program.variable(min(len(self.nodes), self.capacity[domain] // size)), 1)]

    def _join(self, domain: int, sizes: range) -> dict[int, Terms]:
        """Adds the flow that joins the children's pieces into this domain's, which have these `sizes`."""
        program = self._program
        offered: dict[int, Terms] = {}
        for child in self._children[domain]:
            for size, count in self._pieces[child].items():
                offered.setdefault(size, []).extend(count)
        if len(self._children[domain]) == 1 or offered.keys() <= {self.shape.size}:
            for size in offered.keys() - set(sizes):
                program.at_most(offered[size], 0)
            return {size: count for size, count in offered.items() if size in sizes}
        arcs = {
            (start, size): program.variable(min(self.capacity[domain] // (start + size), len(self.nodes)))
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
        """Returns the expression for the number of nodes with a piece in this domain."""
        return [term for count in self._pieces[domain].values() for term in count]

    def indicators(self, domain: int) -> Iterable[tuple[Terms, int]]:
        if domain not in self.amount:
            return
        yield self.amount[domain], self.capacity[domain]
        pieces = self._pieces[domain]
        # These sums tighten the relaxation: a piece counts as the number of pieces of `size` that it holds.
        for size in pieces:
            if self.capacity[domain] % size or len(self.nodes) * size < self.capacity[domain]:
                fitting = [term for each, count in pieces.items() for term in times(count, each // size)]
                yield fitting, min(self.capacity[domain] // size, len(self.nodes) * (self.shape.size // size))

    def counts(self, values: Sequence[int]) -> list[Counts]:
        return [dict(piece) for piece in self._read_pieces(self.domains(0)[0], values)]

    def _read_pieces(self, domain: int, values: Sequence[int]) -> list[Counter[int]]:
        wanted = {size: value_of(count, values) for size, count in self._pieces[domain].items()}
        if domain not in self._children:
            return [Counter({domain: size}) for size, count in wanted.items() for _ in range(count)]
        parts = [piece for child in self._children[domain] for piece in self._read_pieces(child, values)]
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


@lru_cache(maxsize=1024)
def _arcs(offered: tuple[int, ...], ends: range) -> list[tuple[int, int]]:
    """Lists (start, size) for each step on a path from 0 to one of `ends`, taking larger pieces first."""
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
