"""The simulated scheduler allocates no devices, so these tests look at where steering sends the pods."""

import pytest

from tests import devices
from tests.devices import DOMAIN_DRIVER, GPU_CLASS, with_claims
from tests.simulation.manifests import component, nodes, placement, pod_spec, ray_cluster, workers
from tests.simulation.steering.test_launching import launch, steered, train


def with_channels(sim, but=()):
    names = [node["metadata"]["name"] for node in sim.items("nodes")]
    channels = [devices.channel_on(name) for name in names if name not in but]
    return sim.apply(*devices.classes(), *channels, devices.channel_template())


@pytest.mark.parametrize("obstacle", [None, "no channel", "channel taken", "other domain"])
def test_a_node_that_cannot_give_its_channel_costs_no_retry(simulate, obstacle):
    sim = with_channels(simulate(nodes(2, 3)), but=["r0-h0"] if obstacle == "no channel" else ())
    if obstacle == "channel taken":
        sim.apply(devices.allocated_claim("r0-h0", DOMAIN_DRIVER, "channel-0"))
    if obstacle == "other domain":
        sim.label_node("r0-h0", {devices.DOMAIN_LABEL: "theirs"})
    cluster = launch(sim, placement(train()), with_claims(steered(), "channel"))
    assert cluster.racks() == {"r1" if obstacle else "r0"}
    assert cluster.events() == [("Steered", "sent 2 pods to 2 nodes in 1 rack")]


def test_small_pods_get_a_node_each_and_a_replacement_returns_to_its_own(simulate):
    sim = with_channels(simulate(nodes(4)))
    cluster = launch(sim, placement(train(4)), with_claims(steered(4, spec=pod_spec(1)), "channel"))
    before = cluster.nodes_of()
    assert len(set(before.values())) == 4
    for pod in cluster.pods():
        owner = pod["metadata"]["uid"]
        sim.apply(devices.allocated_claim(pod["spec"]["nodeName"], DOMAIN_DRIVER, "channel-0", owner=owner))
    cluster.delete_pod(cluster.pod_on("r0-h1"))
    sim.run_until(lambda: cluster.deleted_slots() and cluster.nodes_of() == before)

    cluster.scale("gpu", 5)
    assert f"4 short of {devices.CHANNEL_CLASS} devices" in sim.run(10).cluster().why_gated()[1]


def test_two_clusters_are_not_promised_the_same_claimed_gpus(simulate):
    sim = simulate(nodes(1, 1, gpus=0))
    sim.apply(*devices.classes(), devices.template("gpus", GPU_CLASS, 4))
    sim.apply(*(devices.devices_on(node, GPU_CLASS, 4) for node in ("r0-h0", "r1-h0")))
    group = with_claims(workers(within="rack", spec=pod_spec(0)), "gpus")
    sim.scheduler.pause()
    sim.apply(*(ray_cluster(group, name=name) for name in "abc")).run(8)
    assert sorted(node for name in "abc" for node in sim.cluster(name).sent_to().values()) == [
        "r0-h0",
        "r1-h0",
    ]
    sim.scheduler.resume()
    assert sum(len(sim.run(10).cluster(name).gated()) for name in "abc") == 1


def test_a_job_whose_gpus_come_only_by_claim_becomes_ready(simulate):
    sim = simulate(nodes(2, 2, gpus=0))
    sim.apply(*devices.classes(), devices.template("gpus", GPU_CLASS, 4))
    sim.apply(*(devices.devices_on(node, GPU_CLASS, 4) for node in ("r0-h0", "r1-h0", "r1-h1")))
    group = with_claims(steered(spec=pod_spec(0)), "gpus") | {"rayStartParams": {"num-gpus": "4"}}
    cluster = launch(
        sim, placement(component("train", workers=8, gpu=1, topology={"required": "rack"})), group
    )
    assert (sim.reason(), cluster.racks()) == ("Reserved", {"r1"})


@pytest.mark.parametrize(
    ("status", "why"),
    [
        (None, "ResourceClaimTemplate channel was not found"),
        (404, "the cluster does not serve resource.k8s.io/v1"),
        (403, "the controller may not list devices"),
    ],
)
def test_a_claim_that_cannot_be_counted_is_left_to_the_scheduler(simulate, status, why):
    sim = simulate(nodes(1, 2))
    sim.api.refused_kinds["deviceclasses"] = status
    cluster = launch(sim, placement(train()), with_claims(steered(), "channel"))
    sent = f"sent 2 pods to 2 nodes in 1 rack; left to the scheduler: the claim channel ({why})"
    assert (sim.reason(), cluster.events()) == ("Reserved", [("Steered", sent)])


def test_devices_are_not_listed_for_pods_without_claims(simulate):
    sim = simulate(nodes(2))
    sim.api.refused_kinds["deviceclasses"] = 500
    launch(sim, placement(train()), steered())
    assert sim.reason() == "Reserved"


@pytest.mark.parametrize("steer", [None, "job"])
@pytest.mark.parametrize(
    ("driver", "attributes"),
    [
        (GPU_CLASS, {"productName": {"string": "NVIDIA A10"}}),
        (GPU_CLASS, {"type": {"string": "mig"}}),
        ("gpu.amd.com", {}),
    ],
)
def test_plans_and_repairs_keep_a_replica_on_claimed_gpus_of_one_kind(simulate, driver, attributes, steer):
    """Only a ResourceSlice says that r0-h0, which would be anyone's first choice, has other GPUs."""
    sim, whole = simulate(nodes(4, gpus=0)), {"productName": {"string": "NVIDIA H200"}}
    sim.apply(devices.device_class(GPU_CLASS) | {"spec": {}}, devices.template("gpus", GPU_CLASS, 4))
    sim.apply(*(devices.devices_on(f"r0-h{at}", GPU_CLASS, 4, attributes=whole) for at in (1, 2, 3)))
    sim.apply(devices.devices_on("r0-h0", driver, 4, attributes=whole | attributes))
    group = with_claims(workers(replicas=4, steer=steer, spec=pod_spec(0, cpu=40)), "gpus")
    sim.apply(ray_cluster(group | {"rayStartParams": {"num-gpus": "4"}}))
    sim.apply(placement(component("train", workers=8, gpu=1), repair={"gracePeriodSeconds": 0})).wait_for()
    used = sim.cluster().machines_of("train")
    assert "r0-h0" not in used
    sim.fail_node(lost := max(used))
    sim.run_until(lambda: lost not in sim.cluster().machines_of("train") and sim.is_ready())
    assert "r0-h0" not in sim.cluster().machines_of("train")
