"""Checks that each host may be used, and has the resources for what the plan puts on it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, compress, count
from operator import attrgetter, gt

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker.columns import STEPS, BundleColumns, Columns, chunks
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host


def problems(spec: PlacementSpec, hosts: Sequence[Host], components: Mapping[str, Columns]) -> Iterator[str]:
    columns = [component.hosts for component in components.values()]
    most = spec.max_workers_per_host if spec.strategy != "RayDefault" else None
    used, workers = set().union(*columns), Counter(chain.from_iterable(columns) if most else ())
    for position, host in enumerate(hosts):
        if position not in used:
            yield f"host {host.name} is listed, and runs no worker"
        elif host.head and not spec.use_head:
            yield f"host {host.name} is the head, and useHead is not set"
        elif most and workers[position] > most:
            yield f"host {host.name} runs {workers[position]} workers, and maxWorkersPerHost allows {most}"
    for component in components.values():
        if selector := component.spec.node_selector:
            for position in sorted(set(component.hosts) - {None}):
                if not selector.matches(hosts[position].labels):
                    yield f"host {hosts[position].name} does not match the nodeSelector of {component.name}"


def capacity_problems(
    bundles: BundleColumns, hosts: Sequence[Host], previous: Previous | None
) -> Iterator[str]:
    yield from _gpu_problems(bundles, hosts, previous)
    for name, amounts, field in (("CPU", bundles.cpus, "cpu"), ("memory", bundles.memories, "memory")):
        if any(amounts):
            taken: list[float] = [0] * len(hosts)
            for position, amount in zip(bundles.hosts, amounts, strict=True):
                taken[position] += amount
            for position in compress(count(), map(gt, taken, map(attrgetter(field), hosts))):
                yield from _shortages(hosts[position], {name: taken[position]})
    customs: dict[tuple[int, str], float] = defaultdict(float)
    for at in compress(count(), bundles.customs):
        for name, amount in bundles.customs[at]:
            customs[bundles.hosts[at], name] += amount
    for (position, name), amount in customs.items():
        yield from _shortages(hosts[position], {name: amount})


def _gpu_problems(bundles: BundleColumns, hosts: Sequence[Host], previous: Previous | None) -> Iterator[str]:
    taken: list[list[int]] = [[] for _ in hosts]
    for position, gpus in zip(bundles.hosts, bundles.gpus, strict=True):
        taken[position] += gpus
    kept = _gpus_held(previous.plan) if previous else set()
    # Nearly every host gives out its GPUs from 0 up, which leaves only their number to check.
    from_zero = cache(lambda length: list(range(length)))
    for host, numbers in zip(hosts, taken, strict=True):
        if len(numbers) > host.gpus:
            yield from _shortages(host, {"GPU": len(numbers)})
        elif numbers == from_zero(len(numbers)):
            continue
        if len(set(numbers)) < len(numbers):
            yield f"a GPU of host {host.name} is in two bundles"
        for gpu in numbers:
            if not 0 <= gpu < host.gpus and (host.name, gpu) not in kept:
                yield f"host {host.name} has {host.gpus} free GPUs, so none has the number {gpu}"


def unreserved_problems(hosts: Sequence[Host], components: Mapping[str, Columns]) -> Iterator[str]:
    """Checks the hosts of buffers under RayDefault, where there are no bundles to check."""
    needs: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for component in components.values():
        if component.planned.role != "Buffer":
            continue
        replicas = [set(chunk) for chunk in chunks(component.hosts, component.spec.workers)]
        if sum(map(len, replicas)) > len(set(component.hosts)):
            yield f"the replicas of {component.name} do not have a host each"
        asked = component.spec.resources
        amounts = {"GPU": asked.gpu, "CPU": asked.cpu, "memory": asked.memory, **asked.custom}
        for name, amount in amounts.items():
            for position in component.hosts:
                needs[position][name] += amount
    for position, need in needs.items():
        yield from _shortages(hosts[position], need)


def _shortages(host: Host, needs: Mapping[str, float]) -> Iterator[str]:
    free = {**host.custom, "GPU": host.gpus, "CPU": host.cpu, "memory": host.memory}
    for name, amount in needs.items():
        # Half of Ray's smallest amount absorbs the error of adding floats.
        if (amount - free.get(name, 0)) * STEPS > 0.5:
            yield f"host {host.name} has {free.get(name, 0):g} {name} free, and the plan takes {amount:g}"


def _gpus_held(plan: Plan) -> set[tuple[str, int]]:
    bundles = chain.from_iterable(group.bundles for group in plan.groups)
    return {(plan.hosts[bundle.host].name, gpu) for bundle in bundles for gpu in bundle.gpus}
