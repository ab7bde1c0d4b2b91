import pytest

from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import RayJob
from rlplacement.controller.targets import target_of
from rlplacement.topology.objects import Pod
from tests.snapshots import cluster, placement

ON_JOB = {"clusterRef": {"kind": "RayJob", "name": "rl"}}


def cache_with(*, state=None, job_cluster="ray", **fields):
    cache = Cache()
    cache.clusters.put(cluster(**fields))
    if state is not None:
        cache.jobs.put(
            RayJob(
                namespace="ns",
                name="rl",
                uid="j",
                cluster=job_cluster,
                state=state,
                failure="why" if state == "Failed" else None,
            )
        )
    return cache


@pytest.mark.parametrize(
    ("cache", "spec", "has_cluster", "idle"),
    [
        (cache_with(), {}, True, None),
        (cache_with(suspended=True), {}, False, "RayCluster ray is suspended"),
        (cache_with(deleted=1), {}, False, "RayCluster ray is being deleted"),
        (cache_with(namespace="other"), {}, False, "RayCluster ray does not exist"),
        (cache_with(), ON_JOB, False, "RayJob rl does not exist"),
        (cache_with(state="", job_cluster=None), ON_JOB, False, "RayJob rl has no cluster yet"),
        (cache_with(state="Initializing"), ON_JOB, True, None),
        (cache_with(state="Retrying"), ON_JOB, False, "RayJob rl is retrying"),
        (cache_with(state="Complete"), ON_JOB, True, "RayJob rl has finished"),
        (cache_with(state="Failed", job_cluster="gone"), ON_JOB, False, "RayJob rl has failed: why"),
    ],
)
def test_the_target_follows_the_cluster_or_job(cache, spec, has_cluster, idle):
    target = target_of(placement(spec=spec), cache)
    assert (target.cluster is not None, target.inactive and target.inactive.message) == (has_cluster, idle)


def test_groups_in_a_shared_cluster_are_not_forgotten_with_their_job():
    target = target_of(
        placement(spec=ON_JOB, status={"cluster": "ray", "plan": {"revision": 1}}), cache_with()
    )
    assert (target.cluster.name, target.inactive.reason) == ("ray", "WaitingForCluster")


def test_a_pod_with_the_label_but_another_owner_is_not_the_clusters():
    cache = cache_with()
    for name, owner in (("head", "cluster-1"), ("impostor", "another")):
        cache.pods.put(
            Pod(namespace="ns", name=name, uid=name, labels={"ray.io/cluster": "ray"}, owner_uid=owner)
        )
    assert [pod.name for pod in cache.pods_of(cluster())] == ["head"]
