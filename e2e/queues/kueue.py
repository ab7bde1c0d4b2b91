"""Kueue on the test cluster, from its own manifests, and the queues that the tests use."""

import contextlib
import json

import yaml

from e2e import kube
from e2e.cluster import lifecycle
from e2e.cluster.layout import GPU, KUEUE_VERSION, ON_SYSTEM_NODE, RACK_KEY
from e2e.cluster.programs import GoProgram
from tests.affinity import HOSTNAME_KEY

PROGRAM = GoProgram(
    "sigs.k8s.io/kueue", KUEUE_VERSION, "cmd/kueue", published_image="registry.k8s.io/kueue/kueue"
)
NAMESPACE = "kueue-system"
QUEUE = "training"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
URGENT = "urgent"
CONFIGURATION = {
    "apiVersion": "config.kueue.x-k8s.io/v1beta2",
    "kind": "Configuration",
    "health": {"healthProbeBindAddress": ":8081"},
    "leaderElection": {"leaderElect": False},
    "integrations": {"frameworks": ["batch/job", "ray.io/rayjob", "ray.io/raycluster"]},
    "featureGates": {"VisibilityOnDemand": False},
}


@contextlib.contextmanager
def installed():
    """Kueue is removed afterwards, as its webhooks stand before every pod of the cluster."""
    written = yaml.load_all(kube.kubectl("kustomize", PROGRAM.source() / "config/default"), yaml.CSafeLoader)
    # The local API server has no aggregation layer.
    objects = [_adapted(each) for each in written if each["kind"] != "APIService"]
    manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    try:
        kube.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=manifests)
        probe = json.dumps(_object("ResourceFlavor", "probe", spec={}))
        kube.wait_until(
            lambda: kube.kubectl("create", "--dry-run=server", "-f", "-", stdin=probe), "Kueue's webhook"
        )
        yield
    finally:
        kube.kubectl("delete", "--ignore-not-found", "-f", "-", stdin=manifests)


def _adapted(manifest):
    if manifest["kind"] == "ConfigMap":
        manifest["data"] = dict.fromkeys(manifest["data"], json.dumps(CONFIGURATION))
    if manifest["kind"] == "Deployment":
        pod = manifest["spec"]["template"]["spec"]
        pod["nodeSelector"] = ON_SYSTEM_NODE
        pod["securityContext"]["runAsUser"] = 65532
        (container,) = pod["containers"]
        del container["command"]
        container["image"] = lifecycle.backend().image_of(PROGRAM)
        container["imagePullPolicy"] = "IfNotPresent"
        container["resources"] = {"requests": {"cpu": "100m"}}
    return manifest


@contextlib.contextmanager
def queue(namespace, gpu_nodes, *, gpus, topology_aware):
    """A LocalQueue named QUEUE, with quota on the nodes that have the labels `gpu_nodes`.

    Heads get a flavor of their own, since the system node is in no rack.
    """
    flavors = {
        f"{namespace}-system": (ON_SYSTEM_NODE, [HOSTNAME_KEY], 0),
        f"{namespace}-gpu": (gpu_nodes, [RACK_KEY, HOSTNAME_KEY], gpus),
    }
    objects, quotas = [_object("WorkloadPriorityClass", URGENT, value=100)], []
    for name, (labels, levels, gpu_quota) in flavors.items():
        topology = {"topologyName": name} if topology_aware else {}
        objects.append(_object("Topology", name, spec={"levels": [{"nodeLabel": key} for key in levels]}))
        objects.append(_object("ResourceFlavor", name, spec={"nodeLabels": labels, **topology}))
        amounts = {"cpu": 1000, "memory": "1Ti", GPU: gpu_quota}
        resources = [{"name": resource, "nominalQuota": amount} for resource, amount in amounts.items()]
        quotas.append({"name": name, "resources": resources})
    cluster_queue = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": ["cpu", "memory", GPU], "flavors": quotas}],
    }
    kube.create_for(namespace, *objects, _object("ClusterQueue", namespace, spec=cluster_queue))
    kube.apply(_object("LocalQueue", QUEUE, spec={"clusterQueue": namespace}), namespace=namespace)
    kube.wait_for_condition("localqueue", QUEUE, namespace, "Active")
    try:
        yield
    finally:
        # Kueue must still run when its finalizers come off.
        kube.kubectl("delete", "rayjobs,rayclusters,jobs,workloads", "--all", namespace=namespace)
        kube.kubectl("delete", "clusterqueues,resourceflavors,topologies.kueue.x-k8s.io", "--all")


def _object(kind, name, **fields):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, **fields}
