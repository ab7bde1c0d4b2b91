"""Checks that the bundles reserve exactly what their workers need, where those workers are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate, compress, count
from operator import sub

from rlplacement.api.plan import Plan
from rlplacement.planner.checker.columns import STEPS, BundleColumns, Columns, differences

# For each component, the position of each worker's bundle among all the plan's bundles.
_BundleOf = Mapping[Columns, list[int]]


def problems(plan: Plan, bundles: BundleColumns, components: Mapping[str, Columns]) -> Iterator[str]:
    starts = list(accumulate((len(group.bundles) for group in plan.groups), initial=0))
    bundle_of = {
        component: [
            starts[group] + at for group, at in zip(component.groups, component.bundle_indices, strict=True)
        ]
        for component in components.values()
    }
    yield from _location_problems(plan, bundles, bundle_of)
    for position, problem in _amount_problems(bundles, bundle_of):
        group = next(group for group, start in enumerate(starts) if start > position) - 1
        yield f"bundle {position - starts[group]} of group {plan.groups[group].key} {problem}"


def _location_problems(plan: Plan, bundles: BundleColumns, bundle_of: _BundleOf) -> Iterator[str]:
    hosts, gpus = bundles.hosts, bundles.gpus
    split: list[tuple[Columns, int]] = []
    on_gpus: list[int] = []
    for component, positions in bundle_of.items():
        for worker in differences(component.hosts, [hosts[at] for at in positions]):
            yield f"{component.worker(worker)} is not on the host of its bundle"
        if component.spec.resources.gpu:
            on_gpus += positions
            own = [gpus[at] for at in positions]
            split += [(component, worker) for worker in differences(component.gpus, own)]
    claimed = set(on_gpus)
    if len(claimed) < len(on_gpus) and any(len(gpus[at]) > 1 for at, n in Counter(on_gpus).items() if n > 1):
        yield "workers share a bundle of several GPUs, so Ray could not be told which one each takes"
    if split:
        yield from _split_worker_problems(plan, split, claimed)
    others = set().union(*(own for each, own in bundle_of.items() if not each.spec.resources.gpu)) - claimed
    if len(claimed) + len(others) < len(gpus) or len(claimed) < len(gpus) - gpus.count(()):
        yield "a bundle reserves what no worker uses"


def _split_worker_problems(plan: Plan, split: list[tuple[Columns, int]], claimed: set[int]) -> Iterator[str]:
    """Checks workers that have a bundle for each GPU, and adds those bundles to `claimed`."""
    flat = ((group, each) for group, (_, bundles) in enumerate(plan.groups) for each in bundles)
    single = {(group, each.host, each.gpus): position for position, (group, each) in enumerate(flat)}
    for component, worker in split:
        group, gpus = component.groups[worker], component.gpus[worker]
        own = [single.get((group, component.hosts[worker], (gpu,))) for gpu in gpus]
        first = plan.groups[group].bundles[component.bundle_indices[worker]]
        if None in own or first.gpus != gpus[:1]:
            yield f"{component.worker(worker)} does not have the GPUs of its bundles"
        claimed.update(position for position in own if position is not None)


def _amount_problems(bundles: BundleColumns, bundle_of: _BundleOf) -> Iterator[tuple[int, str]]:
    needed: dict[str, list[tuple[list[int], float]]] = defaultdict(list)
    for component, positions in bundle_of.items():
        asked = component.spec.resources
        for name, amount in {"CPU": asked.cpu, "memory": asked.memory, **asked.custom}.items():
            needed[name].append((positions if amount else [], amount))
    with_custom: dict[tuple[tuple[str, float], ...], list[int]] = defaultdict(list)
    for position in compress(count(), bundles.customs):
        with_custom[bundles.customs[position]].append(position)
    reserved: dict[str, list[tuple[list[int], float]]] = defaultdict(list)
    for custom, positions in with_custom.items():
        for name, amount in custom:
            reserved[name].append((positions, amount))
    built_in, nothing = {"CPU": bundles.cpus, "memory": bundles.memories}, [0.0] * len(bundles.hosts)
    # A job may have a thousand custom resources, so only one resource's columns exist at a time.
    for name in sorted({*reserved, *needed}):
        has, needs = list(built_in.get(name, nothing)), list(nothing)
        for column, amounts in ((has, reserved[name]), (needs, needed[name])):
            for positions, amount in amounts:
                for position in positions:
                    column[position] += amount
        for position, gap in enumerate(map(sub, has, needs) if has != needs else ()):
            if abs(gap) * STEPS > 0.5:
                yield position, f"reserves {has[position]:g} {name}, and its workers need {needs[position]:g}"
