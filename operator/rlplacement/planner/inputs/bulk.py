"""Reads, writes and makes many items at once, as a loop in Python over each worker of a large job is slow.

The bundles or units of a component are most often a range, and then one slice does the work.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

_T = TypeVar("_T")
_Row = TypeVar("_Row", bound=tuple[Any, ...])


def select(values: list[_T], positions: Sequence[int]) -> list[_T]:
    if isinstance(positions, range):
        return values[positions.start : positions.stop : positions.step]
    return [values[at] for at in positions]


def assign(values: list[_T], positions: Sequence[int], new: Sequence[_T]) -> None:
    """`new` has a value for each of the positions."""
    if isinstance(positions, range):
        values[positions.start : positions.stop : positions.step] = new
    else:
        for at, value in zip(positions, new, strict=True):
            values[at] = value


def from_rows(kind: type[_Row], rows: Iterable[tuple[Any, ...]]) -> tuple[_Row, ...]:
    """Makes named tuples in a third of the time that calling their class takes."""
    return tuple(map(tuple.__new__, repeat(kind), rows))
