"""What is left when a job or its placement has ended."""

import json
from types import SimpleNamespace

import pytest

from rlplacement.api import names
from tests.simulation.elastic.jobs import job, start, summary
from tests.simulation.manifests import nodes, ray_cluster, sized, workers
from tests.simulation.ray_state import Actor


def group_of(sim):
    return sim.get("rayclusters", "ray")["spec"]["workerGroupSpecs"][0]


def run_as_ray_job(simulate, group):
    sim = simulate(nodes(6))
    sim.apply(ray_cluster(group), {"kind": "RayJob", "metadata": {"name": "rl"}, "spec": {}})
    set_job_status(sim, jobDeploymentStatus="Running", rayClusterName="ray")
    sim.apply(job(2, clusterRef={"kind": "RayJob", "name": "rl"})).wait_for()
    return sim


def set_job_status(sim, **status):
    sim.patch("rayjobs", "rl", {"status": status}, subresource="status")


@pytest.mark.parametrize("autoscaling", [False, True])
@pytest.mark.parametrize(("by", "floor"), [("job", 0), ("*", 1)])
@pytest.mark.parametrize("new_leader", [False, True])
def test_the_pods_that_sizing_added_go_with_their_placement(simulate, autoscaling, by, floor, new_leader):
    cluster = ray_cluster(sized(by=by) | {"minReplicas": floor})
    cluster["spec"]["enableInTreeAutoscaling"] = autoscaling
    sim = simulate(nodes(6)).apply(cluster, job(2))
    sim.wait_for()
    sim.delete("rlplacements", "job")
    if new_leader:
        sim.run_until(lambda: not sim.get("rlplacements", "job"), every=0.01)
        sim.controller.kill()
        sim.start_controller()
    sim.run(90)
    assert (group_of(sim)["replicas"], group_of(sim)["minReplicas"], len(sim.cluster().pods())) == (
        floor,
    ) * 3
    since = sim.now
    assert sim.run(60).network.calls(since, target="dashboard") == []
    sim.apply(job(2)).wait_for()


def test_they_go_with_a_finished_job_too(simulate):
    sim = run_as_ray_job(simulate, sized())
    set_job_status(sim, jobDeploymentStatus="Complete")
    assert sim.wait_for(reason="Released") == "RayJob rl has finished"
    sim.run_until(lambda: not sim.cluster().pods(), 60)


@pytest.mark.parametrize("work", ["ALIVE", "PENDING_CREATION", "task"])
def test_a_pod_stays_while_somebody_elses_work_is_on_it(simulate, work):
    sim, cluster, before = start(simulate, (6,), sized(), job(2))
    (node,) = (each for each in cluster.ray_workers() if each.machine == before["rollout-1"]["hosts"][0])
    if work == "task":
        theirs = cluster.ray.tasks["theirs"] = SimpleNamespace(state="RUNNING", node=node.id)
    else:
        theirs = cluster.ray.start_actor("theirs", {"CPU": 1}, node=node)
        theirs.state = work
    sim.scale(1)
    assert len(sim.run(90).cluster().pods()) == 4
    theirs.state = "FINISHED" if work == "task" else "DEAD"
    sim.run_until(lambda: len(cluster.pods()) == 3, 60)


def test_a_failed_job_is_a_warning_with_kuberays_cause(simulate):
    sim = run_as_ray_job(simulate, workers(replicas=4))
    failure = {"reason": "AppFailed", "message": "exit code 1, last available logs:\npassword=secret"}
    set_job_status(sim, jobDeploymentStatus="Failed", **failure)
    message = sim.wait_for(reason="Released")
    assert message == "RayJob rl has failed: AppFailed: exit code 1, last available logs:"
    assert summary(sim.run(30), "Degraded") == ("True", "JobFailed")
    told = [(each["type"], each["reason"]) for each in sim.items("events") if each["message"] == message]
    assert (told, sim.cluster().ray.live_groups()) == ([("Warning", "JobFailed")], [])


def test_a_deleted_placements_groups_are_swept_by_a_later_leader(simulate):
    sim, cluster, _ = start(simulate, (4,), workers(replicas=4), job(2))
    with sim.network.disturb("down", target="dashboard"):
        sim.delete("rlplacements", "job")
        sim.run_until(lambda: not sim.get("rlplacements", "job"))
        sim.controller.kill()
        sim.run(30).start_controller()
    sim.run_until(lambda: not cluster.ray.live_groups() and not sim.items("rlplans"), 60)


def test_a_later_format_of_what_sizing_asked_for_is_not_overwritten(simulate):
    sim, _, _ = start(simulate, (6,), sized(), job(2))
    later = {names.SIZED_ANNOTATION: json.dumps({"format": 2, "groups": ["gpu"]})}
    sim.patch("rayclusters", "ray", {"metadata": {"annotations": later}})
    assert "upgrade rlplacement" in sim.run(30).condition(kind="Sized")["message"]
    sim.delete("rlplacements", "job")
    assert sim.run(60).get("rayclusters", "ray")["metadata"]["annotations"] == later


def test_dead_actors_beyond_what_ray_lists_keep_no_pod(simulate):
    sim, cluster, _ = start(simulate, (6,), sized(), job(2))
    for _ in range(cluster.ray.row_limit):
        dead = Actor(cluster.ray.new_id(32), "", {}, state="DEAD")
        cluster.ray.actors[dead.id] = dead
    sim.scale(1)
    sim.run_until(lambda: len(cluster.pods()) == 3, 60)


def test_while_tasks_cannot_be_listed_no_pod_goes_and_the_job_stays_ready(simulate):
    sim, cluster, _ = start(simulate, (6,), sized(), job(2))
    with sim.network.disturb(500, path="/api/v0/tasks"):
        sim.scale(1)
        assert (sim.run(60).is_ready(), len(cluster.pods())) == (True, 4)
    sim.run_until(lambda: len(cluster.pods()) == 3, 60)
