"""Joins Ray's nodes with their pods and Kubernetes nodes, and chooses the label that pins each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlplacement.api import names
from rlplacement.api.record import Pin
from rlplacement.controller.objects import Node, Pod, RayCluster
from rlplacement.reservation.hosts import LiveHost
from rlplacement.reservation.survey import RayNode
from rlplacement.topology.levels import Domains, Level, domains_of, label_value, replica_rack
from rlplacement.topology.nodes import unusable_because
from rlplacement.topology.pods import ENDED_PHASES, amounts_of, short_of, take


@dataclass(frozen=True)
class Member:
    """A Ray node with its pod and Kubernetes node, as they are or as they were last seen."""

    ray: RayNode
    pod: Pod | None
    node: Node | None
    # Why it takes no new work, beyond what its node says.
    leaving: str | None = None


def join(
    ray_nodes: Sequence[RayNode],
    pod_names: Mapping[str, str],
    pods: Sequence[Pod],
    nodes: Mapping[str, Node],
    before: Sequence[Member],
) -> tuple[Member, ...]:
    """Ray takes a while to notice a dead node; until then it keeps the topology that it had `before`."""
    by_name = {pod.name: pod for pod in pods}
    addresses = Counter(pod.address for pod in pods)
    by_address = {pod.address: pod for pod in pods if addresses[pod.address] == 1}
    earlier = {member.ray.id: member for member in before}
    members = []
    for ray in ray_nodes:
        last = earlier.get(ray.id, Member(ray, None, None))
        # An address is a last resort: it is reused, and shared under hostNetwork.
        name = pod_names.get(ray.id) or (last.pod.name if last.pod else None)
        pod = by_name.get(name) if name else by_address.get(ray.address)
        node = nodes.get(pod.node or "") if pod else None
        leaving = None
        if pod is None or node is None:
            leaving = "with no pod or node in Kubernetes"
        elif pod.deleted is not None or pod.phase in ENDED_PHASES:
            leaving = "shutting down"
        members.append(Member(ray, pod or last.pod, node or last.node, leaving))
    return tuple(members)


def live_hosts(
    members: Sequence[Member], cluster: RayCluster, levels: Sequence[Level]
) -> tuple[LiveHost, ...]:
    labels_in_ray = Counter(
        (label, member.ray.labels.get(label))
        for member in members
        for label in (names.SLOT_ID, names.HOST_ID)
    )
    return tuple(
        LiveHost(
            ray=member.ray,
            name=name,
            node=member.node.name if member.node else name,
            labels=member.node.labels if member.node else {},
            domains=_domains(member, levels),
            pin=next(pin for pin in _pins(member, cluster) if labels_in_ray[pin] <= 1),
            unusable_because=member.leaving or (unusable_because(member.node.body) if member.node else None),
        )
        for member, name in zip(members, _names(members), strict=True)
    )


def _names(members: Sequence[Member]) -> list[str]:
    """The node's name where that is unambiguous, else the pod's. Workers come before the head."""

    def claim(member: Member) -> tuple[bool, bool]:
        return member.leaving is None, not member.ray.head

    claims: dict[str, list[tuple[bool, bool]]] = {}
    for member in members:
        if member.node:
            claims.setdefault(member.node.name, []).append(claim(member))
    found: dict[str, None] = {}
    for member in members:
        # A restarted container is a second Ray node of the same pod, until Ray notices.
        choices = [*([member.pod.name] if member.pod else []), f"ray-{member.ray.id}"]
        if member.node and sum(other >= claim(member) for other in claims[member.node.name]) == 1:
            choices.insert(0, member.node.name)
        found[next(name for name in choices if name not in found)] = None
    return list(found)


def _domains(member: Member, levels: Sequence[Level]) -> Domains:
    """From Kubernetes; where that says nothing, from what the Ray node was started with."""
    replica = replica_rack(member.pod.labels) if member.pod else None
    known = domains_of(member.node.labels if member.node else {}, levels, replica=replica)
    return tuple(
        domain or member.ray.labels.get(names.level_label(level.name)) or None
        for domain, level in zip(known, levels, strict=True)
    )


def _pins(member: Member, cluster: RayCluster) -> list[Pin]:
    """The most durable first. A label counts only if Ray shows it with the value that we gave it."""
    pod, node, labels = member.pod, member.node, member.ray.labels
    pins = []
    slot = pod.annotations.get(names.SLOT_ANNOTATION) if pod else None
    if slot and labels.get(names.SLOT_ID) == label_value(slot):
        pins.append((names.SLOT_ID, label_value(slot)))
    if (
        pod
        and node
        and labels.get(names.HOST_ID) == label_value(node.name)
        and not _twin_fits(pod, node, cluster)
    ):
        pins.append((names.HOST_ID, label_value(node.name)))
    return [*pins, (names.RAY_NODE_ID, member.ray.id)]


def _twin_fits(pod: Pod, node: Node, cluster: RayCluster) -> bool:
    """Whether another worker of the cluster could ever share the node, and so its `host-id`."""
    if cluster.groups is None:
        return True
    left = amounts_of(node.body["status"]["allocatable"])
    take(left, pod.requests)
    # As it would be once it is back in service.
    taints = [
        each
        for each in node.body["spec"].get("taints", ())
        if not each["key"].startswith("node.kubernetes.io/")
    ]
    in_service = {
        **node.body,
        "spec": {"taints": taints},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    return any(
        short_of(group.shape.requests, left) is None and group.shape.rules.rejects(in_service) is None
        for group in cluster.groups
    )
