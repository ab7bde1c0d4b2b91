"""Refuses a job that a restart would silently send back to its first step."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import ray

from rlplacement.client import probes
from rlplacement.client.launcher_link import refuse
from rlplacement.client.placement import Placement
from rlplacement.topology.ray_start import GENERATED_VARIABLE

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# A mounted bucket may take a moment to show a file that another host has written.
VISIBLE_WITHIN_SECONDS = 10.0


def refuse_settings(problems: Iterable[str]) -> None:
    """Each problem names a setting, and says what to change."""
    if found := list(problems):
        refuse(f"this job could not resume after a restart: {'; '.join(found)}")


def folder_problems(setting: str, folder: str | os.PathLike[str], placement: Placement) -> Iterator[str]:
    """Call this in the process that looks for the last checkpoint. The trainers write the checkpoints."""
    if _URL.match(os.fspath(folder)):
        return
    path = Path(folder).resolve()
    # KubeRay sets the variable in its pods. On a machine, even the root file system outlives the job.
    if GENERATED_VARIABLE in os.environ and (
        disk := pod_disk(path, Path("/proc/self/mountinfo").read_text())
    ):
        yield f"{setting} is {path}, on {disk}, which ends with the pod: use a volume that all pods share"
    elif hosts := _hosts_that_do_not_share(path, placement):
        yield (
            f"{setting} is {path}, and what is written there does not show on the host {hosts[0]}: "
            "use storage that all hosts share"
        )


def pod_disk(path: PurePosixPath | Path, mountinfo: str) -> str | None:
    """Names the storage under an absolute path if it is the pod's own, from /proc/self/mountinfo."""
    mounts = []
    for line in mountinfo.splitlines():
        fields, _, tail = line.partition(" - ")
        source, point = map(_unescape, fields.split()[3:5])
        if path.is_relative_to(point):
            mounts.append((point, source, tail.split()[0]))
    # The deepest mount counts, and the later of two in one place. A sandbox may not list its root.
    point, source, kind = max(reversed(mounts), key=lambda mount: len(mount[0]), default=("/", "", ""))
    if point == "/":
        return "the container's own file system"
    if "kubernetes.io~empty-dir" in source:
        return "an emptyDir volume"
    return "a volume in memory" if kind in ("tmpfs", "ramfs") else None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _hosts_that_do_not_share(path: Path, placement: Placement) -> list[str]:
    """No mount table tells a node's own disk from a shared one, so this writes a file and looks for it."""
    trainers = placement.by_role("Train") or placement.values()
    hosts = {node.node_id: node.host for component in trainers for node in component.nodes}
    marker = path / f".rlplacement-{uuid.uuid4().hex}"
    try:
        path.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError:
        # This process may only need to read the folder. If it must write, the framework says so.
        return []

    # Ray sends a nested function by value, so the trainers' hosts need no rlplacement.
    def appears(file: Path, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not os.access(file, os.F_OK) and time.monotonic() < deadline:
            time.sleep(0.5)
        return os.access(file, os.F_OK)

    try:
        looking = probes.start_on_nodes(appears, dict.fromkeys(hosts, (marker, VISIBLE_WITHIN_SECONDS)))
        seen = dict(zip(looking, ray.get(list(looking.values())), strict=True))
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()
    return sorted(hosts[node_id] for node_id, is_seen in seen.items() if not is_seen)
