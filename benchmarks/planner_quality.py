"""The same seeded jobs under our planner, the exact oracle, real Kueue and real Ray, in one table."""

import argparse
import random
import statistics
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import ray

from benchmarks.planning import kueue, plot
from benchmarks.planning.measuring import meets, timed
from benchmarks.planning.native_ray import BY_RACK, PACK, NativeRay
from rlplacement.planner import Refusal, plan
from tests import isolated
from tests.clusters import component, grid, job
from tests.planning.cost import Cost, assignment_of, cost, packings, runs, spanned
from tests.planning.oracle import optimum
from tests.raylab import RayLab

CLUSTER = grid(blocks=2, racks=3, hosts=3, gpus=8)
OURS, ORACLE = "rlplacement", "CP-SAT oracle"
RAY_METHODS = {"Ray topology_strategy": BY_RACK, "Ray PACK": PACK}
BEST, VALID, SPLIT, NOT_PLACED = plot.OUTCOMES


class Result(NamedTuple):
    """Better results sort first."""

    unplaced: bool
    # Segments and replicas that span several domains where one is required.
    split: int
    cost: Cost | None
    seconds: float

    def outcome(self, best):
        return NOT_PLACED if self.unplaced else SPLIT if self.split else BEST if self.cost == best else VALID


def seeded_job(seed):
    draw = random.Random(seed)
    hosts = tuple(
        replace(host, gpus=8 if draw.random() < 0.5 else draw.randrange(8)) for host in CLUSTER.hosts
    )
    segments = [{"size": 4, "required": "host"}, {"size": 16, "required": "rack"}]
    replicas, workers = draw.randint(2, 8), draw.choice([4, 6, 8, 12])
    spec = job(
        component("train", workers=draw.choice([16, 32, 48]), gpu=1, segments=segments),
        component("rollout", replicas=replicas, workers=workers, gpu=1, topology={"required": "rack"}),
    )
    return spec, replace(CLUSTER, hosts=hosts)


def feasible_jobs():
    for spec, cluster in map(seeded_job, count()):
        load = sum(each.replicas * each.workers for each in spec.components) / sum(
            host.gpus for host in cluster.hosts
        )
        if 0.35 <= load <= 0.9 and (exact := timed(partial(optimum, spec, cluster))).result:
            yield spec, cluster, Result(False, 0, exact.result, exact.wall)


def judged(spec, assignment, seconds):
    if assignment is None:
        return Result(True, 0, None, seconds)
    split = sum(
        spanned(CLUSTER.levels, run, constraint.required) > 1
        for each in spec.components
        for constraint, size in packings(each)
        for run in runs(assignment[each.name], size)
    )
    return Result(False, split, cost(spec, CLUSTER.levels, assignment, {}), seconds)


def compare(jobs):
    results = defaultdict(list)
    for spec, cluster, exact in jobs:
        wall, _, made = timed(partial(plan, spec, cluster))
        results[OURS].append(judged(spec, None if isinstance(made, Refusal) else assignment_of(made), wall))
        results[ORACLE].append(exact)
    results |= on_kueue(jobs)
    for row in on_ray(jobs):
        for method, result in row.items():
            results[method].append(result)
    return results


def on_kueue(jobs):
    forms = [
        {form: judged(spec, *each) for form, each in kueue.place(spec, cluster).items()}
        for spec, cluster, _ in jobs
    ]

    def merit(form):
        outcomes = Counter(
            own[form].outcome(exact.cost) for own, (*_, exact) in zip(forms, jobs, strict=True)
        )
        return -outcomes[NOT_PLACED], outcomes[BEST]

    fixed = max(kueue.FORMS, key=merit)
    print(f"Kueue's best fixed form is: {fixed}.")
    return {
        "Kueue, best form for each job": [min(own.values()) for own in forms],
        "Kueue, best fixed form": [own[fixed] for own in forms],
    }


def on_ray(jobs):
    """For each job, the best result of each of Ray's methods."""
    with RayLab() as lab:
        native = NativeRay(lab, CLUSTER)
        with ray.init(address=lab.address, logging_level="ERROR"):
            for spec, cluster, _ in jobs:
                with native.occupied(cluster):
                    yield {
                        method: min(judged(spec, *each) for each in native.attempts(spec, cluster, options))
                        for method, options in RAY_METHODS.items()
                    }


def print_table(jobs, results, counts):
    common = [index for index in range(len(jobs)) if not any(own[index].unplaced for own in results.values())]
    replicas = sum(each.replicas for index in common for each in jobs[index][0].components)
    print("| Method | Jobs placed | At the optimum | Split groups ", end="")
    print("| Racks per replica | Racks per job | Hosts per job | Median time |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for method, own in results.items():
        costs = [own[index].cost for index in common]
        cells = [
            method,
            len(jobs) - counts[method][NOT_PLACED],
            counts[method][BEST],
            sum(each.split for each in own),
            f"{sum(each.replica_domains[-2] for each in costs) / replicas:.2f}",
            *(f"{statistics.mean(each.job_domains[depth] for each in costs):.1f}" for depth in (-2, -1)),
            f"{statistics.median(each.seconds for each in own) * 1000:.0f} ms",
        ]
        print(f"| {' | '.join(map(str, cells))} |")
    print(f"Racks and hosts are means over the {len(common)} of {len(jobs)} jobs that every method placed.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30, help="the number of feasible jobs")
    parser.add_argument("--plot", action="append", default=[], help="draw the outcomes into this file")
    arguments = parser.parse_args()
    if isolated.has_default_route():
        return isolated.run([sys.executable, "-m", __spec__.name, *sys.argv[1:]])
    jobs = list(islice(feasible_jobs(), arguments.jobs))
    results = compare(jobs)
    counts = {
        method: Counter(each.outcome(exact.cost) for each, exact in zip(own, results[ORACLE], strict=True))
        for method, own in results.items()
    }
    print_table(jobs, results, counts)
    for path in arguments.plot:
        plot.draw(counts, path)
    return int(not meets("% of our plans not at the optimum", 100 - 100 * counts[OURS][BEST] / len(jobs), 1))


if __name__ == "__main__":
    sys.exit(main())
