"""Checks that each worker of a `near` or `perHostOf` component has the right peers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

from rlplacement.planner.checker.columns import Columns, chunks


def problems(components: Mapping[str, Columns]) -> Iterator[str]:
    for component in components.values():
        if component.spec.per_host_of:
            yield from _per_host_problems(component, components[component.spec.per_host_of])
        elif component.spec.near:
            yield from _sharing_problems(component, components[component.spec.near.component])


def _sharing_problems(component: Columns, target: Columns) -> Iterator[str]:
    if not all(component.peers):
        yield f"{component.worker(component.peers.index(()))} has no peer in {target.name}"
        return
    loads = Counter(chain.from_iterable(component.peers)).values()
    least, most = min(loads, default=0) if len(loads) == len(target) else 0, max(loads, default=0)
    if most - least > 1:
        yield f"{component.name} is not shared out evenly: {least} to {most} for a worker of {target.name}"


def _per_host_problems(component: Columns, target: Columns) -> Iterator[str]:
    served = defaultdict(list)
    for position, host in enumerate(target.hosts):
        served[host].append(position)
    replicas = [set(chunk) for chunk in chunks(component.hosts, component.spec.workers)]
    if sorted(chain.from_iterable(replicas)) != sorted(served) or len(replicas) != len(served):
        yield f"{component.name} does not have exactly one replica on each host of {target.name}"
        return
    for position, (host, peers) in enumerate(zip(component.hosts, component.peers, strict=True)):
        if sorted(peers) != served[host]:
            worker = component.worker(position)
            yield f"the peers of {worker} are not the workers of {target.name} on its host"
