"""No tenant can stall or starve the operator for another, or for itself by accident."""

import pytest

from rlplacement.api.packing import pack
from rlplacement.controller import quota
from rlplacement.reservation import dashboard
from rlplacement.steering.slot_lifecycle import PROMISE_SECONDS
from tests.simulation.manifests import component, nodes, other_pod, placement, pod_spec, ray_cluster, workers

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
ENGINE = component("rollout", gpu=4)


def steered_job(sim, namespace="default"):
    sim.apply(ray_cluster(workers(replicas=2, steer="job")), placement(TRAIN), namespace=namespace)
    return sim.cluster(namespace=namespace)


def running(sim, replicas=2):
    cluster = sim.apply(ray_cluster(workers(replicas=replicas))).cluster()
    sim.run_until(lambda: len(cluster.ray_workers()) == replicas)
    return cluster


@pytest.mark.parametrize(
    "name", ["rlplacement/x", "rlplacement/", "rlplacement/x/y", "rlplacement//x/0123456789"]
)
def test_a_group_whose_name_only_resembles_ours_is_left_alone(simulate, name):
    sim = simulate(nodes(2))
    theirs = running(sim).ray.create_group([{"CPU": 1}], name=name)
    sim.apply(placement(TRAIN)).wait_for(timeout=15)
    sim.delete("rlplacements", "job")
    sim.run_until(lambda: not sim.items("rlplacements"), timeout=15)
    assert theirs.state == "CREATED"


def test_groups_that_come_back_after_every_sweep_do_not_starve_a_placement(simulate):
    sim = simulate(nodes(2))
    ray = running(sim).ray

    def make_another(change="group removed", _=None):
        if change == "group removed":
            ray.create_group([{"CPU": 1}], name=f"rlplacement/{ray.new_id(8)}/g/0123456789")

    make_another()
    ray.watchers.append(make_another)
    sim.apply(placement(TRAIN)).wait_for(timeout=30)
    began = sim.now
    sim.run(600)
    assert len(sim.network.calls(began, method="POST", path="/api/jobs/")) <= 6


@pytest.mark.parametrize("value", [b"", b"[1, 2]", b'["a", "b", "c"]', b"\xff"])
def test_a_stray_value_under_the_locks_key_stops_no_job(simulate, value):
    sim = simulate(nodes(2))
    ray = running(sim).ray
    for key in ("lock", "lock-after/1"):
        ray.put("rlplacement", key, value)
    sim.apply(placement(TRAIN)).wait_for(timeout=15)


def test_a_slow_plan_delays_no_other_tenant(simulate):
    def seconds_to_ready(sim):
        began = sim.now
        steered_job(sim)
        sim.wait_for()
        return sim.now - began

    sim = simulate(nodes(2, 2))
    sim.planning_seconds["slow"] = 500
    slow = steered_job(sim, "slow")
    sim.run(10)
    assert seconds_to_ready(sim) <= seconds_to_ready(simulate(nodes(2, 2)).run(10)) + 5
    assert len(slow.gated()) == 2


def test_a_slow_choice_of_nodes_that_another_has_taken_is_made_again(simulate):
    sim = simulate(nodes(2, 3))
    sim.scheduler.pause()
    sim.planning_seconds["slow"] = 30
    slow = steered_job(sim, "slow")
    sim.run(10)
    quick = steered_job(sim)
    sim.run(80)
    assert sorted(quick.sent_to().values()) == ["r0-h0", "r0-h1"]
    assert sorted(slow.sent_to().values()) == ["r1-h0", "r1-h1"]


def test_a_slow_choice_stands_if_the_pods_that_came_meanwhile_leave_it_room(simulate):
    sim = simulate(nodes(2))
    sim.planning_seconds["slow"] = 30
    slow = steered_job(sim, "slow")
    small = sim.apply(ray_cluster(workers(within="rack", spec=pod_spec(0, cpu=1)))).cluster()
    for _ in range(3):
        sim.run(15)
        small.delete_pod(small.pods()[0])
    assert len(slow.sent_to()) == 2
    assert small.deleted_slots()[:2] == ["gpu-0-0", "gpu-0-0"]


@pytest.mark.parametrize("steer", ["job", None])
def test_an_edit_cancels_the_plan_for_the_spec_that_it_replaces(simulate, steer):
    sim = simulate(nodes(2))
    sim.planning_seconds["default"] = 500
    sim.apply(ray_cluster(workers(replicas=2, steer=steer)), placement(TRAIN)).run(60)
    sim.apply(placement(ENGINE)).run(0.2)
    del sim.planning_seconds["default"]
    sim.wait_for(timeout=30)
    assert (list(sim.cluster().groups()), len(sim.cluster().ray.groups)) == (["rollout-0"], 1)


@pytest.mark.parametrize("steer", ["job", None])
def test_a_plan_that_goes_over_a_limit_says_so_and_is_tried_again(simulate, steer):
    sim = simulate(nodes(2))
    sim.planning_errors["default"] = "it took too long"
    sim.apply(ray_cluster(workers(replicas=2, steer=steer)), placement(TRAIN))
    assert "planning was stopped, as it took too long" in sim.wait_for(reason="DoesNotFit")
    sim.planning_errors.clear()
    sim.wait_for()


def test_a_pod_that_never_binds_loses_its_room_and_says_so(simulate):
    sim = simulate(nodes(2))
    sim.scheduler.pause()
    stuck = steered_job(sim, "stuck")
    sim.run(20)
    waiting = steered_job(sim)
    sim.run(PROMISE_SECONDS - 40)
    assert waiting.why_gated()[0] == "DoesNotFit"
    sim.run(60)
    assert sorted(waiting.sent_to().values()) == ["r0-h0", "r0-h1"]
    assert [message for reason, message in stuck.events() if reason == "SteeringGaveUp"] == [
        f"{stuck.pods()[0]['metadata']['name']} is still not bound to r0-h0 after 300 s; "
        "other clusters may now take that room"
    ]


def test_a_replacement_that_never_starts_loses_its_room(simulate):
    sim = simulate(nodes(2))
    stuck = steered_job(sim, "stuck")
    sim.wait_for(namespace="stuck")
    never = workers(replicas=2, steer="job", spec=pod_spec(schedulingGates=[{"name": "example.com/never"}]))
    sim.apply(ray_cluster(never), namespace="stuck")
    for pod in stuck.pods():
        stuck.delete_pod(pod)
    waiting = steered_job(sim)
    sim.run(PROMISE_SECONDS - 20)
    assert len(waiting.gated()) == 2
    sim.wait_for(timeout=90)


def test_a_placement_cannot_take_the_name_of_a_slot_table(simulate):
    sim = simulate(nodes(3))
    cluster = steered_job(sim)
    sim.wait_for()
    table, name = cluster.slot_table(), f"slots-{cluster.uid}"
    sim.apply(placement(component("env"), name=name))
    assert sim.wait_for(name, "InvalidSpec").startswith("metadata.name: ")
    sim.delete("rlplacements", name)
    sim.run(30)
    assert (cluster.slot_table(), sim.get("rlplacements", name)) == (table, None)


def test_a_pod_with_an_absurd_request_stops_no_steering(simulate):
    sim = simulate(nodes(2, 2))
    sim.scheduler.pause()
    sim.apply(other_pod("absurd", "r0-h0", pod_spec(0, cpu="100e198")))
    cluster = steered_job(sim)
    sim.run(20)
    assert sorted(cluster.sent_to().values()) == ["r1-h0", "r1-h1"]


def test_a_cluster_past_rays_limit_of_nodes_is_told_so(simulate, monkeypatch):
    monkeypatch.setattr(dashboard, "MAX_ROWS", 2)
    monkeypatch.setattr("rlplacement.controller.poller.MAX_ROWS", 2)
    sim = simulate(nodes(2))
    running(sim).ray.row_limit = 2
    sim.apply(placement(TRAIN))
    assert (
        sim.wait_for(reason="UnsupportedRay")
        == "the cluster has 2 Ray nodes or more; Ray's API lists no more"
    )


def test_health_and_slots_stay_fresh_while_a_job_hangs(simulate):
    sim = simulate(nodes(3))
    cluster = steered_job(sim)
    sim.wait_for()
    cluster.ray.hold_jobs = True
    sim.apply(placement(component("env"), name="guest")).run(10)
    sim.fail_node("r0-h0")
    sim.wait_for(reason="Repairing", timeout=25)
    assert "lost r0-h0" in sim.condition(kind="Degraded")["message"]
    sim.run_until(lambda: cluster.groups()["train-0"]["hosts"].count("r0-h2") == 4, timeout=90)
    assert sim.reason("guest") == "Reserving"


def test_a_placement_reports_a_lost_host_while_its_own_job_hangs(simulate):
    sim = simulate(nodes(3))
    cluster = running(sim)
    sim.apply(placement(TRAIN)).wait_for()
    victim = cluster.groups()["train-0"]["hosts"][0]
    cluster.ray.hold_jobs = True
    # Drivers are told of each new Ray node, which takes a job.
    cluster.scale("gpu", 3)
    sim.run(20)
    assert (sim.is_ready(), "PENDING" in [job.status for job in cluster.ray.jobs.values()]) == (True, True)
    sim.fail_node(victim)
    sim.wait_for(reason="Repairing", timeout=25)


def test_a_published_value_that_is_not_a_plan_is_replaced(simulate):
    sim = simulate(nodes(2))
    cluster = running(sim)
    cluster.ray.hold_jobs = True
    uid = sim.apply(placement(TRAIN)).get("rlplacements", "job")["metadata"]["uid"]
    forged = f'{{"format": 1, "name": "job", "uid": "{uid}", "sequence": 0, "ready": true, "reason": "x", '
    forged += f'"observed_generation": 1, "revision": 9, "plan": "{pack([[]] * 1000)}", "nodes": ""}}'
    cluster.ray.put("rlplacement", "placement/job", forged.encode())
    cluster.ray.hold_jobs = False
    sim.wait_for(timeout=30)
    assert cluster.machines_of("train") == {"r0-h0", "r0-h1"}


def cluster_with_large_answers(sim, name, namespace="default"):
    """Its groups take 0.6 MiB in memory: a name is listed once with the bundles, and once without."""
    sim.apply(ray_cluster(workers(), name=name), namespace=namespace)
    cluster = sim.cluster(name, namespace)
    sim.run_until(cluster.ray_workers)
    cluster.ray.create_group([{"CPU": 1}], name="x" * 300_000)
    sim.apply(on_cluster(name), namespace=namespace)
    return cluster


def on_cluster(name, *components):
    job = placement(*components or [ENGINE], name=name)
    return job | {"spec": job["spec"] | {"clusterRef": {"name": name}}}


@pytest.fixture
def full(simulate, monkeypatch):
    """The cluster `first` runs, and leaves no room for the answers of `second`."""
    monkeypatch.setattr(quota, "MAX_ANSWERS_MIB", 1)
    sim = simulate(nodes(5))
    cluster_with_large_answers(sim, "first")
    sim.wait_for("first")
    cluster_with_large_answers(sim, "second")
    assert "Ray clusters would take more than 1 MiB" in sim.wait_for("second", "RayUnreachable")
    return sim


def test_a_namespace_with_too_many_large_answers_stops_only_its_next_large_cluster(full):
    before = full.cluster("first").groups("first"), full.condition("first")
    cluster_with_large_answers(full, "first", "other")
    full.apply(ray_cluster(workers(), name="small"), on_cluster("small"))
    full.wait_for("first", namespace="other")
    full.wait_for("small")
    assert (full.cluster("first").groups("first"), full.condition("first")) == before

    full.delete("rayclusters", "first")
    full.wait_for("second")


def test_a_job_whose_answers_outgrow_the_cap_keeps_its_groups_and_can_be_deleted(full):
    cluster = full.cluster("first")
    groups = cluster.groups("first")
    cluster.ray.create_group([{"CPU": 1}], name="y" * 900_000)
    assert "would take more than 1 MiB" in full.wait_for("first", "RayUnreachable")
    assert full.run(300).cluster("first").groups("first") == groups

    for name in ("first", "second"):
        full.delete("rlplacements", name)
    full.run_until(lambda: not full.items("rlplacements"), timeout=150)


def test_a_namespace_with_too_large_plans_gets_no_more_but_is_still_repaired(simulate, monkeypatch):
    def envs(workers):
        return component("env", workers=workers, gpu=0, cpu=0.001)

    # A plan of 600 workers takes about 70 KiB.
    monkeypatch.setattr(quota, "MAX_PLANS_MIB", 0.125)
    sim = simulate(nodes(4))
    cluster = running(sim, replicas=3)
    sim.apply(placement(envs(600))).wait_for()
    sim.apply(placement(envs(600), name="second"))
    assert "the plans of this namespace would take more than 0.125 MiB" in sim.wait_for(
        "second", "DoesNotFit"
    )
    assert cluster.groups("second") == {}
    sim.apply(ray_cluster(workers()), placement(envs(600)), namespace="other").wait_for(namespace="other")

    groups = cluster.groups()
    sim.apply(placement(envs(1600)))
    assert sim.wait_for(reason="DoesNotFit").endswith("the plan of generation 1 stays in force")
    assert cluster.groups() == groups

    monkeypatch.setattr(quota, "MAX_PLANS_MIB", 0.0625)
    lost = groups["env-0"]["hosts"][0]
    sim.fail_node(lost)
    sim.run_until(lambda: lost not in cluster.machines_of("env"))

    monkeypatch.setattr(quota, "MAX_PLANS_MIB", 0.125)
    sim.delete("rlplacements", "job")
    sim.wait_for("second", timeout=700)


def bloated(spec):
    return spec | {"containers": [spec["containers"][0] | {"workingDir": "x" * 2**20}]}


def test_bloated_pods_of_one_tenant_are_counted_and_stop_nobodys_steering(simulate):
    sim = simulate(nodes(2, 2))
    sim.apply(*(other_pod(f"large-{n:02}", "r0-h0", bloated(pod_spec(0, cpu=0))) for n in range(20)))
    # This one comes last in the list.
    sim.apply(other_pod("small", "r0-h1", pod_spec(4)))
    cluster = steered_job(sim)
    sim.wait_for()
    assert (cluster.racks(), cluster.deleted_slots()) == ({"r1"}, [])


def test_a_list_of_pods_that_is_too_long_stops_only_that_clusters_steering(simulate, monkeypatch):
    monkeypatch.setattr("rlplacement.controller.apply.pods.MAX_POD_LIST_MIB", 3)
    sim = simulate(nodes(4, 2))
    large = workers(replicas=2, steer="job", spec=bloated(pod_spec()))
    sim.apply(ray_cluster(large), placement(TRAIN), namespace="large").wait_for(namespace="large")
    cluster = sim.cluster(namespace="large")
    before = cluster.nodes_of(), cluster.groups()
    cluster.scale("gpu", 6)
    steered_job(sim)
    sim.wait_for()

    assert sim.run_until(cluster.why_gated, timeout=60)[1].endswith(
        "the list of /api/v1/namespaces/large/pods is over the limit of 3 MiB"
    )
    assert (cluster.nodes_of(), cluster.groups(), sim.is_ready(namespace="large")) == (*before, True)
