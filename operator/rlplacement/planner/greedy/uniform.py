"""Places identical constraint nodes whose units all have one type, by choosing a count for each host."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.inputs.bulk import Numbers, count_earlier, is_first, runs
from rlplacement.planner.problem.constraint_tree import NodeShape
from rlplacement.planner.problem.units import Units
from rlplacement.planner.rank_order import in_rank_order

# These are the results of `NodeShape.multiples` to try in turn, from the strictest on.
_Fallbacks = Sequence[Sequence[int]]


class _Offer(NamedTuple):
    """The hosts that one set of hosts would give the next node. The best offer sorts first."""

    score: Sequence[float]
    host_set: int
    # An offer is stale once another node has been placed.
    nodes_waiting: int
    hosts: Numbers


class UniformPlacer:
    """`max_replicas` is that of `ClusterState.capacities`."""

    def __init__(
        self, units: Units, scorer: DomainScorer, shape: NodeShape, nodes: Numbers, max_replicas: int
    ) -> None:
        self._units, self._scorer, self._state, self._tree = units, scorer, scorer.state, scorer.tree
        self._queue, self._shape, self._max_replicas = nodes, shape, max_replicas
        self._type = units.types[nodes[0, 0]]
        self._spreads = [units.rules.spreads[each.spread] for each in units.replica_ids[nodes[0, 0]]]

    def place(self, hosts: Numbers) -> Numbers:
        """Puts each node on one host, or else in one domain of the narrowest level. Returns those left."""
        shape, racks, limits = self._shape, self._tree.host_depth - 1, self._units.rules.host_limits
        self._place_on_single_hosts(hosts)
        if shape.size == 1 or not len(nodes := self._queue):
            return self._queue
        # The first fallback keeps every preferred segment, and each later one gives up the largest left.
        preferred = sum(len(each.preferred) for each in shape.segments)
        fallbacks = [shape.multiples(self._tree, kept) for kept in range(preferred, -1, -1)]
        for depth in range(racks, shape.required - 1, -1):
            if depth == racks and all(limits[at].depth >= racks for at in self._type.host_limits):
                self._place_in_racks(hosts, fallbacks[0][-1])
                self._gather_by_rack(nodes[: len(nodes) - len(self._queue)])
            else:
                self._place_at(depth, hosts, fallbacks[:1])
        if preferred:
            self._place_at(shape.required, hosts, fallbacks)
        return self._queue

    def _gather_by_rack(self, nodes: Numbers) -> None:
        """Makes each rack's nodes consecutive, as a replica that shares their GPUs may cross their ends."""
        if len(nodes) > 2 and not self._spreads:
            racks = self._tree.domain_array[-2][(hosts := self._state.host_of[nodes])[:, 0]]
            _, first, rack = np.unique(racks, return_index=True, return_inverse=True)
            self._state.host_of[nodes] = hosts[first[rack].argsort(kind="stable")]

    def _capacities(self, hosts: Numbers) -> Numbers:
        return self._state.capacities(self._queue[0, 0], hosts, self._max_replicas)

    def _with_room(self, hosts: Numbers, depth: int) -> Numbers:
        """Quickly leaves out the domains that have too little of the main resource for a node."""
        return hosts.compress(self._state.left[self._tree.domain_array[depth][hosts]] >= self._shape.amount)

    def _put(self, offers: Numbers, times: Numbers | None = None) -> None:
        """Each row has a host for each unit of a node. It serves one node, or this many `times`."""
        queue, times = self._queue, np.ones(len(offers), np.int64) if times is None else times
        if self._spreads:
            taken: list[int] = []
            for at, (hosts, most) in enumerate(zip(offers.tolist(), times.tolist(), strict=True)):
                for unit in queue[len(taken) : len(taken) + most, 0]:
                    if not self._state.claim(unit, hosts, self._max_replicas):
                        break
                    taken.append(at)
            offers = offers[taken]
        else:
            still_waiting = np.maximum(len(queue) - times.cumsum() + times, 0)
            offers = offers.repeat(np.minimum(times, still_waiting), axis=0)
        self._state.put(queue[: len(offers)].ravel(), offers.ravel())
        self._queue = queue[len(offers) :]

    def _place_on_single_hosts(self, hosts: Numbers) -> None:
        if len(at := (fits := self._capacities(hosts) // self._shape.size).nonzero()[0]):
            at = at[self._scorer.best_first(hosts[at], self._tree.host_depth)]
            self._put(hosts[at, None].repeat(self._shape.size, axis=1), fits[at])

    def _place_in_racks(self, hosts: Numbers, multiple: int) -> None:
        """Does what `_place_at` does, for many racks at once.

        The racks with the best offers are filled side by side, for as long as their offers stay that good.
        A rack is to be filled before another is opened, so they are only as many as the nodes could fill.
        """
        size, racks, unplaced = self._shape.size, self._tree.host_depth - 1, self._state.unplaced
        # Racks that a spread ties together take turns.
        tied = self._tree.domain_array[min([racks, *(each.depth for each in self._spreads)])]
        filling, bar = hosts[:0], list[float]()
        while len(self._queue):
            is_fresh = not len(filling)
            some = (hosts := self._with_room(hosts, racks)) if is_fresh else filling
            capacity, filling = self._capacities(some) // multiple * multiple, hosts[:0]
            is_new = is_first(self._tree.domain_array[racks][some])
            nodes = np.add.reduceat(capacity, is_new.nonzero()[0]) // size
            if not len(at := (nodes[is_new.cumsum() - 1] * capacity).nonzero()[0]):
                if is_fresh:
                    return
                continue
            some, nodes = some[at], nodes[nodes > 0].clip(max=self._most_in_a_rack())
            rack_of = (is_new := is_first(self._tree.domain_array[racks][some])).cumsum() - 1
            counts = self._scorer.share_out(some, capacity[at], rack_of, np.full(len(nodes), size))
            used = counts.nonzero()[0]
            scores = self._scorer.score_sets(some[used], is_first(rack_of[used]).nonzero()[0], unplaced)
            # What is left in a wider domain that the job already uses says nothing for or against a rack.
            _, _, unused, slack = scores.reshape(4, racks + 1, -1)
            slack[:-2] *= unused[:-2]
            # Offers that differ only in how tightly they fit count as equally good.
            order = np.lexsort(scores[::-1])
            grades = scores[: -len(slack), order].T
            bar = grades[0].tolist() if is_fresh else bar
            best = order[: bisect_right(grades, bar, key=np.ndarray.tolist)]
            best = best[count_earlier(tied[some[is_new][best]]) == 0] if self._spreads else best
            if len(best := best[: max(1, nodes[best].cumsum().searchsorted(len(self._queue), "right"))]):
                self._put(some.repeat(counts).reshape(-1, size)[best])
                filling = some[np.bincount(best, minlength=len(nodes))[rack_of] > 0]

    def _most_in_a_rack(self) -> int:
        spreads = [
            each for each in self._spreads if self._shape.replicas and each.depth < self._tree.host_depth
        ]
        return min((1 if each.required else self._max_replicas for each in spreads), default=len(self._queue))

    def _place_at(self, depth: int, hosts: Numbers, fallbacks: _Fallbacks) -> None:
        """Places nodes so that each stays in one domain at this depth."""
        tree, size = self._tree, self._shape.size
        while (before := len(self._queue)) and len(hosts := self._with_room(hosts, depth)):
            # Host limits are applied later, within one domain. Here they would drop hosts of any domain.
            capacity = self._state.allowed_capacities(self._type, hosts)
            hosts, capacity = hosts[capacity > 0], capacity[capacity > 0]
            roomy = [each for each in runs(tree.domain_array[depth][hosts]) if capacity[each].sum() >= size]
            chunks = domains = [hosts[each] for each in roomy]
            if before >= NODES_PER_CHUNK:
                chunks = [
                    c for each in roomy for c in split_large_domain(tree, hosts[each], capacity[each], size)
                ]
            self._fill(chunks, depth, fallbacks)
            if len(chunks) == len(domains):
                return
            if len(self._queue) == before:
                self._fill(domains, depth, fallbacks)
                return

    def _fill(self, host_sets: Sequence[Numbers], depth: int, fallbacks: _Fallbacks) -> None:
        """Gives each node in turn the best offer that any one of these sets of hosts makes."""
        offers: list[_Offer] = []

        def make_offer(index: int) -> None:
            capacity = self._capacities(hosts := host_sets[index])
            counts = self._choose_hosts(hosts, capacity, self._shape.size, depth, fallbacks)
            if counts is not None:
                scores = self._scorer.score_sets(hosts[counts > 0], [0]) if len(host_sets) > 1 else counts[:0]
                offer = _Offer(scores.ravel().tolist(), index, len(self._queue), hosts.repeat(counts))
                heapq.heappush(offers, offer)

        for index in range(len(host_sets)):
            make_offer(index)
        while offers and len(self._queue):
            _, index, nodes_waiting, hosts = heapq.heappop(offers)
            if nodes_waiting == len(self._queue):
                self._put(in_rank_order(self._tree, hosts, self._shape.segments)[None])
            if len(self._queue):
                make_offer(index)

    def _choose_hosts(
        self, hosts: Numbers, capacity: Numbers, need: int, depth: int, fallbacks: _Fallbacks
    ) -> Numbers | None:
        """Chooses hosts for this many units, placing as many as possible under each fallback in turn."""
        if not fallbacks or capacity.sum() < need:
            return None
        picker = DomainPicker(self._scorer, hosts, capacity, fallbacks[0], depth)
        if picker.total >= need:
            return picker.take(need)
        counts = picker.take(picker.total)
        rest = self._choose_hosts(hosts, capacity - counts, need - picker.total, depth, fallbacks[1:])
        return None if rest is None else counts + rest
