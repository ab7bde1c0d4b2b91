"""Plans on the pods that the RayCluster or RayJob in the files would have."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.record import Reservation
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.cli.files.annotations import name_of
from rlplacement.cli.files.placements import FoundPlacement, cluster_to_plan_on
from rlplacement.cli.messages import note
from rlplacement.cli.shorthand import GPU_RESOURCE
from rlplacement.cli.site import Site
from rlplacement.planner import Refusal
from rlplacement.planner.pods.constraints import PendingPod, SameDomain
from rlplacement.planner.pods.planning import PodPlan, plan_pods
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.hosts import PlacedPod, host_of_pod, running_hosts
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.kuberay import (
    HEAD_GROUP,
    PodShape,
    WorkerGroup,
    head_shape,
    is_managed_by_kueue,
    pod_labels,
    unknown_level,
    worker_groups,
)
from rlplacement.topology.levels import Level
from rlplacement.topology.node_rules import NodeRules
from rlplacement.topology.pod_affinity import FixedPod, LabelledPod, resolve_affinity
from rlplacement.topology.pods import HOST_PORT, holds_room

# Kubernetes itself runs no more than this.
_MAX_PODS = 150_000


class ClusterName(NamedTuple):
    """The RayCluster that a job's pods would belong to. Its namespace may not be known."""

    namespace: str | None
    name: str


def declared_groups(placement: FoundPlacement, site: Site) -> tuple[list[WorkerGroup], list[WorkerGroup]]:
    """The worker groups of the cluster in the files, and its head group."""
    assert placement.cluster is not None
    owner = placement.cluster.checked()
    try:
        workers = [
            each.for_only_placement(placement.name) for each in worker_groups(owner, site.gpu_resources)
        ]
        head = head_shape(owner, site.gpu_resources)
    except ValueError as error:
        raise placement.cluster.mistake("spec", str(error)) from None
    if (pods := sum(group.shape.count for group in workers) + bool(head)) > _MAX_PODS:
        raise placement.cluster.mistake("spec", f"{pods:,} pods are more than the limit of {_MAX_PODS:,}")
    return workers, [WorkerGroup(head)] if head else []


def groups_in_files(placement: FoundPlacement, site: Site) -> list[WorkerGroup]:
    if (cluster := cluster_to_plan_on(placement)) is None:
        return []
    title = f"{cluster.kind} {name_of(cluster)}"
    declared, head = declared_groups(placement._replace(cluster=cluster), site)
    if not declared and not head:
        raise cluster.mistake("spec", "has no headGroupSpec and no workerGroupSpecs, and so no pods")
    if any(group.sized_by for group in declared) and is_managed_by_kueue(cluster.checked()):
        note(f"{title} is not sized, as it is queued by Kueue")
        declared = [replace(group, sized_by=None) for group in declared]
    declared = [
        group if group.sized_by == placement.name else replace(group, sized_by=None) for group in declared
    ]
    # If no group has pods, all are kept, and `plan_on_pods` scales them up.
    groups = [*([group for group in declared if group.shape.count or group.sized_by] or declared), *head]
    where = "on the nodes that steering would choose (or give --whole-nodes)"
    if any(group.sized_by for group in declared):
        note(f"planning on the pods that sizing could give {title}, {where}")
    elif declared and not any(group.shape.count for group in declared):
        note(
            f"{title} has no worker pods, and the autoscaler adds none for a placement; "
            "the job can start only once minReplicas is raised"
        )
        note(f"planning on the pods that maxReplicas allows, {where}")
    else:
        pods = sum(each.shape.count for each in groups if placement.spec.use_head or not each.shape.head)
        note(f"planning on the {counted(pods, 'pod')} of {title}, {where}")
    return for_nodes_of(site, groups)


def for_nodes_of(site: Site, groups: Sequence[WorkerGroup]) -> list[WorkerGroup]:
    made_up = site.origin == "shorthand"
    return [_for_made_up_nodes(group, site.levels) if made_up else group for group in groups]


def _most_pods(group: WorkerGroup, spec: PlacementSpec, limit: int) -> int:
    """The group's pods at `maxReplicas`. No job can use more replicas than it has workers."""
    workers = sum(spec.wanted_replicas(component) * component.workers for component in spec.components)
    size = group.shape.hosts_per_replica
    return min(group.max_replicas, workers, limit // size) * size


def _for_made_up_nodes(group: WorkerGroup, levels: Sequence[Level]) -> WorkerGroup:
    """Made-up nodes have the labels, the GPUs' vendor and the devices that any pod asks for."""
    shape = group.shape
    requests = {k: v for k, v in shape.requests.items() if k in ("cpu", "memory") or k.startswith(HOST_PORT)}
    requests |= {GPU_RESOURCE: Decimal(shape.ray.gpus)} if shape.ray.gpus else {}
    first_keys = {key: level.node_labels[0] for level in levels for key in level.node_labels}
    terms = (
        each._replace(topology_key=first_keys.get(each.topology_key, each.topology_key))
        for each in shape.affinity
    )
    return replace(group, shape=replace(shape, requests=requests, rules=NodeRules(), affinity=tuple(terms)))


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


def plan_on_pods(
    spec: PlacementSpec,
    site: Site,
    groups: Sequence[WorkerGroup],
    cluster: ClusterName,
    staying: Sequence[PlacedPod] = (),
    others: Sequence[Reservation] = (),
) -> PodPlan:
    """Plans on the pods that a RayCluster would have, as steering does in a live cluster.

    The pods that are `staying` keep their nodes: the head, and those on which the `others` have groups.
    """
    capacity = NodeCapacity(site.nodes, site.levels, site.used())
    depths = {name: depth for depth, name in enumerate((*capacity.level_names, names.HOST_LEVEL))}
    running = Counter(HEAD_GROUP if pod.shape.head else pod.shape.group for pod in staying)
    pods, labelled, same_domain = [], {}, []
    # This head takes no work, but it takes room.
    idle_head = next((each.shape for each in groups if each.shape.head and not spec.use_head), None)
    for group in (each for each in groups if each.shape is not idle_head):
        shape, size = group.shape, group.shape.hosts_per_replica
        # Steering starts all of a group's pods or none. Other pods may be left out if the job allows.
        optional = not group.steered_for or not shape.count or bool(group.sized_by) or spec.can_start_smaller
        optional &= not shape.head
        count = shape.count or _most_pods(group, spec, _MAX_PODS // len(groups))
        if problem := unknown_level(shape.group, group.replica_within, depths):
            return PodPlan(Refusal(problem, True), Inventory(capacity.level_names, ()))
        for first in range(running[shape.group], count, size):
            replica = f"{shape.group}-{first // size}"
            ids = [f"{replica}-{host}" for host in range(min(size, count - first))]
            pods += [
                PendingPod(each, shape, None, replica, replica if size > 1 else None, optional)
                for each in ids
            ]
            for host, pod_id in enumerate(ids):
                labelled[pod_id] = LabelledPod(pod_labels(group, cluster.name, first // size, host), shape)
            if group.replica_within:
                same_domain.append(SameDomain(depths[group.replica_within], frozenset(ids)))

    resolved = resolve_affinity(labelled, _neighbours(site, cluster.namespace), site.nodes, site.levels)
    steered = {group.shape.group for group in groups if group.steered_for or group.replica_within}
    shapes = {}
    for key, shape in {id(shape): shape for shape in resolved.shapes.values()}.items():
        if shape.group in steered and shape.why_not_steerable:
            return PodPlan(Refusal(shape.why_not_steerable, True), Inventory(capacity.level_names, ()))
        shapes[key] = _without_what_is_unknown(shape)
    for text in dict.fromkeys(text for _, text in shapes.values() if text):
        note(text)
    pods = [pod._replace(shape=shapes[id(resolved.shapes[pod.id])][0]) for pod in pods]
    same_domain += [SameDomain(depth, ids, whole_job=True) for depth, ids in resolved.together]
    hosts = list(running_hosts(staying, capacity, None, others).values())
    plan_on = partial(_plan_noting_left_out, spec, pods, same_domain)
    if idle_head is None or running[HEAD_GROUP]:
        return plan_on(capacity, running=hosts)
    # The best plan without the head is the best of all, if it leaves the head room.
    alone = plan_on(capacity, running=hosts, explain=False)
    if isinstance(alone.outcome, Plan) and any(capacity.room_for(idle_head).values()):
        return alone
    capacity = NodeCapacity(site.nodes, site.levels, site.used())
    if (node := _node_for_head(idle_head, pods, capacity)) is None:
        reason = f"no node has room for the head pod{capacity.describe_nodes_without_room(idle_head)}"
        return PodPlan(Refusal(reason, True), alone.inventory)
    head = host_of_pod(PlacedPod(f"{node}/head", node, idle_head), capacity)
    capacity.take(node, idle_head.requests)
    planned = plan_on(capacity, running=[replace(head, worker_group=""), *hosts])
    if isinstance(planned.outcome, Plan):
        return replace(planned, outcome=replace(planned.outcome, optimal=False))
    if isinstance(alone.outcome, Refusal):
        return replace(planned, outcome=replace(planned.outcome, proved=alone.outcome.proved))
    # Another node for the head might have left the workers enough, unless the nodes are all alike.
    are_alike = site.origin == "shorthand" and len(set(capacity.domains.values())) == 1
    reason = f"with the head pod on {node}, {planned.outcome.reason}"
    return replace(planned, outcome=Refusal(reason, planned.outcome.proved and are_alike))


def _plan_noting_left_out(
    spec: PlacementSpec,
    pods: Sequence[PendingPod],
    same_domain: Sequence[SameDomain],
    capacity: NodeCapacity,
    running: Sequence[Host],
    *,
    explain: bool = True,
) -> PodPlan:
    """The picture of a plan counts the nodes that could take no pod."""
    shapes = sorted({id(pod.shape): pod.shape for pod in pods}.values(), key=lambda each: -each.ray.gpus)
    left_out = capacity.nodes_without_room(*shapes) if shapes else Counter()
    planned = plan_pods(spec, pods, capacity, running=running, same_domain=same_domain, explain=explain)
    return replace(planned, inventory=replace(planned.inventory, left_out=left_out))


def _node_for_head(head: PodShape, workers: Sequence[PendingPod], capacity: NodeCapacity) -> str | None:
    """The last of the nodes on which the head takes the room of the fewest GPUs, and then pods."""
    shapes = {id(pod.shape): pod.shape for pod in workers}.values()

    def loss(node: str) -> tuple[int, int]:
        before = [capacity.room_for(shape).get(node, 0) for shape in shapes]
        capacity.take(node, head.requests)
        lost = [had - capacity.room_for(each).get(node, 0) for had, each in zip(before, shapes, strict=True)]
        capacity.give_back(node, head.requests)
        return sum(pods * shape.ray.gpus for pods, shape in zip(lost, shapes, strict=True)), sum(lost)

    return min([node for node, room in capacity.room_for(head).items() if room][::-1], key=loss, default=None)


def _neighbours(site: Site, namespace: str | None) -> list[FixedPod]:
    return [
        FixedPod(metadata.get("labels", {}), pod["spec"]["nodeName"])
        for pod in filter(holds_room, site.pods)
        if namespace in (None, (metadata := pod.get("metadata", {})).get("namespace"))
    ]


def _without_what_is_unknown(shape: PodShape) -> tuple[PodShape, str | None]:
    """Also returns a note of all that is not judged. A pod that an affinity selects may be yet to come."""
    unmet = {rule for rule in shape.rules.label_rules if rule.test.operator == "In" and not rule.test.values}
    unjudged = [*shape.unjudged_rules, *shape.unjudged_claims]
    unjudged += ["required podAffinity to pods that do not run yet"] if unmet else []
    known = replace(shape, rules=replace(shape.rules, label_rules=shape.rules.label_rules - unmet))
    return known, f"not judged for the pods of {shape.group}: {', '.join(unjudged)}" if unjudged else None
