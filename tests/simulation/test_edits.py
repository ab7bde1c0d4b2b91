"""An edit that fails leaves what was running, and a deleted pod goes where a waiting edit needs it."""

import pytest

from tests.simulation.manifests import component, node, nodes, placement, ray_cluster, workers

SMALL, WHOLE = component("train", gpu=2), component("train", gpu=4)
FAST = {"matchLabels": {"fast": "yes"}}
APPLY_JOB = {"method": "POST", "path": "/api/jobs/", "skip": 1}


def reserved(simulate, hosts, *components):
    sim = simulate(nodes(hosts), reserve_timeout_seconds=20)
    sim.apply(ray_cluster(workers(replicas=hosts)), placement(*components)).wait_for()
    sim.cluster().start_actors()
    return sim, sim.cluster()


def take_free_gpus(ray):
    """Another user takes every free GPU, with one group for each node."""
    return [
        ray.create_group([{"GPU": free["GPU"]}], selectors=[{"ray.io/node-id": node_id}])
        for node_id, free in ray.available().items()
        if free["GPU"] > 0
    ]


@pytest.mark.parametrize("new", [component("other", gpu=2), WHOLE], ids=["beside", "over"])
def test_a_rolled_back_edit_keeps_the_old_groups_and_their_actors(simulate, new):
    sim, cluster = reserved(simulate, 1, SMALL)
    before, taken = (cluster.groups(), cluster.actors()), []
    sim.network.before(lambda _: taken.extend(take_free_gpus(cluster.ray)), **APPLY_JOB)
    sim.apply(placement(new | {"replicas": 2} if new["name"] == "other" else new))
    sim.run_until(
        lambda: "rolled back" in sim.condition()["message"] and cluster.ray.published("job")["ready"]
    )
    assert "the plan of generation 1 stays in force" in sim.condition()["message"]
    assert (cluster.groups(), cluster.actors()) == before

    cluster.ray.remove_group(*taken)
    sim.wait_for()


def test_an_old_group_goes_only_after_a_new_one_that_does_not_need_its_room_is_ready(simulate):
    sim, cluster = reserved(simulate, 1, SMALL)
    changes = []
    cluster.ray.watchers.append(lambda change, _: changes.append(change))
    sim.apply(placement(component("other", gpu=2))).wait_for()
    assert [each for each in changes if "group" in each] == ["group created", "group placed", "group removed"]


def test_an_old_group_that_had_to_make_room_is_put_back_and_the_status_says_so(simulate):
    sim, cluster = reserved(simulate, 2, SMALL)
    ray, before = cluster.ray, cluster.groups()
    (free,) = (each for each in cluster.ray_workers() if each.machine not in before["train-0"]["hosts"])

    def take_the_other_host(change, _):
        if change == "group removed" and "theirs" not in [each.name for each in ray.actors.values()]:
            ray.start_actor("theirs", {"GPU": 4}, node=free)

    ray.watchers.append(take_the_other_host)
    sim.apply(placement(component("train", workers=2, gpu=4)))
    sim.run_until(
        lambda: "the old groups train-0 had made room, and are put back" in sim.condition()["message"]
    )
    sim.run_until(lambda: ray.published("job")["ready"], timeout=15)
    assert (ray.published("job")["generation"], cluster.groups()["train-0"]["hosts"]) == (
        1,
        before["train-0"]["hosts"],
    )
    assert (sim.is_ready(), sim.condition(kind="Degraded")["status"]) == (False, "False")


@pytest.mark.parametrize("also", ["nothing", "a worker is missing", "planning is stopped"])
def test_an_edit_that_was_stored_but_never_applied_does_not_cost_the_old_groups(simulate, also):
    sim, cluster = reserved(simulate, 1, SMALL)
    before = cluster.groups(), cluster.actors()

    def crash_and_lose_the_room(_):
        sim.controller.kill()
        take_free_gpus(cluster.ray)
        sim.start_controller()
        if also == "a worker is missing":
            cluster.scale("gpu", 2)
        if also == "planning is stopped":
            sim.planning_errors["default"] = "it took too long"
            sim.clock.call_later(60, sim.planning_errors.clear)

    sim.network.before(crash_and_lose_the_room, **APPLY_JOB)
    sim.apply(placement(WHOLE))
    sim.wait_for(reason="DoesNotFit")
    sim.run(200)
    assert "the plan of generation 1 stays in force" in sim.condition()["message"]
    assert (cluster.groups(), cluster.actors()) == before


def engines(replicas):
    return component("rollout", gpu=4, replicas=replicas)


def shrink_and_lose_the_leader(simulate, *smaller):
    """Returns the call that would have removed groups, whose hosts no new plan would choose."""
    sim, cluster = reserved(simulate, 5, WHOLE)
    for each in cluster.ray_workers():
        if each.machine in ("r0-h1", "r0-h2"):
            cluster.ray.start_actor(each.machine, {"GPU": 4}, node=each)
    sim.apply(placement(WHOLE, engines(2))).wait_for()
    cluster.ray.kill_actor("r0-h1")
    cluster.ray.kill_actor("r0-h2")
    cluster.start_actors()
    held = sim.network.before(lambda _: sim.controller.kill(), job="apply")
    sim.apply(placement(WHOLE, *smaller)).run_until(lambda: held.call)
    return sim, cluster, held.call


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("smaller", [[engines(1)], []], ids=["a replica less", "a component less"])
def test_an_edit_that_never_reached_ray_removes_no_group_that_the_next_one_wants(simulate, smaller, replicas):
    sim, cluster, _ = shrink_and_lose_the_leader(simulate, *smaller)
    groups, actors = cluster.groups(), cluster.actors()
    sim.apply(placement(WHOLE, engines(replicas))).start_controller()
    sim.wait_for()
    assert (len(groups), len(cluster.groups())) == (3, 1 + replicas)
    assert (groups.items() <= cluster.groups().items(), cluster.actors()) == (True, actors)


@pytest.mark.parametrize("writes", range(5))
def test_the_latest_spec_is_reached_whenever_the_edit_before_it_arrives_in_ray(simulate, writes):
    sim, cluster, late = shrink_and_lose_the_leader(simulate, engines(1))
    delivery = sim.network.after(lambda _: late.deliver(), write=True, skip=writes)
    sim.apply(placement(WHOLE, engines(2))).start_controller()
    sim.run_until(lambda: delivery.call)
    sim.run(60)
    groups = {key: each["id"] for key, each in cluster.groups().items() if each["state"] == "CREATED"}
    assert (sim.is_ready(), len(groups), cluster.ray.published("job")["groups"]) == (True, 3, groups)


def steered_on_slow_nodes(simulate, pods, job):
    """The pods run in rack r0. Its last node, and the other rack, have the label `fast`."""
    slow = [node(f"r0-h{index}", rack="r0") for index in range(pods)]
    sim = simulate(slow).apply(ray_cluster(workers(replicas=pods, steer="job")), placement(job))
    sim.wait_for()
    fast = [f"r0-h{pods}", "r1-h0", "r1-h1"]
    return sim.apply(*(node(name, rack=name[:2], labels={"fast": "yes"}) for name in fast)), sim.cluster()


def test_a_deleted_pod_leaves_a_node_that_a_waiting_edit_excludes(simulate):
    job = component("train", workers=2, gpu=4)
    sim, cluster = steered_on_slow_nodes(simulate, 2, job)
    sim.apply(placement(job | {"nodeSelector": FAST})).wait_for(reason="DoesNotFit")
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.run(60)
    assert sorted(cluster.nodes_of().values()) == ["r0-h1", "r0-h2"]
    cluster.delete_pod(cluster.pod_on("r0-h1"))
    sim.wait_for()
    assert cluster.machines_of("train") == {"r0-h2", "r1-h0"}


def test_one_of_two_deleted_pods_moves_if_a_waiting_edit_allows_one_node(simulate):
    job = component("train", workers=2, gpu=4)
    sim, cluster = steered_on_slow_nodes(simulate, 2, job)
    sim.label_node("r0-h2", {"disk": "nvme"})
    edited = job | {"nodeSelector": {"matchLabels": {"disk": "nvme"}}}
    sim.apply(placement(edited)).wait_for(reason="DoesNotFit")
    for name in ("r0-h0", "r0-h1"):
        cluster.delete_pod(cluster.pod_on(name))
    sim.run(60)
    assert sorted(cluster.nodes_of().values()) in (["r0-h0", "r0-h2"], ["r0-h1", "r0-h2"])


def test_a_deleted_spare_leaves_a_node_that_the_edit_in_force_excludes(simulate):
    job = component("train", gpu=4)
    sim, cluster = steered_on_slow_nodes(simulate, 2, job)
    sim.label_node("r0-h1", {"fast": "yes"})
    sim.apply(placement(job | {"nodeSelector": FAST})).wait_for()
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.run(60)
    assert sorted(cluster.nodes_of().values()) == ["r0-h1", "r0-h2"]


def test_a_deleted_pod_goes_back_if_the_waiting_edit_allows_no_node(simulate):
    job = component("train", workers=2, gpu=4)
    sim, cluster = steered_on_slow_nodes(simulate, 2, job)
    before = cluster.groups()
    sim.apply(placement(job | {"nodeSelector": {"matchLabels": {"no": "such"}}})).wait_for(
        reason="DoesNotFit"
    )
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.run(60)
    assert cluster.groups() == before


def test_a_deleted_pod_goes_where_a_waiting_edit_of_the_topology_fits(simulate):
    job = component("rollout", replicas=2, gpu=4)
    sim, cluster = steered_on_slow_nodes(simulate, 2, job)
    sim.apply(placement(job | {"spread": {"required": "rack"}})).wait_for(reason="DoesNotFit")
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    sim.wait_for()
    assert cluster.racks() == {"r0", "r1"}
