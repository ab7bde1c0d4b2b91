import pytest

from tests.simulation.elastic.jobs import (
    IN_RACK,
    SPARES,
    TRAIN,
    cordon,
    engines,
    hosts_in_use,
    job,
    ready_reasons,
    spares,
    start,
    summary,
)
from tests.simulation.manifests import component, nodes, placement, pod_spec, ray_cluster, sized, workers

# Ray notices a dead node within 15 s, and a repair takes two Ray jobs.
AT_ONCE = 35


def layouts(pods):
    return pytest.mark.parametrize(
        "group",
        [workers(replicas=pods), workers(replicas=pods, steer="job"), sized()],
        ids=["unsteered", "steered", "sized"],
    )


@layouts(6)
def test_the_job_stays_ready_while_a_surplus_engine_is_lost_and_returns(simulate, group):
    sim, cluster, before = start(simulate, (3, 3), group, job(4, 2))
    reasons, lost = ready_reasons(sim), before.pop("rollout-1")["hosts"][0]
    sim.fail_node(lost)
    sim.run_until(lambda: engines(cluster) == [0, 2, 3] and cluster.ray.published("job")["ready"], AT_ONCE)
    assert (summary(sim.run(90), "Degraded"), cluster.groups()) == (("True", "ReplicasMissing"), before)
    sim.restore_node(lost)
    sim.wait_for_replicas(4)
    assert before.items() <= cluster.groups().items()
    assert (engines(cluster), set(reasons)) == ([0, 1, 2, 3], {"Reserved"})


@layouts(5)
def test_the_trainer_takes_an_engines_host_at_once_and_the_engine_returns_later(simulate, group):
    sim, cluster, before = start(simulate, (5,), group, job(3, 1))
    lost = before["train-0"]["hosts"][0]
    sim.fail_node(lost)
    sim.wait_for_replicas(2, timeout=AT_ONCE)
    assert lost not in cluster.machines_of("train")
    assert [cluster.groups()[key] for key in ("rollout-0", "rollout-1")] == [
        before["rollout-0"],
        before["rollout-1"],
    ]
    sim.run(60).restore_node(lost)
    sim.wait_for_replicas(3)


@pytest.mark.parametrize("group", [workers(replicas=5), workers(replicas=4, steer="job")])
def test_the_one_free_host_goes_to_the_trainer_and_the_engine_can_still_heal(simulate, group):
    sim, cluster, before = start(simulate, (5,), group, job(2, repair={"gracePeriodSeconds": 90}))
    sim.fail_node(engine := before["rollout-0"]["hosts"][0])
    sim.fail_node(trainer := before["train-0"]["hosts"][0])
    sim.wait_for(reason="DoesNotFit")
    after = cluster.groups()
    assert (after["train-0"]["state"], trainer in after["train-0"]["hosts"]) == ("CREATED", False)
    assert (after["rollout-0"]["id"], after["rollout-1"]) == (before["rollout-0"]["id"], before["rollout-1"])
    assert "train" not in sim.condition(kind="Degraded")["message"]
    sim.restore_node(engine)
    sim.wait_for()
    assert cluster.groups()["rollout-0"] == before["rollout-0"]


@layouts(4)
def test_the_survivors_of_two_engines_make_one(simulate, group):
    rollout = component("rollout", replicas=2, workers=8, gpu=1, topology={"required": "rack"})
    sim, cluster, before = start(simulate, (4,), group, placement(rollout, repair={"gracePeriodSeconds": 30}))
    lost = [each["hosts"][0] for each in before.values()]
    for name in lost:
        sim.fail_node(name)
    sim.run(150).wait_for(reason="DoesNotFit")
    assert [each["state"] for each in cluster.groups().values()] == ["CREATED"]
    assert sim.condition(kind="Degraded")["message"] == "rollout has 1 of 2 replicas"
    assert not cluster.ray.published("job")["ready"]
    for name in lost:
        sim.restore_node(name)
    sim.wait_for_replicas(2)


def test_steered_pods_that_cannot_make_an_engine_wait_for_a_rack_that_has_room(simulate):
    sim = simulate(nodes(2, 2, 1, 1, 2))
    sim.occupy("r4-h0", "r4-h1")
    sim.apply(ray_cluster(workers(replicas=6, steer="job")), job(2, 1, hosts=2)).wait_for_replicas(1)
    assert sim.cluster().why_gated() == (
        "DoesNotFit",
        "there is no room for more: rollout has 1 of 2 replicas",
    )
    sim.vacate()
    sim.wait_for_replicas(2)


def test_a_job_does_not_wait_long_for_pods_that_only_surplus_needs(simulate):
    sim = simulate(nodes(3))
    sim.apply(ray_cluster(workers(replicas=6)), job(4, 1)).wait_for_replicas(1, timeout=45)


@pytest.mark.parametrize("group", [workers(replicas=5, steer="job"), sized()])
def test_a_spare_replaces_a_lost_host_at_once_and_is_made_up_again(simulate, group):
    sim, cluster, before = start(simulate, (2, 6), group, job(2, repair=SPARES))
    (spare,), lost = spares(cluster), before["train-0"]["hosts"][0]
    assert (len(cluster.pods()), cluster.racks()) == (5, {"r1"})
    assert not any(key.startswith("spare") for key in cluster.ray.published("job")["groups"])
    sim.fail_node(lost)
    sim.run_until(lambda: spare in cluster.machines_of("train") and sim.is_ready(), AT_ONCE)
    assert summary(sim, "Degraded") == ("True", "SparesMissing")
    revision = cluster.ray.published("job")["revision"]
    sim.run_until(lambda: summary(sim, "Degraded") == ("False", "Healthy"))
    assert [name[:2] for name in spares(cluster)] == ["r1"]
    assert (cluster.ray.published("job")["revision"], cluster.groups()["rollout-0"]) == (
        revision,
        before["rollout-0"],
    )


def test_a_lost_spare_disturbs_nothing(simulate):
    sim, cluster, _ = start(simulate, (6,), sized(), job(2, repair=SPARES))
    reasons, actors, (spare,) = ready_reasons(sim), cluster.actors(), spares(cluster)
    sim.fail_node(spare)
    sim.run(120)
    assert (len(spares(cluster)), spare in spares(cluster), len(cluster.pods())) == (1, False, 5)
    assert (set(reasons), cluster.actors()) == ({"Reserved"}, actors)


def test_a_spare_is_kept_from_other_placements(simulate):
    sim, _, _ = start(simulate, (5,), workers(replicas=5), job(2, repair=SPARES))
    sim.apply(placement(component("rollout", gpu=1), name="guest")).wait_for("guest", "DoesNotFit")
    sim.apply(job(2)).wait_for("guest")


def test_an_engine_on_a_cordoned_node_gives_the_trainer_no_room(simulate):
    sim, cluster, before = start(simulate, (5,), workers(replicas=5), job(3, 1))
    cordon(sim, node := before["rollout-2"]["hosts"][0])
    sim.run(5).fail_node(before["train-0"]["hosts"][0])
    sim.wait_for_replicas(2, timeout=AT_ONCE)
    assert node not in cluster.machines_of("train")
    assert cluster.groups()["rollout-2"] == before["rollout-2"]


@pytest.mark.parametrize(("free_hosts", "stays"), [(1, True), (2, False)])
def test_a_broken_group_is_rebuilt_on_its_cordoned_host_only_for_lack_of_another(simulate, free_hosts, stays):
    spec = placement(TRAIN, repair={"gracePeriodSeconds": 0})
    sim, cluster, before = start(simulate, (2 + free_hosts,), workers(replicas=2 + free_hosts), spec)
    lost, cordoned = sorted(set(before["train-0"]["hosts"]))
    cordon(sim, cordoned)
    sim.run(5).fail_node(lost)
    sim.run(AT_ONCE).wait_for()
    assert (cordoned in cluster.machines_of("train")) == stays


def test_the_trainer_takes_a_host_that_several_small_engines_share(simulate):
    rollout = component("rollout", replicas=6, minReplicas=4, gpu=1)
    sim, cluster, before = start(simulate, (4,), workers(replicas=4), placement(TRAIN, rollout))
    sim.fail_node(before["train-0"]["hosts"][0])
    assert (sim.run(AT_ONCE).is_ready(), len(engines(cluster))) == (True, 4)


def test_the_survivor_of_a_steered_engine_moves_to_a_rack_that_has_room_for_all_of_it(simulate):
    sim, cluster, before = start(simulate, (2, 2, 2, 2), workers(replicas=6, steer="job"), job(2, 1, hosts=2))
    sim.fail_node(before.pop("rollout-1")["hosts"][0])
    sim.run(AT_ONCE).wait_for_replicas(2)
    assert before.items() <= cluster.groups().items()


@pytest.mark.parametrize("group", [workers(replicas=8, steer="job"), sized()])
def test_needed_engines_that_were_given_up_return_one_by_one(simulate, group):
    rollout = component("rollout", replicas=4, workers=8, gpu=1, topology=IN_RACK)
    sim, _, before = start(simulate, (8,), group, placement(rollout, repair={"gracePeriodSeconds": 10}))
    lost = [each["hosts"][0] for each in before.values()]
    for name in lost:
        sim.fail_node(name)
    for engine_count, returning in ((2, []), (3, lost[:2]), (4, lost[2:])):
        for name in returning:
            sim.restore_node(name)
        assert sim.run(120).get("rlplacements", "job")["status"]["replicas"] == engine_count
    assert sim.is_ready()


def test_the_buffers_of_the_other_engines_stay_when_a_surplus_engine_is_lost(simulate):
    spec = job(3, 1)
    spec["spec"]["components"] = [*spec["spec"]["components"], component("buffer", perHostOf="rollout")]
    sim, _, before = start(simulate, (5,), workers(replicas=5), spec)
    sim.fail_node(lost := before["rollout-0"]["hosts"][0])
    after = {each["id"] for each in sim.run(45).cluster().groups().values()}
    assert after == {each["id"] for each in before.values() if lost not in each["hosts"]}


def test_a_spare_is_on_a_node_of_its_own_where_pods_share_nodes(simulate):
    spec = placement(component("train", workers=6, gpu=1, topology=IN_RACK), repair=SPARES)
    _, cluster, _ = start(simulate, (4,), sized(spec=pod_spec(2)), spec)
    assert len(cluster.machines_of("train")) == 2
    assert spares(cluster)[0] not in cluster.machines_of("train")


def test_a_spare_takes_over_before_ray_has_noticed_that_a_pod_is_gone(simulate):
    sim, cluster, before = start(simulate, (5,), sized(), job(1, repair=SPARES))
    (spare,), lost = spares(cluster), before["train-0"]["hosts"][0]
    (ray_node,) = (each for each in cluster.ray_workers() if each.machine == lost)
    sim.fail_node(lost)
    cluster.delete_pod(cluster.pod_on(lost), force=True)
    sim.run_until(lambda: spare in cluster.machines_of("train") and sim.is_ready(), AT_ONCE, every=0.5)
    assert ray_node in cluster.ray.live_nodes()


@pytest.mark.parametrize("least", [None, 0])
def test_an_engine_leaves_the_spare_of_the_trainers_rack_alone(simulate, least):
    sim, cluster, before = start(simulate, (3, 3), sized(), job(1, least, repair=SPARES))
    spares_of_trainer = [each for each in spares(cluster) if each[:2] == before["train-0"]["hosts"][0][:2]]
    sim.fail_node(lost := before["rollout-0"]["hosts"][0])
    sim.run(AT_ONCE).wait_for_replicas(1)
    assert [each[:2] for each in cluster.machines_of("rollout")] == [lost[:2]]
    assert set(spares_of_trainer) < set(spares(sim.run(60).cluster()))


def test_a_repair_from_a_spare_never_speaks_of_the_grace_period(simulate):
    sim, cluster, before = start(simulate, (6,), sized(), job(2, repair=SPARES))
    messages = set()
    sim.api.watchers.append(lambda *_: messages.add(sim.condition()["message"]))
    sim.fail_node(node := before["train-0"]["hosts"][0])
    sim.run_until(lambda: sim.is_ready() and not hosts_in_use(cluster) & {None, node})
    assert "replanning the broken groups" in messages
    assert [each for each in messages if "to heal" in each] == []
