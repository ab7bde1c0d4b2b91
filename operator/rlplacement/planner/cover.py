"""Picks the fewest domains, widest level first, that hold a number of units."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

from rlplacement.planner.domains import DomainTree, Region
from rlplacement.planner.nesting import Step
from rlplacement.planner.room import UNLIMITED, Room

# Units by host.
Counts = dict[int, int]
Score = tuple[int, ...]

# The least that a window holds.
WINDOW_NESTS = 4
_WINDOW_HOSTS = 48


def multiples(steps: Iterable[tuple[int, int]], host_depth: int) -> list[int]:
    """From (size, depth) pairs: for each depth, what a domain's count must be a multiple of."""
    sizes = [1] * (host_depth + 1)
    for size, depth in steps:
        for wider in range(depth + 1 if depth else 0):
            sizes[wider] = max(sizes[wider], size)
    return sizes


def required_multiples(segments: Sequence[Step], host_depth: int) -> list[int]:
    return multiples(((each.size, each.required) for each in segments), host_depth)


def roll_up(
    tree: DomainTree, counts: Mapping[int, int], sizes: Sequence[int], top: int = 0
) -> tuple[dict[int, int], dict[int, list[int]]]:
    """What each domain from depth `top` down holds, in whole multiples, and its children that hold any."""
    size = sizes[-1]
    holds = dict(counts) if size == 1 else {host: n // size * size for host, n in counts.items() if n >= size}
    children: dict[int, list[int]] = {}
    layer = list(holds)
    for depth in range(tree.host_depth - 1, top - 1, -1):
        above, members = tree.above[depth], tree.members
        parents: dict[int, list[int]] = {}
        for child in layer:
            parents.setdefault(above[members[child].start], []).append(child)
        for parent, own in parents.items():
            holds[parent] = sum([holds[child] for child in own]) // sizes[depth] * sizes[depth]
        children.update(parents)
        layer = [parent for parent in parents if holds[parent]]
    return holds, children


def nonzero(region: Region, counts: Sequence[int]) -> Counts:
    return dict(compress(zip(region, counts, strict=True), counts))


def windows(tree: DomainTree, hosts: Region, room_on: Counts, need: int, depth: int) -> list[Region]:
    """Cuts a huge domain into parts that each hold a few times `need`, the roomiest children first.

    Looking at all of it for each replica would take quadratic time.
    """
    if len(hosts) < 4 * _WINDOW_HOSTS:
        return [hosts]
    children = next(
        split
        for narrower in range(depth + 1, tree.host_depth + 1)
        if len(split := tree.split(hosts, narrower)) > 1
    )
    sized = [(sum([room_on[host] for host in child]), child) for child in children]
    parts: list[list[int]] = [[]]
    held = 0
    for size, child in sorted(sized, key=lambda each: -each[0]):
        if held >= WINDOW_NESTS * need and len(parts[-1]) >= _WINDOW_HOSTS:
            parts.append([])
            held = 0
        parts[-1] += child
        held += size
    return [sorted(part) for part in parts]


class Taste:
    """Chooses between domains that are equally good for one replica, for the sake of the whole job."""

    def __init__(self, tree: DomainTree, room: Room) -> None:
        self._tree = tree
        self._room = room
        # 0 for the domains that the job uses or is expected to use, and 1 for the others.
        self._off_list = [1] * len(tree.members)
        # Whether to expect more of the job after the units in hand.
        self.thinks_ahead = True

    def shortlist(self, hosts: Iterable[int]) -> None:
        for host in hosts:
            for above in self._tree.above:
                self._off_list[above[host]] = 0

    def of(self, domain: int) -> tuple[int, int, int]:
        """Lower is better: (off the shortlist, not yet used, slack)."""
        left = self._room.left[domain]
        if self._room.held[domain]:
            return 0, 0, left
        # A domain that cannot be the job's last had better be large.
        if self._off_list[domain] and self.thinks_ahead and left < self._room.unplaced:
            return 1, 1, UNLIMITED - left
        return self._off_list[domain], 1, left

    def score(self, hosts: Iterable[int]) -> Score:
        spans, off_list, unused, slack = [], [], [], []
        for above in self._tree.above[1:]:
            domains = {above[host] for host in hosts}
            first = second = third = 0
            for domain in domains:
                taste = self.of(domain)
                first, second, third = first + taste[0], second + taste[1], third + taste[2]
            spans.append(len(domains))
            off_list.append(first)
            unused.append(second)
            slack.append(third)
        return (*spans, *off_list, *unused, *slack)

    def in_order(self, hosts: Iterable[int], depth: int) -> list[int]:
        """Hosts that each stand for their domain at `depth`, the best domain first."""
        wider = self._tree.above[1:depth]
        own, parent = self._tree.above[depth], self._tree.above[max(0, depth - 1)]
        known: dict[int, tuple[Score, Score, Score]] = {}

        def key(host: int) -> tuple[object, ...]:
            if parent[host] not in known:
                tastes = [(*self.of(above[host]), above[host]) for above in wider]
                known[parent[host]] = (
                    tuple(each[0] for each in tastes),
                    tuple(each[1] for each in tastes),
                    tuple(value for each in tastes for value in each[2:]),
                )
            off_list, unused, slack = known[parent[host]]
            taste = self.of(own[host])
            return off_list, taste[0], unused, taste[1], slack, taste[2]

        return sorted(hosts, key=key)


class Cover:
    """The room for one kind of unit in one domain at depth `top`."""

    def __init__(
        self, tree: DomainTree, taste: Taste, counts: Counts, sizes: Sequence[int], top: int
    ) -> None:
        self._tree, self._taste, self._sizes, self._top = tree, taste, sizes, top
        self._holds, self._children = roll_up(tree, counts, sizes, top)
        self._domain = tree.above[top][next(iter(counts))] if counts else -1
        self.total = self._holds.get(self._domain, 0)

    def take(self, need: int) -> Counts:
        """`need` is at most `total`, and a multiple of every size."""
        return self._take([self._domain], self._top, need)

    def _take(self, domains: Sequence[int], depth: int, need: int) -> Counts:
        holds = self._holds
        if whole := [domain for domain in domains if holds[domain] >= need]:
            if depth == self._tree.host_depth:
                return {min(whole, key=self._taste.of): need}
            return self._best([self._take(self._children[domain], depth + 1, need) for domain in whole])
        largest = sorted(sorted(domains, key=self._taste.of), key=holds.__getitem__, reverse=True)
        full, rest = 0, need
        while holds[largest[full]] < rest:
            rest -= holds[largest[full]]
            full += 1
        if depth == self._tree.host_depth:
            return {host: holds[host] for host in largest[:full]} | self._take(largest[full:], depth, rest)
        if self._sizes[depth] > self._sizes[depth + 1]:
            # Segments end at this level, so each domain's count has to be settled here.
            counts = self._take(largest[full:], depth, rest)
            for domain in largest[:full]:
                counts.update(self._take(self._children[domain], depth + 1, holds[domain]))
            return counts
        tightest = min((each for each in largest[full:] if holds[each] >= rest), key=self._taste.of)
        pooled = [child for domain in largest[:full] for child in self._children[domain]]
        lasts = dict.fromkeys((tightest, largest[full]))
        return self._best([self._take(pooled + self._children[last], depth + 1, need) for last in lasts])

    def _best(self, options: Sequence[Counts]) -> Counts:
        return options[0] if len(options) == 1 else min(options, key=self._taste.score)
