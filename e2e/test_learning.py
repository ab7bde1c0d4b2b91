"""examples/learning, as a RayJob with an RLPlacement."""

import pytest
import yaml

from e2e import kube, kuberay
from e2e.placements import Ray
from tests.paths import ROOT
from tests.raylab import last_json

EXAMPLE = ROOT / "examples" / "learning"


@pytest.mark.long
def test_the_reward_rises_on_the_planned_hosts(operator, namespace):
    kube.kubectl(
        "create", "configmap", "learning", f"--from-file={EXAMPLE / 'learn.py'}", namespace=namespace
    )
    manifests = yaml.safe_load_all((EXAMPLE / "rayjob.yaml").read_text())
    kube.apply(*map(kuberay.adapt, manifests), namespace=namespace)

    def finished():
        status = kube.get("rayjob", "learning", namespace).get("status", {})
        return status if status.get("jobDeploymentStatus") in ("Complete", "Failed") else None

    status = kube.wait_until(finished, "the job to end", timeout=720, interval=2)
    log = Ray(status["rayClusterName"], namespace).get(f"/api/jobs/{status['jobId']}/logs")["logs"]
    assert status["jobStatus"] == "SUCCEEDED", log

    result = last_json(log)
    assert result["rewards"][0] < 0.5
    assert result["rewards"][-1] > 0.95
    planned, actual = zip(*result["planned and actual hosts"].values(), strict=True)
    assert planned == actual
    assert (len(actual), len(set(actual))) == (7, 2)
    kube.wait_for_condition("rlp", "learning", namespace, status="False", reason="Released")
