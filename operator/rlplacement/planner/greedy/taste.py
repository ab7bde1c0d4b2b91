"""Chooses between domains that are equally good for one replica, for the sake of the whole job."""

from collections.abc import Iterable

from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.problem.room import UNLIMITED, Room

# Lower is better.
Score = tuple[int, ...]


class Taste:
    def __init__(self, tree: DomainTree, room: Room) -> None:
        self._tree = tree
        self._room = room
        # 0 for the domains that the job uses or is expected to use, and 1 for the others.
        self._off_list = [1] * len(tree.hosts_in)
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
