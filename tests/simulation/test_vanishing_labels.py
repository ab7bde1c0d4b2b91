"""A topology label that a node loses, as while GPU Feature Discovery restarts, moves nothing."""

from dataclasses import replace

import pytest

from rlplacement.api.record import decode_record, encode_record
from rlplacement.topology.levels import ZONE_KEY
from tests.simulation.manifests import component, node, placement, ray_cluster, workers

CLIQUE = "nvidia.com/gpu.clique"
CLOUD_RACK = "cloud.google.com/gce-topology-subblock"
TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})


def running_job(simulate, *, cloud=True, hosts=1, steer=None):
    """The job fills the clique of nodes a and b."""
    labels = {CLIQUE: "clique.1"} | ({CLOUD_RACK: "subblock"} if cloud else {})
    sim = simulate([node(name, rack=None, labels=labels) for name in "ab"])
    sim.apply(
        ray_cluster(workers(replicas=2 // hosts, hosts=hosts, steer=steer)), placement(TRAIN)
    ).wait_for()
    sim.cluster().start_actors()
    return sim, sim.cluster()


def assert_undisturbed(sim):
    cluster = sim.cluster()
    before = cluster.groups(), cluster.actors(), cluster.nodes_of(), cluster.plan().hosts
    assert all(sim.run(5).reason() == "Reserved" for _ in range(60))
    assert (cluster.groups(), cluster.actors(), cluster.nodes_of(), cluster.plan().hosts) == before


@pytest.mark.parametrize("steer", [None, "job"])
@pytest.mark.parametrize(
    ("key", "options"),
    [(CLIQUE, {}), (CLIQUE, {"cloud": False, "hosts": 2}), (CLIQUE, {"cloud": False}), (ZONE_KEY, {})],
    ids=["the cloud's key answers", "the replica answers", "nothing answers", "a wider level"],
)
def test_a_vanished_label_rebuilds_nothing(simulate, key, options, steer):
    sim, _ = running_job(simulate, steer=steer, **options)
    sim.label_node("a", {key: None})
    assert_undisturbed(sim)


def test_a_new_leader_knows_the_vanished_label_too(simulate):
    sim, _ = running_job(simulate)
    sim.controller.kill()
    sim.label_node("a", {CLIQUE: ""})
    sim.start_controller()
    assert_undisturbed(sim)


def test_a_record_that_lacks_the_labels_gains_them_without_a_ray_job(simulate):
    sim, _ = running_job(simulate)
    record = decode_record(sim.get("rlplans", "job")["spec"])
    older = replace(record, reservation=replace(record.reservation, node_labels={}))
    sim.patch("rlplans", "job", {"spec": encode_record(older)})
    assert decode_record(sim.run(30).get("rlplans", "job")["spec"]) == record


def test_a_pod_that_is_lost_meanwhile_returns_to_its_node_and_heals_its_group(simulate):
    sim, cluster = running_job(simulate, steer="job")
    before = cluster.groups()
    sim.label_node("a", {CLIQUE: None})
    cluster.delete_pod(cluster.pod_on("a"))
    sim.wait_for("job", "Repairing")
    sim.wait_for()
    assert cluster.groups() == before


def test_a_label_that_returns_with_another_value_is_believed(simulate):
    sim, _ = running_job(simulate)
    sim.label_node("a", {CLIQUE: None})
    sim.run(30).label_node("a", {CLIQUE: "clique.2"})
    sim.wait_for("job", "Repairing")


def test_a_vanished_label_of_a_selector_neither_moves_its_group_nor_stops_anothers_repair(simulate):
    sim = simulate([node("a", labels={"network": "fast"}), node("b"), node("c")])
    train = component("train", gpu=4, nodeSelector={"matchLabels": {"network": "fast"}})
    sim.apply(ray_cluster(workers(replicas=3)), placement(train, component("rollout", gpu=4))).wait_for()
    before = sim.cluster().groups()
    sim.label_node("a", {"network": None})
    sim.run(10).fail_node(*before["rollout-0"]["hosts"])
    sim.wait_for(reason="Repairing")
    sim.wait_for()
    assert sim.cluster().groups()["train-0"] == before["train-0"]
