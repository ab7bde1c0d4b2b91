"""Checks whom each worker of a `near` or `perHostOf` component serves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

from rlplacement.planner.checker.columns import Part, differences, runs


def faults(parts: Mapping[str, Part]) -> Iterator[str]:
    for part in parts.values():
        if part.asked.per_host_of:
            yield from _per_host_faults(part, parts[part.asked.per_host_of])
        elif part.asked.near:
            yield from _sharing_faults(part, parts[part.asked.near.component])


def _sharing_faults(part: Part, target: Part) -> Iterator[str]:
    if not all(part.peers):
        yield f"{part.worker(part.peers.index(()))} has no peer in {target.name}"
        return
    loads = Counter(chain.from_iterable(part.peers)).values()
    least, most = min(loads, default=0) if len(loads) == len(target) else 0, max(loads, default=0)
    if most - least > 1:
        yield f"{part.name} is not shared out evenly: {least} to {most} for a worker of {target.name}"


def _per_host_faults(part: Part, target: Part) -> Iterator[str]:
    served = defaultdict(list)
    for position, host in enumerate(target.hosts):
        served[host].append(position)
    replicas = [set(run) for run in runs(part.hosts, part.asked.workers)]
    if sorted(chain.from_iterable(replicas)) != sorted(served) or len(replicas) != len(served):
        yield f"{part.name} does not have exactly one replica on each host of {target.name}"
        return
    for position in differences(
        [sorted(peers) for peers in part.peers], [served[host] for host in part.hosts]
    ):
        yield f"the peers of {part.worker(position)} are not the workers of {target.name} on its host"
