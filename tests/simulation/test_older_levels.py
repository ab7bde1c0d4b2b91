"""A job that was planned with the label keys of 0.1 runs on under the present ones."""

import pytest

from rlplacement.runtime.settings import Settings
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.older_levels import levels_of_0_1
from tests.simulation.manifests import component, node, placement, ray_cluster, workers
from tests.simulation.test_vanishing_labels import TRAIN, assert_undisturbed

AWS, OCI = "topology.k8s.aws/network-node-layer", "oci.oraclecloud.com/rdma"
# Under 0.1, any two such nodes could hold a job in one rack. The present keys give them other racks, or none.
CLOUDS = {
    "aws": lambda name: {f"{AWS}-3": "shared", f"{AWS}-4": name},
    "oci": lambda _: {f"{OCI}.network_block_id": "no-imds-data", f"{OCI}.local_block_id": "no-imds-data"},
    "nebius": lambda _: {"topology.nebius.com/tier-1": "shared"},
    "topograph": lambda name: {
        "network.topology.nvidia.com/spine": "s",
        "network.topology.nvidia.com/leaf": name,
    },
}


def nodes_of(cloud):
    return [node(name, block=None, rack=None, labels=CLOUDS[cloud](name)) for name in "abc"]


def upgraded(simulate, cloud, steer=None):
    sim = simulate(nodes_of(cloud), levels=levels_of_0_1(DEFAULT_LEVELS))
    # Where 0.1 saw no rack label, a replica stood in for the rack.
    hosts = 1 if cloud in ("aws", "oci") else 2
    sim.apply(
        ray_cluster(workers(replicas=2 // hosts, hosts=hosts, steer=steer)), placement(TRAIN)
    ).wait_for()
    sim.cluster().start_actors()
    sim.controller.kill()
    sim.settings = Settings()
    sim.webhook.settings = sim.settings
    sim.start_controller()
    return sim


@pytest.mark.parametrize("cloud", CLOUDS)
def test_the_upgrade_rebuilds_nothing(simulate, cloud):
    assert_undisturbed(upgraded(simulate, cloud))


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_lost_pod_still_heals_its_group(simulate, cloud):
    sim = upgraded(simulate, cloud, steer="job")
    cluster = sim.run(30).cluster()
    before = cluster.groups()
    cluster.delete_pod(cluster.pods()[0])
    sim.wait_for("job", "Repairing")
    sim.wait_for()
    assert cluster.groups() == before


def test_a_new_cluster_on_nebius_has_its_block_as_its_rack(simulate):
    simulate(nodes_of("nebius")).apply(ray_cluster(workers(replicas=2)), placement(TRAIN)).wait_for()


@pytest.mark.parametrize("cloud", ["aws", "oci", "topograph"])
def test_a_new_cluster_gets_the_present_keys(simulate, cloud):
    sim = simulate(nodes_of(cloud))
    sim.apply(ray_cluster(workers(replicas=2)), placement(TRAIN)).wait_for("job", "DoesNotFit")
    sim.apply(placement(component("train", workers=8, gpu=1))).wait_for()
    sim.apply(placement(TRAIN)).wait_for("job", "DoesNotFit")
