"""The local back end: real kubelets in namespaces of this machine, with no Docker and no route out.

The control plane has one network namespace, with a bridge that the nodes plug into. No namespace has a name:
each lives as long as its processes, so a killed run leaves only files and empty cgroups for `destroy`.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster import kuberay_operator, programs
from e2e.cluster.layout import NODES, STATE
from e2e.cluster.local import buildah, controlplane, nodes, pki
from e2e.cluster.local.controlplane import enter, set_api_server, set_node_monitoring
from e2e.cluster.local.nodes import kill_node, start_node
from e2e.cluster.local.processes import Process

__all__ = ["enter", "kill_node", "set_api_server", "set_node_monitoring", "start_node"]


def is_running():
    return controlplane.NETWORK.pid is not None


def create():
    _check_machine()
    programs.install_debian_packages()
    with ThreadPoolExecutor() as pool:
        # The compiler uses the cores while the images wait for their downloads.
        pool.submit(kuberay_operator.program().binary)
        buildah.seed()
    pki.write_all()
    controlplane.make_network()
    enter()
    resume()


def resume():
    """Start whatever is not running."""
    controlplane.start()
    for node in NODES:
        start_node(node)


def destroy():
    for node in NODES:
        kill_node(node)
    for process in Process.recorded():
        process.kill()
    shutil.rmtree(STATE, ignore_errors=True)


def load_operator_image(image, source):
    """Build the Dockerfile in `source` and give the image to the system node, unless it is there."""
    if image not in nodes.ctr("images", "list", "-q").split():
        with buildah.operator_archive(image, source) as archive:
            nodes.ctr("images", "import", archive)


def image_of(program):
    """Give the system node an image that runs a Go program, and return the image's name."""
    image = f"localhost/{program.name}:{program.version}"
    if image not in nodes.ctr("images", "list", "-q").split():
        with buildah.program_archive(image, program.binary()) as archive:
            nodes.ctr("images", "import", archive)
    return image


def _check_machine():
    advice = "or start a Docker engine, and kind is used instead"
    if os.geteuid() != 0:
        raise programs.MissingPrerequisite(f"the local back end needs root: use sudo, {advice}")
    if not Path("/sys/fs/cgroup/memory").is_dir():
        raise programs.MissingPrerequisite(f"the local back end needs cgroup v1: boot with it, {advice}")
