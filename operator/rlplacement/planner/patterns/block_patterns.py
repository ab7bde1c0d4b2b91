"""Finds the most valuable way to fill each block, with a whole pattern for each of its bins.

A block is a domain of the one level that has rules and is wider than the bins. The search takes a block's
bins one after another. All that it must remember of the earlier ones is how many pieces they leave over for
an unfinished set, and how much of each limit they use. Those few numbers are a state.
"""

import math

import numpy as np

from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.bulk import Numbers
from rlplacement.planner.patterns.packing import Packing, alike

_MOST_STATES = 128
# This bounds the states before those that cannot occur are left out.
_MOST_COMBINATIONS = 2_048
# A bin with more patterns than this, full or not, takes too long to search.
_MOST_PATTERNS = 5_000
_UNREACHABLE = -(2**60)


class Unsuitable(Exception):
    """The packing has rules on several wider levels, sets of unlike pieces, or too many patterns."""


class BlockPatterns:
    """An item is a whole set, or a piece that is in no set. There is one kind for each kind of piece."""

    def __init__(self, packing: Packing, budget: Budget) -> None:
        self._budget, pieces = budget, len(packing.totals)
        self.blocks = alike(packing.rows_of)
        self.pieces_per_item = _pieces_per_item(packing, len(self.blocks))
        steps = np.maximum(np.gcd.reduce(packing.coefficients[pieces:], axis=1), 1)
        limits = -packing.coefficients[pieces:] // steps[:, None]
        allowed = -packing.demand[packing.rows_of[[own[0] for own in self.blocks], pieces:]] // steps
        shape = [*self.pieces_per_item.tolist(), *(allowed.max(axis=0) + 1).tolist()]
        self._combinations = math.prod(shape)
        if self._combinations > _MOST_COMBINATIONS:
            raise Unsuitable
        # Only the numbers that can vary are kept, as numpy allows an array few dimensions.
        varies = np.array(shape) > 1
        states = np.zeros((self._combinations, len(shape)), np.int64)
        states[:, varies] = list(np.ndindex(*np.array(shape)[varies]))
        strides = self._combinations // np.cumprod(shape)
        # A limit that counts one kind of piece, as a spread does, also tells how many of those are left over.
        for column, limit in enumerate(limits, pieces):
            if np.count_nonzero(limit) == 1:
                piece = limit.argmax()
                states = states[states[:, column] % self.pieces_per_item[piece] == states[:, piece]]
        if len(states) > _MOST_STATES:
            raise Unsuitable
        self._left_over = states[:, :pieces]
        self._is_allowed = (states[None, :, pieces:] <= allowed[:, None]).all(axis=2)
        # `[after, before]` is what a bin must add to get from one state to the other.
        difference = states[:, None] - states[None]
        difference[..., :pieces] %= self.pieces_per_item
        self._step = np.where((difference >= 0).all(axis=2), difference @ strides, self._combinations)

        # The last kind of bin holds nothing. It pads the blocks to one length.
        kinds = alike(packing.most, packing.room)
        options = [_full_patterns(packing, same[0], budget) for same in kinds]
        options.append(np.zeros((1, pieces), np.int64))
        patterns, kind_of = np.vstack(options), np.repeat(np.arange(len(options)), list(map(len, options)))
        added = np.hstack([patterns % self.pieces_per_item, patterns @ limits.T])
        usable = (added < shape).all(axis=1)
        self.patterns, self._kind_of, self._adds = patterns[usable], kind_of[usable], added[usable] @ strides
        kind_of_bin = {each: kind for kind, same in enumerate(kinds) for each in same}
        self._kinds_in = np.full((len(self.blocks), max(map(len, self.blocks))), len(kinds))
        for row, own in zip(self._kinds_in, self.blocks, strict=True):
            row[: len(own)] = [kind_of_bin[each] for each in own]

    def best(self, blocks: Numbers, prices: Numbers, bonuses: Numbers) -> Numbers:
        """Takes a price for each item, and returns the patterns by block, bin and piece.

        Each of `patterns` is worth its bonus on top of its pieces. No bonus may be negative.
        """
        kinds_in, states, count = self._kinds_in[blocks], len(self._step), len(self.patterns)
        self._budget.spend(100 + count // 16 + kinds_in.shape[1] * (30 + len(blocks) * states**2 // 150))
        piece_prices = prices // self.pieces_per_item
        # A value and its pattern's position share one number, so that one maximum finds both.
        ranked = np.full((self._kind_of[-1] + 1, self._combinations + 1), -1)
        values = self.patterns @ piece_prices + bonuses
        np.maximum.at(ranked, (self._kind_of, self._adds), values * count + np.arange(count))
        gains = np.where(ranked < 0, _UNREACHABLE, ranked // count)

        worth, origins = np.full((len(blocks), states), _UNREACHABLE), []
        worth[:, 0] = 0
        for kinds in kinds_in.T:
            options = worth[:, None, :] + gains[kinds][:, self._step]
            origins.append(options.argmax(axis=2))
            worth = np.maximum(options.max(axis=2), _UNREACHABLE)
        # The pieces of an unfinished set are worth nothing.
        worth = np.where(self._is_allowed[blocks], worth - self._left_over @ piece_prices, _UNREACHABLE)

        state, chosen = worth.argmax(axis=1), []
        for kinds, origin in zip(kinds_in.T[::-1], origins[::-1], strict=True):
            before = origin[np.arange(len(blocks)), state]
            chosen.append(ranked[kinds, self._step[state, before]] % count)
            state = before
        return self.patterns[np.array(chosen[::-1]).T]  # type: ignore[no-any-return]


def _pieces_per_item(packing: Packing, blocks: int) -> Numbers:
    """Each row must belong to one block, or else count a kind of item in the whole cluster."""
    set_of_row = {each.rows[1]: each for each in packing.sets}
    if blocks < 2 or any(len(each.rows) > 2 or packing.demand[each.rows[0]] <= 0 for each in packing.sets):
        raise Unsuitable
    found = []
    for position, rows in enumerate(packing.rows_of.T.tolist()):
        own_set, is_piece = set_of_row.get(rows[0]), position < len(packing.totals)
        if len(set(rows)) != (1 if is_piece and not own_set else blocks):
            raise Unsuitable
        if is_piece:
            found.append(-own_set.coefficients[1] if own_set else 1)
    return np.array(found)


def _full_patterns(packing: Packing, of_bin: int, budget: Budget) -> Numbers:
    """Lists the empty pattern, and those with no room for another piece that no wider limit counts."""
    weights, room = packing.weights, packing.room[of_bin]
    found = [np.zeros_like(packing.most[:1])]
    is_unlimited = packing.coefficients.min(axis=0) >= 0
    for most in packing.sharing * packing.most[of_bin]:
        patterns = np.zeros((1, len(most)), np.int64)
        order = sorted(np.flatnonzero(most).tolist(), key=lambda piece: (is_unlimited[piece], most[piece]))
        for piece in order:
            budget.spend(30 + patterns.size * len(weights) // 100)
            left, own = room - patterns @ weights.T, weights[:, piece]
            fitting = (left[:, own > 0] // own[own > 0]).min(axis=1, initial=most[piece])
            if piece == order[-1] and is_unlimited[piece]:
                # Any fewer of the last piece would leave room for one more.
                patterns[:, piece] = fitting
                continue
            ends = np.cumsum(fitting + 1)
            if ends[-1] > _MOST_PATTERNS:
                raise Unsuitable
            # Each pattern so far goes on with every count of this piece, from the most that fit down to 0.
            patterns = np.repeat(patterns, fitting + 1, axis=0)
            patterns[:, piece] = np.repeat(ends - 1, fitting + 1) - np.arange(ends[-1])
        budget.spend(30 + patterns.size * len(weights) // 100)
        has_room = ((room - patterns @ weights.T)[:, :, None] >= weights).all(axis=1) & (patterns < most)
        found.append(patterns[~(has_room & is_unlimited).any(axis=1)])
    return np.vstack(found)
