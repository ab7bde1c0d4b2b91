"""Builds one assignment by walking the constraint tree, in time that grows with the job plus the cluster."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from operator import ge

import numpy as np

from rlplacement.planner.budget import Budget
from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.greedy.uniform import UniformPlacer
from rlplacement.planner.inputs.bulk import select
from rlplacement.planner.inputs.domains import HostIds, nonzero
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState
from rlplacement.planner.problem.constraint_tree import ConstraintNode, NodeShape
from rlplacement.planner.problem.units import Units

# A node that needs several domains is tried in the fewest that could hold these multiples of it.
_MARGINS = (1, 1.1, 1.3, 1.7, 2.5)
# If a node's ranks are already in several domains, this many of those are tried for the whole node.
_OLD_DOMAINS = 3


class Placer:
    """Places each node's children in the `order` of their shapes."""

    def __init__(self, units: Units, order: Sequence[NodeShape], budget: Budget, overdraft: int) -> None:
        self._units, self._tree = units, units.request.tree
        self._is_pinned = np.zeros(units.count, bool)
        self._order = {shape: at for at, shape in enumerate(order)}
        self.state = ClusterState(units)
        self.scorer = DomainScorer(self._tree, self.state)
        # Once the budget is spent, a node that fails gets no further tries. Past the overdraft, all fail.
        self._budget, self._overdraft = budget, overdraft
        self.failed_shape: NodeShape | None = None
        self._near = {each.units[0]: each for each in units.near}
        self._replanning = False

    def restore(self, scope: HostIds, *, only_healthy: bool, pins: bool) -> None:
        """Puts units back on their old hosts where they still fit. With `pins`, no healthy group may move."""
        (units, hosts, groups), self._replanning = self._units.old_ranks, True
        is_healthy, host_of = np.zeros_like(self._is_pinned), np.full(self._units.count, ABSENT)
        is_healthy[units[groups != ABSENT]], host_of[units] = True, hosts
        self._is_pinned = is_healthy & pins
        # After an edit, the ranks of one unit may come from several hosts.
        for unit in set(units[host_of[units] != hosts].tolist()):
            choices = self._units.old_hosts[unit]
            host_of[unit] = max(choices, key=lambda old: (old.group != ABSENT, old.ranks)).host
        old_hosts = host_of.tolist()
        is_inside = (host_of >= scope[0]) & (host_of <= scope[-1])
        for chosen in [is_healthy] if only_healthy else [is_healthy, ~is_healthy]:
            waiting = np.flatnonzero(chosen & is_inside).tolist()
            for _, of_type in groupby(waiting, self._units.types.__getitem__):
                for _, same in groupby(of_type, self._units.replica_ids.__getitem__):
                    self._put_back(alike := list(same), select(old_hosts, alike))

    def _put_back(self, units: Sequence[int], hosts: Sequence[int]) -> None:
        counts, used = Counter(hosts), sorted(set(hosts))
        if all(map(ge, self.state.capacities(units[0], used), map(counts.__getitem__, used))):
            self.state.put_each(units, hosts)
            return
        for unit, host in zip(units, hosts, strict=True):
            if self.state.capacities(unit, (host,))[0]:
                self.state.put((unit,), host)

    def place_children(self, node: ConstraintNode, hosts: HostIds) -> bool:
        """On failure the state is left half changed, and the caller must roll it back."""
        new = self.complete_started(node, hosts)
        return new is not None and all(self._place(self._place_near_peers(own, hosts), hosts) for own in new)

    def complete_started(self, node: ConstraintNode, hosts: HostIds) -> list[list[ConstraintNode]] | None:
        """Completes the children that have units on their old hosts, and returns the others by shape."""
        new: list[list[ConstraintNode]] = []
        for shape in sorted(node.children, key=lambda shape: self._order.get(shape, -1)):
            nodes = node.children[shape]
            if self._replanning:
                own = [(each, select(self.state.host_of, each.units)) for each in nodes]
                nodes = [each for each, old in own if max(old) == ABSENT]
                started = [each for each, old in own if max(old) != ABSENT and not self._is_done(shape, old)]
                if not all(self._complete(each, hosts) for each in started):
                    return None
            new.append(nodes)
        return new

    def _is_done(self, shape: NodeShape, hosts: Sequence[int]) -> bool:
        """Whether a uniform node has all of its units on hosts that meet its required constraints."""
        if shape.unit_type is None or ABSENT in hosts:
            return False
        domain_of = self._tree.domain_of
        return domain_of[shape.required][min(hosts)] == domain_of[shape.required][max(hosts)] and all(
            len(set(map(domain_of[depth].__getitem__, hosts[start : start + size]))) == 1
            for size, depth, _ in shape.segments
            for start in range(0, len(hosts), size)
        )

    def _place_near_peers(self, nodes: Sequence[ConstraintNode], hosts: HostIds) -> Sequence[ConstraintNode]:
        """Places the nodes that fit near a peer that already has a host, and returns the others."""
        if not self._near:
            return nodes
        others = []
        by_domain: dict[int, deque[ConstraintNode]] = {}
        for node in nodes:
            near = self._near.get(node.units[0])
            if near and (host := self.state.host_of[near.units[1]]) != ABSENT:
                by_domain.setdefault(self._tree.domain_of[near.preferred][host], deque()).append(node)
            else:
                others.append(node)
        for domain, queue in by_domain.items():
            self._place_some(queue, self._tree.within(hosts, domain), UNLIMITED)
            others += queue
        return others

    def _place(self, nodes: Sequence[ConstraintNode], hosts: HostIds) -> bool:
        """Places nodes of one shape, and says whether all of them fitted."""
        if not nodes:
            return True
        queue, spreads = deque(nodes), self._units.rules.spreads
        own = self._units.replica_ids[nodes[0].units[0]]
        if (
            spread := next((each.spread for each in own if not spreads[each.spread].required), None)
        ) is not None:
            self._place_evenly(queue, hosts, spread)
        self._place_some(queue, hosts, UNLIMITED)
        if queue:
            self.failed_shape = nodes[0].shape
        return not queue

    def _place_evenly(self, queue: deque[ConstraintNode], hosts: HostIds, spread: int) -> None:
        """Raises the replicas allowed in a domain step by step, for as long as some domain reaches that."""
        keys = {self._units.rules.spreads[spread].keys[host] for host in hosts}
        domains, max_replicas = len(keys), min(self.state.replica_counts(spread, keys), default=0)
        while queue and domains:
            max_replicas += max(1, len(queue) // domains)
            self._place_some(queue, hosts, max_replicas)
            domains = sum(count >= max_replicas for count in self.state.replica_counts(spread, keys))

    def _place_some(self, queue: deque[ConstraintNode], hosts: HostIds, max_replicas: int) -> None:
        """Takes off the queue the nodes that fit, and places each in the narrowest domain that holds it."""
        if not queue or not hosts or self._budget.left < -self._overdraft:
            return
        self._budget.charge(40 + 3 * len(hosts))
        shape = queue[0].shape
        if shape.unit_type is not None:
            UniformPlacer(self._units, self.scorer, queue, max_replicas).place(hosts)
            return
        # Nodes that fit on the fewest hosts possible go first, wherever that is.
        fewest = -(-shape.amount // max(1, *(self.state.left[host] for host in hosts)))
        limits = (fewest, UNLIMITED) if fewest > 1 and len(queue) > 1 else (UNLIMITED,)
        for depth, max_hosts in product(range(self._tree.host_depth, shape.required - 1, -1), limits):
            for domain in self._domains_that_fit(shape, len(queue), hosts, depth):
                while queue and self._try_within(queue[0], domain, depth, max_replicas, max_hosts):
                    queue.popleft()
                if not queue:
                    return

    def _domains_that_fit(
        self, shape: NodeShape, nodes: int, hosts: HostIds, depth: int
    ) -> Iterator[HostIds]:
        domain_of, left = self._tree.domain_of[depth], self.state.left
        enough = [host for host in hosts if left[domain_of[host]] >= shape.amount]
        domains = {same[0]: same for same in self._tree.split(enough, depth)}
        for first in self.scorer.best_first(domains, depth):
            if nodes >= NODES_PER_CHUNK:
                chunks = split_large_domain(self._tree, domains[first], left, shape.amount, depth)
                yield from chunks if len(chunks) > 1 else ()
            yield domains[first]

    def _try_within(
        self, node: ConstraintNode, hosts: HostIds, depth: int, max_replicas: int, max_hosts: int
    ) -> bool:
        if max_replicas != UNLIMITED and self._units.replica_ids[node.units[0]]:
            hosts = list(nonzero(hosts, self.state.capacities(node.units[0], hosts, max_replicas)))
        self._budget.charge(10 + len(hosts))
        for subset in self._growing_subsets(node.shape, hosts, depth):
            if len(subset) > max_hosts:
                break
            if self._try_on(node, subset):
                return True
        return False

    def _try_on(self, node: ConstraintNode, hosts: HostIds, moving: Sequence[int] = ()) -> bool:
        """Takes the `moving` units off their hosts and places the node, or changes nothing if that fails."""
        checkpoint = self.state.checkpoint()
        if self._remove(moving) and self.place_children(node, hosts):
            return True
        self.state.roll_back(checkpoint)
        return False

    def _growing_subsets(self, shape: NodeShape, hosts: HostIds, depth: int) -> Iterator[HostIds]:
        """Yields the fewest hosts that could hold a node, then ever more racks, then all these hosts."""
        tree, tried = self._tree, 0
        left = nonzero(hosts, [self.state.left[host] for host in hosts])
        if not hosts or sum(left.values()) < shape.amount:
            return
        if shape.amount and len(hosts) > 1 and not self._budget.is_spent:
            picker = DomainPicker(self.scorer, left, [1] * (tree.host_depth + 1), depth)
            subset = sorted(picker.take(shape.amount))
            tried = len(subset)
            yield subset
            racks = tree.domain_of[tree.host_depth - 1]
            for margin in _MARGINS if racks[hosts[0]] != racks[hosts[-1]] else ():
                chosen = {racks[host] for host in picker.take(min(picker.total, int(shape.amount * margin)))}
                subset = [host for host in hosts if racks[host] in chosen]
                if len(subset) > tried:
                    tried = len(subset)
                    yield subset
        if tried < len(hosts):
            yield hosts

    def _complete(self, node: ConstraintNode, hosts: HostIds) -> bool:
        """Completes a node that has some units on their old hosts, moving as few of those as it can."""
        placed = [unit for unit in node.units if self.state.host_of[unit] != ABSENT]
        for subset in self._hosts_around(node, placed, hosts):
            inside = subset if isinstance(subset, range) else set(subset)
            if self._try_on(
                node, subset, [unit for unit in placed if self.state.host_of[unit] not in inside]
            ):
                return True
        self.failed_shape = node.shape
        return self._remove(placed) and self._place([node], hosts)

    def _hosts_around(self, node: ConstraintNode, placed: Sequence[int], hosts: HostIds) -> Iterator[HostIds]:
        """Yields the hosts of ever wider domains around the placed units, so that the rest go close by."""
        tree, required = self._tree, node.shape.required
        used = [self.state.host_of[unit] for unit in placed]
        for domain, _ in Counter(tree.domain_of[required][host] for host in used).most_common(_OLD_DOMAINS):
            inside = [host for host in used if host in tree.hosts_in[domain]]
            if len(inside) < len(node.units):
                for depth in range(tree.host_depth - 1, required, -1):
                    narrower = sorted({tree.domain_of[depth][host] for host in inside})
                    yield [host for each in narrower for host in tree.within(hosts, each)]
            yield tree.within(hosts, domain)

    def _remove(self, units: Sequence[int]) -> bool:
        if self._is_pinned[list(units)].any():
            return False
        for unit in units:
            self.state.remove(unit)
        return True
