"""Works out the pods that sizing would ask for, for `rlplacement plan`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlplacement.api.spec import PlacementSpec
from rlplacement.cli.site import Site
from rlplacement.planner.pods.estimate import pods_to_offer
from rlplacement.planner.pods.planning import PodPlan
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.kuberay import WorkerGroup


def plan_with_sizing(
    spec: PlacementSpec,
    site: Site,
    groups: Sequence[WorkerGroup],
    plan_on: Callable[[Sequence[WorkerGroup]], PodPlan],
) -> PodPlan:
    """Offers the sized groups' pods as the operator does, and returns the most complete plan."""
    shapes = {group.shape.group: group.shape for group in groups if group.sized_by}
    if not shapes:
        return plan_on(groups)
    capacity, best = NodeCapacity(site.nodes, site.levels, site.used()), None

    def with_pods(group: WorkerGroup, pods: int) -> WorkerGroup:
        size, room = group.shape.hosts_per_replica, sum(capacity.room_for(group.shape).values())
        replicas = min(-(-pods // size), max(1, room // size), group.max_replicas)
        return replace(group, shape=replace(group.shape, count=replicas * size))

    for offer in pods_to_offer(spec, shapes, capacity):
        offered = [
            with_pods(group, offer[group.shape.group]) if group.sized_by else group for group in groups
        ]
        planned = plan_on([group for group in offered if group.shape.count or not group.sized_by])
        if best is None or planned.is_better_than(best):
            best = replace(planned, shortages=())
        if best.is_complete:
            break
    assert best is not None
    return best


def sizes(groups: Sequence[WorkerGroup], planned: PodPlan) -> list[dict[str, Any]]:
    """The replicas and pods of each sized group. A pod's id is its group, its replica and its host."""
    pods = Counter(pod.rsplit("-", 2)[0] for pod in planned.nodes)
    return [
        {"workerGroup": shape.group, "replicas": replicas, "pods": replicas * shape.hosts_per_replica}
        for group in groups
        if group.sized_by
        for shape in [group.shape]
        for replicas in [max(group.min_replicas, pods[shape.group] // shape.hosts_per_replica)]
    ]
