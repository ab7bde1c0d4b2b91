"""The webhook fails open, so a failed call shows only as a pod that was not mutated."""

import base64
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from prometheus_client.parser import text_string_to_metric_families

from e2e import install, kube
from rlplacement.api import names
from tests.unit.webhook.pods import ray_pod

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("webhook")]

NAME = f"{install.RELEASE}-webhook"
CONFIGURATIONS = ("mutatingwebhookconfiguration", "validatingwebhookconfiguration")


def secret():
    return kube.get("secret", NAME, install.NAMESPACE).get("data", {})


def bundles():
    webhooks = (each for kind in CONFIGURATIONS for each in kube.get(kind, NAME)["webhooks"])
    return {base64.b64decode(each["clientConfig"].get("caBundle", "")) for each in webhooks}


def expiries_served():
    def of(pod):
        path = f"/api/v1/namespaces/{install.NAMESPACE}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
        families = text_string_to_metric_families(kube.kubectl("get", "--raw", path))
        return next(family.samples[0].value for family in families if "certificate_expiry" in family.name)

    return [of(pod) for pod in install.operator_pods("webhook")]


@contextlib.contextmanager
def no_call_fails(namespace):
    pods = json.dumps({"apiVersion": "v1", "kind": "List", "items": [ray_pod()] * 5})
    command = ["create", "--dry-run=server", "-f", "-", "-o", "jsonpath={.metadata.annotations}{'\\n'}"]
    done = threading.Event()

    def admit():
        answers = []
        while not done.wait(0.2):
            answers += kube.kubectl(*command, namespace=namespace, stdin=pods).splitlines()
        return answers + kube.kubectl(*command, namespace=namespace, stdin=pods).splitlines()

    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(admit)
        try:
            yield
        finally:
            done.set()
    missed = [answer for answer in load.result() if names.RAY_LABELS_ANNOTATION not in answer]
    assert load.result()
    assert not missed, f"{len(missed)} of {len(load.result())} pods were not mutated"


def test_a_renewal_and_then_a_restart_fail_no_call(module_namespace):
    old = secret()
    with no_call_fails(module_namespace):
        kube.kubectl("annotate", "secret", NAME, f"{names.RENEW_ANNOTATION}=now", namespace=install.NAMESPACE)
        new = kube.wait_until(
            lambda: (now := secret())["tls.crt"] != old["tls.crt"] and now, "a new certificate"
        )
        expiry = x509.load_pem_x509_certificate(base64.b64decode(new["tls.crt"])).not_valid_after_utc
        kube.wait_until(lambda: expiries_served() == [expiry.timestamp()] * 2, "both replicas to serve it")
        # This also makes the API server connect anew, and so verify the new certificate.
        kube.kubectl("rollout", "restart", f"deployment/{NAME}", namespace=install.NAMESPACE)
        install.wait_for_rollout("webhook")

    (bundle,) = bundles()
    assert all(base64.b64decode(data["ca.crt"]) in bundle for data in (old, new))
    assert secret() == new


def test_installing_again_keeps_the_certificate(module_namespace):
    before = secret(), bundles()
    templates = [f"--show-only=templates/webhook/{name}.yaml" for name in ("certificate", "configuration")]
    rendered = install.helm("template", install.RELEASE, install.CHART, *templates)
    with no_call_fails(module_namespace):
        install.install_operator(wait_for=["webhook"])
        assert (secret(), bundles()) == before
        # The second time, kubectl has a last applied form to take fields away by.
        for _ in range(2):
            kube.kubectl("apply", "-f", "-", namespace=install.NAMESPACE, stdin=rendered)
            assert (secret(), bundles()) == before


def test_an_emptied_secret_and_bundle_are_put_back():
    before = secret(), bundles()
    kube.patch("secret", NAME, {"data": None}, install.NAMESPACE)
    kube.patch(CONFIGURATIONS[1], NAME, [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])

    kube.wait_until(lambda: (secret(), bundles()) == before, "both to be put back", timeout=120)
