"""Finds nodes for some pods under plain constraints, given the nodes of the pods that are placed already.

Same-domain constraints nest, so the search goes down the levels. For each set of pods that must share a
domain, it tries the domains nearest to their old nodes first, then the fullest, until all of them fit.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from rlplacement.planner.pods.constraints import DomainLimit, PendingPod, PodConstraints
from rlplacement.topology.capacity import NodeCapacity


def find_nodes(
    pods: Sequence[PendingPod], placed: Mapping[str, str], constraints: PodConstraints, capacity: NodeCapacity
) -> dict[str, str] | None:
    """The node of each pod, by id. Their resources are taken from `capacity` only if all of them fit."""
    search = _NodeSearch(placed, constraints, capacity)
    # A pod that can return to its old node goes first, so that no other takes its place. The largest follow.
    ordered = sorted(
        pods,
        key=lambda pod: (
            not capacity.room_for(pod.shape).get(pod.near or ""),
            -pod.shape.ray.gpus,
            -pod.shape.requests.get("cpu", 0),
        ),
    )
    if not search.place(ordered, capacity.sorted_nodes, 0):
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
        for pod_id in constraints.limits.keys() & placed.keys():
            self._count_against_limits(pod_id, placed[pod_id], 1)

    def place(self, pods: Sequence[PendingPod], nodes: Sequence[str], depth: int) -> bool:
        """Places the pods on these nodes, which already meet the constraints of all wider levels."""
        sets: dict[frozenset[str] | None, list[PendingPod]] = defaultdict(list)
        for pod in pods:
            sets[self._constraints.sharing_domain_with(pod.id, depth)].append(pod)
        unconstrained = sets.pop(None, [])
        largest_first = sorted(sets.values(), key=len, reverse=True)
        return all(self._place_in_one_domain(each, nodes, depth) for each in largest_first) and all(
            self._place_one(pod, nodes) for pod in unconstrained
        )

    def undo(self, keep: int) -> None:
        while len(self.chosen) > keep:
            pod, node = self.chosen.pop()
            self._capacity.give_back(node, pod.shape.requests)
            self._count_against_limits(pod.id, node, -1)

    def _place_in_one_domain(self, pods: Sequence[PendingPod], nodes: Sequence[str], depth: int) -> bool:
        capacity, placed = self._capacity, self._placed
        others = self._constraints.sharing_domain_with(pods[0].id, depth) or frozenset()
        if settled := {capacity.domain(placed[other], depth) for other in others if other in placed}:
            nodes = [node for node in nodes if capacity.domain(node, depth) in settled]
        narrower = {self._constraints.sharing_domain_with(pod.id, depth + 1) for pod in pods}
        if len(narrower) == 1 and None not in narrower:
            # Choosing a zone first would miss a better rack in another zone.
            return self._place_in_one_domain(pods, nodes, depth + 1)
        before = len(self.chosen)
        for domain in self._domains_to_try(pods, capacity.split_by_domain(nodes, depth)):
            if self.place(pods, domain, depth + 1):
                return True
            self.undo(keep=before)
        return False

    def _domains_to_try(self, pods: Sequence[PendingPod], domains: Sequence[list[str]]) -> list[list[str]]:
        first, capacity = pods[0], self._capacity
        room, needed = capacity.room_for(first.shape), sum(pod.shape is first.shape for pod in pods)

        def distance(nodes: Sequence[str]) -> int:
            return -max(capacity.closeness(node, first.near) for node in nodes) if first.near else 0

        sized = [(sum([room.get(node, 0) for node in nodes]), nodes) for nodes in domains]
        large_enough = [(size, nodes) for size, nodes in sized if size >= needed]
        return [nodes for _, nodes in sorted(large_enough, key=lambda each: (distance(each[1]), each[0]))]

    def _place_one(self, pod: PendingPod, nodes: Sequence[str]) -> bool:
        capacity, room = self._capacity, self._capacity.room_for(pod.shape)
        last = self.chosen[-1][1] if self.chosen else None
        node = min(
            (node for node in nodes if room.get(node) and self._allows(pod.id, node)),
            key=lambda node: (
                -capacity.closeness(node, pod.near),
                -capacity.closeness(node, last),
                room[node],
            ),
            default=None,
        )
        if node is None:
            return False
        capacity.take(node, pod.shape.requests)
        self._count_against_limits(pod.id, node, 1)
        self.chosen.append((pod, node))
        return True

    def _allows(self, pod_id: str, node: str) -> bool:
        selectors, limits = (
            self._constraints.selectors.get(pod_id, ()),
            self._constraints.limits.get(pod_id, ()),
        )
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
