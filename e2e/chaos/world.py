"""What the faults are thrown at: a RayCluster, a job with live actors, and a controller behind proxies."""

import contextlib
import json
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass

from e2e import controllers, kube, kuberay
from e2e.cluster.layout import GPU_NODES
from e2e.placements import Ray, component, placement, wait_for
from tests.raylab import free_port

PROXY_PORT = 8266
GRACE_SECONDS = 15
SETTINGS = {
    "RLPLACEMENT_POLL_INTERVAL_SECONDS": "1",
    "RLPLACEMENT_RELEASE_TIMEOUT_SECONDS": "8",
    "RLPLACEMENT_LOG_LEVEL": "debug",
}
# Two workers that can't share a host, in one rack.
TRAIN = component("train", gpu=3, workers=2, topology={"required": "rack"})


@dataclass(frozen=True)
class FaultSwitch:
    url: str

    def __call__(self, **order):
        request = urllib.request.Request(f"{self.url}/_fault", json.dumps(order).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def wait_until_up(self):
        kube.wait_until(self, "the proxy", retry=OSError)


@dataclass
class World:
    ray: Ray
    controller: controllers.LocalController
    # Leads too, whenever it runs.
    rival: controllers.LocalController
    api: FaultSwitch
    dashboard: FaultSwitch
    # The placement `job` always exists, with this many rollout replicas; `guest` comes and goes.
    replicas: int = 1
    has_guest: bool = False

    def apply_job(self):
        rollout = component("rollout", gpu=1, replicas=self.replicas)
        manifest = placement("job", "ray", TRAIN, rollout, repair={"gracePeriodSeconds": GRACE_SECONDS})
        kube.apply(manifest, namespace=self.ray.namespace)

    def resize_job(self):
        self.replicas = 3 - self.replicas
        self.apply_job()

    def add_guest(self):
        self.has_guest = True
        kube.apply(
            placement("guest", "ray", component("rollout", gpu=1, replicas=2)), namespace=self.ray.namespace
        )

    def delete_guest(self):
        self.has_guest = False
        kube.delete("rlp", "guest", self.ray.namespace, wait=False)

    def toggle_guest(self):
        self.delete_guest() if self.has_guest else self.add_guest()

    def expected_groups(self):
        """The group keys of each placement that should exist."""
        job = {"train-0", *(f"rollout-{replica}" for replica in range(self.replicas))}
        return {"job": job, **({"guest": {"rollout-0", "rollout-1"}} if self.has_guest else {})}


@contextlib.contextmanager
def api_proxy(folder):
    port = str(free_port())
    command = [sys.executable, "-m", "e2e.chaos.proxy", "127.0.0.1", port, *controllers.api_server(folder)]
    with subprocess.Popen(command) as process:
        try:
            switch = FaultSwitch(f"http://127.0.0.1:{port}")
            switch.wait_until_up()
            yield switch
        finally:
            process.kill()


@contextlib.contextmanager
def world():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(controllers.installed_controller_stopped())
        namespace = stack.enter_context(kube.temporary_namespace("chaos"))
        elsewhere = stack.enter_context(kube.temporary_namespace("rival"))
        kube.apply(_cluster(), namespace=namespace)

        api = stack.enter_context(api_proxy(folder))
        env = {**SETTINGS, "RLPLACEMENT_NAMESPACES": json.dumps([namespace])}
        controller = stack.enter_context(
            controllers.LocalController(folder, namespace, server=api.url, env=env)
        )
        rival = stack.enter_context(controllers.LocalController(folder, elsewhere, env=env))

        head = kuberay.head_pod("ray", namespace)
        dashboard = FaultSwitch(f"http://{head['status']['podIP']}:{PROXY_PORT}")
        dashboard.wait_until_up()
        built = World(Ray("ray", namespace, head=head), controller, rival, api, dashboard)
        built.ray.wait_for_workers(len(GPU_NODES))
        controller.start()
        built.apply_job()
        wait_for("job", namespace)
        built.ray.start_actors("job")
        yield built


def _cluster():
    """The port named `dashboard`, which the controller dials, is the proxy's."""
    cluster = kuberay.ray_cluster("ray", kuberay.worker_group(replicas=len(GPU_NODES)))
    head = cluster["spec"]["headGroupSpec"]
    ray = kuberay.ray_container(head)
    ray["ports"] = [
        {"name": "gcs-server", "containerPort": 6379},
        {"name": "dashboard", "containerPort": PROXY_PORT},
    ]
    sidecar = {
        "name": "proxy",
        "image": ray["image"],
        "volumeMounts": ray["volumeMounts"],
        "workingDir": kuberay.CHECKOUT,
    }
    sidecar["command"] = [
        "python",
        "-m",
        "e2e.chaos.proxy",
        "0.0.0.0",
        str(PROXY_PORT),
        "http://127.0.0.1:8265",
    ]
    head["template"]["spec"]["containers"].append(sidecar)
    return cluster
