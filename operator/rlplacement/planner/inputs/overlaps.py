"""Merges sets of numbers that overlap, as constraints that share a worker bind all of their workers."""

from collections.abc import Iterable, Sequence

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers


def lowest_connected(size: int, sets: Iterable[Numbers]) -> Numbers:
    """Maps each number below `size` to the lowest that it is connected to. Each row of an array is a set."""
    lowest = np.arange(size)
    for rows in (each for each in sets if each.shape[1] > 1):
        while ((roots := lowest[rows]) != roots[:, :1]).any():
            np.minimum.at(lowest, roots.ravel(), np.repeat(roots.min(axis=1), rows.shape[1]))
            while ((further := lowest[lowest]) != lowest).any():
                lowest = further
    return lowest


def as_pairs(sets: Iterable[Sequence[int]]) -> Numbers:
    """Writes sets of unlike sizes as rows that connect the same numbers."""
    return np.array([(each[0], other) for each in sets for other in each[1:]], np.int64).reshape(-1, 2)
