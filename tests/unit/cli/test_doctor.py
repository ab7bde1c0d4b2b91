import pytest

from rlplacement.api.names import (
    INJECT,
    KUBERAY_GROUP,
    KUBERAY_HOST_INDEX,
    KUBERAY_REPLICA_INDEX,
    LEADER_VERSION_ANNOTATION,
    RAY_LABELS_ANNOTATION,
)
from tests.command_line import kube_node, kube_pod, placement, ray_cluster, run, run_json

OURS = "get deployments --all-namespaces --selector=app.kubernetes.io/name=rlplacement"
KUBERAY = "get deployments --all-namespaces --selector=app.kubernetes.io/name=kuberay-operator"
RBAC = "get clusterroles,clusterrolebindings,roles,rolebindings --all-namespaces"
CONTROLLER = {"kind": "ServiceAccount", "name": "controller", "namespace": "ops"}


def deployment(part, *, ready=1, replicas=1, **container):
    labels = {"app.kubernetes.io/component": part, "app.kubernetes.io/version": "1.2.0"}
    return {
        "metadata": {"name": part, "namespace": "ops", "labels": labels},
        "spec": {
            "replicas": replicas,
            "template": {"spec": {"containers": [container], "serviceAccountName": part}},
        },
        "status": {"readyReplicas": ready} if ready else {},
    }


def lease(holder, noted=None, namespace="ops"):
    metadata = {"namespace": namespace, "annotations": noted and {LEADER_VERSION_ANNOTATION: noted}}
    return {"metadata": metadata, "spec": {"holderIdentity": holder}}


def kuberay(tag, *arguments):
    return [deployment("kuberay-operator", image=f"example.com:5000/kuberay/operator:{tag}", args=arguments)]


def ray_pod(annotations):
    pod = kube_pod("w", "a", labels={"ray.io/cluster": "ray", "ray.io/node-type": "worker"})
    pod["metadata"]["annotations"] = annotations
    return pod


def with_image(image, **spec):
    cluster = ray_cluster()
    cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] = image
    cluster["spec"] |= spec
    return [cluster]


def grant(namespace=None, *, kind="ClusterRole", subject=CONTROLLER, **rule):
    """A role that reads Secrets, and its binding in a namespace or in the whole cluster."""
    rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"], **rule}
    metadata = {"name": "r", **({"namespace": namespace} if namespace else {})}
    return [
        {"kind": kind, "metadata": metadata if kind == "Role" else {"name": "r"}, "rules": [rule]},
        {
            "kind": "RoleBinding" if namespace else "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": {"kind": kind, "name": "r"},
            "subjects": [subject],
        },
    ]


@pytest.fixture
def healthy(answers):
    answers |= {
        "--raw=/apis": {"groups": [{"name": "ray.io"}, {"name": "rlplacement.io"}]},
        OURS: [deployment("controller"), deployment("webhook")],
        KUBERAY: kuberay("v1.6.0"),
        "create --dry-run=server": ray_pod({RAY_LABELS_ANNOTATION: "x=y"}),
        "get nodes": [kube_node("a"), kube_node("system", None, gpus=0)],
        "get pods": [ray_pod({RAY_LABELS_ANNOTATION: "rack-id=r0,host-id=a"}), ray_pod({INJECT: "false"})],
        "get rayclusters": [ray_cluster()],
        "get leases": [lease("b", "b=1.0.0", "elsewhere"), lease("a", "a=1.2.0")],
    }
    return answers


def test_a_healthy_cluster(healthy):
    found = run_json("doctor")
    assert found["healthy"]
    assert {check["result"] for check in found["checks"]} == {"ok"}
    assert found["checks"][0].keys() == {"check", "result", "detail", "remedy"}


def finding(check):
    return next(each for each in run_json("doctor")["checks"] if each["check"] == check)


def zone(name):
    return {"rack": None, "labels": {"topology.kubernetes.io/zone": name}}


@pytest.mark.parametrize(
    ("nodes", "rack_ids", "flag", "result"),
    [
        ([zone("z1"), zone("z2")], ["gpu-0", "gpu-0"], "", "warning"),
        ([{"rack": "r0"}, {"rack": "r1"}], ["gpu-0", "gpu-0"], "", "warning"),
        ([{"rack": "r0"}, {"rack": "r1"}], ["r0", "r1"], "--labels=rack-id=$REPLICA_INDEX", "warning"),
        ([{"rack": "r0"}, {"rack": "r1"}], ["r0", "r1"], "", "ok"),
        ([{"rack": "r0"}, {"rack": None}], ["r0", "r0"], "", "ok"),
        ([zone("z1"), zone("z1")], ["gpu-0", "gpu-0"], "", "ok"),
    ],
    ids=["two zones", "labelled later", "the user's own", "says two", "a vanished label", "may be one"],
)
def test_a_replica_that_spans_racks_under_one_rack_id(healthy, nodes, rack_ids, flag, result):
    healthy["get nodes"] = [kube_node(f"n{index}", **fields) for index, fields in enumerate(nodes)]
    healthy["get pods"] = pods = [ray_pod({RAY_LABELS_ANNOTATION: f"rack-id={each}"}) for each in rack_ids]
    for index, pod in enumerate(pods):
        replica = {KUBERAY_GROUP: "gpu", KUBERAY_REPLICA_INDEX: "0", KUBERAY_HOST_INDEX: str(index)}
        pod["metadata"]["labels"] |= replica
        pod["spec"] = {"nodeName": f"n{index}", "containers": [{"args": [f"ray start {flag}"]}]}
    found = finding("replica-racks")
    assert (found["result"], "default/ray/gpu-0" in found["detail"]) == (result, result == "warning")


ELSEWHERE = {"name": "RLPLACEMENT_NAMESPACES", "value": '["other"]'}


@pytest.mark.parametrize(
    ("change", "check", "result", "words"),
    [
        ({"--raw=/apis": {"groups": [{"name": "ray.io"}]}}, "controller", "failed", "helm upgrade --install"),
        (
            {OURS: [deployment("controller", ready=0), deployment("webhook")]},
            "controller",
            "failed",
            "0 of 1",
        ),
        ({OURS: [deployment("controller")]}, "webhook", "failed", "no webhook Deployment"),
        (
            {OURS: [deployment("controller"), deployment("webhook", replicas=2)]},
            "webhook",
            "warning",
            "1 of 2",
        ),
        (
            {OURS: [deployment("controller", env=[ELSEWHERE]), deployment("webhook")]},
            "webhook",
            "failed",
            "scope",
        ),
        ({"create --dry-run=server": ray_pod({})}, "webhook", "failed", "caBundle"),
        ({"create --dry-run=server": "forbidden"}, "webhook", "unknown", "forbidden"),
        ({RBAC: "forbidden"}, "secrets", "unknown", "forbidden"),
        ({RBAC: grant()}, "secrets", "warning", "remove the binding"),
        ({"get leases": [lease("a", "a=1.1.0")]}, "version", "warning", "running image is at 1.1.0"),
        ({"get leases": [lease("a")]}, "version", "warning", "running image is older"),
        ({"get leases": [lease("b", "a=1.2.0")]}, "version", "warning", "running image is older"),
        ({"get leases": [lease("", "a=1.2.0")]}, "version", "unknown", "no controller leads"),
        (
            {"--raw=/apis": {"groups": [{"name": "rlplacement.io"}]}},
            "kuberay",
            "failed",
            "install KubeRay 1.5",
        ),
        (
            {KUBERAY: kuberay("v1.4.2", "--feature-gates=RayMultiHostIndexing=true")},
            "kuberay",
            "failed",
            "at 1.4",
        ),
        (
            {KUBERAY: kuberay("nightly", "--feature-gates=RayMultiHostIndexing=true")},
            "kuberay",
            "unknown",
            "nightly",
        ),
        ({KUBERAY: kuberay("v1.5.1")}, "feature-gate", "warning", "RayMultiHostIndexing=true"),
        (
            {KUBERAY: kuberay("v1.7.0", "--feature-gates=RayMultiHostIndexing=false")},
            "feature-gate",
            "warning",
            "off",
        ),
        (
            {"get rayclusters": with_image("rayproject/ray:2.9.0-gpu", rayVersion="2.50.0")},
            "ray",
            "failed",
            "2.9",
        ),
        (
            {"get rayclusters": with_image("team/trainer:3.0", rayVersion="2.46.0")},
            "ray",
            "failed",
            "2.49 or later",
        ),
        ({"get rayclusters": with_image("team/trainer:1.0")}, "ray", "unknown", "rayVersion"),
        ({"get nodes": [kube_node("a"), kube_node("b", None)]}, "node-labels", "warning", "1 GPU node: b"),
        ({"get pods": [ray_pod({})]}, "pod-labels", "warning", "default/w"),
        (
            {"get pods": [ray_pod({RAY_LABELS_ANNOTATION: "replica-index=0"})]},
            "pod-labels",
            "warning",
            "delete",
        ),
        ({"get rlplacements": [placement()]}, "placements", "warning", "rlplacement status"),
    ],
)
def test_each_fault_is_found_by_its_check_alone(healthy, change, check, result, words):
    healthy |= change
    code = int(result == "failed")
    checks = run_json("doctor", code=code)["checks"]
    assert [(each["check"], each["result"]) for each in checks if each["result"] != "ok"] == [(check, result)]
    text = run("doctor", code=code).stdout
    assert words in text
    assert ("To mend:" in text) == (result != "unknown")


def test_without_the_deployments_neither_the_controller_nor_its_account_is_known(healthy):
    healthy[OURS] = "forbidden"
    found = [tuple(each.values()) for each in run_json("doctor")["checks"] if each["result"] != "ok"]
    assert found == [(check, "unknown", "forbidden", "") for check in ("controller", "version", "secrets")]


EVERYWHERE = "any Secret in every namespace, kube-system included"


@pytest.mark.parametrize(
    ("objects", "result", "readable"),
    [
        (grant(), "warning", EVERYWHERE),
        (grant(apiGroups=["*"], resources=["*"], verbs=["*"]), "warning", EVERYWHERE),
        (grant(verbs=["list"]), "warning", EVERYWHERE),
        (grant(subject={"kind": "Group", "name": "system:serviceaccounts:ops"}), "warning", EVERYWHERE),
        (
            grant(subject={"kind": "User", "name": "system:serviceaccount:ops:controller"}),
            "warning",
            EVERYWHERE,
        ),
        (grant("kube-system"), "warning", "any Secret in kube-system"),
        (
            grant("b") + grant("a", kind="Role", resourceNames=["t"]),
            "ok",
            "the Secrets named t in a; any Secret in b",
        ),
        (grant("ops", subject={"kind": "ServiceAccount", "name": "controller"}), "ok", "any Secret in ops"),
        (grant(subject=CONTROLLER | {"namespace": "other"}), "ok", "no Secret"),
        (grant(verbs=["create"]), "ok", "no Secret"),
        (grant(apiGroups=["example.com"]), "ok", "no Secret"),
        (grant()[1:], "ok", "no Secret"),
    ],
)
def test_the_readable_secrets_come_from_the_roles_and_bindings(healthy, objects, result, readable):
    healthy[RBAC] = objects
    (found,) = (each for each in run_json("doctor")["checks"] if each["check"] == "secrets")
    assert (found["result"], found["detail"]) == (result, f"the controller may read {readable}")


def test_no_cluster_is_an_error_and_not_a_list_of_findings(answers):
    answers["--raw=/apis"] = "connection refused"
    assert "connection refused" in run("doctor", code=2).stderr
