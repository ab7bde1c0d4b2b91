"""Which Ray cluster a placement is about, and whether it should hold anything there."""

from dataclasses import dataclass

from rlplacement.controller.cache import Cache, ClusterKey
from rlplacement.controller.objects import Placement, RayJob, RLPlan
from rlplacement.controller.status import ReadyCondition
from rlplacement.topology.objects import Object, RayCluster

_BETWEEN_RUNS = ("Suspending", "Suspended", "Retrying")


@dataclass(frozen=True)
class Target:
    # This cluster runs, or is about to. With none, there is nothing to hold or to release.
    cluster: RayCluster | None
    # Why the placement should hold no groups, if it should not.
    inactive: ReadyCondition | None = None


def target_of(placement: Placement, cache: Cache) -> Target:
    target = _target_in_spec(placement, cache)
    # A RayJob can leave a shared cluster behind, with our groups still in it.
    held = cache.clusters.get(placement.namespace, placement.status.get("cluster") or "")
    if placement.status.get("plan") and held and not held.stopped_because and held != target.cluster:
        return Target(held, target.inactive or _waiting(f"leaving RayCluster {held.name}"))
    return target


def placements_on(cluster: RayCluster, cache: Cache) -> list[Placement]:
    everyone = cache.placements_about(cluster)
    return [each for each in everyone if each.deleted is None and target_of(each, cache).cluster == cluster]


def placements_affected_by(changed: Object, cache: Cache) -> list[Placement]:
    """A placement that is gone counts too, as it last was."""
    if isinstance(changed, RayCluster | RayJob):
        return cache.placements_about(changed)
    if isinstance(changed, RLPlan) and (placement := cache.placements.get(changed.namespace, changed.name)):
        return [placement]
    return [changed] if isinstance(changed, Placement) else []


def clusters_affected_by(changed: Object, cache: Cache) -> set[ClusterKey]:
    """The RayClusters that have to be looked at again after a change to anything but a node or a pod."""
    uids = {changed.uid} if isinstance(changed, RayCluster) else set()
    if isinstance(changed, RLPlan) and cache.cluster(ClusterKey(changed.namespace, changed.owner_uid or "")):
        uids.add(changed.owner_uid or "")
    for placement in placements_affected_by(changed, cache):
        # It may just have left the cluster that its status names.
        last = cache.clusters.get(placement.namespace, placement.status.get("cluster") or "")
        uids |= {each.uid for each in (target_of(placement, cache).cluster, last) if each}
    return {ClusterKey(changed.namespace, uid) for uid in uids}


def only_placement(cluster: RayCluster, cache: Cache) -> str | None:
    """The name that "*" stands for in a pod template. With several placements, it stands for none."""
    placements = placements_on(cluster, cache)
    return placements[0].name if len(placements) == 1 else None


def _target_in_spec(placement: Placement, cache: Cache) -> Target:
    kind, name = placement.cluster_ref
    finished = None
    if kind == "RayJob":
        job = cache.jobs.get(placement.namespace, name)
        if job is None:
            return Target(None, _waiting(f"RayJob {name} does not exist"))
        if job.failure:
            finished = ReadyCondition("Released", f"RayJob {name} has failed: {job.failure}", job_failed=True)
        elif job.state == "Complete":
            finished = ReadyCondition("Released", f"RayJob {name} has finished")
        if job.state in _BETWEEN_RUNS:
            return Target(None, _waiting(f"RayJob {name} is {job.state.lower()}"))
        if job.cluster is None:
            return Target(None, finished or _waiting(f"RayJob {name} has no cluster yet"))
        name = job.cluster
    cluster = cache.clusters.get(placement.namespace, name)
    if problem := "does not exist" if cluster is None else cluster.stopped_because:
        return Target(None, finished or _waiting(f"RayCluster {name} {problem}"))
    return Target(cluster, finished)


def is_meant_to_run(placement: Placement, cache: Cache) -> bool:
    """It is not if its job has succeeded or is suspended, as it is while it waits in a queue."""
    kind, name = placement.cluster_ref
    if kind == "RayJob":
        job = cache.jobs.get(placement.namespace, name)
        return job is None or job.state not in ("Complete", "Suspended")
    cluster = cache.clusters.get(placement.namespace, name)
    return cluster is None or not cluster.suspended


def _waiting(message: str) -> ReadyCondition:
    return ReadyCondition("WaitingForCluster", message)
