"""The linear program over patterns, solved by column generation with HiGHS.

It chooses how often to use each known pattern, in fractions, so that it uses the fewest bins. A row may fall
short, at a high cost, so it always has a solution. Its duals are a price for each piece, and a pattern that
is worth more at those prices than it costs becomes a new column.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.budget import Budget, GaveUp
from rlplacement.planner.exact.program import new_solver
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.knapsack import BestPatterns, best_patterns
from rlplacement.planner.patterns.packing import Packing, alike, most_weight, most_within

if TYPE_CHECKING:
    import highspy

Fractions = NDArray[np.float64]

OPEN = -1
TOLERANCE = 1e-5
# Prices are rounded to whole numbers of this part of a bin's cost, so that a proof needs no floating point.
PRICE_STEPS = 2**20
# Falling short by a bin's worth of pieces costs as much as this many bins.
SHORTFALL_COST = 50
MOST_ROUNDS = 60
LEAST_GAIN = 1e-3
# Once rounding has begun, few new columns are needed, so this many kinds of bin are priced first.
_KINDS_AT_ONCE = 24


class Decided(NamedTuple):
    """What rounding has settled so far."""

    patterns: Numbers
    # For each kind of bin, how many of its bins have their pattern. They are its first ones.
    closed: Numbers
    # OPEN where a count is not settled.
    set_counts: Numbers


class Relaxed(NamedTuple):
    """A solution for the bins and sets that are not decided."""

    uses: Fractions
    set_counts: Fractions
    # The bins used, with the decided ones, and the pieces that are missing, in bins.
    bins: float
    shortfall: float

    def is_as_good_as(self, other: "Relaxed") -> bool:
        whole_bins = math.ceil(other.bins - TOLERANCE)
        return self.shortfall <= other.shortfall + TOLERANCE and self.bins <= whole_bins + TOLERANCE


def run_solver(
    solver: "highspy.Highs", rows: int, columns: int, budget: Budget
) -> tuple[Fractions, Fractions]:
    """Returns the columns' values and the rows' duals, or raises GaveUp if the budget does not reach."""
    per_iteration = 10 + (rows + columns // 4) // 30
    solver.setOptionValue("simplex_iteration_limit", min(2**30, max(0, budget.left) // per_iteration))
    solver.run()
    budget.charge(300 + 2 * (rows + columns) + per_iteration * solver.getInfo().simplex_iteration_count)
    if solver.getModelStatus().name != "kOptimal":
        raise GaveUp
    solution = solver.getSolution()
    return np.array(solution.col_value), np.array(solution.row_dual)


class PatternProgram:
    """Has a column for each known pattern of each kind of bin, and keeps them between solves."""

    def __init__(self, packing: Packing, budget: Budget) -> None:
        self.packing, self.budget = packing, budget
        usable = packing.usable_bins()
        # The bins of each kind.
        kinds_of_bin = alike(packing.most, packing.room, packing.rows_of, packing.costs[:, None])
        self.kinds = [same for same in kinds_of_bin if usable[same[0]]]
        first = [same[0] for same in self.kinds]
        self._most, self._room = packing.most[first], packing.room[first]
        self.rows_of = packing.rows_of[first]
        self.counts = np.array([len(same) for same in self.kinds], np.int64)
        # For each column, its kind of bin and its pattern.
        self.kind_of, self.patterns = np.zeros(0, np.int64), np.zeros((0, len(packing.totals)), np.int64)
        self._known: set[tuple[int, bytes]] = set()
        self._costs = packing.costs[first]
        # These are proved, and only while nothing is decided and no wider rule exists.
        self.fewest_bins = 0
        # At these prices the job is worth more than all the bins can hold.
        self.proof: Numbers | None = None

        rows, kinds = len(packing.demand), len(self.kinds)
        budget.spend(2_000 + 10 * (rows + kinds))
        self._solver = solver = new_solver()
        unbounded = np.full(rows + kinds, math.inf)
        solver.addRows(rows + kinds, -unbounded, unbounded, 0, [], [], [])
        for row, size in enumerate(packing.sizes.tolist()):
            solver.addCol(size * SHORTFALL_COST / 1000, 0, math.inf if size else 0, 1, [row], [1])
        for each in packing.sets:
            solver.addCol(0, 0, each.most, len(each.rows), list(each.rows), list(each.coefficients))
        self._set_columns = np.arange(rows, rows + len(packing.sets))
        self._set_most = np.array([each.most for each in packing.sets], np.int64)
        self._first_pattern = rows + len(packing.sets)

    @property
    def is_impossible(self) -> bool:
        return self.proof is not None

    def nothing_decided(self) -> Decided:
        patterns = np.zeros_like(self.packing.most)
        return Decided(patterns, np.zeros_like(self.counts), np.full(len(self.packing.sets), OPEN))

    def learn_from(self, other: "PatternProgram", wanted: Iterable[int]) -> None:
        """Starts with these columns of a program for the same bins, each for all the bins that it suits."""
        kind_of_bin = {each: kind for kind, same in enumerate(self.kinds) for each in same}
        ours = [
            dict.fromkeys(kind_of_bin[each] for each in same if each in kind_of_bin) for same in other.kinds
        ]
        pairs = [(kind, column) for column in wanted for kind in ours[other.kind_of[column]]]
        self._add_columns([kind for kind, _ in pairs], other.patterns[[column for _, column in pairs]])

    def ignore_bins_used(self) -> None:
        """From now on only the shortfall counts, which gives the prices that prove a job too large."""
        self._costs, count = np.zeros_like(self._costs), len(self.kind_of)
        self._solver.changeColsCost(count, self._first_pattern + np.arange(count), np.zeros(count))

    def allowance(self, decided: Decided) -> Numbers:
        """Returns the most that one more pattern may add to each row, or take from it if it is a limit."""
        set_counts = np.where(decided.set_counts == OPEN, 0, decided.set_counts)
        missing = self.packing.missing(decided.patterns, set_counts)
        for position in np.flatnonzero(decided.set_counts == OPEN).tolist():
            rows, coefficients, most = self.packing.sets[position]
            for row, coefficient in zip(rows[1:], coefficients[1:], strict=True):
                missing[row] -= coefficient * most
        return np.where(self.packing.sizes > 0, np.maximum(missing, 0), -missing)

    def solve(self, decided: Decided, enough: Relaxed | None = None, rounds: int = MOST_ROUNDS) -> Relaxed:
        """Adds columns until none helps, or until the solution is as good as `enough` once it is rounded."""
        most = self._restrict(decided) * (decided.closed < self.counts)[:, None]
        proves = not decided.closed.any() and not self.packing.has_wider_rules
        for rounds_left in reversed(range(rounds)):
            relaxed, duals = self._run(int(decided.closed @ self._costs))
            if not rounds_left or relaxed.is_as_good_as(
                enough or relaxed._replace(shortfall=0, bins=self.fewest_bins)
            ):
                break
            rows = len(self.packing.demand)
            prices = (np.maximum(duals[:rows], 0) * PRICE_STEPS).round().astype(np.int64)
            # With a price of at least 1, room that is left over is filled, which makes better columns.
            prices += self.packing.sizes > 0
            # A limit's price can make a piece worth less than nothing, and a pattern then leaves it out.
            values = np.maximum(prices[self.rows_of] @ self.packing.coefficients, 0)
            # A bin that is scarce costs more.
            costs = self._costs - duals[rows:]
            if proves:
                best = self._best_patterns(values, most, self._room)
                self._raise_bound(prices, best.bounds)
                if self.is_impossible or not self._add_helpful(np.arange(len(most)), best, costs):
                    break
            elif not self._price_some(values, most, costs):
                break
        return relaxed

    def _price_some(self, values: Numbers, most: Numbers, costs: Fractions) -> bool:
        """Adds columns for the most promising kinds of bin that have a helpful one. Says whether any has."""
        weights, at_most = self.packing.weights, (values * most).sum(axis=1)
        for own, room in zip(weights, self._room.T, strict=True):
            at_most = np.minimum(at_most, most_weight(values, most, own, room))
        promise = at_most / PRICE_STEPS - costs
        kinds = np.argsort(-promise.round(6), kind="stable")[: int((promise > LEAST_GAIN).sum())]
        start, count = 0, _KINDS_AT_ONCE
        while len(some := kinds[start : start + count]):
            best = self._best_patterns(values[some], most[some], self._room[some])
            if self._add_helpful(some, best, costs):
                return True
            start, count = start + count, 3 * count
        return False

    def _best_patterns(self, values: Numbers, most: Numbers, room: Numbers) -> BestPatterns:
        weights, kinds = self.packing.weights, np.arange(len(most))
        options = [
            best_patterns(values, most * own, weights, room, self.budget) for own in self.packing.sharing
        ]
        patterns, worth, bounds = map(np.array, zip(*options, strict=True))
        return BestPatterns(patterns[worth.argmax(axis=0), kinds], worth.max(axis=0), bounds.max(axis=0))

    def _add_helpful(self, kinds: Numbers, best: BestPatterns, costs: Fractions) -> bool:
        helps = best.values / PRICE_STEPS - costs[kinds] > LEAST_GAIN
        return self._add_columns(kinds[helps].tolist(), best.patterns[helps])

    def _raise_bound(self, prices: Numbers, bounds: Numbers) -> None:
        """At any prices, the bins of a packing are together worth at least as much as the job."""
        worth = np.cumsum(np.sort(np.repeat(bounds, self.counts))[::-1])
        needed = int(np.searchsorted(worth, prices @ self.packing.demand)) + 1
        if needed > len(worth):
            self.proof = prices
        if self.packing.costs.all():
            self.fewest_bins = max(self.fewest_bins, needed)

    def _restrict(self, decided: Decided) -> Numbers:
        """Leaves only the columns that fit in what is still wanted. Returns that limit, by kind and piece."""
        packing, solver, rows = self.packing, self._solver, len(self.packing.demand)
        self.budget.spend(300 + len(packing.most) // 4 + 2 * len(packing.sets) + len(self.kind_of) // 2)
        missing = packing.missing(decided.patterns, np.zeros_like(decided.set_counts))
        lower = np.concatenate([missing, np.full(len(self.kinds), -math.inf)])
        upper = np.concatenate([np.full(rows, math.inf), self.counts - decided.closed])
        solver.changeRowsBounds(len(lower), np.arange(len(lower)), lower, upper)  # type: ignore[attr-defined]
        is_open, counts = decided.set_counts == OPEN, decided.set_counts
        bounds = np.where(is_open, 0, counts), np.where(is_open, self._set_most, counts)
        solver.changeColsBounds(len(counts), self._set_columns, *bounds)

        allowed, entries = self.allowance(decided)[self.rows_of], np.abs(packing.coefficients)
        fits = (self.patterns @ entries.T <= allowed[self.kind_of]).min(axis=1)
        columns = self._first_pattern + np.arange(len(fits))
        solver.changeColsBounds(len(fits), columns, np.zeros(len(fits)), np.where(fits, math.inf, 0))
        return most_within(self._most, entries, allowed)

    def _run(self, closed: int) -> tuple[Relaxed, Fractions]:
        rows, first = len(self.packing.demand), self._first_pattern
        values, duals = run_solver(self._solver, rows + len(self.kinds), len(self.kind_of), self.budget)
        shortfall = math.fsum((values[:rows] * self.packing.sizes).tolist()) / 1000
        bins = closed + math.fsum((values[first:] * self._costs[self.kind_of]).tolist())
        return Relaxed(values[first:], values[rows:first], bins, shortfall), duals

    def _add_columns(self, kinds: list[int], patterns: Numbers) -> bool:
        """Adds those that are new, and says whether there were any."""
        new = []
        for position, key in enumerate(zip(kinds, map(np.ndarray.tobytes, patterns), strict=True)):
            if key not in self._known:
                self._known.add(key)
                new.append(position)
        if not new:
            return False
        kind_of, patterns, count = np.array(kinds)[new], patterns[new], len(new)
        rows = np.column_stack([self.rows_of[kind_of], len(self.packing.demand) + kind_of])
        entries = np.column_stack([patterns @ self.packing.coefficients.T, np.ones(count)])
        present = entries != 0
        starts = np.concatenate([[0], present.sum(axis=1).cumsum()[:-1]])
        bounds = np.zeros(count), np.full(count, math.inf)
        costs = self._costs[kind_of].astype(float)
        self._solver.addCols(
            count, costs, *bounds, int(present.sum()), starts, rows[present], entries[present]
        )
        self.kind_of = np.concatenate([self.kind_of, kind_of])
        self.patterns = np.vstack([self.patterns, patterns])
        return True
