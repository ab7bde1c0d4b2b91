"""Our planner against Kueue's own code, on full clusters and on large ones: jobs placed, racks and CPU."""

import argparse
import statistics
import sys
from collections import Counter
from functools import partial
from typing import NamedTuple

from benchmarks.planning import kueue
from benchmarks.planning.large_jobs import CLUSTERS, large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.api.summary import domains_spanned
from rlplacement.planner import Refusal, plan
from tests.planning.tight import FILLS, tight_case

# Kueue has no way to say the other features.
FEATURES = ("sizes", "nested", "mixed hosts")
HOSTS = (50, 200, 1_000, 5_000)
ROUNDS = 3
# By the large job's GPUs, the most of Kueue's CPU time that a plan may take.
TARGETS = {10_000: 1, 100_000: 0.5}


class Result(NamedTuple):
    """Better results sort first."""

    unplaced: bool
    racks: int
    seconds: float


def ours(spec, cluster):
    _, cpu, made = timed(partial(plan, spec, cluster, explain=False))
    return (
        Result(True, 0, cpu)
        if isinstance(made, Refusal)
        else Result(False, domains_spanned(made)["rack"], cpu)
    )


def by_form(spec, cluster, forms=kueue.FORMS):
    return {
        form: Result(not hosts, len({h.domains for own in (hosts or {}).values() for h in own}), seconds)
        for form, (hosts, seconds) in kueue.place(spec, cluster, forms).items()
    }


def full_clusters(seeds):
    cases = [
        (fill, tight_case(seed, feature, hosts, fill, even=(seed + at) % 2 == 0))
        for fill in FILLS
        for feature in FEATURES
        for at, hosts in enumerate(HOSTS)
        for seed in range(seeds)
    ]
    forms = [by_form(case.spec, case.cluster) for _, case in cases]
    fixed = min(
        kueue.FORMS, key=lambda form: [sum(each) for each in zip(*(own[form] for own in forms), strict=True)]
    )
    methods = {
        "rlplacement": [ours(case.spec, case.cluster) for _, case in cases],
        "Kueue, best form for each job": [min(own.values()) for own in forms],
        "Kueue, best fixed form": [own[fixed] for own in forms],
    }
    common = [at for at in range(len(cases)) if not any(own[at].unplaced for own in methods.values())]
    print(
        f"| Of {len(cases) // len(FILLS)} jobs at each fill | {' | '.join(f'{fill:.0%}' for fill in FILLS)} ",
        end="",
    )
    print(f"| Racks | Median CPU | Most CPU |\n|---|{'--:|' * (len(FILLS) + 3)}")
    for method, own in methods.items():
        placed = Counter(fill for (fill, _), each in zip(cases, own, strict=True) if not each.unplaced)
        seconds = [each.seconds * 1000 for each in own]
        cells = [*(placed[fill] for fill in FILLS), f"{sum(own[at].racks for at in common):,}"]
        cells += [f"{statistics.median(seconds):,.0f} ms", f"{max(seconds):,.0f} ms"]
        print(f"| {method} | {' | '.join(map(str, cells))} |")
    mine, theirs, _ = methods.values()
    wins = sum(other[:2] < own[:2] for own, other in zip(mine, theirs, strict=True))
    print(f"Racks are summed over the {len(common)} jobs that all placed. The fixed form is: {fixed}.")
    print(f"In its best form, Kueue did better on {wins} jobs.\n")


def large_clusters():
    ratios = {gpus: [] for gpus in TARGETS}
    print("| GPUs | Cluster | Racks | Kueue's racks | CPU | Kueue's CPU | Ratio | Kueue's best form |")
    print("|--:|---|--:|--:|--:|--:|--:|---|")
    for gpus in TARGETS:
        for kind in CLUSTERS:
            spec, cluster = large_job(gpus), large_cluster(gpus, kind)
            results = by_form(spec, cluster)
            form = min(results, key=results.get)
            rounds = [(ours(spec, cluster), by_form(spec, cluster, [form])[form]) for _ in range(ROUNDS)]
            mine, theirs = (statistics.median_low(own) for own in zip(*rounds, strict=True))
            ratio = mine.seconds / theirs.seconds
            cells = [
                f"{gpus:,}",
                kind,
                f"{mine.racks:,}",
                "refused" if theirs.unplaced else f"{theirs.racks:,}",
            ]
            print(
                f"| {' | '.join(cells)} | {mine.seconds:.2f} s | {theirs.seconds:.2f} s "
                f"| {ratio:.2f} | {form} |"
            )
            ratios[gpus].append(ratio)
    met = [meets(f"our CPU time against Kueue's at {n:,} GPUs", max(ratios[n]), TARGETS[n]) for n in TARGETS]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="the jobs for each fill, feature and size")
    if seeds := parser.parse_args().seeds:
        full_clusters(seeds)
    return int(not large_clusters())


if __name__ == "__main__":
    sys.exit(main())
