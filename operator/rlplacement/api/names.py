"""The names that users and other programs see: API group, annotations and Ray labels."""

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
REPLICA_WITHIN = f"{GROUP}/replica-within"

# What we write on pods.
RAY_LABELS_ANNOTATION = f"{GROUP}/ray-labels"
SLOT_ANNOTATION = f"{GROUP}/slot"
NODE_RANK_ANNOTATION = f"{GROUP}/node-rank"
STEERING_GATE = f"{GROUP}/steering"

# Ray node labels, beside one `<level>-id` for each level.
HOST_ID = "host-id"
SLOT_ID = "slot-id"
NODE_RANK = "node-rank"
REPLICA_INDEX = "replica-index"
HOST_INDEX = "host-index"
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


def level_label(level: str) -> str:
    """The Ray label that names a node's domain at this level."""
    return f"{level}-id"
