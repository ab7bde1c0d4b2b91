"""Works on many items at once, as a loop in Python over each worker of a large job is slow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

# Sums of amounts below this cannot overflow.
LARGEST = 2**44


def as_array(numbers: Sequence[int] | Numbers) -> Numbers:
    if isinstance(numbers, np.ndarray):
        return numbers
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.fromiter(numbers, np.int64, len(numbers))


def as_amounts(amounts: Sequence[int]) -> Numbers:
    """A host may claim any amount. Those whose sums could overflow stay Python's own integers."""
    return as_array(amounts) if max(amounts, default=0) < LARGEST else np.array(amounts, object)


def is_first(values: Numbers | NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks the first of each run of equal values, in each row if there are several."""
    marks = np.empty(values.shape, bool)
    marks[..., :1], marks[..., 1:] = True, values[..., 1:] != values[..., :-1]
    return marks


def runs(values: Numbers) -> list[slice]:
    starts = is_first(values).nonzero()[0].tolist()
    return list(map(slice, starts, [*starts[1:], len(values)]))


def distinct(values: Numbers) -> Numbers:
    """Lists the different values in ascending order. Most come in runs, which it cuts short first."""
    values = np.sort(values[is_first(values)])
    return values[is_first(values)]


def count_earlier(values: Numbers) -> Numbers:
    """For each item, counts the items before it that have the same value."""
    order, counts = values.argsort(kind="stable"), np.empty(len(values), np.int64)
    positions = np.arange(len(values))
    counts[order] = positions - np.maximum.accumulate(positions * is_first(values[order]))
    return counts
