"""Packs whole blocks, by a linear program whose columns each fill one block.

The program over bins can put half a set in every block, and rounding then loses a little in each. Here all
but a few blocks come out whole, however many there are.
"""

import math
import random
from contextlib import suppress

import numpy as np

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.patterns.block_patterns import BlockPatterns, Unsuitable
from rlplacement.planner.patterns.knapsack import Numbers
from rlplacement.planner.patterns.packing import Packing, Solution
from rlplacement.planner.patterns.program import (
    LEAST_GAIN,
    MOST_ROUNDS,
    PRICE_STEPS,
    SHORTFALL_COST,
    TOLERANCE,
    Fractions,
    new_solver,
    run_solver,
)

# While items are left over, this many blocks are packed anew, at most this many times.
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 12
_RETRIES = 60

# For each block that is settled, its column.
Settled = dict[int, int]


def pack_blocks(packing: Packing, budget: Budget) -> Solution | None:
    """Returns a solution that may leave a few pieces over, or None if this method does not suit."""
    try:
        program = _BlockProgram(packing, BlockPatterns(packing, budget), budget)
        best, least = program.settle({})
    except (Unsuitable, GaveUp):
        return None
    draw = random.Random(0)
    with suppress(GaveUp):
        for _ in range(_RETRIES):
            if not least:
                break
            kept = max(0, len(best) - draw.randint(_FEWEST_BLOCKS, _MOST_BLOCKS))
            settled, shortfall = program.settle(dict(draw.sample(sorted(best.items()), kept)))
            if shortfall <= least:
                best, least = settled, shortfall
    return program.solution(best)


class _BlockProgram:
    """Uses the fewest bins. It has a row for each kind of item, and one for each block."""

    def __init__(self, packing: Packing, options: BlockPatterns, budget: Budget) -> None:
        self._packing, self._options, self._budget = packing, options, budget
        per_item, self._blocks = options.pieces_per_item, len(options.blocks)
        self._demand = packing.totals // per_item
        self._sizes = packing.sizes[packing.rows_of[0, : len(per_item)]] * per_item
        # For each column, its block, the patterns of its bins, and its items.
        self._columns: list[tuple[int, Numbers, Numbers]] = []
        self._known: set[tuple[int, int, bytes]] = set()

        budget.spend(2_000 + 10 * self._blocks)
        self._solver = solver = new_solver()
        lower = np.concatenate([self._demand, np.full(self._blocks, -math.inf)])
        upper = np.concatenate([np.full(len(per_item), math.inf), np.ones(self._blocks)])
        solver.addRows(len(lower), lower, upper, 0, [], [], [])
        for row, size in enumerate((self._sizes / 1000).tolist()):
            solver.addCol(size * SHORTFALL_COST, 0, math.inf, 1, [row], [1])
        self._first_column = len(per_item)

    def settle(self, settled: Settled) -> tuple[Settled, int]:
        """Settles the other blocks too, the surest first. It also returns the shortfall."""
        settled = dict(settled)
        while len(settled) < self._blocks:
            uses = self._solve(settled).round(6)
            used = [at for at in np.flatnonzero(uses).tolist() if self._columns[at][0] not in settled]
            if not used:
                break
            whole = [at for at in used if uses[at] > 1 - TOLERANCE]
            settled |= {self._columns[at][0]: at for at in whole or [max(used, key=uses.__getitem__)]}
        missing = self._demand - sum(self._columns[at][2] for at in settled.values())
        return settled, int(np.maximum(missing, 0) @ self._sizes)

    def solution(self, settled: Settled) -> Solution:
        packing, patterns = self._packing, np.zeros_like(self._packing.most)
        for block, at in settled.items():
            bins = self._options.blocks[block]
            patterns[bins] = self._columns[at][1][: len(bins)]
        spare = -packing.missing(patterns, np.zeros(len(packing.sets), np.int64))
        counts = [min(each.most, spare[each.rows[1]] // -each.coefficients[1]) for each in packing.sets]
        return Solution(patterns, np.array(counts, np.int64))

    def _solve(self, settled: Settled) -> Fractions:
        """Adds columns for the open blocks until none helps, and returns how much of each column is used."""
        count, items = len(self._columns), len(self._demand)
        lower, upper = np.zeros(count), np.full(count, math.inf)
        lower[list(settled.values())] = 1
        self._solver.changeColsBounds(count, self._first_column + np.arange(count), lower, upper)
        open_blocks = np.array([each for each in range(self._blocks) if each not in settled])
        for rounds_left in reversed(range(MOST_ROUNDS)):
            values, duals = run_solver(self._solver, items + self._blocks, len(self._columns), self._budget)
            if not rounds_left or not self._add_helpful(open_blocks, duals[:items], duals[items:]):
                break
        return values[self._first_column :]

    def _add_helpful(self, blocks: Numbers, item_duals: Fractions, block_duals: Fractions) -> bool:
        per_item, before = self._options.pieces_per_item, len(self._columns)
        # With a price of at least 1 for each piece, room that is left over is filled.
        prices = (np.maximum(item_duals, 0) * PRICE_STEPS).round().astype(np.int64) + per_item
        patterns = self._options.best(blocks, prices, PRICE_STEPS)
        items = patterns.sum(axis=1) // per_item
        bins_used = patterns.any(axis=2).sum(axis=1)
        gains = items @ prices / PRICE_STEPS + block_duals[blocks] - bins_used
        for at in np.flatnonzero(gains > LEAST_GAIN).tolist():
            block, cost = int(blocks[at]), int(bins_used[at])
            if (key := (block, cost, items[at].tobytes())) not in self._known:
                self._known.add(key)
                self._columns.append((block, patterns[at], items[at]))
                rows = [*range(len(per_item)), len(per_item) + block]
                self._solver.addCol(cost, 0, math.inf, len(rows), rows, [*items[at].tolist(), 1])
        self._budget.charge(30 * (len(self._columns) - before))
        return len(self._columns) > before
