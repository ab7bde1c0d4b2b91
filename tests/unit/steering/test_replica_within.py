from copy import deepcopy

import pytest

from tests import clusters
from tests.steered import World, group, nodes, pod_spec


def replicas(count=1, hosts=2, level="rack", **fields):
    return group(replicas=count, hosts=hosts, within=level, **fields)


@pytest.mark.parametrize("indexed", [True, False])
def test_each_replica_takes_the_tightest_rack_that_holds_it(indexed):
    world = World(nodes(5, 1, 3, 2), replicas(2, indexed=indexed)).settle()
    assert world.nodes_of() == {
        "gpu-0-0": "r3-h0",
        "gpu-0-1": "r3-h1",
        "gpu-1-0": "r2-h0",
        "gpu-1-1": "r2-h1",
    }


def test_the_tightest_rack_is_found_in_the_larger_zone():
    sizes = {("z0", "a"): 3, ("z1", "b"): 2, ("z1", "c"): 9}
    hosts = [clusters.host(f"{r}-{i}", zone=z, rack=r) for (z, r), size in sizes.items() for i in range(size)]
    assert World(map(clusters.node, hosts), replicas()).settle().racks_of() == {"b"}


def test_a_replica_waits_whole_and_says_why_while_the_others_go():
    world = World(nodes(2, 2, 2), replicas(2))
    world.occupy("r1-h0")
    world.nodes["r2-h1"]["spec"]["unschedulable"] = True
    world.settle()
    assert (world.racks_of(), len(world.gated())) == ({"r0"}, 2)
    assert world.why() == (
        "DoesNotFit",
        "a replica of gpu needs one rack with room for 2 pods; the best have room for 1, 1, 0; "
        "nodes left out: 1 cordoned, 3 short of nvidia.com/gpu",
    )
    world.others.clear()
    assert world.settle().racks_of() == {"r0", "r1"}


def test_a_replica_that_is_added_later_gets_the_next_ranks_and_moves_nobody():
    world = World(nodes(3, 2), replicas()).settle()
    before = world.nodes_of()
    world.groups["gpu"].replicas = 2
    assert world.settle().nodes_of() == before | {"gpu-1-0": "r0-h0", "gpu-1-1": "r0-h1"}
    assert world.ranks() == {"gpu-0-0": 1, "gpu-0-1": 2, "gpu-1-0": 3, "gpu-1-1": 4}


def test_no_pod_goes_before_its_replica_is_whole():
    world = World(nodes(2), replicas())
    world.create_pods()
    world.pods.popitem()
    world.now += 60
    world.look()
    assert world.why() == ("WaitingForPods", "the rest of their replica does not exist yet")


def test_node_ranks_follow_the_topology_and_not_the_replicas():
    world = World(nodes(3, 2), replicas(2)).settle()
    by_rank = sorted(world.ranks(), key=world.ranks().get)
    assert [world.nodes_of()[slot] for slot in by_rank] == ["r0-h0", "r0-h1", "r1-h0", "r1-h1"]
    assert sorted(world.ranks().values()) == [1, 2, 3, 4]


def test_small_pods_share_a_node_at_the_host_level():
    world = World(nodes(3), replicas(2, 3, "host", spec=pod_spec(gpus=1))).settle()
    assert sorted(world.nodes_of().values()) == ["r0-h0"] * 3 + ["r0-h1"] * 3


def test_unlabelled_nodes_are_not_taken_as_one_rack():
    world = World([clusters.node(clusters.host(name, rack=None)) for name in "ab"], replicas()).settle()
    assert "2 nodes have no rack label" in world.why()[1]


def test_a_mistyped_level_is_named():
    reason, message = World(nodes(2), replicas(level="rak")).settle().why()
    assert (reason, message.split(": ")[1]) == ("CannotSteer", "'rak'; did you mean 'rack'?")


def test_another_controllers_gate_is_waited_for():
    world = World(nodes(2), replicas(gates=("kueue.x-k8s.io/admission",))).settle()
    first, second = world.gated()
    world.change(first, gates=first.gates[1:])
    assert world.settle().why() == (
        "WaitingForPods",
        "another controller has yet to lift its gate: kueue.x-k8s.io/admission",
    )
    world.change(second, gates=second.gates[1:])
    assert len(world.settle().nodes_of()) == 2


def test_pods_that_do_not_ask_get_no_slot():
    world = World(nodes(4), replicas(), group("plain", 2)).settle()
    assert set(world.table.slots) == {"gpu-0-0", "gpu-0-1"}


def test_host_ports_keep_pods_on_separate_nodes():
    spec = pod_spec(gpus=1, hostNetwork=True)
    spec["containers"][0]["ports"] = [{"containerPort": 8080}]
    world = World(nodes(1, 2), replicas(spec=spec)).settle()
    assert sorted(world.nodes_of().values()) == ["r1-h0", "r1-h1"]


def test_two_clusters_never_count_on_the_same_nodes():
    first, second = World(nodes(2, 3), replicas()), World(nodes(2, 3), replicas())
    for world in (first, second):
        world.create_pods()
    first.look()
    assert not first.bound()
    second.others = first.taken()
    assert (first.settle().racks_of(), second.settle().racks_of()) == ({"r0"}, {"r1"})


def test_without_kuberays_indices_a_lone_replacement_joins_its_replica_or_takes_it_along():
    world = World(nodes(3, 4), replicas(indexed=False)).settle()
    world.fail_node("r0-h0")
    assert world.settle().nodes_of() == {"gpu-0-0": "r0-h2", "gpu-0-1": "r0-h1"}
    world.fail_node("r0-h1")
    assert world.settle().racks_of() == {"r1"}
    assert len(world.nodes_of()) == 2


def test_a_cluster_at_rest_changes_nothing():
    world = World(nodes(2, 2), replicas(2)).settle()
    table, pods = world.table, deepcopy(world.pods)
    world.notices.clear()
    world.settle()
    assert (world.table, world.pods, world.holds, world.notices) == (table, pods, (), [])


def test_the_rest_of_a_replica_joins_a_pod_that_got_past_the_gate():
    world = World(nodes(2, 3, 4), replicas()).settle()
    world.delete(world.pod_on("r0-h0"))
    world.create_pods()
    world.change(world.gated()[1], gates=(), node="r1-h2")
    assert world.settle().nodes_of() == {"gpu-0-0": "r1-h0"}
    # The slot that it left empty does not hold up the next replica.
    world.groups["gpu"].replicas = 2
    assert world.settle().nodes_of() == {"gpu-0-0": "r1-h0", "gpu-1-0": "r0-h0", "gpu-1-1": "r0-h1"}
