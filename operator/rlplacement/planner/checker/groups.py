"""Checks that the bundles are divided into placement groups as the layout says."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from rlplacement.api.plan import Plan
from rlplacement.api.spec import Layout
from rlplacement.planner.checker.columns import Columns, repeated, uneven_runs


def problems(layout: Layout, plan: Plan, components: Mapping[str, Columns], replanned: bool) -> Iterator[str]:
    for group in plan.groups:
        if not group.bundles:
            yield f"group {group.key} has no bundles"
    if layout == "PerReplica":
        yield from _per_replica_problems(plan, components)
    elif layout == "PerHost":
        yield from _per_host_problems(plan, components, replanned)
    elif len(plan.groups) != 1:
        yield f"the layout is Single, and there are {len(plan.groups)} groups"


def _per_host_problems(plan: Plan, components: Mapping[str, Columns], replanned: bool) -> Iterator[str]:
    for group in plan.groups:
        if len({bundle.host for bundle in group.bundles}) > 1:
            yield f"the layout is PerHost, and group {group.key} spans several hosts"
    if replanned:
        # Ranks that move may land beside a healthy group, which must not change.
        return
    for component in components.values():
        columns = component.replicas, component.hosts, component.groups
        places = set(zip(*(each.tolist() for each in columns), strict=True))
        if len(places) > len({place[:2] for place in places}):
            yield f"the layout is PerHost, and a replica of {component.name} has several groups on one host"


def _per_replica_problems(plan: Plan, components: Mapping[str, Columns]) -> Iterator[str]:
    firsts = {each: each.groups[:: each.spec.workers] for each in components.values()}
    for component in firsts:
        for at in uneven_runs(component.groups, component.spec.workers):
            replica = f"{component.name} replica {component.replicas[at]}"
            yield f"the layout is PerReplica, and {replica} is in several groups"
    shared = set(repeated(np.concatenate(list(firsts.values()))))
    # Each replica is listed as its component, the position of its first worker, and its group.
    replicas = [
        (component, at * component.spec.workers, group)
        for component, groups in firsts.items()
        for at, group in enumerate(groups.tolist())
        if group in shared
    ]
    for group, count in _unconnected(replicas).items():
        if count > 1:
            key = plan.groups[group].key
            yield f"the layout is PerReplica, and group {key} joins replicas that do not overlap"


def _unconnected(replicas: list[tuple[Columns, int, int]]) -> Counter[int]:
    """Counts, for each group, the sets that its replicas form when joined by the GPUs that they share."""
    parent = list(range(len(replicas)))

    def find(replica: int) -> int:
        while parent[replica] != replica:
            parent[replica] = parent[parent[replica]]
            replica = parent[replica]
        return replica

    first_user: dict[tuple[int | None, int], int] = {}
    for replica, (component, start, _) in enumerate(replicas):
        workers = component.planned.workers[start : start + component.spec.workers]
        devices = [(worker.host, gpu) for worker in workers for gpu in worker.gpus]
        for other in {first_user.setdefault(device, replica) for device in devices}:
            parent[find(other)] = find(replica)
    return Counter(group for _, group in {(find(at), each[2]) for at, each in enumerate(replicas)})
