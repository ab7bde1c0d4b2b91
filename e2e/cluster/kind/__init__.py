"""The kind back end, for a Linux machine with a Docker engine. Its interface is that of `local`."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from e2e.cluster import images, programs
from e2e.cluster.kind import docker, routes
from e2e.cluster.kind.configuration import CONTAINER_OF, NAME, NODE_IMAGE, configuration
from e2e.cluster.kind.machine import missing
from e2e.cluster.layout import (
    KEEP_FILE,
    KUBECONFIG,
    NODES,
    SERVICES,
    STATE,
    SYSTEM_NODE,
    ray_image,
    ray_versions,
)
from e2e.cluster.programs import CommandFailed, call, say
from tests.waiting import wait_until

__all__ = ["missing"]

CONFIGURATION = STATE / "kind.json"
ADDRESSES = STATE / "addresses.json"
# Holds an empty file for each image that the nodes have.
LOADED = STATE / "images"
MANIFESTS = "/etc/kubernetes/manifests"
# The Deployments that come with kind, by namespace.
ADD_ONS = {"kube-system": "coredns", "local-path-storage": "local-path-provisioner"}


def has_state():
    return CONFIGURATION.exists()


def is_running():
    return bool(docker.engine()) and docker.is_running(CONTAINER_OF[SYSTEM_NODE])


def create():
    LOADED.mkdir(parents=True)
    CONFIGURATION.write_text(json.dumps(configuration()))
    docker.create_network()
    _create_nodes()
    # kind's own policy would bring the cluster back after a reboot, with its addresses shuffled.
    call("docker", "update", "--restart=no", *CONTAINER_OF.values())
    ADDRESSES.write_text(json.dumps({node: docker.address_of(CONTAINER_OF[node]) for node in NODES}))
    for container in CONTAINER_OF.values():
        call("docker", "exec", container, "install", "-D", "/dev/null", f"/var/{KEEP_FILE}")
    # A test may kill any other node, and must not take DNS with it.
    pinned = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": SYSTEM_NODE}}}}}
    for namespace, name in ADD_ONS.items():
        _kubectl("patch", "deployment", name, "-n", namespace, "-p", json.dumps(pinned))


def prepare(*, for_tests):
    """Add what the demo or the tests need, and the cluster lacks."""
    # The routes come before the builds, while sudo still remembers the password.
    if for_tests:
        addresses = _addresses()
        routes.add(
            {_pod_subnet(node): addresses[node] for node in NODES} | {SERVICES: addresses[SYSTEM_NODE]}
        )
    for version in ray_versions(for_tests):
        if not _record_of(ray_image(version)).exists():
            _load(ray_image(version), _ray_archive(version), NODES)


def resume():
    for node in NODES:
        start_node(node)
    set_api_server("running")


def destroy():
    # With state and no engine this fails, and keeps the state: the nodes are still in that engine.
    if has_state() or docker.engine():
        docker.remove_cluster()
    shutil.rmtree(STATE, ignore_errors=True)


def enter():
    """Nothing to do: the cluster is reached from the machine's own network."""


def load_operator_image(image, source):
    """Build the Dockerfile in `source` and give the image to the system node, unless it is there."""
    if not _record_of(image).exists():
        with tempfile.TemporaryDirectory() as folder:
            docker.build_archive(image, source, Path(folder, "image.tar"))
            _load(image, Path(folder, "image.tar"), [SYSTEM_NODE])


def load_operator_image_for_workers(image, source):
    with tempfile.TemporaryDirectory() as folder:
        docker.build_archive(image, source, Path(folder, "image.tar"))
        _load(image, Path(folder, "image.tar"), NODES)


def image_of(program):
    return f"{program.published_image}:{program.version}"


def kill_node(node):
    docker.kill(CONTAINER_OF[node])


def start_node(node):
    docker.start(CONTAINER_OF[node], _addresses()[node])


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


def _create_nodes():
    from pytest_kind import KindCluster

    kind, kubectl = _kind(), programs.client("kubectl")
    # pytest-kind makes a folder in the working directory, and downloads old programs unless given paths.
    with contextlib.chdir(STATE):
        try:
            KindCluster(NAME, KUBECONFIG, NODE_IMAGE, kind, kubectl).create(config_file=CONFIGURATION)
        except subprocess.CalledProcessError:
            raise CommandFailed(
                "kind could not create the cluster, for the reason that it gives above"
            ) from None


def _ray_archive(version):
    def make(folder):
        folder.mkdir()
        with tempfile.TemporaryDirectory() as context:
            images.write_ray_context(version, Path(context))
            docker.build_archive(ray_image(version), context, folder / "image.tar")

    return programs.cached(f"ray-image-{version}", images.ray_files(version), make) / "image.tar"


def _load(image, archive, nodes):
    say(f"loading {image}")
    containers = ",".join(CONTAINER_OF[node] for node in nodes)
    call(_kind(), "load", "image-archive", "--name", NAME, "--nodes", containers, archive)
    _record_of(image).touch()


def _record_of(image):
    return LOADED / programs.digest(image)


def _addresses():
    return json.loads(ADDRESSES.read_text())


def _pod_subnet(node):
    query = ["get", "node", node, "-o", "jsonpath={.spec.podCIDR}"]
    return wait_until(lambda: _kubectl(*query), f"the pod subnet of {node}")


def _kind():
    # kind reads both from the environment alone, and pytest-kind starts it with ours.
    os.environ.update(KIND_EXPERIMENTAL_PROVIDER="docker", KIND_EXPERIMENTAL_DOCKER_NETWORK=NAME)
    return programs.kind()


def _kubectl(*arguments):
    return call(programs.client("kubectl"), "--kubeconfig", KUBECONFIG, *arguments)


def _on_control_plane(script):
    call("docker", "exec", CONTAINER_OF[SYSTEM_NODE], "sh", "-c", script)
