"""The CPU time and peak memory of planning jobs at the limits on size, each in a process of its own."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.planning.large_jobs import large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.api.fields import MAX_WORKERS
from rlplacement.planner import Refusal, plan
from tests.clusters import component, grid, host, inventory, job


def _racks():
    return grid(blocks=8, racks=16, hosts=18)


def _one_huge_host():
    return inventory(host("huge", gpus=10**9, cpu=10**6))


_SMALL = {"cpu": 0.0005}
CASES = {
    "262,144 workers with a GPU each": lambda: (large_job(MAX_WORKERS), large_cluster(MAX_WORKERS, "gaps")),
    "262,144 replicas with 4 GPUs each": lambda: (
        job(component("train", replicas=MAX_WORKERS, gpu=4)),
        _one_huge_host(),
    ),
    "262,144 replicas with a preferred spread": lambda: (
        job(component("env", replicas=MAX_WORKERS, spread={"preferred": "host"}, **_SMALL)),
        _racks(),
    ),
    "262,143 workers near one peer": lambda: (
        job(
            component("train", gpu=1),
            component(
                "env", replicas=MAX_WORKERS - 1, near={"component": "train", "preferred": "host"}, **_SMALL
            ),
        ),
        grid(racks=2, hosts=2),
    ),
    "262,128 perHostOf workers with 16 peers each": lambda: (
        job(
            component("train", workers=16, gpu=1),
            component("buffer", perHostOf="train", workers=MAX_WORKERS - 16, **_SMALL),
        ),
        _one_huge_host(),
    ),
}


def measure(name):
    """Returns whether the job was refused, the CPU seconds, and the process's peak memory in MiB."""
    _, cpu, outcome = timed(partial(plan, *CASES[name]()))
    return isinstance(outcome, Refusal), cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> int:
    peaks = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, (refused, cpu, peak) in zip(CASES, pool.map(measure, CASES), strict=True):
            print(f"{name}: {'refused' if refused else 'planned'} in {cpu:.1f} s CPU, peak {peak:.0f} MiB")
            peaks.append(peak)
    return int(not meets("the highest peak, GiB", max(peaks) / 1024, 1))


if __name__ == "__main__":
    sys.exit(main())
