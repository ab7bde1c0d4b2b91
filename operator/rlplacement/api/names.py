"""The names that users and other programs see: API group, annotations and Ray labels."""

import re
from collections.abc import Mapping
from typing import Any

from rlplacement.api.errors import InvalidSpec

GROUP = "rlplacement.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "RLPlacement"
PLURAL = "rlplacements"
PLAN_KIND = "RLPlan"
PLAN_PLURAL = "rlplans"
FINALIZER = f"{GROUP}/release-groups"

HOST_LEVEL = "host"

# What a pod template asks for, as an annotation or a label.
INJECT = f"{GROUP}/inject"
STEER = f"{GROUP}/steer"
SIZED_BY = f"{GROUP}/sized-by"
REPLICA_WITHIN = f"{GROUP}/replica-within"
NODE_RANK_VARIABLE = f"{GROUP}/node-rank-variable"
# In `steer` and `sized-by`, this stands for the name of the cluster's only placement.
ONLY_PLACEMENT = "*"

# On a RayJob or RayCluster: the spec of its own placement, as YAML.
PLACEMENT_ANNOTATION = f"{GROUP}/placement"
# What we write on placements: that one was made from that annotation, and the `scale.replicas` filled in.
FROM_ANNOTATION_LABEL = f"{GROUP}/from-annotation"
FILLED_REPLICAS_ANNOTATION = f"{GROUP}/filled-replicas"

# On a node, this puts it at risk. On a placement, it names nodes that are at risk for that placement alone.
AVOID = f"{GROUP}/avoid"

# What we write on pods.
RAY_LABELS_ANNOTATION = f"{GROUP}/ray-labels"
# For RAY_OVERRIDE_LABELS: the labels as JSON members, and the keys to leave to the user.
OVERRIDE_LABELS_ANNOTATION = f"{GROUP}/override-labels"
USER_LABELS_ANNOTATION = f"{GROUP}/user-labels"
SLOT_ANNOTATION = f"{GROUP}/slot-id"
NODE_ANNOTATION = f"{GROUP}/node"
# This is its value on a pod that only asks a node autoscaler for a node. No node can have such a name.
NEW_NODE = "(new)"
NODE_RANK_ANNOTATION = f"{GROUP}/node-rank"
STEERING_GATE = f"{GROUP}/steering"

# On a RayCluster: what sizing last asked for, which tells its replicas from those that others have added.
SIZED_ANNOTATION = f"{GROUP}/sized"

# On the webhook's Secret: asks for a new certificate now.
RENEW_ANNOTATION = f"{GROUP}/renew"

# The controller's Lease, and its annotation that says `HOLDER=VERSION`. An image's tag may say anything.
LEASE = "rlplacement-controller"
LEADER_VERSION_ANNOTATION = f"{GROUP}/leader-version"

# Ray node labels, beside one `<level>-id` for each level.
HOST_ID = "host-id"
SLOT_ID = "slot-id"
NODE_RANK = "node-rank"
REPLICA_INDEX = "replica-index"
HOST_INDEX = "host-index"
# Stands in for the node's labels on a pod that was bound without the webhook.
TOPOLOGY_UNKNOWN = f"{GROUP}/topology-unknown"
RAY_NODE_ID = "ray.io/node-id"
RAY_ZONE = "ray.io/availability-zone"
RAY_GPU_DOMAIN = "ray.io/gpu-domain"

# KubeRay's pod labels.
KUBERAY_CLUSTER = "ray.io/cluster"
KUBERAY_GROUP = "ray.io/group"
KUBERAY_NODE_TYPE = "ray.io/node-type"
KUBERAY_REPLICA_INDEX = "ray.io/worker-group-replica-index"
KUBERAY_REPLICA_NAME = "ray.io/worker-group-replica-name"
KUBERAY_HOST_INDEX = "ray.io/replica-host-index"
# KubeRay's label on a RayCluster that it made: the kind of the object that it made it for.
KUBERAY_ORIGIN = "ray.io/originated-from-crd"


def level_label(level: str) -> str:
    """The Ray label that names a node's domain at this level."""
    return f"{level}-id"


def slot_table_name(cluster_uid: str) -> str:
    """The name of the RLPlan that holds a RayCluster's slots."""
    return f"slots-{cluster_uid}"


def notice_table_name(cluster_uid: str) -> str:
    """The name of the RLPlan that says since when a RayCluster's nodes have been at risk."""
    return f"notices-{cluster_uid}"


def history_name(placement_uid: str) -> str:
    """The name of the RLPlan that holds a placement's history."""
    return f"history-{placement_uid}"


def check_placement_name(name: str) -> None:
    """A placement's plan is stored under its name, where it must not replace an RLPlan of another use."""
    if match := re.fullmatch("(slots|notices|history)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name):
        owner = "placement" if match[1] == "history" else "RayCluster"
        problem = f"{match[1]}-<UID> is kept for a {owner}'s {match[1]}; use another name"
        raise InvalidSpec("metadata.name", problem)


def requested(metadata: Mapping[str, Any], key: str) -> str | None:
    """What a pod asks for under this key: its annotation, or else its label."""
    return (metadata.get("annotations") or {}).get(key) or (metadata.get("labels") or {}).get(key) or None


def steered_for(metadata: Mapping[str, Any]) -> str | None:
    """The placement that a pod is steered for. Sizing counts on the pods going where its plan wants them."""
    return requested(metadata, STEER) or requested(metadata, SIZED_BY)
