"""Connected sets, by union-find."""

from collections.abc import Iterable


def leaders(count: int, joins: Iterable[Iterable[int]]) -> list[int]:
    """For each number below `count`, the lowest that `joins` connect it to."""
    leader = list(range(count))
    for joined in joins:
        roots = set()
        for number in joined:
            root = number
            while leader[root] != root:
                leader[root] = leader[leader[root]]
                root = leader[root]
            roots.add(root)
        lowest = min(roots)
        for root in roots:
            leader[root] = lowest
    for number in range(count):
        leader[number] = leader[leader[number]]
    return leader
