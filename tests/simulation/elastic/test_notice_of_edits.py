"""With `evacuate`, whatever ends a group first gives its drivers the notice that a drain gives."""

import pytest

from tests.simulation.elastic.jobs import (
    TRAIN,
    cordon,
    end_actors,
    engines,
    hosts_in_use,
    job,
    leave,
    moves,
    start,
)
from tests.simulation.manifests import component, placement, sized, workers

NOTICE = 200
EVACUATE = {"evacuate": True, "noticeSeconds": NOTICE}


def seconds_until(sim, check):
    began = sim.now
    sim.run_until(check, 2 * NOTICE)
    return sim.now - began


@pytest.mark.parametrize("group", [workers(replicas=5), sized()], ids=["fixed", "sized"])
@pytest.mark.parametrize("driver", ["leaves", "ignores the notice"])
@pytest.mark.parametrize("new_leader", [False, True])
def test_a_scale_down_waits_for_the_engines_actors(simulate, group, driver, new_leader):
    sim, cluster, before = start(simulate, (6,), group, job(3, repair=EVACUATE))
    actors = cluster.actors()
    sim.scale(2)
    sim.run(30)
    if new_leader:
        sim.controller.kill()
        sim.start_controller()
    assert (moves(sim.run(30).cluster()), cluster.actors()) == ({"rollout-2": True}, actors)
    assert cluster.ray.published("job")["ready"]
    assert sim.condition()["message"].startswith("waiting for drivers to leave rollout-2")

    if driver == "leaves":
        end_actors(cluster, "rollout-2")
    waited = seconds_until(sim, lambda: engines(cluster) == [0, 1])
    assert waited < 5 if driver == "leaves" else waited == pytest.approx(NOTICE - 60, abs=10)
    del before["rollout-2"]
    sim.wait_for()
    assert (cluster.groups(), moves(cluster)) == (before, {})


def test_an_edit_gives_notice_only_to_the_groups_that_it_rebuilds(simulate):
    sim, cluster, before = start(simulate, (6,), workers(replicas=4), job(2, repair=EVACUATE))
    smaller = component("rollout", replicas=2, workers=2, gpu=1)
    sim.apply(placement(TRAIN, smaller, repair=EVACUATE)).run(30)
    assert (moves(cluster), cluster.groups()) == ({"rollout-0": True, "rollout-1": True}, before)
    end_actors(cluster, "rollout-0")
    assert cluster.groups() == sim.run(30).cluster().groups() == before
    end_actors(cluster, "rollout-1")
    sim.wait_for(timeout=10)
    assert (cluster.groups()["train-0"], moves(cluster)) == (before["train-0"], {})


@pytest.mark.parametrize("how", ["undone", "made invalid", "made too large"])
def test_the_notice_is_withdrawn_with_its_edit(simulate, how):
    sim, cluster, before = start(simulate, (6,), workers(replicas=5), job(3, repair=EVACUATE))
    sim.scale(2)
    sim.run_until(lambda: moves(cluster))
    if how == "made invalid":
        sim.patch("rlplacements", "job", {"spec": {"topology": {"required": "nowhere"}}})
    else:
        sim.scale(3 if how == "undone" else 30)
    assert (moves(sim.run(20).cluster()), sim.run(2 * NOTICE).cluster().groups()) == ({}, before)


def test_an_edit_of_groups_with_no_actors_does_not_wait(simulate):
    sim, cluster, _ = start(simulate, (6,), workers(replicas=5), job(3, repair=EVACUATE))
    end_actors(cluster, "rollout-2")
    sim.scale(2)
    sim.wait_for(timeout=10)


@pytest.mark.parametrize("state", ["ALIVE", "PENDING_CREATION", "RESTARTING"])
def test_actors_that_are_starting_get_their_notice_too(simulate, state):
    sim, cluster, before = start(simulate, (6,), workers(replicas=6), job(2, repair=EVACUATE))
    for actor in cluster.ray.actors.values():
        actor.state = state
    cordon(sim, node := before["train-0"]["hosts"][0])
    assert seconds_until(sim, lambda: node not in hosts_in_use(cluster)) >= NOTICE


def test_a_surplus_engine_that_gives_room_gets_notice(simulate):
    sim, cluster, before = start(simulate, (5,), workers(replicas=5), job(3, 1, repair=EVACUATE))
    cordon(sim, node := before["train-0"]["hosts"][0])
    sim.run_until(lambda: moves(cluster).get("train-0"))
    (engine,) = moves(cluster).keys() - {"train-0"}
    end_actors(cluster, "train-0")
    assert (moves(sim.run(60).cluster())[engine], cluster.groups()) == (True, before)
    leave(sim, cluster, node)
    assert engine not in cluster.groups()


@pytest.mark.parametrize("seed", range(3))
def test_an_old_risk_elsewhere_costs_no_engine_while_a_node_is_free(simulate, seed):
    sim, cluster, before = start(
        lambda nodes: simulate(nodes, seed=seed), (6,), sized(), job(3, 1, repair=EVACUATE)
    )
    cordon(sim, "system")
    cordon(sim.run(60), node := before.pop("train-0")["hosts"][0])
    leave(sim, cluster, node)
    assert before.items() <= cluster.groups().items()


def test_a_standby_job_that_never_starts_delays_no_notice(simulate):
    sim, cluster, before = start(simulate, (6,), workers(replicas=6), job(2, repair=EVACUATE))
    (standby,) = sim.run(30).cluster().ray.jobs.values()
    standby.kill()
    standby.status = "PENDING"
    cordon(sim, before["train-0"]["hosts"][0])
    assert seconds_until(sim, lambda: moves(cluster)) < 10
    sim.run(60)
    assert [each for each in cluster.ray.jobs.values() if each.status == "RUNNING"]


def test_a_pod_that_its_disruption_budget_protects_is_not_moved_and_its_driver_works_on(simulate):
    sim, cluster, before = start(simulate, (6,), workers(replicas=4, steer="job"), job(2, repair=EVACUATE))
    sim.api.max_unavailable = 0
    cordon(sim, node := before["train-0"]["hosts"][0])
    assert not any(any(moves(sim.run(10).cluster()).values()) for _ in range(30))
    assert not sim.deleted_pods
    assert "disruption budget" in dict(sim.events("RayCluster", "ray"))["CannotEvict"]
    sim.api.max_unavailable = None
    leave(sim, cluster, node)


def test_a_segment_changes_racks_one_pod_at_a_time_if_its_budget_says_so(simulate):
    sim, cluster, before = start(
        simulate, (2, 2), workers(replicas=2, steer="job"), placement(TRAIN, repair=EVACUATE)
    )
    sim.api.max_unavailable = 1
    cordon(sim, before["train-0"]["hosts"][0])
    leave(sim, cluster, *before["train-0"]["hosts"])
    assert cluster.groups()["train-0"]["id"] == before["train-0"]["id"]
    assert "CannotEvict" in dict(sim.events("RayCluster", "ray"))
