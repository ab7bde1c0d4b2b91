"""How planning grows from 10,000 to 100,000 GPUs: time, peak memory and the stored plan's size."""

import resource
import sys
import tracemalloc
from functools import partial

from benchmarks.planning.large_jobs import CLUSTERS, large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.api.plan_codec import encode_plan
from rlplacement.api.summary import domains_spanned
from rlplacement.planner import plan
from rlplacement.planner.outcome import Refusal

SMALL, LARGE = 10_000, 100_000
MIB = 2**20


def measure(gpus, kind):
    """The CPU seconds, peak bytes and stored bytes of one plan."""
    call = partial(plan, large_job(gpus), large_cluster(gpus, kind))
    cpu, wall = min((each.cpu, each.wall) for each in (timed(call) for _ in range(3)))
    tracemalloc.start()
    made = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if isinstance(made, Refusal):
        sys.exit(f"{gpus:,} GPUs were refused: {made.reason}")
    stored = len(encode_plan(made))
    print(
        f"{kind}, {gpus:,} GPUs on {len(made.hosts):,} hosts in {len(made.groups):,} groups: "
        f"{cpu:.2f} s CPU ({wall:.2f} s wall), peak {peak / MIB:.1f} MiB, stored {stored / 1024:.0f} KiB, "
        f"{domains_spanned(made)['rack']} racks (lower bound {made.fewest_domains['rack']})"
    )
    return cpu, peak, stored


def main() -> int:
    met = []
    for kind in CLUSTERS:
        small, large = measure(SMALL, kind), measure(LARGE, kind)
        met.append(meets("growth in time", large[0] / small[0], 12))
        met.append(meets("growth in peak memory", large[1] / small[1], 12))
        met.append(meets("stored plan, MiB", large[2] / MIB, 1))
    met.append(
        meets("peak of the whole process, GiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB, 1)
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
