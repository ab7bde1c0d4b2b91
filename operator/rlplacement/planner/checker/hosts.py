"""Checks that each host may be used, and has the resources for what the plan puts on it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.planner.checker.bundles import reserved
from rlplacement.planner.checker.columns import STEPS, Columns, flattened, repeated, where
from rlplacement.planner.outcome import Previous
from rlplacement.topology.inventory import Host


def problems(spec: PlacementSpec, hosts: Sequence[Host], components: Mapping[str, Columns]) -> Iterator[str]:
    loads = {
        each: np.bincount(each.hosts[each.hosts >= 0], minlength=len(hosts)) for each in components.values()
    }
    workers = np.sum(list(loads.values()), axis=0)
    for at in where(workers == 0):
        yield f"host {hosts[at].name} is listed, and runs no worker"
    for head in () if spec.use_head else [host for host in hosts if host.head]:
        yield f"host {head.name} is the head, and useHead is not set"
    if (most := spec.max_workers_per_host) and spec.strategy != "RayDefault":
        for at in where(workers > most):
            yield f"host {hosts[at].name} runs {workers[at]} workers, and maxWorkersPerHost allows {most}"
    for component, load in loads.items():
        if selector := component.spec.node_selector:
            for at in where(load > 0):
                if not selector.matches(hosts[at].labels):
                    yield f"host {hosts[at].name} does not match the nodeSelector of {component.name}"


def capacity_problems(plan: Plan, hosts: Sequence[Host], previous: Previous | None) -> Iterator[str]:
    positions = np.asarray(plan.bundles.column("host").numbers)
    bundles, gpus = flattened(plan.bundles.column("gpus"))
    on, free = positions[bundles], _free(hosts, "GPU")
    if ((taken := np.bincount(on, minlength=len(hosts))) > free).any():
        yield from _shortages(hosts, "GPU", taken)
    for device in repeated(on * (stride := int(abs(gpus).max(initial=0)) + 1) + abs(gpus)):
        yield f"a GPU of host {hosts[device // stride].name} is in two bundles"
    if unknown := where((gpus < 0) | (gpus >= free[on])):
        old = previous.plan if previous else None
        kept = {(old.hosts[each.host].name, gpu) for each in old.bundles for gpu in each.gpus} if old else ()
        for host, gpu in ((hosts[on[at]], int(gpus[at])) for at in unknown):
            if (host.name, gpu) not in kept:
                yield f"host {host.name} has {host.gpus} free GPUs, so none has the number {gpu}"
    for name, amounts in reserved(plan, set()):
        yield from _shortages(hosts, name, np.bincount(positions, amounts, len(hosts)))


def unreserved_problems(hosts: Sequence[Host], components: Mapping[str, Columns]) -> Iterator[str]:
    """Checks the hosts of buffers under RayDefault, where there are no bundles to check."""
    needs: dict[str, np.ndarray] = {}
    for component in (each for each in components.values() if each.planned.role == "Buffer"):
        workers = np.bincount(component.hosts, minlength=len(hosts))
        replicas = component.hosts.reshape(-1, component.spec.workers).tolist()
        if sum(len(set(own)) for own in replicas) > np.count_nonzero(workers):
            yield f"the replicas of {component.name} do not have a host each"
        asked = component.spec.resources
        built_in = {"GPU": asked.gpu, "CPU": asked.cpu, "memory": asked.memory}
        for name, amount in {**built_in, **asked.custom}.items():
            needs[name] = needs.get(name, 0) + workers * float(amount)
    for name, amounts in needs.items():
        yield from _shortages(hosts, name, amounts)


def _free(hosts: Sequence[Host], name: str) -> np.ndarray:
    if name in ("GPU", "CPU"):
        return np.array(
            [host.gpus for host in hosts] if name == "GPU" else [host.cpu for host in hosts], float
        )
    return np.array([host.memory if name == "memory" else host.custom.get(name, 0) for host in hosts], float)


def _shortages(hosts: Sequence[Host], name: str, taken: np.ndarray) -> Iterator[str]:
    if taken.any():
        free = _free(hosts, name)
        # Half of Ray's smallest amount absorbs the error of adding floats.
        for at in where((taken > 0) & ((taken - free) * STEPS > 0.5)):
            yield f"host {hosts[at].name} has {free[at]:g} {name} free, and the plan takes {taken[at]:g}"
