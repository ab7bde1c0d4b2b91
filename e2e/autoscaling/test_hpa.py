"""The real HorizontalPodAutoscaler scales a placement, by a metric that the test serves."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from e2e import kube, kuberay, placements
from e2e.autoscaling import metrics_server
from e2e.autoscaling.metrics_server import GROUP, VERSION
from e2e.cluster.layout import FAKE_KEY, ON_SYSTEM_NODE, ray_image
from e2e.placements import Ray, component
from rlplacement.webhook.certificates import Keyring, issue, secret_data
from tests.command_line import carrying

pytestmark = pytest.mark.long

PROMPTS_PER_ENGINE = 100


def named(api_version, kind, name, **fields):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, "labels": {FAKE_KEY: "metrics"}},
        **fields,
    }


@pytest.fixture
def set_metric(namespace):
    """Serves the cluster's external metrics API, and returns the function that sets its value."""
    keyring = Keyring(issue(f"metrics.{namespace}.svc", datetime.now(UTC)))
    container = {
        "name": "server",
        "image": ray_image(),
        "command": ["python", "-c", Path(metrics_server.__file__).read_text()],
        "volumeMounts": [{"name": "keys", "mountPath": metrics_server.KEY_FOLDER}],
        "readinessProbe": {"tcpSocket": {"port": metrics_server.PORT}, "periodSeconds": 2},
    }
    pod = {"nodeSelector": ON_SYSTEM_NODE, "containers": [container], "terminationGracePeriodSeconds": 1}
    pod["volumes"] = [{"name": "keys", "secret": {"secretName": "metrics"}}]
    service = {"selector": {FAKE_KEY: "metrics"}, "ports": [{"port": 443, "targetPort": metrics_server.PORT}]}
    kube.create(
        named("v1", "Secret", "metrics", data=secret_data(keyring)),
        named("v1", "Pod", "metrics", spec=pod),
        named("v1", "Service", "metrics", spec=service),
        namespace=namespace,
    )
    kube.wait_for_condition("pod", "metrics", namespace)

    def set_value(value):
        script = f"echo {value} > {metrics_server.VALUE_FILE}"
        kube.kubectl("exec", "metrics", "--", "sh", "-c", script, namespace=namespace)

    name, api = f"{VERSION}.{GROUP}", {"group": GROUP, "version": VERSION, "caBundle": keyring.ca_bundle}
    api |= {
        "service": {"name": "metrics", "namespace": namespace},
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    kube.create(named("apiregistration.k8s.io/v1", "APIService", name, spec=api))
    try:
        kube.wait_for_condition("apiservice", name, None, "Available", timeout=60)
        yield set_value
    finally:
        kube.delete("apiservice", name)


def autoscaler(name):
    target = {"type": "AverageValue", "averageValue": PROMPTS_PER_ENGINE}
    spec = {
        "scaleTargetRef": {"apiVersion": "rlplacement.io/v1alpha1", "kind": "RLPlacement", "name": name},
        "maxReplicas": 4,
        "metrics": [
            {"type": "External", "external": {"metric": {"name": "queued_prompts"}, "target": target}}
        ],
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
    }
    return named("autoscaling/v2", "HorizontalPodAutoscaler", name, spec=spec)


def wait_for_engines(count, namespace):
    def reached():
        found = kube.get("rlp", "grpo", namespace)
        counts = found["spec"]["scale"]["replicas"], found["status"].get("replicas")
        pods = kuberay.pods("grpo", namespace, "worker")
        return counts == (count, count) and kube.is_true(found, "Ready") and len(pods) == 1 + count

    kube.wait_until(reached, f"{count} engines and their pods")


def test_the_rollout_follows_the_metric_and_the_trainer_is_left_alone(operator, namespace, set_metric):
    group = kuberay.worker_group(replicas=0, annotations={"rlplacement.io/sized-by": "*"})
    cluster = kuberay.ray_cluster("grpo", group)
    kube.create(
        carrying(cluster, component("train"), component("rollout"), scale={"component": "rollout"}),
        namespace=namespace,
    )
    set_metric(PROMPTS_PER_ENGINE)
    kube.create(autoscaler("grpo"), namespace=namespace)
    placements.wait_for("grpo", namespace)
    ray = Ray("grpo", namespace)
    ray.start_actors("grpo")
    actors = ray.actors("grpo")
    assert len(actors) == 2

    for engines in (3, 1):
        set_metric(engines * PROMPTS_PER_ENGINE)
        wait_for_engines(engines, namespace)
        assert ray.actors("grpo") == actors
    rescales = [each for each in kube.items("events", namespace) if each["reason"] == "SuccessfulRescale"]
    assert [each["message"].partition(";")[0] for each in rescales] == ["New size: 3", "New size: 1"]
