"""`rlplacement plan` on worker groups that ask to be sized."""

import pytest

from tests.clusters import component
from tests.command_line import placement, ray_cluster, run, run_json, worker_group, write

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
ROLLOUT = component("rollout", replicas=4, minReplicas=1, workers=4, gpu=1)


def sized(name="gpu", by="*", **fields):
    group = worker_group(name, replicas=0, **fields)
    group["template"]["metadata"] = {"annotations": {"rlplacement.io/sized-by": by}}
    return group


@pytest.mark.parametrize(
    ("group", "spec", "nodes", "pods", "shortfall"),
    [
        ({}, {}, "2x4x4", 6, None),
        ({}, {"scale": {"component": "rollout", "replicas": 0}}, "2x4x4", 2, None),
        ({}, {}, "2x2x4", 4, "rollout has 2 of 4 replicas"),
        ({"maxReplicas": 3}, {}, "2x4x4", 3, "rollout has 1 of 4 replicas"),
        ({"numOfHosts": 4}, {}, "2x4x4", 8, None),
        ({}, {"repair": {"spareHostsPer": {"rack": 1}}}, "2x4x4", 8, None),
    ],
)
@pytest.mark.parametrize("output", ["json", "table"])
def test_it_shows_the_pods_that_would_be_asked_for(tmp_path, group, spec, nodes, pods, shortfall, output):
    path = write(tmp_path / "job.yaml", placement(TRAIN, ROLLOUT, **spec), ray_cluster(sized(**group)))
    replicas = pods // group.get("numOfHosts", 1)
    if output == "table":
        assert f"replicas: {replicas} on gpu, which makes {pods} pods" in " ".join(
            run("plan", "-f", path, "--nodes", nodes).output.split()
        )
        return
    report = run_json("plan", "-f", path, "--nodes", nodes)
    assert report["sizing"] == [{"workerGroup": "gpu", "replicas": replicas, "pods": pods}]
    assert (report.get("shortfall"), len(report.get("spareHosts", ()))) == (shortfall, 2 * ("repair" in spec))


def test_workers_with_no_gpu_get_pods_with_none(tmp_path):
    job = placement(TRAIN, component("env", replicas=6, cpu=8))
    path = write(tmp_path / "job.yaml", job, ray_cluster(sized(cpu=16), sized("cpu", gpus=0)))
    report = run_json("plan", "-f", path, "--nodes", "2x4x4")
    assert [each["pods"] for each in report["sizing"]] == [2, 2]


def test_a_job_that_kueue_queues_is_not_sized(tmp_path):
    cluster = ray_cluster(sized() | {"replicas": 3})
    cluster["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
    report = run_json(
        "plan", "-f", write(tmp_path / "job.yaml", placement(TRAIN, ROLLOUT), cluster), "--nodes", "2x4x4"
    )
    assert ("sizing" in report, report["shortfall"]) == (False, "rollout has 1 of 4 replicas")
