"""Solves many small knapsack problems at once: the most valuable pattern of each kind of bin.

For each limit alone, a table has the most that the remaining pieces could be worth in any room that is left.
The least of those guides a beam search, which is exact where there is only one limit. All arithmetic is in
whole numbers, so the result is the same on every machine.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.bulk import Numbers

_BEAM_WIDTH = 12
# A piece is tried in at most this many different counts, divided by the beam's width.
_COUNTS = 300
# A limit with a larger capacity is measured in coarser steps, which only makes its table more hopeful.
_TABLE_STEPS = 288


class BestPatterns(NamedTuple):
    patterns: Numbers
    values: Numbers
    # No pattern is worth more than this.
    bounds: Numbers


def best_patterns(
    values: Numbers, most: Numbers, weights: Numbers, room: Numbers, budget: Budget
) -> BestPatterns:
    """`values` and `most` are by bin and piece, `weights` by limit and piece, and `room` by bin and limit."""
    most = np.where(values > 0, most, 0)
    binding = (most @ weights.T > room).any(axis=0)
    weights, room = weights[binding], room[:, binding]
    if not binding.any():
        total = (most * values).sum(axis=1)
        return BestPatterns(most, total, total)
    shares = (weights * 1024 // np.maximum(room.max(axis=0), 1)[:, None]).max(axis=0)
    order = [piece for piece in np.argsort(-shares, kind="stable").tolist() if most[:, piece].any()]
    width = 1 if len(weights) == 1 else _BEAM_WIDTH
    steps = -(-np.maximum(room.max(axis=0), 1) // _TABLE_STEPS)
    tries = np.minimum(most.max(axis=0) + 1, _COUNTS // width)
    table_work = int((room.max(axis=0) // steps + 1).sum()) * sum(int(n).bit_length() for n in tries[order])
    beam_work = 6 * width * (1 + len(weights)) * int(tries[order].sum())
    budget.spend(len(room) * (table_work + beam_work) // 250 + 60 * len(order) * (1 + len(weights)))
    tables = [
        _tables(values, most, weight // step, int(own.max() // step), order)
        for weight, own, step in zip(weights, room.T, steps, strict=True)
    ]

    bins = np.arange(len(room))[:, None]
    patterns, left = np.zeros_like(most)[:, None, :], room[:, None, :]
    worth, dropped = np.zeros((len(room), 1), np.int64), np.zeros(len(room), np.int64)

    def hope(position: int, rooms: Numbers) -> Numbers:
        each = [own[position][bins, rooms[:, :, at] // steps[at]] for at, own in enumerate(tables)]
        return np.minimum.reduce(each)  # type: ignore[no-any-return]

    at_most = hope(0, left)[:, 0]
    for position, piece in enumerate(order):
        weight = weights[:, piece]
        fitting = np.where(weight > 0, left // np.maximum(weight, 1), most.max()).min(axis=2)
        fitting = np.minimum(fitting, most[:, piece, None])
        counts = _counts_to_try(fitting, int(tries[piece]))
        dropped = np.where((fitting >= tries[piece]).any(axis=1), at_most, dropped)
        # A state of the beam that stands for nothing has a negative worth.
        usable = ((counts >= 0) & (worth[:, :, None] >= 0)).reshape(len(room), -1)
        counts = np.maximum(counts, 0)
        rooms = (left[:, :, None, :] - counts[..., None] * weight).reshape(len(room), -1, len(weights))
        worths = (worth[:, :, None] + counts * values[:, piece, None, None]).reshape(len(room), -1)
        scores = np.where(usable, worths + hope(position + 1, rooms), -1)
        ranked = np.argsort(-scores, axis=1, kind="stable")
        if ranked.shape[1] > width:
            dropped = np.maximum(dropped, scores[bins[:, 0], ranked[:, width]])
        kept = ranked[:, :width]
        patterns = patterns[bins, kept // counts.shape[2]]
        patterns[:, :, piece] = counts.reshape(len(room), -1)[bins, kept]
        left, worth = rooms[bins, kept], np.where(usable, worths, -1)[bins, kept]
    return BestPatterns(patterns[:, 0], worth[:, 0], np.minimum(at_most, np.maximum(worth[:, 0], dropped)))


def _counts_to_try(fitting: Numbers, tries: int) -> Numbers:
    """Counts down from the most that fit, in even steps if there are too many. Below 0 there are none."""
    down = np.arange(tries)
    spaced = fitting[:, :, None] * (tries - 1 - down) // (tries - 1)
    return np.where(fitting[:, :, None] < tries, fitting[:, :, None] - down, spaced)


def _tables(values: Numbers, most: Numbers, weight: Numbers, size: int, order: list[int]) -> list[Numbers]:
    """`[position][bin, room]` is the most that the pieces from that position on are worth in that room."""
    tables = [np.zeros((len(values), size + 1), np.int64)]
    for piece in reversed(order):
        table, own = tables[-1].copy(), int(weight[piece])
        if not own:
            table += (most[:, piece] * values[:, piece])[:, None]
        for count, allowed in _binary_parts(most[:, piece]) if own else ():
            if (shift := count * own) <= size:
                gain = (count * allowed * values[:, piece])[:, None]
                np.maximum(table[:, shift:], table[:, : size + 1 - shift] + gain, out=table[:, shift:])
        tables.append(table)
    return tables[::-1]


def _binary_parts(most: Numbers) -> list[tuple[int, NDArray[np.bool_]]]:
    """Splits each bin's number into powers of two of which any count up to it is a sum."""
    parts, left, count = [], most, 1
    while (allowed := left >= count).any():
        parts.append((count, allowed))
        left, count = left - count * allowed, count * 2
    return parts + [(1 << bit, left >> bit & 1 > 0) for bit in range(int(left.max()).bit_length())]
