"""Things that happen to a cluster. Each context manager puts back what it changed."""

import contextlib

from e2e import kube
from e2e.cluster import lifecycle
from e2e.cluster.layout import FAKE_KEY, GPU


def kill_node(node, *, evict=False):
    """Cut a node's power. Kubernetes notices after about 25 s, and Ray after about 18.

    Its pods stay, as on a real cluster. With `evict`, wait for NotReady and then force them out, as an
    administrator would, so that KubeRay replaces them.
    """
    lifecycle.backend().kill_node(node)
    if evict:
        kube.wait_until(lambda: kube.get("node", node)["spec"].get("taints"), f"{node} to be tainted")
        kube.kubectl(
            "delete", "pods", "-A", f"--field-selector=spec.nodeName={node}", "--force", "--grace-period=0"
        )


def start_node(node):
    """Boot a killed node, and wait until it takes pods."""

    def heartbeat():
        return kube.get("lease", node, "kube-node-lease")["spec"]["renewTime"]

    # Its status may still say Ready from before.
    last, labels = heartbeat(), kube.get("node", node)["metadata"]["labels"]
    lifecycle.backend().start_node(node)
    kube.wait_until(lambda: heartbeat() != last, f"{node} to report")
    lifecycle.equip(node, labels)


@contextlib.contextmanager
def nodes_down(*nodes, evict=False):
    try:
        for node in nodes:
            kill_node(node)
        for node in nodes if evict else ():
            kill_node(node, evict=True)
        yield
    finally:
        for node in nodes:
            start_node(node)


@contextlib.contextmanager
def api_server(state):
    """Have the API server `paused` (it never answers) or `stopped` (it refuses) for a while."""
    lifecycle.backend().set_api_server(state)
    try:
        yield
    finally:
        lifecycle.backend().set_api_server("running")


@contextlib.contextmanager
def node_labels(nodes, labels):
    """Set labels on some nodes; a value of None removes one."""
    before = {node: kube.get("node", node)["metadata"]["labels"] for node in nodes}
    try:
        for node in nodes:
            kube.patch("node", node, {"metadata": {"labels": labels}})
        yield
    finally:
        for node, old in before.items():
            kube.patch("node", node, {"metadata": {"labels": {key: old.get(key) for key in labels}}})


@contextlib.contextmanager
def cordoned(*nodes):
    try:
        kube.kubectl("cordon", *nodes)
        yield
    finally:
        kube.kubectl("uncordon", *nodes)


def fake_node(name, labels=None, *, gpus=4, cpus=64, memory="512Gi"):
    """A Node object with no kubelet. Pods bind to it and never start; select it by FAKE_KEY=true."""
    capacity = {"cpu": str(cpus), "memory": memory, "pods": "110", GPU: str(gpus)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {FAKE_KEY: "true", "kubernetes.io/hostname": name, **(labels or {})},
        },
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True", "reason": "Fake"}],
        },
    }


@contextlib.contextmanager
def fake_nodes(nodes):
    """Create Node objects that stay Ready: meanwhile Kubernetes notices the death of no node at all."""
    lifecycle.backend().set_node_monitoring(False)
    try:
        kube.create(*nodes)
        yield
    finally:
        kube.kubectl("delete", "--raw", f"/api/v1/nodes?labelSelector={FAKE_KEY}")
        lifecycle.backend().set_node_monitoring(True)
