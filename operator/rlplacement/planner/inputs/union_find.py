"""Connected sets, by union-find."""

from collections.abc import Iterable


def leaders(count: int, joins: Iterable[Iterable[int]]) -> list[int]:
    """For each number below `count`, the lowest that `joins` connect it to."""
    leader = list(range(count))
    for members in joins:
        roots = set()
        for member in members:
            root = member
            while leader[root] != root:
                leader[root] = leader[leader[root]]
                root = leader[root]
            roots.add(root)
        lowest = min(roots)
        for root in roots:
            leader[root] = lowest
    for member in range(count):
        leader[member] = leader[leader[member]]
    return leader
