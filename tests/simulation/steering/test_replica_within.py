import pytest

from tests.simulation.cluster_view import slot_of
from tests.simulation.manifests import node, nodes, pod_spec, ray_cluster, workers

# Time enough for a pod that waits to be told why.
SETTLE_SECONDS = 30


def replicas(count=1, hosts=2, level="rack", **fields):
    return workers(replicas=count, hosts=hosts, within=level, **fields)


def launch(sim, *groups):
    return sim.apply(ray_cluster(*groups)).run(SETTLE_SECONDS).cluster()


def lift_first_gate(sim, pod):
    sim.patch("pods", pod["metadata"]["name"], [{"op": "remove", "path": "/spec/schedulingGates/0"}])


@pytest.mark.parametrize("indexing", [True, False])
def test_each_replica_takes_the_tightest_rack_that_holds_it(simulate, indexing):
    assert launch(simulate(nodes(5, 1, 3, 2), indexing=indexing), replicas(2)).nodes_of() == {
        "gpu-0-0": "r3-h0",
        "gpu-0-1": "r3-h1",
        "gpu-1-0": "r2-h0",
        "gpu-1-1": "r2-h1",
    }


def test_the_tightest_rack_is_found_in_the_larger_zone(simulate):
    sizes = {("z0", "a"): 3, ("z1", "b"): 2, ("z1", "c"): 9}
    node_list = [node(f"{r}-{i}", zone=z, rack=r) for (z, r), size in sizes.items() for i in range(size)]
    assert launch(simulate(node_list), replicas()).racks() == {"b"}


def test_a_replica_waits_whole_and_says_why_while_the_others_go(simulate):
    sim = simulate(nodes(2, 2, 2))
    sim.occupy("r1-h0")
    sim.patch("nodes", "r2-h1", {"spec": {"unschedulable": True}})
    cluster = launch(sim, replicas(2))
    assert (cluster.racks(), len(cluster.gated())) == ({"r0"}, 2)
    assert cluster.why_gated() == (
        "DoesNotFit",
        "a replica of gpu needs one rack with room for 2 pods; the best have room for 1, 1, 0; "
        "nodes left out: 1 cordoned, 3 short of nvidia.com/gpu, 1 tainted example.com/system",
    )
    sim.vacate()
    sim.run(SETTLE_SECONDS)
    assert cluster.racks() == {"r0", "r1"}


def test_a_replica_that_is_added_later_gets_the_next_ranks_and_moves_nobody(simulate):
    sim = simulate(nodes(3, 2))
    cluster = launch(sim, replicas())
    before = cluster.nodes_of()
    cluster.scale("gpu", 2)
    sim.run(SETTLE_SECONDS)
    assert cluster.nodes_of() == before | {"gpu-1-0": "r0-h0", "gpu-1-1": "r0-h1"}
    assert cluster.ranks() == {"gpu-0-0": 1, "gpu-0-1": 2, "gpu-1-0": 3, "gpu-1-1": 4}


def test_no_pod_goes_before_its_replica_is_whole(simulate):
    sim = simulate(nodes(2))
    sim.kuberay.stall_after(pods=2)
    cluster = launch(sim, replicas())
    assert cluster.why_gated() == ("WaitingForPods", "the rest of their replica does not exist yet")


def test_node_ranks_follow_the_topology_and_not_the_replicas(simulate):
    cluster = launch(simulate(nodes(3, 2)), replicas(2))
    by_rank = {rank: cluster.nodes_of()[slot] for slot, rank in cluster.ranks().items()}
    assert by_rank == {1: "r0-h0", 2: "r0-h1", 3: "r1-h0", 4: "r1-h1"}


def test_small_pods_share_a_node_at_the_host_level(simulate):
    cluster = launch(simulate(nodes(3)), replicas(2, 3, "host", spec=pod_spec(gpus=1)))
    assert sorted(cluster.nodes_of().values()) == ["r0-h0"] * 3 + ["r0-h1"] * 3


def test_unlabelled_nodes_are_not_taken_as_one_rack(simulate):
    cluster = launch(simulate([node(name, rack=None) for name in "ab"]), replicas())
    assert "2 nodes have no rack label" in cluster.why_gated()[1]


def test_a_mistyped_level_is_named(simulate):
    reason, message = launch(simulate(nodes(2)), replicas(level="rak")).why_gated()
    assert (reason, message.split(": ")[1]) == ("CannotSteer", "'rak'; did you mean 'rack'?")


def test_another_controllers_gate_is_waited_for(simulate):
    sim = simulate(nodes(2))
    cluster = launch(sim, replicas(spec=pod_spec(schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])))
    first, second = cluster.gated()
    lift_first_gate(sim, first)
    sim.run(SETTLE_SECONDS)
    assert len(cluster.gated()) == 2
    assert cluster.why_gated() == (
        "WaitingForPods",
        "another controller has yet to lift its gate: kueue.x-k8s.io/admission",
    )
    lift_first_gate(sim, second)
    sim.run(SETTLE_SECONDS)
    assert len(cluster.nodes_of()) == 2


def test_pods_that_do_not_ask_get_no_slot(simulate):
    sim = simulate(nodes(4))
    # The scheduler would race steering for the nodes.
    sim.scheduler.pause()
    cluster = launch(sim, replicas(), workers("plain", 2))
    assert [slot_of(pod) for pod in cluster.pods()] == ["gpu-0-0", "gpu-0-1", None, None]
    assert [row[:3] for row in cluster.stored_slots()["slots"]] == [["gpu", 0, 0], ["gpu", 0, 1]]


def test_host_ports_keep_pods_on_separate_nodes(simulate):
    spec = pod_spec(gpus=1, hostNetwork=True, ports=[{"containerPort": 8080}])
    cluster = launch(simulate(nodes(1, 2)), replicas(spec=spec))
    assert (sorted(cluster.nodes_of().values()), cluster.deleted_slots()) == (["r1-h0", "r1-h1"], [])


def test_two_clusters_never_count_on_the_same_nodes(simulate):
    sim = simulate(nodes(2, 3))
    sim.scheduler.pause()
    first = launch(sim, replicas())
    second = sim.apply(ray_cluster(replicas()), namespace="second").run(5).cluster(namespace="second")
    assert (len(first.sent_to()), len(second.sent_to()), first.nodes_of()) == (2, 2, {})
    sim.scheduler.resume()
    sim.run(1)
    assert (first.racks(), second.racks()) == ({"r0"}, {"r1"})


def test_without_kuberays_indices_a_lone_replacement_joins_its_replica_or_takes_it_along(simulate):
    sim = simulate(nodes(3, 4), indexing=False)
    cluster = launch(sim, replicas())
    for lost, expected in (("r0-h0", ["r0-h2", "r0-h1"]), ("r0-h1", ["r1-h0", "r1-h1"])):
        pod = cluster.pod_on(lost)
        sim.fail_node(lost)
        sim.run(SETTLE_SECONDS)
        # With no placement nobody asks Ray, so the pod on the dead node is its owner's to delete.
        if sim.get("pods", pod["metadata"]["name"]):
            cluster.delete_pod(pod, force=True)
        sim.run(2 * SETTLE_SECONDS)
        assert cluster.nodes_of() == dict(zip(["gpu-0-0", "gpu-0-1"], expected, strict=True))


def test_the_rest_of_a_replica_joins_a_pod_that_got_past_the_gate(simulate):
    sim = simulate(nodes(2, 3, 4))
    cluster = launch(sim, replicas())
    sim.controller.stop()
    cluster.delete_pod(cluster.pod_on("r0-h0"))
    _, second = sim.run_until(cluster.gated)
    lift_first_gate(sim, second)
    sim.scheduler.bind(sim.get("pods", second["metadata"]["name"]), "r1-h2")
    sim.start_controller()
    sim.run(2 * SETTLE_SECONDS)
    assert cluster.nodes_of() == {"gpu-0-0": "r1-h0"}
    # The slot that it left empty does not hold up the next replica.
    cluster.scale("gpu", 2)
    sim.run(SETTLE_SECONDS)
    assert cluster.nodes_of() == {"gpu-0-0": "r1-h0", "gpu-1-0": "r0-h0", "gpu-1-1": "r0-h1"}
