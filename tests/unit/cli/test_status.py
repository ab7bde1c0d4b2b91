from xml.etree import ElementTree

import pytest

from rlplacement import planner
from rlplacement.api.plan import PlannedHost
from rlplacement.api.record import Record, Reservation, Spare, encode_record
from tests.clusters import component, job, racks
from tests.command_line import kube_pod, placement, run, run_json

PARTS = component("train", workers=4, gpu=1), component("rollout", replicas=2, workers=2, gpu=1)


def condition(kind, status, reason, message=""):
    return {
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": "noon",
    }


def live(*conditions, generation=1, observed=1):
    found = placement(*PARTS)
    found["metadata"] |= {"namespace": "team", "uid": "u", "generation": generation}
    return found | {"status": {"observedGeneration": observed, "cluster": "ray", "conditions": conditions}}


def stored(*, broken_replica=None, owner="u", spares=()):
    plan = planner.plan(job(*PARTS), racks([4], [4]))
    keys = {
        plan.groups[each.group].key for each in plan.components[1].workers if each.replica == broken_replica
    }
    reservation = Reservation(3, 1, job(*PARTS), plan, (("host-id", "x"),) * len(plan.hosts), spares=spares)
    record = Record(reservation=reservation, revision=3, broken_since=dict.fromkeys(keys, 0.0))
    return {"metadata": {"ownerReferences": [{"uid": owner}]}, "spec": encode_record(record)}


@pytest.fixture
def cluster(answers):
    answers["rlplacements.rlplacement.io job"] = live(condition("Ready", "True", "Reserved"))
    answers["get rlplacements"] = [live()]
    answers["get rlplans"] = stored()
    answers["get rlplans.rlplacement.io history-"] = None
    return answers


def test_broken_ranks_and_awaited_pods_are_shown(cluster):
    conditions = (
        condition("Ready", "False", "Repairing"),
        condition("Degraded", "True", "HostLost", "a host is gone"),
    )
    gated = kube_pod("w-1", None)
    gated["spec"]["schedulingGates"] = [{"name": "rlplacement.io/steering"}]
    cluster |= {"rlplacements.rlplacement.io job": live(*conditions), "get rlplans": stored(broken_replica=1)}
    cluster["get pods"] = [gated]
    text = run("status", "job").stdout
    assert "Not Ready since noon (Repairing)" in text
    assert "Degraded since noon (HostLost): a host is gone" in text
    assert "Broken: rollout #1" in text
    assert "Awaited: 1 pod held by rlplacement.io/steering (w-1)" in text
    assert "RR!!" in text
    assert [rank["broken"] for rank in run_json("status", "job")["ranks"]] == [False] * 6 + [True] * 2
    assert "Broken: rollout #1" in ElementTree.fromstring(run("status", "job", "-o", "svg").stdout).itertext()


def test_the_fields_of_the_data(cluster):
    cluster["get pods"] = [kube_pod("w-1", None)]
    found = run_json("status", "job")
    assert found["awaitedPods"] == [{"reason": "not scheduled: no reason yet", "pods": ["w-1"]}]
    assert (found["name"], found["namespace"], found["cluster"]) == ("job", "team", "ray")
    assert (found["generation"], found["planGeneration"], found["revision"]) == (1, 1, 3)
    assert [each["reason"] for each in found["conditions"]] == ["Reserved"]


@pytest.mark.parametrize(
    ("observed", "words"), [(1, "has not seen generation 2"), (2, "plan in force is that of generation 1")]
)
def test_an_edit_that_is_not_in_force(cluster, observed, words):
    cluster["rlplacements.rlplacement.io job"] = live(generation=2, observed=observed)
    assert words in run("status", "job").stdout


def test_spares_are_shown(cluster):
    host = PlannedHost("r0-h9", "r0-h9", ("z0", "z0_b0", "z0_b0_r0"))
    cluster["get rlplans"] = stored(spares=(Spare(host, ("host-id", "r0-h9"), {"GPU": 4.0}),))
    assert ["r0-h9", "~~~~", "spare"] in [line.split() for line in run("status", "job").stdout.splitlines()]
    assert run_json("status", "job")["spareHosts"] == ["r0-h9"]


def test_a_predecessors_plan_is_not_shown(cluster):
    cluster["get rlplans"] = stored(owner="earlier")
    assert "ranks" not in run_json("status", "job")
    assert "no plan to draw" in run("status", "job", "-o", "svg", code=2).stderr


@pytest.mark.parametrize(
    "plan", ["forbidden", {"metadata": {"ownerReferences": [{"uid": "u"}]}, "spec": {"format": 9}}]
)
def test_conditions_are_shown_when_the_plan_cannot_be_read(cluster, plan):
    cluster["get rlplans"] = plan
    result = run("status", "rlp/job")
    assert "Ready since noon (Reserved)" in result.stdout
    assert "the plan is not shown" in result.stderr


def test_a_mistyped_name(cluster):
    cluster["rlplacements.rlplacement.io jobb"] = None
    assert "did you mean 'job'?" in run("status", "jobb", "-n", "team", code=2).stderr
