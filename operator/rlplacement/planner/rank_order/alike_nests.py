"""Renumbers nests that are alike, so that replicas and segments follow the tree too."""

from collections.abc import Sequence

from rlplacement.planner.problem.nesting import Nest, Nesting
from rlplacement.planner.problem.units import Units


def sort_alike_nests(units: Units, nesting: Nesting, hosts: Sequence[int]) -> list[int]:
    """The host of each unit, at the same cost."""
    ordered = list(hosts)
    if not any(units.homes):
        _sort_parts(nesting.root, nesting.loose_ties_by_unit() if nesting.loose else None, ordered)
    return ordered


def _sort_parts(nest: Nest, marks: Sequence[tuple[int, ...]] | None, hosts: list[int]) -> None:
    for shape, parts in nest.parts.items():
        if shape.kind is None:
            for part in parts:
                _sort_parts(part, marks, hosts)
        alike: dict[object, list[Nest]] = {}
        for part in parts:
            alike.setdefault(marks and tuple([marks[unit] for unit in part.units]), []).append(part)
        for same in alike.values():
            places = sorted([[hosts[unit] for unit in part.units] for part in same])
            for part, place in zip(sorted(same, key=lambda part: part.units[0]), places, strict=True):
                for unit, host in zip(part.units, place, strict=True):
                    hosts[unit] = host
