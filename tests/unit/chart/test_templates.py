import dataclasses

import pytest

from e2e.cluster.programs import CommandFailed
from rlplacement.runtime.settings import Settings
from rlplacement.topology.levels import Level
from rlplacement.topology.risk import SignalPatterns

CERT_MANAGER = {"webhook": {"certManager": {"enabled": True}}}


def of_kind(objects, *kinds):
    found = [each for (kind, *_), each in objects.items() if kind in kinds]
    assert found, f"no {kinds}"
    return found


def configurations(objects):
    return of_kind(objects, "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")


def webhooks(objects):
    return [webhook for configuration in configurations(objects) for webhook in configuration["webhooks"]]


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def variables(workload):
    return {entry["name"]: entry.get("value", "") for entry in container(workload)["env"]}


def settings(objects):
    controller = objects["Deployment", "rlplacement-controller", "ops"]
    found = Settings.from_environment({**variables(controller), "POD_NAME": Settings().pod_name})
    return dataclasses.replace(found, grant_tokens_command="")


def test_the_charts_defaults_are_the_operators(render):
    assert settings(render()) == Settings(excluded_namespaces=("kube-system", "ops"))


def test_values_reach_the_operator(render):
    values = {
        "levels": [{"name": "row", "nodeLabels": ["example.com/row", 'it\'s: "odd"']}],
        "gpuResources": ["amd.com/gpu"],
        "namespaces": ["123"],
        "excludedNamespaces": [],
        "logLevel": "debug",
        "atRisk": {
            "taints": ["a/*"],
            "labels": [],
            "conditions": ["B"],
            "missingGpuSeconds": 0,
            "maintenanceLeadSeconds": 7e6,
        },
        "evacuation": {"maxNoticeSeconds": 3_000_000},
        "steering": {"enabled": False},
        "annotatedPlacements": {"enabled": False},
        "controller": {
            "settleTimeoutSeconds": 1,
            "reserveTimeoutSeconds": 2,
            "releaseTimeoutSeconds": 3e6,
            "pollIntervalSeconds": 0.5,
        },
    }
    assert settings(render(values)) == dataclasses.replace(
        Settings(
            settle_timeout_seconds=1,
            reserve_timeout_seconds=2,
            release_timeout_seconds=3e6,
            poll_interval_seconds=0.5,
        ),
        levels=(Level("row", ("example.com/row", 'it\'s: "odd"')),),
        gpu_resources=("amd.com/gpu",),
        namespaces=("123",),
        excluded_namespaces=("ops",),
        log_level="DEBUG",
        risk_signals=SignalPatterns(("a/*",), (), ("B",), 7e6),
        missing_gpu_seconds=0,
        sizing=False,
        max_notice_seconds=3_000_000,
        steering=False,
        annotated_placements=False,
    )


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"stering": {"enabled": False}}, "stering"),
        ({"webhook": {"replicas": "two"}}, "replicas"),
        ({"controller": {"pollIntervalSeconds": 0}}, "pollIntervalSeconds"),
        ({"levels": [{"name": "host", "nodeLabels": ["a"]}]}, "levels"),
        ({"levels": [{"name": "rack", "nodeLabels": []}]}, "nodeLabels"),
        ({"levels": [{"name": "rack", "nodeLabels": ["a"]}] * 2}, '"rack" is given twice'),
        ({"atRisk": {"taints": [{"key": "a"}]}}, "atRisk/taints"),
        ({"evacuation": {"maxNoticeSeconds": -1}}, "maxNoticeSeconds"),
        ({"namespaces": ["ops"]}, '"ops" can\'t be served'),
        ({"rayTokens": {"namespaces": ["kube-system"]}}, '"kube-system" is not served, since'),
        ({"rayTokens": {"namespaces": ["ops"]}}, '"ops" is not served, since'),
        (
            {"namespaces": ["a"], "rayTokens": {"namespaces": ["b"]}},
            '"b" is not served; add it to namespaces',
        ),
        ({"rayTokens": {"namespaces": ["*"]}}, "rayTokens/namespaces"),
        ({"rayTokens": {"namespaces": [""]}}, "rayTokens/namespaces"),
        ({"rayTokens": {"namespaces": ["a", "a"]}}, "rayTokens/namespaces"),
    ],
)
def test_a_bad_value_is_refused_by_name(render, values, named):
    with pytest.raises(CommandFailed, match=named):
        render(values)


def test_every_pod_meets_the_restricted_standard(render):
    for workload in of_kind(render(), "Deployment", "Job"):
        pod, own = (
            workload["spec"]["template"]["spec"]["securityContext"],
            container(workload)["securityContext"],
        )
        assert (pod["runAsNonRoot"], pod["seccompProfile"]["type"]) == (True, "RuntimeDefault")
        assert (own["allowPrivilegeEscalation"], own["readOnlyRootFilesystem"]) == (False, True)
        assert own["capabilities"] == {"drop": ["ALL"]}


def test_webhooks_fail_open_and_keep_to_the_scope(render):
    for webhook in webhooks(render({"namespaces": ["a"]})):
        assert webhook["failurePolicy"] == "Ignore"
        scope = {
            rule["operator"]: rule["values"] for rule in webhook["namespaceSelector"]["matchExpressions"]
        }
        assert scope == {"NotIn": ["kube-system", "ops"], "In": ["a"]}


def test_an_upgrade_cannot_overwrite_the_webhooks_own_certificate(render):
    objects = render()
    assert not {"data", "stringData"} & objects["Secret", "rlplacement-webhook", "ops"].keys()
    assert not any("caBundle" in webhook["clientConfig"] for webhook in webhooks(objects))


@pytest.mark.parametrize("issuer", [{}, {"kind": "ClusterIssuer", "name": "internal"}])
def test_cert_manager_issues_for_the_name_that_is_dialled(render, issuer):
    objects = render({"webhook": {"certManager": {"enabled": True, "issuerRef": issuer}}})
    certificate = objects["Certificate", "rlplacement-webhook", "ops"]["spec"]
    deployment = objects["Deployment", "rlplacement-webhook", "ops"]
    service = webhooks(objects)[0]["clientConfig"]["service"]
    assert certificate["dnsNames"] == [f"{service['name']}.{service['namespace']}.svc"]
    assert (
        deployment["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"]
        == certificate["secretName"]
    )
    mount = container(deployment)["volumeMounts"][0]["mountPath"]
    assert variables(deployment)["RLPLACEMENT_WEBHOOK_CERTIFICATE_DIR"] == mount
    assert certificate["issuerRef"] == (issuer or {"name": "rlplacement-webhook"})
    assert (("Issuer", "rlplacement-webhook", "ops") in objects) == (not issuer)
    for each in configurations(objects):
        assert each["metadata"]["annotations"] == {
            "cert-manager.io/inject-ca-from": "ops/rlplacement-webhook",
            "admissions.enforcer/disabled": "true",
        }


def test_pod_labels_cannot_break_the_selectors(render):
    labels = {"team": "rl", "app.kubernetes.io/component": "other"}
    for deployment in of_kind(render({"podLabels": labels}), "Deployment"):
        wanted = {**deployment["spec"]["selector"]["matchLabels"], "team": "rl"}
        assert wanted.items() <= deployment["spec"]["template"]["metadata"]["labels"].items()


def test_the_service_monitor_finds_both_services(render):
    objects = render({"serviceMonitor": {"enabled": True}})
    monitor = objects["ServiceMonitor", "rlplacement", "ops"]["spec"]
    scraped = [
        service
        for service in of_kind(objects, "Service")
        if monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        and monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    ]
    assert len(scraped) == 2


def test_the_uninstall_job_brings_its_own_rights_and_knows_the_controller(render):
    objects = render()
    parts = [each for (_, name, _), each in objects.items() if "uninstall" in name]
    assert {each["metadata"]["annotations"]["helm.sh/hook"] for each in parts} == {"post-delete"}
    controller = variables(objects["Job", "rlplacement-uninstall", "ops"])[
        "RLPLACEMENT_CONTROLLER_DEPLOYMENT"
    ]
    assert ("Deployment", controller, "ops") in objects


def test_the_longest_release_name_gives_valid_names(render):
    names = [name for kind, name, _ in render(CERT_MANAGER, release="r" * 53) if kind in ("Service", "Job")]
    assert max(map(len, names)) <= 63


def test_a_digest_wins_over_the_tag(render):
    digest = "sha256:" + "0" * 64
    deployment = of_kind(render({"image": {"repository": "r", "tag": "t", "digest": digest}}), "Deployment")[
        0
    ]
    assert container(deployment)["image"] == f"r@{digest}"
