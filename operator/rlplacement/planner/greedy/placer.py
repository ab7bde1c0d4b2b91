"""Builds one assignment by walking the constraint tree, in time that grows with the job plus the cluster."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import product, takewhile

import numpy as np
from numpy.typing import NDArray

from rlplacement.planner.budget import Budget
from rlplacement.planner.greedy.scoring import NODES_PER_CHUNK, DomainPicker, DomainScorer, split_large_domain
from rlplacement.planner.greedy.uniform import UniformPlacer
from rlplacement.planner.inputs.bulk import Numbers, runs
from rlplacement.planner.inputs.history import ABSENT
from rlplacement.planner.problem.cluster_state import UNLIMITED, ClusterState
from rlplacement.planner.problem.constraint_tree import Nodes, NodeShape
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
        # By a shape and the state of some hosts of one rack, which of them each unit of such a node took.
        self._fillings: dict[Hashable, Numbers] = {}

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

    def place_children(self, children: Nodes, hosts: Numbers) -> bool:
        """On failure the state is left half changed, and the caller must roll it back."""
        new = self.complete_started(children, hosts)
        return new is not None and all(self._place(shape, nodes, hosts) for shape, nodes in new.items())

    def complete_started(self, children: Nodes, hosts: Numbers) -> Nodes | None:
        """Completes the children that have units on their old hosts, and returns the others."""
        new = dict(sorted(children.items(), key=lambda each: self._order.get(each[0], -1)))
        for shape, nodes in new.items() if self._replanning else ():
            is_started = (old := self.state.host_of[nodes]).max(axis=1) != ABSENT
            unfinished, new[shape] = nodes[is_started & ~self._are_done(shape, old)], nodes[~is_started]
            if not all(self._complete(shape, node, hosts) for node in unfinished):
                return None
        return new

    def _are_done(self, shape: NodeShape, hosts: Numbers) -> NDArray[np.bool_]:
        """Says of each uniform node whether all its units have hosts that meet its required constraints."""
        are_done: NDArray[np.bool_] = (hosts.min(axis=1) != ABSENT) & (shape.unit_type is not None)
        for size, depth in shape.required_runs() if shape.unit_type else ():
            domains = self._tree.domain_array[depth][hosts].reshape(len(hosts), -1, size)
            are_done &= (domains == domains[..., :1]).all(axis=(1, 2))
        return are_done

    def _place(self, shape: NodeShape, nodes: Numbers, hosts: Numbers) -> bool:
        """Says whether all of these nodes fitted. The methods that it calls return those that did not."""
        nodes = self._place_near_peers(shape, nodes, hosts) if self._near else nodes
        own = self._units.replica_ids[nodes[0, 0]] if len(nodes) else ()
        if preferred := [each.spread for each in own if not self._units.rules.spreads[each.spread].required]:
            nodes = self._place_evenly(shape, nodes, hosts, preferred[0])
        if len(nodes := self._place_some(shape, nodes, hosts, UNLIMITED)):
            self.failed_shape = shape
        return not len(nodes)

    def _place_near_peers(self, shape: NodeShape, nodes: Numbers, hosts: Numbers) -> Numbers:
        """Places the nodes that fit near a peer that already has a host."""
        by_domain: dict[int, list[int]] = {ABSENT: []}
        for at, near in enumerate(map(self._near.get, nodes[:, 0].tolist())):
            host = self.state.host_of[near.units[1]] if near else ABSENT
            domain = self._tree.domain_of[near.preferred][host] if near and host != ABSENT else ABSENT
            by_domain.setdefault(domain, []).append(at)
        left = [nodes[by_domain.pop(ABSENT)]]
        for domain, own in by_domain.items():
            left.append(self._place_some(shape, nodes[own], self._tree.within(hosts, domain), UNLIMITED))
        return np.concatenate(left)

    def _place_evenly(self, shape: NodeShape, nodes: Numbers, hosts: Numbers, spread: int) -> Numbers:
        """Raises the replicas allowed in a domain step by step, for as long as some domain reaches that."""
        keys = {self._units.rules.spreads[spread].keys[host] for host in hosts.tolist()}
        domains, max_replicas = len(keys), min(self.state.replica_counts(spread, keys), default=0)
        while len(nodes) and domains:
            max_replicas += max(1, len(nodes) // domains)
            nodes = self._place_some(shape, nodes, hosts, max_replicas)
            domains = sum(count >= max_replicas for count in self.state.replica_counts(spread, keys))
        return nodes

    def _place_some(self, shape: NodeShape, nodes: Numbers, hosts: Numbers, max_replicas: int) -> Numbers:
        """Places each node that fits in the narrowest domain that holds it."""
        if not len(nodes) or not len(hosts) or self._budget.left < -self._overdraft:
            return nodes
        self._budget.charge(40 + 3 * len(hosts))
        if shape.unit_type is not None:
            return UniformPlacer(self._units, self.scorer, shape, nodes, max_replicas).place(hosts)
        # Nodes that fit on the fewest hosts possible go first, wherever that is.
        fewest = -(-shape.amount // max(1, self.state.left[hosts].max()))
        limits = (fewest, UNLIMITED) if fewest > 1 and len(nodes) > 1 else (UNLIMITED,)
        for depth, max_hosts in product(range(self._tree.host_depth, shape.required - 1, -1), limits):
            for domain in self._domains_that_fit(shape, len(nodes), hosts, depth):
                while self._try_within(shape, nodes[0], domain, depth, max_replicas, max_hosts):
                    if not len(nodes := nodes[1:]):
                        return nodes
        return nodes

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
        self, shape: NodeShape, node: Numbers, hosts: Numbers, depth: int, max_replicas: int, max_hosts: int
    ) -> bool:
        if max_replicas != UNLIMITED and self._units.replica_ids[node[0]]:
            hosts = hosts[self.state.capacities(node[0], hosts, max_replicas) > 0]
        self._budget.charge(10 + len(hosts))
        subsets = takewhile(lambda each: len(each) <= max_hosts, self._growing_subsets(shape, hosts, depth))
        # Subsets are chosen by the main resource, and adding up the others is far quicker than a failed try.
        needs = list(zip(self.state.free, shape.demand, strict=True))[1:]
        roomy = (each for each in subsets if all(free[each].sum() >= need for free, need in needs))
        return any(self._try_as_before(shape, node, subset) for subset in roomy)

    def _try_as_before(self, shape: NodeShape, node: Numbers, hosts: Numbers) -> bool:
        """Like `_try_on`. A large job finds hosts in the same state again and again, and fills them alike."""
        state, racks, checkpoint = self.state, self._tree.domain_of[-2], self.state.checkpoint()
        if self._near or self._units.rules.spreads or racks[hosts[0]] != racks[hosts[-1]]:
            return self._try_on(shape, node, hosts)
        key = (
            shape,
            *self.scorer.score(hosts).tolist(),
            *(n for free in state.free for n in free[hosts].tolist()),
        )
        if key in self._fillings and state.put_fitting(node, hosts[self._fillings[key]]):
            return True
        state.roll_back(checkpoint)
        if fits := self._try_on(shape, node, hosts):
            self._fillings[key] = hosts.searchsorted(state.host_of[node])
        return fits

    def _try_on(self, shape: NodeShape, node: Numbers, hosts: Numbers, moving: Numbers | None = None) -> bool:
        """Takes the `moving` units off their hosts and places the node, or changes nothing if that fails."""
        checkpoint = self.state.checkpoint()
        if (moving is None or self._remove(moving)) and self.place_children(shape.split(node), hosts):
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

    def _complete(self, shape: NodeShape, node: Numbers, hosts: Numbers) -> bool:
        """Completes a node that has some units on their old hosts, moving as few of those as it can."""
        used = self.state.host_of[placed := node[self.state.host_of[node] != ABSENT]]
        for subset in self._hosts_around(shape, used, hosts):
            is_outside = subset.searchsorted(used) == subset.searchsorted(used, "right")
            if self._try_on(shape, node, subset, placed[is_outside]):
                return True
        self.failed_shape = shape
        return self._remove(placed) and self._place(shape, node[None], hosts)

    def _hosts_around(self, shape: NodeShape, used: Numbers, hosts: Numbers) -> Iterator[Numbers]:
        """Yields the hosts of ever wider domains around the `used` ones, so that the rest go close by."""
        tree, required = self._tree, shape.required
        for domain, count in Counter(tree.domain_array[required][used].tolist()).most_common(_OLD_DOMAINS):
            inside = tree.within(hosts, domain)
            for of in tree.domain_array[-2:required:-1] if count < shape.size else ():
                yield inside[np.bincount(of[used], minlength=tree.domain_count)[of[inside]] > 0]
            yield inside

    def _remove(self, units: Numbers) -> bool:
        if is_free := not self._is_pinned[units].any():
            self.state.remove(units)
        return is_free
