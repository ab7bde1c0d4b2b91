"""Checks that bundles are cut into groups as the layout says."""

from collections import Counter
from collections.abc import Iterator, Mapping

from rlplacement.api.plan import Plan
from rlplacement.api.spec import Layout
from rlplacement.planner.checker.columns import Part, runs


def faults(layout: Layout, plan: Plan, parts: Mapping[str, Part], replanned: bool) -> Iterator[str]:
    for group in plan.groups:
        if not group.bundles:
            yield f"group {group.key} has no bundles"
    if layout == "PerReplica":
        yield from _per_replica_faults(plan, parts)
    elif layout == "PerHost":
        yield from _per_host_faults(plan, parts, replanned)
    elif len(plan.groups) != 1:
        yield f"the layout is Single, and there are {len(plan.groups)} groups"


def _per_host_faults(plan: Plan, parts: Mapping[str, Part], replanned: bool) -> Iterator[str]:
    for group in plan.groups:
        if len({bundle.host for bundle in group.bundles}) > 1:
            yield f"the layout is PerHost, and group {group.key} spans several hosts"
    if replanned:
        # Ranks that move may land beside a healthy group, which must not change.
        return
    for part in parts.values():
        shares = set(zip(part.replicas, part.hosts, part.groups, strict=True))
        if len(shares) > len({share[:2] for share in shares}):
            yield f"the layout is PerHost, and a replica of {part.name} has several groups on one host"


def _per_replica_faults(plan: Plan, parts: Mapping[str, Part]) -> Iterator[str]:
    # Each replica as its component, the position of its first worker, and its group.
    replicas: list[tuple[Part, int, int]] = []
    for part in parts.values():
        size = part.asked.workers
        for replica, run in enumerate(runs(part.groups, size)):
            if run.count(run[0]) < size:
                yield f"the layout is PerReplica, and {part.name} replica {replica} is in several groups"
            replicas.append((part, replica * size, run[0]))
    sizes = Counter(group for _, _, group in replicas)
    for group, count in _unconnected([each for each in replicas if sizes[each[2]] > 1]).items():
        if count > 1:
            key = plan.groups[group].key
            yield f"the layout is PerReplica, and group {key} joins replicas that do not overlap"


def _unconnected(replicas: list[tuple[Part, int, int]]) -> Counter[int]:
    """For each group, how many sets its replicas fall into when joined by the GPUs that they share."""
    leader = list(range(len(replicas)))

    def find(replica: int) -> int:
        while leader[replica] != replica:
            leader[replica] = leader[leader[replica]]
            replica = leader[replica]
        return replica

    first_user: dict[tuple[int, int], int] = {}
    for replica, (part, start, _) in enumerate(replicas):
        workers = range(start, start + part.asked.workers)
        devices = [(part.hosts[worker], gpu) for worker in workers for gpu in part.gpus[worker]]
        for other in {first_user.setdefault(device, replica) for device in devices}:
            leader[find(other)] = find(replica)
    return Counter(group for _, group in {(find(at), each[2]) for at, each in enumerate(replicas)})
