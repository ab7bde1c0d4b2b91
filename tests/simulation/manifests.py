"""Builders of the objects that tests apply. `component` and `placement` come from the other suites."""

from tests import clusters
from tests.clusters import component
from tests.command_line import placement

__all__ = ["component", "placement"]

GPU = "nvidia.com/gpu"
RACK_KEY = clusters.LABEL_KEYS["rack"]
# Every simulation has this node. Only Ray heads run there, so any other node may be failed.
SYSTEM_NODE = "system"
_SYSTEM_ROLE = "example.com/system"
ON_SYSTEM_NODE = {"nodeSelector": {_SYSTEM_ROLE: "true"}, "tolerations": [{"key": _SYSTEM_ROLE}]}


def node(name, gpus=4, **fields):
    """`fields` are `zone`, `block`, `rack` (None for no label), `cpu`, `memory` and `labels`."""
    return clusters.node(clusters.host(name, gpus, **fields))


def nodes(*rack_sizes, gpus=4):
    """Racks r0, r1, … with this many nodes each, named r0-h0, r0-h1, …."""
    return [
        node(f"r{rack}-h{index}", gpus, rack=f"r{rack}")
        for rack, size in enumerate(rack_sizes)
        for index in range(size)
    ]


def system_node():
    body = node(SYSTEM_NODE, 0, zone=None, block=None, rack=None, labels={_SYSTEM_ROLE: "true"})
    return body | {"spec": {"taints": [{"key": _SYSTEM_ROLE, "effect": "NoSchedule"}]}}


def pod_spec(gpus=4, cpu=8, *, ports=(), **fields):
    limits = {"cpu": str(cpu), "memory": "8Gi", **({GPU: str(gpus)} if gpus else {})}
    container = {"name": "ray", "resources": {"limits": limits}, **({"ports": list(ports)} if ports else {})}
    return {"containers": [container], **fields}


def workers(name="gpu", replicas=1, *, hosts=1, steer=None, within=None, spec=None, annotations=None):
    """A worker group. `steer` names a placement, and `within` is the level for `replica-within`."""
    asked = {"rlplacement.io/steer": steer, "rlplacement.io/replica-within": within, **(annotations or {})}
    metadata = {"annotations": {key: value for key, value in asked.items() if value}}
    template = {"metadata": metadata, "spec": spec or pod_spec()}
    return {"groupName": name, "replicas": replicas, "numOfHosts": hosts, "template": template}


def sized(name="gpu", *, by="job", most=100, **fields):
    """A worker group that starts with no pods, and is sized by the placement of this name."""
    group = workers(name, 0, steer=by, annotations={"rlplacement.io/sized-by": by}, **fields)
    return group | {"minReplicas": 0, "maxReplicas": most}


def ray_cluster(*groups, name="ray", head=None):
    """`head` is the head's pod template. By default the head runs on the system node."""
    head = head or {"spec": pod_spec(0, cpu=1, **ON_SYSTEM_NODE)}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": name},
        "spec": {"headGroupSpec": {"template": head}, "workerGroupSpecs": list(groups)},
    }


def other_pod(name, node_name, spec):
    """Somebody else's pod, which already runs on the node."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "others"},
        "spec": spec | {"nodeName": node_name},
        "status": {"phase": "Running"},
    }
