"""A job that lacks nodes makes a node autoscaler add them, and gives back those that do not help."""

from itertools import count, repeat

import pytest

from rlplacement.api import names
from tests.simulation.elastic.jobs import (
    TRAIN,
    cordon,
    hosts_in_use,
    job,
    leave,
    ready_reasons,
    start,
    summary,
)
from tests.simulation.manifests import component, nodes, placement, ray_cluster, sized, workers
from tests.simulation.node_autoscaler import IDLE_SECONDS, NodeAutoscaler, put_in_cloud

GROUPS = {
    "sized": sized(),
    "sized, of two hosts": sized(hosts=2),
    "steered": workers(replicas=4, steer="job"),
}


def gpu_nodes(sim):
    return sorted(each["metadata"]["name"] for each in sim.items("nodes") if "-" in each["metadata"]["name"])


def bound(cluster):
    return [pod["spec"]["nodeName"] for pod in cluster.pods() if pod["spec"].get("nodeName")]


def assert_at_rest_on(sim, pods):
    cluster = sim.run(60).cluster()
    assert (sim.is_ready(), len(cluster.pods()), len(cluster.nodes_of())) == (True, pods, pods)
    since = sim.run(120).now
    assert sim.run(60).network.calls(since, write=True) == []


@pytest.mark.parametrize("is_karpenter", [False, True])
@pytest.mark.parametrize("group", GROUPS)
def test_a_job_starts_on_a_pool_that_is_at_zero(simulate, group, is_karpenter):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"), is_karpenter=is_karpenter)
    sim.apply(ray_cluster(GROUPS[group]), job(2))
    assert "a node autoscaler is being asked" in sim.run(40).condition()["message"]
    sim.wait_for(timeout=80)
    assert_at_rest_on(sim, 4)
    assert len(autoscaler.added) == 4


@pytest.mark.parametrize("group", GROUPS)
def test_a_disruption_budget_does_not_keep_a_job_from_starting_on_new_nodes(simulate, group):
    sim = simulate()
    NodeAutoscaler(sim, repeat("r0"))
    sim.api.max_unavailable = 0
    sim.apply(ray_cluster(GROUPS[group]), job(2)).wait_for(timeout=120)


@pytest.mark.parametrize("lost", [0, 4])
@pytest.mark.parametrize("group", GROUPS)
def test_nothing_is_written_while_nodes_are_awaited(simulate, group, lost):
    sim = simulate(nodes(lost))
    put_in_cloud(sim)
    sim.apply(ray_cluster(GROUPS[group]), job(2)).run(30)
    for name in gpu_nodes(sim):
        sim.fail_node(name)
    since = sim.run(300).now
    written = [call.path for call in sim.run(60).network.calls(since, write=True)]
    assert [path for path in written if "history" not in path] == []


def test_karpenter_adds_to_the_nodes_that_it_has_made(simulate):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"), is_karpenter=True)
    sim.apply(ray_cluster(sized()), job(1)).wait_for()
    sim.scale(2)
    sim.wait_for_replicas(2)
    assert len(autoscaler.added) == 4


def test_workers_that_share_gpus_get_no_more_nodes_than_they_use(simulate):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"))
    spec = placement(TRAIN, component("rollout", workers=8, gpu=1), strategy="Colocate")
    sim.apply(ray_cluster(sized()), spec).wait_for()
    assert len(autoscaler.added) == 2


@pytest.mark.parametrize("group", [sized(most=3), workers(replicas=3, steer="job")])
def test_no_node_is_asked_for_if_the_pods_could_never_hold_the_job(simulate, group):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"))
    sim.apply(ray_cluster(group), job(2))
    assert (sim.run(200).reason(), autoscaler.added) == ("DoesNotFit", [])


@pytest.mark.parametrize("least", [None, 1])
def test_a_scale_gets_its_nodes_while_the_job_runs_on(simulate, least):
    sim, cluster, before = start(simulate, (4,), sized(), job(2, least))
    autoscaler = NodeAutoscaler(sim, repeat("r1"))
    sim.scale(4)
    sim.wait_for_replicas(4)
    assert_at_rest_on(sim, 6)
    assert (len(autoscaler.added), before.items() <= cluster.groups().items()) == (2, True)


@pytest.mark.parametrize("group", ["sized", "steered"])
def test_a_lost_node_is_made_up_for(simulate, group):
    sim, cluster, before = start(simulate, (4,), GROUPS[group], job(2))
    autoscaler = NodeAutoscaler(sim, repeat("r0"))
    sim.fail_node(before["train-0"]["hosts"][0])
    sim.run(40).wait_for(timeout=120)
    assert_at_rest_on(sim, 4)
    assert len(autoscaler.added) == 1
    assert {key: each["id"] for key, each in cluster.groups().items()} == {
        k: v["id"] for k, v in before.items()
    }


@pytest.mark.parametrize("first_lost", ["train-0", "rollout-1"])
@pytest.mark.parametrize("group", GROUPS)
def test_the_trainer_gets_the_only_node_that_comes_whichever_pod_it_came_for(simulate, group, first_lost):
    sim = simulate(nodes(4))
    sim.apply(ray_cluster(GROUPS[group]), job(2)).wait_for()
    cluster, sim.kubelets.termination_seconds = sim.cluster(), 25
    before = cluster.groups()
    NodeAutoscaler(sim, ["r0"])
    for key in sorted(["train-0", "rollout-1"], key=lambda each: each != first_lost):
        sim.fail_node(before[key]["hosts"][0])
        sim.run(3)
    sim.run_until(lambda: cluster.groups()["train-0"]["state"] != "CREATED")
    sim.run_until(lambda: cluster.groups()["train-0"]["state"] == "CREATED", 200)
    assert "SteeringAgain" not in dict(cluster.events())


@pytest.mark.parametrize(("kind", "group"), [("nodes", "sized"), ("rlplacements", "steered")])
def test_a_job_asks_again_once_karpenter_has_removed_an_avoided_node_that_its_pod_took(simulate, kind, group):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"), is_karpenter=True)
    sim.apply(ray_cluster(GROUPS[group]), job(2)).wait_for()
    cluster, node = sim.cluster(), autoscaler.added[0]
    sim.patch(kind, node if kind == "nodes" else "job", {"metadata": {"annotations": {names.AVOID: node}}})
    cluster.delete_pod(cluster.pod_on(node))
    sim.run_until(lambda: f"at risk ({node})" in dict(cluster.events()).get("GaveNodesBack", ""), every=10)
    sim.wait_for(timeout=IDLE_SECONDS + 150)
    assert (hosts_in_use(cluster), len(autoscaler.added)) == (set(autoscaler.added[1:]), 5)


@pytest.mark.parametrize("planning_seconds", [0, 1, 6])
def test_a_drain_with_no_room_gets_a_node_to_move_to(simulate, planning_seconds):
    sim, cluster, before = start(simulate, (4,), sized(), job(2, repair={"evacuate": True}))
    sim.planning_seconds["default"], sim.kubelets.termination_seconds = planning_seconds, 14
    autoscaler, reasons = NodeAutoscaler(sim, repeat("r0")), ready_reasons(sim)
    cordon(sim, node := before["rollout-0"]["hosts"][0])
    sim.run_until(lambda: len(cluster.nodes_of()) == 5, 120)
    assert (cluster.groups(), set(reasons)) == (before, {"Reserved"})
    leave(sim, cluster, node)
    # The group's new pod ran before it moved, and only the pod that asked for the node was replaced.
    assert ("Repairing" in reasons, cluster.deleted_slots()) == (False, [None])
    assert_at_rest_on(sim, 4)
    assert set(autoscaler.added) == hosts_in_use(cluster) - set(gpu_nodes(sim)[:4])


@pytest.mark.parametrize(
    ("racks", "why"),
    [
        ([f"r{each}" for each in range(50)], "does not fit on the nodes that came in 4 racks"),
        (["r0"] * 3, "only 3 of 4 pods got new nodes"),
    ],
)
@pytest.mark.parametrize("group", ["sized", pytest.param("steered", marks=pytest.mark.long)])
def test_nodes_that_do_not_help_are_given_back_and_no_more_are_asked_for(simulate, group, racks, why):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, racks)
    sim.apply(ray_cluster(GROUPS[group]), job(2))
    sim.run_until(lambda: why in dict(sim.cluster().events()).get("GaveNodesBack", ""), 1100, every=20)
    sim.controller.kill()
    sim.start_controller()
    sim.run(IDLE_SECONDS + 120)
    assert (gpu_nodes(sim), len(autoscaler.added)) == ([], min(4, len(racks)))
    assert sim.cluster().gated() == sim.cluster().pods()
    assert why in sim.condition()["message"]


def test_an_edit_asks_again(simulate):
    sim = simulate()
    NodeAutoscaler(sim, ["r0", "r1", "r2", "r3", *["r4"] * 3])
    sim.apply(ray_cluster(sized()), job(2))
    sim.run_until(lambda: "GaveNodesBack" in dict(sim.cluster().events()), every=20)
    sim.run(IDLE_SECONDS + 60).scale(1)
    sim.wait_for_replicas(1, timeout=200)


@pytest.mark.parametrize("group", ["sized", "steered"])
def test_with_no_autoscaler_a_waiting_job_takes_no_node_until_all_of_it_fits(simulate, group):
    sim = simulate(nodes(4))
    put_in_cloud(sim)
    sim.occupy("r0-h0", "r0-h1")
    sim.apply(ray_cluster(GROUPS[group]), job(2))
    assert (sim.run(60).reason(), len(sim.cluster().pods()), sim.cluster().gated()) == ("DoesNotFit", 4, [])
    sim.delete("pods", sim.items("pods", "others")[0]["metadata"]["name"], "others", force=True)
    assert bound(sim.run(200).cluster()) == []
    sim.vacate()
    sim.wait_for(timeout=40)
    assert_at_rest_on(sim, 4)


def test_a_deleted_placement_asks_for_nothing_more(simulate):
    sim = simulate()
    put_in_cloud(sim)
    sim.apply(ray_cluster(sized()), job(2)).run(40).delete("rlplacements", "job")
    assert sim.run(60).cluster().pods() == []


def test_a_request_stays_within_the_quota(simulate):
    sim = simulate()
    autoscaler = NodeAutoscaler(sim, repeat("r0"))
    sim.kuberay.limit_pods(3)
    sim.apply(ray_cluster(sized()), job(2))
    assert len(sim.run(200).cluster().pods()) == 2
    assert (len(autoscaler.added) <= 2, summary(sim, "Sized")) == (True, ("False", "CannotSize"))


@pytest.mark.long
def test_the_next_leader_goes_on_with_a_request_that_is_cut_short_at_any_time(simulate):
    for seconds in count(3, 9):
        sim = simulate()
        autoscaler = NodeAutoscaler(sim, repeat("r0"))
        if sim.apply(ray_cluster(sized()), job(2)).run(seconds).is_ready():
            break
        sim.controller.kill()
        sim.start_controller()
        sim.wait_for(timeout=200)
        assert (len(autoscaler.added), len(sim.cluster().nodes_of())) == (4, 4)
    assert seconds > 60
