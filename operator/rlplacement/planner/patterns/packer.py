"""Solves a Packing: a pattern for each bin if it finds them, and what it can prove if it does not."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.blocks import pack_blocks
from rlplacement.planner.patterns.packing import Packing, Solution
from rlplacement.planner.patterns.program import MOST_ROUNDS, TOLERANCE, PatternProgram, Relaxed
from rlplacement.planner.patterns.repacking import repack
from rlplacement.planner.patterns.rounding import Rounding

_ROUNDS_TO_START = 8
# The rest is for repacking what the blocks leave over.
_SHARE_FOR_BLOCKS = 0.5


class Packed(NamedTuple):
    solution: Solution | None
    is_impossible: bool = False
    # No solution uses fewer bins than this.
    fewest_bins: int = 0
    # If it is impossible, these may be prices at which the job is worth more than the bins can hold.
    prices: Numbers | None = None


def cannot_hold(bins: Counter[int], pieces: Counter[int], budget: Budget) -> bool:
    """Whether bins and pieces that have only a size, each counted by that size, are proved not to pack."""
    room = np.repeat(list(bins), list(bins.values()))[:, None]
    budget.charge(3 * len(room))
    packing = Packing.plain(
        np.array(list(pieces.values())), np.array([list(pieces)]), room, np.ones((1, len(pieces)), np.int64)
    )
    return pack(packing, budget, fewer_than=0).is_impossible


def pack(packing: Packing, budget: Budget, fewer_than: int | None = None) -> Packed:
    """With `fewer_than`, only a solution that costs fewer bins than that is of interest.

    So with 0 it solves only the linear program, and may not notice that there is no solution.
    """
    if not packing.most.any(axis=0).all():
        return Packed(None, is_impossible=True)
    fewest = 0
    try:
        program, relaxed = _relax(packing, budget)
        fewest = program.fewest_bins
        if program.is_impossible or (fewer_than is not None and relaxed.bins > fewer_than - 1 + TOLERANCE):
            return Packed(None, program.is_impossible, fewest, program.proof)
        # Under wider rules the bins differ by domain, and the fewest take far longer to find than any.
        saves_bins = fewer_than is not None or not packing.has_wider_rules
        start = None if saves_bins else pack_blocks(packing, budget.part(_SHARE_FOR_BLOCKS))
        solution = repack(packing, start or _round(packing, program, relaxed, saves_bins=saves_bins), budget)
    except GaveUp:
        return Packed(None, False, fewest)
    return Packed(solution, solution is None, fewest)


def _round(packing: Packing, program: PatternProgram, relaxed: Relaxed, *, saves_bins: bool) -> Solution:
    """`program` and its solution leave out the wider rules."""
    if packing.has_wider_rules:
        first, program = program, PatternProgram(packing, program.budget)
        program.learn_from(first, np.flatnonzero(relaxed.uses > TOLERANCE).tolist())
        enough = relaxed if saves_bins else relaxed._replace(bins=len(packing.most))
        relaxed = program.solve(program.nothing_decided(), enough)
    return Rounding(program, relaxed, saves_bins=saves_bins).run()


def _relax(packing: Packing, budget: Budget) -> tuple[PatternProgram, Relaxed]:
    program = PatternProgram(packing.without_wider_rules(), budget)
    # Under wider rules this is only a start, so the last fraction of a bin is not worth the work.
    relaxed = program.solve(
        program.nothing_decided(), rounds=_ROUNDS_TO_START if packing.has_wider_rules else MOST_ROUNDS
    )
    if relaxed.shortfall > TOLERANCE and not program.is_impossible:
        program.ignore_bins_used()
        relaxed = program.solve(program.nothing_decided())
    return program, relaxed
