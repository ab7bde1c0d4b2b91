"""Bring the cluster up and down, and add what both back ends share: labels, fake GPUs and KubeRay."""

import os

from e2e import kube
from e2e.cluster import kuberay_operator, layout, programs
from e2e.cluster.backends import BACKEND_VARIABLE, COMPLETE, backend, check, is_up
from e2e.cluster.layout import GPU, GPU_NODES, GPUS_PER_NODE, KUBECONFIG, NODES, STATE
from e2e.cluster.programs import say


def is_connected():
    return os.environ.get("KUBECONFIG") == str(KUBECONFIG)


def connect():
    """Point this process, and those that it starts, at the cluster."""
    backend().enter()
    _set_environment()


def up(*, for_tests=True):
    """Start the cluster unless it is up, and connect. Return whether it had to be started.

    The demo does without what only the tests need: old Ray images, and a way from the host to the pods.
    """
    with programs.locked("cluster"):
        check(for_tests=for_tests)
        if is_up():
            connect()
            backend().prepare(for_tests=for_tests)
            return False
        backend().destroy()
        say(f"starting the {os.environ[BACKEND_VARIABLE]} cluster; its state and logs are in {STATE}")
        _set_environment()
        try:
            backend().create()
            backend().prepare(for_tests=for_tests)
            for node in NODES:
                equip(node)
            kuberay_operator.install(backend())
        except BaseException:
            for log in sorted(STATE.glob("logs/*.log")):
                say("\n".join([f"end of {log.name}:", *log.read_text(errors="replace").splitlines()[-5:]]))
            backend().destroy()
            raise
        COMPLETE.touch()
        say("up")
        return True


def down():
    with programs.locked("cluster"):
        backend().destroy()


def mend():
    """Undo what an interrupted test may have left: stopped parts, changed labels, taints, fake nodes."""
    backend().resume()
    kube.kubectl("delete", "--raw", f"/api/v1/nodes?labelSelector={layout.FAKE_KEY}")
    # No namespace can be deleted while an API has lost its server.
    kube.kubectl("delete", "apiservices", f"--selector={layout.FAKE_KEY}")
    for node in NODES:
        equip(node)


def equip(node, labels=None):
    """Wait until a node is ready, and give it fake GPUs and these labels, or else its usual ones."""

    def ready():
        found = kube.get("node", node)
        return found if kube.is_true(found, "Ready") and not found["spec"].get("taints") else None

    kube.wait_until(lambda: kube.get("node", node), f"node {node} to register", timeout=300)
    kube.patch(
        "node",
        node,
        {
            "metadata": {"labels": labels or layout.node_labels(node)},
            "spec": {"unschedulable": None, "taints": None},
        },
    )
    kube.wait_until(ready, f"node {node} to be ready and untainted", timeout=300)
    if node in GPU_NODES:
        gpus = {GPU: str(GPUS_PER_NODE)}
        kube.patch("node", node, {"status": {"capacity": gpus, "allocatable": gpus}}, subresource="status")


def _set_environment():
    # On a runner that is itself a pod, clients would prefer that pod's cluster to KUBECONFIG.
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    os.environ["KUBECONFIG"] = str(KUBECONFIG)
    os.environ["KUBECACHEDIR"] = str(STATE / "kubectl")
    os.environ["PATH"] = f"{programs.client('kubectl').parent}{os.pathsep}{os.environ['PATH']}"
