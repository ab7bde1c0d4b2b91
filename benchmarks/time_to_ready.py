"""From `apply` to Ready, against one bare Ray job that creates the same groups."""

import asyncio
import base64
import json
import statistics
import sys
import time
import uuid
import zlib

from benchmarks.on_cluster import rerun_on_cluster
from e2e import install, kube, kuberay
from e2e.cluster import lifecycle
from e2e.placements import Ray, component, placement
from rlplacement.reservation.dashboard import Dashboard, open_session
from rlplacement.runtime.kube import PLACEMENTS, Kube

ROUNDS = 5
TARGET = 2.5
WORKERS = 4
SMALL = (
    component("train", gpu=1, workers=8, topology={"preferred": "rack"}),
    component("rollout", gpu=1, replicas=4, workers=2, topology={"required": "host"}),
    component("env", gpu=0, replicas=8),
)
LARGE = (component("env", gpu=0, replicas=100, workers=100),)

BARE_JOB = """
import json, ray, zlib
ray.init()
groups = json.loads(zlib.decompress({groups!r}))
made = [ray.util.placement_group(b, lifetime="detached", bundle_label_selector=s) for b, s in groups]
assert all(group.wait(600) for group in made)
"""
CLEAR = """
            from ray.util.placement_group import PlacementGroup
            for group in ray.util.placement_group_table():
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
"""
# The nodes take a while to give back what was removed, and whoever came next would pay for that.
AWAIT_IDLE = """
            import time
            while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"] or any(
                "_group_" in name for name in ray.cluster_resources()
            ):
                time.sleep(0.5)
"""


async def through_the_operator(api, ray, components):
    """The seconds until Ready, and the groups that were made."""
    began = time.monotonic()
    created = await api.create(PLACEMENTS.path(ray.namespace), placement("job", ray.name, *components))
    while True:
        async for event in api.watch(PLACEMENTS.path(ray.namespace), created["metadata"]["resourceVersion"]):
            if kube.is_true(event["object"], "Ready"):
                seconds, groups = time.monotonic() - began, ray.all_groups()
                kube.delete("rlp", "job", ray.namespace)
                ray.drive(AWAIT_IDLE)
                return seconds, groups


async def as_a_bare_job(dashboard, ray, groups):
    shapes = [
        [[bundle[part] for bundle in g["bundles"]] for part in ("unit_resources", "label_selector")]
        for g in groups
    ]
    source = BARE_JOB.format(groups=zlib.compress(json.dumps(shapes).encode()))
    entrypoint = f"echo {base64.b64encode(source.encode()).decode()} | base64 -d | python"
    job = {"submission_id": uuid.uuid4().hex, "entrypoint": entrypoint}
    began, status = time.monotonic(), "PENDING"
    await dashboard.call("POST", "/api/jobs/", str, body=job)
    while status in ("PENDING", "RUNNING"):
        await asyncio.sleep(0.05)
        status = await dashboard.call(
            "GET", f"/api/jobs/{job['submission_id']}", lambda reply: reply["status"]
        )
    seconds = time.monotonic() - began
    if status != "SUCCEEDED" or len(ray.all_groups()) != len(groups):
        raise RuntimeError(f"the bare job did not create the groups: {status}")
    ray.drive(CLEAR + AWAIT_IDLE)
    return seconds


async def measure(ray):
    ratios = []
    head = kuberay.head_pod(ray.name, ray.namespace)
    async with Kube() as api, open_session() as session:
        dashboard = Dashboard(session, f"http://{head['status']['podIP']}:8265", kuberay.token_of(head))
        # Ray's first job starts its job agent and is slower, whoever sends it.
        await through_the_operator(api, ray, SMALL)
        for components, rounds in ((SMALL, ROUNDS), (LARGE, 1)):
            ours, bare = [], []
            for _ in range(rounds):
                seconds, groups = await through_the_operator(api, ray, components)
                ours.append(seconds)
                bare.append(await as_a_bare_job(dashboard, ray, groups))
            ratios.append(statistics.median(ours) / statistics.median(bare))
            print(
                f"{sum(len(group['bundles']) for group in groups):6} bundles in {len(groups):3} groups: "
                f"Ready after {statistics.median(ours):.2f} s, bare job {statistics.median(bare):.2f} s, "
                f"ratio {ratios[-1]:.2f} (at most {TARGET})"
            )
    return ratios


def main() -> int:
    if not lifecycle.is_connected():
        return rerun_on_cluster(__spec__.name)
    install.install_operator()
    with kube.temporary_namespace("ready") as namespace:
        group = kuberay.worker_group(replicas=WORKERS, cpus=10_000 // WORKERS)
        kube.apply(kuberay.ray_cluster("ray", group), namespace=namespace)
        ray = Ray("ray", namespace)
        ray.wait_for_workers(WORKERS)
        return int(max(asyncio.run(measure(ray))) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
