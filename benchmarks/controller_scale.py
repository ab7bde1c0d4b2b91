"""The memory of the controller and its child processes among thousands of objects, and its work at rest."""

import asyncio
import contextlib
import sys
import tempfile
import time

from benchmarks.on_cluster import rerun_on_cluster
from benchmarks.processes import PeakMemory
from e2e import controllers, faults, install, kube, kuberay
from e2e.chaos.world import api_proxy
from e2e.cluster import lifecycle
from e2e.cluster.layout import RACK_KEY, ZONE_KEY
from e2e.placements import Ray, component, placement
from rlplacement.runtime.kube import NODES, PODS, Kube

OBJECTS = 5000
PLACEMENTS = 100
LIMIT_MIB = 250
# Longer than the time between two audits of the cache.
REST_SECONDS = 70
SAMPLE_SECONDS = 0.2


def node(number):
    """With as many labels and images as a cloud's GPU node has."""
    labels = {
        ZONE_KEY: "zone-9",
        RACK_KEY: f"rack-{number // 18}",
        "example.com/instance": f"i-{number:017x}",
    }
    made = faults.fake_node(
        f"fake-{number}", labels | {f"example.com/feature-{n}": "true" for n in range(40)}
    )
    made["status"]["images"] = [
        {"names": [f"example.com/image-{n}@sha256:{n:064x}"], "sizeBytes": n} for n in range(25)
    ]
    return made


def pod(number, model):
    """A copy of a worker that KubeRay made."""
    labels = {**model["metadata"]["labels"], "ray.io/cluster": "large"}
    metadata = {"name": f"large-gpu-worker-{number}", "labels": labels}
    return {"metadata": metadata, "spec": {**model["spec"], "nodeName": f"fake-{number}", "nodeSelector": {}}}


async def add_objects(numbers, namespace, model):
    async with Kube() as api:
        for start in range(0, len(numbers), 20):
            batch = numbers[start : start + 20]
            await asyncio.gather(*(api.create(NODES.path(), node(number)) for number in batch))
            await asyncio.gather(*(api.create(PODS.path(namespace), pod(number, model)) for number in batch))


def peak_mib_after_start(controller):
    controller.kill()
    controller.start()
    controller.wait_until_leading()
    return peak_mib(controller.process.pid, 10)


def peak_mib(pid, seconds):
    memory, deadline = PeakMemory(pid), time.monotonic() + seconds
    while time.monotonic() < deadline:
        memory.sample()
        time.sleep(SAMPLE_SECONDS)
    return memory.mib


def reserve(ray):
    one_worker = component("env", gpu=0)
    kube.create(
        *(placement(f"job-{n}", "ray", one_worker) for n in range(PLACEMENTS)), namespace=ray.namespace
    )

    def all_ready():
        return all(kube.is_true(found, "Ready") for found in kube.items("rlp", ray.namespace))

    kube.wait_until(all_ready, f"{PLACEMENTS} placements", timeout=3600, interval=10)


def measure(controller, api, ray):
    reserve(ray)
    (model,) = kuberay.pods(ray.name, ray.namespace, "worker")
    peaks = [peak_mib_after_start(controller)]
    for half in (range(OBJECTS // 4), range(OBJECTS // 4, OBJECTS // 2)):
        controller.kill()
        asyncio.run(add_objects(half, ray.namespace, model))
        peaks.append(peak_mib_after_start(controller))
    writes = api()["writes"]
    peak = max(peaks[2], peak_mib(controller.process.pid, REST_SECONDS))
    writes, jobs = api()["writes"] - writes, controller.metric("rlplacement_ray_jobs_total")
    growth = peaks[2] / peaks[1]
    for objects, mib in zip((0, OBJECTS // 2, OBJECTS), peaks, strict=True):
        print(f"{objects:5} node and pod objects, {PLACEMENTS} Ready placements: peak {mib:.0f} MiB")
    print(f"Twice the objects: {growth:.2f} times the memory (at most 2), {peak:.0f} MiB (under {LIMIT_MIB})")
    print(f"{REST_SECONDS} s at rest: {writes} API writes but for the Lease, {jobs:.0f} Ray jobs (target 0)")
    return peak < LIMIT_MIB and growth <= 2 and not writes and not jobs


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(controllers.installed_controller_stopped())
        namespace = stack.enter_context(kube.temporary_namespace("scale"))
        kube.apply(kuberay.ray_cluster("ray", kuberay.worker_group(cpus=PLACEMENTS)), namespace=namespace)
        ray = Ray("ray", namespace)
        ray.wait_for_workers(1)
        stack.enter_context(faults.fake_nodes([node(-1)]))
        # With no kubelet to confirm it, a pod goes only by force.
        stack.callback(
            kube.kubectl, "delete", "--raw", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0"
        )
        api = stack.enter_context(api_proxy(folder))
        controller = stack.enter_context(controllers.LocalController(folder, namespace, server=api.url))
        controller.start()
        return int(not measure(controller, api, ray))


if __name__ == "__main__":
    sys.exit(main())
