"""Spaces out replicas that must be apart over the GPUs that they share with another component.

Laid end to end, two scorers would take GPUs 0 and 1 of a trainer, which has those on one host.
"""

import math
from collections.abc import Sequence
from itertools import chain

from rlplacement.api.ranges import format_ranges
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.planner.inputs import pools
from rlplacement.planner.outcome import Previous

# By component name, the GPUs of its pool that it fills.
_Gpus = dict[str, list[int]]


def range_choices(spec: PlacementSpec, previous: Previous | None) -> list[PlacementSpec]:
    """The specs to search in place of this one, starting with the one that is most like the previous plan.

    There are two if the strategy leaves open which GPUs a spread component shares. Others might do better.
    """
    spreads = [each for each in spec.components if _is_spread(each)]
    if not spreads or spec.strategy not in pools.GENERATED_POOLS:
        return [spec]
    usages = pools.pool_usages(spec)
    sharing = pools.overlapping(usages)
    if sharing.isdisjoint(each.name for each in spreads):
        return [spec]
    end_to_end = {name: list(chain.from_iterable(usage.ranges)) for name, usage in usages.items()}
    spaced = dict(end_to_end)
    layers: dict[str, list[Component]] = {}
    for each in (each for each in spec.components if each.name in sharing):
        layers.setdefault(_layer_of(spec, each), []).append(each)
    for name, layer in layers.items():
        # Env stays over Rollout, even where a trainer reaches further.
        under = [*layers.get("/Env", ()), *layers.get("/Rollout", ())] if name in ("/Env", "/Rollout") else ()
        stop = 1 + max(end_to_end[each][-1] for each in [each.name for each in under] or sharing)
        if any(map(_is_spread, layer)):
            spaced |= _spaced_out(layer, range(min(end_to_end[each.name][0] for each in layer), stop))
    if spaced == end_to_end:
        return [spec]
    manual = [_with_ranges(spec, gpus) for gpus in (spaced, end_to_end)]
    before = {(each.name, each.gpu_range) for each in previous.plan.components} if previous else set()
    manual.sort(key=lambda own: -len(before & {(each.name, each.gpu_range) for each in own.components}))
    # A repair rebuilds no healthy group, and so cannot change which workers share a GPU.
    return manual[:1] if previous and previous.repair else manual


def _is_spread(component: Component) -> bool:
    return component.spread is not None and component.replicas > 1


def _layer_of(spec: PlacementSpec, component: Component) -> str:
    """The components of one layer do not overlap each other."""
    role = component.effective_role
    if spec.strategy == "Colocate" and role == "Train":
        return component.name
    return f"/{role}" if spec.env_strategy == "DeviceColocate" and role in ("Env", "Rollout") else "/"


def _spaced_out(layer: Sequence[Component], gpus: range) -> _Gpus:
    """Spread replicas get even distances, and the others the gaps. It is empty if those are too small."""
    found, free = _Gpus(), set(gpus)
    for each in sorted(layer, key=_is_spread, reverse=True):
        workers = each.workers if _is_spread(each) else pools.workers_on_one_host(each)
        # A run starts at a multiple of its size, so that it does not tie two hosts together.
        size = math.gcd(pools.gpus_for(each, workers), pools.gpus_filled(each))
        runs = [run for at in gpus[::size] if free.issuperset(run := range(at, at + size))]
        if (needed := pools.gpus_filled(each) // size) > len(runs):
            return {}
        reach = len(runs) if _is_spread(each) else needed
        found[each.name] = [gpu for at in range(needed) for gpu in runs[at * reach // needed]]
        free.difference_update(found[each.name])
    return found


def _with_ranges(spec: PlacementSpec, gpus: _Gpus) -> PlacementSpec:
    components = tuple(
        each.model_copy(
            update={"pool": pools.pool_of(spec, each), "gpu_range": format_ranges(gpus[each.name]) or None}
        )
        for each in spec.components
    )
    return spec.model_copy(update={"strategy": "Manual", "components": components})
