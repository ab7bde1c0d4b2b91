"""Which replica of the controller acts, and how the next takes over."""

import pytest

from tests.simulation import ray_jobs
from tests.simulation.manifests import component, nodes, placement, ray_cluster, workers

LEASE_SECONDS = 15


def lease(sim):
    return sim.get("leases", "rlplacement-controller", "rlplacement")["spec"]


def job(replicas):
    return placement(component("rollout", replicas=replicas, gpu=1))


@pytest.fixture
def sim(simulate):
    """A leader and a standby, with a placement that is Ready."""
    sim = simulate(nodes(2)).apply(ray_cluster(workers(replicas=2, steer="job")), job(1)).run(1)
    sim.start_controller()
    sim.wait_for()
    return sim


def leaders(sim):
    return [each for each in sim.controllers if each.leading]


def seconds_until_leading(sim, controller):
    """Checks on the way that there are never two leaders."""
    began = sim.now
    while not controller.leading:
        assert len(leaders(sim.run(0.1))) <= 1
        assert sim.now < began + 120
    return sim.now - began


@pytest.mark.parametrize("seed", range(5))
def test_of_replicas_that_start_at_once_exactly_one_leads_and_goes_on_leading(simulate, seed):
    sim = simulate(seed=seed, start=False)
    for _ in range(3):
        sim.start_controller()
    (leader,) = leaders(sim.run(1))
    assert leaders(sim.run(10 * LEASE_SECONDS)) == [leader]
    assert (lease(sim)["holderIdentity"], lease(sim)["leaseTransitions"]) == (leader.identity, 0)


def test_a_standby_only_reads_the_lease(sim):
    sim.apply(job(2)).wait_for()
    calls = sim.network.calls(caller=sim.controllers[1])
    assert {(call.method, "/leases/" in call.path) for call in calls} == {("GET", True)}


def test_a_leader_that_is_stopped_hands_the_lease_on_at_once(sim):
    leader, standby = sim.controllers
    leader.stop()
    assert seconds_until_leading(sim, standby) < 3
    assert (lease(sim)["holderIdentity"], lease(sim)["leaseTransitions"]) == (standby.identity, 1)
    sim.apply(job(2)).wait_for()


def test_a_standby_that_is_stopped_leaves_the_lease_alone(sim):
    leader, standby = sim.controllers
    standby.stop()
    sim.run_until(lambda: not standby.running, every=0.01)
    assert lease(sim)["holderIdentity"] == leader.identity


def test_a_leader_that_cannot_resign_still_exits(sim):
    leader, _ = sim.controllers
    with sim.network.disturb("silent", caller=leader):
        leader.stop()
        assert not sim.run(5).controllers[0].running


def test_a_killed_leader_is_replaced_once_its_lease_has_expired(sim):
    leader, standby = sim.controllers
    groups = sim.cluster().groups()
    leader.kill()
    # It last renewed up to 2 s ago, and the standby looks every 2 s.
    assert LEASE_SECONDS - 2 < seconds_until_leading(sim, standby) < LEASE_SECONDS + 5
    sim.apply(job(2)).wait_for()
    assert groups.items() < sim.cluster().groups().items()


@pytest.mark.parametrize("mode", ["down", "silent", "nonsense", 403])
def test_a_leader_that_cannot_renew_stops_acting_before_the_standby_starts(sim, mode):
    leader, standby = sim.controllers
    with sim.network.disturb(mode, caller=leader, path="/leases"):
        sim.apply(job(2))
        seconds_until_leading(sim, standby)
        since = sim.now
        sim.apply(job(3)).wait_for()
    sim.run(60)
    assert [call for call in sim.network.calls(since, caller=leader) if "/leases" not in call.path] == []
    assert (leaders(sim), leader.running) == ([standby], True)


def test_a_leader_whose_lease_is_taken_stops_acting(sim):
    leader, standby = sim.controllers
    standby.kill()
    sim.patch("leases", "rlplacement-controller", {"spec": {"holderIdentity": "other"}}, "rlplacement")
    sim.run_until(lambda: not leader.leading, timeout=11)
    assert lease(sim)["holderIdentity"] == "other"


def test_a_short_outage_of_the_api_server_does_not_end_a_term(sim):
    leader, _ = sim.controllers
    with sim.network.disturb("down", target="api"):
        assert all(leaders(sim.run(0.5)) == [leader] for _ in range(10))
    assert all(leaders(sim.run(0.5)) == [leader] for _ in range(60))


def test_a_replica_that_lost_the_lease_can_lead_again(sim):
    sim.controllers[1].kill()
    with sim.network.disturb("down", target="api"):
        sim.apply(job(2))
        assert leaders(sim.run(30)) == []
    sim.wait_for()
    assert leaders(sim) == [sim.controllers[0]]


def test_expiry_does_not_depend_on_the_holders_clock(sim):
    leader, standby = sim.controllers
    leader.kill()
    for _ in range(20):
        long_ago = f"2000-01-01T00:00:00.{int(sim.now):06}Z"
        sim.patch("leases", "rlplacement-controller", {"spec": {"renewTime": long_ago}}, "rlplacement")
        assert leaders(sim.run(2)) == []
    assert seconds_until_leading(sim, standby) < LEASE_SECONDS + 5


def test_two_leaders_do_not_overtake_each_other_for_ever(sim, monkeypatch):
    """Each stores a new order while the other's job runs, so neither can store its outcome."""
    monkeypatch.setattr(ray_jobs, "START_SECONDS", (7, 7))
    # A poll now outlasts the work queue's own first pause, which therefore never grows.
    sim.network.disturb("slow", path="/api/version")
    sim.patch("nodes", sim.cluster().groups()["rollout-0"]["hosts"][0], {"spec": {"unschedulable": True}})
    sim.run(3).start_controller(lease_namespace="rival")
    began = sim.run(150).now
    assert sim.run(60).network.calls(began, method="POST", path="/api/jobs/") == []
    assert (sim.is_ready(), len(sim.cluster().ray.published("job")["at_risk"])) == (True, 1)
