"""Merges sets of numbers that overlap, as constraints that share a worker bind all of their workers."""

from collections.abc import Iterable, Sequence
from operator import attrgetter


def merge_overlapping(sets: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """Returns disjoint sets, each in ascending order, and all in the order of their lowest numbers.

    Most constraints are on consecutive ranks. Ranges stay ranges, so their size costs nothing.
    """
    ranges = [each for each in sets if isinstance(each, range)]
    return list(_merge_ranges(ranges)) if len(ranges) == len(sets) else _union_find(sets)


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(ranges, key=attrgetter("start")):
        if not merged or each.start >= merged[-1].stop:
            merged.append(each)
        elif each.stop > merged[-1].stop:
            merged[-1] = range(merged[-1].start, each.stop)
    return merged


def _union_find(sets: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    numbers = sorted(set().union(*sets))
    parent = list(range(numbers[-1] + 1))
    for each in sets:
        roots = set()
        for number in each:
            root = number
            while parent[root] != root:
                parent[root] = parent[parent[root]]
                root = parent[root]
            roots.add(root)
        lowest = min(roots)
        for root in roots:
            parent[root] = lowest
    merged: dict[int, list[int]] = {}
    for number in numbers:
        # A parent is lower than its child, so it already points at the root.
        parent[number] = parent[parent[number]]
        merged.setdefault(parent[number], []).append(number)
    return list(map(tuple, merged.values()))
