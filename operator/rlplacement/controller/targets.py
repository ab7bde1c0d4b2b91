"""Which Ray cluster a placement is about, and whether it should hold anything there."""

from dataclasses import dataclass

from rlplacement.controller.cache import Cache
from rlplacement.controller.objects import Placement, RayCluster
from rlplacement.controller.verdict import Verdict

_FINISHED = ("Complete", "Failed", "ValidationFailed")
_BETWEEN_RUNS = ("Suspending", "Suspended", "Retrying")


@dataclass(frozen=True)
class Target:
    # A cluster that runs, or is about to. With none, there is nothing to hold or to release.
    cluster: RayCluster | None
    # Why the placement should hold nothing.
    idle: Verdict | None = None


def target_of(placement: Placement, cache: Cache) -> Target:
    target = _referred_to(placement, cache)
    # A RayJob can leave a shared cluster behind, with our groups still in it.
    held = cache.clusters.get(placement.namespace, placement.status.get("cluster") or "")
    if placement.status.get("plan") and held and not _stopped(held) and held != target.cluster:
        return Target(held, target.idle or _waiting(f"leaving RayCluster {held.name}"))
    return target


def _referred_to(placement: Placement, cache: Cache) -> Target:
    kind, name = placement.target
    finished = None
    if kind == "RayJob":
        job = cache.jobs.get(placement.namespace, name)
        if job is None:
            return Target(None, _waiting(f"RayJob {name} does not exist"))
        if job.state in _FINISHED:
            finished = Verdict("Released", f"RayJob {name} has finished")
        if job.state in _BETWEEN_RUNS:
            return Target(None, _waiting(f"RayJob {name} is {job.state.lower()}"))
        if job.cluster is None:
            return Target(None, finished or _waiting(f"RayJob {name} has no cluster yet"))
        name = job.cluster
    cluster = cache.clusters.get(placement.namespace, name)
    if problem := "does not exist" if cluster is None else _stopped(cluster):
        return Target(None, finished or _waiting(f"RayCluster {name} {problem}"))
    return Target(cluster, finished)


def _stopped(cluster: RayCluster) -> str | None:
    if cluster.deleted is not None:
        return "is being deleted"
    return "is suspended" if cluster.suspended else None


def _waiting(message: str) -> Verdict:
    return Verdict("WaitingForCluster", message)
