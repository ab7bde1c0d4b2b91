"""What the API server lets the operator's service accounts do. Their writes here are dry runs."""

import json

import pytest

from e2e import install, kube, kuberay, placements
from e2e.cluster.programs import CommandFailed
from rlplacement.api import names

GATE = {"name": names.STEERING_GATE}
OTHER_GATE = {"name": "example.com/other"}
GROUP = "/spec/workerGroupSpecs/0"
UID = "11111111-2222-3333-4444-555555555555"


def act_as(part, namespace, *arguments, stdin=None):
    account = f"--as=system:serviceaccount:{install.NAMESPACE}:{install.RELEASE}-{part}"
    return kube.kubectl(*arguments, account, namespace=namespace, stdin=stdin)


def refusal(part, namespace, *arguments, stdin=None):
    """Why one of our policies refuses the write, or None if it is allowed. Any other failure is raised."""
    try:
        act_as(part, namespace, *arguments, "--dry-run=server", stdin=stdin)
    except CommandFailed as error:
        _, denied, why = str(error).partition("denied request: ")
        if not denied or "resulted in error" in why:
            raise
        return why.strip()
    return None


def patch(kind, name, *changes):
    """Each change is a path and its new value. None removes the field."""
    operations = [
        {"op": "remove", "path": path} if value is None else {"op": "add", "path": path, "value": value}
        for path, value in changes
    ]
    return "patch", kind, name, "--type=json", "-p", json.dumps(operations)


def annotation(key):
    return "/metadata/annotations/" + key.replace("/", "~1")


def pod(name, *gates, node_type=None, annotations=None):
    """It is gated, and so never starts."""
    labels = {names.KUBERAY_NODE_TYPE: node_type} if node_type else {}
    metadata = {"name": name, "labels": labels, "annotations": {"a": "b", **(annotations or {})}}
    spec = {"schedulingGates": list(gates), "containers": [{"name": "main", "image": "absent"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def owned(body, kind, name):
    owner = {"apiVersion": "ray.io/v1", "kind": kind, "name": name, "uid": UID, "controller": True}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}}


def plan(name):
    spec = {"format": 1, "data": "x"}
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.PLAN_KIND,
        "metadata": {"name": name},
        "spec": spec,
    }


def placement(name, cluster="absent", **labels):
    body = placements.placement(name, cluster, placements.component("train"), scale={"component": "train"})
    body["metadata"] |= {"labels": labels, "finalizers": []}
    return body


@pytest.fixture(scope="module")
def ns(operator, module_namespace):
    sized = kuberay.worker_group("sized", replicas=0, annotations={names.SIZED_BY: "absent"})
    cluster = kuberay.ray_cluster("ray", sized, kuberay.worker_group("fixed"))
    cluster["spec"]["suspend"] = True
    steered = {names.STEER: "job"}
    kube.apply(
        cluster,
        placement("job"),
        plan("another"),
        pod("steered", GATE, OTHER_GATE, node_type="worker", annotations=steered),
        pod("head", OTHER_GATE, node_type="head", annotations=steered),
        pod("unsteered", OTHER_GATE, node_type="worker"),
        pod("foreign", OTHER_GATE),
        namespace=module_namespace,
    )
    kube.wait_for_condition("rlp", "job", module_namespace, status="False")
    return module_namespace


LIFT = ("/spec/schedulingGates/0", None)
IMAGE = ("/spec/containers/0/image", "other")
CONTROLLER_WRITES = {
    "lift our gate": (patch("pod", "steered", LIFT, (annotation(names.SLOT_ANNOTATION), "gpu-0-0")), None),
    "lift another gate": (patch("pod", "steered", ("/spec/schedulingGates", None)), "only lift its own"),
    "lift a foreign pod's gate": (patch("pod", "foreign", LIFT), "only lift its own"),
    "change a foreign pod's image": (patch("pod", "foreign", IMAGE), "only lift its own"),
    "change an image at the gate": (patch("pod", "steered", LIFT, IMAGE), "only lift its own"),
    "label a pod": (patch("pod", "steered", LIFT, ("/metadata/labels/a", "b")), "only lift its own"),
    "remove an annotation": (patch("pod", "steered", LIFT, (annotation("a"), None)), "only lift its own"),
    "delete a steered worker": (("delete", "pod", "steered"), None),
    "delete a head": (("delete", "pod", "head"), "only delete Ray workers"),
    "delete an unsteered worker": (("delete", "pod", "unsteered"), "only delete Ray workers"),
    "delete a foreign pod": (("delete", "pod", "foreign"), "only delete Ray workers"),
    "size a group": (
        patch(
            "raycluster",
            "ray",
            (f"{GROUP}/replicas", 2),
            (f"{GROUP}/minReplicas", 1),
            (f"{GROUP}/scaleStrategy", {"workersToDelete": ["a"]}),
            (annotation(names.SIZED_ANNOTATION), "{}"),
        ),
        None,
    ),
    "size a fixed group": (
        patch("raycluster", "ray", ("/spec/workerGroupSpecs/1/replicas", 2)),
        "have sized-by",
    ),
    "raise maxReplicas": (patch("raycluster", "ray", (f"{GROUP}/maxReplicas", 99)), "only change replicas"),
    "change a template": (
        patch("raycluster", "ray", (f"{GROUP}/template{IMAGE[0]}", "x")),
        "only change replicas",
    ),
    "remove a group": (patch("raycluster", "ray", (GROUP, None)), "remove or rename"),
    "change the head": (
        patch("raycluster", "ray", (f"/spec/headGroupSpec/template{IMAGE[0]}", "x")),
        "only change worker groups",
    ),
    "turn tokens off": (patch("raycluster", "ray", ("/spec/authOptions", None)), "only change worker groups"),
    "annotate a cluster": (patch("raycluster", "ray", (annotation("a"), "b")), "only change worker groups"),
    "fill in the scale": (patch("rlp", "job", ("/spec/scale/replicas", 2)), None),
    "remove our finalizer": (patch("rlp", "job", ("/metadata/finalizers", [])), None),
    "add another finalizer": (patch("rlp", "job", ("/metadata/finalizers/0", "a.io/b")), "own finalizer"),
    "claim a placement": (
        patch("rlp", "job", ("/metadata/labels", {names.FROM_ANNOTATION_LABEL: "true"})),
        "own finalizer",
    ),
    "edit a user's spec": (
        patch("rlp", "job", ("/spec/components/0/workers", 2)),
        "only change scale.replicas",
    ),
    "delete a user's placement": (("delete", "rlp", "job"), "that annotations ask for"),
}
FROM_ANNOTATION = {names.FROM_ANNOTATION_LABEL: "true"}
CREATIONS = {
    "an annotation's placement": (
        "controller",
        owned(placement("a", "a", **FROM_ANNOTATION), "RayCluster", "a"),
        None,
    ),
    "one for another cluster": (
        "controller",
        owned(placement("a", "b", **FROM_ANNOTATION), "RayCluster", "a"),
        "about its owner",
    ),
    "any other placement": ("controller", placement("a"), "that annotations ask for"),
    "a cluster's notices": ("webhook", owned(plan(names.notice_table_name(UID)), "RayCluster", "a"), None),
    "notices with no owner": ("webhook", plan(names.notice_table_name(UID)), "only write the notices"),
    "a cluster's slots": (
        "webhook",
        owned(plan(names.slot_table_name(UID)), "RayCluster", "a"),
        "only write the notices",
    ),
}


def assert_verdict(found, expected):
    assert found is None if expected is None else expected in (found or "allowed")


@pytest.mark.parametrize("write", CONTROLLER_WRITES)
def test_the_controller_changes_only_what_it_needs_to(ns, write):
    arguments, expected = CONTROLLER_WRITES[write]
    assert_verdict(refusal("controller", ns, *arguments), expected)


@pytest.mark.parametrize("creation", CREATIONS)
def test_only_the_objects_that_are_needed_can_be_created(ns, creation):
    part, body, expected = CREATIONS[creation]
    assert_verdict(
        refusal(part, ns, "create", "--validate=false", "-f", "-", stdin=json.dumps(body)), expected
    )


def test_the_controller_evicts_only_pods_that_are_named_like_workers(ns):
    def verdict(name):
        body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"--raw=/api/v1/namespaces/{ns}/pods/{name}/eviction?dryRun=All"
        with pytest.raises(CommandFailed) as failure:
            act_as("controller", None, "create", path, "-f-", stdin=body)
        return str(failure.value)

    assert "only evict Ray workers" in verdict("foreign")
    assert "NotFound" in verdict("absent-worker-x")


def test_the_webhook_cannot_overwrite_a_plan(ns):
    body = json.dumps(kube.get("rlplan", "another", ns) | {"spec": {"format": 1, "data": "y"}})
    assert_verdict(refusal("webhook", ns, "replace", "-f", "-", stdin=body), "only write the notices")


@pytest.mark.parametrize("kind", ["mutatingwebhookconfiguration", "validatingwebhookconfiguration"])
def test_the_webhook_changes_only_the_authority_in_its_configurations(ns, kind):
    def verdict(path, value):
        return refusal(
            "webhook", None, *patch(kind, f"{install.RELEASE}-webhook", (f"/webhooks/0/{path}", value))
        )

    assert verdict("clientConfig/caBundle", "eA==") is None
    assert_verdict(verdict("objectSelector", {"matchLabels": {"a": "b"}}), "only change caBundle")
    assert_verdict(verdict("clientConfig/service/name", "other"), "only change caBundle")


def test_the_controller_takes_no_other_lease(ns):
    body = json.dumps(
        {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "other"}}
    )
    assert_verdict(refusal("controller", install.NAMESPACE, "create", "-f", "-", stdin=body), "its own Lease")


def test_the_policies_judge_nobody_else(ns):
    assert "patched" in kube.kubectl(*patch("pod", "foreign", IMAGE), "--dry-run=server", namespace=ns)


@pytest.mark.parametrize("namespace", ["kube-system", "default", install.NAMESPACE])
def test_the_controller_reads_no_secret_where_nobody_has_granted_it(ns, namespace):
    with pytest.raises(CommandFailed, match="Forbidden"):
        act_as("controller", namespace, "get", "secret", f"{install.RELEASE}-webhook")


def test_a_grant_lets_it_read_secrets_by_name_only(ns):
    kube.kubectl("create", "secret", "generic", "token", namespace=ns)
    assert "token" in act_as("controller", ns, "get", "secret", "token")
    with pytest.raises(CommandFailed, match="Forbidden"):
        act_as("controller", ns, "get", "secrets")
