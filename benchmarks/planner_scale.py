"""How planning grows from 10,000 to 100,000 GPUs: time, peak memory and the stored plan's size."""

import resource
import statistics
import sys
import tracemalloc
from bisect import bisect_left
from collections import Counter, defaultdict
from functools import partial
from itertools import accumulate

from benchmarks.planning.large_jobs import CLUSTERS, large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.api.plan_codec import encode_plan
from rlplacement.api.summary import domains_spanned
from rlplacement.planner import Refusal, plan

SMALL, LARGE = 10_000, 100_000
ROUNDS = 5
MIB = 2**20


def seconds_per_plan(calls):
    """The median CPU and wall seconds at each size.

    Sizes take turns, and a turn plans the same number of GPUs, so that noise falls on both alike.
    """
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for gpus, call in calls.items():
            turn = [timed(call)[:2] for _ in range(LARGE // gpus)]
            rounds[gpus].append([statistics.mean(column) for column in zip(*turn, strict=True)])
    return {
        gpus: [statistics.median(column) for column in zip(*own, strict=True)] for gpus, own in rounds.items()
    }


def traced(call):
    """The plan, and the most bytes that were allocated at once in making it."""
    tracemalloc.start()
    made = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if isinstance(made, Refusal):
        sys.exit(f"the job was refused: {made.reason}")
    return made, peak


def fewest_racks_of_a_better_plan(made, cluster):
    """Bounds the racks of any plan that is as good in what comes before racks in the order of the cost.

    The job is lots of 16 GPUs in one rack. A lot takes 4 whole hosts, or its replica spans one host more.
    """
    if made.optimal:
        return domains_spanned(made)["rack"]
    workers = [(each.name, worker) for each in made.components for worker in each.workers]
    extra_hosts = len({(name, worker.replica, worker.host) for name, worker in workers}) - len(workers) // 4
    whole_hosts = Counter(host.domains for host in cluster.hosts if host.gpus == 4)
    lots = accumulate(sorted((hosts // 4 for hosts in whole_hosts.values()), reverse=True))
    return max(made.fewest_domains["rack"], bisect_left(list(lots), len(workers) // 16 - extra_hosts) + 1)


def measure(kind):
    """For each size: the CPU seconds, peak bytes, stored bytes and share of racks above the bound."""
    calls = {gpus: partial(plan, large_job(gpus), large_cluster(gpus, kind)) for gpus in (SMALL, LARGE)}
    for gpus, (wall, cpu) in seconds_per_plan(calls).items():
        made, peak = traced(calls[gpus])
        stored, racks = len(encode_plan(made)), domains_spanned(made)["rack"]
        bound = fewest_racks_of_a_better_plan(made, calls[gpus].args[1])
        print(
            f"{kind}, {gpus:,} GPUs on {len(made.hosts):,} hosts in {len(made.groups):,} groups: "
            f"{cpu:.2f} s CPU ({wall:.2f} s wall), "
            f"peak {peak / MIB:.1f} MiB, stored {stored / 1024:.0f} KiB, "
            f"{racks} racks (at least {bound} in a plan as good, and {made.fewest_domains['rack']} in any)"
        )
        yield cpu, peak, stored, racks / bound - 1


def main() -> int:
    met = []
    for kind in CLUSTERS:
        small, large = measure(kind)
        met.append(meets("growth in time", large[0] / small[0], 12))
        met.append(meets("growth in peak memory", large[1] / small[1], 12))
        met.append(meets("stored plan, MiB", large[2] / MIB, 1))
        met.append(meets("% more racks than a plan as good needs", 100 * max(small[3], large[3]), 0.5))
    met.append(
        meets("peak of the whole process, GiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB, 1)
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
