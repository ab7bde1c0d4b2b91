"""What pods need of a node, and what is free on the nodes once every pod and every promise is counted."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from rlplacement.api.summary import closest_domain
from rlplacement.steering.release import unconfined
from rlplacement.topology.kuberay import PodShape, shape_of_pod
from rlplacement.topology.levels import Level, domains_of
from rlplacement.topology.node_rules import unjudged_rules
from rlplacement.topology.pods import Amounts, amounts_of, pod_requests, room_for, short_of

# A host port is counted as a resource of which each node has one.
_PORT = "host port "
_ZERO, _ONE = Decimal(0), Decimal(1)
_MOST_PODS = 10_000


class Needs(NamedTuple):
    """What a pod's spec asks of a node. Equal shapes are one object, so identity can key a cache."""

    shape: PodShape
    # Scheduling rules that we can't judge.
    unjudged: tuple[str, ...] = ()


def demands(pod_spec: Mapping[str, Any]) -> dict[str, Decimal]:
    """All that a pod takes from its node: its requests and its host ports."""
    sidecars = [each for each in pod_spec.get("initContainers") or () if each.get("restartPolicy")]
    ports = {
        f"{_PORT}{number}/{port.get('protocol') or 'TCP'}": _ONE
        for container in (*sidecars, *(pod_spec.get("containers") or ()))
        for port in container.get("ports") or ()
        if (number := port.get("hostPort") or (pod_spec.get("hostNetwork") and port.get("containerPort")))
    }
    return pod_requests(pod_spec) | ports


def needs_of(
    pods: Mapping[str, tuple[str, Mapping[str, Any]]], gpu_resources: Sequence[str]
) -> dict[str, Needs]:
    """By UID, from each pod's group and its object."""
    found, shapes = {}, dict[str, PodShape]()
    for uid, (group, pod) in pods.items():
        spec = unconfined(pod)
        unjudged = tuple(rule for rule in unjudged_rules(spec) if rule != "host ports")
        try:
            shape = shape_of_pod(spec, group, 1, gpu_resources)
        except ValueError as error:
            shape = shape_of_pod({}, group, 1)
            unjudged += (f"its Ray resources ({error})",)
        shape = replace(shape, requests=demands(spec))
        found[uid] = Needs(shapes.setdefault(repr(shape), shape), unjudged)
    return found


class Room:
    """Changes as pods are placed. A depth is a position among the levels, with the node itself last."""

    def __init__(
        self,
        nodes: Mapping[str, Mapping[str, Any]],
        levels: Sequence[Level],
        taken: Iterable[tuple[str, Amounts]],
        shunned: Collection[str] = (),
    ) -> None:
        self.nodes, self.levels, self._shunned = nodes, levels, shunned
        self.domains = {name: domains_of(self.labels(name), levels) for name in nodes}
        self.order = sorted(nodes, key=self.position)
        self.node_depth = len(levels)
        self._keys = {
            name: tuple(closest_domain(name, domains, depth) for depth in range(self.node_depth + 1))
            for name, domains in self.domains.items()
        }
        # Amounts go below zero, so that whatever was taken can be given back exactly.
        self._free = {name: amounts_of(node["status"].get("allocatable")) for name, node in nodes.items()}
        self._capacities: dict[int, tuple[PodShape, dict[str, int]]] = {}
        for node, amounts in taken:
            self.take(node, amounts)

    def labels(self, node: str) -> Mapping[str, str]:
        return self.nodes[node]["metadata"].get("labels") or {}

    def position(self, node: str) -> tuple[list[str], str]:
        """Sorts nodes along the topology."""
        return [domain or "" for domain in self.domains[node]], node

    def domain(self, node: str, depth: int) -> Hashable:
        return self._keys[node][depth]

    def split(self, nodes: Iterable[str], depth: int) -> list[list[str]]:
        parts: dict[Hashable, list[str]] = {}
        for node in nodes:
            parts.setdefault(self._keys[node][depth], []).append(node)
        return list(parts.values())

    def closeness(self, node: str, other: str | None) -> int:
        """The number of depths at which the two share a domain."""
        theirs = self._keys.get(other or "", ())
        return sum(mine == same for mine, same in zip(self._keys[node], theirs, strict=False))

    def take(self, node: str, amounts: Amounts, times: int = 1) -> None:
        if (free := self._free.get(node)) is None:
            return
        for name, amount in amounts.items():
            if name in free or name.startswith(_PORT):
                free[name] = free.get(name, _ONE) - amount * times
        for shape, capacity in self._capacities.values():
            if node in capacity:
                capacity[node] = self._count(shape, node)

    def give_back(self, node: str, amounts: Amounts) -> None:
        self.take(node, amounts, -1)

    def free(self, node: str, shapes: Iterable[PodShape]) -> dict[str, Decimal]:
        ports = {name: _ONE for shape in shapes for name in shape.requests if name.startswith(_PORT)}
        return ports | {name: max(_ZERO, amount) for name, amount in self._free[node].items()}

    def usable(self) -> list[str]:
        return [node for node in self.order if node not in self._shunned]

    def capacity(self, shape: PodShape) -> Mapping[str, int]:
        """How many such pods fit, on each node that their rules allow. The mapping is live."""
        if id(shape) not in self._capacities:
            allowed = (node for node in self.usable() if not shape.rules.rejects(self.nodes[node]))
            self._capacities[id(shape)] = shape, {node: self._count(shape, node) for node in allowed}
        return self._capacities[id(shape)][1]

    def left_out(self, shape: PodShape) -> Counter[str]:
        """The nodes that can't take such a pod, counted by cause."""
        capacity = self.capacity(shape)
        return Counter(self._cause(shape, node) for node in self.order if not capacity.get(node))

    def _cause(self, shape: PodShape, node: str) -> str:
        if cause := shape.rules.rejects(self.nodes[node]):
            return cause
        short = short_of(shape.requests, self.free(node, [shape]))
        return f"short of {short}" if short else "just refused by the scheduler"

    def _count(self, shape: PodShape, node: str) -> int:
        return room_for(shape.requests, self.free(node, [shape]), _MOST_PODS)
