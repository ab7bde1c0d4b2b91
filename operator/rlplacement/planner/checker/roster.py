"""Checks that the plan has every worker, and that all it refers to exists."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from operator import ge

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker.columns import Part, differences
from rlplacement.topology.inventory import Host


def faults(
    spec: PlacementSpec,
    levels: tuple[str, ...],
    known: Mapping[str, Host],
    plan: Plan,
    parts: Mapping[str, Part],
) -> Iterator[str]:
    if plan.levels != levels:
        yield f"the plan has the levels {list(plan.levels)}, not {list(levels)}"
    found, asked = [each.name for each in plan.components], [each.name for each in spec.components]
    if found != asked:
        yield f"the plan has the components {found}, not {asked}"
        return
    yield from _host_faults(known, plan)
    for key in _repeated(group.key for group in plan.groups):
        yield f"two groups have the key {key}"
    if not _within({bundle.host for group in plan.groups for bundle in group.bundles}, len(plan.hosts)):
        yield "a bundle is on a host that the plan does not list"
    if spec.strategy == "RayDefault" and plan.groups:
        yield "the plan has groups, though RayDefault reserves nothing"
    sizes = [len(group.bundles) for group in plan.groups]
    for part in parts.values():
        yield from _description_faults(part)
        yield from _order_faults(part)
        if spec.strategy == "RayDefault":
            yield from _unreserved_faults(part, len(plan.hosts))
        else:
            yield from _position_faults(part, len(plan.hosts), sizes)
        target = parts.get(part.planned.peer_component or "")
        if not _within(set().union(*part.peers), len(target) if target else 0):
            yield f"{part.name} has a peer that does not exist"


def _host_faults(known: Mapping[str, Host], plan: Plan) -> Iterator[str]:
    for name in _repeated(host.name for host in plan.hosts):
        yield f"host {name} is listed twice"
    for host in plan.hosts:
        real = known.get(host.name)
        if real is None:
            yield f"host {host.name} is not in the inventory"
        elif real.node != host.node or real.domains != host.domains:
            yield f"host {host.name} is on another node or in other domains than the plan says"


def _description_faults(part: Part) -> Iterator[str]:
    asked, planned = part.asked, part.planned
    if planned.role != asked.effective_role:
        yield f"{part.name} has the role {planned.role}, not {asked.effective_role}"
    if planned.resources != asked.resources:
        yield f"{part.name} has other resources than the spec asks for"
    target = asked.per_host_of or (asked.near.component if asked.near else None)
    if planned.peer_component != target:
        yield f"{part.name} has its peers in {planned.peer_component}, not {target}"


def _order_faults(part: Part) -> Iterator[str]:
    workers = part.asked.workers
    replicas = math.ceil(len(part) / workers) if part.asked.per_host_of else part.asked.replicas
    if len(part) != replicas * workers:
        yield f"{part.name} has {len(part)} workers, not {replicas * workers}"
    elif part.ranks != tuple(range(workers)) * replicas or differences(
        part.replicas, sorted(tuple(range(replicas)) * workers)
    ):
        yield f"the workers of {part.name} are not numbered in replica, then rank order"


def _position_faults(part: Part, hosts: int, sizes: list[int]) -> Iterator[str]:
    if not _within(set(part.hosts), hosts):
        yield f"a worker of {part.name} has no host"
    if not _within(set(part.groups), len(sizes)):
        yield f"a worker of {part.name} has no group"
    elif not _within(set(part.bundle_indices), max(sizes, default=0)) or any(
        map(ge, part.bundle_indices, map(sizes.__getitem__, part.groups))
    ):
        yield f"a worker of {part.name} has no bundle"
    count = math.ceil(part.asked.resources.gpu)
    if any(len(gpus) != count or len(set(gpus)) != count for gpus in set(part.gpus)):
        yield f"a worker of {part.name} does not have exactly {count} different GPUs"


def _unreserved_faults(part: Part, hosts: int) -> Iterator[str]:
    if {*part.groups, *part.bundle_indices} - {None}:
        yield f"a worker of {part.name} has a bundle, though RayDefault reserves nothing"
    if part.planned.role == "Buffer":
        if not _within(set(part.hosts), hosts):
            yield f"a worker of {part.name} has no host"
    elif set(part.hosts) - {None}:
        yield f"a worker of {part.name} has a host, though under RayDefault only buffers get one"


def _within(positions: set[int], length: int) -> bool:
    return not positions or (None not in positions and min(positions) >= 0 and max(positions) < length)


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
