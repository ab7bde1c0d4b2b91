"""Finds room for the pieces that rounding left over, by packing a few bins anew, again and again.

Two methods take turns. An integer program is exact, but only quick on a handful of bins. Rounding the linear
program once more takes whole blocks, so it can move sets between them.
"""

import math
import random
from itertools import compress

import numpy as np

from rlplacement.planner.budget import Budget
from rlplacement.planner.exact.program import Program, Terms
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.packing import Packing, Solution, alike
from rlplacement.planner.patterns.program import PatternProgram, Relaxed
from rlplacement.planner.patterns.rounding import Rounding

# The integer program starts with this many bins, and takes more each time that it fails.
_FEWEST_BINS, _MOST_BINS = 6, 16
_BRANCHES = 30
# Rounding takes this many times as many bins as the integer program.
_ROUNDING_FACTOR = 4
# Rounding helps less often, so the work that it wastes counts this many times.
_ROUNDING_PENALTY = 3
# A shortfall is counted in thousandths of a bin. Beyond a few bins, the integer program would be too slow.
_BIN = 1_000
_MOST_EXACT_SHORTFALL = 3 * _BIN


def repack(packing: Packing, solution: Solution, budget: Budget) -> Solution | None:
    """Returns a solution in which no row is short, or None if it proves that there is none."""
    neighbourhoods, size = _Neighbourhoods(packing), _FEWEST_BINS
    # The next turn goes to the method that has done less work since it last helped.
    wasted = {"exact": 0, "rounding": 0}
    while shortfall := packing.shortfall(solution):
        if not neighbourhoods.usable_bins:
            return None
        at_start = budget.left
        budget.spend(1_000 + 4 * len(packing.most) + 3 * len(packing.sets))
        method = min(wasted, key=wasted.__getitem__) if shortfall < _MOST_EXACT_SHORTFALL else "rounding"
        if method == "exact":
            bins = neighbourhoods.choose(solution, size)
        else:
            bins = neighbourhoods.choose(solution, _ROUNDING_FACTOR * size + 2 * shortfall // _BIN)
        part, sets = packing.part(bins, solution)
        before = part.shortfall(Solution(solution.patterns[bins], solution.set_counts[sets]))
        found, proved = (
            _solve_exactly(part, before, budget) if method == "exact" else (_round(part, budget), False)
        )
        after = part.shortfall(found) if found else math.inf
        if after and proved and len(bins) == neighbourhoods.usable_bins:
            return None
        # An equally good solution is taken too, since it may lead to a better one.
        if found and after <= before:
            solution = Solution(solution.patterns.copy(), solution.set_counts.copy())
            solution.patterns[bins], solution.set_counts[sets] = found
        if after < before:
            wasted[method] = 0
        else:
            wasted[method] += (at_start - budget.left) * (1 if method == "exact" else _ROUNDING_PENALTY)
            size = size + 1 if size < _MOST_BINS else _FEWEST_BINS
    return solution


class _Neighbourhoods:
    """Chooses bins to pack anew: some where a piece is missing, some with room left, and some at random."""

    def __init__(self, packing: Packing) -> None:
        self._packing, self._draw = packing, random.Random(0)
        usable = packing.usable_bins()
        self.usable_bins = sum(usable)
        self._domains = [
            own for same in alike(packing.rows_of) if (own := [each for each in same if usable[each]])
        ]

    def choose(self, solution: Solution, size: int) -> list[int]:
        """Takes about `size` bins. It takes them in runs from one domain, so that a whole set can move."""
        packing, draw, left = self._packing, self._draw, self._room_left(solution).tolist()
        is_short = (packing.missing(*solution) > 0)[packing.rows_of].max(axis=1).tolist()
        run = max(1, size // draw.randint(2, 4)) if len(self._domains) > 1 else 1
        shuffled = [draw.sample(own, len(own)) for own in self._domains]
        runs = [own[start : start + run] for own in shuffled for start in range(0, len(own), run)]
        draw.shuffle(runs)
        roomy = sorted(runs, key=lambda bins: -sum([left[each] for each in bins]) * draw.random())
        chosen: dict[int, None] = {}
        for wanted, thirds in (([own for own in roomy if is_short[own[0]]], 1), (roomy, 2), (runs, 3)):
            for bins in wanted:
                if 3 * len(chosen) >= thirds * size:
                    break
                chosen |= dict.fromkeys(bins)
        return list(chosen)

    def _room_left(self, solution: Solution) -> Numbers:
        """Returns what each bin has left of its first limit, in thousandths of the largest bin."""
        packing = self._packing
        if not len(packing.weights):
            sizes = packing.sizes[packing.rows_of[0, : len(packing.totals)]]
            return (packing.most - solution.patterns) @ sizes
        left: Numbers = packing.room[:, 0] - solution.patterns @ packing.weights[0]
        return left * 1000 // max(1, int(packing.room[:, 0].max()))


def _round(packing: Packing, budget: Budget) -> Solution:
    program = PatternProgram(packing, budget)
    anything = Relaxed(np.zeros(0), np.zeros(0), len(packing.most), 0)
    return Rounding(program, program.solve(program.nothing_decided(), anything), saves_bins=False).run()


def _solve_exactly(packing: Packing, most: int, budget: Budget) -> tuple[Solution | None, bool]:
    """Looks for the least shortfall, of at most this much. The flag says whether it is proved the least."""
    program = Program(math.inf)
    rows: list[Terms] = [[] for _ in packing.demand]
    counts = [[program.variable(limit) for limit in own] for own in packing.most.tolist()]
    for own, rooms, rows_of_bin in zip(counts, packing.room.tolist(), packing.rows_of.tolist(), strict=True):
        for weights, room in zip(packing.weights.tolist(), rooms, strict=True):
            program.at_most(list(zip(own, weights, strict=True)), room)
        for row, coefficients in zip(rows_of_bin, packing.coefficients.tolist(), strict=True):
            rows[row] += zip(own, coefficients, strict=True)
    for own in counts if len(packing.sharing) > 1 else ():
        chosen = [program.variable(1) for _ in packing.sharing]
        program.at_most([(each, 1) for each in chosen], 1)
        for count, allowed in zip(own, packing.sharing.T.tolist(), strict=True):
            limit = program.most_of([(count, 1)])
            program.at_most([(count, 1), *((each, -limit) for each in compress(chosen, allowed))], 0)
    sets = [program.variable(each.most) for each in packing.sets]
    for variable, each in zip(sets, packing.sets, strict=True):
        for row, coefficient in zip(each.rows, each.coefficients, strict=True):
            rows[row].append((variable, coefficient))
    shortfall: Terms = []
    for terms, demand, size in zip(rows, packing.demand.tolist(), packing.sizes.tolist(), strict=True):
        shortfall.append((program.variable(most // size if size else 0), size))
        program.at_least([*terms, (shortfall[-1][0], 1)], demand)
    values, proved = program.minimize(shortfall, most + 1, _BRANCHES, budget)
    if values is None:
        return None, proved
    numbers = np.array(values, np.int64)
    return Solution(numbers[np.array(counts)], numbers[np.array(sets, np.int64)]), proved
