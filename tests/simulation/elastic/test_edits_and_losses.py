"""Edits and scales that meet a loss or each other, and repairs that must wait."""

import pytest

from rlplacement.api.record import decode_record
from tests.simulation.elastic.jobs import (
    SPARES,
    cordon,
    engines,
    hosts_in_use,
    job,
    leave,
    ready_reasons,
    start,
    summary,
)
from tests.simulation.manifests import RACK_KEY, node, nodes, ray_cluster, sized, workers


@pytest.mark.parametrize("edit", [{"scale": {"replicas": 3}}, {"repair": {"gracePeriodSeconds": 5}}])
def test_an_edit_does_not_rebuild_what_must_not_be_replanned(simulate, edit):
    sim, cluster, before = start(simulate, (8,), workers(replicas=8), job(2, repair={"replan": False}))
    sim.fail_node(node := before["train-0"]["hosts"][0])
    sim.wait_for(reason="Repairing")
    sim.run(200).patch("rlplacements", "job", {"spec": edit})
    assert "spec.repair.replan is false" in sim.run(200).wait_for(reason="Repairing")
    assert cluster.groups()["train-0"]["id"] == before["train-0"]["id"]

    sim.restore_node(node)
    sim.wait_for_replicas(3 if "scale" in edit else 2)
    assert before.items() <= cluster.groups().items()


def test_a_surplus_replica_is_not_replanned_either(simulate):
    sim, _, before = start(simulate, (8,), workers(replicas=8), job(3, 1, repair={"replan": False}))
    sim.fail_node(before["rollout-0"]["hosts"][0])
    assert sim.run(300).cluster().groups()["rollout-0"]["id"] == before["rollout-0"]["id"]


@pytest.mark.parametrize("steer", [None, "job"])
def test_a_pod_that_will_never_have_a_node_blocks_no_edit_that_can_do_without_it(simulate, steer):
    sim, cluster, before = start(simulate, (5,), workers(replicas=5, steer=steer), job(2))
    sim.fail_node(before["train-0"]["hosts"][0])
    sim.wait_for(reason="Repairing")
    sim.wait_for()
    sim.run(300).scale(1)
    sim.wait_for(timeout=20)
    assert engines(cluster) == [0]
    sim.scale(3)
    sim.wait_for(reason="DoesNotFit", timeout=20)


@pytest.mark.parametrize("group", [workers(replicas=6), sized()], ids=["fixed", "sized"])
@pytest.mark.parametrize("replicas", [4, 40])
def test_scaling_up_never_clears_ready_for_a_job_that_has_its_minimum(simulate, group, replicas):
    sim, cluster, before = start(simulate, (6,), group, job(2, 1))
    reasons, told = ready_reasons(sim), []
    cluster.ray.watchers.append(lambda *_: told.append(cluster.ray.published("job")["ready"]))
    sim.scale(replicas)
    sim.wait_for_replicas(4)
    assert (set(reasons), set(told)) == ({"Reserved"}, {True})
    assert before.items() <= cluster.groups().items()
    assert summary(sim, "Degraded")[1] == ("Healthy" if replicas == 4 else "ReplicasMissing")


@pytest.mark.parametrize("steer", [None, "job"])
@pytest.mark.parametrize("trouble", [None, "ImagePullBackOff"])
def test_a_replacement_that_is_starting_is_waited_for_beyond_the_grace_period(simulate, steer, trouble):
    sim, cluster, before = start(simulate, (5,), workers(replicas=5, steer=steer), job(2))
    sim.kubelets.pull_seconds = 600
    cluster.delete_pod(cluster.pod_on(node := before["train-0"]["hosts"][0]))
    sim.wait_for(reason="Repairing")
    if trouble:
        status = {"containerStatuses": [{"state": {"waiting": {"reason": trouble}}}]}
        name = sim.run(30).cluster().pod_on(node)["metadata"]["name"]
        sim.patch("pods", name, {"status": status}, subresource="status")
    sim.wait_for(timeout=300 if trouble else 700)
    assert (cluster.groups() == before) == (not trouble)


def _lose_a_pod_between_two_leaders(sim, cluster, node):
    sim.kubelets.termination_seconds = 30
    sim.controller.kill()
    sim.delete("nodes", node)
    sim.start_controller()


def _restart_a_container(sim, cluster, node):
    sim.kubelets.crash_container(cluster.pod_on(node))
    sim.run(5)


@pytest.mark.parametrize("fault", [_lose_a_pod_between_two_leaders, _restart_a_container])
def test_a_group_keeps_its_slot_through_an_edit_that_comes_before_ray_notices_a_loss(simulate, fault):
    sim, cluster, before = start(simulate, (6,), sized(), job(2))
    slots = decode_record(sim.get("rlplans", "job")["spec"]).reservation.slots_by_group
    fault(sim, cluster, before["rollout-0"]["hosts"][0])
    sim.scale(1)
    sim.run(90).wait_for(timeout=0)
    del slots["rollout-1"]
    assert decode_record(sim.get("rlplans", "job")["spec"]).reservation.slots_by_group == slots
    assert cluster.groups()["rollout-0"]["id"] == before["rollout-0"]["id"]


def test_a_sized_job_gets_a_new_pod_for_a_host_that_has_moved_to_another_rack(simulate):
    sim, cluster, before = start(simulate, (6,), sized(), job(2))
    sim.label_node(moved := before["train-0"]["hosts"][0], {RACK_KEY: "elsewhere"})
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=150)
    assert moved not in cluster.groups()["train-0"]["hosts"]
    assert len(sim.run(60).cluster().pods()) == len(hosts_in_use(cluster)) == 4


@pytest.mark.parametrize("edit", [{"scale": {"replicas": 3}}, {"repair": {"gracePeriodSeconds": 5}}])
def test_a_group_that_goes_missing_along_with_an_edit_that_needs_no_new_plan_is_made_again(simulate, edit):
    sim, cluster, before = start(simulate, (4,), workers(replicas=4), job(2, 1))
    sim.controller.kill()
    cluster.ray.remove_group(cluster.ray.groups[before["train-0"]["id"]])
    sim.patch("rlplacements", "job", {"spec": edit})
    sim.start_controller()
    sim.wait_for(timeout=40)
    assert cluster.groups().keys() == before.keys()
    assert cluster.groups()["rollout-0"] == before["rollout-0"]


@pytest.mark.parametrize("group", [workers(replicas=4), sized()], ids=["fixed", "sized"])
def test_after_the_head_restarts_a_group_that_fits_nowhere_else_returns_to_its_cordoned_node(simulate, group):
    sim, cluster, before = start(simulate, (4,), group, job(2))
    cordon(sim, *before["rollout-0"]["hosts"])
    cluster.delete_pod(cluster.pods("head")[0])
    sim.wait_for(reason="WaitingForWorkers")
    sim.wait_for(timeout=60)
    assert cluster.groups()["rollout-0"]["hosts"] == before["rollout-0"]["hosts"]


def test_a_replica_that_gave_its_room_returns_to_a_job_that_was_scaled_past_its_replicas(simulate):
    sim, cluster, _ = start(simulate, (8,), sized(), job(1, hosts=2))
    sim.scale(3)
    sim.wait_for_replicas(3)
    # The trainer takes the host that is left of the broken engine.
    for key in ("rollout-2", "train-0"):
        sim.delete("nodes", cluster.groups()[key]["hosts"][0])
    sim.run_until(lambda: "rollout-2" not in cluster.groups() and sim.reason() == "DoesNotFit")
    sim.run(60).apply(node("r0-new0", rack="r0"), node("r0-new1", rack="r0"))
    sim.wait_for_replicas(3)


def lose_a_trainers_node_in_a_full_rack(simulate, group, repair, budget=None):
    sim, cluster, before = start(simulate, (5, 3), group, job(2, repair=repair))
    sim.api.max_unavailable, sim.kubelets.termination_seconds = budget, 0
    lost, left = sorted(set(before["train-0"]["hosts"]))
    survivor = cluster.pod_on(left)["metadata"]["name"]
    sim.occupy(*{f"r0-h{index}" for index in range(5)} - set(cluster.nodes_of().values()))
    sim.delete("nodes", lost)
    return sim, cluster, survivor


@pytest.mark.parametrize("group", [workers(replicas=5, steer="job"), sized()], ids=["fixed", "sized"])
@pytest.mark.parametrize("planning_seconds", [25, 60])
def test_no_running_pod_is_moved_for_a_loss_that_a_spare_makes_good(simulate, group, planning_seconds):
    """After the longer time a move has begun, which the disruption budget holds up until it is needless."""
    sim, cluster, survivor = lose_a_trainers_node_in_a_full_rack(
        simulate, group, SPARES, budget=1 if planning_seconds == 60 else None
    )
    sim.kubelets.pull_seconds = 100
    sim.planning_seconds["default", "job"] = planning_seconds
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=90)
    mended = cluster.groups()["train-0"]
    assert sim.run(300).get("pods", survivor)
    assert cluster.groups()["train-0"] == mended


@pytest.mark.parametrize("group", [workers(replicas=4, steer="job"), sized()], ids=["fixed", "sized"])
def test_a_trainer_moves_to_another_rack_one_pod_at_a_time_if_its_budget_says_so(simulate, group):
    sim, cluster, _ = lose_a_trainers_node_in_a_full_rack(simulate, group, {}, budget=1)
    sim.wait_for(reason="Repairing")
    sim.wait_for(timeout=60)
    assert {host.split("-")[0] for host in cluster.groups()["train-0"]["hosts"]} == {"r1"}


@pytest.mark.parametrize("group", [sized(), workers(replicas=6)], ids=["sized", "unsteered"])
def test_undoing_a_scale_that_never_reached_ray_keeps_the_engines_and_the_spare(simulate, group):
    sim, cluster, before = start(simulate, (8,), group, job(3, repair=SPARES))
    # The first write asks for a survey, and the second would remove the engines.
    held = sim.run(20).network.before(lambda _: sim.controller.kill(), target="dashboard", write=True, skip=1)
    sim.scale(1)
    sim.run_until(lambda: held.call)
    sim.scale(3)
    sim.start_controller()
    assert (sim.run(120).is_ready(), cluster.groups()) == (True, before)


def test_a_pod_that_waits_for_room_does_not_use_up_the_budget_that_a_drain_needs(simulate):
    """No rack has room for a spare, so two of the pods wait at their gates."""
    sim = simulate(nodes(2, 1, 1, 1, 1))
    spec = job(1, repair=SPARES | {"evacuate": True})
    cluster = sim.apply(ray_cluster(workers(replicas=5, steer="job")), spec).cluster()
    sim.wait_for()
    assert sim.run(30).cluster().why_gated()[0] == "DoesNotFit"
    sim.api.max_unavailable = 1
    cordon(sim, drained := min(cluster.machines_of("rollout")))
    leave(sim, cluster, drained)
    sim.run_until(lambda: drained not in cluster.nodes_of().values(), 90)
