"""Packs whole blocks, by a linear program whose columns each fill one block.

The program over bins can put half a set in every block, and rounding then loses a little in each. Here all
but a few blocks come out whole, however many there are.
"""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.exact.program import new_solver
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.block_patterns import BlockPatterns, Unsuitable
from rlplacement.planner.patterns.exchanging import best_exchanges
from rlplacement.planner.patterns.packing import Packing, Solution
from rlplacement.planner.patterns.program import (
    LEAST_GAIN,
    MOST_ROUNDS,
    PRICE_STEPS,
    SHORTFALL_COST,
    TOLERANCE,
    Fractions,
    run_solver,
)

# While items are left over, the blocks exchange their fillings, at most this many times.
_EXCHANGES = 12
# Before each of those, every block is filled again with errors of up to these shares in the prices.
_PRICE_ERRORS = (0.001, 0.001, 0.01, 0.01, 0.03, 0.1, 0.1, 0.3)
# It is also filled with the prices of the missing items raised by up to these shares.
_PRICE_RISES = (0.1, 0.5, 4)


class _Filling(NamedTuple):
    """One way to fill a block: a pattern for each of its bins, and the items that those make."""

    block: int
    patterns: Numbers
    items: Numbers


def pack_blocks(packing: Packing, budget: Budget) -> Solution | None:
    """Returns a solution that may leave a few pieces over, or None if this method does not suit."""
    try:
        program = _BlockProgram(packing, BlockPatterns(packing, budget), budget)
        chosen = program.rounded()
    except (Unsuitable, GaveUp):
        return None
    with suppress(GaveUp):
        for _ in range(_EXCHANGES):
            if (program.missing(chosen) <= 0).all():
                break
            chosen = program.exchanged(chosen)
    return program.solution(chosen)


class _BlockProgram:
    """Uses the fewest bins. It has a row for each kind of item, and one for each block."""

    def __init__(self, packing: Packing, options: BlockPatterns, budget: Budget) -> None:
        self._packing, self._options, self._budget = packing, options, budget
        per_item, self._blocks = options.pieces_per_item, len(options.blocks)
        self._demand = packing.totals // per_item
        self._sizes = packing.sizes[packing.rows_of[0, : len(per_item)]] * per_item
        self._columns: list[_Filling] = []
        # For each block, its fillings so far, by their items.
        self._known: list[dict[bytes, _Filling]] = [{} for _ in options.blocks]
        self._draw = random.Random(0)

        budget.spend(2_000 + 10 * self._blocks)
        self._solver = solver = new_solver()
        lower = np.concatenate([self._demand, np.full(self._blocks, -math.inf)])
        upper = np.concatenate([np.full(len(per_item), math.inf), np.ones(self._blocks)])
        solver.addRows(len(lower), lower, upper, 0, [], [], [])
        for row, size in enumerate((self._sizes / 1000).tolist()):
            solver.addCol(size * SHORTFALL_COST, 0, math.inf, 1, [row], [1])
        self._first_column = len(per_item)
        # This is what each item is worth while all blocks are open.
        self._worth = self._solve({})[1]

    def rounded(self) -> list[_Filling]:
        """Settles one block after another, the surest first. A block that is not needed stays empty."""
        settled: dict[int, int] = {}
        while len(settled) < self._blocks:
            uses = self._solve(settled)[0].round(6)
            used = [at for at in np.flatnonzero(uses).tolist() if self._columns[at].block not in settled]
            if not used:
                break
            whole = [at for at in used if uses[at] > 1 - TOLERANCE]
            settled |= {self._columns[at].block: at for at in whole or [max(used, key=uses.__getitem__)]}
        nothing = np.zeros_like(self._packing.most), np.zeros_like(self._demand)
        return [
            self._columns[settled[block]] if block in settled else _Filling(block, *nothing)
            for block in range(self._blocks)
        ]

    def missing(self, chosen: Sequence[_Filling]) -> Numbers:
        return self._demand - sum(each.items for each in chosen)

    def exchanged(self, chosen: Sequence[_Filling]) -> list[_Filling]:
        """Returns a filling for each block, with no more missing than before."""
        # Many fillings are worth the same. Prices alone find only the extreme ones, and bonuses the others.
        least_error = _PRICE_ERRORS[0] * float(self._worth.mean())
        for error in _PRICE_ERRORS:
            most = error * float(self._worth.mean())
            worth = self._worth + most * (2 * self._random(len(self._worth)) - 1)
            self._fill(np.arange(self._blocks), worth, most * self._random(len(self._options.patterns)))
        # These fillings hold more of what is missing, at the expense of items that other blocks could take.
        is_missing = self.missing(chosen) > 0
        for rise in _PRICE_RISES:
            worth = self._worth * (1 + rise * is_missing * self._random(len(is_missing)))
            self._fill(
                np.arange(self._blocks), worth, self._random(len(self._options.patterns)) * least_error
            )
        options = [
            [each, *self._known[each.block].values()] for each in self._draw.sample(chosen, len(chosen))
        ]
        changes = [np.array([each.items for each in own]) - own[0].items for own in options]
        best = best_exchanges(changes, self.missing(chosen), self._sizes, self._budget)
        return [own[at] for own, at in zip(options, best, strict=True)]

    def solution(self, chosen: Sequence[_Filling]) -> Solution:
        packing, patterns = self._packing, np.zeros_like(self._packing.most)
        for each in chosen:
            bins = self._options.blocks[each.block]
            patterns[bins] = each.patterns[: len(bins)]
        spare = -packing.missing(patterns, np.zeros(len(packing.sets), np.int64))
        counts = [min(each.most, spare[each.rows[1]] // -each.coefficients[1]) for each in packing.sets]
        return Solution(patterns, np.array(counts, np.int64))

    def _solve(self, settled: Mapping[int, int]) -> tuple[Fractions, Fractions]:
        """Adds columns for the open blocks until none helps. `settled` has the column of each other block.

        Returns how much of each column is used, and what each item is worth.
        """
        count, items = len(self._columns), len(self._demand)
        lower, upper = np.zeros(count), np.full(count, math.inf)
        lower[list(settled.values())] = 1
        self._solver.changeColsBounds(count, self._first_column + np.arange(count), lower, upper)
        open_blocks = np.array([each for each in range(self._blocks) if each not in settled])
        for rounds_left in reversed(range(MOST_ROUNDS)):
            values, duals = run_solver(self._solver, items + self._blocks, len(self._columns), self._budget)
            if not rounds_left or not self._add_helpful(open_blocks, duals[:items], duals[items:]):
                break
        return values[self._first_column :], duals[:items]

    def _add_helpful(self, blocks: Numbers, item_duals: Fractions, block_duals: Fractions) -> bool:
        before, rows = len(self._columns), range(len(item_duals))
        # A bin that stays empty saves its cost.
        for each in self._fill(blocks, item_duals, np.where(self._options.patterns.any(axis=1), 0.0, 1.0)):
            bins = int(each.patterns.any(axis=1).sum())
            if each.items @ item_duals + block_duals[each.block] - bins > LEAST_GAIN:
                self._columns.append(each)
                entries = [*rows, len(rows) + each.block], [*each.items.tolist(), 1]
                self._solver.addCol(bins, 0, math.inf, len(rows) + 1, *entries)
        self._budget.charge(30 * (len(self._columns) - before))
        return len(self._columns) > before

    def _fill(self, blocks: Numbers, worth: Fractions, bonuses: Fractions) -> list[_Filling]:
        """Finds the best filling of each of these blocks, and keeps it for the exchanges."""
        per_item = self._options.pieces_per_item
        # With a price of at least 1 for each piece, room that is left over is filled.
        patterns = self._options.best(blocks, _in_steps(worth) + per_item, _in_steps(bonuses))
        found = list(map(_Filling, blocks.tolist(), patterns, patterns.sum(axis=1) // per_item))
        for each in found:
            self._known[each.block].setdefault(each.items.tobytes(), each)
        return found

    def _random(self, count: int) -> Fractions:
        """Draws numbers from 0 to 1. Python's generator gives the same in every version, unlike numpy's."""
        return np.frombuffer(self._draw.randbytes(count), np.uint8) / 255


def _in_steps(prices: Fractions) -> Numbers:
    return (np.maximum(prices, 0) * PRICE_STEPS).round().astype(np.int64)
