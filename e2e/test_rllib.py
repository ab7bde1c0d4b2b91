"""examples/rllib: RLlib's own PPO, as a steered RayJob."""

import pytest
import yaml

from e2e import kube, kuberay
from e2e.cluster.layout import ON_GPU_NODES, RACK_OF
from e2e.placements import Ray
from tests.paths import ROOT
from tests.raylab import last_json

EXAMPLE = ROOT / "examples" / "rllib"


def for_the_test_cluster(manifest):
    if manifest["kind"] != "RayJob":
        return manifest
    manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["nodeSelector"] = (
        ON_GPU_NODES
    )
    return kuberay.with_frameworks(kuberay.adapt(manifest))


@pytest.mark.long
def test_ppo_learns_with_its_actors_on_the_planned_hosts(operator, namespace):
    kube.kubectl("create", "configmap", "rllib", f"--from-file={EXAMPLE / 'ppo.py'}", namespace=namespace)
    manifests = yaml.safe_load_all((EXAMPLE / "rayjob.yaml").read_text())
    kube.apply(*map(for_the_test_cluster, manifests), namespace=namespace)

    def finished():
        status = kube.get("rayjob", "rllib", namespace).get("status", {})
        return status if status.get("jobDeploymentStatus") in ("Complete", "Failed") else None

    status = kube.wait_until(finished, "the job to end", timeout=840, interval=2)
    ray = Ray(status["rayClusterName"], namespace)
    log = ray.get(f"/api/jobs/{status['jobId']}/logs")["logs"]
    assert status["jobStatus"] == "SUCCEEDED", log

    result = last_json(log)
    print("rewards:", result["rewards"])
    assert result["rewards"][0] < 40
    assert result["rewards"][-1] >= 150

    records = {row["actor_id"]: row for row in ray.rows("actors")}
    actors = {name: [records[each] for each in ids] for name, ids in result["actors"].items()}
    assert {name: len(set(ids)) for name, ids in result["actors"].items()} == {"train": 2, "env-runners": 4}
    nodes = {name: [each["node_id"] for each in rows] for name, rows in actors.items()}
    assert nodes == result["planned nodes"]

    rack_at = {
        pod["status"]["podIP"]: RACK_OF[pod["spec"]["nodeName"]]
        for pod in kuberay.pods(ray.name, namespace, "worker")
    }
    rack_of = {row["node_id"]: rack_at.get(row["node_ip"]) for row in ray.rows("nodes")}
    first, second = nodes["train"]
    assert first != second
    assert rack_of[first] == rack_of[second]
    a, b, c, d = nodes["env-runners"]
    assert (a, c) == (b, d)
    assert rack_of[a] != rack_of[c]
