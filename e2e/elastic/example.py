"""Runs examples/elastic, for the demo and for a test: one `kubectl create`, and then `kubectl scale`."""

import json

import yaml

from e2e import kube, kuberay
from e2e.cluster.programs import CommandFailed
from tests.paths import ROOT

EXAMPLE = "examples/elastic"


class Job:
    def __init__(self, namespace, **spec):
        """`spec` has further fields for the placement."""
        self.namespace = namespace
        kube.kubectl(
            "create", "configmap", "elastic", "--from-file", ROOT / EXAMPLE / "driver.py", namespace=namespace
        )
        manifest = kuberay.adapt(yaml.safe_load((ROOT / EXAMPLE / "rayjob.yaml").read_text()))
        if spec:
            manifest["metadata"]["annotations"]["rlplacement.io/placement"] += yaml.safe_dump(spec)
        self.name = kube.create(manifest, namespace=namespace)[0]["metadata"]["name"]

    def scale(self, replicas):
        kube.kubectl("scale", f"rlp/{self.name}", f"--replicas={replicas}", namespace=self.namespace)

    def status(self):
        found = kube.get("rayjob", self.name, self.namespace).get("status", {})
        assert found.get("jobStatus") != "FAILED", found
        return found

    def places(self):
        """Where the driver has last said that its actors run, or None."""
        if (status := self.status()).get("jobStatus") != "RUNNING":
            return None
        # Read in the head pod, since the demo on kind has no route to the dashboard.
        log = f"/tmp/ray/session_latest/logs/job-driver-{status['jobId']}.log"
        logs = kuberay.execute(status["rayClusterName"], self.namespace, "cat", log)
        return next(
            (json.loads(line) for line in logs.splitlines()[::-1] if line.startswith('{"train"')), None
        )

    def wait_for_engines(self, count):
        """Returns the places, once there is a pod for each actor and no more."""

        def reached():
            if (places := self.places()) is None:
                return None
            pods = kuberay.pods(self.status()["rayClusterName"], self.namespace, "worker")
            return (len(places["rollout"]), len(pods)) == (count, 2 + count) and places

        return kube.wait_until(
            reached, f"{count} engines", timeout=480, interval=2, retry=(CommandFailed, OSError)
        )

    def delete(self):
        """Waits until nothing of the job is left."""
        kube.delete("rayjob", self.name, self.namespace)
        kinds = "rayjobs,rayclusters,rlplacements,rlplans,pods,services"
        kube.wait_until(lambda: not kube.items(kinds, self.namespace), "all of the job to go")
