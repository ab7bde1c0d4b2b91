"""The local back end: real kubelets in namespaces of this machine, with no Docker and no route out.

The control plane has one network namespace, with a bridge that the nodes plug into. No namespace has a name:
each lives as long as its processes, so a killed run leaves only files and empty cgroups for `destroy`.
"""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster import kuberay_operator, programs
from e2e.cluster.layout import GPU_NODES, NODES, STATE
from e2e.cluster.local import buildah, controlplane, nodes, pki
from e2e.cluster.local.controlplane import enter, set_api_server, set_node_monitoring
from e2e.cluster.local.nodes import kill_node, start_node
from e2e.cluster.local.processes import Process

__all__ = ["enter", "kill_node", "set_api_server", "set_node_monitoring", "start_node"]

CGROUP_V1 = Path("/sys/fs/cgroup/memory")
# From this version on, Go fetches the newer toolchain that a module asks for.
OLDEST_GO = (1, 21)


def obstacles():
    """Yield what this back end needs of the machine itself, and does not find."""
    if os.geteuid() != 0:
        yield "root"
    elif not _may_unshare():
        yield "the right to make namespaces"
    if not CGROUP_V1.is_dir():
        yield "cgroup v1"
    if (packages := programs.missing_debian_packages()) and not _is_debian():
        yield f"Debian, or else the packages {' '.join(packages)}"


def missing(*, for_tests, is_up):
    """Yield each thing that the user has to provide. The demo needs as much as the tests do."""
    if is_up:
        return
    yield from obstacles()
    if shutil.which("go"):
        version = re.search(r"go(\d+)\.(\d+)", programs.call("go", "version", cwd="/"))
        if tuple(map(int, version.groups())) < OLDEST_GO:
            yield f"Go {'.'.join(map(str, OLDEST_GO))} or later, which builds KubeRay: this is {version[0]}"


def is_running():
    return controlplane.NETWORK.pid is not None


def create():
    programs.install_debian_packages()
    with ThreadPoolExecutor() as pool:
        # The compiler uses the cores while the images wait for their downloads.
        pool.submit(kuberay_operator.program().binary)
        buildah.seed()
    pki.write_all()
    controlplane.make_network()
    enter()
    resume()


def prepare(*, for_tests):
    """Nothing to do: the nodes share every Ray image, and the routes are in the cluster's own network."""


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


def load_operator_image_for_workers(image, source):
    with buildah.operator_archive(image, source) as archive:
        for node in GPU_NODES:
            nodes.ctr("images", "import", archive, node=node)


def image_of(program):
    """Give the system node an image that runs a Go program, and return the image's name."""
    image = f"localhost/{program.name}:{program.version}"
    if image not in nodes.ctr("images", "list", "-q").split():
        with buildah.program_archive(image, program.binary()) as archive:
            nodes.ctr("images", "import", archive)
    return image


def _may_unshare():
    """Root in a container may not."""
    probe = ["unshare", "--net", "--mount", "true"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


def _is_debian():
    release = Path("/etc/os-release")
    return release.exists() and "ID=debian" in release.read_text().split()
