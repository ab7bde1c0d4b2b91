from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray._private import ray_constants

from rlplacement.cli.files.schemas import SCHEMAS, prune
from rlplacement.controller.apply.pods import scheduling_fields
from rlplacement.controller.objects import read_pod
from rlplacement.topology.candidates import candidate_hosts
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.kuberay import desired_pods, head_shape, shape_of_pod, worker_groups
from rlplacement.topology.levels import DEFAULT_LEVELS
from rlplacement.topology.node_rules import node_rules, unjudged_rules
from rlplacement.topology.pods import pod_requests, use_of_pods
from rlplacement.topology.ray_start import RayResources
from tests.command_line import container, kube_node, kube_pod, ray_cluster, worker_group
from tests.unit.webhook.forms import GENERATED
from tests.unit.webhook.pods import pod_running, ray_pod


def worker_shapes(owner):
    return tuple(group.shape for group in worker_groups(owner))


def sidecar(cpu):
    return container(cpu=cpu) | {"restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container(cpu=1), container(cpu="500m")]}, "1.5"),
        ({"containers": [{"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 4}}}]}, "1"),
        ({"containers": [container(cpu=1)], "initContainers": [container(cpu=3), container(cpu=2)]}, "3"),
        ({"containers": [container(cpu=1)], "initContainers": [sidecar(2)]}, "3"),
        ({"containers": [container(cpu=1)], "initContainers": [sidecar(2), container(cpu=4)]}, "6"),
        ({"containers": [container(cpu=1)], "initContainers": [container(cpu=4), sidecar(2)]}, "4"),
        ({"containers": [container(cpu=1)], "overhead": {"cpu": "250m"}}, "1.25"),
        (
            {"containers": [container(cpu=1)], "resources": {"requests": {"cpu": 5}}, "overhead": {"cpu": 1}},
            "6",
        ),
        ({"containers": [container()], "resources": {"limits": {"cpu": 7}}}, "7"),
        ({"containers": [container(cpu=1)], "resources": {"limits": {"cpu": 7}}}, "1"),
    ],
)
def test_effective_requests(spec, cpu):
    assert pod_requests(spec) == {"cpu": Decimal(cpu), "pods": 1}


def test_only_pods_that_hold_resources_count():
    pods = [
        kube_pod("running", "a", gpus=1, cpu=2),
        kube_pod("done", "a", gpus=2, phase="Succeeded"),
        kube_pod("unbound", None, gpus=2),
        kube_pod("elsewhere", "gone", gpus=2),
        kube_pod("more than there is", "b", gpus=9),
    ]
    capacity = NodeCapacity([kube_node("a", pods="10"), kube_node("b")], DEFAULT_LEVELS, use_of_pods(pods))
    free = {name: capacity.free(name) for name in "ab"}
    assert (free["a"]["nvidia.com/gpu"], free["a"]["cpu"], free["a"]["pods"]) == (3, 30, 9)
    assert free["b"]["nvidia.com/gpu"] == 0


@pytest.mark.parametrize(
    ("group", "pods"),
    [
        ({"replicas": 3, "numOfHosts": 2}, 6),
        ({"minReplicas": 2}, 2),
        ({"replicas": 9, "maxReplicas": 4}, 4),
        ({"replicas": 3, "maxReplicas": 0}, 0),
        ({"replicas": 3, "suspend": True}, 0),
    ],
)
def test_desired_pods(group, pods):
    assert desired_pods(group) == pods


def ray_of(limits=None, requests=None, command=(), **fields):
    pod = {"containers": [{"resources": {"limits": limits, "requests": requests}, "args": command}]}
    return worker_shapes(ray_cluster(worker_group(pod=pod, **fields)))[0].ray


def test_ray_is_told_the_limits_rounded_up():
    limits = {"cpu": "1500m", "memory": "1Gi", "amd.com/gpu": 8, "google.com/tpu": 4}
    assert ray_of(limits) == RayResources(8, 2.0, 2**30, {"TPU": 4.0})
    assert ray_of(requests={"cpu": 3, "memory": "1Gi"}) == RayResources(0, 3.0, None)
    assert ray_of({"nvidia.com/mig-2g.20gb": 2}) == RayResources(2, None, None)


def test_start_parameters_beat_limits_and_group_resources_beat_both():
    limits, params = {"cpu": 4, "nvidia.com/gpu": 4}, {"num-cpus": "0", "resources": '"{\\"sim\\": 2}"'}
    assert ray_of(limits, rayStartParams=params) == RayResources(4, 0.0, None, {"sim": 2.0})
    resources = {"CPU": "6", "GPU": "2", "arm": "1"}
    assert ray_of(limits, rayStartParams=params, resources=resources) == RayResources(
        2, 6.0, None, {"arm": 1.0}
    )


def test_a_created_pod_is_read_from_its_command():
    command = "ulimit -n 65536; ray start  --block  --num-cpus=16  --num-gpus=2  --resources='{\"sim\":3}' "
    pod = {"containers": [container(gpus=4, cpu=1) | {"command": ["/bin/bash", "-c"], "args": [command]}]}
    assert shape_of_pod(pod, {}).ray == RayResources(2, 16.0, None, {"sim": 3.0})


def test_a_proxy_in_front_is_not_taken_for_the_ray_container():
    pod = ray_pod(node_type="head")
    pod["spec"]["containers"][0]["env"].append({"name": "RAY_AUTH_TOKEN", "value": "secret"})
    pod["spec"]["containers"].insert(0, {"name": "proxy", **container(cpu=1)})
    pod["metadata"] |= {
        "name": "head",
        "uid": "1",
        "resourceVersion": "1",
        "creationTimestamp": "2026-01-01T00:00:00Z",
    }
    assert shape_of_pod(pod["spec"], {}).ray.gpus == 4
    assert read_pod(pod).token.literal == "secret"


@pytest.mark.parametrize(
    "read", [scheduling_fields, lambda pod: prune(pod, SCHEMAS["Pod"])], ids=["steering", "plan"]
)
def test_a_pod_that_is_cut_down_keeps_kuberays_variable_and_no_other(read):
    pod = pod_running("sh", "-c", f"eval ${GENERATED}", env={"PASSWORD": "hunter2"}) | {"status": {}}
    assert shape_of_pod(read(pod)["spec"], {}).ray.gpus == 4
    assert "hunter2" not in str(read(pod))


def test_a_command_that_starts_ray_itself_gets_no_start_parameters():
    params = {"num-gpus": "1", "object-store-memory": "5"}
    limits = {"nvidia.com/gpu": 4, "memory": 1000}
    assert ray_of(limits, command=["ray start"], rayStartParams=params) == RayResources(4, None, 700)
    assert ray_of(limits, command=[f"${GENERATED} --num-cpus=3"], rayStartParams=params) == RayResources(
        1, 3, 1000
    )


@pytest.mark.parametrize(
    ("params", "node", "offered"),
    [
        ({}, 10**11, 10**11 * (1 - ray_constants.DEFAULT_OBJECT_STORE_MEMORY_PROPORTION)),
        ({}, 10**12, 10**12 - ray_constants.DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES),
        ({"object-store-memory": "1000"}, 10**11, 10**11 - 1000),
    ],
)
def test_with_no_limit_ray_offers_the_nodes_memory_less_its_object_store(params, node, offered):
    assert ray_of(rayStartParams=params).amounts(8, node)["memory"] == pytest.approx(offered, abs=1)


@pytest.mark.parametrize("params", [{"num-gpus": "many"}, {"resources": "sim=2"}, {"resources": "[1]"}])
def test_unreadable_start_parameters_are_named(params):
    with pytest.raises(ValueError, match=f"rayStartParams.{next(iter(params))}"):
        ray_of(rayStartParams=params)


def test_a_rayjob_has_the_shapes_of_its_cluster():
    cluster = ray_cluster(worker_group(replicas=2, numOfHosts=3))
    job = {"kind": "RayJob", "spec": {"rayClusterSpec": cluster["spec"]}}
    assert worker_shapes(job) == worker_shapes(cluster)
    assert [(shape.count, shape.hosts_per_replica) for shape in worker_shapes(job)] == [(6, 3)]
    assert head_shape(job).head
    assert worker_shapes({"kind": "RayJob", "spec": {"clusterSelector": {}}}) == ()


def affinity(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def term(key, operator, *values, part="matchExpressions"):
    return {part: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("pod", "allowed"),
    [
        ({}, True),
        ({"nodeSelector": {"size": "8"}}, True),
        ({"nodeSelector": {"size": "4"}}, False),
        ({"nodeName": "other"}, False),
        (affinity(term("size", "In", "4", "8")), True),
        (affinity(term("size", "NotIn", "8")), False),
        (affinity(term("absent", "NotIn", "8")), True),
        (affinity(term("absent", "Exists")), False),
        (affinity(term("absent", "Exists"), term("size", "Gt", "7")), True),
        (affinity(term("size", "Lt", "8")), False),
        (affinity(term("absent", "Lt", "8")), False),
        (affinity(term("metadata.name", "In", "a", part="matchFields")), True),
        (affinity({}), False),
    ],
)
def test_selectors_and_affinity(pod, allowed):
    assert (node_rules(pod).rejects(kube_node("a", labels={"size": "8"})) is None) == allowed


@pytest.mark.parametrize(
    ("toleration", "cause"),
    [
        ({"operator": "Exists"}, None),
        ({"key": "gpu", "value": "yes"}, None),
        ({"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}, None),
        ({"key": "gpu"}, "tainted gpu"),
        ({"key": "other", "operator": "Exists"}, "tainted gpu"),
        ({"key": "gpu", "value": "yes", "effect": "NoExecute"}, "tainted gpu"),
    ],
)
def test_taints(toleration, cause):
    taints = [
        {"key": "soft", "effect": "PreferNoSchedule"},
        {"key": "gpu", "value": "yes", "effect": "NoSchedule"},
    ]
    assert node_rules({"tolerations": [toleration]}).rejects(kube_node("a", taints=taints)) == cause


def test_rules_that_are_not_judged_are_named():
    pod = {
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"namespaces": ["a"]}]}
        },
        "topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}],
        "containers": [{"ports": [{"hostPort": 80}]}],
    }
    assert unjudged_rules(pod) == ("required podAntiAffinity that names namespaces",)


def candidates(nodes, *groups, pods=()):
    shapes = worker_shapes(ray_cluster(*groups))
    return candidate_hosts(shapes, NodeCapacity(nodes, DEFAULT_LEVELS, use_of_pods(pods)))


def test_candidates_fill_the_room_that_is_left():
    cordoned = kube_node("d") | {"spec": {"unschedulable": True}}
    nodes = [kube_node("a"), kube_node("b"), kube_node("c"), cordoned]
    pods = [kube_pod("x", "b", gpus=1), kube_pod("y", "c", gpus=3)]
    found = candidates(nodes, worker_group(replicas=4, gpus=2), pods=pods)
    assert [host.name for host in found.hosts] == ["a/0", "a/1", "b/0"]
    capacity = NodeCapacity(nodes, DEFAULT_LEVELS, use_of_pods(pods))
    assert capacity.nodes_without_room(*found.shapes) == {"short of nvidia.com/gpu": 1, "cordoned": 1}
    assert [(shape.group, room) for shape, room in found.lacking_room()] == [("gpu", 3)]
    assert found.complete


def test_like_groups_are_one_shape_and_narrowing_holds_to_their_count():
    found = candidates([kube_node(name) for name in "abcd"], worker_group("x"), worker_group("y"))
    assert [(shape.group, shape.count) for shape in found.shapes] == [("x+y", 2)]
    assert not found.overdrawn_by(["a/0", "d/0"])
    narrowed = found.narrowed_to(dict.fromkeys(["b/0", "c/0", "d/0"], 0))
    assert [host.node for host in narrowed.hosts] == ["b", "c"]
    assert not narrowed.complete


def test_a_group_with_few_nodes_is_not_crowded_out():
    nodes = [kube_node("a", labels={"fast": "yes"}), kube_node("b"), kube_node("c")]
    picky = worker_group("picky", pod={"nodeSelector": {"fast": "yes"}})
    assert not candidates(nodes, worker_group("any", replicas=2), picky).lacking_room()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(1, 32), st.sampled_from("xy")), min_size=1, max_size=6),
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 4), st.integers(1, 12)), min_size=1, max_size=3),
)
def test_all_candidates_fit_at_once_in_any_order_of_nodes(sizes, shapes):
    nodes = [kube_node(f"n{i}", rack, gpus=gpus, cpu=cpu) for i, (gpus, cpu, rack) in enumerate(sizes)]
    groups = [
        worker_group(f"g{i}", replicas=n, gpus=gpus, cpu=cpu) for i, (n, gpus, cpu) in enumerate(shapes)
    ]
    found = candidates(nodes, *groups)
    used = Counter()
    for host in found.hosts:
        used.update({(host.node, 0): host.gpus, (host.node, 1): host.cpu})
    assert all(amount <= sizes[int(node[1:])][resource] for (node, resource), amount in used.items())
    assert candidates(nodes[::-1], *groups) == found
