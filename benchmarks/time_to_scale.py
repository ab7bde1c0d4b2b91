"""From `kubectl scale` to Ready, against KubeRay alone bringing up the same pods."""

import statistics
import sys
import time

from benchmarks.on_cluster import rerun_on_cluster
from e2e import install, kube, kuberay
from e2e.cluster import lifecycle
from e2e.elastic.jobs import job, scale, sized_group, wait_for_replicas
from e2e.placements import Ray

ROUNDS = 3
TARGET = 1.5
ADDED = 2


def with_kuberays_probes(group):
    """The tests' pods have a quicker readiness probe than users' do. This leaves it to KubeRay."""
    container = kuberay.ray_container(group)
    del container["readinessProbe"], container["livenessProbe"]
    return group


def wait_until_only(ray, pods):
    selector = "ray.io/node-type=worker"
    kube.wait_until(lambda: len(kube.items("pods", ray.namespace, selector)) == pods, f"{pods} pods")
    ray.wait_for_workers(pods)
    kube.wait_until(lambda: not ray.our_jobs(), "the operator to come to rest")


def through_the_operator(ray):
    began = time.monotonic()
    scale(ray.namespace, 1 + ADDED)
    condition = f"--for=jsonpath={{.status.replicas}}={1 + ADDED}"
    kube.kubectl(
        "wait", condition, "--for=condition=Ready", "rlp/job", "--timeout=300s", namespace=ray.namespace
    )
    seconds = time.monotonic() - began
    scale(ray.namespace, 1)
    wait_until_only(ray, 3)
    return seconds


def with_kuberay_alone(ray):
    """The seconds until the pods are ready."""

    def set_replicas(replicas):
        change = {"op": "add", "path": "/spec/workerGroupSpecs/0/replicas", "value": replicas}
        kube.patch("raycluster", ray.name, [change], ray.namespace)

    began = time.monotonic()
    set_replicas(3 + ADDED)
    condition = f"--for=jsonpath={{.status.readyWorkerReplicas}}={3 + ADDED}"
    kube.kubectl("wait", condition, f"raycluster/{ray.name}", "--timeout=300s", namespace=ray.namespace)
    seconds = time.monotonic() - began
    set_replicas(3)
    wait_until_only(ray, 3)
    return seconds


def measure(group, measure_once, *more):
    with kube.temporary_namespace("scale") as namespace:
        kube.apply(kuberay.ray_cluster("ray", with_kuberays_probes(group)), *more, namespace=namespace)
        if more:
            wait_for_replicas(namespace, 1)
        ray = Ray("ray", namespace)
        wait_until_only(ray, 3)
        kuberay.wait_for_pods("ray", namespace)
        return [measure_once(ray) for _ in range(ROUNDS)]


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator()
    ours = measure(sized_group(), through_the_operator, job(1))
    alone = measure(kuberay.worker_group(replicas=3), with_kuberay_alone)
    for name, seconds in (("kubectl scale to Ready", ours), ("KubeRay alone, to ready pods", alone)):
        print(f"{name}: {', '.join(f'{each:.1f}' for each in seconds)} s")
    ratio = statistics.median(ours) / statistics.median(alone)
    print(f"ratio of the medians {ratio:.2f} (at most {TARGET})")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
