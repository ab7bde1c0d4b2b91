"""Which Ray cluster a placement is about, and whether it should hold anything there."""

from dataclasses import dataclass

from rlplacement.controller.cache import Cache, ClusterKey
from rlplacement.controller.objects import Placement, RayJob, RLPlan
from rlplacement.controller.status import ReadyCondition
from rlplacement.topology.objects import Node, Object, Pod, RayCluster

_BETWEEN_RUNS = ("Suspending", "Suspended", "Retrying")


@dataclass(frozen=True)
class Target:
    # This cluster runs, or is about to. With none, there is nothing to hold or to release.
    cluster: RayCluster | None
    # Why the placement should hold no groups, if it should not.
    inactive: ReadyCondition | None = None

    @property
    def cluster_uid(self) -> str:
        return self.cluster.uid if self.cluster else ""


def target_of(placement: Placement, cache: Cache) -> Target:
    target = _target_in_spec(placement, cache)
    # A RayJob can leave a shared cluster behind, with our groups still in it.
    held = cache.clusters.get(placement.namespace, placement.status.get("cluster") or "")
    if placement.status.get("plan") and held and not held.stopped_because and held != target.cluster:
        return Target(held, target.inactive or _waiting(f"leaving RayCluster {held.name}"))
    return target


def placements_of(key: ClusterKey, cache: Cache) -> list[tuple[Placement, Target]]:
    """A cluster's placements, oldest first, with those that are being deleted."""
    cluster = cache.cluster(key)
    candidates = (
        cache.placements_about(cluster) if cluster else cache.placements.within(key.namespace).values()
    )
    pairs = ((each, target_of(each, cache)) for each in sorted(candidates, key=lambda p: (p.created, p.name)))
    return [(placement, target) for placement, target in pairs if target.cluster_uid == key.uid]


def placements_on(cluster: RayCluster, cache: Cache) -> list[Placement]:
    everyone = placements_of(ClusterKey.of(cluster), cache)
    return [each for each, _ in everyone if each.deleted is None]


def placements_affected_by(changed: Object, cache: Cache) -> list[Placement]:
    """A placement that is gone counts too, as it last was."""
    if isinstance(changed, RayCluster | RayJob):
        return cache.placements_about(changed)
    if isinstance(changed, RLPlan) and (placement := cache.placements.get(changed.namespace, changed.name)):
        return [placement]
    return [changed] if isinstance(changed, Placement) else []


def clusters_affected_by(changed: Object, cache: Cache) -> set[ClusterKey]:
    """The RayClusters that have to be looked at again after this change."""
    if isinstance(changed, Pod):
        return {ClusterKey.owning(changed)}
    if isinstance(changed, Node):
        return cache.clusters_on(changed.name)
    uids = {changed.uid} if isinstance(changed, RayCluster) else set()
    if isinstance(changed, RLPlan) and cache.cluster(ClusterKey.owning(changed)):
        uids.add(changed.owner_uid or "")
    for placement in placements_affected_by(changed, cache):
        uids.add(target_of(placement, cache).cluster_uid)
        # It may just have left the cluster that its status names.
        if last := cache.clusters.get(placement.namespace, placement.status.get("cluster") or ""):
            uids.add(last.uid)
    return {ClusterKey(changed.namespace, uid) for uid in uids}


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
