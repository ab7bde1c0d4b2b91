"""Turns the linear program's fractions into a whole pattern for each bin.

It settles a few numbers at a time and solves again, so the rest makes up for each rounding. Pieces may be
left over in the end.
"""

import math
from collections.abc import Sequence

import numpy as np

from rlplacement.planner.patterns.packing import Solution
from rlplacement.planner.patterns.program import OPEN, TOLERANCE, Decided, PatternProgram, Relaxed

# Each step settles half of the numbers that are not whole, and at least this many.
_LEAST_SETTLED = 4
_ROUNDS_OF_A_STEP = 3


class Rounding:
    """Settles the number of sets in each domain first, and then the bins' patterns.

    No rounding is taken back, as it is cheaper to repack the few bins that it harms.
    """

    def __init__(self, program: PatternProgram, relaxed: Relaxed, *, saves_bins: bool) -> None:
        self._program, self._decided, self._relaxed = program, program.nothing_decided(), relaxed
        self._saves_bins = saves_bins

    def run(self) -> Solution:
        while fractional := self._fractional_sets():
            self._settle(self._with_rounded_sets(_first_half(fractional)))
        set_counts = self._relaxed.set_counts.round().astype(np.int64)
        self._decided = self._decided._replace(set_counts=set_counts)
        while (uses := self._relaxed.uses).max(initial=0) > TOLERANCE:
            whole = np.repeat(np.arange(len(uses)), np.floor(uses + TOLERANCE).astype(np.int64)).tolist()
            most_used = np.argsort(-uses.round(6), kind="stable")[: int((uses > TOLERANCE).sum())].tolist()
            self._settle(self._with_columns(whole or _first_half(most_used)))
        return Solution(self._decided.patterns, set_counts)

    def _settle(self, decided: Decided) -> None:
        enough = self._relaxed if self._saves_bins else self._relaxed._replace(bins=len(decided.patterns))
        self._decided, self._relaxed = decided, self._program.solve(decided, enough, _ROUNDS_OF_A_STEP)

    def _fractional_sets(self) -> list[int]:
        """The closest to a whole number come first."""
        counts = self._relaxed.set_counts
        distance = np.abs(counts - counts.round()).round(6)
        order = np.argsort(distance, kind="stable")
        return order[(distance[order] > TOLERANCE) & (self._decided.set_counts[order] == OPEN)].tolist()  # type: ignore[no-any-return]

    def _with_rounded_sets(self, positions: Sequence[int]) -> Decided:
        set_counts, values, carried = self._decided.set_counts.copy(), self._relaxed.set_counts, 0.0
        for position in positions:
            # The errors of a step cancel out, so that its total stays as it is.
            set_counts[position] = math.floor(values[position]) + (values[position] % 1 + carried >= 0.5)
            carried += values[position] - set_counts[position]
        # Counts that are whole already stay, or the next solution would break them up again.
        whole = values.round().astype(np.int64)
        is_whole = (np.abs(values - whole) <= TOLERANCE) & (whole > 0)
        return self._decided._replace(set_counts=np.where(is_whole & (set_counts == OPEN), whole, set_counts))

    def _with_columns(self, columns: Sequence[int]) -> Decided:
        """Gives each of these patterns a bin, unless those before it have made it needless or impossible."""
        program, decided = self._program, self._decided
        patterns, closed = decided.patterns.copy(), decided.closed.copy()
        allowance = program.allowance(decided)
        entries = np.abs(program.patterns[columns] @ program.packing.coefficients.T)
        for column, own in zip(columns, entries, strict=True):
            kind = program.kind_of[column]
            rows = program.rows_of[kind]
            if closed[kind] < program.counts[kind] and (own <= allowance[rows]).all():
                patterns[program.kinds[kind][closed[kind]]] = program.patterns[column]
                closed[kind] += 1
                allowance[rows] -= own
        return decided._replace(patterns=patterns, closed=closed)


def _first_half(positions: list[int]) -> list[int]:
    return positions[: max(_LEAST_SETTLED, len(positions) // 2)]
