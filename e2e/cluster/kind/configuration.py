"""The kind cluster's names and its configuration file."""

import json

from e2e.cluster import layout
from e2e.cluster.layout import GPU_NODES, KUBERNETES_VERSION, STATE, SYSTEM_NODE
from e2e.cluster.programs import digest
from tests.paths import CACHE, ROOT

# The name of the cluster and of its Docker network. One with another cache folder may run beside it.
NAME = f"rlplacement-{digest(str(STATE))}"
# The network's interface on the host. Linux allows 15 characters.
BRIDGE = f"br-{digest(str(STATE))}"
CONTAINER_OF = {SYSTEM_NODE: f"{NAME}-control-plane"} | {
    node: f"{NAME}-worker{number if number > 1 else ''}" for number, node in enumerate(GPU_NODES, 1)
}
NODE_IMAGE = f"kindest/node:v{KUBERNETES_VERSION}"


def configuration():
    def node(name, role, kind):
        registration = {"kind": kind, "nodeRegistration": {"name": name, "taints": []}}
        # Pods mount the checkout, and RLlib's pods also an environment from the cache.
        mounts = [{"hostPath": str(at), "containerPath": str(at), "readOnly": True} for at in (ROOT, CACHE)]
        return {"role": role, "extraMounts": mounts, "kubeadmConfigPatches": [json.dumps(registration)]}

    control_plane = {
        "kind": "ClusterConfiguration",
        "apiServer": {"extraArgs": layout.ADMISSION_FLAGS},
        "controllerManager": {"extraArgs": layout.CONTROLLER_FLAGS | layout.NO_ELECTION},
        "scheduler": {"extraArgs": layout.NO_ELECTION},
    }
    kubelet = {"kind": "KubeletConfiguration", **layout.KUBELET_SETTINGS}
    return {
        "kind": "Cluster",
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "networking": {"podSubnet": layout.PODS, "serviceSubnet": layout.SERVICES},
        "kubeadmConfigPatches": [json.dumps(control_plane), json.dumps(kubelet)],
        "nodes": [
            node(SYSTEM_NODE, "control-plane", "InitConfiguration"),
            *(node(name, "worker", "JoinConfiguration") for name in GPU_NODES),
        ],
    }
