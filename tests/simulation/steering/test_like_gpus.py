"""A pod that replaces another has no new plan behind it, and must keep its replica on like GPUs too."""

import pytest

from tests import devices
from tests.devices import GPU_CLASS, with_claims
from tests.simulation.manifests import component, node, placement, pod_spec, ray_cluster, sized, workers

H100, A100, SLICES = ({"nvidia.com/gpu.product": name} for name in ("H100", "A100", "H100-SHARED"))
TRAIN = component("train", workers=8, gpu=1)
GROUPS = pytest.mark.parametrize("group", [workers(replicas=2, steer="job"), sized()], ids=["fixed", "sized"])


def running(simulate, group, *free, **fields):
    """The job starts on the H100s of old-0 and old-1, and only then do the `free` nodes join."""
    sim = simulate([node(f"old-{at}", labels=H100) for at in range(2)])
    sim.apply(ray_cluster(group), placement(TRAIN, **fields)).wait_for()
    return sim.apply(*free).run(5)


def nodes_after_leaving(sim, *lost):
    sim.run_until(lambda: sim.is_ready() and not sim.cluster().machines_of("train") & set(lost))
    return sim.cluster().machines_of("train")


@GROUPS
@pytest.mark.parametrize("unlike", [A100, SLICES])
@pytest.mark.parametrize("event", ["lost", "deleted", "cordoned"])
def test_like_gpus_in_another_rack_come_before_unlike_ones_next_door(simulate, group, unlike, event):
    free = node("near", labels=unlike), node("far", rack="r1", labels=H100)
    sim = running(simulate, group, *free, repair={"evacuate": event == "cordoned"})
    if event == "cordoned":
        sim.patch("nodes", "old-1", {"spec": {"unschedulable": True}})
    else:
        sim.fail_node("old-1")
    if event == "deleted":
        sim.delete("nodes", "old-1")
    assert nodes_after_leaving(sim, "old-1") == {"old-0", "far"}


@GROUPS
def test_unlike_gpus_are_better_than_none(simulate, group):
    sim = running(simulate, group, node("near", labels=A100))
    sim.fail_node("old-1")
    assert nodes_after_leaving(sim, "old-1") == {"old-0", "near"}


@GROUPS
def test_a_replica_that_loses_all_of_its_nodes_takes_one_other_kind(simulate, group):
    free = [node("a", labels=H100), node("b", labels=A100), node("c", rack="r1", labels=A100)]
    sim = running(simulate, group, *free)
    for worker in sim.cluster().ray_workers():
        sim.fail_node(worker.machine)
        # If Ray noticed one loss later, the first replacement would rightly join the node that seemed alive.
        sim.cluster().ray.stop_node(worker, gracefully=True)
    assert nodes_after_leaving(sim, "old-0", "old-1") == {"b", "c"}


@GROUPS
def test_a_replica_whose_nodes_are_all_drained_takes_one_other_kind(simulate, group):
    free = [node("a", labels=H100), node("b", labels=A100), node("c", rack="r1", labels=A100)]
    sim = running(simulate, group, *free, repair={"evacuate": True})
    for name in ("old-0", "old-1"):
        sim.patch("nodes", name, {"spec": {"unschedulable": True}})
    assert nodes_after_leaving(sim, "old-0", "old-1") == {"b", "c"}


@GROUPS
@pytest.mark.parametrize("pause", [0, 1, 3])
def test_deleted_pods_return_to_their_nodes_although_another_kind_has_more_room(simulate, group, pause):
    sim = running(simulate, group, *(node(f"near-{at}", labels=A100) for at in range(3)))
    cluster = sim.cluster()
    for pod in cluster.pods():
        cluster.delete_pod(pod)
        sim.run(pause)
    assert nodes_after_leaving(sim.run(60)) == {"old-0", "old-1"}


def test_a_replica_is_never_mended_across_makers(simulate):
    sim = simulate([node(name, 0) for name in ("old-0", "old-1", "other")])
    sim.apply(devices.device_class(GPU_CLASS) | {"spec": {}}, devices.template("gpus", GPU_CLASS, 4))
    sim.apply(*(devices.devices_on(name, GPU_CLASS, 4) for name in ("old-0", "old-1", "far")))
    group = with_claims(workers(replicas=2, steer="job", spec=pod_spec(0, cpu=40)), "gpus")
    sim.apply(ray_cluster(group | {"rayStartParams": {"num-gpus": "4"}}), placement(TRAIN)).wait_for()
    sim.apply(devices.devices_on("other", "gpu.amd.com", 4)).fail_node("old-1")
    assert "with each replica on the GPUs of one maker" in sim.run(120).cluster().why_gated()[1]
    assert nodes_after_leaving(sim.apply(node("far", 0, rack="r1")), "old-1") == {"old-0", "far"}


def beside_an_engine_on_unlike_gpus(simulate, group, **repair):
    """The engine is surplus, so its pod is the room that is nearest at hand."""
    engine = component("rollout", replicas=1, minReplicas=0, workers=4, gpu=1)
    sim = simulate([node("old-0", labels=H100), node("old-1", labels=H100), node("unlike", labels=A100)])
    sim.apply(ray_cluster(group), placement(TRAIN, engine, repair=repair)).wait_for_replicas(2)
    return sim


THREE_PODS = pytest.mark.parametrize(
    "group", [workers(replicas=3, steer="job"), sized()], ids=["fixed", "sized"]
)


@THREE_PODS
@pytest.mark.parametrize("event", ["pod deleted", "node lost", "node cordoned"])
def test_a_new_pod_on_like_gpus_is_awaited_although_unlike_ones_are_at_hand(simulate, group, event):
    sim = beside_an_engine_on_unlike_gpus(simulate, group, evacuate=event == "node cordoned")
    cluster = sim.apply(node("far", rack="r1", labels=H100)).run(5).cluster()
    engine = cluster.groups()["rollout-0"]
    if event == "pod deleted":
        cluster.delete_pod(cluster.pod_on("old-1"))
    elif event == "node lost":
        sim.fail_node("old-1")
    else:
        sim.patch("nodes", "old-1", {"spec": {"unschedulable": True}})
    assert sim.run(90).is_ready()
    assert cluster.machines_of("train") == {"old-0", "old-1" if event == "pod deleted" else "far"}
    assert cluster.groups()["rollout-0"] == engine


@THREE_PODS
@pytest.mark.parametrize("evacuate", [False, True])
def test_unlike_gpus_at_hand_are_taken_if_no_like_ones_come(simulate, group, evacuate):
    sim = beside_an_engine_on_unlike_gpus(simulate, group, evacuate=evacuate, gracePeriodSeconds=60)
    sim.patch("nodes", "old-1", {"spec": {"unschedulable": True}}) if evacuate else sim.fail_node("old-1")
    assert sim.run(30 if evacuate else 100).is_ready()
    assert sim.cluster().machines_of("train") == {"old-0", "unlike"}
