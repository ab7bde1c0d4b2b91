"""The CPU time of the hardest plans, refusals and steering passes, against an easy one of the same size."""

import argparse
import statistics
import sys
from functools import cache, partial

from benchmarks.planning.large_jobs import large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from benchmarks.planning.steering_pass import replacing_pass, steering_pass
from rlplacement.planner import Refusal, plan
from tests.clusters import component, grid, job
from tests.planning.tight import tight_case
from tests.simulation.manifests import pod_spec, workers

MOST_EASY_PLANS, LEAST_SECONDS = 10, 3
RACK = {"required": "rack"}


def nvl72(racks):
    whole = grid(blocks=-(-racks // 16), racks=16, hosts=18)
    return type(whole)(whole.levels, whole.hosts[: racks * 18])


def engines(**replicas_by_size):
    sizes = {name: (int(name[1:]), replicas) for name, replicas in replicas_by_size.items()}
    return [
        component(name, workers=n, replicas=count, gpu=1, topology=RACK) for name, (n, count) in sizes.items()
    ]


def steered(pods, gpus=4, name="gpu", **fields):
    return workers(name, pods, steer="job", spec=pod_spec(gpus, cpu=gpus * 8), **fields)


@cache
def easy_plan(hosts):
    """The job takes four fifths of the GPUs."""
    gpus = max(256, hosts * 16 // 5)
    return timed(partial(plan, large_job(gpus), large_cluster(gpus, "gaps"))).cpu


@cache
def easy_pass(nodes):
    """The job takes four fifths of the nodes, and all of its pods."""
    gpus = nodes * 16 // 5 // 64 * 64
    return timed(steering_pass(nvl72(nodes // 18), [steered(gpus // 4)], large_job(gpus))).cpu


def one_more_replica(feature, hosts):
    spec, cluster, _ = tight_case(0, feature, hosts, 0.97)
    first, *others = spec.components
    more = first.model_copy(update={"replicas": first.replicas * 11 // 10})
    return spec.model_copy(update={"components": (more, *others)}), cluster


def exclusive_pools():
    names = [f"p{index}" for index in range(64)]
    pools = [{"name": name, "gpusPerHost": 4, "hosts": 2, "exclusive": "block"} for name in names]
    parts = (component(name, workers=8, gpu=1, pool=name) for name in names)
    return job(*parts, strategy="Manual", pools=pools), nvl72(128)


def many_sizes():
    sizes = {f"e{size}": 4 for size in range(9, 71)}
    return job(*engines(**sizes)), nvl72(137)


TOO_LARGE = "too large by counting"
PLANS = {
    TOO_LARGE: lambda: (large_job(102_400), nvl72(1_390)),
    "too large by its patterns": lambda: (job(*engines(e32=281, e20=556)), nvl72(279)),
    "pieces of over half a rack": lambda: (job(*engines(e40=200, e48=79)), nvl72(278)),
    "a full cluster, all features": lambda: tight_case(3, "all", 5_000, 1.0)[:2],
    "a full cluster, nested": lambda: tight_case(2, "nested", 5_000, 1.0)[:2],
    "a little too large, nested": partial(one_more_replica, "nested", 5_000),
    "a little too large, near": partial(one_more_replica, "near", 2_000),
    "a little too large, mixed hosts": partial(one_more_replica, "mixed hosts", 50),
    "62 sizes at 99% fill": many_sizes,
    "64 exclusive pools": exclusive_pools,
}
TWO_SHAPES = [steered(500), steered(1_000, 2, "small")]
# Each has the racks of its cluster, and a call that prepares the pass for that cluster.
PASSES = {
    "two pod shapes": (56, partial(steering_pass, groups=TWO_SHAPES, spec=job(*engines(e32=55, e20=112)))),
    "two pod shapes that do not fit": (
        56,
        partial(steering_pass, groups=TWO_SHAPES, spec=job(*engines(e40=57, e12=100))),
    ),
    "two pod shapes, odd sizes": (
        6,
        partial(
            steering_pass,
            groups=[steered(40), steered(40, 2, "small")],
            spec=job(*engines(e17=7, e13=4, e11=3, e7=3, e5=3)),
        ),
    ),
    "half of the pods spare": (278, partial(steering_pass, groups=[steered(5_000)], spec=large_job(10_000))),
    "replica-within": (278, partial(steering_pass, groups=[workers("gpu", 1_100, hosts=4, within="rack")])),
    "replica-within, half without room": (
        278,
        partial(steering_pass, groups=[workers("gpu", 2_200, hosts=4, within="rack")]),
    ),
    "replica-within under a placement": (
        278,
        partial(steering_pass, groups=[steered(1_100, hosts=4, within="rack")], spec=job(*engines(e32=400))),
    ),
    "all pods replaced, and as many added": (
        278,
        partial(
            replacing_pass, groups=[steered(2_500)], spec=large_job(10_000), later_groups=[steered(5_000)]
        ),
    ),
}


def measure_plan(name):
    spec, cluster = PLANS[name]()
    _, cpu, outcome = timed(partial(plan, spec, cluster))
    if not isinstance(outcome, Refusal):
        return len(cluster.hosts), "planned", cpu, easy_plan(len(cluster.hosts))
    result = f"refused, {'proved' if outcome.proved else 'not proved'}"
    result += ", with a remedy" if "Smallest change" in outcome.reason else ""
    return len(cluster.hosts), result, cpu, easy_plan(len(cluster.hosts))


def measure_pass(name):
    racks, prepare = PASSES[name]
    _, cpu, decision = timed(prepare(cluster := nvl72(racks)))
    sent = sum(slot.pod != "gone" for slot in decision.table.slots.values())
    waiting = sum(len(each.pods) for each in decision.waiting)
    return len(cluster.hosts), f"{sent:,} of {sent + waiting:,} pods sent", cpu, easy_pass(len(cluster.hosts))


def refusal_against_plan():
    """The two take turns, so that noise falls on both alike."""
    refusal, fitting = (partial(plan, large_job(102_400), nvl72(racks)) for racks in (1_390, 1_600))
    return statistics.median(timed(refusal).cpu / timed(fitting).cpu for _ in range(5))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the cases whose names have this text")
    only, shares, met = parser.parse_args().only, [], []
    print("| Case | Hosts | Result | CPU | An easy one |\n|---|--:|---|--:|--:|")
    for cases, measure, kind in ((PLANS, measure_plan, "Plan"), (PASSES, measure_pass, "Steering")):
        for name in (each for each in cases if only in f"{kind}: {each}"):
            hosts, result, cpu, easy = measure(name)
            print(f"| {kind}: {name} | {hosts:,} | {result} | {cpu:.1f} s | {easy:.2f} s |", flush=True)
            shares.append(cpu / max(MOST_EASY_PLANS * easy, LEAST_SECONDS))
    if only in TOO_LARGE:
        met.append(
            meets("a refusal by counting, against the plan on enough racks", refusal_against_plan(), 1)
        )
    met.append(meets("the largest share of ten easy plans or 3 s", max(shares), 1))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
