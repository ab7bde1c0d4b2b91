"""Places identical constraint nodes whose units all have one type, by choosing a count for each host."""

import heapq
from collections import deque
from collections.abc import Sequence
from itertools import groupby

from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.inputs.domains import Counts, HostIds, nonzero
from rlplacement.planner.problem.constraint_tree import ConstraintNode
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order import in_rank_order

# These are the results of `NodeShape.multiples` to try in turn, from the strictest on.
_Fallbacks = Sequence[Sequence[int]]


class UniformPlacer:
    """Takes nodes off `queue` as it places them. `max_replicas` is that of `ClusterState.capacities`."""

    def __init__(
        self, units: Units, scorer: DomainScorer, queue: deque[ConstraintNode], max_replicas: int
    ) -> None:
        self._units, self._scorer, self._state, self._tree = units, scorer, scorer.state, scorer.tree
        self._queue, self._shape, self._max_replicas = queue, queue[0].shape, max_replicas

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

    def _place_on_single_hosts(self, hosts: HostIds) -> None:
        size, queue = self._shape.size, self._queue
        fits = nonzero(hosts, [count // size for count in self._capacities(hosts)])
        has_spread = bool(self._units.replica_ids[queue[0].units[0]])
        for host in self._scorer.best_first(fits, self._tree.host_depth):
            if has_spread:
                while queue and self._capacities((host,))[0] >= size:
                    self._state.put(queue.popleft().units, host)
            else:
                nodes = [queue.popleft() for _ in range(min(fits[host], len(queue)))]
                self._state.put([unit for node in nodes for unit in node.units], host)
            if not queue:
                return

    def _place_at(self, depth: int, hosts: HostIds, fallbacks: _Fallbacks) -> None:
        """Places nodes so that each stays in one domain at this depth."""
        tree, size = self._tree, self._shape.size
        while before := len(self._queue):
            # Host limits are applied later, within one domain. Here they would drop hosts of any domain.
            unit_type = self._units.types[self._queue[0].units[0]]
            capacity = nonzero(hosts, self._state.resource_capacities(unit_type, hosts))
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
        # An offer is stale once another node has been placed, so it is made again when it comes up.
        offers: list[tuple[Sequence[int], int, int, Counts]] = []

        def offer(index: int) -> None:
            if self._queue and (counts := self._choose_hosts(host_sets[index], depth, fallbacks)):
                heapq.heappush(offers, (self._scorer.score_hosts(counts), index, len(self._queue), counts))

        for index in range(len(host_sets)):
            offer(index)
        while offers and self._queue:
            _, index, made_at, counts = heapq.heappop(offers)
            if made_at == len(self._queue):
                self._put(self._queue.popleft(), counts)
            offer(index)

    def _choose_hosts(self, hosts: HostIds, depth: int, fallbacks: _Fallbacks) -> Counts | None:
        """Chooses hosts for one node, placing as much of it as possible under each fallback in turn."""
        capacity, need = nonzero(hosts, self._capacities(hosts)), self._shape.size
        chosen: Counts = {}
        for multiples in fallbacks:
            picker = DomainPicker(self._scorer, capacity, multiples, depth)
            if amount := min(need, picker.total):
                for host, count in picker.take(amount).items():
                    chosen[host] = chosen.get(host, 0) + count
                    capacity[host] -= count
                need -= amount
            if not need:
                return chosen
            capacity = {host: count for host, count in capacity.items() if count}
        return None

    def _put(self, node: ConstraintNode, counts: Counts) -> None:
        done = 0
        for host, same in groupby(in_rank_order(self._tree, counts, self._shape.segments)):
            count = len(list(same))
            self._state.put(node.units[done : done + count], host)
            done += count
