"""The CPU time of repairs on a full cluster, against a fresh plan, and the engines that they keep."""

import argparse
import random
import sys
from functools import partial

from benchmarks.planning.large_jobs import large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.api.replicas import replicas_of
from rlplacement.planner import Previous, plan
from tests.clusters import grid, inventory, without


def full_cluster(gpus):
    """The large job with half of its engines as surplus, and the fewest NVL72 racks that hold it."""
    spec = large_job(gpus)
    train, rollout = spec.components
    spec = spec.model_copy(
        update={"components": (train, rollout.model_copy(update={"min_replicas": rollout.replicas // 2}))}
    )
    racks = train.workers // 64 - (-rollout.replicas // 4)
    return spec, inventory(*grid(blocks=-(-racks // 16), racks=16, hosts=18, cpu=140).hosts[: racks * 18])


def losses(made):
    trainer = made.hosts[made.components[0].workers[0].host]
    return {
        "A trainer's rack": {host.name for host in made.hosts if host.domains == trainer.domains},
        "1% of the hosts": {
            host.name for host in random.Random(0).sample(made.hosts, len(made.hosts) // 100)
        },
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[10_000, 100_000])
    print("| GPUs | Lost | Engines left | CPU | A fresh plan |\n|--:|---|--:|--:|--:|")
    ratios = []
    for gpus in parser.parse_args().gpus:
        spec, cluster = full_cluster(gpus)
        _, fresh, made = timed(partial(plan, spec, cluster))
        for name, lost in losses(made).items():
            hit = (
                g.key for g in made.groups if any(made.hosts[each.host].name in lost for each in g.bundles)
            )
            previous = Previous(made, frozenset(hit), repair=True)
            _, cpu, repaired = timed(partial(plan, spec, without(cluster, *lost), previous))
            engines = f"{len(replicas_of(repaired.components[1])):,} of {spec.components[1].replicas:,}"
            print(f"| {gpus:,} | {name} | {engines} | {cpu:.2f} s | {fresh:.2f} s |", flush=True)
            ratios.append(cpu / fresh)
    return int(not meets("the slowest repair, against a fresh plan", max(ratios), 5))


if __name__ == "__main__":
    sys.exit(main())
