from dataclasses import replace
from decimal import Decimal

import pytest

from rlplacement.api import names
from rlplacement.topology.kuberay import PodShape, WorkerGroup
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.live_hosts import join_with_pods, live_hosts
from rlplacement.topology.node_rules import NodeRules
from rlplacement.topology.objects import Node, Pod
from rlplacement.topology.ray_resources import free_inventory
from rlplacement.topology.ray_start import RayResources
from rlplacement.topology.ray_state import RayNode, Survey
from tests import clusters
from tests.snapshots import cluster

NODE = Node(
    namespace="", name="n1", uid="n1", body=clusters.node(clusters.host("n1", 4, block=None, rack="r1"))
)


def pod(name="p1", *, gpus=4, **fields):
    fields = {"labels": {}, "node": "n1", "address": "10.0.0.1", **fields}
    return Pod(namespace="ns", name=name, uid=name, requests={"nvidia.com/gpu": Decimal(gpus)}, **fields)


def ray(node_id="r1", **labels):
    return RayNode(id=node_id, address="10.0.0.1", labels={"host-id": "n1", **labels}, total={})


def group(gpus, **selector):
    return WorkerGroup(
        PodShape(
            "g", 1, {"nvidia.com/gpu": Decimal(gpus)} if gpus else {}, RayResources(), NodeRules(selector)
        ),
        0,
        9,
    )


def found(ray_nodes, pods, *, pod_names=None, groups=(), node=NODE, before=()):
    members = join_with_pods(ray_nodes, pod_names or {}, pods, {"n1": node}, before)
    return live_hosts(members, cluster(groups=groups), DEFAULT_LEVELS)


@pytest.mark.parametrize(
    ("ray_node", "its_pod", "groups", "label"),
    [
        (ray(), pod(), (group(4),), "host-id"),
        (ray(), pod(gpus=2), (group(2),), "ray.io/node-id"),
        (ray(), pod(), (group(4), group(0)), "ray.io/node-id"),
        (ray(), pod(), (group(4), group(0, pool="cpu")), "host-id"),
        (ray(), pod(), None, "ray.io/node-id"),
        (ray(**{"host-id": "the-users"}), pod(), (), "ray.io/node-id"),
        (ray(**{"slot-id": "s"}), pod(annotations={names.SLOT_ANNOTATION: "s"}), (), "slot-id"),
        (ray(**{"slot-id": "the-users"}), pod(), (), "host-id"),
    ],
)
def test_the_pin_is_the_most_durable_label_that_can_name_only_one_node(ray_node, its_pod, groups, label):
    assert found([ray_node], [its_pod], groups=groups)[0].pin[0] == label


@pytest.mark.parametrize(
    ("node_labels", "model"), [({}, "H100"), ({"nvidia.com/gpu.product": "NVIDIA-H100"}, "NVIDIA-H100")]
)
def test_ray_names_the_model_of_gpus_whose_node_does_not(node_labels, model):
    in_ray = ray(**{"ray.io/accelerator-type": "H100"})
    (host,) = found([in_ray], [pod()], node=NODE.with_default_labels(node_labels))
    assert host.with_resources({"GPU": 4}).gpu_kind.model == model


def test_twins_on_the_host_network_are_told_apart_by_pod_name():
    twins = found([ray("r1"), ray("r2")], [pod("p1"), pod("p2")], pod_names={"r1": "p2", "r2": "p1"})
    assert [(host.name, host.node, host.pin[1]) for host in twins] == [("p2", "n1", "r1"), ("p1", "n1", "r2")]


def test_a_shared_address_identifies_no_pod():
    assert found([ray()], [pod("p1"), pod("p2")])[0].unusable_because == "with no pod or node in Kubernetes"


def test_a_ray_node_that_outlives_its_pod_keeps_its_place_and_takes_no_work():
    before = join_with_pods([ray()], {}, [pod()], {"n1": NODE}, ())
    (host,) = found([ray()], [], before=before)
    assert (host.name, host.domains[2], bool(host.unusable_because)) == ("n1", "z0__r1", True)


def test_topology_comes_from_kubernetes_then_the_replica_then_ray():
    bare = replace(NODE, body=clusters.node(clusters.host("n1", block=None, rack=None)))
    multi_host = {names.KUBERAY_GROUP: "g", names.KUBERAY_REPLICA_INDEX: "3", names.KUBERAY_HOST_INDEX: "0"}
    started = ray(**{"rack-id": "mine"})
    assert found([started], [pod(labels=multi_host)])[0].domains[2] == "z0__r1"
    assert found([started], [pod(labels=multi_host)], node=bare)[0].domains[2] == "g-3"
    assert found([started], [pod()], node=bare)[0].domains[2] == "mine"


def test_the_host_of_a_pod_that_only_asks_for_a_node_is_in_no_plan_and_counts_as_no_worker():
    ray_node = replace(ray(), total={"GPU": 4}, available={"GPU": 4})
    survey = Survey(nodes=[ray_node], groups=(), published=None, sequence=0)
    for node, usable in ((names.NEW_NODE, 0), ("n1", 1)):
        hosts = found([ray_node], [pod(annotations={names.NODE_ANNOTATION: node})])
        inventory = free_inventory(hosts, ("zone", "block", "rack"), survey, "uid", ())
        assert (len(inventory.hosts), hosts[0].is_up) == (usable, usable)
