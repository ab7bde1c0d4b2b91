"""What kind needs of the Docker engine and of the machine under it."""

import contextlib
import os
import shutil
from pathlib import Path

from e2e.cluster.kind import docker, routes
from e2e.cluster.layout import NODES, ray_versions

GIB = 2**30
OLDEST_DOCKER = (20, 10)
# The pods of the system node request 1.5 CPUs.
CPUS = 2
# These three are estimates. Every node keeps a copy of its own of each image.
MEMORY_GIB = 4
DISK_GIB_PER_NODE = 0.5
DISK_GIB_PER_RAY_IMAGE = 1
INOTIFY = Path("/proc/sys/fs/inotify")
# All nodes draw on one user's limits, and many distributions allow only 128 instances.
INOTIFY_LIMITS = {"max_user_instances": 512, "max_user_watches": 65536}


def missing(*, for_tests, is_up):
    """Yield each thing that the user has to provide."""
    engine = docker.engine()
    if not engine:
        yield "a Docker engine that this user may use: `docker info` finds none"
    elif not (endpoint := docker.endpoint()).startswith("unix://"):
        yield f"a Docker engine on this machine, as the nodes mount the checkout: this one is at {endpoint}"
    else:
        yield from _missing_in_engine(engine, for_tests)
        if not is_up:
            yield from _missing_disk(engine, for_tests)
    # Docker Desktop's virtual machine has limits of its own.
    if not engine or engine["KernelVersion"] == os.uname().release:
        yield from _missing_inotify()
    if for_tests:
        yield from routes.missing()


def _missing_in_engine(engine, for_tests):
    version = engine["ServerVersion"]
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if numbers and numbers < OLDEST_DOCKER:
        yield f"Docker {'.'.join(map(str, OLDEST_DOCKER))} or later: this is {version}"
    if engine["DockerRootDir"].startswith("/var/snap/"):
        yield "a Docker that is not a snap, which can read neither /tmp nor ~/.cache"
    if engine["NCPU"] < CPUS:
        yield f"{CPUS} CPUs for Docker: it has {engine['NCPU']}"
    if engine["MemTotal"] < MEMORY_GIB * GIB:
        yield f"{MEMORY_GIB} GiB of memory for Docker: it has {engine['MemTotal'] / GIB:.1f}"
    is_rootless = "name=rootless" in (engine["SecurityOptions"] or [])
    has_limits = engine["CgroupDriver"] != "none" and all(
        engine[limit] for limit in ("MemoryLimit", "PidsLimit", "CPUShares")
    )
    if is_rootless and not (engine.get("CgroupVersion") == "2" and has_limits):
        yield "cgroup v2 with delegation, for rootless Docker: https://kind.sigs.k8s.io/docs/user/rootless/"
    if for_tests and (is_rootless or _is_desktop(engine)):
        yield (
            "a Docker engine that runs as root on the host: the tests dial pods, and the host cannot reach"
            " those of rootless Docker or Docker Desktop (`make demo` does not have to)"
        )


def _missing_disk(engine, for_tests):
    folder = engine["DockerRootDir"]
    wanted = len(NODES) * (DISK_GIB_PER_NODE + DISK_GIB_PER_RAY_IMAGE * len(ray_versions(for_tests)))
    # The folder may be one that this user cannot see, such as that in Docker Desktop's virtual machine.
    with contextlib.suppress(OSError):
        if not _is_desktop(engine) and (free := shutil.disk_usage(folder).free / GIB) < wanted:
            yield f"{wanted:g} GiB of free disk in {folder}: it has {free:.1f}"


def _missing_inotify():
    low = [
        f"fs.inotify.{name}={least}"
        for name, least in INOTIFY_LIMITS.items()
        if (INOTIFY / name).exists() and int((INOTIFY / name).read_text()) < least
    ]
    if low:
        yield f"inotify limits for {len(NODES)} nodes: run `sudo sysctl {' '.join(low)}`"


def _is_desktop(engine):
    return "Docker Desktop" in engine["OperatingSystem"]
