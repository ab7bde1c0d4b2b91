"""Places identical constraint nodes whose units all have one type, by choosing a count for each host."""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.inputs.domains import Counts, HostIds, nonzero
from rlplacement.planner.problem.constraint_tree import ConstraintNode, units_of
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order import in_rank_order

# These are the results of `NodeShape.multiples` to try in turn, from the strictest on.
_Fallbacks = Sequence[Sequence[int]]


class _Offer(NamedTuple):
    """The hosts that one set of hosts would give the next node. The best offer sorts first."""

    score: Sequence[int]
    host_set: int
    # An offer is stale once another node has been placed.
    nodes_waiting: int
    counts: Counts
    capacity: Counts


class UniformPlacer:
    """Takes nodes off `queue` as it places them. `max_replicas` is that of `ClusterState.capacities`."""

    def __init__(
        self, units: Units, scorer: DomainScorer, queue: deque[ConstraintNode], max_replicas: int
    ) -> None:
        self._units, self._scorer, self._state, self._tree = units, scorer, scorer.state, scorer.tree
        self._queue, self._shape, self._max_replicas = queue, queue[0].shape, max_replicas
        self._type = units.types[queue[0].units[0]]
        self._has_spread = bool(units.replica_ids[queue[0].units[0]])

    def place(self, hosts: HostIds) -> None:
        """Puts each node on one host if it can, and otherwise in one domain of the narrowest level."""
        shape = self._shape
        self._place_on_single_hosts(hosts)
        if shape.size == 1 or not self._queue:
            return
        # The first fallback keeps every preferred segment, and each later one gives up the largest left.
        preferred = sum(len(each.preferred) for each in shape.segments)
        fallbacks = [shape.multiples(self._tree, kept) for kept in range(preferred, -1, -1)]
        for depth in range(self._tree.host_depth - 1, shape.required - 1, -1):
            self._place_at(depth, hosts, fallbacks[:1])
        if preferred:
            self._place_at(shape.required, hosts, fallbacks)

    def _capacities(self, hosts: HostIds) -> list[int]:
        return self._state.capacities(self._queue[0].units[0], hosts, self._max_replicas)

    def _with_room(self, hosts: HostIds, depth: int) -> HostIds:
        """Quickly leaves out the domains that have too little of the main resource for a node."""
        left, domain_of, amount = self._state.left, self._tree.domain_of[depth], self._shape.amount
        if not hosts or max(left[domain_of[hosts[0]] : domain_of[hosts[-1]] + 1]) < amount:
            return []
        return [host for host in hosts if left[domain_of[host]] >= amount]

    def _place_on_single_hosts(self, hosts: HostIds) -> None:
        size, queue = self._shape.size, self._queue
        # A host limit chooses among all the hosts of a domain, so it must see them all.
        hosts = hosts if self._type.host_limits else self._with_room(hosts, self._tree.host_depth)
        fits = nonzero(hosts, [count // size for count in self._capacities(hosts)])
        for host in self._scorer.best_first(fits, self._tree.host_depth):
            if self._has_spread:
                while queue and self._capacities((host,))[0] >= size:
                    self._state.put(queue.popleft().units, host)
            else:
                nodes = [queue.popleft() for _ in range(min(fits[host], len(queue)))]
                self._state.put(units_of(nodes), host)
            if not queue:
                return

    def _place_at(self, depth: int, hosts: HostIds, fallbacks: _Fallbacks) -> None:
        """Places nodes so that each stays in one domain at this depth."""
        tree, size = self._tree, self._shape.size
        while before := len(self._queue):
            # Host limits are applied later, within one domain. Here they would drop hosts of any domain.
            hosts = self._with_room(hosts, depth)
            capacity = nonzero(hosts, self._state.resource_capacities(self._type, hosts))
            domains = [
                each for each in tree.split(list(capacity), depth) if sum([capacity[h] for h in each]) >= size
            ]
            chunks = domains
            if before >= NODES_PER_CHUNK:
                chunks = [
                    c for each in domains for c in split_large_domain(tree, each, capacity, size, depth)
                ]
            self._fill(chunks, depth, fallbacks)
            if len(chunks) == len(domains):
                return
            if len(self._queue) == before:
                self._fill(domains, depth, fallbacks)
                return

    def _fill(self, host_sets: Sequence[HostIds], depth: int, fallbacks: _Fallbacks) -> None:
        """Gives each node in turn the best offer that any one of these sets of hosts makes."""
        queue, offers = self._queue, list[_Offer]()

        def offer(index: int, counts: Counts, capacity: Counts) -> None:
            heapq.heappush(
                offers, _Offer(self._scorer.score_hosts(counts), index, len(queue), counts, capacity)
            )

        def make_offer(index: int) -> None:
            hosts = host_sets[index]
            if self._state.left[self._tree.domain_of[depth][hosts[0]]] < self._shape.amount:
                return
            capacity = nonzero(hosts, self._capacities(hosts))
            if counts := self._choose_hosts(capacity, self._shape.size, depth, fallbacks):
                offer(index, counts, capacity)

        for index in range(len(host_sets)):
            make_offer(index)
        while offers and queue:
            _, index, nodes_waiting, counts, capacity = heapq.heappop(offers)
            if nodes_waiting == len(queue):
                self._put(counts, capacity)
            elif self._would_choose_again(counts, depth):
                offer(index, counts, capacity)
                continue
            if queue:
                make_offer(index)

    def _would_choose_again(self, counts: Counts, depth: int) -> bool:
        """Whether the nodes that went to other racks can have changed only the score of this choice."""
        if depth < self._tree.host_depth - 1 or self._has_spread or self._type.host_limits:
            return False
        # Near the end of the job, the scorer stops favouring large hosts.
        return self._state.unplaced > self._state.left[self._tree.parent_of[next(iter(counts))]]

    def _choose_hosts(self, capacity: Counts, need: int, depth: int, fallbacks: _Fallbacks) -> Counts | None:
        """Chooses hosts for this many units, placing as many as possible under each fallback in turn."""
        if not fallbacks or sum(capacity.values()) < need:
            return None
        picker = DomainPicker(self._scorer, capacity, fallbacks[0], depth)
        if picker.total >= need:
            return picker.take(need)
        counts = picker.take(picker.total) if picker.total else {}
        left = {host: n for host, most in capacity.items() if (n := most - counts.get(host, 0))}
        rest = self._choose_hosts(left, need - picker.total, depth, fallbacks[1:])
        return rest and dict(Counter(counts) + Counter(rest))

    def _put(self, counts: Counts, capacity: Counts) -> None:
        """Places the next node on these hosts, and further nodes on hosts that are just like them."""
        twins = self._twins(counts, capacity)
        nodes = [self._queue.popleft() for _ in range(min(len(self._queue), 1 + len(twins) // len(counts)))]
        counts = counts | {host: capacity[host] for host in twins[: (len(nodes) - 1) * len(counts)]}
        self._state.put_each(units_of(nodes), in_rank_order(self._tree, counts, self._shape.segments))

    def _twins(self, counts: Counts, capacity: Counts) -> list[int]:
        """If a node fills identical hosts of one rack, returns the other such hosts, which would win next."""
        if self._has_spread or len(self._queue) == 1 or any(each.preferred for each in self._shape.segments):
            return []
        (first, count), score = next(iter(counts.items())), self._scorer.score
        rack, model = self._tree.children[self._tree.parent_of[first]], score(first)
        alike = [h for h, most in capacity.items() if most == count and h in rack and score(h) == model]
        are_filled = counts.items() <= dict.fromkeys(alike, count).items()
        return [host for host in alike if host not in counts] if are_filled else []
