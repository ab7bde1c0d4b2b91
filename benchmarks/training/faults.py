"""The faults. Each strikes on entry, and gives the node back on exit, once the job trains without it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from benchmarks.training.running import WORKER_PODS
from e2e import faults, kube
from e2e.cluster import layout, local
from e2e.cluster.local import nodes


@contextlib.contextmanager
def delete_pod(job, victim):
    kube.delete("pod", victim["pod"], job.namespace, wait=False)
    yield


@contextlib.contextmanager
def drain_node(job, victim):
    flags = ["--delete-emptydir-data", f"--pod-selector={WORKER_PODS}", "--timeout=400s"]
    try:
        with ThreadPoolExecutor() as threads:
            drain = threads.submit(kube.kubectl, "drain", victim["node"], *flags)
            yield
            drain.result()
    finally:
        kube.kubectl("uncordon", victim["node"])


@contextlib.contextmanager
def silence_node(job, victim):
    try:
        # A machine that loses power says nothing, whereas a refused connection would tell Ray at once.
        nodes.unplug(victim["node"])
        # KubeRay never replaces a pod on a dead node. So that the baselines are at their best, the benchmark
        # forces that pod out for them as soon as Kubernetes notices.
        faults.kill_node(victim["node"], evict=not job.setup.is_under_run)
        yield
    finally:
        faults.start_node(victim["node"])


POD_DELETED, DRAINED, SILENT = "A pod is deleted", "A node is drained", "A node goes silent"
STRIKE = {POD_DELETED: delete_pod, DRAINED: drain_node, SILENT: silence_node}


@contextlib.contextmanager
def default_node_monitoring():
    """The test cluster notices a silent node in half of Kubernetes' default time."""
    defaults = {"node-monitor-grace-period": "50s", "node-monitor-period": "5s"}
    try:
        with mock.patch.dict(layout.CONTROLLER_FLAGS, defaults):
            local.set_node_monitoring(True)
        yield
    finally:
        local.set_node_monitoring(True)
