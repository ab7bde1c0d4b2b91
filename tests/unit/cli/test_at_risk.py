"""What `plan`, `status` and `doctor` make of nodes at risk."""

import pytest

from rlplacement.api.names import AVOID
from tests.clusters import component
from tests.command_line import (
    kube_list,
    kube_node,
    placement,
    ray_cluster,
    run,
    run_json,
    worker_group,
    write,
)
from tests.simulation.api_server import merged
from tests.simulation.test_at_risk import DISRUPTED, MARKS
from tests.unit.cli.test_doctor import OURS, deployment, finding, healthy, ray_pod
from tests.unit.cli.test_status import condition, live

__all__ = ["healthy"]

JOB = placement(component("train", gpu=2))
AT_RISK = condition("AtRisk", "True", "NodesAtRisk", "a is cordoned: train replica 0 ranks 0-3")


def cluster_tolerating(toleration):
    return ray_cluster(worker_group(gpus=2, pod={"tolerations": [toleration]}))


def annotated(body, text):
    return merged(body, {"metadata": {"annotations": {AVOID: text}}})


@pytest.fixture
def plan(tmp_path):
    def plan(manifests, *nodes, code):
        files = write(tmp_path / "job.yaml", *manifests), write(tmp_path / "nodes.yaml", kube_list(*nodes))
        return run_json("plan", "-f", files[0], "--nodes", files[1], code=code)

    return plan


@pytest.mark.parametrize("pods", [[], [cluster_tolerating({"operator": "Exists"})]])
@pytest.mark.parametrize("cause", MARKS)
def test_plan_leaves_a_node_at_risk_out(plan, cause, pods):
    assert f"1 {cause}" in plan([JOB, *pods], merged(kube_node("a"), MARKS[cause]), code=1)["reason"]


def test_plan_uses_a_node_whose_taint_the_pods_were_meant_to_tolerate(plan):
    manifests = JOB, cluster_tolerating({"key": DISRUPTED["key"]})
    assert plan(manifests, kube_node("a", taints=[DISRUPTED]), kube_node("head", gpus=0), code=0)["fits"]


def test_plan_on_whole_nodes_takes_a_pools_own_taint_as_tolerated(plan):
    assert plan([JOB], kube_node("a", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]), code=0)[
        "fits"
    ]


@pytest.mark.parametrize(("named", "used"), [("a", "b"), ("b, gone", "a")])
def test_plan_stays_off_the_nodes_that_the_placement_names(plan, named, used):
    found = plan([annotated(JOB, named)], kube_node("a"), kube_node("b"), code=0)
    assert [rank["host"] for rank in found["ranks"]] == [used]


def test_plan_on_a_live_cluster_has_the_installations_signals(answers, tmp_path):
    signals = {"name": "RLPLACEMENT_RISK_SIGNALS", "value": '{"labels": ["example.com/*"]}'}
    answers[OURS] = [deployment("controller", env=[signals])]
    answers |= {"get nodes": [kube_node("a", labels={"example.com/going": "soon"})], "get pods": []}
    refusal = run_json("plan", "-f", write(tmp_path / "job.yaml", JOB), code=1)
    assert "1 labelled example.com/going" in refusal["reason"]


def test_status_names_the_nodes_only_while_they_are_at_risk(answers):
    answers["rlplacements.rlplacement.io job"] = live(AT_RISK)
    assert f"AtRisk since noon (NodesAtRisk): {AT_RISK['message']}" in run("status", "job").stdout
    answers["rlplacements.rlplacement.io job"] = live(condition("AtRisk", "False", "NoNodeAtRisk"))
    assert "AtRisk" not in run("status", "job").stdout


@pytest.mark.parametrize(
    ("changes", "result", "words"),
    [
        ({"get rlplacements": [live(AT_RISK)], "get nodes": "forbidden"}, "warning", AT_RISK["message"]),
        ({"get nodes": [kube_node("a", taints=[DISRUPTED])]}, "ok", "a is tainted karpenter.sh/disrupted"),
        ({"get rlplacements": [annotated(live(), "a,typo")]}, "warning", "names 'typo', which is no node"),
        ({"get rlplacements": [annotated(live(), "a")], "get nodes": "forbidden"}, "ok", "no placement"),
        ({"get pods": [ray_pod({AVOID: "true"})]}, "warning", "belongs on a placement"),
    ],
)
def test_doctor(healthy, changes, result, words):
    healthy |= changes
    found = finding("at-risk")
    assert (found["result"], words in found["detail"]) == (result, True), found
