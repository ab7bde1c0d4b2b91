import random
from itertools import product

import pytest

from rlplacement.api.summary import domains_spanned
from rlplacement.planner import plan
from rlplacement.steering.scene import PlacementState, RayPod
from rlplacement.steering.upkeep import MAX_RETRIES
from tests import clusters
from tests.clusters import component, job
from tests.steered import World, group, nodes, pod_spec

IN_RACK = {"required": "rack"}


def train(workers=8, **fields):
    return component("train", workers=workers, gpu=1, topology=IN_RACK, **fields)


def steered(replicas=2, name="gpu", **fields):
    return group(name, replicas, steer="job", **fields)


def test_the_pods_go_where_the_plan_fits_on_a_partly_used_cluster():
    world = World(nodes(2, 2, 2), steered(), job=job(train()))
    world.occupy("r0-h0", "r2-h1", gpus=1)
    assert world.settle().nodes_of() == {"gpu-0-0": "r1-h0", "gpu-1-0": "r1-h1"}


def test_none_is_released_when_the_job_does_not_fit():
    world = World(nodes(1, 1, 1), steered(), job=job(train())).settle()
    reason, message = world.why()
    assert (reason, len(world.gated())) == ("DoesNotFit", 2)
    assert plan(job(train()), clusters.racks([4], [4], [4])).reason.split(";")[0].rstrip(".") in message


def test_none_is_released_when_a_spare_pod_has_no_room():
    world = World(nodes(2), steered(3), job=job(train())).settle()
    assert "room for 2 of the 3 pods of gpu, and they are released together" in world.why()[1]


def test_too_few_pods_for_the_job_is_a_refusal():
    world = World(nodes(4), steered(1), job=job(train())).settle()
    assert "takes 2 pods of gpu, which has 1" in world.why()[1]


def test_spare_pods_stay_close_to_the_job():
    world = World(nodes(1, 3), steered(3), job=job(train())).settle()
    assert world.racks_of() == {"r1"}


def test_none_is_released_before_all_exist():
    world = World(nodes(4), steered(), steered(1, "late"), job=job(train()))
    world.create_pods()
    world.pods.popitem()
    world.now += 60
    world.look()
    assert world.why() == ("WaitingForPods", "KubeRay has not created all pods of late yet")


@pytest.mark.parametrize(
    ("placements", "words"),
    [({}, "no RLPlacement named 'job'"), ({"job": PlacementState("spec.x: wrong")}, "spec.x: wrong")],
)
def test_pods_wait_for_a_usable_placement(placements, words):
    world = World(nodes(2), steered())
    world.placements = placements
    reason, message = world.settle().why()
    assert (reason, words in message) == ("WaitingForPlacement", True)


def test_several_groups_and_several_pods_to_a_node():
    spec = job(
        train(),
        component("rollout", replicas=2, workers=2, gpu=1, topology={"required": "host"}),
        component("env", replicas=2, cpu=30, near={"component": "train", "required": "rack"}),
    )
    groups = (
        steered(),
        steered(2, "small", spec=pod_spec(gpus=2)),
        steered(2, "cpu", spec=pod_spec(0, cpu=30)),
    )
    world = World(nodes(1, 2), *groups, job=spec).settle()
    assert len(world.nodes_of()) == 6
    world.reserve()
    assert world.racks_of("train") == world.racks_of("env")


def requiring(key, values):
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


@pytest.mark.parametrize(
    ("fields", "node_spec", "rack"),
    [
        ({}, {}, "r0"),
        ({"nodeSelector": {"rlplacement.io/rack": "r1"}}, {}, "r1"),
        ({"affinity": requiring("rlplacement.io/rack", ["r1"])}, {}, "r1"),
        ({}, {"unschedulable": True}, "r1"),
        ({}, {"taints": [{"key": "x", "effect": "NoSchedule"}]}, "r1"),
        ({"tolerations": [{"key": "x"}]}, {"taints": [{"key": "x", "effect": "NoSchedule"}]}, "r0"),
    ],
)
def test_the_pods_own_rules_hold(fields, node_spec, rack):
    world = World(nodes(2, 3), steered(spec=pod_spec(**fields)), job=job(train()))
    world.nodes["r0-h0"]["spec"] = node_spec
    assert world.settle(1).racks_of() == {rack}
    assert len(world.nodes_of()) == 2


def test_a_rule_that_cannot_be_judged_is_named():
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "x"}]}}
    world = World(nodes(2), steered(spec=pod_spec(affinity=apart)), job=job(train())).settle()
    reason, message = world.why()
    assert (reason, "cannot judge required podAntiAffinity in the pods of gpu" in message) == (
        "CannotSteer",
        True,
    )


def test_a_kuberay_replica_does_not_straddle_racks_that_it_need_not():
    spec = job(component("rollout", replicas=6, workers=4, gpu=1))
    world = World(nodes(3, 2, 1), steered(3, hosts=2), job=spec).settle()
    racks = [{world.nodes_of()[f"gpu-{replica}-{host}"][:2] for host in (0, 1)} for replica in range(3)]
    assert sorted(map(len, racks)) == [1, 1, 2]


def test_steer_and_replica_within_hold_together():
    # The plan alone would take all of r0 and one node of r1.
    spec = job(component("rollout", replicas=4, workers=4, gpu=1))
    world = World(nodes(3, 1, 2), steered(2, hosts=2, within="rack"), job=spec).settle()
    assert sorted(world.nodes_of().values()) == ["r0-h0", "r0-h1", "r2-h0", "r2-h1"]


def test_the_head_is_planned_on_once_it_has_a_node_and_is_never_steered():
    world = World(nodes(2, 2), steered(1), group("headgroup", 0), job=job(train(), useHead=True))
    head = world.pods["head"] = RayPod(name="head", uid="head", group="headgroup", head=True, steer="job")
    assert "has no node yet" in world.settle().why()[1]
    world.change(head, node="r1-h1")
    assert world.settle().nodes_of() == {"gpu-0-0": "r1-h0"}


def test_more_replicas_are_placed_around_the_running_ones():
    def rollout(replicas):
        return job(component("rollout", replicas=replicas, workers=8, gpu=1, topology=IN_RACK))

    world = World(nodes(3, 4), steered(), job=rollout(1)).settle()
    world.reserve()
    before = world.nodes_of()
    world.placements["job"] = PlacementState(rollout(2), world.placements["job"].reservation, current=False)
    world.groups["gpu"].replicas = 4
    assert world.settle().nodes_of() == before | {"gpu-2-0": "r1-h0", "gpu-3-0": "r1-h1"}


@pytest.mark.parametrize("lose", [World.occupy, World.fail_node])
@pytest.mark.parametrize(
    ("racks", "expected", "deleted"), [((3, 4), ["r0-h1", "r0-h2"], 1), ((2, 4), ["r1-h0", "r1-h1"], 2)]
)
def test_a_node_that_is_taken_or_lost_before_binding_is_planned_around(lose, racks, expected, deleted):
    world = World(nodes(*racks), steered(), job=job(train()))
    world.create_pods()
    world.look()
    lose(world, "r0-h0")
    assert sorted(world.settle().nodes_of().values()) == expected
    assert (len(world.deleted), sorted(world.ranks().values()), world.table.retries) == (deleted, [1, 2], {})


@pytest.mark.parametrize("asks", [{"steer": "job"}, {"within": "rack"}])
def test_retries_are_bounded(asks):
    world = World(nodes(*[2] * 20), group(hosts=2, **asks), job=job(train()))
    for _ in range(40):
        world.create_pods()
        world.look()
        world.unschedulable = dict.fromkeys(world.pods, "volume node affinity conflict")
        world.now += 11
    assert [notice.reason for notice in world.notices].count("SteeringAgain") == MAX_RETRIES
    assert world.notices[-1].reason == "SteeringGaveUp"
    assert "volume node affinity conflict" in world.notices[-1].message
    assert (world.gated(), len(world.deleted)) == ([], 2 * MAX_RETRIES)


def test_a_slow_scheduler_is_not_a_refusal():
    world = World(nodes(2), steered(), job=job(train()))
    world.create_pods()
    world.look()
    world.now += 3600
    world.look()
    assert world.deleted == []


def test_pods_that_have_run_for_long_are_not_all_deleted_for_one_that_is_lost():
    world = World(nodes(2, 2), steered(), job=job(train())).settle()
    world.now += 3600
    world.fail_node("r0-h0")
    assert (world.settle().why()[0], len(world.deleted)) == ("DoesNotFit", 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_on_the_steered_pods_is_as_good_as_one_on_the_free_nodes(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 6) for _ in range(rng.randint(3, 6))]
    trainer, engines, engine = rng.choice([2, 4, 6]), rng.randint(1, 3), rng.choice([1, 2])
    spec = job(
        component("train", workers=4 * trainer, gpu=1, segments=[{"size": 8, "required": "rack"}]),
        component("rollout", replicas=engines, workers=4 * engine, gpu=1, topology=IN_RACK),
    )
    world = World(nodes(*sizes), steered(trainer + engines * engine), job=spec).settle(1)
    best = plan(spec, clusters.racks(*([4] * size for size in sizes)))
    if hasattr(best, "reason"):
        assert (world.why()[0], world.nodes_of()) == ("DoesNotFit", {})
    else:
        reserved = world.reserve()
        assert domains_spanned(reserved) == domains_spanned(best)
        assert domains_spanned(reserved, "train") == domains_spanned(best, "train")


@pytest.mark.parametrize("seed", range(60))
def test_groups_of_different_shapes_are_released_whenever_each_has_a_rack(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 3) for _ in range(rng.randint(2, 3))]
    large, small = rng.randint(1, 3), rng.randint(2, 3)
    spec = job(
        train(4 * large),
        component("rollout", workers=2 * small, gpu=1, topology=IN_RACK),
        component("env", cpu=20, near=rng.choice([None, {"component": "train", "required": "rack"}])),
    )
    groups = (
        steered(large),
        steered(small, "small", spec=pod_spec(2)),
        steered(1, "cpu", spec=pod_spec(0, 20)),
    )
    world = World(nodes(*sizes), *groups, job=spec)
    half_used = [node for node in world.nodes if rng.random() < 0.3]
    world.occupy(*half_used, gpus=2)
    whole = [size - sum(node.startswith(f"r{rack}") for node in half_used) for rack, size in enumerate(sizes)]
    halves = [size + free for size, free in zip(sizes, whole, strict=True)]
    pairs = product(range(len(sizes)), repeat=2)
    if any(
        whole[one] >= large and halves[other] - 2 * large * (one == other) >= small for one, other in pairs
    ):
        assert world.settle(1).gated() == []
        world.reserve()
    elif not world.settle(1).gated():
        # Ranks may be shared out otherwise than by group.
        world.reserve()
