"""The packing problem in numbers alone, and a solution of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rlplacement.planner.inputs.bulk import Numbers


class SetCount(NamedTuple):
    """A variable: how many sets of one kind are in one domain."""

    # Each set adds to its own row, and takes from the rows of the parts that it holds.
    rows: tuple[int, ...]
    coefficients: tuple[int, ...]
    most: int


@dataclass(frozen=True)
class Packing:
    """Choose a pattern for each bin, and each SetCount, so that every row reaches its `demand`.

    A row counts one kind of part, in the whole cluster or in one domain of the set that holds it. Or it is a
    limit on a domain that is wider than a bin, such as a spread, and then it counts downwards.
    """

    # A pattern has at most `most[bin]` of each piece, and `weights @ pattern` is at most `room[bin]`.
    most: Numbers
    weights: Numbers
    room: Numbers
    # A pattern adds `coefficients @ pattern` to the rows `rows_of[bin]`. The first of those are the pieces'.
    coefficients: Numbers
    rows_of: Numbers
    demand: Numbers
    # What it costs to leave a row one short, in thousandths of a bin. It is 0 for a limit, which must hold.
    sizes: Numbers
    # A set comes after the sets inside it.
    sets: Sequence[SetCount]
    # The number of pieces of each kind in the job.
    totals: Numbers
    # Using a bin costs 1, or 0 if the job is in it already.
    costs: Numbers
    # Exclusive pools keep some pieces apart. A pattern has only the pieces that one row of this has a 1 for.
    sharing: Numbers

    @property
    def has_wider_rules(self) -> bool:
        return len(self.demand) > len(self.totals)

    @staticmethod
    def plain(totals: Numbers, weights: Numbers, room: Numbers, sharing: Numbers) -> "Packing":
        """A packing with no wider rules, and with these limits in their simplest form."""
        divisors = np.maximum(np.gcd.reduce(weights, axis=1), 1)
        weights, room = weights // divisors[:, None], room // divisors
        most = most_within(np.tile(totals * sharing.max(axis=0), (len(room), 1)), weights, room)
        needed = _needed_limits(weights, room, most)
        return _plain(
            totals, most, weights[needed], np.minimum(room[:, needed], most @ weights[needed].T), sharing
        )

    def usable_bins(self) -> list[bool]:
        return [bool(each) for each in self.most.max(axis=1)]

    def without_wider_rules(self) -> "Packing":
        return replace(
            _plain(self.totals, self.most, self.weights, self.room, self.sharing), costs=self.costs
        )

    def only_bins(self, bins: Sequence[int]) -> "Packing":
        """The other bins keep their numbers, and hold nothing."""
        most = np.zeros_like(self.most)
        most[bins] = self.most[bins]
        served, sets = set(self.rows_of[bins].ravel().tolist()), []
        for each in self.sets:
            if served.issuperset(each.rows[1:]):
                served.add(each.rows[0])
                sets.append(each)
            else:
                sets.append(each._replace(most=0))
        return replace(self, most=most, sets=sets)

    def without_pattern(self, bins: Sequence[int], patterns: Numbers) -> "Packing":
        """Rules out the pattern that each of these bins has, by allowing it less of its smallest piece."""
        most = self.most.copy()
        for each in bins:
            piece = max(np.flatnonzero(patterns[each]), key=lambda piece: self.most[each, piece])
            most[each, piece] = patterns[each, piece] - 1
        return replace(self, most=most)

    def trim(self, bins: Sequence[int], patterns: Numbers) -> None:
        """Takes pieces out of these bins' patterns, the smallest first, until they are within the limits."""
        for each in bins:
            pattern = patterns[each]
            np.minimum(pattern, self.most[each], out=pattern)
            while (is_over := self.weights @ pattern > self.room[each]).any():
                helping = np.flatnonzero(pattern * self.weights[is_over].sum(axis=0))
                pattern[max(helping, key=lambda piece: self.most[each, piece])] -= 1

    def part(self, bins: Sequence[int], solution: "Solution") -> "tuple[Packing, list[int]]":
        """Returns the problem of packing these bins anew, and the positions of the sets that it has."""
        rows, chosen = set(self.rows_of[bins].ravel().tolist()), []
        for position, each in enumerate(self.sets):
            if not rows.isdisjoint(each.rows[1:]):
                chosen.append(position)
                rows.update(each.rows)
        patterns, set_counts = solution.patterns.copy(), solution.set_counts.copy()
        patterns[bins], set_counts[chosen] = 0, 0
        kept = sorted(rows)
        number = np.zeros(len(self.demand), np.int64)
        number[kept] = np.arange(len(kept))
        sets = [
            self.sets[at]._replace(rows=tuple(number[list(self.sets[at].rows)].tolist())) for at in chosen
        ]
        demand = self.missing(patterns, set_counts)[kept]
        own = {name: getattr(self, name)[bins] for name in ("most", "room", "costs")}
        rows_of = number[self.rows_of[bins]]
        return replace(self, **own, rows_of=rows_of, demand=demand, sizes=self.sizes[kept], sets=sets), chosen

    def shortfall(self, solution: "Solution") -> int:
        return int(np.maximum(self.missing(*solution), 0) @ self.sizes)

    def missing(self, patterns: Numbers, set_counts: Numbers) -> Numbers:
        """Returns how far each row is below its demand. It is negative where there is more than enough."""
        missing = self.demand.copy()
        np.subtract.at(missing, self.rows_of, patterns @ self.coefficients.T)
        for each, count in zip(self.sets, set_counts.tolist(), strict=True):
            for row, coefficient in zip(each.rows, each.coefficients, strict=True) if count else ():
                missing[row] -= coefficient * count
        return missing


class Solution(NamedTuple):
    patterns: Numbers
    set_counts: Numbers


def most_within(most: Numbers, weights: Numbers, room: Numbers) -> Numbers:
    """Lowers each bin's most of each piece to what these limits allow."""
    for own, available in zip(weights, room.T, strict=True):
        most = np.minimum(most, np.where(own > 0, available[:, None] // np.maximum(own, 1), most))
    return most


def most_weight(own: Numbers, most: Numbers, other: Numbers, room: Numbers) -> Numbers:
    """Bounds the weight by `own` of each bin's patterns, given that their weight by `other` is in `room`."""
    in_proportion = np.where((other > 0) & (most > 0), room[:, None] * own // np.maximum(other, 1), 0)
    bound: Numbers = in_proportion.max(axis=1) + (most * np.where(other > 0, 0, own)).sum(axis=1)
    return np.minimum((most * own).sum(axis=1), bound)  # type: ignore[no-any-return]


def alike(*columns: Numbers) -> list[list[int]]:
    """Groups the positions at which all of these arrays agree, in the order of their first appearance."""
    groups: dict[bytes, list[int]] = {}
    for position, row in enumerate(np.hstack(columns)):
        groups.setdefault(row.tobytes(), []).append(position)
    return list(groups.values())


def _plain(totals: Numbers, most: Numbers, weights: Numbers, room: Numbers, sharing: Numbers) -> Packing:
    rows_of = np.broadcast_to(np.arange(len(totals)), most.shape)
    sizes = np.maximum(1000 // np.maximum(most.max(axis=0), 1), 1)
    coefficients, costs = np.eye(len(totals), dtype=np.int64), np.ones(len(most), np.int64)
    return Packing(most, weights, room, coefficients, rows_of, totals, sizes, (), totals, costs, sharing)


def _needed_limits(weights: Numbers, room: Numbers, most: Numbers) -> list[int]:
    """Leaves out each limit that the others imply in every bin, as the knapsack is best with few."""
    distinct = [same[0] for same in alike(room, most)]
    room, most = room[distinct], most[distinct]
    needed = list(range(len(weights)))
    for limit in reversed(range(len(weights))):
        own, others = weights[limit], (other for other in needed if other != limit)
        unmet = most @ own > room[:, limit]
        while unmet.any() and (other := next(others, None)) is not None:
            unmet &= most_weight(own, most, weights[other], room[:, other]) > room[:, limit]
        if not unmet.any():
            needed.remove(limit)
    return needed
