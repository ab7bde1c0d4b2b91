"""A job leaves nodes that are at risk. The tests play the driver, and end the actors of due groups."""

import pytest

from rlplacement.api import names
from tests.simulation import manifests
from tests.simulation.cluster_view import annotation
from tests.simulation.drains import Drain
from tests.simulation.elastic.jobs import (
    SPARES,
    cordon,
    end_actors,
    engines,
    hosts_in_use,
    job,
    leave,
    moves,
    ready_reasons,
    spares,
    start,
    summary,
)
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, workers

EVACUATE = {"evacuate": True, "noticeSeconds": 200}


WAYS = {
    "to an idle host": (workers(replicas=6), {}),
    "to a spare": (workers(replicas=5, steer="job"), SPARES),
    "to a new pod": (sized(), {}),
    "by replacing the pod": (workers(replicas=4, steer="job"), {}),
    "by replacing the pod at maxReplicas": (sized(most=4), {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_group_moves_only_once_its_actors_have_ended(simulate, way):
    group, repair = WAYS[way]
    sim, cluster, before = start(simulate, (6,), group, job(2, repair=EVACUATE | repair))
    actors, pods, node = cluster.actors(), len(cluster.pods()), before["train-0"]["hosts"][0]
    cordon(sim, node)
    sim.run_until(lambda: moves(cluster) == {"train-0": True}, 40)
    assert (sim.run(60).is_ready(), cluster.actors()) == (True, actors)
    leave(sim, cluster, node, timeout=40)
    of_engines = {name: each for name, each in actors.items() if name.startswith("rollout")}
    assert of_engines.items() <= cluster.actors().items()
    sim.run_until(lambda: summary(sim, "Degraded") == ("False", "Healthy") and len(cluster.pods()) == pods)
    assert summary(sim.run(20), "AtRisk") == ("False", "NoNodeAtRisk")


@pytest.mark.parametrize("way", WAYS)
def test_a_silent_driver_gets_the_notice_and_no_more(simulate, way):
    group, repair = WAYS[way]
    sim, _, before = start(simulate, (6,), group, job(2, repair=EVACUATE | repair))
    cordon(sim, node := before["rollout-0"]["hosts"][0])
    sim.run(100).controller.kill()
    sim.start_controller()
    assert sim.run(95).cluster().groups()["rollout-0"] == before["rollout-0"]
    assert node not in hosts_in_use(sim.run(20).cluster())


@pytest.mark.parametrize("evacuate", [True, False])
def test_a_group_leaves_a_deleted_pod_before_its_grace_period_ends(simulate, evacuate):
    sim, cluster, before = start(simulate, (6,), sized(), job(2, repair={"evacuate": evacuate} | SPARES))
    sim.kubelets.termination_seconds, (spare,) = 30, spares(cluster)
    # A new pod that was up at once would serve as well as the spare.
    sim.kubelets.pull_seconds = 20
    cluster.delete_pod(cluster.pod_on(before["train-0"]["hosts"][0]))
    assert moves(sim.run(5).cluster()) == ({"train-0": True} if evacuate else {})
    assert cluster.groups()["train-0"] == before["train-0"]
    end_actors(cluster, "train-0")
    assert (spare in sim.run(2).cluster().groups()["train-0"]["hosts"]) == evacuate
    sim.run(30).run_until(
        lambda: summary(sim, "Degraded") == ("False", "Healthy") and len(cluster.pods()) == 5
    )


def test_with_no_room_the_notice_is_withdrawn_and_room_that_appears_later_gets_a_new_one(simulate):
    sim, cluster, before = start(simulate, (5,), sized(), job(2, repair=EVACUATE))
    sim.occupy(*({f"r0-h{index}" for index in range(5)} - hosts_in_use(cluster)))
    cordon(sim, node := before["train-0"]["hosts"][0])
    assert moves(sim.run(60).cluster()) == {"train-0": False}
    assert "CannotEvacuate" in dict(sim.events("RLPlacement", "job"))
    assert (moves(sim.run(200).cluster()), cluster.groups(), sim.is_ready()) == ({}, before, True)
    sim.vacate()
    assert (moves(sim.run(100).cluster()), cluster.groups()) == ({"train-0": True}, before)
    leave(sim, cluster, node)


def test_a_node_that_recovers_keeps_its_groups(simulate):
    sim, cluster, before = start(simulate, (6,), sized(), job(2, repair=EVACUATE))
    cordon(sim, node := before["train-0"]["hosts"][0])
    sim.run_until(lambda: moves(cluster) == {"train-0": True})
    cordon(sim, node, value=None)
    assert (moves(sim.run(300).cluster()), cluster.groups(), len(cluster.pods())) == ({}, before, 4)


def test_nothing_moves_unless_it_was_asked_for(simulate):
    sim, cluster, before = start(simulate, (6,), sized(), job(2, repair=SPARES))
    cordon(sim, before["train-0"]["hosts"][0])
    assert (moves(sim.run(600).cluster()), cluster.groups()) == ({}, before)


@pytest.mark.parametrize(("free_nodes", "fewest"), [(1, 3), (0, 2)])
def test_an_engine_is_given_up_for_the_trainer_only_if_no_new_host_can_start(simulate, free_nodes, fewest):
    sim, cluster, before = start(simulate, (5 + free_nodes,), sized(), job(3, 1, repair=EVACUATE))
    reasons = ready_reasons(sim)
    cordon(sim, node := before["train-0"]["hosts"][0])
    leave(sim, cluster, node)
    after = cluster.groups()
    assert sum(after.get(key) == group for key, group in before.items()) == fewest
    assert set(reasons) == {"Reserved"}


def test_a_spare_at_risk_is_replaced(simulate):
    sim, cluster, _ = start(simulate, (6,), sized(), job(2, repair=EVACUATE | SPARES))
    cordon(sim, node := spares(cluster)[0])
    sim.run_until(lambda: spares(cluster) not in ([], [node]) and len(cluster.pods()) == 5, 90)


def test_a_trainer_waits_for_the_buffer_that_must_go_with_it(simulate):
    spec = placement(job()["spec"]["components"][0], component("buffer", perHostOf="train"), repair=EVACUATE)
    sim, cluster, before = start(simulate, (3,), workers(replicas=3), spec)
    cordon(sim, node := before["buffer-0"]["hosts"][0])
    sim.run_until(lambda: moves(cluster) == {"train-0": True, "buffer-0": True})
    end_actors(cluster, "train-0")
    assert sim.run(60).cluster().groups() == before
    leave(sim, cluster, node)
    assert cluster.groups()["buffer-1"] == before["buffer-1"]


@pytest.mark.parametrize(
    ("group", "repair"),
    [
        (sized(), {}),
        (sized(), SPARES),
        (sized(hosts=2), {}),
        (workers(replicas=4, steer="job"), {}),
        (workers(replicas=2, hosts=2, steer="job"), {}),
    ],
)
def test_the_racks_are_drained_one_after_the_other(simulate, group, repair):
    sim, cluster, _ = start(simulate, (3, 3, 3), group, job(2, repair=EVACUATE | repair))
    for rack in range(3):
        cordon(sim, *(names := [f"r{rack}-h{index}" for index in range(3)]))
        leave(sim, cluster, *names, timeout=150)
        assert len({name[:2] for name in cluster.machines_of("train")}) == 1
        cluster.start_actors()
        cordon(sim.run(30), *names, value=None)


@pytest.mark.parametrize("group", [sized(hosts=2), workers(replicas=2, hosts=2, steer="job")])
def test_a_drain_restarts_nothing_more_when_kuberay_deletes_the_rest_of_the_replica(simulate, group):
    sim, cluster, before = start(simulate, (8,), group, job(2, repair=EVACUATE))
    drain = Drain(sim, node := before["train-0"]["hosts"][0])
    leave(sim, cluster, node)
    cluster.start_actors()
    actors = cluster.actors()
    assert (sim.run(45).is_ready(), drain.done, cluster.actors()) == (True, True, actors)


def test_a_job_whose_workers_each_fill_a_pod_gets_a_new_pod_before_it_moves(simulate):
    spec = placement(component("train", workers=2, gpu=4), repair=EVACUATE)
    sim, cluster, before = start(simulate, (4,), sized(), spec)
    cordon(sim, before["train-0"]["hosts"][0])
    sim.run_until(lambda: moves(cluster) == {"train-0": True}, 40)
    assert len(cluster.ray_workers()) == 3


@pytest.mark.parametrize("most", [1, 2])
def test_an_idle_pod_is_held_while_the_rest_of_its_replica_has_groups(simulate, most):
    spec = placement(component("train", gpu=4), repair=EVACUATE)
    sim, cluster, _ = start(simulate, (4,), sized(hosts=2, most=most), spec)
    (node,) = {pod["spec"]["nodeName"] for pod in cluster.pods()} - hosts_in_use(cluster)
    actors = cluster.actors()
    drain = Drain(sim, node)
    assert (moves(sim.run(60).cluster()), cluster.actors()) == ({"train-0": True}, actors)
    assert f"is in one KubeRay replica with a pod on {node}" in sim.condition(kind="AtRisk")["message"]
    leave(sim, cluster, node)
    assert drain.wait() < EVACUATE["noticeSeconds"]


def test_a_surplus_engine_with_nowhere_to_go_is_given_up_after_its_notice(simulate):
    sim, cluster, before = start(simulate, (5,), workers(replicas=5), job(3, 1, repair=EVACUATE))
    cordon(sim, node := before["rollout-1"]["hosts"][0])
    assert (moves(sim.run(20).cluster()), engines(cluster)) == ({"rollout-1": True}, [0, 1, 2])
    leave(sim, cluster, node)
    assert engines(cluster) == [0, 2]


def test_a_surplus_engine_stays_while_the_trainers_new_pods_start_one_after_the_other(simulate):
    """The trainer would fit on the first new pod and on the engine's, which has had no notice."""
    sim = simulate(nodes(2, gpus=8))
    sim.apply(ray_cluster(workers(replicas=3, steer="job")), job(1, 0, repair=EVACUATE)).wait_for_replicas(1)
    cluster = sim.apply(manifests.node("free", 8)).cluster()
    cluster.start_actors()
    engine, (drained,) = cluster.groups()["rollout-0"], cluster.machines_of("train")
    sim.scheduler.pause()
    cordon(sim, drained)
    sim.run_until(lambda: moves(cluster) == {"train-0": True})
    end_actors(cluster, "train-0")

    def sent():
        return [
            p for p in cluster.pods() if not (p["spec"].get("nodeName") or p["spec"].get("schedulingGates"))
        ]

    sim.run_until(lambda: len(sent()) == 2)
    sim.scheduler.bind(first := sent()[0], annotation(first, names.NODE_ANNOTATION))
    sim.run(30).scheduler.resume()
    leave(sim, cluster, drained)
    assert cluster.groups()["rollout-0"] == engine
