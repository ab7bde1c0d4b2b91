"""The pool and the range of GPUs that each component takes, under each strategy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlplacement.api.ranges import parse_ranges
from rlplacement.api.spec import Component, PlacementSpec

GENERATED_POOLS = {"Disaggregate": ("train", "rollout"), "Colocate": ("main",)}
# Amounts are counted in Ray's own steps, as whole numbers.
STEPS = 10_000


@dataclass(frozen=True)
class Share:
    """What one component takes of a pool."""

    pool: str | None
    # In the order in which ranks fill them.
    ranges: tuple[range, ...] = ()

    @property
    def end(self) -> int:
        return max((part.stop for part in self.ranges), default=0)


def in_steps(amount: float) -> int:
    return round(amount * STEPS)


def workers_per_gpu(component: Component) -> int:
    return STEPS // in_steps(component.resources.gpu) if 0 < component.resources.gpu < 1 else 1


def keeps_replicas_apart(component: Component) -> bool:
    return component.spread is not None and component.spread.required is not None


def gpus_filled(component: Component) -> int:
    if component.resources.gpu >= 1:
        return component.replicas * component.workers * int(component.resources.gpu)
    if not component.resources.gpu:
        return 0
    # Replicas that must be apart cannot share a GPU.
    if keeps_replicas_apart(component):
        return component.replicas * math.ceil(component.workers / workers_per_gpu(component))
    return math.ceil(component.replicas * component.workers / workers_per_gpu(component))


def positions_in_range(component: Component) -> Sequence[int]:
    """For each worker, how far into the component's range its first GPU lies."""
    count = component.replicas * component.workers
    if component.resources.gpu >= 1:
        return range(0, gpus_filled(component), int(component.resources.gpu))
    sharing = workers_per_gpu(component)
    run = component.workers if keeps_replicas_apart(component) else count
    stride = math.ceil(run / sharing)
    return [index // run * stride + index % run // sharing for index in range(count)]


def shares_of(spec: PlacementSpec) -> dict[str, Share]:
    """By component name. A `perHostOf` component has no range, since its size depends on the plan."""
    shares = {each.name: Share(_pool_of(spec, each)) for each in spec.components}
    by_pool: dict[str | None, list[Component]] = {}
    for each in spec.components:
        if each.resources.gpu and not each.per_host_of:
            by_pool.setdefault(shares[each.name].pool, []).append(each)
    for pool, components in by_pool.items():
        ranges = _written(components) if spec.strategy == "Manual" else _generated(spec, components)
        shares.update({name: Share(pool, parts) for name, parts in ranges.items()})
    return shares


def exclusive_pools(spec: PlacementSpec) -> dict[str, str]:
    """The level of each exclusive pool that some component is in."""
    in_use = {_pool_of(spec, each) for each in spec.components}
    return {pool.name: pool.exclusive for pool in spec.pools if pool.exclusive and pool.name in in_use}


def gpus_reserved(shares: Iterable[Share]) -> int:
    """The GPUs that these ranges name, with each overlap counted once."""
    total = 0
    reached: dict[str | None, int] = {}
    parts = [(share.pool, part) for share in shares for part in share.ranges]
    for pool, part in sorted(parts, key=lambda each: each[1].start):
        start = max(part.start, reached.get(pool, 0))
        total += max(0, part.stop - start)
        reached[pool] = max(start, part.stop)
    return total


def _pool_of(spec: PlacementSpec, component: Component) -> str | None:
    if spec.strategy == "Disaggregate":
        return "train" if component.effective_role in ("Train", "Buffer") else "rollout"
    if spec.strategy == "Colocate":
        return "main"
    return component.pool or (spec.pools[0].name if len(spec.pools) == 1 else None)


def _written(components: Sequence[Component]) -> dict[str, tuple[range, ...]]:
    ranges = {each.name: parse_ranges(each.gpu_range) for each in components if each.gpu_range}
    end = max((part.stop for parts in ranges.values() for part in parts), default=0)
    _lay([each for each in components if not each.gpu_range], end, ranges)
    return ranges


def _generated(spec: PlacementSpec, components: Sequence[Component]) -> dict[str, tuple[range, ...]]:
    ranges: dict[str, tuple[range, ...]] = {}
    if spec.strategy == "Colocate":
        for each in components:
            if each.effective_role == "Train":
                _lay([each], 0, ranges)
    end = 0
    if spec.env_strategy == "DeviceColocate":
        end = max(
            _lay([each for each in components if each.effective_role == role], 0, ranges)
            for role in ("Rollout", "Env")
        )
    _lay([each for each in components if each.name not in ranges], end, ranges)
    return ranges


def _lay(components: Sequence[Component], start: int, ranges: dict[str, tuple[range, ...]]) -> int:
    """Lays components end to end, and returns the first GPU after them."""
    for each in components:
        ranges[each.name] = (range(start, start + gpus_filled(each)),)
        start += gpus_filled(each)
    return start
