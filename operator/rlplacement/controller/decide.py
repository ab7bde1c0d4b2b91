"""Chooses the next step for one placement. Pure: a snapshot in, a step out."""

import re
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.record import Record, Reservation
from rlplacement.api.spec import PlacementSpec, Repair
from rlplacement.controller.health import Health
from rlplacement.controller.snapshot import Purpose, Snapshot
from rlplacement.controller.verdict import RESERVED, Verdict
from rlplacement.controller.view import Outage, RayView, digest

# Ray may miss this many polls before the status stops saying Ready.
_POLLS_OF_DOUBT = 3
_WORKER_COUNT = re.compile(r"^\d+ of \d+(?= workers are up)")


@dataclass(frozen=True)
class Protect:
    """Add the finalizer, before anything is created."""


@dataclass(frozen=True)
class Release:
    """Free a deleted placement's groups, then let it go."""


@dataclass(frozen=True)
class LetGo:
    """Remove the finalizer without asking Ray."""


@dataclass(frozen=True)
class Report:
    """Nothing to do in Ray. With no verdict, the status stays as it is."""

    verdict: Verdict | None
    # What is stored from now on, if that changes.
    record: Record | None = None


@dataclass(frozen=True)
class Announce:
    """Publish the verdict inside Ray. Groups that the record's reservation lacks are removed."""

    verdict: Verdict
    record: Record


@dataclass(frozen=True)
class Replan:
    """Survey, plan and reserve."""

    purpose: Purpose
    # For the status meanwhile, and for drivers once it has worked.
    verdict: Verdict
    then: Verdict = RESERVED


Step = Protect | Release | LetGo | Report | Announce | Replan


def decide(snapshot: Snapshot) -> Step:
    if snapshot.placement.deleted is not None:
        step = _deletion(snapshot, snapshot.placement.deleted)
    elif names.FINALIZER not in snapshot.placement.finalizers:
        return Protect()
    else:
        step = _upkeep(snapshot)
    failure = snapshot.failure
    if failure and snapshot.now < failure.retry_at and isinstance(step, Release | Announce | Replan):
        return Report(failure.verdict if failure.lasting else None)
    return step


def announcement_digest(
    verdict: Verdict, generation: int, reservation: Reservation | None, broken: list[str], ray: RayView
) -> str:
    """Equal for two announcements that would tell drivers the same."""
    plan = reservation and (reservation.revision, ray.hosts.published_digest)
    return digest(
        [ray.session, generation, verdict.reason, public(verdict).message, verdict.serving, plan, broken]
    )


def public(verdict: Verdict) -> Verdict:
    """Without the count of workers, each change of which would cost a job."""
    return replace(verdict, message=_WORKER_COUNT.sub("not all", verdict.message))


def _deletion(snapshot: Snapshot, deleted: float) -> Step:
    placement = snapshot.placement
    if names.FINALIZER not in placement.finalizers:
        return Report(None)
    never_acted = not (snapshot.record.sequence or snapshot.unreadable or placement.status.get("plan"))
    if snapshot.target.cluster is None or snapshot.ray is None or never_acted:
        return LetGo()
    overdue = snapshot.now > deleted + snapshot.settings.release_timeout_seconds
    if isinstance(snapshot.ray, Outage):
        waiting = Verdict("RayUnreachable", f"waiting to release the groups: {snapshot.ray.verdict.message}")
        return LetGo() if overdue else Report(waiting)
    return LetGo() if overdue and snapshot.failure else Release()


def _upkeep(snapshot: Snapshot) -> Step:
    record, idle, ray = snapshot.record, snapshot.target.idle, snapshot.ray
    spec = snapshot.placement.spec
    if snapshot.unreadable:
        advice = "delete the RLPlan of this name to have it recovered from Ray"
        return Report(Verdict("UnreadablePlan", f"{snapshot.unreadable}; or {advice}"))
    if isinstance(ray, RayView):
        return _announced(snapshot, ray, idle, None) if idle else _with_ray(snapshot, ray)
    if isinstance(spec, InvalidSpec) and not record.reservation:
        return Report(Verdict("InvalidSpec", str(spec)))
    if ray is None:
        blank = Record(revision=record.revision, sequence=record.sequence)
        return Report(idle, blank if record.reservation else None)
    if idle or not record.reservation:
        return Report(idle or ray.verdict)
    if snapshot.now - ray.since < _POLLS_OF_DOUBT * snapshot.settings.poll_interval_seconds:
        return Report(None)
    lost_touch = ray.verdict.reason == "WaitingForCluster"
    return Report(replace(ray.verdict, reason="RayUnreachable") if lost_touch else ray.verdict)


def _with_ray(snapshot: Snapshot, ray: RayView) -> Step:
    health, spec = snapshot.health, snapshot.placement.spec
    held = health.reservation if health else None
    # What keeps the latest spec from being the one in force.
    obstacle = None
    if isinstance(spec, InvalidSpec):
        obstacle = Verdict("InvalidSpec", str(spec))
    elif held is None or held.generation != snapshot.placement.generation:
        setback = snapshot.standing_setback("spec")
        obstacle = setback.verdict if setback else _awaited_workers(snapshot, ray)
        if obstacle is None:
            return Replan("spec", _meanwhile(snapshot, "spec", Verdict("Reserving", "planning")))
    if health is None:
        assert obstacle is not None
        return _announced(snapshot, ray, obstacle, None)

    whole = RESERVED
    if obstacle:
        kept = f"{obstacle.message}; the plan of generation {health.reservation.generation} stays in force"
        whole = Verdict(obstacle.reason, kept, serving=True)
    if not health.broken:
        return _announced(snapshot, ray, whole, health)
    setback = snapshot.standing_setback("repair")
    delay = setback.verdict if setback else _repair_delay(snapshot, ray, health)
    if delay:
        if (note := snapshot.steering_note) and note != delay:
            delay = replace(delay, message=f"{delay.message}; {note.message}")
        return _announced(snapshot, ray, delay, health)
    return Replan(
        "repair", _meanwhile(snapshot, "repair", Verdict("Repairing", "replanning the broken groups")), whole
    )


def _meanwhile(snapshot: Snapshot, purpose: Purpose, otherwise: Verdict) -> Verdict:
    """A refusal stays in the status while we try again, so that the condition does not flicker."""
    setback = snapshot.setbacks.get(purpose)
    current = snapshot.placement.status.get("observedGeneration") == snapshot.placement.generation
    return setback.verdict if setback and current else otherwise


def _awaited_workers(snapshot: Snapshot, ray: RayView) -> Verdict | None:
    """A plan is there to stay, so it is not made from half a cluster."""
    assert snapshot.target.cluster is not None
    desired = snapshot.target.cluster.desired_workers
    if snapshot.steering_note and ray.hosts.workers < desired:
        return snapshot.steering_note
    if (
        ray.hosts.workers >= desired
        or snapshot.now - ray.settled_since >= snapshot.settings.settle_timeout_seconds
    ):
        return None
    return Verdict("WaitingForWorkers", f"{ray.hosts.workers} of {desired} workers are up")


def _repair_delay(snapshot: Snapshot, ray: RayView, health: Health) -> Verdict | None:
    """Why the broken groups are not replanned yet, if they are not."""
    if health.holds_nothing:
        return _awaited_workers(snapshot, ray)
    healing = [since for key, since in _broken_since(snapshot, health).items() if key not in health.missing]
    if not healing:
        return None
    policy = _repair_policy(snapshot, health)
    if not policy.replan:
        return Verdict("Repairing", "waiting for the lost hosts to return, as spec.repair.replan is false")
    # Broken groups are replanned together. A later loss extends the wait, but at most to twice the period.
    grace = policy.grace_period_seconds
    if snapshot.now < min(max(healing) + grace, min(healing) + 2 * grace):
        return Verdict("Repairing", f"giving the broken groups {grace} s to heal before they are replanned")
    return None


def _repair_policy(snapshot: Snapshot, health: Health) -> Repair:
    spec = snapshot.placement.spec
    return (spec if isinstance(spec, PlacementSpec) else health.reservation.spec).repair


def _broken_since(snapshot: Snapshot, health: Health | None) -> dict[str, float]:
    return {
        key: snapshot.record.broken_since.get(key, snapshot.now) for key in (health.broken if health else ())
    }


def _announced(snapshot: Snapshot, ray: RayView, verdict: Verdict, health: Health | None) -> Step:
    """Reports the verdict once drivers have been told the same; tells them first otherwise."""
    reservation = health.reservation if health else None
    broken_since = _broken_since(snapshot, health)
    wanted = announcement_digest(
        verdict, snapshot.placement.generation, reservation, sorted(broken_since), ray
    )
    if snapshot.record.announced == wanted:
        return Report(verdict)
    return Announce(
        verdict,
        replace(snapshot.record, reservation=reservation, announced=wanted, broken_since=broken_since),
    )
