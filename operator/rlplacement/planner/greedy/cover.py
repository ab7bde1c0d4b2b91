"""Picks the fewest domains, widest level first, that hold a number of units."""

from collections.abc import Sequence

from rlplacement.planner.greedy.taste import Taste
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.counting import Counts, roll_up


class Cover:
    """The room for one kind of unit in one domain at depth `top`."""

    def __init__(
        self, tree: DomainTree, taste: Taste, counts: Counts, sizes: Sequence[int], top: int
    ) -> None:
        self._tree, self._taste, self._sizes, self._top = tree, taste, sizes, top
        self._holds, self._children = roll_up(tree, counts, sizes, top)
        self._domain = tree.above[top][next(iter(counts))] if counts else -1
        self.total = self._holds.get(self._domain, 0)

    def take(self, need: int) -> Counts:
        """`need` is at most `total`, and a multiple of every size."""
        return self._take([self._domain], self._top, need)

    def _take(self, domains: Sequence[int], depth: int, need: int) -> Counts:
        holds = self._holds
        if whole := [domain for domain in domains if holds[domain] >= need]:
            if depth == self._tree.host_depth:
                return {min(whole, key=self._taste.of): need}
            return self._best([self._take(self._children[domain], depth + 1, need) for domain in whole])
        largest = sorted(sorted(domains, key=self._taste.of), key=holds.__getitem__, reverse=True)
        full, rest = 0, need
        while holds[largest[full]] < rest:
            rest -= holds[largest[full]]
            full += 1
        if depth == self._tree.host_depth:
            return {host: holds[host] for host in largest[:full]} | self._take(largest[full:], depth, rest)
        if self._sizes[depth] > self._sizes[depth + 1]:
            # Segments end at this level, so each domain's count has to be settled here.
            counts = self._take(largest[full:], depth, rest)
            for domain in largest[:full]:
                counts.update(self._take(self._children[domain], depth + 1, holds[domain]))
            return counts
        tightest = min((each for each in largest[full:] if holds[each] >= rest), key=self._taste.of)
        pooled = [child for domain in largest[:full] for child in self._children[domain]]
        lasts = dict.fromkeys((tightest, largest[full]))
        return self._best([self._take(pooled + self._children[last], depth + 1, need) for last in lasts])

    def _best(self, options: Sequence[Counts]) -> Counts:
        return options[0] if len(options) == 1 else min(options, key=self._taste.score)
