import copy

import jsonpatch
import pytest

from rlplacement.api import names
from rlplacement.topology.levels import DEFAULT_LEVELS, Level, label_value
from rlplacement.webhook.labels import Node, ray_labels
from rlplacement.webhook.mutations import awaits_labels, mutate_binding, mutate_pod
from tests.unit.webhook.pods import (
    NODE,
    NODE_LABELS,
    admitted,
    annotated,
    bound,
    pod_running,
    process_of,
    ray_pod,
    verdict_on,
)

GATE = {"name": names.STEERING_GATE}
STEER = {names.STEER: "grpo"}


def labels_on(pod):
    return dict(pair.split("=") for pair in process_of(pod)[1]["RLPLACEMENT_RAY_LABELS"].split(","))


def multi_host(replica, host):
    return ray_pod(labels={names.KUBERAY_REPLICA_INDEX: str(replica), names.KUBERAY_HOST_INDEX: str(host)})


@pytest.mark.parametrize(
    "labels",
    [
        None,
        {"app": "web"},
        {"ray.io/node-type": "worker"},
        {"ray.io/cluster": "a", "ray.io/node-type": "redis-cleanup"},
    ],
)
def test_other_pods_are_not_touched(labels):
    pod = ray_pod(annotations=STEER | {names.RAY_LABELS_ANNOTATION: "a=b"})
    pod["metadata"]["labels"] = labels

    assert verdict_on(pod)[:2] == ("ignored", ())
    assert not awaits_labels(pod["metadata"])


@pytest.mark.parametrize("where", ["labels", "annotations"])
def test_a_pod_can_opt_out(where):
    pod = ray_pod(**{where: {names.INJECT: "false"}})
    assert verdict_on(pod)[:2] == ("opted_out", [])
    assert bound(pod) == pod


def test_a_pod_that_was_created_without_us_is_not_claimed_to_be_labelled():
    assert not awaits_labels(ray_pod()["metadata"])


def test_the_input_is_not_changed():
    pod = ray_pod(annotations=STEER, schedulingGates=[{"name": "other"}])
    before = copy.deepcopy(pod)
    assert verdict_on(pod).patch
    assert pod == before


def test_a_pod_with_a_node_name_is_labelled_at_creation():
    assert labels_on(admitted(ray_pod(nodeName="gpu-1"), NODE)) == NODE_LABELS


def test_what_a_template_put_in_our_annotation_or_variable_is_replaced():
    pod = ray_pod(annotations={names.RAY_LABELS_ANNOTATION: "rack-id=stale"})
    pod["spec"]["containers"][0]["env"].append({"name": "RLPLACEMENT_RAY_LABELS", "value": ""})
    assert labels_on(admitted(pod)) == {names.TOPOLOGY_UNKNOWN: "true"}


def test_a_sidecar_in_front_is_left_alone():
    pod = ray_pod()
    sidecar = {"name": "proxy", "args": ["run"]}
    pod["spec"]["containers"].insert(0, sidecar)
    mutated = bound(admitted(pod))

    assert mutated["spec"]["containers"][0] == sidecar
    assert labels_on(mutated) == NODE_LABELS


def test_a_binding_keeps_its_own_annotations():
    binding = {"metadata": {"annotations": {"scheduler": "kai"}}}
    patch = mutate_binding(binding, admitted(ray_pod())["metadata"], NODE, DEFAULT_LEVELS).patch
    annotations = jsonpatch.apply_patch(binding, patch)["metadata"]["annotations"]
    assert annotations.keys() == {"scheduler", names.RAY_LABELS_ANNOTATION, names.OVERRIDE_LABELS_ANNOTATION}


def test_a_multi_host_replica_is_a_rack_only_on_nodes_known_to_have_none():
    pod = admitted(multi_host(replica=1, host=0))
    indices = {"replica-index": "1", "host-index": "0"}

    assert labels_on(bound(pod, Node("n", {}))) == {"rack-id": "gpu-1", "host-id": "n"} | indices
    assert labels_on(bound(pod)) == NODE_LABELS | indices
    assert labels_on(pod) == {names.TOPOLOGY_UNKNOWN: "true"} | indices


def test_levels_follow_the_installation_and_long_names_are_shortened():
    node = Node("n" * 100, {"example.com/row": "7", "example.com/aisle": ""})
    levels = [Level("aisle", ("example.com/aisle",)), Level("row", ("example.com/row",))]
    assert ray_labels({}, node, levels) == {"row-id": "7", "host-id": label_value("n" * 100)}


@pytest.mark.parametrize("where", ["labels", "annotations"])
@pytest.mark.parametrize("key", [names.STEER, names.REPLICA_WITHIN])
def test_a_worker_that_asks_is_gated_beside_other_gates(where, key):
    pod = admitted(ray_pod(schedulingGates=[{"name": "kueue"}], **{where: {key: "rack"}}))

    assert pod["spec"]["schedulingGates"] == [{"name": "kueue"}, GATE]
    assert not verdict_on(pod).patch


@pytest.mark.parametrize(
    "pod",
    [
        ray_pod(),
        ray_pod(annotations={names.STEER: ""}),
        ray_pod(annotations=STEER, node_type="head"),
        ray_pod(annotations=STEER, nodeName="gpu-1"),
    ],
)
def test_no_other_pod_is_gated(pod):
    assert "schedulingGates" not in admitted(pod)["spec"]


def test_with_steering_off_a_pod_is_warned_and_not_gated():
    pod = ray_pod(annotations=STEER)
    assert "schedulingGates" not in admitted(pod, steering=False)["spec"]
    assert "steering is turned off" in verdict_on(pod, steering=False).warnings[0]


def test_opting_out_of_labels_does_not_opt_out_of_steering():
    assert admitted(ray_pod(annotations=STEER | {names.INJECT: "false"}))["spec"]["schedulingGates"] == [GATE]


def test_the_slot_and_the_rank_reach_ray_and_the_variable():
    pod = admitted(ray_pod(annotations=STEER | {names.NODE_RANK_VARIABLE: "RLINF_NODE_RANK"}))
    assert not verdict_on(pod).patch
    pod = bound(annotated(pod, {names.SLOT_ANNOTATION: "gpu-0-3", names.NODE_RANK_ANNOTATION: "4"}))

    assert labels_on(pod) == NODE_LABELS | {"slot-id": "gpu-0-3", "node-rank": "4"}
    assert process_of(pod)[1]["RLINF_NODE_RANK"] == "4"


@pytest.mark.parametrize("key", [names.STEER, names.REPLICA_WITHIN])
def test_a_steered_head_has_rank_zero(key):
    asks = {key: "rack", names.NODE_RANK_VARIABLE: "RLINF_NODE_RANK"}
    pod = admitted(ray_pod(node_type="head", annotations=asks))

    assert not verdict_on(pod).patch
    assert labels_on(bound(pod)) == NODE_LABELS | {"node-rank": "0"}
    assert process_of(pod)[1]["RLINF_NODE_RANK"] == "0"


@pytest.mark.parametrize("asks", [STEER, {}])
def test_a_slot_from_the_template_is_not_believed(asks):
    pod = ray_pod(annotations=asks | {names.SLOT_ANNOTATION: "a", names.NODE_RANK_ANNOTATION: "1"})
    assert labels_on(bound(admitted(pod))) == NODE_LABELS


@pytest.mark.parametrize("name", ["1A", "A=B", "A B", "RLPLACEMENT_RAY_LABELS"])
def test_a_bad_variable_name_is_a_warning_and_not_an_invalid_pod(name):
    pod = ray_pod(annotations={names.NODE_RANK_VARIABLE: name})

    assert names.NODE_RANK_VARIABLE in verdict_on(pod).warnings[0]
    assert admitted(pod)["spec"] == admitted(ray_pod())["spec"]


@pytest.mark.parametrize(
    "pod",
    [
        pod_running("bash", "-c", "ray start --labels=a=1;" + "a;" * 5000),
        pod_running("ray", "start", "--labels=a=1", *[""] * 10_000),
        pod_running(
            "bash",
            "-c",
            "$KUBERAY_GEN_RAY_START_CMD --labels=a=1",
            group_labels={f"k{n}": "v" for n in range(2000)},
        ),
        pod_running("bash", "-c", "$KUBERAY_GEN_RAY_START_CMD --labels=a=1;" * 17),
    ],
    ids=["script", "arguments", "generated", "starts"],
)
def test_a_command_that_is_costly_to_rewrite_gets_its_labels_by_the_override(pod):
    assert verdict_on(pod).outcome == "override"
    assert admitted(pod)["spec"]["containers"][0]["command"] == pod["spec"]["containers"][0]["command"]


def test_our_annotations_never_take_a_pod_over_the_api_servers_limit():
    levels = [Level(letter * 32, (letter,)) for letter in "abcdefg"]
    node = Node(
        "n" * 253,
        dict.fromkeys([*"abcdefg", "topology.kubernetes.io/zone", "nvidia.com/gpu.clique"], "v" * 63),
    )
    outcomes = []
    for kib in range(250, 257):
        pod = multi_host(replica=1, host=0)
        pod["metadata"]["annotations"] = {"notes": "é" * (kib * 512 - 3)}
        pod["spec"]["containers"][0]["args"][0] += "".join(f" k{n}-id=1" for n in range(5000))
        verdict = mutate_pod(pod, node, levels, steering=True)
        annotations = jsonpatch.apply_patch(pod, list(verdict.patch))["metadata"]["annotations"]
        assert sum(len((key + text).encode()) for key, text in annotations.items()) <= 256 * 1024
        outcomes.append(verdict.outcome)
    assert outcomes == ["override"] * 3 + ["unlabelled"] * 4
