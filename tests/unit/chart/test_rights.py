"""What each ServiceAccount may do, worked out from the rendered roles and bindings."""

import shutil
from itertools import product

import pytest

from e2e.kube import GRANT_TOKENS
from rlplacement.cli.doctor.rbac import readable_secrets
from rlplacement.version import __version__
from tests.paths import ROOT
from tools.generate import CHART

WRITES = {"create", "update", "patch", "delete"}
# These are each part's own records, which it may write as it likes.
UNJUDGED = {
    "controller": {"events", "rlplacements/status", "rlplans"},
    "webhook": {"secrets"},
    "uninstall": set(),
}


def rights(objects, part):
    """Return a set of (namespace or "*", resource, verb, name or "*")."""
    account = {"kind": "ServiceAccount", "name": f"rlplacement-{part}", "namespace": "ops"}
    assert tuple(account.values()) in objects
    found = set()
    for (_, _, namespace), binding in objects.items():
        if account in binding.get("subjects", []):
            kind, name = binding["roleRef"]["kind"], binding["roleRef"]["name"]
            for rule in objects[kind, name, namespace if kind == "Role" else None]["rules"]:
                names = rule.get("resourceNames", ["*"])
                found |= set(product([namespace or "*"], rule["resources"], rule["verbs"], names))
    return found


def written(found):
    return {resource for _, resource, verb, _ in found if verb in WRITES}


def test_the_webhook_writes_only_notices_and_its_own_secret_and_configurations(render):
    assert {right for right in rights(render(), "webhook") if right[2] in WRITES} == {
        ("*", "rlplans", "create", "*"),
        ("*", "rlplans", "update", "*"),
        ("ops", "secrets", "update", "rlplacement-webhook"),
        ("*", "mutatingwebhookconfigurations", "patch", "rlplacement-webhook"),
        ("*", "validatingwebhookconfigurations", "patch", "rlplacement-webhook"),
    }


def test_with_cert_manager_and_no_holds_the_webhook_only_reads_nodes_and_pods(render):
    objects = render({"webhook": {"certManager": {"enabled": True}}, "evacuation": {"holdEvictions": False}})
    assert "pods/eviction" not in str(objects["ValidatingWebhookConfiguration", "rlplacement-webhook", None])
    found = rights(objects, "webhook")
    assert {right[1] for right in found} == {"nodes", "pods"}
    assert not written(found)


@pytest.mark.parametrize("values", [{"sizing": {"enabled": False}}, {"steering": {"enabled": False}}])
def test_only_sizing_lets_the_controller_patch_a_raycluster(render, values):
    assert ("*", "rayclusters", "patch", "*") in rights(render(), "controller")
    assert "rayclusters" not in written(rights(render(values), "controller"))


def test_the_controller_writes_nothing_else_of_kuberays_and_never_binds_or_creates_a_pod(render):
    found = rights(render({"sizing": {"enabled": False}}), "controller")
    assert {resource for resource in written(found) if not resource.startswith("rl")} == {
        "pods",
        "pods/eviction",
        "events",
        "leases",
    }
    assert {verb for _, resource, verb, _ in found if resource == "pods"} & WRITES == {"patch", "delete"}
    assert not any("*" in (resource, verb) for _, resource, verb, _ in found)


@pytest.mark.parametrize("part", ["controller", "uninstall"])
def test_without_steering_no_pod_can_be_written(render, part):
    assert "pods" in written(rights(render(), part))
    assert not {"pods", "pods/eviction"} & written(rights(render({"steering": {"enabled": False}}), part))


def test_without_annotated_placements_none_can_be_created_or_deleted_and_no_ray_object_is_checked(render):
    on, off = render(), render({"annotatedPlacements": {"enabled": False}})
    lost = rights(on, "controller") - rights(off, "controller")
    assert lost == {("*", "rlplacements", "create", "*"), ("*", "rlplacements", "delete", "*")}
    key = "ValidatingWebhookConfiguration", "rlplacement-webhook", None
    assert ["rayjobs" in str(objects[key]) for objects in (on, off)] == [True, False]


@pytest.fixture(scope="module")
def chart_with_notes(tmp_path_factory):
    """`helm template` prints no notes, so this copy of the chart puts them in a ConfigMap."""
    chart = shutil.copytree(CHART, tmp_path_factory.mktemp("notes") / "rlplacement")
    (chart / "templates/notes.yaml").write_text(
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: notes}, data: "
        '{text: {{ include (print .Template.BasePath "/NOTES.txt") . | toJson }}}}'
    )
    return chart


@pytest.mark.parametrize(
    ("served", "tokens", "expected", "notes"),
    [
        ([], {}, set(), "no Secret."),
        ([], {"secretNames": ["t"]}, {("*", "t")}, "the Secrets named t in every namespace"),
        ([], {"namespaces": ["a", "123"]}, {("a", "*"), ("123", "*")}, "any Secret in: a, 123."),
        (["a", "b"], {}, set(), "no Secret."),
        (["a"], {"secretNames": ["t"]}, {("a", "t")}, "the Secrets named t in: a."),
        (["a", "b"], {"namespaces": ["b"], "secretNames": ["t"]}, {("b", "t")}, "the Secrets named t in: b."),
        ([], {"namespaces": ["a"], "enabled": False}, set(), "no Secret"),
    ],
)
def test_the_notes_and_doctor_say_which_secrets_are_granted(
    render, chart_with_notes, served, tokens, expected, notes
):
    objects = render({"namespaces": served, "rayTokens": tokens}, chart=chart_with_notes)
    granted = {right for right in rights(objects, "controller") if right[1] == "secrets"}
    assert granted == {(namespace, "secrets", "get", name) for namespace, name in expected}
    assert f"The controller may read {notes}" in objects["ConfigMap", "notes", None]["data"]["text"]
    readable = readable_secrets(list(objects.values()), "ops", "rlplacement-controller")
    assert {(scope or "*", name or "*") for scope in readable for name in readable[scope]} == expected


def test_granting_secrets_by_namespace_changes_no_other_right_and_no_role_reference(render):
    before, after = render(), render({"rayTokens": {"namespaces": ["a"]}})
    assert rights(before, "controller") ^ rights(after, "controller") == {
        ("a", "secrets", "get", "*"),
    }
    # The API server refuses an upgrade that changes a binding's roleRef.
    assert all(after[key].get("roleRef") == each.get("roleRef") for key, each in before.items())


def test_a_namespace_scope_leaves_only_reading_across_the_cluster(render):
    found = rights(render({"namespaces": ["a", "b"]}), "controller")
    everywhere = {right for right in found if right[0] == "*"}
    devices = {"deviceclasses", "resourceslices", "resourceclaims", "resourceclaimtemplates"}
    assert {right[1] for right in everywhere} == {"nodes", "pods", *devices}
    assert not written(everywhere)
    assert {namespace for namespace, resource, *_ in found if resource == "rlplans"} == {"a", "b"}


def test_users_cannot_write_plans_or_status(render):
    rules = render()["ClusterRole", "rlplacement-edit", None]["rules"]
    assert [rule["resources"] for rule in rules] == [["rlplacements"], ["rlplacements/scale"]]


@pytest.mark.parametrize("page", ["docs/tasks/install.md", "examples/quickstart/README.md"])
def test_the_docs_give_the_grant_that_the_tests_run(page):
    assert " ".join(["kubectl", *GRANT_TOKENS]) in " ".join(
        (ROOT / page).read_text().replace("\\\n", "").split()
    )


@pytest.mark.parametrize("part", ["controller", "webhook", "uninstall"])
def test_a_policy_judges_each_write_that_could_do_harm(render, part):
    objects = render()
    judged = {
        resource
        for (kind, name, _), policy in objects.items()
        if kind == "ValidatingAdmissionPolicy" and name.startswith(f"rlplacement-{part}-")
        for rule in policy["spec"]["matchConstraints"]["resourceRules"]
        for resource in rule["resources"]
    }
    assert written(rights(objects, part)) - judged == UNJUDGED[part]
    assert "ValidatingAdmissionPolicy" not in str(render({"admissionPolicy": {"enabled": False}}))


@pytest.mark.parametrize(
    ("image", "is_pinned"),
    [
        ({}, False),
        ({"tag": __version__}, False),
        ({"tag": "0.0.1"}, True),
        ({"digest": "sha256:" + "0" * 64}, True),
    ],
)
def test_the_notes_say_when_the_image_does_not_follow_the_chart(render, chart_with_notes, image, is_pinned):
    notes = render({"image": image}, chart=chart_with_notes)["ConfigMap", "notes", None]["data"]["text"]
    assert ("The image is pinned" in notes) == is_pinned
