"""Steering counts on running pods only as far as the controller will be able to use them."""

import pytest

from tests.simulation.manifests import component, node, nodes, placement, ray_cluster, workers

TRAIN = component("train", workers=2, gpu=4, topology={"required": "rack"})


def hold_by_placement(sim, _):
    sim.apply(placement(component("rollout", gpu=4), name="other")).wait_for("other")


def hold_by_group(_, ray):
    ray.create_group([{"GPU": 4}])


def hold_by_actor(sim, ray):
    ray.start_actor("theirs", {"GPU": 0.1}, node=sim.cluster().ray_workers()[0])


def cordon(sim, _):
    sim.patch("nodes", "r0-h0", {"spec": {"unschedulable": True}})


@pytest.mark.parametrize("take", [hold_by_placement, hold_by_group, hold_by_actor, cordon])
def test_an_unsteered_pod_that_is_not_free_is_not_planned_on(simulate, take):
    """With the pod on r0-h0, the job would need only r0-h1, and its second pod would be a spare elsewhere."""
    sim = simulate(nodes(1)).apply(ray_cluster(workers("plain"), workers(replicas=0, steer="job")))
    cluster = sim.cluster()
    sim.run_until(cluster.ray_workers)
    take(sim, cluster.ray)
    sim.apply(node("r0-h1", rack="r0"), *(node(f"r1-h{index}", rack="r1") for index in range(3)))
    cluster.scale("gpu", 2)
    sim.apply(placement(TRAIN)).wait_for()
    assert cluster.racks() == {"r1"}


def test_a_free_unsteered_pod_is_planned_on(simulate):
    sim = simulate(nodes(2)).apply(ray_cluster(workers("plain"), workers(replicas=0, steer="job")))
    sim.run_until(sim.cluster().ray_workers)
    sim.cluster().scale("gpu", 1)
    sim.apply(placement(TRAIN)).wait_for()


def test_on_unlabelled_nodes_a_multi_host_replica_is_a_rack(simulate):
    sim = simulate([node(name, rack=None) for name in "abc"])
    sim.apply(ray_cluster(workers(hosts=2, steer="job")), placement(TRAIN)).wait_for()


def test_without_kuberays_indices_it_is_not(simulate):
    sim = simulate([node(name, rack=None) for name in "abc"], indexing=False)
    sim.apply(ray_cluster(workers(hosts=2, steer="job")), placement(TRAIN)).wait_for(reason="DoesNotFit")
    assert len(sim.cluster().gated()) == 2
