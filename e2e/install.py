"""Install this checkout's operator on the test cluster."""

import functools
import json

from e2e import kube
from e2e.cluster import images, lifecycle
from e2e.cluster.layout import KUBECONFIG, ON_SYSTEM_NODE
from e2e.cluster.programs import call
from tests.paths import ROOT

CHART = ROOT / "charts" / "rlplacement"
RELEASE = "rlplacement"
NAMESPACE = "rlplacement-system"
PARTS = ("webhook", "controller")


def helm(*arguments, values=None):
    """Run helm in the operator's namespace; `values` go in as a values file."""
    flags = ["--values", "-"] if values else []
    scope = ["--kubeconfig", KUBECONFIG, "--namespace", NAMESPACE]
    return call("helm", *arguments, *scope, *flags, input=json.dumps(values))


@functools.cache
def _image():
    """Build and load the image once a run, so that an edit meanwhile changes nothing under a test."""
    tag = images.operator_tag()
    lifecycle.backend().load_operator_image(f"{images.OPERATOR_REPOSITORY}:{tag}", ROOT)
    return {"repository": images.OPERATOR_REPOSITORY, "tag": tag, "pullPolicy": "Never"}


def operator_image():
    return "{repository}:{tag}".format(**_image())


def give_image_to_workers():
    """The pods of an imported job take the client from the operator's image."""
    lifecycle.backend().load_operator_image_for_workers(operator_image(), ROOT)


def cluster_values(values=None):
    """The values that run this checkout's image here, with `values` laid over them."""
    return {"image": _image(), "nodeSelector": ON_SYSTEM_NODE, **(values or {})}


def install_operator(values=None, *, chart=CHART, wait_for=PARTS, flags=()):
    """`helm upgrade --install`. Values that are not given go back to their defaults."""
    # Every run shows that the chart meets the restricted standard.
    metadata = {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    kube.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    # Take back whatever a test changed or applied with kubectl.
    options = ["--reset-values", "--force-conflicts", "--take-ownership", "--history-max=3", *flags]
    helm("upgrade", "--install", RELEASE, chart, *options, values=cluster_values(values))
    for part in wait_for:
        wait_for_rollout(part)


def operator_pods(part):
    """The pods of the `webhook` or the `controller`."""
    return kube.items("pods", NAMESPACE, f"app.kubernetes.io/component={part}")


def wait_for_rollout(part):
    """Wait until only new, ready pods are left: one that is on its way out may still hold the Lease."""
    deployment = kube.get("deployment", f"{RELEASE}-{part}", NAMESPACE)
    restarts_before = {}

    def done():
        pods = operator_pods(part)
        for pod in pods:
            name, restarts = pod["metadata"]["name"], _restarts(pod)
            if restarts >= restarts_before.setdefault(name, restarts) + 3:
                log = kube.kubectl("logs", name, "--tail=30", namespace=NAMESPACE)
                raise RuntimeError(f"{name} keeps crashing:\n{log}")
        status = kube.get("deployment", f"{RELEASE}-{part}", NAMESPACE)["status"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas")}
        observed = status.get("observedGeneration", 0) >= deployment["metadata"]["generation"]
        return observed and counts == {len(pods)} == {deployment["spec"]["replicas"]}

    kube.wait_until(done, f"the {part} to roll out", timeout=300)


def _restarts(pod):
    return sum(container["restartCount"] for container in pod["status"].get("containerStatuses", []))
