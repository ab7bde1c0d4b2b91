"""The local cluster's addresses. They exist only inside its own network namespaces."""

from e2e.cluster.layout import NODES

CONTROL_PLANE = "10.77.0.1"
MACHINES = "10.77.0.0/24"
API_SERVICE = "10.96.0.1"


def number(node):
    return 10 + NODES.index(node)


def node_ip(node):
    return f"10.77.0.{number(node)}"


def pod_subnet(node):
    return f"10.244.{number(node)}.0/24"
