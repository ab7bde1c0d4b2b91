"""The simulated scheduler ignores affinity between pods, so only steering can be what meets it here.

Each first choice of nodes is also compared with what `plan` says of the same manifests.
"""

from collections import Counter

import pytest

from tests.affinity import HOSTNAME_KEY, with_affinity
from tests.command_line import kube_list, run_json, write
from tests.simulation.manifests import (
    RACK_KEY,
    component,
    node,
    nodes,
    other_pod,
    placement,
    pod_spec,
    ray_cluster,
    system_node,
    workers,
)
from tests.simulation.steering.test_launching import steered

LOOSE = placement(component("train", workers=4, gpu=1))


@pytest.fixture
def start(simulate, tmp_path):
    def start(cluster_nodes, *groups, job=LOOSE, others=()):
        for each in cluster_nodes:
            each["metadata"]["labels"][HOSTNAME_KEY] = each["metadata"]["name"]
        state = write(tmp_path / "nodes.json", kube_list(system_node(), *cluster_nodes, *others))
        files = write(tmp_path / "job.yaml", job, ray_cluster(*groups))
        verdict = run_json("plan", "-f", files, "--nodes", state, "-n", "default", code=None)
        sim = simulate(cluster_nodes).apply(*others, ray_cluster(*groups), job).run(40)
        assert verdict["fits"] == (sim.reason() == "Reserved"), verdict
        return sim

    return start


def cache_pod(node_name, namespace="default"):
    pod = other_pod("cache", node_name, pod_spec(0, cpu=1))
    return pod | {"metadata": {"name": "cache", "namespace": namespace, "labels": {"app": "cache"}}}


def small(replicas=4, name="gpu"):
    return steered(replicas, name, spec=pod_spec(1))


def test_workers_with_an_affinity_to_each_other_share_a_rack_spares_included(start):
    assert start(nodes(1, 2, 3), with_affinity(steered(3), RACK_KEY)).cluster().racks() == {"r2"}


def test_they_stay_gated_if_no_rack_holds_them_all(start):
    reason, message = start(nodes(2, 2), with_affinity(steered(3), RACK_KEY)).cluster().why_gated()
    assert reason == "DoesNotFit"
    assert "as their pod affinity asks" in message


def test_a_replacement_stays_in_their_rack_or_waits(start):
    sim = start(
        nodes(2, 1), with_affinity(steered(2), RACK_KEY), job=placement(component("train", workers=8, gpu=1))
    )
    sim.fail_node("r0-h0")
    cluster = sim.run(120).cluster()
    assert (cluster.why_gated()[0], list(cluster.nodes_of().values())) == ("DoesNotFit", ["r0-h1"])
    sim.apply(node("r0-h2"))
    sim.run_until(lambda: sorted(cluster.nodes_of().values()) == ["r0-h1", "r0-h2"])


def test_nodes_without_the_label_are_left_out(start):
    sim = start([node("a", rack=None), node("b", rack=None), node("c")], with_affinity(small(), RACK_KEY))
    assert set(sim.cluster().nodes_of().values()) == {"c"}


def test_match_label_keys_keep_each_replica_in_a_rack_of_its_own_choice(start):
    group = with_affinity(steered(2, hosts=2), RACK_KEY, matchLabelKeys=["ray.io/worker-group-replica-name"])
    slots = start(nodes(1, 2, 3), group).cluster().nodes_of()
    assert len({(slot[:-2], node_name[:2]) for slot, node_name in slots.items()}) == 2
    assert len(slots) == 4


@pytest.mark.parametrize(("anti", "rack"), [(False, "r1"), (True, "r0")])
def test_a_running_pod_rules_its_rack_in_or_out(start, anti, rack):
    group = with_affinity(steered(1), RACK_KEY, {"app": "cache"}, anti=anti)
    sizes = (2, 1) if anti else (1, 2)
    assert start(nodes(*sizes), group, others=[cache_pod("r1-h0")]).cluster().racks() == {rack}


def test_a_pod_of_another_namespace_is_not_selected(start):
    group = with_affinity(steered(1), HOSTNAME_KEY, {"app": "cache"}, anti=True)
    assert start(nodes(1), group, others=[cache_pod("r0-h0", "others")]).reason() == "Reserved"


def test_an_anti_affinity_by_hostname_gives_each_pod_a_node_and_later_pods_too(start):
    sim = start(nodes(5), with_affinity(small(), HOSTNAME_KEY, anti=True))
    cluster = sim.cluster()
    assert len(set(cluster.nodes_of().values())) == 4
    cluster.scale("gpu", 6)
    reason, message = sim.run(20).cluster().why_gated()
    assert (reason, len(set(cluster.nodes_of().values())), len(cluster.gated())) == ("DoesNotFit", 5, 1)
    assert "5 short of room under the anti-affinity to ray.io/node-type In worker" in message


def test_selected_pods_without_the_rule_share_a_node_but_not_with_those_that_have_it(start):
    sim = start(nodes(3), with_affinity(small(2, "apart"), HOSTNAME_KEY, anti=True), small(2, "plain"))
    assert sorted(Counter(sim.cluster().nodes_of().values()).values()) == [1, 1, 2]


def test_replicas_without_a_placement_keep_an_anti_affinity_too(simulate):
    group = with_affinity(workers(hosts=3, within="rack", spec=pod_spec(1)), HOSTNAME_KEY, anti=True)
    cluster = simulate(nodes(2, 3)).apply(ray_cluster(group)).run(20).cluster()
    assert sorted(cluster.nodes_of().values()) == ["r1-h0", "r1-h1", "r1-h2"]


@pytest.mark.parametrize(
    ("key", "fields", "rule"),
    [
        (RACK_KEY, {"anti": True}, f"podAntiAffinity by {RACK_KEY}"),
        ("example.com/pool", {}, "podAffinity by example.com/pool"),
        (RACK_KEY, {"namespaceSelector": {}}, "podAffinity that names namespaces"),
        # The level takes its first key, and by that one the two cliques are one rack.
        ("nvidia.com/gpu.clique", {}, "podAffinity by nvidia.com/gpu.clique"),
    ],
)
def test_a_rule_that_cannot_be_judged_is_named(start, key, fields, rule):
    cliques = [node(name, labels={"nvidia.com/gpu.clique": name}) for name in "ab"]
    reason, message = start(cliques, with_affinity(small(), key, **fields)).cluster().why_gated()
    assert reason == "CannotSteer"
    assert f"cannot judge required {rule} in the pods of gpu" in message
