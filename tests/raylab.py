"""Real multi-node Ray on one machine, through `ray start`. Only the GPUs are fake.

    with RayLab() as lab:
        node = lab.add_node(gpus=4, labels={"rack-id": "r1"})
        ray.init(address=lab.address)        # or lab.run(script), or HTTP at lab.dashboard_url
        lab.kill(node)

Run it under `python -m tests.isolated`. Standard library only: the frameworks' environment uses it too.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.isolated import ADDRESSES, has_default_route
from tests.waiting import wait_until

START_ATTEMPTS = 3
OBJECT_STORE_BYTES = 80 * 2**20
# The nodes share one folder of logs, so the head's monitor passes on the output of them all.
NO_LOG_MONITOR = "--include-log-monitor=false"

# Many nodes share few cores: no idle workers, no metrics, slow periodic reports.
FRUGAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports even that reporting is off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "240",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "240000",
    "RAY_worker_register_timeout_seconds": "240",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# A dead node refuses at once; the timeout stays long so that a busy one is not taken for dead.
FAST_FAILURE = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
    "RAY_health_check_timeout_ms": "10000",
}


class StartFailed(RuntimeError):
    pass


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    labels: dict
    session: int


class RayLab:
    """A head, with dashboard and jobs API, and the nodes added to it.

    `token` turns on token authentication. `env` goes to every node.
    `head` takes the arguments of `add_node`; by default it has no CPUs.
    """

    def __init__(self, python=sys.executable, *, fast_failure=False, token=None, env=None, head=None):
        self.python = str(python)
        self.nodes = []
        self.head = None
        self._head_shape = {"cpus": 0, **(head or {})}
        self._env = {**FRUGAL, **(FAST_FAILURE if fast_failure else {}), **(env or {})}
        if token:
            self._env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self._sessions = []
        self._used_ips = {ADDRESSES[0]}

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def start(self):
        if has_default_route():
            raise RuntimeError("Ray must not have a route out: run under `python -m tests.isolated CMD...`")
        # Short, because socket paths under it are limited to 107 bytes.
        self.directory = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
        # With this file in its home, the dashboard does not probe cloud metadata addresses.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self._port, self._dashboard_port = free_port(), free_port()
        self.address = f"{ADDRESSES[0]}:{self._port}"
        self.dashboard_url = f"http://{ADDRESSES[0]}:{self._dashboard_port}"
        self._start_head()
        return self

    def stop(self):
        while self._sessions:
            _kill_session(self._sessions.pop())
        self.nodes = []
        if hasattr(self, "directory"):
            shutil.rmtree(self.directory, ignore_errors=True)

    def add_node(self, *, labels=None, gpus=0, cpus=4, memory=2**33, resources=None, env=None, ip=None):
        """Start a node and wait until Ray lists it. `ip` is one of `ADDRESSES[1:]`; by default a new one."""
        ip = ip or next(address for address in ADDRESSES if address not in self._used_ips)
        self._used_ips.add(ip)
        shape = {"labels": labels, "gpus": gpus, "cpus": cpus, "memory": memory, "resources": resources}
        node = self._start([f"--address={self.address}", NO_LOG_MONITOR], ip, env=env, **shape)
        self.nodes.append(node)
        return node

    def kill(self, node, *, wait=True):
        """End a node's processes with no warning, and by default wait until Ray takes it for dead."""
        self._sessions.remove(node.session)
        _kill_session(node.session)
        if node is not self.head:
            self.nodes.remove(node)
            if wait:
                wait_until(lambda: node.id not in self._alive(), f"Ray to notice that {node.ip} is dead")

    def restart_head(self):
        """Start an empty cluster at the same addresses. Nodes don't outlive their head: add them again."""
        while self._sessions:
            _kill_session(self._sessions.pop())
        self.nodes = []
        self._start_head()

    def get(self, path):
        """Return the JSON at a path of the dashboard."""
        token = self._env.get("RAY_AUTH_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(self.dashboard_url + path, headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    def run(self, script, *, env=None, timeout=300):
        """Run a driver under this lab's interpreter, and return the last JSON list or object it prints."""
        done = subprocess.run(
            [self.python, "-c", textwrap.dedent(script)],
            env={**self._environment(env), "RAY_ADDRESS": self.address},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if done.returncode:
            raise RuntimeError(f"the driver exited with {done.returncode}:\n{done.stdout}\n{done.stderr}")
        return last_json(done.stdout)

    def _environment(self, extra):
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        # A job's entrypoint says `python`, which must be the cluster's own.
        path = f"{Path(self.python).parent}{os.pathsep}{os.environ['PATH']}"
        return {**inherited, "PATH": path, "HOME": str(self.directory), **self._env, **(extra or {})}

    def _start_head(self):
        flags = [
            "--head",
            f"--port={self._port}",
            # This leaves out the autoscaler.
            "--no-monitor",
            "--include-dashboard=true",
            "--dashboard-host=0.0.0.0",
            f"--dashboard-port={self._dashboard_port}",
            f"--temp-dir={tempfile.mkdtemp(prefix='', dir=self.directory)}",
        ]
        self.head = self._start(flags, ADDRESSES[0], **self._head_shape)

    def _start(self, flags, ip, **shape):
        """Ray gives its dashboard and agents a fixed time to start, which a busy machine can miss."""
        for _ in range(START_ATTEMPTS - 1):
            try:
                return self._start_once(flags, ip, **shape)
            except StartFailed as error:
                print(f"trying again: {error}", file=sys.stderr)
                _kill_session(self._sessions.pop())
        return self._start_once(flags, ip, **shape)

    def _start_once(self, flags, ip, *, cpus, gpus=0, memory=2**33, labels=None, resources=None, env=None):
        known = set() if "--head" in flags else set(self._alive())
        command = [self.python, "-m", "ray.scripts.scripts", "start", *flags, f"--node-ip-address={ip}"]
        command += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--memory={memory}"]
        command += [
            f"--object-store-memory={OBJECT_STORE_BYTES}",
            f"--resources={json.dumps(resources or {})}",
        ]
        # The nodes share one network, so none can have the default ports.
        command += [
            f"--dashboard-agent-listen-port={free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        if labels:
            command.append("--labels=" + ",".join(f"{key}={value}" for key, value in labels.items()))
        with tempfile.TemporaryFile("w+") as log:
            starter = subprocess.Popen(
                command,
                env=self._environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._sessions.append(starter.pid)
            if starter.wait(timeout=300):
                log.seek(0)
                raise StartFailed(f"`ray start` failed:\n{log.read()}")
        node_id = wait_until(lambda: next(iter(self._alive().keys() - known), None), f"Ray to list {ip}")
        return Node(node_id, ip, dict(labels or {}), starter.pid)

    def _alive(self):
        rows = wait_until(lambda: self.get("/api/v0/nodes?limit=10000"), "the dashboard", retry=OSError)
        return {row["node_id"]: row for row in rows["data"]["result"]["result"] if row["state"] == "ALIVE"}


def last_json(output):
    """Return the last line of `output` that is a JSON list or object, or None. Ray prints around it."""
    for line in reversed(output.splitlines()):
        if line.startswith(("{", "[")):
            with contextlib.suppress(ValueError):
                return json.loads(line)
    return None


def free_port():
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _processes():
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, _, session = stat.read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(stat.parent.name), int(parent), int(session)


def _kill_session(session):
    """Kill what one `ray start` began: its session, and descendants that left it, as jobs do."""
    while True:
        table = list(_processes())
        doomed = {pid for pid, _, owner in table if owner == session}
        while more := {pid for pid, parent, _ in table if parent in doomed} - doomed:
            doomed |= more
        if not doomed:
            return
        # Stop them all first, so that none sees another die and says goodbye to the head.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        time.sleep(0.05)
