"""Other KubeRays than the default one: the oldest that is supported, and the newest with its own webhooks."""

import base64
import contextlib

import pytest
import yaml

from e2e import kube, kuberay, placements
from e2e.cluster import kuberay_operator, lifecycle
from e2e.cluster.kuberay_operator import LABELS, NAME, NAMESPACE
from e2e.cluster.layout import OLDEST_KUBERAY, RACK_KEY, RACK_OF
from e2e.cluster.programs import call
from e2e.elastic import example
from e2e.steering.clusters import bound_slots, nodes_in
from rlplacement.api import names

pytestmark = pytest.mark.long


@contextlib.contextmanager
def other_kuberay(*version, **options):
    try:
        kuberay_operator.install(lifecycle.backend(), *version, **options)
        yield
    finally:
        kuberay_operator.install(lifecycle.backend())


def steered_pair(**fields):
    group = kuberay.worker_group(hosts=2, annotations={names.STEER: "job"}) | fields
    train = placements.component("train", workers=2, topology={"required": "rack"})
    job = placements.placement("job", "ray", train, repair={"gracePeriodSeconds": 900})
    return job, kuberay.ray_cluster("ray", group)


def worker_labels(ray):
    return [row["labels"] for row in ray.rows("nodes") if row["state"] == "ALIVE" and not row["is_head_node"]]


def test_the_oldest_kuberay_runs_and_heals_a_steered_replica(operator):
    with other_kuberay(OLDEST_KUBERAY), kube.temporary_namespace() as namespace:
        kube.apply(*steered_pair(), namespace=namespace)
        ready, ray = placements.wait_for("job", namespace, timeout=480), placements.Ray("ray", namespace)
        groups, workers, nodes = ray.groups(ready), ray.workers(), nodes_in(bound_slots("ray", namespace, 2))
        assert {each["rack-id"] for each in worker_labels(ray)} == {f"zone-1__{RACK_OF[nodes[0]]}"}

        ray.delete_pod_on(nodes[0])
        kube.wait_until(
            lambda: len(ray.workers().keys() - workers.keys()) == 2 and ray.groups(ready) == groups,
            "the same groups on the new pods",
            timeout=480,
        )


def test_an_example_starts_with_its_token_on_the_oldest_kuberay(operator):
    with other_kuberay(OLDEST_KUBERAY), kube.temporary_namespace() as namespace:
        assert len(example.Job(namespace).wait_for_engines(2)["train"]) == 2


@pytest.fixture(scope="module")
def authority(operator, tmp_path_factory):
    """Runs KubeRay's webhook server, and is the certificate that it serves."""
    folder = tmp_path_factory.mktemp("tls")
    subject = ["-subj", f"/CN={NAME}", "-addext", f"subjectAltName=DNS:{NAME}.{NAMESPACE}.svc"]
    call("openssl", "req", "-x509", "-noenc", *subject, "-keyout", "tls.key", "-out", "tls.crt", cwd=folder)
    secret = {"stringData": {path.name: path.read_text() for path in folder.iterdir()}}
    service = {"spec": {"selector": LABELS, "ports": [{"port": 443, "targetPort": 9443}]}}
    for kind, body in (("Secret", secret), ("Service", service)):
        kube.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": NAME}, **body}, namespace=NAMESPACE
        )
    with other_kuberay(allowed_node_labels=[RACK_KEY]):
        yield base64.b64encode((folder / "tls.crt").read_bytes()).decode()


def register_webhooks(name, authority, namespace):
    """KubeRay's own configuration, under another name. The API server calls configurations in name order."""
    manifests = kuberay_operator.program().source() / "config/webhook/manifests.yaml"
    mutating, _ = yaml.safe_load_all(manifests.read_text())
    mutating["metadata"]["name"] = name
    for webhook in mutating["webhooks"]:
        webhook["clientConfig"]["service"] |= {"name": NAME, "namespace": NAMESPACE}
        webhook["clientConfig"]["caBundle"] = authority
        webhook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    kube.create_for(namespace, mutating)


@pytest.mark.parametrize("name", ["a-before-rlplacement", "z-after-rlplacement"])
def test_label_refs_work_beside_our_webhook_whichever_runs_first(authority, namespace, name):
    register_webhooks(name, authority, namespace)
    clique = {"name": "clique", "valueFrom": {"nodeRef": {"fieldPath": f"metadata.labels['{RACK_KEY}']"}}}
    kube.apply(*steered_pair(labelRefs=[clique]), namespace=namespace)
    placements.wait_for("job", namespace, timeout=480)

    nodes = nodes_in(bound_slots("ray", namespace, 2))
    labels = worker_labels(placements.Ray("ray", namespace))
    found = sorted((each["host-id"], each["rack-id"], each["clique"]) for each in labels)
    assert found == [(node, f"zone-1__{RACK_OF[node]}", RACK_OF[node]) for node in nodes]
