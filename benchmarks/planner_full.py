"""Jobs that are known to fit, on clusters with little or nothing to spare: how many the planner places."""

import argparse
import statistics
import sys
from collections import defaultdict
from functools import partial

from benchmarks.planning.measuring import meets, timed
from rlplacement.api.summary import domains_spanned
from rlplacement.planner import Refusal, plan
from tests.planning.cost import spanned
from tests.planning.tight import FEATURES, FILLS, tight_cases

HOSTS = (50, 200, 1_000, 2_000, 5_000)


def judge(name, case):
    """Returns whether the job is placed, and the CPU time. It stops at a claim that the known plan belies."""
    _, cpu, outcome = timed(partial(plan, case.spec, case.cluster))
    if isinstance(outcome, Refusal):
        assert not outcome.proved, f"{name} is called impossible"
        print(f"refused: {name}", flush=True)
        return False, cpu
    known = [host for own in case.assignment.values() for host in own]
    for level, used in domains_spanned(outcome).items():
        least = min(used, spanned(case.cluster.levels, known, level))
        assert outcome.fewest_domains[level] <= least, f"{name} has an untrue bound on its {level}s"
    return True, cpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1_000, help="the first seed")
    parser.add_argument("--jobs", type=int, default=420)
    arguments, results = parser.parse_args(), defaultdict(list)
    for name, case in tight_cases(range(arguments.first, arguments.first + arguments.jobs), HOSTS):
        results[name[1], name[3]].append(judge(name, case))
    print(f"| Feature | {' | '.join(f'Placed at {fill:.0%}' for fill in FILLS)} | Median CPU | Most CPU |")
    print(f"|---|{'--:|' * (len(FILLS) + 2)}")
    for feature in FEATURES:
        rows = [results[feature, fill] for fill in FILLS]
        cells = [f"{sum(placed for placed, _ in own)} of {len(own)}" for own in rows]
        seconds = [cpu for own in rows for _, cpu in own]
        print(
            f"| {feature} | {' | '.join(cells)} | {statistics.median(seconds):.2f} s | {max(seconds):.1f} s |"
        )
    roomy, full = (
        [not placed for (_, fill), own in results.items() if (fill == 1) == is_full for placed, _ in own]
        for is_full in (False, True)
    )
    met = [
        meets("refused at up to 97%", sum(roomy), 0),
        meets("% refused at 100%", 100 * statistics.mean(full), 10),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
