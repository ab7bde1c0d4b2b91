"""A job of a trainer and rollout engines, each worker of which fills a node."""

from e2e import kube, kuberay
from e2e.placements import component, placement

SIZED = {"rlplacement.io/steer": "job", "rlplacement.io/sized-by": "job"}
TRAIN = component("train", workers=2, topology={"required": "rack"})


def sized_group(**fields):
    return kuberay.worker_group(replicas=0, annotations=SIZED, **fields)


def job(replicas, least=None, **fields):
    rollout = component("rollout", replicas=replicas) | ({} if least is None else {"minReplicas": least})
    return placement("job", "ray", TRAIN, rollout, scale={"component": "rollout"}, **fields)


def scale(namespace, replicas):
    kube.kubectl("scale", "rlp/job", f"--replicas={replicas}", namespace=namespace)


def wait_for_replicas(namespace, placed, *, pods=None):
    """Returns the placement once it is Ready with this many engines, and has this many worker pods."""

    def reached():
        found = kube.get("rlp", "job", namespace)
        status = found.get("status", {})
        is_current = status.get("observedGeneration") == found["metadata"]["generation"]
        has_pods = pods is None or len(kuberay.pods(status.get("cluster", ""), namespace, "worker")) == pods
        return (
            is_current
            and kube.is_true(found, "Ready")
            and status["replicas"] == placed
            and has_pods
            and found
        )

    return kube.wait_until(reached, f"{placed} engines on {pods} pods", timeout=360)
