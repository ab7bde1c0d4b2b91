"""Turns the linear program's fractions into a whole pattern for each bin.

It settles a few numbers at a time and solves again, so the rest makes up for each rounding. Pieces may be
left over in the end.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rlplacement.planner.patterns.packing import Solution
from rlplacement.planner.patterns.program import (
    MOST_ROUNDS,
    OPEN,
    TOLERANCE,
    Decided,
    PatternProgram,
    Relaxed,
)

# If a rounding leaves pieces over, this many others are tried in its place.
_ALTERNATIVES = 3
# After this much work, no rounding is taken back. It is cheaper to repack the few bins that it harms.
_CAREFUL_WORK = 200_000
_HASTY_ROUNDS = 3


class Rounding:
    """Settles the number of sets in each domain first, and then the bins' patterns."""

    def __init__(self, program: PatternProgram, relaxed: Relaxed, *, saves_bins: bool) -> None:
        self._program, self._decided, self._relaxed = program, program.nothing_decided(), relaxed
        self._saves_bins, self._batch = saves_bins, len(program.kinds)
        self._hasty_from = program.budget.left - _CAREFUL_WORK

    def run(self) -> Solution:
        while fractional := self._fractional_sets():
            self._step(len(fractional), self._with_rounded_sets)
        set_counts = self._relaxed.set_counts.round().astype(np.int64)
        self._decided = self._decided._replace(set_counts=set_counts)
        while (uses := self._relaxed.uses).max(initial=0) > TOLERANCE:
            whole = np.floor(uses + TOLERANCE).astype(np.int64)
            if whole.any():
                self._decided = self._with_columns(np.repeat(np.arange(len(uses)), whole).tolist())
                self._relaxed = self._solve(self._decided)
            else:
                self._step(int((uses > TOLERANCE).sum()), self._with_rounded_patterns)
        return Solution(self._decided.patterns, set_counts)

    def _solve(self, decided: Decided) -> Relaxed:
        enough = self._relaxed if self._saves_bins else self._relaxed._replace(bins=len(decided.patterns))
        return self._program.solve(decided, enough, _HASTY_ROUNDS if self._is_hasty else MOST_ROUNDS)

    @property
    def _is_hasty(self) -> bool:
        return self._program.budget.left < self._hasty_from

    def _step(self, options: int, rounded: Callable[[int, int], Decided]) -> None:
        """`rounded(count, alternative)` settles that many numbers. A batch that does harm is halved."""
        if self._is_hasty:
            self._decided = rounded(max(4, options // 2), 0)
            self._relaxed = self._solve(self._decided)
            return
        self._batch = min(self._batch, max(1, options // 3))
        tried: list[tuple[Relaxed, Decided]] = []
        while len(tried) <= min(_ALTERNATIVES, options):
            decided = rounded(self._batch, len(tried))
            relaxed = self._solve(decided)
            if relaxed.shortfall <= self._relaxed.shortfall + TOLERANCE:
                self._relaxed, self._decided, self._batch = relaxed, decided, self._batch * 2
                return
            if self._batch > 1:
                self._batch //= 2
            else:
                tried.append((relaxed, decided))
        self._relaxed, self._decided = min(tried, key=lambda each: each[0].shortfall)

    def _fractional_sets(self) -> list[int]:
        """The closest to a whole number come first."""
        counts = self._relaxed.set_counts
        distance = np.abs(counts - counts.round()).round(6)
        order = np.argsort(distance, kind="stable")
        return order[(distance[order] > TOLERANCE) & (self._decided.set_counts[order] == OPEN)].tolist()  # type: ignore[no-any-return]

    def _with_rounded_sets(self, count: int, alternative: int) -> Decided:
        """Every other alternative rounds the other way."""
        set_counts, fractional, carried = self._decided.set_counts.copy(), self._fractional_sets(), 0.0
        for position in fractional[alternative // 2 :][:count]:
            value = self._relaxed.set_counts[position]
            # The errors of a batch cancel out, so that its total stays as it is.
            upwards = (value % 1 + carried >= 0.5) != alternative % 2
            set_counts[position] = math.floor(value) + upwards
            carried += value - set_counts[position]
        if self._is_hasty:
            # Counts that are whole already stay, or the next solution would break them up again.
            whole = self._relaxed.set_counts.round().astype(np.int64)
            is_whole = (np.abs(self._relaxed.set_counts - whole) <= TOLERANCE) & (whole > 0)
            set_counts = np.where(is_whole & (set_counts == OPEN), whole, set_counts)
        return self._decided._replace(set_counts=set_counts)

    def _with_rounded_patterns(self, count: int, alternative: int) -> Decided:
        uses = self._relaxed.uses.round(6)
        most_used = np.argsort(-uses, kind="stable")[: int((uses > TOLERANCE).sum())].tolist()
        return self._with_columns(most_used[alternative % len(most_used) :][:count])

    def _with_columns(self, columns: Sequence[int]) -> Decided:
        """Gives each of these patterns a bin, unless those before it have made it needless or impossible."""
        program, decided = self._program, self._decided
        patterns, closed, allowance = (
            decided.patterns.copy(),
            decided.closed.copy(),
            program.allowance(decided),
        )
        entries = np.abs(program.patterns[columns] @ program.packing.coefficients.T)
        for column, own in zip(columns, entries, strict=True):
            kind = program.kind_of[column]
            rows = program.rows_of[kind]
            if closed[kind] < program.counts[kind] and (own <= allowance[rows]).all():
                patterns[program.kinds[kind][closed[kind]]] = program.patterns[column]
                closed[kind] += 1
                allowance[rows] -= own
        return decided._replace(patterns=patterns, closed=closed)
