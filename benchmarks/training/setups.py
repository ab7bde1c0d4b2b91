"""The three ways to run the job on the test cluster, and the job while it runs."""

import contextlib
import json
import subprocess
import threading
import time
from dataclasses import dataclass, field

from benchmarks.training.job import ENGINES, GPUS_PER_WORKER, RANKS
from e2e import kube, kuberay
from e2e.cluster.layout import GPU_NODES
from e2e.placements import component, placement
from rlplacement.api import names

NAME = "goodput"
HOSTS = RANKS + ENGINES


@dataclass(frozen=True)
class Setup:
    title: str
    # This is the argument of `job.py`.
    driver: str
    # With no annotations there is no placement either.
    annotations: dict = field(default_factory=dict)
    rollout: dict = field(default_factory=dict)
    repair: dict = field(default_factory=dict)

    @property
    def has_placement(self):
        return bool(self.annotations)

    @property
    def pods(self):
        return HOSTS + sum(self.repair.get("spareHostsPer", {}).values())


SETUPS = {
    "plain": Setup("Plain KubeRay", "restart"),
    "defaults": Setup("rlplacement, defaults", "supervise", {names.STEER: NAME}),
    "spares": Setup(
        "rlplacement, spares and evacuation",
        "preload",
        {names.STEER: NAME, names.SIZED_BY: NAME},
        rollout={"minReplicas": 1},
        # The test cluster's racks have two nodes, which the trainer alone would fill.
        repair={"spareHostsPer": {"zone": 1}, "evacuate": True},
    ),
}


def health_checks(detection_seconds):
    """The variables with which Ray gives up on a silent node after this long."""
    period_ms, checks = 500, 3
    return {
        "RAY_health_check_period_ms": str(period_ms),
        "RAY_health_check_timeout_ms": str(detection_seconds * 1000 // checks - period_ms),
        "RAY_health_check_failure_threshold": str(checks),
    }


def manifests(setup, detection_seconds):
    # Ray starts a process for each CPU, and a pod that does so on this machine slows down all the others.
    group = kuberay.worker_group(replicas=HOSTS, cpus=1, annotations=setup.annotations)
    group["maxReplicas"] = len(GPU_NODES)
    kuberay.ray_container(group)["env"] += [
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "GLOO_SOCKET_IFNAME", "value": "eth0"},
    ]
    yield kuberay.with_frameworks(kuberay.ray_cluster(NAME, group, env=health_checks(detection_seconds)))
    if setup.has_placement:
        train = component("train", gpu=GPUS_PER_WORKER, workers=RANKS)
        rollout = component("rollout", gpu=GPUS_PER_WORKER, replicas=ENGINES, **setup.rollout)
        yield placement(NAME, NAME, train, rollout, repair=setup.repair)


class RunningJob:
    """`steps` grows as the job reports them. The driver's other output is passed on."""

    def __init__(self, setup, namespace, driver):
        self.setup, self.namespace, self._driver = setup, namespace, driver
        self.steps = []
        threading.Thread(target=self._read, daemon=True).start()

    def next_step(self, accept, what):
        """Waits for a step, among those still to come, that `accept` returns true for."""
        seen = len(self.steps)

        def found():
            if self._driver.poll() is not None:
                raise RuntimeError(f"the driver exited with {self._driver.returncode}")
            return next(filter(accept, self.steps[seen:]), None)

        return kube.wait_until(found, what, timeout=400, interval=0.05)

    def wait_for_pods(self):
        """Waits until the pods are all up, the spare included, so that faults don't overlap."""

        def all_up():
            pods = kuberay.pods(NAME, self.namespace, "worker")
            return len(pods) == self.setup.pods and all(kube.is_true(pod, "Ready") for pod in pods)

        kube.wait_until(all_up, f"{self.setup.pods} ready workers", timeout=400)
        if self.setup.has_placement:
            kube.wait_for_condition("rlp", NAME, self.namespace)

    def _read(self):
        for line in self._driver.stdout:
            if line.startswith("{"):
                self.steps.append(json.loads(line))
            elif not line.startswith(("\t", " ")):
                print(f"  {time.strftime('%X')} driver: {line.rstrip()[:200]}", flush=True)


@contextlib.contextmanager
def running_job(setup, detection_seconds):
    with kube.temporary_namespace(NAME) as namespace:
        kube.apply(*manifests(setup, detection_seconds), namespace=namespace)
        head = kuberay.head_pod(NAME, namespace)["metadata"]["name"]
        script = f"{kuberay.CHECKOUT}/benchmarks/training/job.py"
        command = ["kubectl", "-n", namespace, "exec", head, "--", "python", script, setup.driver]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
            try:
                yield RunningJob(setup, namespace, driver)
            finally:
                driver.terminate()
