"""The order of steering's reads and writes, against an API server that fails on request."""

import pytest
from prometheus_client import REGISTRY

from tests.simulation.manifests import nodes, ray_cluster, workers

REPLICA = workers(hosts=2, within="rack")


@pytest.fixture
def unhelpful(simulate):
    def start(node_list, *names):
        """From now on no pod is bound and no event arrives: steering must not depend on either."""
        sim = simulate(node_list, start=False)
        sim.scheduler.pause()
        for name in names:
            sim.apply(ray_cluster(REPLICA, name=name)).run(1)
        sim.network.disturb("silent", method="WATCH")
        sim.start_controller()
        return sim

    return start


def test_clusters_that_come_at_once_get_different_racks_and_the_last_is_told_why_once(unhelpful):
    sim = unhelpful(nodes(2, 2), "a", "b", "c").run(120)
    sent = sorted((sorted(sim.cluster(name).sent_to().values()), name) for name in "abc")
    assert [nodes for nodes, _ in sent] == [[], ["r0-h0", "r0-h1"], ["r1-h0", "r1-h1"]]
    last = sent[0][1]
    told = [
        event["involvedObject"]["name"] for event in sim.items("events") if event["reason"] == "DoesNotFit"
    ]
    assert sorted(told) == sorted([last, *(pod["metadata"]["name"] for pod in sim.cluster(last).pods())])


def test_the_metrics_count_released_and_gated_pods(unhelpful):
    def read():
        samples = ("sent_pods_total", "deleted_pods_total", "gated_pods")
        return [REGISTRY.get_sample_value(f"rlplacement_steering_{name}") for name in samples]

    released, deleted, gated = read()
    sim = unhelpful(nodes(2), "a", "b").run(10)
    assert read() == [released + 2, deleted, gated + 2]
    sim.controller.stop()
    sim.run(1)
    assert read() == [released + 2, deleted, gated]


@pytest.mark.parametrize(("method", "path"), [("POST", "/rlplans"), ("GET", "/pods"), ("PATCH", "/pods")])
def test_a_failing_call_releases_nothing_is_shown_on_the_pods_and_is_tried_again(unhelpful, method, path):
    sim = unhelpful(nodes(2), "ray")
    cluster = sim.cluster()
    with sim.network.disturb(403, method=method, path=path):
        sim.run(60)
        assert "denied by policy" in cluster.why_gated()[1]
        assert cluster.sent_to() == {}
    sim.run_until(lambda: len(cluster.sent_to()) == 2, timeout=30)


def test_the_next_leader_finishes_a_release_on_the_stored_nodes(unhelpful):
    sim = unhelpful(nodes(3, 2), "ray")
    sim.network.before(lambda _: sim.controller.kill(), method="PATCH", path="/pods/")
    assert sim.run(10).cluster().sent_to() == {}
    # Now the first rack is as tight, and would be chosen.
    sim.delete("nodes", "r0-h2")
    sim.start_controller()
    assert sim.run(30).cluster().sent_to() == {"gpu-0-0": "r1-h0", "gpu-0-1": "r1-h1"}


def test_at_rest_nothing_is_read_or_written_even_by_a_new_leader(simulate):
    sim = simulate(nodes(2, 2)).apply(ray_cluster(workers(replicas=2, hosts=2, within="rack"))).run(30)
    assert len(sim.cluster().nodes_of()) == 4
    since = sim.now
    sim.run(60).controller.stop()
    successor = sim.start_controller()
    sim.run(60)
    assert successor.leading
    assert [call for call in sim.network.calls(since, target="api") if "/leases" not in call.path] == []


def test_pods_of_no_cluster_are_explained(simulate):
    sim = simulate(nodes(2), start=False).apply(ray_cluster(REPLICA)).run(1)
    sim.kuberay.stall_after(pods=0)
    orphans = [pod["metadata"]["name"] for pod in sim.cluster().pods()]
    for name in orphans:
        sim.patch("pods", name, {"metadata": {"ownerReferences": None}})
    sim.delete("rayclusters", "ray")
    sim.start_controller()
    sim.run(60)
    for name in orphans:
        assert sim.events("Pod", name) == [("WaitingForPods", "no RayCluster owns them")]
        assert sim.get("pods", name)["spec"]["schedulingGates"]


def test_a_table_of_a_later_version_is_explained(simulate):
    sim = simulate(nodes(2, 2)).apply(ray_cluster(REPLICA)).run(10)
    cluster = sim.cluster()
    sim.patch("rlplans", cluster.slot_table()["metadata"]["name"], {"spec": {"format": 2}})
    cluster.scale("gpu", 2)
    sim.run(30)
    assert "format 2; upgrade rlplacement" in cluster.why_gated()[1]
    assert (len(cluster.gated()), cluster.slot_table()["spec"]["format"]) == (2, 2)
