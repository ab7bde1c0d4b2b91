"""Checks that the plan has every worker, and that each host, group, bundle and peer it refers to exists."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker.columns import Columns, Numbers, where
from rlplacement.topology.inventory import Host


def problems(
    spec: PlacementSpec,
    levels: tuple[str, ...],
    plan: Plan,
    hosts: Sequence[Host | None],
    components: Mapping[str, Columns],
    replicas: Mapping[str, Sequence[int]],
) -> Iterator[str]:
    """`levels` are the inventory's, and `hosts` has its host for each of the plan's."""
    if plan.levels != levels:
        yield f"the plan has the levels {list(plan.levels)}, not {list(levels)}"
    found, asked = [each.name for each in plan.components], [each.name for each in spec.components]
    if found != asked:
        yield f"the plan has the components {found}, not {asked}"
        return
    yield from _host_problems(plan, hosts)
    keys = Counter([group.key for group in plan.groups])
    yield from (f"two groups have the key {key}" for key, count in keys.items() if count > 1)
    if not _within(np.asarray(plan.bundles.column("host").numbers), len(plan.hosts)):
        yield "a bundle is on a host that the plan does not list"
    if spec.strategy == "RayDefault" and plan.groups:
        yield "the plan has groups, though RayDefault reserves nothing"
    sizes = np.array([len(group.bundles) for group in plan.groups], np.int64)
    for component in components.values():
        yield from _description_problems(component)
        yield from _order_problems(component, replicas.get(component.name))
        if spec.strategy == "RayDefault":
            yield from _unreserved_problems(component, len(plan.hosts))
        else:
            yield from _position_problems(component, len(plan.hosts), sizes)
        target = components.get(component.planned.peer_component or "")
        if not _within(component.peers[1], len(target) if target else 0):
            yield f"{component.name} has a peer that does not exist"


def _host_problems(plan: Plan, hosts: Sequence[Host | None]) -> Iterator[str]:
    for planned, host in zip(plan.hosts, hosts, strict=True):
        if host is None:
            is_twice = sum(each.name == planned.name for each in plan.hosts) > 1
            yield f"host {planned.name} is {'listed twice' if is_twice else 'not in the inventory'}"
        elif host.node != planned.node or host.domains != planned.domains:
            yield f"host {host.name} is on another node or in other domains than the plan says"


def _description_problems(component: Columns) -> Iterator[str]:
    asked, planned = component.spec, component.planned
    if planned.role != asked.effective_role:
        yield f"{component.name} has the role {planned.role}, not {asked.effective_role}"
    if planned.resources != asked.resources:
        yield f"{component.name} has other resources than the spec asks for"
    target = asked.per_host_of or (asked.near.component if asked.near else None)
    if planned.peer_component != target:
        yield f"{component.name} has its peers in {planned.peer_component}, not {target}"


def _order_problems(component: Columns, numbers: Sequence[int] | None) -> Iterator[str]:
    workers = component.spec.workers
    replicas = math.ceil(len(component) / workers) if component.spec.per_host_of else component.spec.replicas
    if len(component) != replicas * workers:
        yield f"{component.name} has {len(component)} workers, not {replicas * workers}"
    elif (component.ranks.reshape(-1, workers) != np.arange(workers)).any() or not np.array_equal(
        component.replicas, np.repeat(sorted(numbers) if numbers else np.arange(replicas), workers)
    ):
        yield f"the workers of {component.name} are not numbered in replica, then rank order"


def _position_problems(component: Columns, hosts: int, sizes: Numbers) -> Iterator[str]:
    if not _within(component.hosts, hosts):
        yield f"a worker of {component.name} has no host"
    if not _within(component.groups, len(sizes)):
        yield f"a worker of {component.name} has no group"
    elif not _within(component.bundle_indices, sizes[component.groups]):
        yield f"a worker of {component.name} has no bundle"
    count, (positions, gpu_sets) = math.ceil(component.spec.resources.gpu), component.gpu_sets
    used = ((gpu_sets or ())[at] for at in where(np.bincount(positions) > 0))
    if any(len(gpus) != count or len(set(gpus)) != count for gpus in used):
        yield f"a worker of {component.name} does not have exactly {count} different GPUs"


def _unreserved_problems(component: Columns, hosts: int) -> Iterator[str]:
    if (component.groups >= 0).any() or (component.bundle_indices >= 0).any():
        yield f"a worker of {component.name} has a bundle, though RayDefault reserves nothing"
    if component.planned.role == "Buffer":
        if not _within(component.hosts, hosts):
            yield f"a worker of {component.name} has no host"
    elif (component.hosts >= 0).any():
        yield f"a worker of {component.name} has a host, though under RayDefault only buffers get one"


def _within(positions: Numbers, length: int | Numbers) -> bool:
    return bool(((positions >= 0) & (positions < length)).all())
