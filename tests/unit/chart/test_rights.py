"""What each ServiceAccount may do, worked out from the rendered roles and bindings."""

from itertools import product

import pytest

WRITES = {"create", "update", "patch", "delete"}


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


def test_the_webhook_writes_only_its_own_secret_and_configurations(render):
    assert {right for right in rights(render(), "webhook") if right[2] in WRITES} == {
        ("ops", "secrets", "update", "rlplacement-webhook"),
        ("*", "mutatingwebhookconfigurations", "patch", "rlplacement-webhook"),
        ("*", "validatingwebhookconfigurations", "patch", "rlplacement-webhook"),
    }


def test_with_cert_manager_the_webhook_only_reads_nodes_and_pods(render):
    found = rights(render({"webhook": {"certManager": {"enabled": True}}}), "webhook")
    assert {right[1] for right in found} == {"nodes", "pods"}
    assert not written(found)


def test_the_controller_writes_nothing_of_kuberays_and_never_binds_or_creates_a_pod(render):
    found = rights(render(), "controller")
    assert {resource for resource in written(found) if not resource.startswith("rl")} == {
        "pods",
        "events",
        "leases",
    }
    assert {verb for _, resource, verb, _ in found if resource == "pods"} & WRITES == {"patch", "delete"}
    assert not any("*" in (resource, verb) for _, resource, verb, _ in found)


@pytest.mark.parametrize("part", ["controller", "uninstall"])
def test_without_steering_no_pod_can_be_written(render, part):
    assert "pods" in written(rights(render(), part))
    assert "pods" not in written(rights(render({"steering": {"enabled": False}}), part))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [({}, {("get", "*")}), ({"secretNames": ["ray"]}, {("get", "ray")}), ({"enabled": False}, set())],
)
def test_secrets_are_read_by_name_only(render, tokens, expected):
    found = rights(render({"rayTokens": tokens}), "controller")
    assert {(verb, name) for _, resource, verb, name in found if resource == "secrets"} == expected


def test_a_namespace_scope_leaves_only_reading_across_the_cluster(render):
    found = rights(render({"namespaces": ["a", "b"]}), "controller")
    everywhere = {right for right in found if right[0] == "*"}
    assert {right[1] for right in everywhere} == {"nodes", "pods"}
    assert not written(everywhere)
    assert {namespace for namespace, resource, *_ in found if resource == "secrets"} == {"a", "b"}


def test_users_cannot_write_plans_or_status(render):
    rules = render()["ClusterRole", "rlplacement-edit", None]["rules"]
    assert [rule["resources"] for rule in rules] == [["rlplacements"]]
