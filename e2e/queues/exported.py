"""Jobs that go through `rlplacement export`, and the partly used nodes that they are queued on."""

from e2e import kube, kuberay, placements
from e2e.cluster.layout import GPUS_PER_NODE, RACK_OF
from e2e.steering.clusters import idle_cluster, other_pod

POOL = "queued"
# The nodes of each rack of the pool. The job fits on them in one way only: 4, 4 + 2, 2 and 2.
POOL_RACKS = (1, 1, 1, 3, 3, 4, 6, 1)


def export(*objects, flags):
    return placements.run_cli("export", *objects, flags=flags)["items"]


def small_job():
    """Three pods for the real nodes, of which two must share a rack."""
    train = placements.component("train", workers=2, topology={"required": "rack"})
    job = placements.placement("job", "ray", train, placements.component("rollout"))
    return job, kuberay.ray_cluster("ray", kuberay.worker_group(replicas=3))


def large_job():
    """Fourteen pods for the pool of fake nodes: two segments of four hosts, and three replicas of two."""
    train = placements.component("train", gpu=1, workers=32, segments=[{"size": 16, "required": "rack"}])
    rollout = placements.component("rollout", gpu=1, replicas=3, workers=8, topology={"required": "rack"})
    cluster = idle_cluster("ray", POOL, kuberay.worker_group(replicas=14), with_head=True)
    return placements.placement("job", "ray", train, rollout), cluster


def occupy(namespace, *nodes):
    """Has other people's pods hold the GPUs of these nodes, and of no others."""
    for pod in kube.items("pods", namespace):
        if (name := pod["metadata"]["name"]).startswith("other-"):
            kube.delete("pod", name, namespace)
    kube.create(*(other_pod(node, gpus=GPUS_PER_NODE) for node in nodes), namespace=namespace)


def racks_of_train(namespace):
    found = placements.wait_for("job", namespace, timeout=480)
    groups = placements.Ray("ray", namespace).groups(found)
    return [RACK_OF[host] for key, group in groups.items() if "train" in key for host in group["hosts"]]


def pods_in_each_rack(namespace, count):
    """Waits until this many workers are bound to the pool, and counts them by rack, the most first."""

    def bound():
        nodes = [pod["spec"].get("nodeName") for pod in kuberay.pods("ray", namespace, "worker")]
        return nodes if len(nodes) == count and all(nodes) else None

    racks = [node.rsplit("-", 1)[0] for node in kube.wait_until(bound, f"{count} bound workers")]
    return sorted(map(racks.count, set(racks)), reverse=True)
