"""The controller as a local process with its own service account, so that it can be killed or measured."""

import base64
import contextlib
import json
import os
import subprocess
import sys
import urllib.error
from pathlib import Path

from e2e import install, kube
from e2e.placements import fetch
from tests.raylab import free_port

ACCOUNT = f"{install.RELEASE}-controller"


@contextlib.contextmanager
def installed_controller_stopped():
    def scale(count):
        kube.kubectl("scale", f"deployment/{ACCOUNT}", f"--replicas={count}", namespace=install.NAMESPACE)

    replicas = kube.get("deployment", ACCOUNT, install.NAMESPACE)["spec"]["replicas"]
    scale(0)
    try:
        kube.wait_until(lambda: not install.operator_pods("controller"), "the installed controller to stop")
        yield
    finally:
        scale(replicas)
        install.wait_for_rollout("controller")


def api_server(folder):
    """The API server's address, and a file with its authority."""
    cluster = json.loads(kube.kubectl("config", "view", "--flatten", "--minify", "-o", "json"))["clusters"][0]
    authority = Path(folder) / "ca.crt"
    authority.write_bytes(base64.b64decode(cluster["cluster"]["certificate-authority-data"]))
    return cluster["cluster"]["server"], authority


class LocalController:
    """Its Lease is in `lease_namespace`, so two with different ones both lead."""

    def __init__(self, folder, lease_namespace, *, server=None, env=None):
        self.lease_namespace, self.process, self.port = lease_namespace, None, None
        self.log = Path(folder) / f"controller-{lease_namespace}.log"
        address, authority = api_server(folder)
        token = kube.kubectl("create", "token", ACCOUNT, "--duration=6h", namespace=install.NAMESPACE).strip()
        config = Path(folder) / f"{lease_namespace}.kubeconfig"
        cluster = {"server": server or address, "certificate-authority": str(authority)}
        config.write_text(
            json.dumps(
                {
                    "current-context": "test",
                    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                    "clusters": [{"name": "test", "cluster": cluster}],
                    "users": [{"name": "test", "user": {"token": token}}],
                }
            )
        )
        self._env = {**os.environ, "KUBECONFIG": str(config), "POD_NAMESPACE": lease_namespace, **(env or {})}
        role = ["--verb=get,create,update", "--resource=leases"]
        kube.kubectl("create", "role", "lease", *role, namespace=lease_namespace)
        binding = ["--role=lease", f"--serviceaccount={install.NAMESPACE}:{ACCOUNT}"]
        kube.kubectl("create", "rolebinding", "lease", *binding, namespace=lease_namespace)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        # Spares the wait for a killed holder's Lease to expire.
        kube.delete("lease", "rlplacement-controller", self.lease_namespace)
        self.port = free_port()
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "rlplacement.controller", f"--port={self.port}"]
            self.process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)

    def wait_until_leading(self):
        kube.wait_until(
            lambda: self.metric("rlplacement_leader"), "the controller to lead", retry=OSError, interval=0.3
        )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def liveness(self):
        """What the liveness probe says: `ok`, or why the kubelet should restart it."""
        try:
            return fetch(f"http://127.0.0.1:{self.port}/healthz")
        except urllib.error.HTTPError as failed:
            return failed.read().decode()

    def logged_bugs(self):
        """Our own log lines that have a traceback. kopf logs one for any failed request."""
        return [
            line
            for line in self.log.read_text().splitlines()
            if '"logger": "rlplacement.' in line and "Traceback" in line
        ]

    def metric(self, name):
        """The sum over all labels."""
        lines = fetch(f"http://127.0.0.1:{self.port}/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.split("{")[0].split()[0] == name)
