"""A placement with spares or evacuation has a Ray job waiting for its orders, so that none must start."""

import pytest

from rlplacement.reservation import script
from tests.simulation.elastic.jobs import SPARES, cordon, end_actors, hosts_in_use, job, moves, start
from tests.simulation.manifests import workers
from tests.simulation.ray_jobs import FINISHED, START_SECONDS

SUBMISSIONS = {"method": "POST", "path": "/api/jobs/"}


@pytest.fixture
def running(simulate):
    sim, cluster, _ = start(simulate, (6,), workers(replicas=6), job(2, repair={"evacuate": True} | SPARES))
    return sim.run(30), cluster


def the_standby_job(cluster):
    ((name, found),) = cluster.ray.jobs.items()
    assert (name.startswith("rlplacement-standby-"), found.status) == (True, "RUNNING")
    return found


def evacuate_the_trainer(sim, cluster):
    """Returns the seconds from the end of its actors until it is Ready elsewhere."""
    cordon(sim, node := cluster.groups()["train-0"]["hosts"][0])
    sim.run_until(lambda: moves(cluster) == {"train-0": True})
    end_actors(cluster, "train-0")
    began = sim.now
    sim.run_until(
        lambda: node not in hosts_in_use(cluster) and cluster.ray.published("job")["ready"], every=0.1
    )
    return sim.now - began


def test_a_move_starts_no_job_and_drivers_are_told_of_the_spare(running):
    sim, cluster = running
    (spare,) = cluster.ray.published("job")["spares"]
    began = sim.now
    assert evacuate_the_trainer(sim, cluster) < min(START_SECONDS)
    assert sim.network.calls(began, **SUBMISSIONS) == []
    assert spare in hosts_in_use(cluster)


def test_at_rest_nothing_is_written_and_jobs_are_not_listed(running):
    sim, _ = running
    began = sim.now
    calls = sim.run(120).network.calls(began)
    assert [call for call in calls if call.write or call.path == "/api/jobs/"] == []


@pytest.mark.parametrize("moment", ["at rest", "before an order arrives", "as an order arrives"])
def test_the_move_goes_on_if_the_job_is_killed_and_another_takes_its_place(running, moment):
    sim, cluster = running
    first = the_standby_job(cluster)
    if moment == "at rest":
        first.kill()
    else:
        hook = sim.network.before if moment.startswith("before") else sim.network.after
        hook(lambda _: first.kill(), method="PUT", target="dashboard", skip=2)
    evacuate_the_trainer(sim, cluster)
    sim.run(60)
    assert the_standby_job(cluster) is not first


def test_a_job_whose_log_is_long_makes_way_for_another(running, monkeypatch):
    sim, cluster = running
    first = the_standby_job(cluster)
    with monkeypatch.context() as patch:
        patch.setattr(script, "_MAX_LOG_BYTES", len(first.logs.getvalue()) + 1)
        evacuate_the_trainer(sim, cluster)
    sim.run(60)
    assert (first.status, the_standby_job(cluster) is first) == ("SUCCEEDED", False)
    assert sim.network.calls(method="POST", path="/stop") == []


def test_a_new_leader_ends_the_job_of_the_last(running):
    sim, cluster = running
    first = the_standby_job(cluster)
    sim.controller.kill()
    sim.start_controller()
    sim.run(60)
    assert (first.status, the_standby_job(cluster) is first) == ("SUCCEEDED", False)


@pytest.mark.parametrize("how", ["edit", "deletion"])
def test_the_job_goes_when_no_placement_wants_it(running, how):
    sim, cluster = running
    if how == "edit":
        sim.patch("rlplacements", "job", {"spec": {"repair": None}})
    else:
        sim.delete("rlplacements", "job")
    sim.run_until(lambda: not cluster.ray.jobs)
    began = sim.now
    assert sim.run(60).network.calls(began, **SUBMISSIONS) == []


def test_with_no_operator_the_job_ends_within_an_hour(running):
    sim, cluster = running
    standby = the_standby_job(cluster)
    sim.controller.kill()
    sim.run(3600)
    assert standby.status in FINISHED
