"""Sizing where something other than free nodes sets the limit."""

import pytest

from tests.simulation.elastic.jobs import TRAIN, engines, hosts_in_use, job, start, summary
from tests.simulation.manifests import RACK_KEY, nodes, placement, pod_spec, ray_cluster, sized, workers

OWN_PODS = {"matchLabels": {"ray.io/cluster": "ray", "ray.io/group": "gpu"}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
IN_ONE_RACK = pod_spec(
    affinity={"podAffinity": {REQUIRED: [{"topologyKey": RACK_KEY, "labelSelector": OWN_PODS}]}}
)


@pytest.mark.parametrize(
    ("racks", "group", "least", "placed"),
    [
        ((3, 3, 3, 3), sized(hosts=2, within="rack"), None, 4),
        ((3, 3), sized(hosts=2, within="rack"), 1, 2),
        ((4, 4), sized(spec=IN_ONE_RACK), 1, 2),
    ],
)
def test_pods_that_must_stay_together_are_asked_for_as_far_as_they_fit(simulate, racks, group, least, placed):
    sim = simulate(nodes(*racks))
    sim.apply(ray_cluster(group), job(4, least)).wait_for_replicas(placed)
    assert len(sim.run(60).cluster().pods()) == 2 + placed


@pytest.mark.parametrize("group", [sized(), workers(replicas=6, steer="job")])
def test_a_job_starts_with_the_pods_that_a_quota_allows_and_grows_when_that_is_raised(simulate, group):
    sim = simulate(nodes(6))
    sim.kuberay.limit_pods(1 + 4)
    sim.apply(ray_cluster(group), job(4, 1)).wait_for_replicas(2, timeout=60)
    sim.kuberay.limit_pods(1 + 6)
    sim.wait_for_replicas(4)


def test_a_quota_is_reported_and_does_not_keep_the_job_from_shrinking(simulate):
    sim = simulate(nodes(6))
    sim.kuberay.limit_pods(1 + 4)
    sim.apply(ray_cluster(sized()), job(4, 1)).wait_for_replicas(2)
    assert summary(sim.run(30), "Sized") == ("False", "CannotSize")
    assert "ReplicaFailure" in sim.condition(kind="Sized")["message"]
    sim.scale(1)
    assert (len(sim.run(60).cluster().pods()), summary(sim, "Sized")) == (3, ("True", "Sized"))


def test_an_idle_pod_on_which_somebody_has_started_an_actor_is_not_counted_on(simulate):
    sim, cluster, _ = start(simulate, (6,), sized() | {"minReplicas": 4, "replicas": 4}, job(1))
    (idle,) = (
        each for each in sim.run(10).cluster().ray_workers() if each.machine not in hosts_in_use(cluster)
    )
    cluster.ray.start_actor("theirs", {"GPU": 1}, node=idle)
    sim.run(10).scale(2)
    sim.wait_for_replicas(2)
    assert idle.machine not in hosts_in_use(cluster)


def test_surplus_does_not_take_the_pods_that_another_placement_has_sized(simulate):
    sim = simulate(nodes(6))
    sim.apply(ray_cluster(sized(most=3), sized("b", by="b", most=2)), job(3, 1)).wait_for_replicas(1)
    sim.run(10).apply(placement(TRAIN, name="b"))
    sim.run_until(lambda: sim.is_ready("b"), 90)
    assert engines(sim.cluster()) == [0]


def test_a_surplus_engine_returns_while_an_edit_is_refused(simulate):
    sim, cluster, before = start(simulate, (5,), sized(), job(3, 1))
    sim.fail_node(lost := before["rollout-1"]["hosts"][0])
    spec = job(3, 1)
    spec["spec"]["components"] = [TRAIN | {"workers": 80}, spec["spec"]["components"][1]]
    sim.run(45).apply(spec).wait_for(reason="DoesNotFit")
    sim.restore_node(lost)
    sim.run_until(lambda: engines(cluster) == [0, 1, 2], 90)
    assert summary(sim.run(20), "Ready") == summary(sim, "Sized") == ("False", "DoesNotFit")
