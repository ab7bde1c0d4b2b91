"""The placement in an annotation, with the real API server and KubeRay. No test here needs Ray to start."""

import json

import pytest

from e2e import install, kube, kuberay
from e2e.cluster.programs import CommandFailed
from e2e.placements import component, placement
from tests.command_line import carrying
from tests.unit.webhook.specs import ACCEPTED, BAD_ANNOTATIONS

ANNOTATION = "rlplacement.io/placement"
TRAIN, SCALED = component("train"), {"component": "rollout"}


@pytest.fixture(scope="module")
def namespace(operator, module_namespace):
    """The tests share it. A webhook that an upgrade adds is called once its authority has been published."""

    def refuses():
        try:
            dry_run(carrying(suspended("trial"), text=""), module_namespace)
        except CommandFailed as error:
            return "is empty" in str(error)

    kube.wait_until(refuses, "the webhook to be called")
    return module_namespace


def suspended(name):
    cluster = kuberay.ray_cluster(name)
    cluster["spec"]["suspend"] = True
    return cluster


def dry_run(manifest, namespace):
    kube.kubectl("create", "--dry-run=server", "-f", "-", namespace=namespace, stdin=json.dumps(manifest))


def wait_for_spec(name, namespace, check=bool):
    def reached():
        found = kube.get("rlp", name, namespace)
        return found if found and check(found["spec"]) else None

    return kube.wait_until(reached, f"the spec of {name}", timeout=60, interval=0.2)


def reasons(name, namespace):
    return [
        each["reason"] for each in kube.items("events", namespace) if each["involvedObject"]["name"] == name
    ]


def test_a_ray_job_with_a_generated_name_has_one_placement_until_it_is_deleted(namespace):
    job = kuberay.ray_job("", "true") | {"metadata": {"generateName": "grpo-"}}
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = {"no": "node"}
    (created,) = kube.create(carrying(job, TRAIN), namespace=namespace)
    name = created["metadata"]["name"]
    cluster = kube.wait_until(
        lambda: kube.get("rlp", name, namespace).get("status", {}).get("cluster"),
        "the placement to find the RayJob's cluster",
        retry=AttributeError,
    )
    assert ANNOTATION in kube.get("raycluster", cluster, namespace)["metadata"]["annotations"]
    assert kube.get("rlp", cluster, namespace) is None

    kube.delete("rayjob", name, namespace)
    kube.wait_until(lambda: not kube.get("rlp", name, namespace), "the placement to go")


def test_edits_are_followed_but_the_scale_is_left_to_whoever_scales_it(namespace):
    def apply(replicas, **spec):
        rollout = component("rollout", replicas=replicas)
        kube.apply(carrying(suspended("c"), TRAIN, rollout, scale=SCALED, **spec), namespace=namespace)
        return wait_for_spec("c", namespace, lambda stored: stored["components"][1]["replicas"] == replicas)

    assert apply(2, layout="Single")["spec"]["scale"]["replicas"] == 2
    spec = apply(3)["spec"]
    assert (spec["scale"]["replicas"], spec["layout"]) == (3, "PerReplica")

    kube.kubectl(
        "create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor", namespace=namespace
    )
    kube.kubectl("scale", "rlp/c", "--replicas=5", "--as=editor", namespace=namespace)
    edited = apply(4)
    assert (edited["spec"]["scale"]["replicas"], edited["metadata"]["generation"]) == (5, 4)

    kube.apply(suspended("c"), namespace=namespace)
    kube.wait_until(lambda: not kube.get("rlp", "c", namespace), "the placement to go")


def test_the_scale_of_a_written_placement_can_be_read_and_survives_an_apply(namespace):
    def apply(replicas):
        rollout = component("rollout", replicas=replicas)
        kube.apply(placement("written", "absent", rollout, scale=SCALED), namespace=namespace)

    for replicas in (2, 3):
        apply(replicas)
        wait_for_spec(
            "written", namespace, lambda spec, count=replicas: spec["scale"].get("replicas") == count
        )
    path = f"/apis/rlplacement.io/v1alpha1/namespaces/{namespace}/rlplacements/written/scale"
    assert json.loads(kube.kubectl("get", "--raw", path))["spec"]["replicas"] == 3


def test_kubectl_names_the_field(namespace):
    job = kuberay.ray_job("", "true") | {"metadata": {"generateName": "grpo-"}}
    for text, named in BAD_ANNOTATIONS.values():
        with pytest.raises(CommandFailed) as refusal:
            dry_run(carrying(job, text=text), namespace)
        assert 'The RayJob "grpo-' in str(refusal.value)
        assert f"is invalid: metadata.annotations[{ANNOTATION}]: {named}" in str(refusal.value)


def test_a_bad_annotation_that_slipped_in_changes_nothing_and_blocks_no_other_write(namespace):
    def skip_objects_with(selector):
        hooks = kube.get("validatingwebhookconfiguration", f"{install.RELEASE}-webhook")["webhooks"]
        index = [each["name"] for each in hooks].index("annotations.rlplacement.io")
        change = [{"op": "add", "path": f"/webhooks/{index}/objectSelector", "value": selector}]
        kube.patch("validatingwebhookconfiguration", f"{install.RELEASE}-webhook", change)

    def annotate(text):
        return kube.kubectl(
            "annotate", "--overwrite", "raycluster/slip", f"{ANNOTATION}={text}", namespace=namespace
        )

    kube.apply(carrying(suspended("slip"), TRAIN), namespace=namespace)
    before = wait_for_spec("slip", namespace)["spec"]
    with pytest.raises(CommandFailed, match="not valid YAML"):
        annotate("[")
    skip_objects_with({"matchLabels": {"no": "object"}})
    try:
        kube.wait_until(lambda: annotate("["), "the webhook to be skipped", interval=0.2)
    finally:
        skip_objects_with({})
    kube.wait_until(lambda: "InvalidPlacement" in reasons("slip", namespace), "the Event", interval=0.2)

    kube.kubectl("annotate", "raycluster/slip", "note=kept", namespace=namespace)
    assert kube.get("rlp", "slip", namespace)["spec"] == before


@pytest.mark.long
def test_every_accepted_spec_is_stored_and_then_left_alone(namespace):
    """The API server's defaults and its ways of writing numbers must not look like edits to undo."""
    specs = {f"spec-{index}": spec for index, spec in enumerate(ACCEPTED.values())}
    for name, spec in specs.items():
        text = json.dumps({key: value for key, value in spec.items() if key != "clusterRef"})
        kube.create(carrying(suspended(name), text=text), namespace=namespace)
    for name in specs:
        found = kube.wait_for_condition("rlp", name, namespace, status="False", reason="WaitingForCluster")
        assert found["metadata"]["generation"] == 1, name
