"""Planning 10,000 workers, against the time that real Ray needs to reserve their groups."""

import statistics
import sys
import time
from functools import partial

import ray
from ray.util import placement_group

from benchmarks.planning.large_jobs import CLUSTERS, large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.planner import Refusal, plan
from rlplacement.reservation.groups import bundle_resources
from tests import isolated
from tests.raylab import RayLab

WORKERS = 10_000
# One machine cannot run the plan's 2,500 Ray nodes, so each of these stands for many.
RAY_NODES = 10


def ray_seconds(made):
    """From the first request until the last group is ready, with every bundle pinned by a label."""
    # Ray tracks each GPU of a node by itself, so a node with 1,000 would be unfairly slow. A plain
    # resource takes their place, which errs on Ray's side.
    requests = [
        (
            [
                {name.replace("GPU", "device"): amount for name, amount in bundle_resources(each).items()}
                for each in group.bundles
            ],
            [{"host-id": str(each.host * RAY_NODES // len(made.hosts))} for each in group.bundles],
        )
        for group in made.groups
    ]
    with RayLab() as lab:
        for index in range(RAY_NODES):
            lab.add_node(labels={"host-id": str(index)}, cpus=WORKERS, resources={"device": WORKERS})
        with ray.init(address=lab.address, logging_level="ERROR"):
            start = time.perf_counter()
            groups = [placement_group(bundles, bundle_label_selector=pins) for bundles, pins in requests]
            if not all(group.wait(600) for group in groups):
                sys.exit("Ray left a group pending")
            return time.perf_counter() - start


def main() -> int:
    if isolated.has_default_route():
        return isolated.run([sys.executable, "-m", __spec__.name])
    seconds = {}
    for kind in CLUSTERS:
        cluster = large_cluster(WORKERS, kind)
        first, *runs = (timed(partial(plan, large_job(WORKERS), cluster)) for _ in range(6))
        if isinstance(made := first.result, Refusal):
            sys.exit(f"the job was refused: {made.reason}")
        seconds[kind] = statistics.median(each.wall for each in runs)
        print(
            f"planning {WORKERS:,} workers on {len(cluster.hosts):,} hosts ({kind}): {seconds[kind]:.3f} s "
            f"({statistics.median(each.cpu for each in runs):.3f} s CPU; the first call {first.wall:.3f} s)"
        )
    reserving = ray_seconds(made)
    print(f"Ray {ray.__version__} reserving the same {len(made.groups)} groups: {reserving:.1f} s")
    met = [
        meets(f"planning ({kind}) / reserving = 1/{reserving / each:.0f}", each / reserving, 1 / 50)
        for kind, each in seconds.items()
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
