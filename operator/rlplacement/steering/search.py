"""Finds nodes for a few slots among the many that have one, within the rules.

Ties nest, so the search goes down the levels: it tries each domain for a set of tied slots, the
nearest to their old place first and then the tightest, and takes the first in which all of them fit.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from rlplacement.steering.room import Room
from rlplacement.steering.rules import Cap, Rules
from rlplacement.topology.kuberay import PodShape


class Want(NamedTuple):
    slot: str
    shape: PodShape
    # A node to be on, or close to.
    near: str | None = None


def find_nodes(
    wants: Sequence[Want], fixed: Mapping[str, str], rules: Rules, room: Room
) -> dict[str, str] | None:
    """The node of each wanted slot, given those of the `fixed` ones. Takes their room only if all fit."""
    search = _Search(fixed, rules, room)
    # Who can stay goes first, so that nobody else takes the place; then the largest.
    ordered = sorted(
        wants,
        key=lambda want: (
            not room.capacity(want.shape).get(want.near or ""),
            -want.shape.ray.gpus,
            -want.shape.requests.get("cpu", 0),
        ),
    )
    if not search.place(ordered, room.order, 0):
        search.undo(0)
        return None
    return {want.slot: node for want, node in search.placed}


class _Search:
    def __init__(self, fixed: Mapping[str, str], rules: Rules, room: Room) -> None:
        self._fixed, self._rules, self._room = fixed, rules, room
        self.placed: list[tuple[Want, str]] = []
        self._values: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        for slot in rules.caps.keys() & fixed.keys():
            self._count_caps(slot, fixed[slot], 1)

    def place(self, wants: Sequence[Want], nodes: Sequence[str], depth: int) -> bool:
        """Within these nodes, where the ties of wider depths hold already."""
        sets: dict[frozenset[str] | None, list[Want]] = defaultdict(list)
        for want in wants:
            sets[self._rules.tied(want.slot, depth)].append(want)
        loose = sets.pop(None, [])
        return all(
            self._place_together(each, nodes, depth) for each in sorted(sets.values(), key=len, reverse=True)
        ) and all(self._place_one(want, nodes) for want in loose)

    def undo(self, keep: int) -> None:
        while len(self.placed) > keep:
            want, node = self.placed.pop()
            self._room.give_back(node, want.shape.requests)
            self._count_caps(want.slot, node, -1)

    def _place_together(self, wants: Sequence[Want], nodes: Sequence[str], depth: int) -> bool:
        room = self._room
        tied = self._rules.tied(wants[0].slot, depth) or frozenset()
        if taken := {room.domain(self._fixed[slot], depth) for slot in tied if slot in self._fixed}:
            nodes = [node for node in nodes if room.domain(node, depth) in taken]
        narrower = {self._rules.tied(want.slot, depth + 1) for want in wants}
        if len(narrower) == 1 and None not in narrower:
            # Choosing a zone first would miss the tightest rack of another zone.
            return self._place_together(wants, nodes, depth + 1)
        before = len(self.placed)
        for domain in self._options(wants, room.split(nodes, depth)):
            if self.place(wants, domain, depth + 1):
                return True
            self.undo(before)
        return False

    def _options(self, wants: Sequence[Want], domains: Sequence[list[str]]) -> list[list[str]]:
        first = wants[0]
        capacity = self._room.capacity(first.shape)
        needed = sum(want.shape is first.shape for want in wants)
        sized = [(sum([capacity.get(node, 0) for node in nodes]), nodes) for nodes in domains]
        roomy = [(size, nodes) for size, nodes in sized if size >= needed]
        roomy.sort(key=lambda each: (-self._closeness(each[1], first.near), each[0]))
        return [nodes for _, nodes in roomy]

    def _closeness(self, nodes: Sequence[str], near: str | None) -> int:
        return max(self._room.closeness(node, near) for node in nodes) if near else 0

    def _place_one(self, want: Want, nodes: Sequence[str]) -> bool:
        room, capacity = self._room, self._room.capacity(want.shape)
        last = self.placed[-1][1] if self.placed else None
        node = min(
            (node for node in nodes if capacity.get(node) and self._admits(want.slot, node)),
            key=lambda node: (-room.closeness(node, want.near), -room.closeness(node, last), capacity[node]),
            default=None,
        )
        if node is None:
            return False
        room.take(node, want.shape.requests)
        self._count_caps(want.slot, node, 1)
        self.placed.append((want, node))
        return True

    def _admits(self, slot: str, node: str) -> bool:
        selectors, caps = self._rules.selectors.get(slot, ()), self._rules.caps.get(slot, ())
        return all(each.matches(self._room.labels(node)) for each in selectors) and all(
            self._keeps(cap, node) for cap in caps
        )

    def _keeps(self, cap: Cap, node: str) -> bool:
        if cap.needs_label and (*self._room.domains[node], node)[cap.depth] is None:
            return False
        return len({cap.value, *+self._values_at(cap, node)}) <= cap.most

    def _count_caps(self, slot: str, node: str, change: int) -> None:
        for cap in self._rules.caps.get(slot, ()):
            self._values_at(cap, node)[cap.value] += change

    def _values_at(self, cap: Cap, node: str) -> Counter[Hashable]:
        return self._values[cap.rule, cap.depth, self._room.domain(node, cap.depth)]
