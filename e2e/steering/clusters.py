"""RayClusters on nodes that have no kubelet. KubeRay and the scheduler are real; no worker starts."""

import contextlib

from e2e import faults, kube, kuberay
from e2e.cluster.layout import GPU, RACK_KEY, ray_image
from rlplacement.api import names

POOL_KEY = "e2e.rlplacement.io/pool"


def pool_nodes(pool, *rack_sizes):
    """Nodes named <pool>-r0-h0 and so on."""
    return [
        faults.fake_node(f"{pool}-r{rack}-h{host}", {POOL_KEY: pool, RACK_KEY: f"{pool}-r{rack}"})
        for rack, size in enumerate(rack_sizes)
        for host in range(size)
    ]


@contextlib.contextmanager
def idle_namespace():
    """No kubelet lets its pods go, so they are forced out in the end."""

    def emptied():
        kube.kubectl("delete", "--raw", f"/api/v1/namespaces/{name}/pods?gracePeriodSeconds=0")
        return not kube.kubectl("get", "pods", "-o", "name", namespace=name)

    with kube.temporary_namespace() as name:
        try:
            yield name
        finally:
            kube.kubectl("delete", "rayclusters", "--all", namespace=name)
            kube.wait_until(emptied, f"{name} to empty")


def idle_cluster(name, pool, *groups, with_head=False):
    """Its workers go to a pool of fake nodes. Its head stays Pending unless it is asked for."""
    for group in groups:
        kuberay.ray_container(group).setdefault("env", [])
    manifest = kuberay.ray_cluster(name, *groups)
    for group in manifest["spec"]["workerGroupSpecs"]:
        # No kubelet would confirm a graceful deletion.
        group["template"]["spec"] |= {"nodeSelector": {POOL_KEY: pool}, "terminationGracePeriodSeconds": 0}
    if not with_head:
        manifest["spec"]["headGroupSpec"]["template"]["spec"]["nodeSelector"] = {POOL_KEY: "none"}
    return manifest


def other_pod(node, *, gpus=0, cpu="0"):
    """Someone else's pod, which holds a part of a node."""
    limits = {"cpu": cpu, **({GPU: str(gpus)} if gpus else {})}
    container = {
        "name": "work",
        "image": ray_image(),
        "command": ["sleep", "inf"],
        "resources": {"limits": limits},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"other-{node}"},
        "spec": {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 0},
    }


def annotation(pod, key):
    return pod["metadata"].get("annotations", {}).get(key)


def gates(pod):
    return [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]


def bound_slots(cluster, namespace, count):
    """Waits until this many workers are bound, and returns the node and the node rank of each slot."""

    def bound():
        found = {
            annotation(pod, names.SLOT_ANNOTATION): (node, int(annotation(pod, names.NODE_RANK_ANNOTATION)))
            for pod in kuberay.pods(cluster, namespace, "worker")
            if (node := pod["spec"].get("nodeName")) and annotation(pod, names.SLOT_ANNOTATION)
        }
        return found if len(found) == count else None

    return kube.wait_until(bound, f"{count} steered pods of {cluster} to be bound")


def nodes_in(slots):
    return sorted(node for node, _ in slots.values())


def events(namespace, reason, kind="RayCluster"):
    selector = f"reason={reason},involvedObject.kind={kind},source=rlplacement"
    template = '-o=jsonpath={range .items[*]}{.message}{"\\n"}{end}'
    return kube.kubectl(
        "get", "events", "--field-selector", selector, template, namespace=namespace
    ).splitlines()


def wait_for_event(namespace, reason, kind="RayCluster"):
    return kube.wait_until(lambda: events(namespace, reason, kind), f"an Event {reason}")[0]
