"""The planner against the exact oracle on varied, fragmented clusters: `[SEEDS]`, by default 300."""

import statistics
import sys
from functools import partial

from benchmarks.planning.measuring import meets, timed
from rlplacement.planner import Refusal, plan
from tests.planning.cases import fragmented
from tests.planning.oracle import optimum
from tests.planning.verdicts import IMPOSSIBLE, OPTIMAL, REFUSED, WORSE, tally, verdict

# Apart from the seeds of the tests.
FIRST_SEED = 100_000


def main() -> int:
    seeds = range(FIRST_SEED, FIRST_SEED + int(sys.argv[1] if sys.argv[1:] else 300))
    seconds, claims = [], []

    def judge(seed):
        spec, cluster = fragmented(seed)
        _, cpu, outcome = timed(partial(plan, spec, cluster))
        seconds.append(cpu)
        claims.append(outcome.proved if isinstance(outcome, Refusal) else outcome.optimal)
        return verdict(spec, outcome, optimum(spec, cluster))

    counts, short = tally(judge, seeds)
    feasible = len(seeds) - counts[IMPOSSIBLE]
    print(f"{len(seeds)} jobs, {feasible} feasible, {counts[OPTIMAL]} at the optimum")
    print(f"seeds that fall short: {short or 'none'}")
    print(f"`optimal` or `proved` claimed for {sum(claims)}, and never wrongly")
    print(f"CPU time: median {statistics.median(seconds):.3f} s, most {max(seconds):.2f} s")
    met = (
        meets("feasible jobs refused", counts[REFUSED], 0),
        meets("% not optimal", 100 * counts[WORSE] / feasible, 1),
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
