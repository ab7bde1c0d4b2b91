"""Label injection, with the real KubeRay, scheduler, kubelets and Ray."""

import json

import pytest

from e2e import faults, kube, kuberay
from e2e.cluster.layout import ON_SYSTEM_NODE, RACK_KEY, RACK_OF
from rlplacement.api import names
from rlplacement.webhook.flags import LABELS_VARIABLE
from tests.raylab import OBJECT_STORE_BYTES
from tests.unit.webhook.forms import forms
from tests.unit.webhook.pods import ray_pod

pytestmark = pytest.mark.usefixtures("webhook")

FORMS = forms(
    [
        "--address=forms-head-svc:6379",
        "--block",
        "--num-cpus=1",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        f"--dashboard-agent-listen-port={kuberay.AGENT_PORT}",
    ]
)
READ_NODES = """
    import json, ray
    ray.init()
    print(json.dumps({node["NodeManagerAddress"]: node["Labels"] for node in ray.nodes() if node["Alive"]}))
"""


def labels_of_node(node):
    labels = {"zone-id": "zone-1", "host-id": node, "ray.io/availability-zone": "zone-1"}
    if rack := RACK_OF.get(node):
        labels |= {"rack-id": f"zone-1__{rack}", "ray.io/gpu-domain": rack}
    return labels


def group_of(name, form):
    group = kuberay.worker_group(name, gpus=0, cpus=1, annotations=form.annotations)
    group["labels"] = form.group_labels
    container = kuberay.ray_container(group)
    container |= {"command": form.command, "args": form.args}
    container["env"] += [{"name": key, "value": value} for key, value in form.env.items()]
    return group


@pytest.fixture(scope="module")
def groups(webhook):
    """For each group, its pods, each with the labels that Ray reports for it."""
    workers = {name: group_of(name, form) for name, form in FORMS.items()}
    workers["prefix"]["template"]["spec"]["nodeName"] = "gpu-3"
    # The system node has no rack label.
    workers["nvl"] = kuberay.worker_group(
        "nvl", replicas=2, hosts=2, gpus=0, cpus=1, node_selector=ON_SYSTEM_NODE
    )
    workers["nvl"]["labels"] = {}
    with kube.temporary_namespace() as namespace:
        kube.apply(kuberay.ray_cluster("forms", *workers.values()), namespace=namespace)
        pods = kuberay.wait_for_pods("forms", namespace)
        in_ray = kuberay.run_driver("forms", namespace, READ_NODES)
    found = {}
    for pod in pods:
        labels = in_ray[pod["status"]["podIP"]]
        ours = {
            key: value for key, value in labels.items() if key not in (names.RAY_NODE_ID, "ray.io/node-group")
        }
        found.setdefault(pod["metadata"]["labels"][names.KUBERAY_GROUP], []).append((pod, ours))
    return found


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_command(groups, name):
    ((pod, labels),) = groups[name]
    labels.pop("replica-index", None)

    assert labels == labels_of_node(pod["spec"]["nodeName"]) | FORMS[name].expected
    container = pod["spec"]["containers"][0]
    rewritten = LABELS_VARIABLE in " ".join([*container["command"], *container.get("args", ())])
    assert rewritten == (FORMS[name].outcome == "flag")


def test_the_head(groups):
    ((_, labels),) = groups["headgroup"]
    assert labels == labels_of_node("system")


def test_each_multi_host_replica_on_unlabelled_nodes_is_a_rack(groups):
    found = sorted(
        (labels["rack-id"], labels["replica-index"], labels["host-index"]) for _, labels in groups["nvl"]
    )
    assert found == [("nvl-0", "0", "0"), ("nvl-0", "0", "1"), ("nvl-1", "1", "0"), ("nvl-1", "1", "1")]


def create_unscheduled(namespace, pod):
    """The test binds it. It never starts."""
    pod["spec"]["schedulerName"] = "none"
    pod["spec"]["containers"][0] |= {"image": "localhost/absent", "imagePullPolicy": "Never"}
    return kube.create(pod, namespace=namespace)[0]


def bind(pod, node, resource="pods/{}/binding"):
    """Bind a pod, and return the Ray labels in its annotation, if it has one."""
    name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": name, "uid": uid},
        "target": {"name": node},
    }
    path = f"/api/v1/namespaces/{namespace}/{resource.format(name)}"
    kube.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(binding))
    text = (
        kube.get("pod", name, namespace)["metadata"].get("annotations", {}).get(names.RAY_LABELS_ANNOTATION)
    )
    return text and dict(pair.split("=") for pair in text.split(","))


@pytest.mark.parametrize("resource", ["pods/{}/binding", "bindings"])
def test_both_ways_to_bind(module_namespace, resource):
    assert bind(create_unscheduled(module_namespace, ray_pod()), "gpu-1", resource) == labels_of_node("gpu-1")


def test_a_change_to_a_nodes_labels_is_followed(module_namespace):
    def rack():
        return bind(create_unscheduled(module_namespace, ray_pod()), "gpu-6")["rack-id"]

    with faults.node_labels(["gpu-6"], {RACK_KEY: "moved"}):
        kube.wait_until(lambda: rack() == "zone-1__moved", "the new rack", timeout=60)


def test_a_pod_bound_to_no_known_node_keeps_a_label_that_ray_takes(module_namespace):
    pod = create_unscheduled(module_namespace, ray_pod())
    assert bind(pod, "absent") == {names.TOPOLOGY_UNKNOWN: "true"}
    kube.delete("pod", pod["metadata"]["name"], module_namespace, force=True)


@pytest.mark.parametrize(
    "labels", [{"app": "celery"}, ray_pod(labels={names.INJECT: "false"})["metadata"]["labels"]]
)
def test_other_pods_and_those_that_opt_out_are_not_touched(module_namespace, labels):
    wanted = ray_pod()
    wanted["metadata"]["labels"] = labels
    pod = create_unscheduled(module_namespace, wanted)

    assert wanted["spec"]["containers"][0].items() <= pod["spec"]["containers"][0].items()
    assert bind(pod, "gpu-1") is None


def test_the_patch_that_lifts_the_gate_gives_the_slot_and_the_rank(module_namespace):
    pod = create_unscheduled(module_namespace, ray_pod(annotations={names.STEER: "absent"}))
    assert pod["spec"]["schedulingGates"] == [{"name": names.STEERING_GATE}]

    annotations = {names.SLOT_ANNOTATION: "gpu-0-1", names.NODE_RANK_ANNOTATION: "2"}
    lift = {"metadata": {"annotations": annotations}, "spec": {"schedulingGates": None}}
    kube.patch("pod", pod["metadata"]["name"], lift, module_namespace)

    assert bind(pod, "gpu-2") == labels_of_node("gpu-2") | {"slot-id": "gpu-0-1", "node-rank": "2"}
