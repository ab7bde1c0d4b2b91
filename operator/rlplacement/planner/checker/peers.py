"""Checks that each worker of a `near` or `perHostOf` component has the right peers."""

from collections.abc import Iterator, Mapping

import numpy as np

from rlplacement.planner.checker.columns import Columns, repeated, uneven_runs, where


def problems(components: Mapping[str, Columns]) -> Iterator[str]:
    for component in components.values():
        if component.spec.per_host_of:
            yield from _per_host_problems(component, components[component.spec.per_host_of])
        elif component.spec.near:
            yield from _sharing_problems(component, components[component.spec.near.component])


def _sharing_problems(component: Columns, target: Columns) -> Iterator[str]:
    workers, peers = component.peers
    if alone := where(np.bincount(workers, minlength=len(component)) == 0):
        yield f"{component.worker(alone[0])} has no peer in {target.name}"
    elif np.ptp(loads := np.bincount(peers, minlength=len(target))) > 1:
        shares = f"{loads.min()} to {loads.max()} for a worker of {target.name}"
        yield f"{component.name} is not shared out evenly: {shares}"


def _per_host_problems(component: Columns, target: Columns) -> Iterator[str]:
    served, size = np.bincount(target.hosts), component.spec.workers
    if uneven_runs(component.hosts, size) or sorted(component.hosts[::size].tolist()) != where(served > 0):
        yield f"{component.name} does not have exactly one replica on each host of {target.name}"
        return
    workers, peers = component.peers
    is_wrong = np.bincount(workers, minlength=len(component)) != served[component.hosts]
    is_wrong[workers[component.hosts[workers] != target.hosts[peers]]] = True
    is_wrong[[pair // len(target) for pair in repeated(workers * len(target) + peers)]] = True
    for at in where(is_wrong):
        yield f"the peers of {component.worker(at)} are not the workers of {target.name} on its host"
