"""What the test cluster looks like, whichever back end runs it.

zone-1
├── rack-1: gpu-1 gpu-2
├── rack-2: gpu-3 gpu-4
├── rack-3: gpu-5 gpu-6
└── system (no rack, no GPUs): KubeRay, our operator and Ray heads, so that any GPU node may be killed
"""

from tests.paths import CACHE
from tests.ray_versions import OLDEST_RAY

KUBERNETES_VERSION = "1.34.3"
NEWEST_KUBERAY = "v1.8.0"
# 1.5.0 has no `authOptions`, which the examples use.
OLDEST_KUBERAY = "v1.5.1"
KUEUE_VERSION = "v0.17.0"
NEWEST_RAY = "2.61.0"
UNSUPPORTED_RAY = "2.46.0"
RAY_VERSIONS = (NEWEST_RAY, OLDEST_RAY, UNSUPPORTED_RAY)

STATE = CACHE / "cluster"
KUBECONFIG = STATE / "admin.kubeconfig"

ZONE_KEY = "topology.kubernetes.io/zone"
RACK_KEY = "nvidia.com/gpu.clique"
ROLE_KEY = "e2e.rlplacement.io/role"
FAKE_KEY = "e2e.rlplacement.io/fake"
GPU = "nvidia.com/gpu"
GPUS_PER_NODE = 4

SYSTEM_NODE = "system"
RACK_OF = {f"gpu-{number}": f"rack-{(number + 1) // 2}" for number in range(1, 7)}
GPU_NODES = tuple(RACK_OF)
NODES = (SYSTEM_NODE, *GPU_NODES)
ON_SYSTEM_NODE = {ROLE_KEY: "system"}
ON_GPU_NODES = {ROLE_KEY: "gpu"}

PODS = "10.244.0.0/16"
SERVICES = "10.96.0.0/16"

ADMISSION_FLAGS = {
    # The second is OpenShift's default, and asks the most of an operator's RBAC.
    "enable-admission-plugins": "NodeRestriction,OwnerReferencesPermissionEnforcement",
    # It would taint every fake node as not ready.
    "disable-admission-plugins": "TaintNodesByCondition",
}
CONTROLLER_FLAGS = {
    "node-monitor-period": "2s",
    # Long enough for a starved kubelet, short enough for a test that kills one.
    "node-monitor-grace-period": "25s",
    "kube-api-qps": "200",
    "kube-api-burst": "400",
}
# A leader exits when it cannot renew its Lease, and tests stop the API server for longer than that takes.
NO_ELECTION = {"leader-elect": "false"}
KUBELET_SETTINGS = {
    # The cores are few already: CPU limits only tell Ray how many CPUs to offer.
    "cpuCFSQuota": False,
    "nodeLeaseDurationSeconds": 20,
}
# Under /var. With nothing in its folder, a restarted kubelet sets extended resources, our fake GPUs, to zero.
KEEP_FILE = "lib/kubelet/device-plugins/keep"


def node_labels(node):
    role = {**ON_GPU_NODES, RACK_KEY: RACK_OF[node]} if node in RACK_OF else ON_SYSTEM_NODE
    return {ZONE_KEY: "zone-1", **role}


def ray_versions(for_tests):
    return RAY_VERSIONS if for_tests else (NEWEST_RAY,)


def ray_image(version=NEWEST_RAY):
    return f"localhost/ray:{version}"
