"""Works out the pool and the ranges of GPUs that each component takes, under each strategy."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.ranges import parse_ranges
from rlplacement.api.spec import Component, PlacementSpec

GENERATED_POOLS = {"Disaggregate": ("train", "rollout"), "Colocate": ("main",)}
# Ray counts resources in ten-thousandths. The planner does too, so that amounts add up exactly.
STEPS = 10_000


class PoolUsage(NamedTuple):
    """The pool of one component, and its GPUs there in the order in which ranks fill them."""

    pool: str | None
    ranges: tuple[range, ...] = ()


def in_steps(amount: float) -> int:
    return round(amount * STEPS)


def worker_count(component: Component) -> int:
    """For a `perHostOf` component, this is the number on each host."""
    return component.replicas * component.workers


def workers_per_gpu(component: Component) -> int:
    return STEPS // in_steps(component.resources.gpu) if 0 < component.resources.gpu < 1 else 1


def gpus_per_worker(component: Component) -> int:
    return max(1, int(component.resources.gpu))


def spread_required(component: Component) -> bool:
    return component.spread is not None and component.spread.required is not None


def workers_on_one_host(component: Component) -> int:
    if component.per_host_of or (component.topology and component.topology.required == HOST_LEVEL):
        return component.workers
    return max((each.size for each in component.segments if each.required == HOST_LEVEL), default=1)


def gpus_for(component: Component, workers: int) -> int:
    """Returns the whole GPUs that this many consecutive workers fill."""
    return math.ceil(workers / workers_per_gpu(component)) * math.ceil(component.resources.gpu)


def gpus_filled(component: Component) -> int:
    # Replicas that must be apart cannot share a GPU.
    if spread_required(component):
        return component.replicas * gpus_for(component, component.workers)
    return gpus_for(component, worker_count(component))


def positions_in_range(component: Component) -> Sequence[int]:
    """Returns, for each worker, how far into the component's ranges its first GPU lies."""
    if component.resources.gpu >= 1:
        return range(0, gpus_filled(component), gpus_per_worker(component))
    packed = component.workers if spread_required(component) else worker_count(component)
    stride, sharing = gpus_for(component, packed), workers_per_gpu(component)
    return [index // packed * stride + index % packed // sharing for index in range(worker_count(component))]


def final_targets(spec: PlacementSpec) -> dict[str, str]:
    """Maps each `perHostOf` component to the component at the end of its chain of `perHostOf`."""
    targets = {each.name: each.per_host_of for each in spec.components if each.per_host_of}
    for name in targets:
        while targets[name] in targets:
            targets[name] = targets[targets[name]]
    return targets


def pool_of(spec: PlacementSpec, component: Component) -> str | None:
    if spec.strategy == "Disaggregate":
        return "train" if component.effective_role in ("Train", "Buffer") else "rollout"
    if spec.strategy == "Colocate":
        return "main"
    return component.pool or (spec.pools[0].name if len(spec.pools) == 1 else None)


def pool_usages(spec: PlacementSpec) -> dict[str, PoolUsage]:
    """Maps each component's name to its usage. A `perHostOf` one has no ranges, as its size is not known."""
    usages = {each.name: PoolUsage(pool_of(spec, each)) for each in spec.components}
    by_pool: dict[str | None, list[Component]] = {}
    for each in spec.components:
        if each.resources.gpu and not each.per_host_of:
            by_pool.setdefault(usages[each.name].pool, []).append(each)
    for pool, components in by_pool.items():
        usages.update({name: PoolUsage(pool, ranges) for name, ranges in _ranges(spec, components).items()})
    return usages


def exclusive_pools(spec: PlacementSpec) -> dict[str, str]:
    """Returns the level of each exclusive pool that some component is in."""
    in_use = {pool_of(spec, each) for each in spec.components}
    return {pool.name: pool.exclusive for pool in spec.pools if pool.exclusive and pool.name in in_use}


def gpus_reserved(usages: Iterable[PoolUsage]) -> int:
    """Counts the GPUs that these ranges name, with each overlap counted once."""
    total = 0
    reached: dict[str | None, int] = {}
    parts = [(usage.pool, part) for usage in usages for part in usage.ranges]
    for pool, part in sorted(parts, key=lambda each: each[1].start):
        start = max(part.start, reached.get(pool, 0))
        total += max(0, part.stop - start)
        reached[pool] = max(start, part.stop)
    return total


def overlapping(usages: Mapping[str, PoolUsage]) -> set[str]:
    """Returns the names of the components that share a GPU with another."""
    names: set[str] = set()
    furthest: dict[str | None, tuple[int, str]] = {}
    parts = [(part.start, part.stop, name) for name, usage in usages.items() for part in usage.ranges]
    for start, stop, name in sorted(parts):
        reached, other = furthest.get(usages[name].pool, (0, name))
        if start < reached:
            names |= {name, other}
        furthest[usages[name].pool] = max((reached, other), (stop, name))
    return names


def _ranges(spec: PlacementSpec, components: Sequence[Component]) -> dict[str, tuple[range, ...]]:
    """Lays out one pool: first the components whose place is set, then the others after them."""
    ranges: dict[str, tuple[range, ...]] = {}

    def lay_end_to_end(chosen: Sequence[Component], start: int) -> int:
        for each in chosen:
            ranges[each.name] = (range(start, start + gpus_filled(each)),)
            start += gpus_filled(each)
        return start

    end = 0
    if spec.strategy == "Manual":
        ranges.update({each.name: parse_ranges(each.gpu_range) for each in components if each.gpu_range})
        end = max((part.stop for parts in ranges.values() for part in parts), default=0)
    elif spec.env_strategy == "DeviceColocate":
        for role in ("Rollout", "Env"):
            end = max(end, lay_end_to_end([each for each in components if each.effective_role == role], 0))
    for each in components:
        if spec.strategy == "Colocate" and each.effective_role == "Train":
            lay_end_to_end([each], 0)
    lay_end_to_end([each for each in components if each.name not in ranges], end)
    return ranges
