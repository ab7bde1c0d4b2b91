"""The API server and the command line accept the same specs."""

import asyncio
import json

import pytest

from e2e import install, kube
from e2e.cluster.programs import CommandFailed
from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import parse_spec
from rlplacement.planner import validate
from rlplacement.runtime.kube import PLACEMENTS, Kube, KubeError
from tests.unit.webhook.specs import ACCEPTED, REFUSED_BY_SCHEMA, REFUSED_BY_WEBHOOK, job, variations

pytestmark = pytest.mark.usefixtures("webhook")

# The webhook leaves its own namespace out, so only the schema and its rules apply there.
WITHOUT_WEBHOOK = install.NAMESPACE


def as_kubectl_sends(spec):
    """It writes 2.0 as 2."""
    return json.loads(
        json.dumps(spec), parse_float=lambda t: int(float(t)) if float(t) % 1 == 0 else float(t)
    )


def placement(spec, **metadata):
    metadata = {"name": "grpo", **metadata}
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": metadata,
        "spec": as_kubectl_sends(spec),
    }


def offline_refusal(spec):
    try:
        validate(parse_spec(spec), ("zone", "block", "rack"))
    except InvalidSpec as error:
        return str(error)
    return None


def refusals(specs, namespace):
    """For each name, the API server's refusal or None. Validation is strict, as kubectl's is."""

    async def ask(api, spec):
        params = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            await api.request("POST", PLACEMENTS.path(namespace), body=placement(spec), params=params)
        except KubeError as error:
            if error.status not in (400, 422):
                raise
            return str(error)
        return None

    async def ask_all():
        async with Kube() as api:
            return {name: await ask(api, spec) for name, spec in specs.items()}

    return asyncio.run(ask_all())


def test_good_specs_are_accepted(module_namespace):
    assert refusals(ACCEPTED, module_namespace) == dict.fromkeys(ACCEPTED)


def test_the_schema_alone_refuses_most_bad_specs():
    refused = refusals(REFUSED_BY_SCHEMA | REFUSED_BY_WEBHOOK, WITHOUT_WEBHOOK)
    assert {name for name, refusal in refused.items() if refusal} == REFUSED_BY_SCHEMA.keys()


def test_the_webhook_refuses_the_rest_in_the_words_of_the_command_line(module_namespace):
    for name, refusal in refusals(REFUSED_BY_WEBHOOK, module_namespace).items():
        assert offline_refusal(REFUSED_BY_WEBHOOK[name]) in (refusal or ""), name


def test_seeded_variations_get_the_same_verdict_from_both(module_namespace):
    specs = dict(enumerate(variations(800)))
    refused = refusals(specs, module_namespace)
    differing = [
        (spec, refused[seed] or offline_refusal(spec))
        for seed, spec in specs.items()
        if bool(refused[seed]) != bool(offline_refusal(spec))
    ]

    assert not differing, "\n".join(map(str, differing))
    assert 100 < sum(map(bool, refused.values())) < 700


def test_kubectl_names_the_field(module_namespace):
    with pytest.raises(
        CommandFailed, match=r'RLPlacement "grpo" is invalid: spec\.topology\.required: .*rack'
    ):
        kube.apply(placement(job(topology={"required": "rakc"})), namespace=module_namespace)


def test_the_cluster_cannot_be_changed_but_the_rest_can(module_namespace):
    kube.apply(placement(job(), name="edited"), namespace=module_namespace)
    same_cluster = {"name": "ray", "kind": "RayCluster"}
    kube.apply(
        placement(job(layout="Single", clusterRef=same_cluster), name="edited"), namespace=module_namespace
    )

    with pytest.raises(CommandFailed, match="clusterRef cannot be changed"):
        kube.patch("rlp", "edited", {"spec": {"clusterRef": {"name": "other"}}}, module_namespace)
    with pytest.raises(CommandFailed, match=r"spec\.topology\.required"):
        kube.patch("rlp", "edited", {"spec": {"topology": {"required": "row"}}}, module_namespace)


def test_a_stored_bad_spec_blocks_neither_metadata_nor_deletion(module_namespace):
    def skip_objects_with(selector):
        change = [{"op": "add", "path": "/webhooks/0/objectSelector", "value": selector}]
        kube.patch("validatingwebhookconfiguration", f"{install.RELEASE}-webhook", change)

    bad = job(topology={"required": "row"})
    stored = placement(bad, name="stale", labels={"unchecked": "yes"}, finalizers=["example.com/hold"])
    skip_objects_with({"matchExpressions": [{"key": "unchecked", "operator": "DoesNotExist"}]})
    try:
        kube.wait_until(lambda: kube.create(stored, namespace=module_namespace), "the webhook to be skipped")
    finally:
        skip_objects_with({})

    kube.kubectl("label", "rlp", "stale", "unchecked-", namespace=module_namespace)
    kube.kubectl("annotate", "rlp", "stale", "note=kept", namespace=module_namespace)
    kube.delete("rlp", "stale", module_namespace, wait=False)
    kube.patch("rlp", "stale", {"metadata": {"finalizers": None}}, module_namespace)
    assert kube.get("rlp", "stale", module_namespace) is None


def test_columns_and_explain():
    # No controller serves this namespace, so the status stays as it is written here.
    kube.apply(placement(job()), namespace=WITHOUT_WEBHOOK)
    ready = {"type": "Ready", "status": "True", "reason": "Reserved", "message": "all is well"}
    ready |= {"observedGeneration": 1, "lastTransitionTime": "2025-01-01T00:00:00Z"}
    plan = {"generation": 1, "revision": 1, "workers": 8, "gpus": 8, "groups": 1, "optimal": True}
    status = {"conditions": [ready], "plan": plan | {"domains": {"rack": 1, "host": 2}}}
    status |= {"replicas": 3, "wantedReplicas": 4}
    try:
        kube.patch("rlp", "grpo", {"status": status}, WITHOUT_WEBHOOK, subresource="status")
        heading, row = kube.kubectl("get", "rlp", "grpo", namespace=WITHOUT_WEBHOOK).splitlines()
        wide = kube.kubectl("get", "rlp", "grpo", "-o", "wide", namespace=WITHOUT_WEBHOOK)
    finally:
        kube.delete("rlp", "grpo", WITHOUT_WEBHOOK)

    assert heading.split() == [
        "NAME",
        "READY",
        "REASON",
        "CLUSTER",
        "GPUS",
        "RACKS",
        "HOSTS",
        "PLACED",
        "WANTED",
        "AGE",
    ]
    assert row.split()[:-1] == ["grpo", "True", "Reserved", "ray", "8", "1", "2", "3", "4"]
    assert "all is well" in wide
    assert "footprint" in kube.kubectl("explain", "rlp.spec.components.resources.gpu")
