"""The time from applying a RayCluster of 1,000 workers until all are bound, steered and not.

The API server, KubeRay, the scheduler and our operator are real. The 1,000 nodes have no kubelets.
"""

import asyncio
import sys
import time

from benchmarks.on_cluster import rerun_on_cluster
from e2e import faults, install, kube, kuberay, placements
from e2e.cluster import lifecycle
from e2e.steering.clusters import idle_cluster, idle_namespace, pool_nodes
from rlplacement.api import names
from rlplacement.runtime.kube import PODS, Kube

RACKS, RACK_SIZE = 50, 20
WORKERS = RACKS * RACK_SIZE
HOSTS_PER_REPLICA = 4
WARM_UP = 40
TARGET = 2
POOL = "bench"
VARIANTS = {
    "unsteered": {},
    "steer": {names.STEER: "job"},
    "replica-within": {names.REPLICA_WITHIN: "rack"},
}
_DEADLINE_SECONDS = 900


def job(pods):
    """Half of the GPUs train, in segments of one replica of pods; the rest are engines of that size."""
    ranks = 4 * HOSTS_PER_REPLICA
    segments = [{"size": 4, "required": "host"}, {"size": ranks, "required": "rack"}]
    return placements.placement(
        "job",
        "ray",
        placements.component("train", gpu=1, workers=2 * pods, segments=segments),
        placements.component(
            "rollout", gpu=1, replicas=2 * pods // ranks, workers=ranks, topology={"required": "rack"}
        ),
    )


async def seconds_until_bound(namespace, manifests, pods):
    path, params, bound = PODS.path(namespace), {"fieldSelector": "spec.nodeName!="}, set()
    async with Kube() as api, asyncio.timeout(_DEADLINE_SECONDS):
        version = (await api.request("GET", path, params=params))["metadata"]["resourceVersion"]
        await asyncio.to_thread(kube.create, *manifests, namespace=namespace)
        started = time.perf_counter()
        while True:
            async for event in api.watch(path, version, params, metadata_only=True):
                metadata = event["object"]["metadata"]
                version = metadata["resourceVersion"]
                if event["type"] == "DELETED":
                    bound.discard(metadata["uid"])
                elif event["type"] == "ADDED":
                    bound.add(metadata["uid"])
                if len(bound) == pods:
                    return time.perf_counter() - started


def measure(variant, pods=WORKERS):
    """The seconds, and how many of KubeRay's replicas span more than one rack."""
    replicas = pods // HOSTS_PER_REPLICA
    group = kuberay.worker_group(replicas=replicas, hosts=HOSTS_PER_REPLICA, annotations=VARIANTS[variant])
    manifests = [*([job(pods)] if variant == "steer" else []), idle_cluster("ray", POOL, group)]
    with idle_namespace() as namespace:
        seconds = asyncio.run(seconds_until_bound(namespace, manifests, pods))
        replica = names.KUBERAY_REPLICA_NAME.replace(".", "\\.")
        columns = f"-o=custom-columns=:.metadata.labels.{replica},:.spec.nodeName"
        rows = kube.kubectl("get", "pods", "-l", names.KUBERAY_REPLICA_NAME, columns, namespace=namespace)
    racks = {}
    for name, node in (row.split() for row in rows.splitlines() if row.strip()):
        racks.setdefault(name, set()).add(node.rsplit("-", 1)[0])
    return seconds, sum(len(own) > 1 for own in racks.values())


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator()
    with faults.fake_nodes(pool_nodes(POOL, *[RACK_SIZE] * RACKS)):
        measure("steer", WARM_UP)
        results = {}
        for variant in VARIANTS:
            results[variant] = seconds, split = measure(variant)
            ratio = seconds / results["unsteered"][0]
            print(f"{variant:15} {seconds:6.1f} s  {ratio:4.2f}x  {split:3} replicas span racks", flush=True)
    worst = max(seconds for seconds, _ in results.values()) / results["unsteered"][0]
    print(f"Steering takes at most {worst:.2f} times as long; the target is {TARGET}.")
    return int(worst > TARGET or results["replica-within"][1] > 0)


if __name__ == "__main__":
    sys.exit(main())
