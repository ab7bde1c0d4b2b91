"""Joins Ray's nodes with their pods and Kubernetes nodes, and chooses the label that pins each."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.record import Pin
from rlplacement.topology.gpu_kinds import RAY_MODEL_KEY, UNKNOWN_KIND, GpuKind, gpu_kind, gpu_kind_of_node
from rlplacement.topology.inventory import Host, RayAmounts, build_host
from rlplacement.topology.levels import Domains, Level, domains_of, label_value, replica_rack
from rlplacement.topology.node_rules import BUILT_IN_TAINTS, NodeRules
from rlplacement.topology.nodes import NOT_READY, unusable_because
from rlplacement.topology.notices import Notice, Risk, notices_of, risk_in
from rlplacement.topology.objects import Node, Pod, RayCluster
from rlplacement.topology.pods import amounts_of, short_of
from rlplacement.topology.ray_state import RayNode
from rlplacement.topology.risk import AVOIDED_BY_PLACEMENT, signals_of

_NO_POD, _SHUTTING_DOWN = "with no pod or node in Kubernetes", "shutting down"
_ASKS_FOR_NODE = "only holding a new node"


@dataclass(frozen=True)
class LiveHost:
    ray: RayNode
    # No two live hosts have the same name.
    name: str
    # The Kubernetes node and its labels. On plain Ray, these are the machine and the Ray labels.
    node: str
    labels: Mapping[str, str]
    domains: Domains
    pin: Pin
    # Why the host takes no new work, such as "cordoned".
    unusable_because: str | None = None
    pod_name: str | None = None
    # This is set once a blip is ruled out. A host that is at risk is unusable too.
    risk: Risk | None = None
    # All notices about the host's node, also those that concern only one placement or another pod.
    notices: tuple[Notice, ...] = ()
    # Whether the host's pod was seen to go. Ray lists such a node until it has missed its health checks.
    pod_is_gone: bool = False
    # If a worker's pod is being deleted, this is when its grace period ends.
    pod_ends_at: float | None = None
    # See the properties of `Pod` that have these names.
    replica_name: str | None = None
    sized_by: str | None = None
    gpu_kind: GpuKind = UNKNOWN_KIND

    @property
    def is_up(self) -> bool:
        """Whether the host works, as one that is cordoned or at risk still does."""
        return self.unusable_because not in (NOT_READY, _NO_POD, _SHUTTING_DOWN, _ASKS_FOR_NODE)

    def avoided_by(self, placement: str) -> "LiveHost":
        """The host as it looks to a placement whose annotation names its node."""
        return replace(
            self,
            unusable_because=self.unusable_because or AVOIDED_BY_PLACEMENT,
            risk=risk_in(self.notices, pod=self.pod_name, placement=placement),
        )

    @property
    def may_claim_gpus(self) -> bool:
        """Whether it has GPUs that no device plugin offers, so that only a ResourceSlice has their kind."""
        return bool(self.ray.total.get("GPU")) and not self.gpu_kind.maker

    def with_claimed_gpus(self, kinds: Mapping[str, GpuKind]) -> "LiveHost":
        """`kinds` is by node. It spells a model as the nodes' labels do, which Ray does not."""
        if not (self.may_claim_gpus and (claimed := kinds.get(self.node))):
            return self
        return replace(
            self, gpu_kind=gpu_kind(self.labels, {}).completed_by(claimed).completed_by(self.gpu_kind)
        )

    def with_resources(self, free: RayAmounts) -> Host:
        host = build_host(
            self.name, self.node, self.domains, free, self.labels, head=self.ray.head, gpu_kind=self.gpu_kind
        )
        return replace(host, takes_new_groups=False) if self.unusable_because else host


class JoinedNode(NamedTuple):
    """A Ray node with its pod and its Kubernetes node, as they are or as they were last seen."""

    ray: RayNode
    pod: Pod | None
    node: Node | None
    # Why the Ray node is about to go, if it is.
    leaving_because: str | None = None
    pod_is_gone: bool = False


def join_with_pods(
    ray_nodes: Sequence[RayNode],
    pod_names: Mapping[str, str],
    pods: Sequence[Pod],
    nodes: Mapping[str, Node],
    before: Sequence[JoinedNode],
    workers_to_delete: Collection[str] = (),
) -> tuple[JoinedNode, ...]:
    """Ray takes a while to notice a dead node; until then it keeps the topology that it had `before`."""
    by_name = {pod.name: pod for pod in pods}
    addresses = Counter(pod.address for pod in pods)
    by_address = {pod.address: pod for pod in pods if addresses[pod.address] == 1}
    earlier = {each.ray.id: each for each in before}
    joined = []
    for ray in ray_nodes:
        last = earlier.get(ray.id) or JoinedNode(ray, None, None)
        # An address is a last resort: it is reused, and shared under hostNetwork.
        name = pod_names.get(ray.id) or (last.pod.name if last.pod else None)
        pod = by_name.get(name) if name else by_address.get(ray.address)
        node = nodes.get(pod.node or "") if pod else None
        leaving = None
        if pod is None or node is None:
            leaving = _NO_POD
        elif pod.terminating or pod.name in workers_to_delete:
            leaving = _SHUTTING_DOWN
        elif pod.asks_for_node:
            # It has no slot, and is deleted as soon as steering wants its node.
            leaving = _ASKS_FOR_NODE
        is_gone = pod is None and last.pod is not None
        joined.append(JoinedNode(ray, pod or last.pod, node or last.node, leaving, is_gone))
    return tuple(joined)


def live_hosts(
    joined: Sequence[JoinedNode],
    cluster: RayCluster,
    levels: Sequence[Level],
    earlier: Iterable[tuple[JoinedNode, LiveHost]] = (),
) -> tuple[LiveHost, ...]:
    """`earlier` has the last hosts with what they were made from. Those that are the same are used again."""
    labels_in_ray = Counter(
        [(label, each.ray.labels.get(label)) for each in joined for label in (names.SLOT_ID, names.HOST_ID)]
    )
    known, hosts = {each.ray.id: (each, host) for each, host in earlier}, []
    for each, name in zip(joined, _host_names(joined), strict=True):
        pin = next(pin for pin in _possible_pins(each, cluster) if labels_in_ray[pin] <= 1)
        made_from, host = known.get(each.ray.id, (None, None))
        is_same = host and (made_from, host.name, host.pin) == (each, name, pin)
        hosts.append(host if host and is_same else _live_host(each, name, pin, levels))
    return tuple(hosts)


def _live_host(each: JoinedNode, name: str, pin: Pin, levels: Sequence[Level]) -> LiveHost:
    ray, pod, node = each.ray, each.pod, each.node
    pod_name, notices = pod.name if pod else None, notices_of(node.body) if node else ()
    unusable, kind = each.leaving_because, gpu_kind_of_node(node.body) if node else UNKNOWN_KIND
    if pod and node and not unusable:
        unusable = NodeRules(tolerations=pod.tolerations).why_no_new_groups(node.body, pod.name)
    return LiveHost(
        ray=ray,
        name=name,
        node=node.name if node else name,
        labels=node.labels if node else {},
        domains=_domains(each, levels),
        pin=pin,
        unusable_because=unusable,
        pod_name=pod_name,
        notices=notices,
        risk=risk_in(notices, pod=pod_name, placement=None),
        pod_is_gone=each.pod_is_gone,
        pod_ends_at=pod.deleted if pod and not ray.head else None,
        replica_name=pod.replica_name if pod else None,
        sized_by=pod.sized_by if pod else None,
        # A node whose GPUs come by claim may have no label for their model.
        gpu_kind=kind._replace(model=kind.model or ray.labels.get(RAY_MODEL_KEY, "")),
    )


def starting_pods(pods: Sequence[Pod], nodes: Mapping[str, Node]) -> dict[Pin, float]:
    """When each pod that is on its way to being a host was created, by the pin that will select it."""
    found = {}
    for pod in (pod for pod in pods if pod.starting and not pod.terminating):
        if (node := nodes.get(pod.node or "")) and unusable_because(node.body) != NOT_READY:
            slot = pod.annotations.get(names.SLOT_ANNOTATION)
            found[(names.SLOT_ID, label_value(slot)) if slot else (names.HOST_ID, label_value(node.name))] = (
                pod.created
            )
    return found


def with_ending_pods_at_risk(hosts: Sequence[LiveHost]) -> tuple[LiveHost, ...]:
    """An evacuation need not wait out the grace period of a deleted pod, which may be minutes long."""

    def at_risk(host: LiveHost, ends_at: float) -> LiveHost:
        risk = host.risk or Risk("losing a pod to a deletion", ends_at)
        return replace(host, risk=replace(risk, ends_at=min(risk.ends_at, ends_at)))

    return tuple(at_risk(host, host.pod_ends_at) if host.pod_ends_at else host for host in hosts)


def with_whole_replicas_at_risk(hosts: Sequence[LiveHost]) -> tuple[LiveHost, ...]:
    """KubeRay deletes a whole replica with any of its pods, so an evacuation must leave all of them."""
    shared: dict[str | None, Risk] = {}
    at_risk = sorted((h.risk.since, h.risk.ends_at, h.node, h.replica_name or "") for h in hosts if h.risk)
    for since, ends_at, node, name in at_risk:
        first = shared.get(name, Risk(f"in one KubeRay replica with a pod on {node}", since))
        shared[name] = replace(first, ends_at=min(first.ends_at, ends_at))
    return tuple(
        replace(host, risk=risk, unusable_because=host.unusable_because or "in a KubeRay replica at risk")
        if not host.risk and (risk := shared.get(host.replica_name))
        else host
        for host in hosts
    )


def _host_names(joined: Sequence[JoinedNode]) -> list[str]:
    """A host has its node's name if no other has as good a right to it, and otherwise its pod's name."""

    def priority(each: JoinedNode) -> tuple[bool, bool]:
        return each.leaving_because is None, not each.ray.head

    rivals = Counter([(each.node.name, priority(each)) for each in joined if each.node])
    best = dict(sorted(rivals))
    found: dict[str, None] = {}
    for each in joined:
        node = each.node.name if each.node else ""
        if node and priority(each) == best[node] and rivals[node, best[node]] == 1 and node not in found:
            found[node] = None
        else:
            # A restarted container is a second Ray node of the same pod, until Ray notices.
            is_free = each.pod and each.pod.name not in found
            found[each.pod.name if each.pod and is_free else f"ray-{each.ray.id}"] = None
    return list(found)


def _domains(each: JoinedNode, levels: Sequence[Level]) -> Domains:
    """Kubernetes knows best. Where it knows nothing, the labels that Ray was started with answer."""
    replica = replica_rack(each.pod.labels) if each.pod else None
    known = domains_of(each.node.labels if each.node else {}, levels, replica=replica)
    return tuple(
        domain or each.ray.labels.get(names.level_label(level.name)) or None
        for domain, level in zip(known, levels, strict=True)
    )


def _possible_pins(each: JoinedNode, cluster: RayCluster) -> Iterator[Pin]:
    """The most durable pin comes first. A label counts only if Ray shows the value that we gave it."""
    pod, node, labels = each.pod, each.node, each.ray.labels
    slot = pod.annotations.get(names.SLOT_ANNOTATION) if pod else None
    if slot and labels.get(names.SLOT_ID) == label_value(slot):
        yield names.SLOT_ID, label_value(slot)
    if (
        pod
        and node
        and labels.get(names.HOST_ID) == label_value(node.name)
        and not _second_worker_fits(pod, node, cluster)
    ):
        yield names.HOST_ID, label_value(node.name)
    yield names.RAY_NODE_ID, each.ray.id


def _second_worker_fits(pod: Pod, node: Node, cluster: RayCluster) -> bool:
    """Whether another worker of the cluster could ever share the node, and so its `host-id`."""
    if cluster.groups is None:
        return True
    left = amounts_of(node.body["status"]["allocatable"])
    left |= {name: left[name] - amount for name, amount in pod.requests.items() if name in left}
    # A pin outlives a cordon or an outage, so the node is judged as it will be once it is back in service.
    passing = [each.taint for each in signals_of(node.body)]
    taints = [
        each
        for each in node.body["spec"].get("taints", ())
        if not each["key"].startswith(BUILT_IN_TAINTS) and each not in passing
    ]
    in_service = {
        "metadata": node.body["metadata"],
        "spec": {"taints": taints},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    return any(
        short_of(group.shape.requests, left) is None and group.shape.rules.rejects(in_service) is None
        for group in cluster.groups
    )
