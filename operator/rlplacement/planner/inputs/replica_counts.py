"""Writes a spec for a given number of replicas, and finds the components whose number cannot vary freely."""

from collections.abc import Mapping

from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.inputs.pools import (
    final_targets,
    overlapping,
    pool_usages,
    spread_required,
    workers_per_gpu,
)


def with_replicas(spec: PlacementSpec, counts: Mapping[str, int]) -> PlacementSpec | None:
    """A spec that asks for exactly these replicas, or None if there can be no such job.

    A component with none is left out, along with the components that are `perHostOf` it.
    """
    targets = final_targets(spec)
    components = tuple(
        each.model_copy(update={"replicas": counts.get(each.name, 1), "min_replicas": None})
        for each in spec.components
        if counts[targets.get(each.name, each.name)]
    )
    if not components or any(each.near and not counts[each.near.component] for each in components):
        return None
    return spec.model_copy(update={"components": components, "scale": None})


def at_wanted_size(spec: PlacementSpec) -> PlacementSpec:
    if spec.scale is None:
        return spec
    counts = {each.name: spec.wanted_replicas(each) for each in spec.components if not each.per_host_of}
    return with_replicas(spec, counts) or spec


def tied_replicas(spec: PlacementSpec) -> dict[str, str]:
    """The components of which one replica cannot come or go without changing another group, and why not."""
    if spec.strategy == "RayDefault" or spec.layout != "PerReplica":
        cause = (
            "the strategy is RayDefault" if spec.strategy == "RayDefault" else f"the layout is {spec.layout}"
        )
        return {each.name: cause for each in spec.components}
    tied = dict.fromkeys(overlapping(pool_usages(spec)), "it shares GPUs with another component")
    shaped = {pool.name for pool in spec.pools if pool.gpus_per_host}
    for each, usage in zip(spec.components, pool_usages(spec).values(), strict=True):
        if each.per_host_of:
            tied[each.name] = "it has perHostOf"
        elif each.gpu_range:
            tied[each.name] = "it has a gpuRange"
        elif usage.ranges and usage.pool in shaped:
            tied[each.name] = f"its pool {usage.pool} has gpusPerHost"
        elif each.workers % workers_per_gpu(each) and not spread_required(each):
            tied[each.name] = "its replicas share GPUs with each other"
        if each.near and each.near.required:
            cause = f"{each.name} is required to be near {each.near.component}"
            tied |= {each.name: cause, each.near.component: cause}
    return tied


def keeps_healthy_groups(old: PlacementSpec, new: PlacementSpec) -> bool:
    """Whether a change of spec must leave every healthy group that stays as it is, like a repair.

    That holds for `kubectl scale`, which an autoscaler may call at any time, wherever it is possible at all.
    """
    if old == new or not (old.scale and new.scale):
        return old == new
    only_scaled = (
        old.model_copy(update={"scale": new.scale}) == new and old.scale.component == new.scale.component
    )
    return only_scaled and new.scale.component not in tied_replicas(new)
