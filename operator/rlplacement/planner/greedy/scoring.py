"""Scores domains, and picks the fewest and best of them that hold a given amount."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.inputs.bulk import Numbers, as_array, is_first, runs
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.cluster_state import ClusterState

# A chunk of a large domain has capacity for at least this many nodes, and has at least this many hosts.
NODES_PER_CHUNK = 4
_HOSTS_PER_CHUNK = 48

# Some racks, and the amount to take from their hosts.
_Share = tuple[Sequence[int], int]


class DomainScorer:
    """Chooses between domains that suit one replica equally well, so that the whole job spans few.

    A lower score is better. With `looks_ahead`, it expects more of the job to follow the units in hand.
    """

    def __init__(self, tree: DomainTree, state: ClusterState, *, looks_ahead: bool = True) -> None:
        self.tree, self.state, self._looks_ahead = tree, state, looks_ahead
        # This is 1 for each domain that the job is expected to use, and 2 for the others.
        self._ranks = np.full(tree.domain_count, 2, np.int8)
        self._more_than_all = 2.0 * state.left[len(tree.hosts)] + 1

    def favour(self, hosts: Numbers) -> None:
        self._ranks[self.tree.domain_array.take(hosts, axis=1)] = 1

    def _score(self, domains: Numbers, unplaced: int = 0) -> tuple[Numbers, NDArray[np.float64]]:
        """Ranks a domain that the job uses 0, a favoured one 1 and any other 2. Then it gives the slack."""
        ranks = self._ranks.take(domains) * (self.state.placed.take(domains) == 0)
        left = self.state.left.take(domains).astype(float)
        if self._looks_ahead:
            # If a new domain cannot hold the rest of the job, a larger one saves opening yet another.
            is_small = (ranks == 2) & (left < (unplaced or self.state.unplaced))
            np.subtract(self._more_than_all, left, out=left, where=is_small)
        return ranks, left

    def score(self, domains: Numbers, sets: Numbers | int = 0) -> NDArray[np.float64]:
        """Puts each domain's score in one number, which is lower in a set with a lower number."""
        ranks, left = self._score(domains)
        left += (sets * 8.0 + ranks * 2.0) * self._more_than_all
        return left

    def score_sets(
        self, hosts: Numbers, starts: Numbers | list[int], unplaced: int = 0
    ) -> NDArray[np.float64]:
        """Scores sets of ascending hosts that lie end to end. Each set has a column, whose first row decides.

        Level by level, the rows have the domains, those not favoured, those not used, and their slack.
        The rest of the job is taken to be `unplaced`, if that is given.
        """
        is_new = is_first(domains := self.tree.domain_array[1:].take(hosts, axis=1))
        is_new[:, starts] = True
        at = is_new.ravel().nonzero()[0]
        ranks, left = self._score(domains.take(at), unplaced)
        cuts = at.searchsorted(np.add.outer(np.arange(0, is_new.size, len(hosts)), starts).ravel())
        sums = np.add.reduceat([ranks > 1, ranks > 0], cuts, axis=1, dtype=np.int32).ravel()
        spans = np.concatenate([cuts[1:], [len(at)]]) - cuts
        return np.concatenate([spans, sums, np.add.reduceat(left, cuts)]).reshape(-1, len(starts))

    def best_first(self, hosts: Numbers, depth: int) -> Numbers:
        """Orders hosts that each stand for their domain at `depth`, by its score and those of wider ones."""
        if len(hosts) == 1:
            return np.zeros(1, np.int64)
        domains = self.tree.domain_array[min(1, depth) : depth + 1].take(hosts, axis=1)
        ranks, left = self._score(domains)
        fits = chain.from_iterable(zip(left, domains, strict=True))
        return np.lexsort([*(ranks > 1), *(ranks > 0), *fits][::-1])

    def share_out(self, hosts: Numbers, capacity: Numbers, sets: Numbers, needs: Numbers) -> Numbers:
        """Takes `needs[n]` from the hosts whose number in `sets` is n, and returns the count on each host.

        It fills the largest hosts until one could take the rest, and gives that to the best one that can.
        """
        starts, counts = is_first(sets).nonzero()[0], np.zeros_like(capacity)
        best = self.score(hosts, sets).argsort(kind="stable")
        largest = best[(sets * (2.0 * capacity.max()) - capacity[best]).argsort(kind="stable")]
        reached = (sizes := capacity[largest]).cumsum()
        counts[largest] = sizes = sizes * (reached < (needs + reached[starts] - sizes[starts])[sets])
        rest = needs - np.add.reduceat(sizes, starts)
        able = ((capacity - counts)[best] >= rest[sets]).nonzero()[0]
        counts[best[able[able.searchsorted(starts)]]] = rest
        return counts


class DomainPicker:
    """Picks hosts in the fewest domains, widest level first. All hosts are in one domain at depth `top`.

    It numbers the hosts by their positions in `hosts`, and the domains of each depth from 0.
    """

    def __init__(
        self, scorer: DomainScorer, hosts: Numbers, capacity: Numbers, multiples: Sequence[int], top: int
    ) -> None:
        self._scorer, self._hosts, self._multiples, self._top = scorer, hosts, multiples, top
        self._on_host = sums = capacity // multiples[-1] * multiples[-1]
        # For each depth above the hosts: its domains, what each can take, and where its children start.
        self._layers: dict[int, tuple[Numbers, list[int], list[int]]] = {}
        for depth in range(scorer.tree.host_depth - 1, top - 1, -1):
            starts = is_first(domains := scorer.tree.domain_array[depth][hosts]).nonzero()[0]
            sums = np.add.reduceat(sums, starts) // multiples[depth] * multiples[depth]
            self._layers[depth] = domains[starts], sums.tolist(), [*starts.tolist(), len(hosts)]
            hosts = hosts[starts]
        self._racks, self.total = as_array(self._layers[scorer.tree.host_depth - 1][2]), int(sums[0])

    def take(self, need: int) -> Numbers:
        """Returns a count for each host. `need` must be at most `total`, and divisible by each multiple."""
        if need == self._on_host.sum():
            return self._on_host
        counts = np.zeros_like(self._on_host)
        if need:
            _, positions, taken = self._best(self._options([0], self._top, need))
            counts[positions] = taken
        return counts

    def _options(self, domains: Sequence[int], depth: int, need: int) -> list[list[_Share]]:
        numbers, capacity, _ = self._layers[depth]
        if whole := [each for each in domains if capacity[each] >= need]:
            return [option for each in whole for option in self._inside([each], depth, need)]
        scores = self._scorer.score(numbers[as_array(domains)]).tolist()
        score = dict(zip(domains, scores, strict=True)).__getitem__
        largest = sorted(sorted(domains, key=score), key=capacity.__getitem__, reverse=True)
        full, rest = 0, need
        while capacity[largest[full]] < rest:
            rest -= capacity[largest[full]]
            full += 1
        if self._multiples[depth] > self._multiples[depth + 1]:
            # Segments end at this level, so each domain's count has to be decided here.
            parts = [self._inside([each], depth, capacity[each]) for each in largest[:full]]
            parts.append(self._options(largest[full:], depth, rest))
            return [[share for own in parts for share in own[self._best(own)[0] if len(own) > 1 else 0]]]
        tightest = min((each for each in largest[full:] if capacity[each] >= rest), key=score)
        lasts = dict.fromkeys((tightest, largest[full]))
        return [option for last in lasts for option in self._inside([*largest[:full], last], depth, need)]

    def _inside(self, domains: Sequence[int], depth: int, need: int) -> list[list[_Share]]:
        if depth + 1 not in self._layers:
            return [[(domains, need)]]
        starts = self._layers[depth][2]
        children = [at for each in domains for at in range(starts[each], starts[each + 1])]
        return self._options(children, depth + 1, need)

    def _best(self, options: Sequence[list[_Share]]) -> tuple[int, Numbers, Numbers]:
        """Returns the first of the options with the best score, its hosts, and the count on each."""
        shares, needs = zip(*chain.from_iterable(options), strict=True)
        racks = np.fromiter(chain.from_iterable(shares), np.int64)
        sizes = (stops := self._racks[racks + 1]) - self._racks[racks]
        positions = (stops - (ends := sizes.cumsum())).repeat(sizes) + np.arange(ends[-1])
        sets = np.arange(len(shares)).repeat(list(map(len, shares))).repeat(sizes)
        amounts = np.array(needs, self._on_host.dtype)
        counts = self._scorer.share_out(self._hosts[positions], self._on_host[positions], sets, amounts)
        if len(options) == 1:
            return 0, positions, counts
        option_of = np.arange(len(options)).repeat(list(map(len, options)))[sets]
        used = np.sort((option_of * len(self._hosts) + positions)[counts > 0], kind="stable")
        starts = used.searchsorted(np.arange(len(options)) * len(self._hosts))
        hosts = self._hosts[used - option_of[counts > 0] * len(self._hosts)]
        best = int(np.lexsort(self._scorer.score_sets(hosts, starts)[::-1])[0])
        return best, positions[option_of == best], counts[option_of == best]


def split_large_domain(tree: DomainTree, hosts: Numbers, capacity: Numbers, need: int) -> list[Numbers]:
    """Cuts a large domain into chunks, because scanning all of it for each replica takes quadratic time."""
    if len(hosts) < 4 * _HOSTS_PER_CHUNK:
        return [hosts]
    children = runs(next(of for of in tree.domain_array if of[hosts[0]] != of[hosts[-1]])[hosts])
    sizes = np.add.reduceat(capacity, [each.start for each in children]).tolist()
    chunks: list[list[int]] = [[]]
    held = 0
    for size, child in sorted(zip(sizes, children, strict=True), key=lambda each: -each[0]):
        if held >= NODES_PER_CHUNK * need and len(chunks[-1]) >= _HOSTS_PER_CHUNK:
            chunks.append([])
            held = 0
        chunks[-1] += hosts[child].tolist()
        held += size
    return [np.sort(chunk) for chunk in chunks]
