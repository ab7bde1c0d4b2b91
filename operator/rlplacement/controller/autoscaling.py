"""Advice for a cluster that could grow. Pinned groups never make Ray's autoscaler add a node."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from rlplacement.api.spec import PlacementSpec
from rlplacement.controller.objects import RayCluster, WorkerGroup
from rlplacement.planner import Previous, Refusal, plan
from rlplacement.topology.inventory import Host, Inventory

_MAX_IMAGINED_HOSTS = 2048
_MAX_GROUPS_TRIED = 4


def min_replicas_advice(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, cluster: RayCluster
) -> str | None:
    """The least `minReplicas` under which the job fits, if the new pods land where it needs them."""
    groups = [group for group in cluster.groups or () if group.max_replicas > _replicas(group)][
        :_MAX_GROUPS_TRIED
    ]
    if not cluster.autoscaling or not groups:
        return None
    # No job needs more new replicas than it has workers.
    workers = sum(component.replicas * component.workers for component in spec.components)
    most = [
        min(
            group.max_replicas - _replicas(group),
            workers,
            _MAX_IMAGINED_HOSTS // group.shape.hosts_per_replica,
        )
        for group in groups
    ]
    for apart in (False, True):

        def fits(added: Sequence[int], apart: bool = apart) -> bool:
            new = [
                host
                for pair in zip(groups, added, strict=True)
                for host in _imagined(*pair, inventory, apart)
            ]
            return not isinstance(
                plan(spec, replace(inventory, hosts=(*inventory.hosts, *new)), previous), Refusal
            )

        if not fits(most):
            continue
        added = list(most)
        for i in reversed(range(len(groups))):
            added[i] = _least(fits, added, i)
        changes = [
            f"minReplicas: {_replicas(group) + count} on worker group {group.shape.group}"
            for group, count in zip(groups, added, strict=True)
            if count
        ]
        advice = f"{' and '.join(changes)} would do, if the new pods land in suitable domains"
        return f"the autoscaler adds no node for a placement, but {advice}"
    return None


def _least(fits: Callable[[Sequence[int]], bool], added: Sequence[int], i: int) -> int:
    return bisect_left(range(added[i]), True, key=lambda count: fits([*added[:i], count, *added[i + 1 :]]))


def _replicas(group: WorkerGroup) -> int:
    return group.shape.count // group.shape.hosts_per_replica


def _imagined(group: WorkerGroup, replicas: int, inventory: Inventory, apart: bool) -> list[Host]:
    """New pods: all in the domains of the largest host, or each replica in a narrowest domain of its own."""
    shape = group.shape
    model = max(inventory.hosts, key=lambda host: (not host.head, host.gpus, host.name), default=None)
    domains = model.domains if model else (None,) * len(inventory.levels)
    if not any(domains):
        domains = ("new",) * len(domains)
    return [
        Host(
            name=f"{shape.group}+{replica}+{index}",
            node=f"{shape.group}+{replica}+{index}",
            domains=(*domains[:-1], f"{shape.group}+{replica}") if apart and domains else domains,
            gpus=shape.ray.gpus,
            cpu=shape.ray.cpu if shape.ray.cpu is not None else model.cpu if model else 0,
            memory=shape.ray.memory if shape.ray.memory is not None else model.memory if model else 0,
            custom=shape.ray.custom,
            labels={**(model.labels if model else {}), **shape.rules.selector},
        )
        for replica in range(replicas)
        for index in range(shape.hosts_per_replica)
    ]
