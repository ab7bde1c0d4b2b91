"""Plans on the pods that the RayCluster or RayJob in the files would have."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Decimal

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.cli.files.placements import FoundPlacement
from rlplacement.cli.messages import note
from rlplacement.cli.shorthand import GPU_RESOURCE
from rlplacement.cli.site import Site
from rlplacement.planner import Refusal
from rlplacement.planner.pods.constraints import PendingPod, SameDomain
from rlplacement.planner.pods.planning import PodPlan, plan_pods
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.hosts import PlacedPod, running_hosts
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.kuberay import WorkerGroup, head_shape, unknown_level, worker_groups
from rlplacement.topology.node_rules import NodeRules
from rlplacement.topology.pods import HOST_PORT, use_of_pods

# Kubernetes itself runs no more than this.
_MAX_PODS = 150_000


def groups_in_files(placement: FoundPlacement, site: Site) -> list[WorkerGroup]:
    if placement.cluster is None:
        return []
    owner = placement.cluster.checked()
    title = f"{placement.cluster.kind} {placement.spec.cluster_ref.name}"
    try:
        declared = worker_groups(owner, site.gpu_resources)
        head = head_shape(owner, site.gpu_resources) if placement.spec.use_head else None
    except ValueError as error:
        raise placement.cluster.mistake("spec", str(error)) from None
    # If no group has pods, all are kept, and `plan_on_pods` scales them up.
    groups = [group for group in declared if group.shape.count] or list(declared)
    groups += [WorkerGroup(head)] if head else []
    shapes = [group.shape for group in groups]
    if not any(shape.ray.gpus or shape.ray.cpu for shape in shapes):
        note(f"{title} is ignored, as it has no worker pods with resources; each node is taken as one host")
        return []
    if (pods := sum(shape.count for shape in shapes)) > _MAX_PODS:
        raise placement.cluster.mistake("spec", f"{pods:,} pods are more than the limit of {_MAX_PODS:,}")
    where = "on the nodes that steering would choose (or give --whole-nodes)"
    if declared and not any(group.shape.count for group in declared):
        note(
            f"{title} has no worker pods, and the autoscaler adds none for a placement; "
            "the job can start only once minReplicas is raised"
        )
        note(f"planning on the pods that maxReplicas allows, {where}")
    else:
        note(f"planning on the {counted(pods, 'pod')} of {title}, {where}")
    for shape in shapes:
        unjudged = [*shape.unjudged_rules, *(["resourceClaims"] if shape.has_claims else [])]
        if unjudged and not shape.head:
            note(f"not judged for the pods of {shape.group}: {', '.join(unjudged)}")
    return [_for_made_up_nodes(group) for group in groups] if site.origin == "shorthand" else groups


def _most_pods(group: WorkerGroup, spec: PlacementSpec, limit: int) -> int:
    """The group's pods at `maxReplicas`. No job can use more replicas than it has workers."""
    workers = sum(component.replicas * component.workers for component in spec.components)
    size = group.shape.hosts_per_replica
    return min(group.max_replicas, workers, limit // size) * size


def _for_made_up_nodes(group: WorkerGroup) -> WorkerGroup:
    """Made-up nodes have the labels, the GPUs' vendor and the devices that any pod asks for."""
    shape = group.shape
    requests = {k: v for k, v in shape.requests.items() if k in ("cpu", "memory") or k.startswith(HOST_PORT)}
    requests |= {GPU_RESOURCE: Decimal(shape.ray.gpus)} if shape.ray.gpus else {}
    return replace(group, shape=replace(shape, requests=requests, rules=NodeRules()))


def usable_groups(groups: Sequence[WorkerGroup], name: str, reserved: Collection[str]) -> list[WorkerGroup]:
    """Steering does not count on pods that are steered for another placement, until that is reserved."""
    steered = any(group.steered_for == name for group in groups)
    usable = [group for group in groups if not steered or group.steered_for in (None, name, *reserved)]
    if left_out := [group.shape.group for group in groups if group not in usable]:
        note(f"left out, as they are steered for another placement: the pods of {', '.join(left_out)}")
    for group in usable:
        if group.steered_for not in (None, name, *reserved):
            other = f"RLPlacement {group.steered_for!r}"
            note(
                f"the pods of {group.shape.group} stay gated until {other} exists, and go where it wants them"
            )
    return usable


def _why_steering_refuses(group: WorkerGroup, levels: Collection[str]) -> str | None:
    if not (group.steered_for or group.replica_within):
        return None
    return unknown_level(group.shape.group, group.replica_within, levels) or group.shape.why_not_steerable


def plan_on_pods(
    spec: PlacementSpec,
    site: Site,
    groups: Sequence[WorkerGroup],
    staying: Sequence[PlacedPod],
    others: Sequence[Reservation],
) -> PodPlan:
    """Plans on the pods that a RayCluster would have, as steering does in a live cluster.

    The pods that are `staying` keep their nodes, because the `others` have groups on them.
    """
    capacity = NodeCapacity(site.nodes, site.levels, use_of_pods(site.pods))
    depths = {name: depth for depth, name in enumerate((*capacity.level_names, names.HOST_LEVEL))}
    running = Counter(pod.shape.group for pod in staying)
    pods, same_domain = [], []
    for group in groups:
        shape, size = group.shape, group.shape.hosts_per_replica
        # Steering starts all of a group's pods or none. Other pods may be left out if the job allows.
        optional = not group.steered_for or not shape.count
        count = shape.count or _most_pods(group, spec, _MAX_PODS // len(groups))
        if problem := _why_steering_refuses(group, depths):
            return PodPlan(Refusal(problem, True), Inventory(capacity.level_names, ()))
        for first in range(running[shape.group], count, size):
            replica = f"{shape.group}-{first // size}"
            ids = [f"{replica}-{host}" for host in range(min(size, count - first))]
            pods += [
                PendingPod(each, shape, None, replica, replica if size > 1 else None, optional)
                for each in ids
            ]
            if group.replica_within:
                same_domain.append(SameDomain(depths[group.replica_within], frozenset(ids)))
    hosts = running_hosts(staying, capacity, None, others)
    return plan_pods(spec, pods, capacity, running=hosts, same_domain=same_domain)
