"""Advice for a cluster that could grow. Pinned groups never make Ray's autoscaler add a node."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.budget import Budget
from rlplacement.planner.outcome import Previous
from rlplacement.planner.planning import has_plan
from rlplacement.planner.replicas.surplus import needed_part
from rlplacement.topology.hosts import hosts_on_new_nodes
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.objects import RayCluster

_MAX_NEW_HOSTS = 2048
_MAX_GROUPS_TRIED = 4


def min_replicas_advice(
    spec: PlacementSpec, inventory: Inventory, previous: Previous | None, cluster: RayCluster
) -> str | None:
    """Names the least `minReplicas` under which the job fits, if the new pods land where it needs them."""
    growing = (
        each for each in cluster.groups or () if each.max_replicas > each.replicas and not each.sized_by
    )
    groups = list(growing)[:_MAX_GROUPS_TRIED]
    if not cluster.autoscaling or not groups:
        return None

    spec, previous = needed_part(spec, inventory, previous)
    budget = Budget.for_job(spec, len(inventory.hosts))

    def fits(added: Sequence[int], *, apart: bool) -> bool:
        hosts = list(inventory.hosts)
        for group, replicas in zip(groups, added, strict=True):
            hosts += hosts_on_new_nodes(group.shape, replicas, inventory, apart=apart)
        return has_plan(spec, replace(inventory, hosts=tuple(hosts)), previous, budget.part(0.3))

    # No job needs more new replicas than it has workers.
    workers = sum(component.replicas * component.workers for component in spec.components)
    added = [
        min(group.max_replicas - group.replicas, workers, _MAX_NEW_HOSTS // group.shape.hosts_per_replica)
        for group in groups
    ]
    apart = next((each for each in (False, True) if fits(added, apart=each)), None)
    if apart is None:
        return None
    for index in reversed(range(len(groups))):
        added[index] = _fewest(partial(fits, apart=apart), added, index)
    changes = " and ".join(
        f"minReplicas: {group.replicas + count} on worker group {group.shape.group}"
        for group, count in zip(groups, added, strict=True)
        if count
    )
    condition = "if the new pods land in suitable domains"
    return f"the autoscaler adds no node for a placement, but {changes} would do, {condition}"


def _fewest(fits: Callable[[Sequence[int]], bool], added: Sequence[int], index: int) -> int:
    """The lowest value of `added[index]` with which the job still fits."""
    before, after = added[:index], added[index + 1 :]
    return bisect_left(range(added[index]), True, key=lambda count: fits([*before, count, *after]))
