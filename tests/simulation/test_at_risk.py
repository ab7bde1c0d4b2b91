"""A node that may go soon is reported, and gets nothing new. Nothing here evacuates."""

import pytest

from rlplacement.api import names
from rlplacement.topology.notices import decode_notices
from tests.simulation.manifests import GPU, component, nodes, placement, pod_spec, ray_cluster, workers

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
SMALL = component("train", gpu=4)
DISRUPTED = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
READY = {"type": "Ready", "status": "True"}
CORDON = {"spec": {"unschedulable": True}}
UNCORDON = {"spec": {"unschedulable": None}}


def healthy_gpus(count):
    return {"status": {"capacity": {GPU: "4"}, "allocatable": {GPU: str(count)}}}


MARKS = {
    "cordoned": CORDON,
    "tainted karpenter.sh/disrupted": {"spec": {"taints": [DISRUPTED]}},
    "labelled cloud.google.com/scheduled-maintenance-time": {
        "metadata": {"labels": {"cloud.google.com/scheduled-maintenance-time": "1700000000"}}
    },
    "reporting GpuMemWatch": {"status": {"conditions": [READY, {"type": "GpuMemWatch", "status": "True"}]}},
    "reporting AcceleratedHardwareReady=False": {
        "status": {"conditions": [READY, {"type": "AcceleratedHardwareReady", "status": "False"}]}
    },
    "annotated rlplacement.io/avoid": {"metadata": {"annotations": {names.AVOID: "slow"}}},
    "missing 1 of 4 GPUs": healthy_gpus(3),
}


def mark(sim, node, patch):
    sim.patch("nodes", node, patch, subresource="status" if "status" in patch else "")


def avoid(sim, text, name="job"):
    sim.patch("rlplacements", name, {"metadata": {"annotations": {names.AVOID: text}}})


def at_risk(sim, name="job"):
    condition = sim.condition(name, "AtRisk")
    return condition["message"] if condition["status"] == "True" else None


def notice_dates(sim):
    stored = sim.get("rlplans", names.notice_table_name(sim.cluster().uid))
    return {each.node: each.since for each in decode_notices(stored["spec"]).notices}


@pytest.fixture
def sim(simulate):
    sim = simulate(nodes(2)).apply(ray_cluster(workers(replicas=2)), placement(TRAIN))
    sim.wait_for()
    return sim


@pytest.mark.parametrize("cause", MARKS)
def test_a_node_at_risk_is_named_with_its_cause_and_ranks_and_nothing_moves(sim, cause):
    cluster = sim.cluster()
    groups, revision = cluster.groups(), cluster.ray.published("job")["revision"]
    assert sim.condition(kind="AtRisk")["reason"] == "NoNodeAtRisk"
    mark(sim, "r0-h1", MARKS[cause])
    message = sim.run_until(lambda: at_risk(sim), 75)
    assert message == f"r0-h1 is {cause}: train replica 0 ranks 4-7"
    assert sim.get("rlplacements", "job")["status"]["nodesAtRisk"] == 1
    sim.run(400)
    published = cluster.ray.published("job")
    assert published["at_risk"] == [{"host": "r0-h1", "node": "r0-h1", "cause": cause}]
    assert sim.events("RLPlacement", "job").count(("NodesAtRisk", message)) == 1
    assert (sim.is_ready(), published["revision"], cluster.groups()) == (True, revision, groups)


def test_the_risk_ends_with_its_signal_and_the_next_notice_starts_afresh(sim):
    mark(sim, "r0-h0", CORDON)
    sim.run_until(lambda: at_risk(sim), 10)
    mark(sim, "r0-h0", UNCORDON)
    sim.run_until(lambda: not at_risk(sim), 10)
    assert sim.cluster().ray.published("job")["at_risk"] == []
    began = sim.run(100).clock.wall_time()
    mark(sim, "r0-h0", CORDON)
    assert notice_dates(sim.run(5)) == {"r0-h0": pytest.approx(began, abs=1)}


def test_a_notice_keeps_its_date_through_a_restart_and_a_change_to_a_cause_as_strong(sim):
    began = sim.clock.wall_time()
    mark(sim, "r0-h0", MARKS["tainted karpenter.sh/disrupted"])
    sim.run(100).controller.kill()
    mark(sim, "r0-h0", {"spec": {"unschedulable": True, "taints": None}})
    sim.start_controller()
    sim.run_until(lambda: "cordoned" in at_risk(sim), 60)
    assert notice_dates(sim) == {"r0-h0": pytest.approx(began, abs=1)}


def test_restarts_of_the_device_plugin_tell_nobody_anything(sim):
    sequence = sim.cluster().ray.published("job")["sequence"]
    for healthy, seconds in [(0, 50), (4, 5)] * 3:
        mark(sim, "r0-h0", healthy_gpus(healthy))
        assert not any(at_risk(sim.run(1)) for _ in range(seconds))
    assert sim.cluster().ray.published("job")["sequence"] == sequence


def test_the_wait_for_a_blip_goes_on_through_a_restart(sim):
    began = sim.clock.wall_time()
    mark(sim, "r0-h0", healthy_gpus(0))
    sim.run(30).controller.stop()
    sim.start_controller()
    sim.run_until(lambda: at_risk(sim), 40)
    assert notice_dates(sim) == {"r0-h0": pytest.approx(began + 60, abs=1)}


@pytest.mark.parametrize(
    ("toleration", "risky"), [({"key": DISRUPTED["key"]}, False), ({"operator": "Exists"}, True)]
)
def test_only_a_toleration_of_the_taint_itself_makes_it_no_risk(simulate, toleration, risky):
    group = workers(spec=pod_spec(tolerations=[toleration]))
    sim = simulate(nodes(1)).apply(ray_cluster(group), placement(SMALL))
    sim.wait_for()
    mark(sim, "r0-h0", {"spec": {"taints": [DISRUPTED]}})
    assert bool(at_risk(sim.run(30))) == risky


@pytest.mark.parametrize("cause", [*MARKS, "tainted example.com/other"])
def test_a_running_pod_on_such_a_node_gets_no_new_group_until_the_mark_is_gone(simulate, cause):
    sim = simulate(nodes(1)).apply(ray_cluster(workers()))
    sim.run_until(sim.cluster().ray_workers)
    other_taint = {"spec": {"taints": [{"key": "example.com/other", "effect": "NoSchedule"}]}}
    mark(sim, "r0-h0", MARKS.get(cause, other_taint))
    # The host is up, so the refusal does not wait for more workers.
    assert f"1 {cause}" in sim.run(1).apply(placement(SMALL)).wait_for(reason="DoesNotFit", timeout=30)
    labels = {"cloud.google.com/scheduled-maintenance-time": None}
    cleared = {
        "metadata": {"annotations": None, "labels": labels},
        "spec": {"taints": None, "unschedulable": None},
    }
    mark(sim, "r0-h0", cleared)
    mark(sim, "r0-h0", {"status": healthy_gpus(4)["status"] | {"conditions": [READY]}})
    sim.wait_for(timeout=30)


@pytest.mark.parametrize("cause", MARKS)
def test_steering_sends_no_pod_there_even_if_it_tolerates_everything(simulate, cause):
    sim = simulate(nodes(1))
    mark(sim, "r0-h0", MARKS[cause])
    group = workers(steer="job", spec=pod_spec(2, tolerations=[{"operator": "Exists"}]))
    sim.run(1).apply(ray_cluster(group), placement(component("train", gpu=2)))
    assert f"1 {cause}" in sim.wait_for(reason="DoesNotFit")
    assert len(sim.cluster().gated()) == 1


def test_the_heads_node_counts_too(sim):
    mark(sim, "system", CORDON)
    assert sim.run_until(lambda: at_risk(sim), 15) == "system is cordoned: the Ray head"


def test_a_node_with_only_an_idle_pod_puts_the_job_at_no_risk(simulate):
    sim = simulate(nodes(2)).apply(ray_cluster(workers(replicas=2)), placement(SMALL))
    sim.wait_for()
    (idle,) = {"r0-h0", "r0-h1"} - sim.cluster().machines_of("train")
    mark(sim, idle, CORDON)
    assert (at_risk(sim.run(30)), list(notice_dates(sim))) == (None, [idle])


def test_a_placements_annotation_puts_a_node_at_risk_for_it_alone(simulate):
    half = component("train", gpu=1)
    sim = simulate(nodes(1)).apply(ray_cluster(workers()), placement(half), placement(half, name="other"))
    sim.wait_for("job"), sim.wait_for("other")
    avoid(sim, "elsewhere, r0-h0")
    assert "r0-h0 is named in the placement's rlplacement.io/avoid" in sim.run_until(lambda: at_risk(sim), 15)
    sim.apply(placement(half, name="third")).wait_for("third")
    assert at_risk(sim, "other") is None
    assert sim.cluster().ray.published("other")["at_risk"] == []
    avoid(sim, None)
    sim.run_until(lambda: not at_risk(sim), 15)


def test_a_replacement_stays_off_the_node_that_the_placement_names(simulate):
    sim = simulate(nodes(2)).apply(ray_cluster(workers(steer="job")), placement(SMALL))
    sim.wait_for()
    cluster = sim.cluster()
    (slow,) = cluster.machines_of("train")
    avoid(sim, slow)
    sim.run_until(lambda: at_risk(sim), 15)
    cluster.delete_pod(cluster.pod_on(slow))
    sim.run_until(lambda: cluster.machines_of("train") != {slow} and sim.is_ready() and not at_risk(sim))


def test_a_healthy_cluster_stores_no_notices(sim):
    history = names.history_name(sim.get("rlplacements", "job")["metadata"]["uid"])
    assert {each["metadata"]["name"] for each in sim.run(60).items("rlplans")} == {"job", history}


def schedule_maintenance(sim, node, seconds_ahead):
    date = str(int(sim.clock.wall_time()) + seconds_ahead)
    sim.label_node(node, {"cloud.google.com/scheduled-maintenance-time": date})


def test_nodes_whose_maintenance_is_far_off_are_used(simulate):
    sim = simulate(nodes(2))
    for node in ("r0-h0", "r0-h1"):
        schedule_maintenance(sim, node, 90 * 86400)
    sim.apply(ray_cluster(workers(replicas=2, steer="job")), placement(TRAIN)).wait_for()
    assert at_risk(sim.run(30)) is None


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_node_is_at_risk_from_an_hour_before_its_maintenance_with_no_event_to_say_so(sim, new_leader):
    schedule_maintenance(sim, "r0-h0", 3600 + 100)
    if new_leader:
        sim.run(5).controller.stop()
        sim.start_controller()
    assert at_risk(sim.run(90)) is None
    assert at_risk(sim.run(20)).startswith("r0-h0 is labelled cloud.google.com/scheduled-maintenance-time")
    schedule_maintenance(sim, "r0-h0", 86400)
    assert at_risk(sim.run(20)) is None


@pytest.mark.parametrize(("left", "message"), [(3, "r0-h0 is missing 1 of 4 GPUs: train"), (0, "None")])
def test_a_gpu_that_has_left_the_capacity_too_is_missed_by_the_pod_that_had_it(sim, left, message):
    mark(sim, "r0-h0", {"status": {"capacity": {GPU: str(left)}, "allocatable": {GPU: str(left)}}})
    assert at_risk(sim.run(50)) is None
    assert str(at_risk(sim.run(20))).startswith(message)
