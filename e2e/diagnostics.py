"""What to look at when a test fails."""

from e2e import install, kube
from e2e.cluster import kuberay_operator


def describe(namespace):
    """Return (title, text) pairs about a namespace and the operators that act on it."""
    logs = ("logs", "--prefix", "--ignore-errors", "--max-log-requests=50", "-l")
    commands = {
        "nodes": (None, "get", "nodes"),
        "objects": (namespace, "get", "pods,rayclusters,rayjobs", "-o", "wide"),
        "placements": (
            namespace,
            "get",
            "rlplacements",
            "-o",
            "jsonpath={range .items[*]}{.status}{'\\n'}{end}",
        ),
        "events": (
            namespace,
            "get",
            "events",
            "--field-selector=reason!=Pulled,reason!=Created,reason!=Started",
        ),
        "Ray": (namespace, *logs, "ray.io/cluster", "--tail=8"),
        "KubeRay": (kuberay_operator.NAMESPACE, *logs, "app.kubernetes.io/name", "--tail=3"),
        "operator pods": (install.NAMESPACE, "get", "pods"),
        "webhook": (install.NAMESPACE, *logs, "app.kubernetes.io/component=webhook", "--tail=15"),
        "controller": (install.NAMESPACE, *logs, "app.kubernetes.io/component=controller", "--tail=60"),
    }
    return [(title, _output(*command)) for title, command in commands.items()]


def _output(namespace, *arguments):
    try:
        return kube.kubectl("--request-timeout=20s", *arguments, namespace=namespace)
    except kube.CommandFailed as error:
        return str(error)
