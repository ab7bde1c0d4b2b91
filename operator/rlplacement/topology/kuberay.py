"""The pods that KubeRay makes of a RayCluster or RayJob."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.spelling import suggestion
from rlplacement.topology.batch_schedulers import batch_scheduler_of
from rlplacement.topology.node_rules import (
    AffinityTerm,
    NodeRules,
    affinity_terms,
    node_rules,
    unjudged_rules,
)
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES
from rlplacement.topology.pods import Amounts, pod_requests
from rlplacement.topology.ray_start import RayResources, ray_container, resources_at_start

HEAD_GROUP = "headgroup"
# A label selector for the pods of which `is_ray_pod` is true.
RAY_PODS = f"{names.KUBERAY_CLUSTER},{names.KUBERAY_NODE_TYPE} in (head,worker)"

_NO_MAX_REPLICAS = 2**31 - 1


class PodClaim(NamedTuple):
    """One of a pod's `resourceClaims`."""

    name: str
    # This is empty for a ResourceClaim that exists on its own, which several pods may share.
    template: str
    in_ray_container: bool


@dataclass(frozen=True)
class PodShape:
    """Identical pods of one KubeRay group."""

    group: str
    # This counts pods, not replicas.
    count: int
    requests: Amounts
    ray: RayResources
    rules: NodeRules = field(default_factory=NodeRules)
    # KubeRay's `numOfHosts`.
    hosts_per_replica: int = 1
    head: bool = False
    # These scheduling rules of the pods are beyond what we can judge.
    unjudged_rules: tuple[str, ...] = ()
    # The modules `pod_affinity` and `devices` work these two into the rules and the requests.
    affinity: tuple[AffinityTerm, ...] = ()
    claims: tuple[PodClaim, ...] = ()
    # These claims are not fully counted. If the scheduler refuses a node for them, steering tries another.
    unjudged_claims: tuple[str, ...] = ()
    # See `batch_scheduler_of`.
    batch_scheduler: str | None = None

    @property
    def why_not_steerable(self) -> str | None:
        if self.batch_scheduler:
            return (
                f"the pods of {self.group} cannot be steered, as they go to {self.batch_scheduler}; "
                f"remove {names.STEER}, sized-by and replica-within from the template and ask that scheduler "
                "for the topology, or use the default scheduler; then delete any gated pods"
            )
        if not self.unjudged_rules:
            return None
        return (
            f"steering cannot judge {' or '.join(self.unjudged_rules)} in the pods of {self.group}; "
            "remove that from the template, or do not steer the group"
        )

    def is_like(self, other: "PodShape") -> bool:
        """Whether the pods of the two can stand in for each other."""
        return replace(self, group=other.group, count=other.count) == other


@dataclass(frozen=True)
class WorkerGroup:
    shape: PodShape
    min_replicas: int = 0
    max_replicas: int = _NO_MAX_REPLICAS
    # The pod template asks for these two, as `Pod` describes.
    steered_for: str | None = None
    replica_within: str | None = None
    # The pod template's own.
    labels: Mapping[str, str] = field(default_factory=dict)
    # The placement that the pod template asks to have the group sized by.
    sized_by: str | None = None
    # The names in `scaleStrategy.workersToDelete`.
    workers_to_delete: tuple[str, ...] = ()
    suspended: bool = False

    def for_only_placement(self, name: str) -> "WorkerGroup":
        """Puts the name of the cluster's only placement in place of "*"."""
        steered_for, sized_by = (
            name if each == names.ONLY_PLACEMENT else each for each in (self.steered_for, self.sized_by)
        )
        return replace(self, steered_for=steered_for, sized_by=sized_by)

    @property
    def has_max_replicas(self) -> bool:
        return self.max_replicas < _NO_MAX_REPLICAS

    @property
    def replicas(self) -> int:
        return self.shape.count // self.shape.hosts_per_replica


def unknown_level(group: str, replica_within: str | None, levels: Collection[str]) -> str | None:
    """Says so if a worker group's `replica-within` names none of the levels."""
    if not replica_within or replica_within in levels:
        return None
    level = replica_within[:63]
    return f"{names.REPLICA_WITHIN} of group {group} names no level: {level!r}; {suggestion(level, levels)}"


def is_ray_pod(metadata: Mapping[str, Any]) -> bool:
    """Whether it is a head or a worker. KubeRay labels its Redis cleanup pods with the cluster too."""
    labels = metadata.get("labels") or {}
    return names.KUBERAY_CLUSTER in labels and labels.get(names.KUBERAY_NODE_TYPE) in ("head", "worker")


def opts_out(metadata: Mapping[str, Any]) -> bool:
    return (names.requested(metadata, names.INJECT) or "").lower() == "false"


def lacks_topology(metadata: Mapping[str, Any]) -> bool:
    """Whether a Ray pod that has a node missed the node's labels, and did not ask to."""
    labels = (metadata.get("annotations") or {}).get(names.RAY_LABELS_ANNOTATION, "")
    return f"{names.HOST_ID}=" not in labels and not opts_out(metadata)


def cluster_spec(owner: Mapping[str, Any]) -> Mapping[str, Any]:
    """The RayCluster spec of a RayCluster or RayJob; empty for a RayJob that selects a running cluster."""
    spec = owner.get("spec") or {}
    return (spec.get("rayClusterSpec") or {}) if owner.get("kind") == "RayJob" else spec


def desired_pods(group: Mapping[str, Any]) -> int:
    """How many pods KubeRay keeps for a worker group."""
    if group.get("suspend"):
        return 0
    replicas: int = max(group.get("replicas") or 0, group.get("minReplicas") or 0)
    if group.get("maxReplicas") is not None:
        replicas = min(replicas, group["maxReplicas"])
    return replicas * int(group.get("numOfHosts") or 1)


def is_managed_by_kueue(cluster: Mapping[str, Any]) -> bool:
    """KubeRay copies a RayJob's labels to its cluster, and Kueue marks the pod templates that it admits."""
    spec = cluster_spec(cluster)
    groups = [spec.get("headGroupSpec") or {}, *(spec.get("workerGroupSpecs") or ())]
    marked = [cluster, *(group.get("template") or {} for group in groups)]
    return any(
        key.startswith("kueue.x-k8s.io/")
        for each in marked
        for field_name in ("labels", "annotations")
        for key in (each.get("metadata") or {}).get(field_name) or ()
    )


def worker_groups(
    owner: Mapping[str, Any], gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES
) -> tuple[WorkerGroup, ...]:
    """Raises ValueError for a quantity or a start parameter that can't be read."""
    return tuple(
        WorkerGroup(
            _shape(group, group["groupName"], desired_pods(group), gpu_resources, head=False, owner=owner),
            group.get("minReplicas") or 0,
            group.get("maxReplicas", _NO_MAX_REPLICAS),
            names.steered_for(metadata),
            names.requested(metadata, names.REPLICA_WITHIN),
            metadata.get("labels") or {},
            names.requested(metadata, names.SIZED_BY),
            tuple((group.get("scaleStrategy") or {}).get("workersToDelete") or ()),
            bool(group.get("suspend")),
        )
        for group in cluster_spec(owner).get("workerGroupSpecs") or ()
        for metadata in [(group.get("template") or {}).get("metadata") or {}]
    )


def pod_labels(group: WorkerGroup, cluster: str, replica: int, host: int) -> dict[str, str]:
    """The labels that KubeRay gives one pod of a group, as far as an affinity would select by them."""
    labels = {
        **group.labels,
        "app.kubernetes.io/created-by": "kuberay-operator",
        "app.kubernetes.io/name": "kuberay",
        "ray.io/is-ray-node": "yes",
        names.KUBERAY_CLUSTER: cluster,
        names.KUBERAY_GROUP: group.shape.group,
        names.KUBERAY_NODE_TYPE: "head" if group.shape.head else "worker",
        names.KUBERAY_REPLICA_INDEX: str(replica),
    }
    of_replica = {
        names.KUBERAY_REPLICA_NAME: f"{group.shape.group}-{replica}",
        names.KUBERAY_HOST_INDEX: str(host),
    }
    return labels | of_replica if group.shape.hosts_per_replica > 1 else labels


def head_shape(
    owner: Mapping[str, Any], gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES
) -> PodShape | None:
    group = cluster_spec(owner).get("headGroupSpec")
    return _shape(group, HEAD_GROUP, 1, gpu_resources, head=True, owner=owner) if group else None


def shape_of_pod(
    pod_spec: Mapping[str, Any],
    labels: Mapping[str, str],
    gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES,
) -> PodShape:
    """The shape of one pod that KubeRay has created, with whatever admission added to its template."""
    group, head = labels.get(names.KUBERAY_GROUP, ""), labels.get(names.KUBERAY_NODE_TYPE) == "head"
    try:
        return _shape({"template": {"spec": pod_spec}}, group, 1, gpu_resources, head=head, owner={})
    except ValueError as error:
        unreadable = (f"its Ray resources ({error})",)
        return PodShape(
            group, 1, pod_requests(pod_spec), RayResources(), head=head, unjudged_rules=unreadable
        )


def pod_claims(pod_spec: Mapping[str, Any]) -> tuple[PodClaim, ...]:
    if not (claims := pod_spec.get("resourceClaims")):
        return ()
    of_ray = {
        each.get("name") for each in (ray_container(pod_spec).get("resources") or {}).get("claims") or ()
    }
    return tuple(
        PodClaim(each["name"], each.get("resourceClaimTemplateName") or "", each["name"] in of_ray)
        for each in claims
    )


def _shape(
    group: Mapping[str, Any],
    name: str,
    count: int,
    gpu_resources: Sequence[str],
    *,
    head: bool,
    owner: Mapping[str, Any],
) -> PodShape:
    pod_spec = (group.get("template") or {}).get("spec") or {}
    return PodShape(
        group=name,
        count=count,
        requests=pod_requests(pod_spec),
        ray=resources_at_start(group, ray_container(pod_spec), gpu_resources),
        rules=node_rules(pod_spec),
        hosts_per_replica=group.get("numOfHosts") or 1,
        head=head,
        unjudged_rules=unjudged_rules(pod_spec),
        affinity=affinity_terms(pod_spec),
        claims=pod_claims(pod_spec),
        batch_scheduler=batch_scheduler_of(group.get("template") or {}, owner),
    )
