"""Works on many items at once, as a loop in Python over each worker of a large job is slow.

The bundles or units of a component are most often a range, and then one slice does the work.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
_T = TypeVar("_T")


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


def as_array(numbers: Sequence[int]) -> Numbers:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.fromiter(numbers, np.int64, len(numbers))


def as_amounts(amounts: Sequence[int]) -> Numbers:
    """A host may claim any amount. Those whose sums could overflow stay Python's own integers."""
    return as_array(amounts) if max(amounts, default=0) < 2**44 else np.array(amounts, object)


def distinct(values: Numbers) -> list[int]:
    """Lists the different values in ascending order. Most come in runs, which it cuts short first."""
    return sorted({*values[:1].tolist(), *values[1:][values[1:] != values[:-1]].tolist()})


def count_earlier(values: Numbers) -> Numbers:
    """For each item, counts the items before it that have the same value."""
    order, counts = values.argsort(kind="stable"), np.empty(len(values), np.int64)
    positions, ordered = np.arange(len(values)), values[order]
    positions[1:][ordered[1:] == ordered[:-1]] = 0
    counts[order] = np.arange(len(values)) - np.maximum.accumulate(positions)
    return counts
