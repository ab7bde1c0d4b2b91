"""Install KubeRay's operator on the test cluster."""

from e2e import kube
from e2e.cluster.layout import NEWEST_KUBERAY, ON_SYSTEM_NODE
from e2e.cluster.programs import GoProgram

NAME = "kuberay-operator"
NAMESPACE = "kuberay-system"
LABELS = {"app.kubernetes.io/name": NAME, "app.kubernetes.io/component": NAME}


def program(version=NEWEST_KUBERAY):
    return GoProgram(
        "github.com/ray-project/kuberay/ray-operator", version, published_image="quay.io/kuberay/operator"
    )


def install(backend, version=NEWEST_KUBERAY, *, allowed_node_labels=()):
    """Install that version with its CRDs, in place of whichever one runs.

    `allowed_node_labels` turns on `labelRefs`, whose webhooks serve the key pair in the Secret NAME.
    """
    config = program(version).source() / "config"
    kube.kubectl("apply", "--server-side", "-f", config / "crd/bases", "-f", config / "rbac/role.yaml")
    container = {
        "name": NAME,
        "image": backend.image_of(program(version)),
        "args": ["--enable-leader-election=false", "--feature-gates=RayMultiHostIndexing=true"],
        "resources": {"requests": {"cpu": "100m"}},
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": 8082}, "periodSeconds": 3},
    }
    pod = {"serviceAccountName": NAME, "nodeSelector": ON_SYSTEM_NODE, "containers": [container]}
    if allowed_node_labels:
        container["args"][-1] += ",NodeLabelDelivery=true"
        container["args"].append(f"--allowed-node-labels={','.join(allowed_node_labels)}")
        container["env"] = [{"name": "ENABLE_WEBHOOKS", "value": "true"}]
        container["volumeMounts"] = [{"name": "tls", "mountPath": "/tmp/k8s-webhook-server/serving-certs"}]
        pod["volumes"] = [{"name": "tls", "secret": {"secretName": NAME}}]
    deployment = {
        "selector": {"matchLabels": LABELS},
        # Without an election, two versions must never run at once.
        "strategy": {"type": "Recreate"},
        "template": {"metadata": {"labels": LABELS}, "spec": pod},
    }
    metadata = {"name": NAME, "namespace": NAMESPACE, "labels": LABELS}
    kube.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": NAME},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": NAME},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}],
        },
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
    )
    kube.kubectl("rollout", "status", f"deployment/{NAME}", "-n", NAMESPACE, "--timeout=300s")
