"""Plans on pods of several shapes: small jobs against the oracle, and large ones that are known to fit."""

import argparse
import sys
from itertools import product

from benchmarks.planning.measuring import meets, timed
from rlplacement.planner import Refusal
from tests.planning.pods import FEATURES, planted, small
from tests.planning.verdicts import OPTIMAL, REFUSED, WORSE, tally, verdict


def judge(seed):
    case = small(seed)
    return verdict(case.spec, case.plan(explain=True).outcome, case.optimum())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=200, help="how many small jobs")
    parser.add_argument("--nodes", type=int, nargs="*", default=[100, 1000, 5000])
    arguments, refused = parser.parse_args(), 0
    counts, short = tally(judge, range(2000, 2000 + arguments.small))
    print(f"Small jobs: {dict(counts)}; short: {short}")
    print("| Nodes | Placed | Most CPU |\n|--:|--:|--:|")
    for nodes in arguments.nodes:
        cases = product((100, 101), FEATURES, [nodes], (0.9, 0.97))
        runs = [
            (run.cpu, isinstance(run.result.outcome, Refusal))
            for each in cases
            for run in [timed(planted(*each).plan)]
        ]
        refused += (missed := sum(is_refused for _, is_refused in runs))
        print(f"| {nodes:,} | {len(runs) - missed} of {len(runs)} | {max(runs)[0]:.1f} s |", flush=True)
    met = [
        meets("jobs that fit and are refused", refused + counts[REFUSED], 0),
        meets(
            "the share of small plans above the optimum",
            counts[WORSE] / max(1, counts[OPTIMAL] + counts[WORSE]),
            0.01,
        ),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
