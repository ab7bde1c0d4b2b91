"""Builds a placement's status, and the Events that a change to it deserves. It is pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.api.replicas import count_replicas
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.api.status import Condition, PlacementStatus, Reason, condition_of
from rlplacement.controller.at_risk import report_risk
from rlplacement.controller.objects import Placement
from rlplacement.planner.replicas.shortfall import shortfall_of
from rlplacement.runtime.kube import Json
from rlplacement.steering.sizing.report import SizingReport
from rlplacement.topology.live_hosts import LiveHost
from rlplacement.topology.objects import RayCluster

_MAX_MESSAGE = 8192
_WARNINGS = ("DoesNotFit", "InvalidSpec", "RayUnreachable", "UnsupportedRay", "UnreadablePlan")


@dataclass(frozen=True)
class ReadyCondition:
    """What we have to say about a placement, in its status and to drivers inside Ray."""

    reason: Reason
    message: str = ""
    # Whether drivers may use the plan in force, which they can even while the latest spec is refused.
    serving: bool = False
    job_failed: bool = False


RESERVED = ReadyCondition("Reserved", serving=True)


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def build_status(
    placement: Placement,
    ready: ReadyCondition,
    *,
    cluster: RayCluster | None,
    reservation: Reservation | None,
    damage: str | None,
    now: float,
    hosts: Sequence[LiveHost] | None = None,
    broken: Collection[str] = (),
    sizing: SizingReport | None = None,
) -> Json:
    """`damage` describes the `broken` groups, if any. It and `hosts` are None if Ray can't be asked."""
    risk = report_risk(reservation, hosts)
    summary = reservation.summary if reservation else None
    message = ready.message
    if ready.reason == "Reserved" and reservation:
        message = _describe(reservation)
    ready_fields = ("True" if ready.reason == "Reserved" else "False", ready.reason, message)
    if ready.job_failed:
        degraded = ("True", "JobFailed", message)
    elif summary is None:
        degraded = ("False", "NothingReserved", "")
    elif damage is None:
        degraded = ("Unknown", "RayUnreachable", "")
    elif damage:
        degraded = ("True", "GroupsBroken", damage)
    elif reservation and (lacking := shortfall_of(reservation)):
        degraded = ("True", "ReplicasMissing" if lacking.replicas else "SparesMissing", str(lacking))
    else:
        degraded = ("False", "Healthy", "")
    sized = (
        [("True" if sizing.reason == "Sized" else "False", sizing.reason, sizing.message)] if sizing else []
    )
    status = PlacementStatus.model_validate(
        {
            "observedGeneration": placement.generation,
            "conditions": [
                _condition(placement, "Ready", *ready_fields, now),
                _condition(placement, "Degraded", *degraded, now),
                _condition(placement, "AtRisk", risk.status, risk.reason, risk.message, now),
                *(_condition(placement, "Sized", *fields, now) for fields in sized),
            ],
            "nodesAtRisk": risk.nodes,
            "cluster": cluster.name if cluster else None,
            "plan": summary,
            **_scale_fields(placement, cluster, reservation, broken),
        }
    )
    return status.model_dump(mode="json", by_alias=True, exclude_none=True)


def _scale_fields(
    placement: Placement, cluster: RayCluster | None, reservation: Reservation | None, broken: Collection[str]
) -> Json:
    """What `kubectl get` shows, and what a HorizontalPodAutoscaler reads through the scale subresource."""
    in_force = reservation.spec if reservation else None
    spec = placement.spec if isinstance(placement.spec, PlacementSpec) else in_force
    if spec is None:
        return {}
    counts = count_replicas(spec, reservation.plan if reservation else None, broken)
    counts = [each for each in counts if not spec.scale or each.component == spec.scale.component]
    selector = cluster and f"{names.KUBERAY_CLUSTER}={cluster.name},{names.KUBERAY_NODE_TYPE}=worker"
    return {
        "replicas": sum(each.placed for each in counts),
        "wantedReplicas": sum(each.wanted for each in counts),
        "selector": selector if spec.scale else None,
    }


def events_for(old: Json, new: Json) -> list[Event]:
    events = []
    for kind in ("AtRisk", "Degraded"):
        before, after = condition_of(old, kind), condition_of(new, kind)
        if after["status"] == "True" and before.get("message") != after["message"]:
            events.append(Event("Warning", after["reason"], after["message"]))
    before, after = condition_of(old, "Sized"), condition_of(new, "Sized")
    if after.get("reason") not in (None, "Sized", "Sizing", "DoesNotFit", before.get("reason")):
        events.append(Event("Warning", after["reason"], after["message"]))
    before, after = condition_of(old, "Ready"), condition_of(new, "Ready")
    reason = after["reason"]
    new_refusal = reason in ("DoesNotFit", "InvalidSpec") and before.get("message") != after["message"]
    is_told = any(event.reason == "JobFailed" for event in events)
    if (before.get("reason") != reason or new_refusal) and not is_told:
        events.append(Event("Warning" if reason in _WARNINGS else "Normal", reason, after["message"]))
    return events


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _condition(
    placement: Placement, kind: str, status: str, reason: str, message: str, now: float
) -> Condition:
    old = condition_of(placement.status, kind)
    return Condition.model_validate(
        {
            "type": kind,
            "status": status,
            "reason": reason,
            "message": message[:_MAX_MESSAGE],
            "observedGeneration": placement.generation,
            "lastTransitionTime": old["lastTransitionTime"]
            if old.get("status") == status
            else timestamp(now),
        }
    )


def _describe(reservation: Reservation) -> str:
    plan, summary = reservation.plan, reservation.summary
    # A level that no host has a label for would only repeat the next one's count.
    unknown = {
        level for at, level in enumerate(plan.levels) if not any(host.domains[at] for host in plan.hosts)
    }
    spans = ", ".join(
        counted(count, level) for level, count in summary.domains.items() if level not in unknown
    )
    size = f"{counted(summary.workers, 'worker')} on {counted(summary.gpus, 'GPU')}"
    return "; ".join(
        [f"{size} in {counted(summary.groups, 'group')}, spanning {spans}", *plan.broken_preferences]
    )
