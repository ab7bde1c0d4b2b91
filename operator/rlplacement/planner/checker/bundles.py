"""Checks that the bundles reserve exactly what their workers need, where those workers are."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from rlplacement.api.plan import Plan
from rlplacement.planner.checker.columns import STEPS, Columns, Numbers, numbered, where

# For each component, the position of each worker's bundle among all the plan's bundles.
_BundleOf = Mapping[Columns, Numbers]


def problems(plan: Plan, components: Mapping[str, Columns]) -> Iterator[str]:
    starts = np.cumsum([0, *(len(group.bundles) for group in plan.groups)])
    bundle_of = {each: starts[each.groups] + each.bundle_indices for each in components.values()}
    yield from _location_problems(plan, bundle_of)
    for position, problem in _amount_problems(plan, bundle_of):
        group = int(np.searchsorted(starts, position, "right")) - 1
        yield f"bundle {position - starts[group]} of group {plan.groups[group].key} {problem}"


def _location_problems(plan: Plan, bundle_of: _BundleOf) -> Iterator[str]:
    (hosts, _), (positions, gpu_sets), *_ = plan.bundles.columns
    known: dict[Hashable, int] = {}
    gpus = numbered(gpu_sets or (), known)[positions]
    sizes = np.fromiter(map(len, gpu_sets or ()), np.int64)[positions]
    # For each bundle, the workers in it that have a GPU, and those that have none.
    with_gpus, without = np.zeros((2, len(gpus)), np.int64)
    split: list[tuple[Columns, int]] = []
    for component, own in bundle_of.items():
        for worker in where(component.hosts != np.asarray(hosts)[own]):
            yield f"{component.worker(worker)} is not on the host of its bundle"
        users = with_gpus if component.spec.resources.gpu else without
        users += np.bincount(own, minlength=len(gpus))
        if component.spec.resources.gpu:
            asked = numbered(component.gpu_sets.values or (), known)[component.gpu_sets.numbers]
            split += [(component, worker) for worker in where(asked != gpus[own])]
    if ((with_gpus > 1) & (sizes > 1)).any():
        yield "workers share a bundle of several GPUs, so Ray could not be told which one each takes"
    if split:
        yield from _split_worker_problems(plan, split, with_gpus)
    if not np.where(sizes, with_gpus, with_gpus + without).all():
        yield "a bundle reserves what no worker uses"


def _split_worker_problems(plan: Plan, split: list[tuple[Columns, int]], users: Numbers) -> Iterator[str]:
    """Checks workers that have a bundle for each GPU, and counts them among the `users` of those."""
    flat = ((group, each) for group, (_, bundles) in enumerate(plan.groups) for each in bundles)
    single = {(group, each.host, each.gpus): position for position, (group, each) in enumerate(flat)}
    for component, position in split:
        _, _, host, gpus, group, index, _ = component.planned.workers[position]
        own = [single.get((group or 0, host or 0, (gpu,))) for gpu in gpus]
        if None in own or plan.groups[group or 0].bundles[index or 0].gpus != gpus[:1]:
            yield f"{component.worker(position)} does not have the GPUs of its bundles"
        users[[bundle for bundle in own if bundle is not None]] += 1


def reserved(plan: Plan, also: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields what each bundle has of a resource. A job may have a thousand, so they come one at a time."""
    _, _, cpus, memories, customs = plan.bundles.columns
    for name, column in (("CPU", cpus), ("memory", memories)):
        yield name, np.array(column.values, float)[column.numbers]
    amounts = list(map(dict, customs.values or ()))
    for name in sorted(also.union(*amounts)):
        yield name, np.array([each.get(name, 0) for each in amounts], float)[customs.numbers]


def _amount_problems(plan: Plan, bundle_of: _BundleOf) -> Iterator[tuple[int, str]]:
    asked = {each: each.spec.resources for each in bundle_of}
    for name, has in reserved(plan, {name for each in asked.values() for name in each.custom}):
        needs = np.zeros(len(has))
        for component, own in asked.items():
            if amount := {"CPU": own.cpu, "memory": own.memory}.get(name) or own.custom.get(name):
                needs += np.bincount(bundle_of[component], minlength=len(has)) * float(amount)
        for position in where(abs(has - needs) * STEPS > 0.5):
            yield position, f"reserves {has[position]:g} {name}, and its workers need {needs[position]:g}"
