"""The leader's CPU time over the life of sized jobs: their start, rest, one more engine and a lost node.

It runs in the simulation, as one machine cannot run a Ray head for each of 200 jobs. Only the controller's
own code is counted, planning included, and not the stand-ins for Kubernetes and Ray. The peak memory is that
of the whole process, and so an upper bound.
"""

import argparse
import asyncio
import contextlib
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from rlplacement.controller.app import collect_garbage_less_often
from tests.simulation.manifests import SYSTEM_NODE, component, nodes, placement, ray_cluster, sized
from tests.simulation.network import Network
from tests.simulation.simulation import Simulation

FEW_JOBS, MANY_JOBS, MANY_JOBS_TARGET = 20, 200, 12
HOSTS, SMALL_CHANGE_TARGET = 2000, 0.2
HEALING_TARGET, MEMORY_TARGET_MIB = 1.2, 400
HOSTS_PER_RACK = 18
REST_SECONDS = 60
IN_RACK = {"required": "rack"}
# Besides its tasks, the controller has these callbacks on the simulation's event loop.
CONTROLLER_CALLBACKS = ("Clock.run_in_executor.<locals>.run", "_Watch._deliver")


class ControllerTime:
    def __init__(self):
        self.seconds = 0.0

    @contextlib.contextmanager
    def counting(self):
        run, carry = asyncio.Handle._run, Network.carry

        def run_and_count(handle):
            callback = handle._callback
            is_task = isinstance(getattr(callback, "__self__", None), asyncio.Task)
            if is_task or getattr(callback, "__qualname__", "") in CONTROLLER_CALLBACKS:
                return self._timed(+1, run, handle)
            return run(handle)

        def carry_for_free(network, call):
            deliver = call.deliver
            call.deliver = lambda: self._timed(-1, deliver)
            return carry(network, call)

        with (
            patch.object(asyncio.Handle, "_run", run_and_count),
            patch.object(Network, "carry", carry_for_free),
        ):
            yield self

    def of(self, action):
        before = self.seconds
        action()
        return self.seconds - before

    def _timed(self, sign, function, *arguments):
        began = time.process_time()
        try:
            return function(*arguments)
        finally:
            self.seconds += sign * (time.process_time() - began)


def job(name, train_hosts, engines):
    train = component("train", workers=4 * train_hosts, gpu=1, segments=[{"size": 8, **IN_RACK}])
    rollout = component("rollout", replicas=engines, minReplicas=1, workers=4, gpu=1)
    spec = placement(train, rollout, name=name, clusterRef={"name": name}, scale={"component": "rollout"})
    return ray_cluster(sized(by=name, most=10_000), name=name), spec


def simulation(hosts):
    """A tenth of its nodes stay free."""
    racks = -(-hosts * 11 // (10 * HOSTS_PER_RACK))
    sim = Simulation(nodes(*[HOSTS_PER_RACK] * racks))
    room_for_heads = {"status": {"allocatable": {"cpu": "1000", "memory": "4Ti", "pods": "1000"}}}
    sim.patch("nodes", SYSTEM_NODE, room_for_heads, subresource="status")
    return contextlib.closing(sim.run(5))


def is_complete(sim, name, engines):
    return sim.is_ready(name) and sim.get("rlplacements", name)["status"]["replicas"] == engines


def many_jobs(cpu, count):
    """Each job has four hosts, and a RayCluster of its own."""
    with simulation(4 * count) as sim:
        names = [f"job-{index}" for index in range(count)]

        def start():
            for name in names:
                sim.apply(*job(name, 2, 2))
            sim.run_until(lambda: all(is_complete(sim, name, 2) for name in names), 600, every=5)

        started = cpu.of(start)
        sim.run(REST_SECONDS)
        return started, cpu.of(lambda: sim.run(REST_SECONDS))


def large_job(cpu, hosts):
    engines = hosts // 2
    with simulation(hosts) as sim:

        def wait_for(count):
            sim.run_until(lambda: is_complete(sim, "job", count), 600, every=2)

        def start():
            sim.apply(*job("job", hosts - engines, engines))
            wait_for(engines)

        def add_an_engine():
            sim.scale(engines + 1)
            wait_for(engines + 1)

        def lose_a_node():
            sim.fail_node(min(sim.cluster("job").machines_of("train")))
            sim.wait_for(reason="Repairing")
            wait_for(engines + 1)

        costs = {}
        for name, action in (
            ("start", start),
            ("one more engine", add_an_engine),
            ("a lost node", lose_a_node),
        ):
            costs[name] = cpu.of(action)
            sim.run(REST_SECONDS)
        return costs | {f"{REST_SECONDS} s of rest": cpu.of(lambda: sim.run(REST_SECONDS))}


def seconds_to_heal(*, beside_a_plan):
    """The simulated time from a pod's deletion until its job is Ready again."""
    with simulation(8) as sim:
        sim.apply(*job("job", 2, 1)).wait_for()
        if beside_a_plan:
            sim.planning_seconds["default", "guest"] = 500
            sim.apply(placement(component("env"), name="guest", clusterRef={"name": "job"}))
        cluster, began = sim.run(20).cluster("job"), sim.now
        cluster.delete_pod(cluster.pods()[0])
        sim.wait_for(reason="Repairing")
        sim.wait_for(timeout=600)
        return sim.now - began


def _measure(scenario, size):
    # The controller's process does the same as it starts.
    collect_garbage_less_often()
    with ControllerTime().counting() as cpu:
        return scenario(cpu, size), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(scenario, size):
    """Returns the scenario's costs and the peak memory in MiB, from a process of its own."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(_measure, scenario, size).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs=2, default=(FEW_JOBS, MANY_JOBS))
    parser.add_argument("--hosts", type=int, default=HOSTS)
    arguments, missed = parser.parse_args(), []

    def report(text, value, target):
        print(f"{text}: {value:.2f} (at most {target:g})", flush=True)
        missed.append(value > target)

    alone, beside = (seconds_to_heal(beside_a_plan=each) for each in (False, True))
    report(
        f"healing in {beside:.1f} s beside a plan, and {alone:.1f} s alone", beside / alone, HEALING_TARGET
    )

    few, many = arguments.jobs
    (small, _), (large, memory) = measure(many_jobs, few), measure(many_jobs, many)
    target = MANY_JOBS_TARGET * (many / few) / (MANY_JOBS / FEW_JOBS)
    for name, one, other in zip(("start", f"{REST_SECONDS} s of rest"), small, large, strict=True):
        report(f"{name}: {other:.2f} s for {many} jobs, and {one:.2f} s for {few}", other / one, target)
    report(f"MiB for {many} jobs", memory, MEMORY_TARGET_MIB)

    costs, memory = measure(large_job, arguments.hosts)
    print(f"{arguments.hosts} hosts:", ", ".join(f"{name} {each:.2f} s" for name, each in costs.items()))
    for name in ("one more engine", "a lost node"):
        report(f"{name}, against the start", costs[name] / costs["start"], SMALL_CHANGE_TARGET)
    report(f"MiB for {arguments.hosts} hosts", memory, MEMORY_TARGET_MIB)
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
