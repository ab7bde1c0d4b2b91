"""The leader's CPU time and memory over the life of sized jobs: their start, rest, a scale and a lost node.

The API server, KubeRay, the scheduler, the webhook and the controller with its child processes are real.
The kubelets and Ray are `stand_ins`. Only the time to heal beside a slow plan comes from the simulation,
where a plan can be made to take any time.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time

from benchmarks.on_cluster import rerun_on_cluster
from benchmarks.processes import PeakMemory, cpu_seconds
from benchmarks.stand_ins import stand_ins
from e2e import controllers, faults, install, kuberay
from e2e.cluster import lifecycle
from e2e.placements import component, placement
from e2e.steering.clusters import POOL_KEY, idle_cluster, idle_namespace, pool_nodes
from rlplacement.api import names
from rlplacement.api.status import condition_of
from rlplacement.runtime.kube import PLACEMENTS, RAY_CLUSTERS, Kube
from tests.simulation import manifests
from tests.simulation.simulation import Simulation

FEW_JOBS, MANY_JOBS, MANY_JOBS_TARGET = 20, 200, 12
HOSTS, SMALL_CHANGE_TARGET = 2000, 0.2
HEALING_TARGET, MEMORY_TARGET_MIB = 1.2, 400
HOSTS_PER_RACK = 18
# The cache is checked against the API server once in this time.
REST_SECONDS = 60
REST = f"{REST_SECONDS} s of rest"
# Our Ray jobs are deleted within this time of a change.
SETTLE_SECONDS = 20
POOL, HEADS = "life", "life-heads"
_DEADLINE_SECONDS = 1200
_SAMPLE_SECONDS = 0.5


def job(name, cluster, train_hosts, engines):
    train = component("train", workers=4 * train_hosts, gpu=1, segments=[{"size": 8, "required": "rack"}])
    rollout = component("rollout", replicas=engines, minReplicas=1, workers=4, gpu=1)
    return placement(name, cluster, train, rollout, scale={"component": "rollout"})


def sized_cluster(name):
    group = kuberay.worker_group(replicas=0, annotations={names.STEER: name, names.SIZED_BY: name})
    cluster = idle_cluster(name, POOL, group | {"maxReplicas": 10_000})
    cluster["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = {POOL_KEY: HEADS}
    return cluster


def nodes_for(hosts):
    """A tenth of them stay free."""
    for_heads = faults.fake_node(HEADS, {POOL_KEY: HEADS}, gpus=0, cpus=1000, memory="4Ti")
    for_heads["status"]["allocatable"]["pods"] = "1000"
    return [for_heads, *pool_nodes(POOL, *[HOSTS_PER_RACK] * -(-hosts * 11 // (10 * HOSTS_PER_RACK)))]


class Run:
    """One controller process, with the jobs of one namespace."""

    def __init__(self, controller, kube, objects, kubelets):
        self.kube, self.objects, self.kubelets = kube, objects, kubelets
        self.namespace, self._pid = controller.lease_namespace, controller.process.pid
        self.costs, self.memory = {}, PeakMemory(self._pid)

    @contextlib.contextmanager
    def timing(self, name):
        before, began = cpu_seconds(self._pid), time.monotonic()
        yield
        self.costs[name] = cpu_seconds(self._pid) - before
        print(f"  {name}: {self.costs[name]:.2f} s of CPU in {time.monotonic() - began:.0f} s", flush=True)

    async def wait_until(self, check):
        async with asyncio.timeout(_DEADLINE_SECONDS):
            while not check():
                self.memory.sample()
                await asyncio.sleep(_SAMPLE_SECONDS)

    async def start(self, jobs, train_hosts, engines):
        with self.timing("start"):
            for name in jobs:
                await self.kube.create(RAY_CLUSTERS.path(self.namespace), sized_cluster(name))
                await self.kube.create(PLACEMENTS.path(self.namespace), job(name, name, train_hosts, engines))
            await self.wait_until(lambda: all(self.is_complete(name, engines) for name in jobs))
        await asyncio.sleep(SETTLE_SECONDS)

    async def rest(self):
        with self.timing(REST):
            await asyncio.sleep(REST_SECONDS)

    def is_complete(self, name, engines):
        found = self.objects.get("rlplacements", self.namespace, name) or {}
        status = found.get("status", {})
        return condition_of(status, "Ready").get("status") == "True" and status["replicas"] == engines


async def many_jobs(run, hosts):
    """Each job has four hosts, and a RayCluster of its own."""
    await run.start([f"job-{index}" for index in range(hosts // 4)], 2, 2)
    await run.rest()


async def large_job(run, hosts):
    engines = hosts // 2
    await run.start(["job"], hosts - engines, engines)
    with run.timing("one more engine"):
        scale = {"spec": {"replicas": engines + 1}}
        await run.kube.patch(f"{PLACEMENTS.path(run.namespace, 'job')}/scale", scale)
        await run.wait_until(lambda: run.is_complete("job", engines + 1))
    await asyncio.sleep(SETTLE_SECONDS)
    (ray,) = run.kubelets.rays.values()
    trainer = next(group for group in ray.live_groups() if "/train-" in group.name)
    with run.timing("a lost node"):
        run.kubelets.fail_node(ray.nodes[trainer.nodes[0]].machine)
        await run.wait_until(lambda: not run.is_complete("job", engines + 1))
        await run.wait_until(lambda: run.is_complete("job", engines + 1))
    await asyncio.sleep(SETTLE_SECONDS)
    await run.rest()


def measure(scenario, hosts):
    """Returns the scenario's costs, and the peak memory in MiB."""

    async def run_scenario(controller):
        async with Kube() as kube, stand_ins(kube, controller.lease_namespace) as (objects, kubelets):
            await scenario(run := Run(controller, kube, objects, kubelets), hosts)
            return run.costs, run.memory.mib

    print(f"{scenario.__name__} on {hosts} hosts", flush=True)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(faults.fake_nodes(nodes_for(hosts)))
        namespace = stack.enter_context(idle_namespace())
        controller = stack.enter_context(controllers.LocalController(folder, namespace))
        controller.start()
        controller.wait_until_leading()
        measured = asyncio.run(run_scenario(controller))
        assert not controller.logged_bugs(), controller.logged_bugs()[0]
        return measured


def seconds_to_heal(*, beside_a_plan):
    """The simulated time from a pod's deletion until its job is Ready again."""
    with contextlib.closing(Simulation(manifests.nodes(HOSTS_PER_RACK))) as sim:
        sim.apply(manifests.ray_cluster(manifests.sized()), job("job", "ray", 2, 1)).wait_for()
        if beside_a_plan:
            sim.planning_seconds["default", "guest"] = 500
            sim.apply(placement("guest", "ray", component("env", gpu=0)))
        cluster, began = sim.run(20).cluster(), sim.now
        cluster.delete_pod(cluster.pods()[0])
        sim.wait_for(reason="Repairing")
        sim.wait_for(timeout=600)
        return sim.now - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs=2, default=(FEW_JOBS, MANY_JOBS))
    parser.add_argument("--hosts", type=int, default=HOSTS)
    parser.add_argument("--only", choices=("many_jobs", "large_job"))
    arguments, missed = parser.parse_args(), []
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)

    def report(text, value, target):
        print(f"{text}: {value:.2f} (at most {target:g})", flush=True)
        missed.append(value > target)

    alone, beside = (seconds_to_heal(beside_a_plan=each) for each in (False, True))
    report(
        f"Healing in {beside:.1f} s beside a plan, and {alone:.1f} s alone", beside / alone, HEALING_TARGET
    )
    install.install_operator()
    with controllers.installed_controller_stopped():
        if arguments.only != "large_job":
            few, many = arguments.jobs
            (small, _), (large, memory) = measure(many_jobs, 4 * few), measure(many_jobs, 4 * many)
            target = MANY_JOBS_TARGET * (many / few) / (MANY_JOBS / FEW_JOBS)
            for name in ("start", REST):
                report(f"{many} jobs against {few}, {name}", large[name] / small[name], target)
            report(f"MiB for {many} jobs", memory, MEMORY_TARGET_MIB)
        if arguments.only != "many_jobs":
            costs, memory = measure(large_job, arguments.hosts)
            for name in ("one more engine", "a lost node"):
                report(f"Against the start, {name}", costs[name] / costs["start"], SMALL_CHANGE_TARGET)
            report(f"MiB for {arguments.hosts} hosts", memory, MEMORY_TARGET_MIB)
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
