"""A small steered job's time to Ready, alone and beside a tenant whose job is very slow to plan.

The small job has real Ray pods. The slow tenant's pods stay gated, and its nodes have no kubelets.
"""

import contextlib
import itertools
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.on_cluster import rerun_on_cluster
from e2e import faults, install, kube, kuberay
from e2e.cluster import lifecycle
from e2e.cluster.programs import CommandFailed
from e2e.placements import Ray, component, placement
from e2e.steering.clusters import gates, idle_cluster, idle_namespace, pool_nodes
from rlplacement.api import names

TARGET = 2
ROUNDS = 3
# A round beside the slow tenant is cut off at this many times the time alone, where it has missed the target.
CUTOFF = 3
ALONE_TIMEOUT_SECONDS = 240
# The controller must use this many more cores than in any round alone, or the tenant was not being planned.
BUSY_CORES = 0.25
EDIT_INTERVAL_SECONDS = 2

STEERED = {names.STEER: "job"}
IN_ONE_RACK = {"required": "rack"}
SMALL_JOB_PODS = 2

POOL = "noisy"
RACKS, RACK_SIZE = 12, 8
# The number of pods, by their GPUs.
SLOW_PODS = {4: 40, 2: 40}
# The number of replicas, by their workers. The job needs every GPU of the pods, so steering tries one
# packing of the pods after another, and each is a hard problem for the planner.
SLOW_REPLICAS = {17: 7, 13: 4, 11: 3, 7: 3, 5: 3}

# A container sees its own cgroup, which counts child processes too, also those that have ended.
READ_CPU_SECONDS = """
if [ -e /sys/fs/cgroup/cpu.stat ]; then sed -n 's/^usage_usec \\(.*\\)/\\1e-6/p' /sys/fs/cgroup/cpu.stat
else echo "$(cat /sys/fs/cgroup/cpuacct/cpuacct.usage)e-9"; fi
"""


class Round(NamedTuple):
    seconds: float
    # False if the round was cut off first.
    ready: bool
    controller_cores: float


def controller_cpu_seconds():
    """The CPU time of the controller's containers, as the kernel has counted it."""
    pods = [pod["metadata"]["name"] for pod in install.operator_pods("controller")]
    command = ["--", "sh", "-c", READ_CPU_SECONDS]
    return sum(float(kube.kubectl("exec", pod, *command, namespace=install.NAMESPACE)) for pod in pods)


def slow_placement(edit):
    """Each edit asks for another amount of memory, so that no earlier verdict answers it."""
    components = [
        component(f"size-{workers}", gpu=1, replicas=replicas, workers=workers, topology=IN_ONE_RACK)
        for workers, replicas in SLOW_REPLICAS.items()
    ]
    components[0]["resources"]["memory"] = f"{edit + 1}Mi"
    return placement("job", "ray", *components)


@contextlib.contextmanager
def slow_tenant():
    """The operator backs off after a refusal, so the tenant keeps editing its placement."""
    groups = [
        kuberay.worker_group(f"gpus-{gpus}", replicas=count, gpus=gpus, annotations=STEERED)
        for gpus, count in SLOW_PODS.items()
    ]
    stop = threading.Event()

    def keep_editing():
        for edit in itertools.count(1):
            if stop.wait(EDIT_INTERVAL_SECONDS):
                return
            kube.patch("rlp", "job", {"spec": slow_placement(edit)["spec"]}, namespace)

    def all_pods_gated():
        return sum(bool(gates(pod)) for pod in kuberay.pods("ray", namespace)) == sum(SLOW_PODS.values())

    with idle_namespace() as namespace, ThreadPoolExecutor(1) as pool:
        kube.create(idle_cluster("ray", POOL, *groups), namespace=namespace)
        kube.wait_until(all_pods_gated, "the slow tenant's pods")
        kube.create(slow_placement(0), namespace=namespace)
        editing = pool.submit(keep_editing)
        try:
            yield
        finally:
            stop.set()
        editing.result()
        if not all_pods_gated():
            raise RuntimeError("the slow tenant's pods were released, so it was not planned to the end")


class SmallJob:
    """Each round has a worker group of its own, so that none waits for the slots of the last."""

    def __init__(self, namespace, rounds):
        groups = [kuberay.worker_group(f"round-{n}", replicas=0, annotations=STEERED) for n in range(rounds)]
        kube.apply(kuberay.ray_cluster("ray", *groups), namespace=namespace)
        self._ray, self._groups = Ray("ray", namespace), iter(range(rounds))

    def run(self, timeout):
        """Times the job from creating its placement and scaling up its pods. The head is already running."""
        group, namespace = next(self._groups), self._ray.namespace
        kube.wait_until(self._only_the_head_is_alive, "Ray to have no worker", retry=OSError)
        cpu_before, began = controller_cpu_seconds(), time.monotonic()
        train = component("train", workers=SMALL_JOB_PODS, topology=IN_ONE_RACK)
        kube.create(placement("job", "ray", train), namespace=namespace)
        self._scale(group, SMALL_JOB_PODS)
        ready = self._becomes_ready(timeout)
        seconds = time.monotonic() - began
        cores = (controller_cpu_seconds() - cpu_before) / (time.monotonic() - began)
        kube.delete("rlp", "job", namespace)
        self._scale(group, 0)
        return Round(seconds, ready, cores)

    def _only_the_head_is_alive(self):
        return sum(row["state"] == "ALIVE" for row in self._ray.rows("nodes")) == 1

    def _scale(self, group, replicas):
        change = {"op": "replace", "path": f"/spec/workerGroupSpecs/{group}/replicas", "value": replicas}
        kube.patch("raycluster", "ray", [change], self._ray.namespace)

    def _becomes_ready(self, timeout):
        command = ["wait", "rlp/job", "--for=condition=Ready", f"--timeout={timeout:.1f}s"]
        try:
            kube.kubectl(*command, namespace=self._ray.namespace)
        except CommandFailed as error:
            if "timed out" not in str(error):
                raise
            return False
        return True


def measure(job, label, timeout):
    rounds = []
    for _ in range(ROUNDS):
        rounds.append(last := job.run(timeout))
        outcome = "Ready after" if last.ready else "cut off after"
        used = f"the controller used {last.controller_cores:.2f} cores"
        print(f"{label:22} {outcome:>13} {last.seconds:5.1f} s; {used}", flush=True)
    return rounds


def median_seconds(rounds):
    return statistics.median(each.seconds for each in rounds)


def meets_target(alone, beside):
    ratio = median_seconds(beside) / median_seconds(alone)
    at_least = "" if all(each.ready for each in beside) else "at least "
    print(
        f"Beside the slow tenant the job takes {at_least}{ratio:.2f} times as long; the target is {TARGET}."
    )
    busy = max(each.controller_cores for each in alone) + BUSY_CORES
    if any(each.controller_cores < busy for each in beside):
        print(f"This does not count: in some round the controller used under {busy:.2f} cores, so the tenant")
        print("was not being planned throughout. If planning has become quicker, give it a slower job.")
        return False
    return ratio <= TARGET


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator()
    with (
        faults.fake_nodes(pool_nodes(POOL, *[RACK_SIZE] * RACKS)),
        kube.temporary_namespace("small") as namespace,
    ):
        job = SmallJob(namespace, rounds=1 + 2 * ROUNDS)
        # Ray's first job starts its job agent and is slower, so the first round is not counted.
        job.run(ALONE_TIMEOUT_SECONDS)
        alone = measure(job, "alone", ALONE_TIMEOUT_SECONDS)
        if not all(each.ready for each in alone):
            raise RuntimeError("the small job did not become Ready even alone")
        with slow_tenant():
            beside = measure(job, "beside the slow tenant", CUTOFF * median_seconds(alone))
    return int(not meets_target(alone, beside))


if __name__ == "__main__":
    sys.exit(main())
