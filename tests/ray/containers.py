"""Runs the commands of pods with the real `ray`, as a kubelet would."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.isolated import ADDRESSES
from tests.raylab import FRUGAL, OBJECT_STORE_BYTES
from tests.unit.webhook.pods import process_of
from tests.waiting import wait_until

READ_NODES = """
    import json, ray
    ray.init()
    print(json.dumps({node["NodeName"]: node for node in ray.nodes()}))
"""


def joining_flags(lab, name, index):
    """What `ray start` needs in order to join the lab. `index` counts the nodes from 1."""
    return [
        f"--address={lab.address}",
        f"--node-name={name}",
        f"--node-ip-address={ADDRESSES[index]}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        f"--dashboard-agent-listen-port={7000 + index}",
    ]


def run_containers(lab, pods):
    """Takes pods by the names of their Ray nodes, and returns what `ray.nodes()` says of each."""
    path = f"{Path(lab.python).parent}:{os.environ['PATH']}"
    (lab.directory / ".bash_profile").write_text(f"PATH={path}")

    def listed():
        nodes = lab.run(READ_NODES)
        return {name: nodes[name] for name in pods} if pods.keys() <= nodes.keys() else None

    with contextlib.ExitStack() as stack:
        for name, pod in pods.items():
            argv, env = process_of(pod)
            env |= FRUGAL | {"PATH": path, "HOME": str(lab.directory), "TMPDIR": str(lab.directory)}
            env |= {"RAY_AUTH_MODE": "disabled"}
            container = subprocess.Popen(argv, env=env, start_new_session=True)
            stack.callback(_end_group, container.pid)
            assert container.wait(timeout=300) == 0, name
        return wait_until(listed, "every node to be listed")


def _end_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
