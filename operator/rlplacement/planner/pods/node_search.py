"""Finds nodes for some pods under plain constraints, given the nodes of the pods that are placed already.

Same-domain constraints nest, so the search goes down the levels. For each set of pods that must share a
domain, it tries the domains nearest to their old nodes first, then the fullest, until all of them fit.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from rlplacement.planner.pods.constraints import DomainLimit, PendingPod, PodConstraints
from rlplacement.topology.capacity import EVERYWHERE, Domain, NodeCapacity


def find_nodes(
    pods: Sequence[PendingPod], placed: Mapping[str, str], constraints: PodConstraints, capacity: NodeCapacity
) -> dict[str, str] | None:
    """The node of each pod, by id. Their resources are taken from `capacity` only if all of them fit."""
    search = _NodeSearch(placed, constraints, capacity)
    if any(pod.id in constraints.limits for pod in pods):
        search.count_placed_pods()
    # A pod that can return to its old node goes first, so that no other takes its place. The largest follow.
    ordered = sorted(
        pods,
        key=lambda pod: (
            not capacity.room_for(pod.shape).get(pod.near or ""),
            -pod.shape.ray.gpus,
            -pod.shape.requests.get("cpu", 0),
        ),
    )
    if not search.place(ordered, EVERYWHERE, 0):
        search.undo(keep=0)
        return None
    return {pod.id: node for pod, node in search.chosen}


class _NodeSearch:
    def __init__(
        self, placed: Mapping[str, str], constraints: PodConstraints, capacity: NodeCapacity
    ) -> None:
        self._placed, self._constraints, self._capacity = placed, constraints, capacity
        self.chosen: list[tuple[PendingPod, str]] = []
        self._limited_values: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)

    def count_placed_pods(self) -> None:
        for pod_id in self._constraints.limits.keys() & self._placed.keys():
            self._count_against_limits(pod_id, self._placed[pod_id], 1)

    def place(self, pods: Sequence[PendingPod], scope: Domain, depth: int) -> bool:
        """Places the pods in this domain, which already meets the constraints of all wider levels."""
        sets: dict[frozenset[str] | None, list[PendingPod]] = defaultdict(list)
        for pod in pods:
            sets[self._constraints.sharing_domain_with(pod.id, depth)].append(pod)
        unconstrained = sets.pop(None, [])
        largest_first = sorted(sets.values(), key=len, reverse=True)
        return all(self._place_in_one_domain(each, [scope], depth) for each in largest_first) and all(
            self._place_one(pod, scope) for pod in unconstrained
        )

    def undo(self, keep: int) -> None:
        while len(self.chosen) > keep:
            pod, node = self.chosen.pop()
            self._capacity.give_back(node, pod.shape.requests)
            self._count_against_limits(pod.id, node, -1)

    def _place_in_one_domain(self, pods: Sequence[PendingPod], scopes: Sequence[Domain], depth: int) -> bool:
        capacity, placed = self._capacity, self._placed
        others = self._constraints.sharing_domain_with(pods[0].id, depth) or frozenset()
        if settled := {capacity.domain(placed[other], depth) for other in others if other in placed}:
            scopes = [
                each for each in self._split(scopes, depth) if capacity.domain(each.node, depth) in settled
            ]
        narrower = {self._constraints.sharing_domain_with(pod.id, depth + 1) for pod in pods}
        if len(narrower) == 1 and None not in narrower:
            # Choosing a zone first would miss a better rack in another zone.
            return self._place_in_one_domain(pods, scopes, depth + 1)
        before = len(self.chosen)
        for domain in self._domains_to_try(pods, self._split(scopes, depth), depth):
            if self.place(pods, domain, depth + 1):
                return True
            self.undo(keep=before)
        return False

    def _split(self, scopes: Sequence[Domain], depth: int) -> list[Domain]:
        return [part for scope in scopes for part in self._capacity.parts_of(scope, depth)]

    def _domains_to_try(
        self, pods: Sequence[PendingPod], domains: Sequence[Domain], depth: int
    ) -> list[Domain]:
        first, capacity = pods[0], self._capacity
        room = capacity.room_in_domains(first.shape, depth)
        needed = sum(pod.shape is first.shape for pod in pods)
        sized = [
            (size, each) for each in domains if (size := room[capacity.domain(each.node, depth)]) >= needed
        ]

        def distance(domain: Domain) -> int:
            return -min(depth + 1, capacity.closeness(domain.node, first.near)) if first.near else 0

        return [domain for _, domain in sorted(sized, key=lambda each: (distance(each[1]), each[0]))]

    def _place_one(self, pod: PendingPod, scope: Domain) -> bool:
        """Takes the fullest of the nodes that are closest to the pod's `near`, and then to the last pod."""
        capacity, room = self._capacity, self._capacity.room_for(pod.shape)
        last = self.chosen[-1][1] if self.chosen else None
        for around_near in self._around(pod, pod.near, scope):
            for domain in self._around(pod, last, around_near):
                roomy = sorted(filter(room.get, capacity.nodes_in(domain)), key=room.__getitem__)
                if node := next((node for node in roomy if self._allows(pod, node)), None):
                    capacity.take(node, pod.shape.requests)
                    self._count_against_limits(pod.id, node, 1)
                    self.chosen.append((pod, node))
                    return True
        return False

    def _around(self, pod: PendingPod, node: str | None, scope: Domain) -> Iterator[Domain]:
        """Yields the domains around a node that lie in `scope` and have room, the narrowest first."""
        capacity = self._capacity
        domains = [scope]
        if (
            node
            and node in capacity.nodes
            and capacity.domain(node, scope.depth) == capacity.domain(scope.node, scope.depth)
        ):
            domains += [Domain(depth, node) for depth in range(scope.depth + 1, capacity.node_depth + 1)]
        for each in reversed(domains):
            if capacity.room_in_domains(pod.shape, each.depth)[capacity.domain(each.node, each.depth)]:
                yield each

    def _allows(self, pod: PendingPod, node: str) -> bool:
        if pod.gpu_kinds and not self._capacity.gpu_kinds[node].is_among(pod.gpu_kinds):
            return False
        selectors = self._constraints.selectors.get(pod.id, ())
        limits = self._constraints.limits.get(pod.id, ())
        return all(each.matches(self._capacity.labels(node)) for each in selectors) and all(
            self._stays_within(limit, node) for limit in limits
        )

    def _stays_within(self, limit: DomainLimit, node: str) -> bool:
        if limit.needs_label and not self._capacity.is_labelled(node, limit.depth):
            return False
        return len({limit.value, *+self._values_in_domain(limit, node)}) <= limit.limit

    def _count_against_limits(self, pod_id: str, node: str, change: int) -> None:
        for limit in self._constraints.limits.get(pod_id, ()):
            self._values_in_domain(limit, node)[limit.value] += change

    def _values_in_domain(self, limit: DomainLimit, node: str) -> Counter[Hashable]:
        return self._limited_values[limit.rule, limit.depth, self._capacity.domain(node, limit.depth)]
