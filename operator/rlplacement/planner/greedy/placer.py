"""Builds one assignment by walking the constraint tree, in time that grows with the job plus the cluster."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.budget import Budget
from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.greedy.uniform import UniformPlacer
from rlplacement.planner.inputs.bulk import Numbers, as_array, distinct, runs
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState
from rlplacement.planner.problem.constraint_tree import ConstraintNode, NodeShape, units_of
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

    def restore(self, scope: range, *, only_healthy: bool, pins: bool) -> None:
        """Puts units back on their old hosts where they still fit. With `pins`, no healthy group may move."""
        (units, hosts, groups), self._replanning = self._units.old_ranks, True
        is_healthy, host_of = np.zeros_like(self._is_pinned), np.full(self._units.count, ABSENT)
        is_healthy[units[groups != ABSENT]], host_of[units] = True, hosts
        self._is_pinned = is_healthy & pins
        # After an edit, the ranks of one unit may come from several hosts.
        for unit in set(units[host_of[units] != hosts].tolist()):
            choices = self._units.old_hosts[unit]
            host_of[unit] = max(choices, key=lambda old: (old.group != ABSENT, old.ranks)).host
        is_inside = (host_of >= scope[0]) & (host_of <= scope[-1])
        for chosen in [is_healthy] if only_healthy else [is_healthy, ~is_healthy]:
            self.state.put_fitting(waiting := np.flatnonzero(chosen & is_inside), host_of[waiting])

    def place_children(self, node: ConstraintNode, hosts: Numbers) -> bool:
        """On failure the state is left half changed, and the caller must roll it back."""
        new = self.complete_started(node, hosts)
        return new is not None and all(self._place(self._place_near_peers(own, hosts), hosts) for own in new)

    def complete_started(self, node: ConstraintNode, hosts: Numbers) -> list[list[ConstraintNode]] | None:
        """Completes the children that have units on their old hosts, and returns the others by shape."""
        new: list[list[ConstraintNode]] = []
        for shape, nodes in sorted(node.children.items(), key=lambda each: self._order.get(each[0], -1)):
            if self._replanning:
                old = self.state.host_of[as_array(units_of(nodes))].reshape(len(nodes), -1)
                is_started = old.max(axis=1) != ABSENT
                unfinished = (is_started & ~self._are_done(shape, old)).nonzero()[0].tolist()
                if not all(self._complete(nodes[at], hosts) for at in unfinished):
                    return None
                nodes = [nodes[at] for at in (~is_started).nonzero()[0].tolist()]
            new.append(nodes)
        return new

    def _are_done(self, shape: NodeShape, hosts: Numbers) -> NDArray[np.bool_]:
        """Says of each uniform node whether all its units have hosts that meet its required constraints."""
        are_done = (hosts.min(axis=1) != ABSENT) & (shape.unit_type is not None)
        for size, depth in shape.required_runs() if shape.unit_type else ():
            domains = self._tree.domain_array[depth][hosts].reshape(len(hosts), -1, size)
            are_done &= (domains == domains[..., :1]).all(axis=(1, 2))
        return are_done

    def _place_near_peers(self, nodes: Sequence[ConstraintNode], hosts: Numbers) -> Sequence[ConstraintNode]:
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

    def _place(self, nodes: Sequence[ConstraintNode], hosts: Numbers) -> bool:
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

    def _place_evenly(self, queue: deque[ConstraintNode], hosts: Numbers, spread: int) -> None:
        """Raises the replicas allowed in a domain step by step, for as long as some domain reaches that."""
        keys = {self._units.rules.spreads[spread].keys[host] for host in hosts.tolist()}
        domains, max_replicas = len(keys), min(self.state.replica_counts(spread, keys), default=0)
        while queue and domains:
            max_replicas += max(1, len(queue) // domains)
            self._place_some(queue, hosts, max_replicas)
            domains = sum(count >= max_replicas for count in self.state.replica_counts(spread, keys))

    def _place_some(self, queue: deque[ConstraintNode], hosts: Numbers, max_replicas: int) -> None:
        """Takes off the queue the nodes that fit, and places each in the narrowest domain that holds it."""
        if not queue or not len(hosts) or self._budget.left < -self._overdraft:
            return
        self._budget.charge(40 + 3 * len(hosts))
        shape = queue[0].shape
        if shape.unit_type is not None:
            UniformPlacer(self._units, self.scorer, queue, max_replicas).place(hosts)
            return
        # Nodes that fit on the fewest hosts possible go first, wherever that is.
        fewest = -(-shape.amount // max(1, self.state.left[hosts].max()))
        limits = (fewest, UNLIMITED) if fewest > 1 and len(queue) > 1 else (UNLIMITED,)
        for depth, max_hosts in product(range(self._tree.host_depth, shape.required - 1, -1), limits):
            for domain in self._domains_that_fit(shape, len(queue), hosts, depth):
                while queue and self._try_within(queue[0], domain, depth, max_replicas, max_hosts):
                    queue.popleft()
                if not queue:
                    return

    def _domains_that_fit(
        self, shape: NodeShape, nodes: int, hosts: Numbers, depth: int
    ) -> Iterator[Numbers]:
        domain_of, left = self._tree.domain_array[depth], self.state.left
        enough = hosts[left[domain_of[hosts]] >= shape.amount]
        domains = runs(domain_of[enough])
        for at in self.scorer.best_first(enough[[each.start for each in domains]], depth) if domains else ():
            own = enough[domains[at]]
            if nodes >= NODES_PER_CHUNK:
                chunks = split_large_domain(self._tree, own, left[own], shape.amount)
                yield from chunks if len(chunks) > 1 else ()
            yield own

    def _try_within(
        self, node: ConstraintNode, hosts: Numbers, depth: int, max_replicas: int, max_hosts: int
    ) -> bool:
        if max_replicas != UNLIMITED and self._units.replica_ids[node.units[0]]:
            hosts = hosts[self.state.capacities(node.units[0], hosts, max_replicas) > 0]
        self._budget.charge(10 + len(hosts))
        for subset in self._growing_subsets(node.shape, hosts, depth):
            if len(subset) > max_hosts:
                break
            if self._try_on(node, subset):
                return True
        return False

    def _try_on(self, node: ConstraintNode, hosts: Numbers, moving: Numbers | None = None) -> bool:
        """Takes the `moving` units off their hosts and places the node, or changes nothing if that fails."""
        checkpoint = self.state.checkpoint()
        if (moving is None or self._remove(moving)) and self.place_children(node, hosts):
            return True
        self.state.roll_back(checkpoint)
        return False

    def _growing_subsets(self, shape: NodeShape, hosts: Numbers, depth: int) -> Iterator[Numbers]:
        """Yields the fewest hosts that could hold a node, then ever more racks, then all these hosts."""
        tree, tried, left = self._tree, 0, self.state.left[hosts]
        if not len(hosts) or left.sum() < shape.amount:
            return
        if shape.amount and len(hosts) > 1 and not self._budget.is_spent:
            picker = DomainPicker(self.scorer, hosts, left, [1] * (tree.host_depth + 1), depth)
            tried = len(subset := hosts[picker.take(shape.amount) > 0])
            yield subset
            racks = tree.domain_array[-2][hosts]
            for margin in _MARGINS if racks[0] != racks[-1] else ():
                chosen = racks[picker.take(min(picker.total, int(shape.amount * margin))) > 0]
                if len(subset := hosts[np.isin(racks, chosen)]) > tried:
                    tried = len(subset)
                    yield subset
        if tried < len(hosts):
            yield hosts

    def _complete(self, node: ConstraintNode, hosts: Numbers) -> bool:
        """Completes a node that has some units on their old hosts, moving as few of those as it can."""
        placed = (units := as_array(node.units))[self.state.host_of[units] != ABSENT]
        used = self.state.host_of[placed]
        for subset in self._hosts_around(node, used, hosts):
            if self._try_on(
                node, subset, placed[subset.searchsorted(used) == subset.searchsorted(used, "right")]
            ):
                return True
        self.failed_shape = node.shape
        return self._remove(placed) and self._place([node], hosts)

    def _hosts_around(self, node: ConstraintNode, used: Numbers, hosts: Numbers) -> Iterator[Numbers]:
        """Yields the hosts of ever wider domains around the `used` ones, so that the rest go close by."""
        tree, required = self._tree, node.shape.required
        domains = tree.domain_array[required][used]
        for domain, count in Counter(domains.tolist()).most_common(_OLD_DOMAINS):
            for depth in range(tree.host_depth - 1, required, -1) if count < len(node.units) else ():
                narrower = distinct(tree.domain_array[depth][used[domains == domain]])
                yield np.concatenate([tree.within(hosts, each) for each in narrower])
            yield tree.within(hosts, domain)

    def _remove(self, units: Numbers) -> bool:
        if is_free := not self._is_pinned[units].any():
            self.state.remove(units)
        return is_free
