"""What the controller does with a job's history: it shuns nodes that fail, and lengthens notices."""

import pytest

from tests.simulation.drains import Drain
from tests.simulation.elastic.jobs import hosts_in_use, job, start
from tests.simulation.manifests import sized, workers
from tests.simulation.test_history import Launcher, running, trainer_node

QUICKLY = {"gracePeriodSeconds": 10}


def lose_and_restore(sim, cluster, node):
    sim.fail_node(node)
    sim.run(150).wait_for()
    assert node not in hosts_in_use(cluster)
    sim.restore_node(node)
    sim.run(30)


@pytest.mark.parametrize("group", [sized(), workers(replicas=6)], ids=["steered", "not steered"])
def test_a_node_that_has_just_failed_is_the_last_choice(simulate, group):
    sim, cluster, _ = start(simulate, (6,), group, job(2, repair=QUICKLY))
    lose_and_restore(sim.run(10), cluster, failed := trainer_node(cluster))
    sim.fail_node(trainer_node(cluster))
    sim.run(150).wait_for()
    assert failed not in hosts_in_use(cluster)
    sim.fail_node(trainer_node(cluster))
    sim.run(150).wait_for()
    assert failed in hosts_in_use(cluster)


def test_a_node_that_keeps_failing_is_avoided_even_if_the_job_must_wait(simulate):
    sim, cluster, _ = start(lambda nodes: simulate(nodes, poll_interval_seconds=30), (4,), sized(), job(2))
    node = trainer_node(sim.run(60).cluster())
    for times in (1, 2, 3):
        sim.fail_node(node)
        sim.run(200).restore_node(node)
        assert sim.run(200).is_ready() == (times < 3)
    assert "failing too often" in sim.condition()["message"]
    assert node not in hosts_in_use(cluster)


@pytest.mark.parametrize(("needed", "notice"), [(100, 300), (590, 750), (5000, 900)])
def test_the_notice_follows_the_step_time_up_to_the_installations_limit(simulate, needed, notice):
    sim, cluster = running(simulate, evacuate=True)
    launcher = Launcher(sim, cluster)
    launcher.report(seconds_to_stop=needed)
    launcher.train(40)
    began, drain = launcher.now, Drain(sim, trainer_node(cluster))
    (move,) = sim.run(30).cluster().ray.published("job")["moves"].values()
    assert move["deadline"] - began == pytest.approx(notice, abs=2)
    sim.run(notice - 40)
    assert drain.wait() == pytest.approx(notice, abs=10)
