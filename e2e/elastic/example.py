"""Runs examples/elastic, for the demo and for a test: one `kubectl create`, and then `kubectl scale`."""

import json

import yaml

from e2e import kube, kuberay
from e2e.cluster.programs import CommandFailed
from e2e.placements import Ray
from tests.paths import ROOT

EXAMPLE = "examples/elastic"


class Job:
    def __init__(self, namespace):
        self.namespace = namespace
        kube.kubectl(
            "create", "configmap", "elastic", "--from-file", ROOT / EXAMPLE / "driver.py", namespace=namespace
        )
        manifest = kuberay.adapt(yaml.safe_load((ROOT / EXAMPLE / "rayjob.yaml").read_text()))
        self.name = kube.create(manifest, namespace=namespace)[0]["metadata"]["name"]

    def scale(self, replicas):
        kube.kubectl("scale", f"rlp/{self.name}", f"--replicas={replicas}", namespace=self.namespace)

    def wait_for_engines(self, count):
        """Returns where the driver says that its actors run, once there is a pod for each and no more."""

        def places():
            status = kube.get("rayjob", self.name, self.namespace).get("status", {})
            assert status.get("jobStatus") != "FAILED", status
            if status.get("jobStatus") != "RUNNING":
                return None
            logs = Ray(status["rayClusterName"], self.namespace).get(f"/api/jobs/{status['jobId']}/logs")[
                "logs"
            ]
            printed = [json.loads(line) for line in logs.splitlines() if line.startswith('{"train"')]
            pods = kuberay.pods(status["rayClusterName"], self.namespace, "worker")
            return printed and (len(printed[-1]["rollout"]), len(pods)) == (count, 2 + count) and printed[-1]

        return kube.wait_until(
            places, f"{count} engines", timeout=480, interval=2, retry=(CommandFailed, OSError)
        )

    def delete(self):
        """Waits until nothing of the job is left."""
        kube.delete("rayjob", self.name, self.namespace)
        kinds = "rayjobs,rayclusters,rlplacements,rlplans,pods,services"
        kube.wait_until(lambda: not kube.items(kinds, self.namespace), "all of the job to go")
