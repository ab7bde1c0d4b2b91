"""The kind back end, for a Linux machine with a Docker engine. Its interface is that of `local`."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from e2e.cluster import images, programs
from e2e.cluster.layout import (
    GPU_NODES,
    KUBECONFIG,
    KUBERNETES_VERSION,
    NODE_GRACE_SECONDS,
    NODES,
    RAY_VERSIONS,
    STATE,
    SYSTEM_NODE,
    ray_image,
)
from e2e.cluster.programs import CommandFailed, call
from tests.paths import CACHE, ROOT
from tests.waiting import wait_until

NAME = "rlplacement"
CONTAINER_OF = {SYSTEM_NODE: f"{NAME}-control-plane"} | {
    node: f"{NAME}-worker{number if number > 1 else ''}" for number, node in enumerate(GPU_NODES, 1)
}
SERVICES = "10.96.0.0/16"
MANIFESTS = "/etc/kubernetes/manifests"


def is_running():
    return bool(call("docker", "ps", "-q", "--filter", f"name=^{CONTAINER_OF[SYSTEM_NODE]}$").strip())


def create():
    STATE.mkdir(parents=True, exist_ok=True)
    (STATE / "kind.json").write_text(json.dumps(configuration()))
    cluster = _cluster()
    cluster.create(config_file=STATE / "kind.json")
    for version in RAY_VERSIONS:
        with tempfile.TemporaryDirectory() as context:
            images.write_ray_context(version, Path(context))
            _build(ray_image(version), context)
        cluster.load_docker_image(ray_image(version))
    resume()


def resume():
    for node in NODES:
        start_node(node)
    set_api_server("running")
    # Tests dial pods and Services directly. The routes go away with Docker's bridge.
    sudo = ["sudo"] if os.geteuid() else []
    for node in NODES:
        template = "jsonpath={.spec.podCIDR} {.status.addresses[0].address}"
        subnet, address = _kubectl("get", "node", node, "-o", template).split()
        for network in [subnet, SERVICES] if node == SYSTEM_NODE else [subnet]:
            call(*sudo, "ip", "route", "replace", network, "via", address)


def destroy():
    call(_kind(), "delete", "cluster", "--name", NAME, "--kubeconfig", KUBECONFIG)
    shutil.rmtree(STATE, ignore_errors=True)


def enter():
    """Nothing to do: the cluster is reached from the machine's own network."""


def configuration():
    def node(name, role, kind):
        registration = {"kind": kind, "nodeRegistration": {"name": name, "taints": []}}
        # Pods mount the checkout, and RLlib's pods also an environment from the cache.
        mounts = [{"hostPath": str(at), "containerPath": str(at), "readOnly": True} for at in (ROOT, CACHE)]
        return {"role": role, "extraMounts": mounts, "kubeadmConfigPatches": [json.dumps(registration)]}

    control_plane = {
        "kind": "ClusterConfiguration",
        "apiServer": {"extraArgs": {"disable-admission-plugins": "TaintNodesByCondition"}},
        "controllerManager": {"extraArgs": {"node-monitor-grace-period": f"{NODE_GRACE_SECONDS}s"}},
    }
    kubelet = {"kind": "KubeletConfiguration", "cpuCFSQuota": False, "nodeLeaseDurationSeconds": 20}
    return {
        "kind": "Cluster",
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "networking": {"serviceSubnet": SERVICES},
        "kubeadmConfigPatches": [json.dumps(control_plane), json.dumps(kubelet)],
        "nodes": [
            node(SYSTEM_NODE, "control-plane", "InitConfiguration"),
            *(node(name, "worker", "JoinConfiguration") for name in GPU_NODES),
        ],
    }


def load_operator_image(image, source):
    _build(image, source)
    call(_kind(), "load", "docker-image", "--name", NAME, "--nodes", CONTAINER_OF[SYSTEM_NODE], image)


def image_of(program):
    return f"{program.published_image}:{program.version}"


def kill_node(node):
    call("docker", "stop", "--signal=KILL", CONTAINER_OF[node])


def start_node(node):
    call("docker", "start", CONTAINER_OF[node])


def set_api_server(state):
    def signal(name):
        # Inside the node's container, where there is only one.
        _on_control_plane(f"pid=$(pidof kube-apiserver) && kill -{name} $pid || true")

    if state == "paused":
        signal("STOP")
    elif state == "stopped":
        _on_control_plane(f"mv {MANIFESTS}/kube-apiserver.yaml /root/")
        signal("KILL")
    else:
        signal("CONT")
        _on_control_plane(f"[ ! -e /root/kube-apiserver.yaml ] || mv /root/kube-apiserver.yaml {MANIFESTS}/")
        wait_until(lambda: _kubectl("get", "--raw", "/readyz"), "the API server", retry=CommandFailed)


def set_node_monitoring(on):
    flag = "--controllers=*,bootstrapsigner,tokencleaner" + ("" if on else ",-node-lifecycle-controller")
    _on_control_plane(f"sed -i 's/--controllers=.*/{flag}/' {MANIFESTS}/kube-controller-manager.yaml")
    running = ["get", "pods", "-n", "kube-system", "-l", "component=kube-controller-manager", "-o", "json"]
    wait_until(lambda: f'"{flag}"' in _kubectl(*running), "the controllers to restart", interval=1)


def docker_runs():
    return (
        bool(shutil.which("docker")) and subprocess.run(["docker", "ps"], capture_output=True).returncode == 0
    )


def _build(image, context):
    # `kind load` can fail on an image with a provenance attestation.
    call("docker", "build", "--provenance=false", "-t", image, context)


def _cluster():
    from pytest_kind import KindCluster

    # Given no paths, pytest-kind downloads a kind and a kubectl that are years old.
    node_image = f"kindest/node:v{KUBERNETES_VERSION}"
    return KindCluster(NAME, KUBECONFIG, node_image, _kind(), programs.client("kubectl"))


def _kind():
    return programs.GoProgram("sigs.k8s.io/kind", "v0.31.0").binary()


def _kubectl(*arguments):
    return call(programs.client("kubectl"), "--kubeconfig", KUBECONFIG, *arguments)


def _on_control_plane(script):
    call("docker", "exec", CONTAINER_OF[SYSTEM_NODE], "sh", "-c", script)
