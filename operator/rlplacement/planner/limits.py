"""Limits on the size of a job, which keep a short spec from making a plan that exhausts memory."""

import math
from collections.abc import Mapping

from rlplacement.api.fields import MAX_WORKERS
from rlplacement.api.spec import Component, PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.planner.inputs.pools import (
    final_targets,
    gpus_filled,
    pool_of,
    spread_required,
    worker_count,
)

# A plan lists, for each `perHostOf` worker, every worker of its target on the same host.
MAX_PEERS = 16 * MAX_WORKERS
# A plan lists a GPU once for each component that uses it.
MAX_GPUS = 4 * MAX_WORKERS
# The search counts each host's capacity for each distinct set of workers that must share a host.
MAX_UNIT_TYPES = 1_024


class TooManyUnitTypes(Exception):
    def __init__(self, count: int) -> None:
        super().__init__(
            f"the job's gpuRanges and constraints make {count:,} different sets of workers that must share a "
            f"host, which is more than the limit of {MAX_UNIT_TYPES:,}."
        )


def exceeded_limit(spec: PlacementSpec, hosts: Mapping[str, int], *, count_gpus: bool = True) -> str | None:
    """Describes the first limit that the job exceeds, if its components use this many `hosts`.

    A component that is not in `hosts` is taken to use the fewest hosts that the spec allows.
    """
    by_name, targets = {each.name: each for each in spec.components}, final_targets(spec)
    copies = {name: hosts.get(end) or _fewest_hosts(spec, by_name[end]) for name, end in targets.items()}
    workers = {name: worker_count(each) * copies.get(name, 1) for name, each in by_name.items()}
    gpus = {name: gpus_filled(each) * copies.get(name, 1) for name, each in by_name.items() if count_gpus}
    peers = {name: each.workers * workers.get(each.per_host_of or "", 0) for name, each in by_name.items()}
    for counts, noun, limit in (
        (workers, "workers", MAX_WORKERS),
        (gpus, "GPUs, counted once for each component that uses them,", MAX_GPUS),
        (peers, "pairs of a perHostOf worker and a peer on its host", MAX_PEERS),
    ):
        if (total := sum(counts.values())) > limit:
            name = max(counts, key=counts.__getitem__)
            where = f" on {counted(copies[name], 'host')} of {targets[name]}" if name in targets else ""
            return (
                f"{total:,} {noun} are more than the limit of {limit:,}; {name} has {counts[name]:,}{where}"
            )
    return None


def _fewest_hosts(spec: PlacementSpec, target: Component) -> int:
    if spec.strategy == "RayDefault":
        # This strategy ignores the spec's constraints, but gives each replica of a buffer its own host.
        return target.replicas if target.effective_role == "Buffer" else 1
    bounds = [target.replicas if spread_required(target) else 1]
    if cap := spec.max_workers_per_host:
        ends = final_targets(spec)
        taken = sum(each.workers for each in spec.components if ends.get(each.name) == target.name)
        bounds.append(math.ceil(worker_count(target) / max(1, cap - taken)))
    for pool in spec.pools:
        if pool.gpus_per_host and pool.name == pool_of(spec, target):
            bounds.append(math.ceil(gpus_filled(target) / pool.gpus_per_host))
    return max(bounds)
