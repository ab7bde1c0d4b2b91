"""Checks that the bundles reserve exactly what their workers need, where those workers are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import add, sub

from rlplacement.api.plan import Bundle, Plan
from rlplacement.planner.checker.columns import STEPS, Part, differences


def faults(plan: Plan, parts: Mapping[str, Part]) -> Iterator[str]:
    bundles = [bundle for group in plan.groups for bundle in group.bundles]
    starts = list(accumulate((len(group.bundles) for group in plan.groups), initial=0))
    # Each worker's bundle, as a position in `bundles`.
    held = {
        part: list(map(add, map(starts.__getitem__, part.groups), part.bundle_indices))
        for part in parts.values()
    }
    yield from _location_faults(plan, bundles, held)
    for position, problem in _amount_faults(bundles, held):
        group = next(group for group, start in enumerate(starts) if start > position) - 1
        yield f"bundle {position - starts[group]} of group {plan.groups[group].key} {problem}"


def _location_faults(plan: Plan, bundles: Sequence[Bundle], held: Mapping[Part, list[int]]) -> Iterator[str]:
    hosts, gpus = [bundle.host for bundle in bundles], [bundle.gpus for bundle in bundles]
    split: list[tuple[Part, int]] = []
    on_gpus: list[int] = []
    for part, positions in held.items():
        for worker in differences(part.hosts, list(map(hosts.__getitem__, positions))):
            yield f"{part.worker(worker)} is not on the host of its bundle"
        if part.asked.resources.gpu:
            on_gpus += positions
            split += [(part, each) for each in differences(part.gpus, list(map(gpus.__getitem__, positions)))]
    claimed = set(on_gpus)
    if len(claimed) < len(on_gpus) and any(len(gpus[at]) > 1 for at, n in Counter(on_gpus).items() if n > 1):
        yield "workers share a bundle of several GPUs, so Ray could not be told which one each takes"
    if split:
        yield from _split_worker_faults(plan, split, claimed)
    used = claimed.union(*(positions for part, positions in held.items() if not part.asked.resources.gpu))
    if len(used) < len(bundles) or len(claimed) < len(bundles) - gpus.count(()):
        yield "a bundle reserves what no worker uses"


def _split_worker_faults(plan: Plan, split: Sequence[tuple[Part, int]], claimed: set[int]) -> Iterator[str]:
    """Checks workers that have a bundle for each GPU, and adds those bundles to `claimed`."""
    flat = ((group, each) for group, (_, bundles) in enumerate(plan.groups) for each in bundles)
    single = {(group, each.host, each.gpus): position for position, (group, each) in enumerate(flat)}
    for part, worker in split:
        group, gpus = part.groups[worker], part.gpus[worker]
        own = [single.get((group, part.hosts[worker], (gpu,))) for gpu in gpus]
        if None in own or plan.groups[group].bundles[part.bundle_indices[worker]].gpus != gpus[:1]:
            yield f"{part.worker(worker)} does not have the GPUs of its bundles"
        claimed.update(position for position in own if position is not None)


def _amount_faults(bundles: Sequence[Bundle], held: Mapping[Part, list[int]]) -> Iterator[tuple[int, str]]:
    reserved: dict[str, list[float]] = defaultdict(lambda: [0] * len(bundles))
    reserved["CPU"] = [bundle.cpu for bundle in bundles]
    reserved["memory"] = [bundle.memory for bundle in bundles]
    for position, bundle in enumerate(bundles):
        for name, amount in bundle.custom:
            reserved[name][position] += amount
    needed: dict[str, list[float]] = defaultdict(lambda: [0] * len(bundles))
    for part, positions in held.items():
        asked = part.asked.resources
        for name, amount in {"CPU": asked.cpu, "memory": asked.memory, **asked.custom}.items():
            column = needed[name]
            for position in positions if amount else ():
                column[position] += amount
    for name in sorted({*reserved, *needed}):
        has, needs = reserved[name], needed[name]
        for position, gap in enumerate(map(sub, has, needs) if has != needs else ()):
            if abs(gap) * STEPS > 0.5:
                yield position, f"reserves {has[position]:g} {name}, and its workers need {needs[position]:g}"
