import random

import pytest

from rlplacement.steering.slots import SlotTable
from rlplacement.steering.upkeep import PRESUMED_DEAD_SECONDS
from tests import clusters
from tests.clusters import component, job
from tests.steered import World, group, nodes

IN_RACK = {"required": "rack"}
TRAIN = component("train", workers=8, gpu=1, topology=IN_RACK)


def running(node_list, spec, replicas=2, *, on=None, **fields):
    """A reserved job. With `on`, the other nodes were busy when it started."""
    world = World(node_list, group(replicas=replicas, steer="job", **fields), job=spec)
    world.occupy(*(name for name in world.nodes if on and name not in on))
    world.settle(1).reserve()
    world.others.clear()
    return world


def test_a_replacement_inherits_the_slot_the_rank_and_the_node():
    world = running(nodes(1, 4), job(TRAIN))
    before = world.nodes_of(), world.ranks()
    world.delete(world.pod_on("r1-h1"))
    assert (world.settle().nodes_of(), world.ranks()) == before


def test_a_dead_nodes_pod_is_replaced_in_the_same_rack_and_nothing_else_moves():
    world = running(nodes(1, 3), job(TRAIN))
    ranks = world.ranks()
    world.fail_node("r1-h0")
    assert world.settle().nodes_of() == {"gpu-0-0": "r1-h2", "gpu-1-0": "r1-h1"}
    assert (world.deleted, world.ranks()) == (["gpu-0-0"], ranks)


@pytest.mark.parametrize("doubt", ["ray still has it", "ray is silent", "ray was never told the slot"])
def test_a_pod_on_a_not_ready_node_stays_unless_ray_has_lost_it(doubt):
    world = running(nodes(3), job(TRAIN))
    world.fail_node("r0-h0")
    world.lingering = {"gpu-0-0"} if doubt == "ray still has it" else set()
    world.ray_answers = doubt != "ray is silent"
    world.change(world.pod_on("r0-h0"), labelled=doubt != "ray was never told the slot")
    assert world.settle().deleted == []


def test_a_slot_is_handed_on_only_when_its_ray_node_is_dead():
    world = running(nodes(3), job(TRAIN))
    world.lingering = {"gpu-0-0"}
    world.delete(world.pod_on("r0-h0"), running=True)
    assert world.settle().why()[0] == "WaitingForSlot"
    world.lingering, world.ray_answers = set(), False
    assert world.settle().why()[0] == "WaitingForSlot"
    world.ray_answers = True
    assert world.settle().is_healed()


def test_a_slot_is_not_handed_on_while_its_pod_is_terminating():
    world = running(nodes(3), job(TRAIN))
    old = world.pod_on("r0-h0")
    del world.pods[old.uid]
    world.create_pods()
    world.pods[old.uid] = old
    world.change(old, deleted=True)
    assert world.settle().why() == ("WaitingForSlot", "the last pod of slot gpu-0-0 has not ended yet")


def test_with_no_placement_a_forced_out_pod_is_given_time_to_die():
    world = World(nodes(2), group(hosts=2, within="rack")).settle()
    world.ray_answers = False
    world.delete(world.pod_on("r0-h0"), running=True)
    assert world.settle(1).why()[0] == "WaitingForSlot"
    world.now += PRESUMED_DEAD_SECONDS
    assert len(world.settle(1).nodes_of()) == 2


def test_only_the_segment_moves_when_its_rack_is_full():
    spec = job(component("train", workers=16, gpu=1, segments=[{"size": 8, "required": "rack"}]))
    world = running(nodes(2, 2, 1, 3), spec, 4, on=["r0-h0", "r0-h1", "r1-h0", "r1-h1"])
    ranks = world.ranks()
    world.fail_node("r0-h1")
    assert world.settle().is_healed()
    assert (sorted(world.deleted), world.racks_of(), world.ranks()) == (
        ["gpu-0-0", "gpu-1-0"],
        {"r1", "r3"},
        ranks,
    )
    assert world.table.retries == {}


def test_the_replica_moves_when_its_block_has_no_rack_for_the_segment():
    sizes = {"a": ("b0", 2), "b": ("b0", 2), "c": ("b1", 2), "d": ("b1", 2)}
    hosts = [
        clusters.host(f"{r}-{i}", block=b, rack=r) for r, (b, size) in sizes.items() for i in range(size)
    ]
    trainer = component(
        "train", workers=16, gpu=1, topology={"required": "block"}, segments=[{"size": 8, "required": "rack"}]
    )
    world = running(map(clusters.node, hosts), job(trainer), 4, on=["a-0", "a-1", "b-0", "b-1"])
    world.fail_node("a-0")
    assert (world.settle().is_healed(), world.racks_of()) == (True, {"c", "d"})


@pytest.mark.parametrize(
    ("fields", "racks", "words"),
    [
        ({}, (2, 1, 1), "even if the rest of its segment or replica moves too"),
        ({"repair": {"replan": False}}, (2, 3), "spec.repair.replan of job is false"),
    ],
)
def test_no_running_pod_is_deleted_when_moving_is_useless_or_unwanted(fields, racks, words):
    world = running(nodes(*racks), job(TRAIN, **fields))
    world.fail_node("r0-h0")
    reason, message = world.settle().why()
    assert (reason, words in message, world.deleted) == ("DoesNotFit", True, ["gpu-0-0"])


def test_healthy_replicas_are_not_moved_to_keep_the_job_together():
    spec = job(component("rollout", replicas=2, workers=4, gpu=1), topology=IN_RACK)
    world = running(nodes(2, 3), spec)
    world.fail_node("r0-h0")
    assert (world.settle().why()[0], world.deleted) == ("DoesNotFit", ["gpu-0-0"])


@pytest.mark.parametrize(("racks", "expected"), [((3, 4), {"r0"}), ((2, 1, 4), {"r2"})])
def test_kuberay_deletes_the_whole_replica_for_one_lost_pod(racks, expected):
    world = running(nodes(*racks), job(TRAIN), 1, hosts=2)
    ranks = world.ranks()
    world.fail_node("r0-h0")
    assert (world.settle().is_healed(), world.racks_of(), world.ranks()) == (True, expected, ranks)
    assert len(world.deleted) == 2


def test_a_whole_rack_is_lost_one_node_after_the_other():
    world = running(nodes(2, 1, 3), job(TRAIN))
    world.fail_node("r0-h0")
    world.fail_node("r0-h1")
    world.lingering = {"gpu-1-0"}
    assert "slot gpu-1-0, whose pod is lost" in world.settle().why()[1]
    world.lingering = set()
    assert (world.settle().is_healed(), world.racks_of()) == (True, {"r2"})


def test_a_preferred_rack_is_kept_if_it_can_be_and_no_pod_moves_for_it():
    spec = job(component("train", workers=8, gpu=1, topology={"preferred": "rack"}))
    whole = running(nodes(2, 1, 3), spec, 1, hosts=2)
    single = running(nodes(2, 1, 3), spec)
    for world in (whole, single):
        world.fail_node("r0-h0")
        assert world.settle().is_healed()
    assert (whole.racks_of(), single.deleted) == ({"r2"}, ["gpu-0-0"])


@pytest.mark.parametrize(
    "spec",
    [
        job(component("rollout", replicas=2, workers=4, gpu=1, spread=IN_RACK)),
        job(component("rollout", replicas=2, workers=4, gpu=1, spread={"preferred": "rack"})),
        job(component("rollout", replicas=2, workers=4, gpu=1), topology={"maxHostsPer": {"rack": 1}}),
        job(
            component("train", workers=4, gpu=1),
            component("rollout", workers=4, gpu=1),
            pools=[{"name": "train", "exclusive": "rack"}],
        ),
    ],
)
def test_a_replacement_keeps_apart_what_the_plan_keeps_apart(spec):
    world = running(nodes(1, 2, 5), spec, on=["r0-h0", "r1-h0"])
    world.fail_node("r0-h0")
    assert (world.settle().is_healed(), world.racks_of()) == (True, {"r1", "r2"})


def test_a_replacement_keeps_the_components_node_selector():
    node_list = nodes(3, 1)
    for node in (node_list[0], node_list[3]):
        node["metadata"]["labels"]["fast"] = "yes"
    spec = job(component("train", workers=4, gpu=1, nodeSelector={"matchLabels": {"fast": "yes"}}))
    world = running(node_list, spec, 1, on=["r0-h0"])
    world.fail_node("r0-h0")
    assert world.settle().racks_of() == {"r1"}


def test_the_room_of_a_healing_slot_is_not_offered_to_another_cluster():
    world, other = running(nodes(2), job(TRAIN), 1, hosts=2), World(nodes(2), group(hosts=2, within="rack"))
    world.delete(world.pod_on("r0-h0"))
    other.others = world.taken()
    assert other.settle().why()[0] == "DoesNotFit"
    world.groups["gpu"].replicas = 0
    assert world.taken() == []


def test_a_replacement_does_not_wait_for_a_deleted_placement():
    world = running(nodes(3), job(TRAIN))
    world.placements = {}
    world.delete(world.pod_on("r0-h0"))
    assert world.settle().gated() == []


def test_a_lost_table_is_recovered_from_the_pods():
    world = running(nodes(3), job(TRAIN))
    before = {slot._replace(since=0) for slot in world.table.slots.values()}
    world.table = SlotTable()
    assert {slot._replace(since=0) for slot in world.settle().table.slots.values()} == before


@pytest.mark.parametrize("seed", range(60))
def test_any_series_of_losses_heals_while_there_are_empty_racks(seed):
    rng = random.Random(seed)
    hosts = rng.choice([1, 2])
    spec = job(
        component("train", workers=16, gpu=1, segments=[{"size": rng.choice([8, 16]), "required": "rack"}]),
        component(
            "rollout", replicas=2, workers=8, gpu=1, topology=IN_RACK, spread=rng.choice([None, IN_RACK])
        ),
        component("env", replicas=4, cpu=1, near={"component": "rollout", "required": "rack"}),
        component("buffer", cpu=1, perHostOf="train"),
    )
    sizes = [rng.randint(2, 5) for _ in range(4)] + [8] * 7
    world = running(nodes(*sizes), spec, (8 + 2 * rng.randint(0, 1)) // hosts, hosts=hosts)
    ranks = world.ranks()
    for _ in range(3):
        for node in rng.sample(sorted(world.nodes_of().values()), rng.randint(1, 2)):
            world.fail_node(node)
        assert (world.settle(5).is_healed(), world.ranks(), world.holds) == (True, ranks, ())
