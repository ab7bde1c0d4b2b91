"""The real Kueue, both ways: it holds the quota while steering chooses the nodes, or it chooses them too."""

import contextlib
import shlex
from pathlib import Path

import pytest
import yaml

from e2e import faults, kube, kuberay, placements
from e2e.cluster.layout import GPU_NODES, ON_GPU_NODES, RACK_OF, ray_image
from e2e.elastic import jobs
from e2e.queues import dra_plugin, exported, kueue
from e2e.steering.clusters import (
    POOL_KEY,
    bound_slots,
    events,
    idle_namespace,
    nodes_in,
    other_pod,
    pool_nodes,
)
from tests import devices
from tests.paths import ROOT

pytestmark = pytest.mark.long

FLAGS = ["--for=kueue", f"--queue={kueue.QUEUE}"]
# It trains until every train worker has answered from a second Ray node.
DRIVER = """
import pathlib, time, ray, rlplacement
ray.init()
@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    def step(self):
        return ray.get_runtime_context().get_node_id()
workers = rlplacement.connect("gb200", timeout=480).workers
actors = [Worker.options(**worker.options()).remote() for worker in workers]
first = ray.get([actor.step.remote() for actor in actors])
pathlib.Path("/tmp/training").touch()
while True:
    now = ray.get([actor.step.remote() for actor in actors])
    moved = {worker.component for worker, old, new in zip(workers, first, now) if old != new}
    if all(old != new for worker, old, new in zip(workers, first, now) if worker.component == "train"):
        break
    time.sleep(2)
assert moved == {"train"}, moved
"""


@pytest.fixture(scope="module", autouse=True)
def installed(operator):
    with kueue.installed():
        yield


@pytest.fixture(scope="module")
def device_drivers(module_namespace):
    """Every GPU node has eight NICs, and all but gpu-1 have a compute domain's channel."""
    command = [
        "python",
        "-c",
        Path(dra_plugin.__file__).read_text(),
        devices.DOMAIN_DRIVER,
        devices.NIC_CLASS,
    ]
    container = {"name": "plugin", "image": ray_image(), "command": command}
    container["volumeMounts"] = [{"name": "registry", "mountPath": dra_plugin.REGISTRY}]
    pod = {"nodeSelector": ON_GPU_NODES, "containers": [container], "terminationGracePeriodSeconds": 1}
    pod["volumes"] = [{"name": "registry", "hostPath": {"path": dra_plugin.REGISTRY}}]
    labels = {"app": "plugin"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    plugin = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "plugin"}, "spec": spec}
    kube.apply(plugin, namespace=module_namespace)
    kube.kubectl("rollout", "status", "daemonset/plugin", namespace=module_namespace)
    nics = [devices.devices_on(node, devices.NIC_CLASS, 8) for node in GPU_NODES]
    kube.create_for(module_namespace, *devices.classes(), *nics, *map(devices.channel_on, GPU_NODES[1:]))


def gb200_example():
    """NVIDIA's controller would make the channel's template from the ComputeDomain."""
    for each in yaml.safe_load_all((ROOT / "examples/gb200/rayjob.yaml").read_text()):
        if each["kind"] == "RayJob":
            each["spec"] |= {"entrypoint": shlex.join(["python", "-c", DRIVER]), "submissionMode": "HTTPMode"}
            each["spec"]["ttlSecondsAfterFinished"] = 600
        yield devices.channel_template() if each["kind"] == "ComputeDomain" else kuberay.adapt(each)


def hold_queue(namespace, policy):
    kube.patch("localqueue", kueue.QUEUE, {"spec": {"stopPolicy": policy}}, namespace)


def test_a_gb200_job_is_queued_steered_run_and_healed(device_drivers, namespace):
    with kueue.queue(namespace, ON_GPU_NODES, gpus=12, topology_aware=False), contextlib.ExitStack() as stack:
        hold_queue(namespace, "Hold")
        kube.apply(*gb200_example(), namespace=namespace)
        placements.wait_for("gb200", namespace, "WaitingForCluster")
        assert kube.get("rayjob", "gb200", namespace)["spec"]["suspend"]

        hold_queue(namespace, "None")
        ready = placements.wait_for("gb200", namespace, timeout=480)
        ray = placements.Ray(kube.get("rayjob", "gb200", namespace)["status"]["rayClusterName"], namespace)
        groups = ray.groups(ready)
        (train,) = [key for key in groups if "train" in key]
        lost, *_ = groups[train]["hosts"]
        (rack,) = {RACK_OF[host] for host in groups[train]["hosts"]}
        assert "gpu-1" not in nodes_in(bound_slots(ray.name, namespace, 3))
        assert events(namespace, "SteeringAgain") == []
        claims = kube.items("resourceclaims", namespace)
        held = sorted(len(each["status"]["allocation"]["devices"]["results"]) for each in claims)
        assert held == [1, 1, 1, 4, 4, 4]
        kube.wait_until(lambda: kuberay.execute(ray.name, namespace, "ls", "/tmp/training"), "the driver")

        stack.enter_context(faults.nodes_down(lost))

        def outcome():
            status = kube.get("rayjob", "gb200", namespace)["status"]
            return status if status.get("jobStatus") in ("SUCCEEDED", "FAILED") else None

        ended = kube.wait_until(outcome, "the driver to see its workers healed", timeout=600)
        assert ended["jobStatus"] == "SUCCEEDED", ended.get("message")
        healed = ray.groups(ready)
        assert {key: each["id"] for key, each in healed.items()} == {
            key: each["id"] for key, each in groups.items()
        }
        assert {RACK_OF[host] for host in healed[train]["hosts"]} == {"rack-2", "rack-3"} - {rack}


def test_a_queued_cluster_is_not_sized_and_the_placement_scales_within_its_pods(namespace):
    with kueue.queue(namespace, ON_GPU_NODES, gpus=24, topology_aware=False):
        cluster = kuberay.ray_cluster("ray", jobs.sized_group() | {"replicas": 4})
        cluster["metadata"]["labels"] = {kueue.QUEUE_LABEL: kueue.QUEUE}
        kube.apply(cluster, jobs.job(1, 1), namespace=namespace)
        jobs.wait_for_replicas(namespace, 1, pods=4)
        pods = {pod["metadata"]["uid"] for pod in kuberay.pods("ray", namespace)}
        jobs.scale(namespace, 4)
        found = jobs.wait_for_replicas(namespace, 2, pods=4)
        assert kube.condition(found, "Sized")["reason"] == "ManagedByKueue"
        assert {pod["metadata"]["uid"] for pod in kuberay.pods("ray", namespace)} == pods
        assert kube.get("raycluster", "ray", namespace)["spec"]["workerGroupSpecs"][0]["replicas"] == 4


def urgent_job():
    pod = other_pod("any", gpus=4)["spec"] | {"nodeSelector": ON_GPU_NODES, "restartPolicy": "Never"}
    del pod["nodeName"]
    labels = {kueue.QUEUE_LABEL: kueue.QUEUE, kueue.PRIORITY_LABEL: kueue.URGENT}
    metadata = {"name": "urgent", "labels": labels}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {"template": {"spec": pod}},
    }


def test_an_exported_job_fits_where_the_plain_one_does_not_and_again_after_a_preemption(namespace):
    with kueue.queue(namespace, ON_GPU_NODES, gpus=12, topology_aware=True):
        exported.occupy(namespace, "gpu-1", "gpu-3")
        job, cluster = exported.small_job()
        cluster["metadata"]["labels"] = {kueue.QUEUE_LABEL: kueue.QUEUE}
        kube.apply(job, cluster, namespace=namespace)
        kuberay.wait_for_pods("ray", namespace)
        placements.Ray("ray", namespace).wait_for_workers(3)
        placements.wait_for("job", namespace, "DoesNotFit")

        kube.kubectl("delete", "raycluster", "ray", "--cascade=foreground", namespace=namespace)
        kube.apply(*exported.export(job, cluster, flags=FLAGS), namespace=namespace)
        assert exported.racks_of_train(namespace) == ["rack-3", "rack-3"]

        kube.apply(urgent_job(), namespace=namespace)
        placements.wait_for("job", namespace, "WaitingForCluster")
        assert "Preempted" in {each["reason"] for each in kube.items("events", namespace)}
        hold_queue(namespace, "Hold")
        kube.kubectl("delete", "job", "urgent", "--cascade=foreground", namespace=namespace)
        kube.wait_until(lambda: not kube.items("pods", namespace, "ray.io/cluster"), "the Ray pods to go")
        exported.occupy(namespace, "gpu-1", "gpu-6")
        hold_queue(namespace, "None")
        assert exported.racks_of_train(namespace) == ["rack-2", "rack-2"]


def test_segments_and_replicas_are_delivered_whole():
    with (
        faults.fake_nodes(pool_nodes(exported.POOL, *exported.POOL_RACKS)),
        idle_namespace() as namespace,
        kueue.queue(namespace, {POOL_KEY: exported.POOL}, gpus=56, topology_aware=True),
    ):
        kube.apply(*exported.export(*exported.large_job(), flags=FLAGS), namespace=namespace)
        assert exported.pods_in_each_rack(namespace, 14) == [6, 4, 2, 2]
