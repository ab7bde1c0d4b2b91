"""The CPU time of repairs and resizes against a fresh plan: with room to spare, with none, and on pods."""

import argparse
import random
import statistics
import sys
import tracemalloc
from dataclasses import replace
from functools import partial

from benchmarks.planning.large_jobs import large_cluster, large_job
from benchmarks.planning.measuring import meets, timed
from rlplacement.planner import Previous, plan
from rlplacement.planner.pods.planning import plan_pods
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.levels import DEFAULT_LEVELS
from tests.clusters import grid, inventory, node, without
from tests.planning.pods import pods_of, shape

ROUNDS = 9
# The most fresh plans that a change may cost.
TARGETS = {"Room to spare": 1, "Full": 5, "Pods": 0.2}


def with_engines(spec, **fields):
    train, rollout = spec.components
    return spec.model_copy(update={"components": (train, rollout.model_copy(update=fields))})


def resized(spec, change):
    return with_engines(spec, replicas=spec.components[1].replicas + change)


def nvl72(racks):
    return inventory(*grid(blocks=-(-racks // 16), racks=16, hosts=18, cpu=140).hosts[: racks * 18])


def full_cluster(gpus):
    """The large job with half of its engines as surplus, and the fewest NVL72 racks that hold it."""
    train, rollout = (spec := large_job(gpus)).components
    racks = train.workers // 64 - (-rollout.replicas // 4)
    return with_engines(spec, min_replicas=rollout.replicas // 2), nvl72(racks)


def after_losing(made, lost):
    hit = (group.key for group in made.groups if any(made.hosts[b.host].name in lost for b in group.bundles))
    return Previous(made, frozenset(hit), repair=True)


def changes(kind, gpus):
    """Returns the call that makes the fresh plan, and by name those that make each change."""
    spec, cluster = full_cluster(gpus) if kind == "Full" else (large_job(gpus), large_cluster(gpus, "gaps"))
    made = plan(spec, cluster)
    trainer = made.hosts[made.components[0].workers[0].host]
    losses = {
        "A trainer's host is lost": {trainer.name},
        "A trainer's rack is lost": {host.name for host in made.hosts if host.domains == trainer.domains},
    }
    calls = {}
    if kind == "Full":
        some = random.Random(0).sample(made.hosts, len(made.hosts) // 100)
        losses["1% of the hosts are lost"] = {host.name for host in some}
        for name, change in (("Ten more engines are wanted", 10), ("Ten fewer engines are wanted", -10)):
            calls[name] = partial(plan, resized(spec, change), cluster, Previous(made, repair=True))
    for name, lost in losses.items():
        calls[name] = partial(plan, spec, without(cluster, *lost), after_losing(made, lost))
    return partial(plan, spec, cluster), calls


def changes_on_pods(hosts):
    """Pods of 4 GPUs, on a quarter more nodes. Reading the nodes is not timed, as steering has done that."""
    spec, nodes = large_job(hosts * 4), list(map(node, nvl72(hosts * 5 // 72).hosts))
    own = shape("gpu", 4, hosts)

    def on_pods(job, pods, running=(), previous=None, lost_node=None):
        used = [(host.node, own.requests) for host in running]
        capacity = NodeCapacity(
            (n for n in nodes if n["metadata"]["name"] != lost_node), DEFAULT_LEVELS, used
        )
        pending = pods_of(replace(own, count=pods))
        return partial(plan_pods, job, pending, capacity, running=running, previous=previous)

    first = on_pods(spec, hosts)()
    made, running = first.outcome, [each for each in first.inventory.hosts if each.name in first.used]
    lost = made.hosts[made.components[1].workers[0].host]
    left = [host for host in running if host.name != lost.name]
    return partial(on_pods, spec, hosts), {
        "One more engine": partial(on_pods, resized(spec, 1), 4, running, Previous(made, repair=True)),
        "An engine's node is lost": partial(
            on_pods, spec, 1, left, after_losing(made, {lost.name}), lost.node
        ),
    }


def peak_mib(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def report(kind, size, fresh, calls):
    """Each call is prepared by the one given. It takes turns with the fresh plan, so that noise hits both."""
    for name, call in calls.items():
        rounds = [(timed(call()), timed(fresh())) for _ in range(ROUNDS)]
        cpu, ratio = (
            statistics.median(own) for own in zip(*((a.cpu, a.cpu / b.cpu) for a, b in rounds), strict=True)
        )
        result = rounds[0][0].result
        engines = len(getattr(result, "outcome", result).components[1].replica_numbers)
        print(f"| {kind} | {size:,} | {name} | {engines:,} | {cpu:.2f} s | {ratio:.2f} |", flush=True)
        yield ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="*", default=[10_000, 100_000])
    print("| Cluster | GPUs | Change | Engines after it | CPU | Fresh plans |\n|---|--:|---|--:|--:|--:|")
    ratios, peaks = {}, []
    for kind in ("Room to spare", "Full"):
        for gpus in parser.parse_args().gpus:
            fresh, calls = changes(kind, gpus)
            prepared = {name: partial(partial, call) for name, call in calls.items()}
            ratios.setdefault(kind, []).extend(report(kind, gpus, partial(partial, fresh), prepared))
            # The last change of each kind is its largest.
            peaks.append(peak_mib([*calls.values()][-1]))
    ratios["Pods"] = list(report("Pods", 8_000, *changes_on_pods(2_000)))
    met = [meets(f"{kind}: the most fresh plans", max(own), TARGETS[kind]) for kind, own in ratios.items()]
    met.append(meets("the most MiB that a repair allocates", max(peaks, default=0), 300))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
