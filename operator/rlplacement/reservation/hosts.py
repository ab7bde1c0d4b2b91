"""Live Ray nodes as hosts, and what is free on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rlplacement.api import names
from rlplacement.api.published import PublishedNode
from rlplacement.api.record import Pin
from rlplacement.reservation.groups import owner_of
from rlplacement.reservation.survey import RayActor, RayGroup, RayNode, Survey
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.levels import Domains

_NOT_CUSTOM = ("GPU", "CPU", "memory", "object_store_memory", "bundle")
_ROUNDING = 1e-6

_Use = dict[str, dict[str, float]]


@dataclass(frozen=True)
class LiveHost:
    ray: RayNode
    # Unique among the live hosts.
    name: str
    # The Kubernetes node, and its labels; on plain Ray, the machine and the Ray labels.
    node: str
    labels: Mapping[str, str]
    domains: Domains
    pin: Pin
    # Why it takes no new work, such as "cordoned".
    unusable_because: str | None = None

    def with_resources(self, amounts: Mapping[str, float]) -> Host:
        return Host(
            name=self.name,
            node=self.node,
            domains=self.domains,
            gpus=math.floor(amounts.get("GPU", 0) + _ROUNDING),
            cpu=round(amounts.get("CPU", 0), 4),
            memory=int(amounts.get("memory", 0)),
            custom={
                name: round(amount, 4)
                for name, amount in amounts.items()
                if name not in _NOT_CUSTOM and not name.startswith("node:")
            },
            labels=self.labels,
            head=self.ray.head,
        )


def published_nodes(hosts: Iterable[LiveHost]) -> list[PublishedNode]:
    """In node-rank order: by the label if there is one, else along the topology."""

    def order(host: LiveHost) -> tuple[object, ...]:
        rank = host.ray.labels.get(names.NODE_RANK, "")
        known = rank.isascii() and rank.isdigit()
        return (
            not host.ray.head,
            int(rank) if known else math.inf,
            [d or "" for d in host.domains],
            host.name,
        )

    return [
        PublishedNode(
            h.name, h.ray.id, h.ray.address, h.domains, int(h.ray.total.get("GPU", 0)), h.ray.head, h.pin
        )
        for h in sorted(hosts, key=order)
    ]


def free_inventory(
    hosts: Iterable[LiveHost],
    levels: Sequence[str],
    survey: Survey,
    uid: str,
    actors: Sequence[RayActor] = (),
) -> Inventory:
    """What the placement with this UID may use: all that is free, and what Ray says it holds."""
    nodes = {node.id: node for node in survey.nodes}
    others = [group for group in survey.groups if owner_of(group.name) != uid]
    held = _use(_bundles(group for group in survey.groups if owner_of(group.name) == uid))
    taken = _use(_bundles(others))
    stranded = _stranded_gpus([*_bundles(others), *((actor.node, actor.resources) for actor in actors)])
    found, left_out = [], Counter[str]()
    for host in hosts:
        node, ours = nodes.get(host.ray.id), held[host.ray.id]
        if node is None:
            continue
        if host.unusable_because is None:
            # Ray's count of what is available lags behind its table of groups, so both bound it.
            free = {
                name: min(node.available.get(name, 0) + ours[name], total - taken[node.id][name])
                for name, total in node.total.items()
            }
            free["GPU"] = free.get("GPU", 0) - stranded.get(node.id, 0)
            found.append(host.with_resources({name: max(left, ours[name]) for name, left in free.items()}))
        elif ours:
            found.append(host.with_resources(ours))
        else:
            left_out[host.unusable_because] += 1
    return Inventory(tuple(levels), tuple(found), dict(left_out))


def has_passing_use(survey: Survey, actors: Sequence[RayActor]) -> bool:
    """Whether something is in use that no group or actor explains, and so may end unseen."""
    lasting = _use([*_bundles(survey.groups), *((actor.node, actor.resources) for actor in actors)])
    return any(
        node.available.get(name, 0) + lasting[node.id][name] < total * (1 - _ROUNDING)
        for node in survey.nodes
        for name, total in node.total.items()
        if name != "object_store_memory" and not name.startswith("node:")
    )


def _bundles(groups: Iterable[RayGroup]) -> list[tuple[str, Mapping[str, float]]]:
    return [pair for group in groups for pair in zip(group.nodes, group.bundles, strict=False)]


def _use(claims: Iterable[tuple[str, Mapping[str, float]]]) -> _Use:
    use: _Use = defaultdict(lambda: defaultdict(float))
    for node, amounts in claims:
        for name, amount in amounts.items():
            use[node][name] += amount
    return use


def _stranded_gpus(claims: Iterable[tuple[str, Mapping[str, float]]]) -> dict[str, float]:
    """By node, the remainders of partly used GPUs, which Ray counts as free but no bundle of ours can use."""
    remainders: dict[str, list[float]] = defaultdict(list)
    for node, amounts in claims:
        if 0 < (fraction := amounts.get("GPU", 0)) < 1:
            gpus = remainders[node]
            index = next((i for i, left in enumerate(gpus) if left + _ROUNDING >= fraction), len(gpus))
            if index == len(gpus):
                gpus.append(1)
            gpus[index] -= fraction
    return {node: sum(gpus) for node, gpus in remainders.items()}
