"""Scores domains, and picks the fewest and best of them that hold a given amount."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rlplacement.planner.inputs.domains import Counts, DomainTree, HostIds
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState

# A chunk of a large domain has capacity for at least this many nodes, and has at least this many hosts.
NODES_PER_CHUNK = 4
_HOSTS_PER_CHUNK = 48


class DomainScorer:
    """Chooses between domains that suit one replica equally well, so that the whole job spans few.

    A lower score is better. With `looks_ahead`, it expects more of the job to follow the units in hand.
    """

    def __init__(self, tree: DomainTree, state: ClusterState, *, looks_ahead: bool = True) -> None:
        self.tree, self.state, self._looks_ahead = tree, state, looks_ahead
        # This is 0 for each domain that the job is expected to use, and 1 for the others.
        self._unfavoured = [1] * len(tree.hosts_in)

    def favour(self, hosts: Collection[int]) -> None:
        for domains in self.tree.domains_of(hosts):
            for domain in domains:
                self._unfavoured[domain] = 0

    def score(self, domain: int) -> tuple[int, int, int]:
        """Prefers a favoured domain, then one that the job already uses, then the tightest fit."""
        left = self.state.left[domain]
        if self.state.placed[domain]:
            return 0, 0, left
        # If a new domain cannot hold the rest of the job, a larger one saves opening yet another.
        if self._unfavoured[domain] and self._looks_ahead and left < self.state.unplaced:
            return 1, 1, UNLIMITED - left
        return self._unfavoured[domain], 1, left

    def score_hosts(self, hosts: Collection[int]) -> list[int]:
        """Prefers the fewest domains at each level, then the lowest sum of each part of their scores."""
        return self._score_levels(self.tree.domains_of(hosts))

    def best(self, options: Sequence[Counts]) -> Counts:
        """Returns the first of the options that `score_hosts` prefers."""
        if len(options) == 1:
            return options[0]
        levels = [self.tree.domains_of(each) for each in options]
        # Large options have most of their hosts in common, and those add the same to every score.
        common = set(options[0]).intersection(*options[1:])
        scores = [self._score_levels([*wider, set(hosts) - common]) for *wider, hosts in levels]
        return options[scores.index(min(scores))]

    def _score_levels(self, levels: Sequence[Collection[int]]) -> list[int]:
        spans, unfavoured, unused, slack = [], [], [], []
        for domains in levels:
            first = second = third = 0
            for score in map(self.score, domains):
                first, second, third = first + score[0], second + score[1], third + score[2]
            spans.append(len(domains))
            unfavoured.append(first)
            unused.append(second)
            slack.append(third)
        return spans + unfavoured + unused + slack

    def best_first(self, hosts: Iterable[int], depth: int) -> list[int]:
        """Sorts hosts that each stand for their domain at `depth`, by its score and those of wider ones."""
        wider = self.tree.domain_of[1:depth]
        own, parent = self.tree.domain_of[depth], self.tree.domain_of[max(0, depth - 1)]
        known: dict[int, tuple[list[int], list[int], list[tuple[int, ...]]]] = {}

        def key(host: int) -> tuple[object, ...]:
            if parent[host] not in known:
                scores = [(*self.score(domain_of[host]), domain_of[host]) for domain_of in wider]
                known[parent[host]] = [s[0] for s in scores], [s[1] for s in scores], [s[2:] for s in scores]
            (unfavoured, unused, slack), score = known[parent[host]], self.score(own[host])
            return unfavoured, score[0], unused, score[1], slack, score[2]

        return sorted(hosts, key=key)


class DomainPicker:
    """Picks hosts in the fewest domains, widest level first. All hosts are in one domain at depth `top`."""

    def __init__(self, scorer: DomainScorer, capacity: Counts, multiples: Sequence[int], top: int) -> None:
        self._tree, self._scorer, self._multiples, self._top = scorer.tree, scorer, multiples, top
        self._capacity, self._children = self._tree.roll_up(capacity, multiples, top)
        self._domain = self._tree.domain_of[top][next(iter(capacity))] if capacity else -1
        # The hosts to take if a domain is filled, which several options for the wider levels have in common.
        self._whole: dict[int, Counts] = {}
        self.total = self._capacity.get(self._domain, 0)

    def take(self, need: int) -> Counts:
        """`need` must be at most `total`, and divisible by each of the multiples."""
        return self._take([self._domain], self._top, need)

    def _take(self, domains: Sequence[int], depth: int, need: int) -> Counts:
        if depth == self._tree.host_depth:
            return self._take_hosts(domains, need)
        capacity, score = self._capacity, self._scorer.score
        if whole := [domain for domain in domains if capacity[domain] >= need]:
            return self._scorer.best(
                [self._take(self._children[domain], depth + 1, need) for domain in whole]
            )
        largest = sorted(sorted(domains, key=score), key=capacity.__getitem__, reverse=True)
        full, rest = 0, need
        while capacity[largest[full]] < rest:
            rest -= capacity[largest[full]]
            full += 1
        if self._multiples[depth] > self._multiples[depth + 1]:
            # Segments end at this level, so each domain's count has to be decided here.
            counts = self._take(largest[full:], depth, rest)
            for domain in largest[:full]:
                if domain not in self._whole:
                    self._whole[domain] = self._take(self._children[domain], depth + 1, capacity[domain])
                counts.update(self._whole[domain])
            return counts
        tightest = min((each for each in largest[full:] if capacity[each] >= rest), key=score)
        pooled = [child for domain in largest[:full] for child in self._children[domain]]
        lasts = dict.fromkeys((tightest, largest[full]))
        return self._scorer.best(
            [self._take(pooled + self._children[last], depth + 1, need) for last in lasts]
        )

    def _take_hosts(self, hosts: Sequence[int], need: int) -> Counts:
        """Fills the largest hosts until one could take the rest, and gives that to the best one that can."""
        capacity, best_first, counts = self._capacity, sorted(hosts, key=self._scorer.score), {}
        for host in sorted(best_first, key=capacity.__getitem__, reverse=True):
            if capacity[host] >= need:
                break
            counts[host] = capacity[host]
            need -= capacity[host]
        for host in best_first:
            if capacity[host] >= need and host not in counts:
                break
        counts[host] = need
        return counts


def split_large_domain(
    tree: DomainTree, hosts: HostIds, capacity: Mapping[int, int] | Sequence[int], need: int, depth: int
) -> list[HostIds]:
    """Cuts a large domain into chunks, because scanning all of it for each replica takes quadratic time."""
    if len(hosts) < 4 * _HOSTS_PER_CHUNK:
        return [hosts]
    splits = (tree.split(hosts, narrower) for narrower in range(depth + 1, tree.host_depth + 1))
    children = next(split for split in splits if len(split) > 1)
    sized = [(sum([capacity[host] for host in child]), child) for child in children]
    chunks: list[list[int]] = [[]]
    held = 0
    for size, child in sorted(sized, key=lambda each: -each[0]):
        if held >= NODES_PER_CHUNK * need and len(chunks[-1]) >= _HOSTS_PER_CHUNK:
            chunks.append([])
            held = 0
        chunks[-1] += child
        held += size
    return [sorted(chunk) for chunk in chunks]
