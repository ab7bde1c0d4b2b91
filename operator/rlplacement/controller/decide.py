"""Chooses the next step for one placement. It is pure: what was observed goes in, and a step comes out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rlplacement.api import names
from rlplacement.api.errors import InvalidSpec
from rlplacement.api.record import Record, Reservation
from rlplacement.api.replicas import count_replicas
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import some
from rlplacement.api.status import condition_of
from rlplacement.controller.at_risk import hosts_at_risk
from rlplacement.controller.health import Health
from rlplacement.controller.moves import for_drivers
from rlplacement.controller.observed import MENDING, ObservedPlacement, Purpose
from rlplacement.controller.ray_view import Outage, RayView, digest
from rlplacement.controller.status import RESERVED, ReadyCondition
from rlplacement.steering.sizing.report import NOT_JUDGED_YET
from rlplacement.topology.levels import label_value

# Ray may miss this many polls before the status stops saying Ready.
_TOLERATED_MISSED_POLLS = 3
# A job that can start without some workers waits this long for those that have no node.
_UNBOUND_WORKER_SECONDS = 10
# This allows for pulling an image of tens of gigabytes.
_LONGEST_POD_START_SECONDS = 1800
_WORKER_COUNT = re.compile(r"^\d+ of \d+(?= workers are up)")


@dataclass(frozen=True)
class AddFinalizer:
    """This comes before anything is created."""


@dataclass(frozen=True)
class RemoveFinalizer:
    """Let a deleted placement go without asking Ray."""

    # Whether Ray may still hold its groups, which must then be swept when it answers again.
    leaves_groups: bool = False


@dataclass(frozen=True)
class UpdateStatus:
    """There is nothing to do in Ray. With no condition, the status stays as it is."""

    condition: ReadyCondition | None
    # This is set if what is stored must change too.
    record: Record | None = None


@dataclass(frozen=True)
class ReleaseGroups:
    """Remove a deleted placement's groups, and then its finalizer."""


@dataclass(frozen=True)
class Publish:
    """Tell drivers the condition, inside Ray. Groups that are not in the record's reservation are removed."""

    condition: ReadyCondition
    record: Record


@dataclass(frozen=True)
class Replan:
    """Survey the cluster, plan, and create the groups."""

    purpose: Purpose
    # The status shows the first meanwhile, and drivers are told the second once it has worked.
    condition: ReadyCondition
    on_success: ReadyCondition = RESERVED
    # Until this time, broken groups may still heal, so a repair takes no room from them.
    grace_ends_at: float | None = None


KubernetesStep = AddFinalizer | RemoveFinalizer | UpdateStatus
# Each of these needs a Ray job.
JobStep = ReleaseGroups | Publish | Replan


def decide(observed: ObservedPlacement) -> KubernetesStep | JobStep:
    if observed.placement.deleted is not None:
        step = _decide_deletion(observed, observed.placement.deleted)
    elif problem := _why_nothing_can_be_stored(observed):
        return UpdateStatus(problem)
    elif names.FINALIZER not in observed.placement.finalizers:
        return AddFinalizer()
    elif not isinstance(observed.ray, RayView):
        return _decide_without_ray(observed, observed.ray)
    elif observed.target.inactive:
        step = _publish_then_report(observed, observed.target.inactive, None)
    else:
        step = _decide_with_ray(observed)
    failure = observed.job_failure
    if failure and observed.now < failure.retry_at and isinstance(step, JobStep):
        return UpdateStatus(failure.to_report)
    return step


def urgency(step: JobStep) -> tuple[int, bool]:
    """What frees resources or warns drivers comes first, and surplus replicas come last."""
    is_surplus = isinstance(step, Replan) and step.purpose == "surplus"
    return (ReleaseGroups, Publish, Replan).index(type(step)), is_surplus


def may_start(step: JobStep, running: Iterable[JobStep]) -> bool:
    """A cluster's placements are planned one at a time, except that a job at work waits for no new one."""
    if not isinstance(step, Replan):
        return True
    others = (each for each in running if isinstance(each, Replan))
    return all(step.purpose in MENDING and each.purpose not in MENDING for each in others)


def published_digest(
    observed: ObservedPlacement, condition: ReadyCondition, reservation: Reservation | None, broken: list[str]
) -> str:
    """This is equal for two publications that would tell drivers the same."""
    ray, generation = observed.view, observed.placement.generation
    plan = reservation and (reservation.revision, ray.hosts.published_digest)
    return digest(
        [
            ray.session,
            generation,
            condition.reason,
            message_for_drivers(condition),
            condition.serving,
            plan,
            broken,
            [dict(host) for host in hosts_at_risk(reservation, ray.hosts.all)],
            {key: dict(move) for key, move in for_drivers(observed.moves.to_store, observed.now).items()},
            reservation and [spare.pin for spare in reservation.spares],
            sorted(host.ray.id for host in observed.hosts_to_keep_running(reservation)),
        ]
    )


def message_for_drivers(condition: ReadyCondition) -> str:
    """The count of workers is left out, because each change of it would cost a Ray job."""
    return _WORKER_COUNT.sub("not all", condition.message)


def _decide_deletion(observed: ObservedPlacement, deleted: float) -> KubernetesStep | JobStep:
    placement = observed.placement
    if names.FINALIZER not in placement.finalizers:
        return UpdateStatus(None)
    never_acted = not (observed.record.sequence or observed.unreadable or placement.status.get("plan"))
    if observed.target.cluster is None or observed.ray is None or never_acted:
        return RemoveFinalizer()
    overdue = observed.now > deleted + observed.settings.release_timeout_seconds
    if isinstance(observed.ray, Outage):
        message = f"waiting to release the groups: {observed.ray.condition.message}"
        return (
            RemoveFinalizer(leaves_groups=True)
            if overdue
            else UpdateStatus(ReadyCondition("RayUnreachable", message))
        )
    return RemoveFinalizer(leaves_groups=True) if overdue and observed.job_failure else ReleaseGroups()


def _why_nothing_can_be_stored(observed: ObservedPlacement) -> ReadyCondition | None:
    if observed.unreadable:
        advice = "delete the RLPlan of this name to have it recovered from Ray"
        return ReadyCondition("UnreadablePlan", f"{observed.unreadable}; or {advice}")
    try:
        # A placement that holds groups under such a name already owns that RLPlan, and keeps running.
        if not observed.record.reservation:
            names.check_placement_name(observed.placement.name)
    except InvalidSpec as error:
        return ReadyCondition("InvalidSpec", str(error))
    return None


def _decide_without_ray(observed: ObservedPlacement, outage: Outage | None) -> UpdateStatus:
    record, inactive, spec = observed.record, observed.target.inactive, observed.placement.spec
    if isinstance(spec, InvalidSpec) and not record.reservation:
        return UpdateStatus(ReadyCondition("InvalidSpec", str(spec)))
    if outage is None:
        # The plan goes with its cluster, but the two counters must never fall.
        blank = Record(revision=record.revision, sequence=record.sequence)
        return UpdateStatus(inactive, blank if record.reservation else None)
    if inactive or not record.reservation:
        return UpdateStatus(inactive or outage.condition)
    if observed.now - outage.since < _TOLERATED_MISSED_POLLS * observed.settings.poll_interval_seconds:
        return UpdateStatus(None)
    # A head that was up before is no longer one that we are waiting for.
    head_is_lost = outage.condition.reason == "WaitingForCluster"
    return UpdateStatus(
        replace(outage.condition, reason="RayUnreachable") if head_is_lost else outage.condition
    )


def _decide_with_ray(observed: ObservedPlacement) -> KubernetesStep | JobStep:
    health, spec = observed.health, observed.placement.spec
    # This is what keeps the latest spec from being the one in force, if anything does.
    obstacle = None
    if isinstance(spec, InvalidSpec):
        obstacle = ReadyCondition("InvalidSpec", str(spec))
    elif any(each.phase != "Ready" for each in observed.moves.edits.values()):
        obstacle = ReadyCondition(
            "Reserving", f"waiting for drivers to leave {some(sorted(observed.moves.edits))}"
        )
    elif observed.moves.edits:
        return Replan("spec", _condition_while_planning(observed, "spec"))
    elif health is None or health.reservation.generation != observed.placement.generation:
        if health and observed.record.announced and _plan_serves(health.reservation, spec):
            edited = replace(health.reservation, spec=spec, generation=observed.placement.generation)
            return UpdateStatus(None, replace(observed.record, reservation=edited))
        if observed.steering.sizing == NOT_JUDGED_YET and not (health and health.broken):
            # That takes a moment, and each word to the drivers would take a Ray job.
            return UpdateStatus(None)
        obstacle = (
            _why_not_sized(observed) or observed.why_not_try_again("spec") or _waiting_for_workers(observed)
        )
        if obstacle is None:
            return Replan("spec", _condition_while_planning(observed, "spec"))
    if health is None:
        assert obstacle is not None
        return _publish_then_report(observed, obstacle, None)

    when_healthy = RESERVED
    if obstacle:
        kept = f"{obstacle.message}; the plan of generation {health.reservation.generation} stays in force"
        when_healthy = ReadyCondition(obstacle.reason, kept, serving=True)
    if health.broken or not health.is_enough:
        return _decide_repair(observed, health, when_healthy)
    # The status comes first, and a pending edit has the first right to the workers that it waits for.
    is_reported = condition_of(observed.placement.status, "Ready").get("reason") == when_healthy.reason
    if is_reported and observed.moves.needs_plan and not observed.why_not_try_again("evacuation"):
        return Replan("evacuation", when_healthy, when_healthy)
    may_grow = is_reported and when_healthy.reason != "WaitingForWorkers" and not observed.moves.due
    if (
        health.shortfall
        and may_grow
        and not (_awaits_first_new_host(observed, health) or observed.why_not_try_again("surplus"))
    ):
        return Replan("surplus", when_healthy, when_healthy)
    return _publish_then_report(observed, when_healthy, health)


def _awaits_first_new_host(observed: ObservedPlacement, health: Health) -> bool:
    """Until one of the pods that sizing adds is up, a plan for more replicas would only be refused."""
    in_use, sizing = (
        len(health.reservation.plan.hosts) + len(health.reservation.spares),
        observed.steering.sizing,
    )
    return sizing is not None and observed.awaits_workers and observed.view.hosts.workers <= in_use


def _plan_serves(reservation: Reservation, spec: PlacementSpec) -> bool:
    """Whether an edit needs no new plan, as it changes only how repairs are made or asks for surplus."""

    def shape(each: PlacementSpec) -> object:
        components = [c.model_copy(update={"replicas": 1, "min_replicas": None}) for c in each.components]
        rest = each.model_copy(update={"components": (), "repair": None, "scale": None})
        return components, rest, each.repair.spare_hosts_per

    return shape(reservation.spec) == shape(spec) and all(
        each.needed <= each.placed <= each.wanted for each in count_replicas(spec, reservation.plan)
    )


def _decide_repair(
    observed: ObservedPlacement, health: Health, when_healthy: ReadyCondition
) -> KubernetesStep | JobStep:
    failed, planning = observed.why_not_try_again("repair"), _condition_while_planning(observed, "repair")
    if health.missing and health.has_other_groups and not observed.record.announced:
        # The last job may have left an edit unfinished. Publishing it would remove the groups that drivers
        # still use, so a survey must first show which plan is in force.
        return UpdateStatus(failed) if failed else Replan("repair", planning, when_healthy)
    delay, grace_ends_at = _why_not_repair_yet(observed, health)
    if health.is_enough and not failed and (grace_ends_at or not delay):
        return Replan("repair", when_healthy, when_healthy)
    # Pods are replaced only if there is no room at hand. What turns up now would be a surplus replica's.
    is_awaited = health.broken.keys() <= observed.moves.evacuations.keys()
    if not failed and (not delay or (grace_ends_at and health.has_room_at_hand and not is_awaited)):
        # The grace period is worth reporting only once the room at hand has proved too little.
        condition = delay if delay and "repair" in observed.failed_attempts else planning
        return Replan("repair", condition, when_healthy, grace_ends_at)
    delay = delay if grace_ends_at else failed or delay
    assert delay is not None
    if (gated := observed.steering.why_gated) and gated != delay:
        delay = replace(delay, message=f"{delay.message}; {gated.message}")
    return _publish_then_report(observed, delay, health)


def _why_not_sized(observed: ObservedPlacement) -> ReadyCondition | None:
    if observed.steering.sizing == NOT_JUDGED_YET:
        return ReadyCondition("WaitingForWorkers", NOT_JUDGED_YET.message)
    if observed.steering.sizing and observed.steering.sizing.refused:
        return ReadyCondition("DoesNotFit", observed.steering.sizing.message)
    return None


def _condition_while_planning(observed: ObservedPlacement, purpose: Purpose) -> ReadyCondition:
    """A refusal stays in the status while we try again, so that the condition does not flicker."""
    last = observed.failed_attempts.get(purpose)
    if last and last.generation == observed.placement.generation:
        return last.condition
    if purpose == "repair":
        return ReadyCondition("Repairing", "replanning the broken groups")
    return ReadyCondition("Reserving", "planning")


def _waiting_for_workers(observed: ObservedPlacement) -> ReadyCondition | None:
    """Says why planning must wait for workers, if it must. A plan is not improved when more arrive."""
    up, desired = observed.view.hosts.workers, observed.cluster.desired_workers
    spec, waited = observed.placement.spec, observed.now - observed.view.workers_changed_at
    can_start_smaller = isinstance(spec, PlacementSpec) and spec.can_start_smaller
    given_up_on = (
        observed.unbound_workers if up and can_start_smaller and waited >= _UNBOUND_WORKER_SECONDS else 0
    )
    if up + given_up_on >= desired:
        return None
    gated = observed.steering.why_gated
    if gated and observed.health and not observed.health.holds_nothing:
        # A job that runs without these pods may not need them for its edit either.
        no_room = gated.reason == "DoesNotFit" and up + observed.unbound_workers >= desired
        return None if no_room or waited >= observed.settings.settle_timeout_seconds else gated
    if gated:
        return gated
    if waited >= observed.settings.settle_timeout_seconds:
        return None
    return ReadyCondition("WaitingForWorkers", f"{up} of {desired} workers are up")


def _why_not_repair_yet(
    observed: ObservedPlacement, health: Health
) -> tuple[ReadyCondition | None, float | None]:
    """If the reason is the grace period, this also returns when that ends."""
    if health.holds_nothing:
        return _waiting_for_workers(observed), None
    healing = [since for key, since in _broken_since(observed, health).items() if key not in health.missing]
    if not healing:
        return None, None
    spec = observed.placement.spec
    policy = (spec if isinstance(spec, PlacementSpec) else health.reservation.spec).repair
    if not policy.replan:
        message = "waiting for the lost hosts to return, as spec.repair.replan is false"
        return ReadyCondition("Repairing", message), None
    # Broken groups are replanned together. A later loss extends the wait, but at most to twice the period.
    grace = policy.grace_period_seconds
    awaited = {health.reservation.pins[host] for host in health.lost_hosts}
    assignment = observed.steering.assignment
    assigned = (
        {(names.SLOT_ID, label_value(h)) for h in assignment.hosts}
        if assignment and assignment.plan
        else set()
    )
    if awaited and assigned and awaited.isdisjoint(assigned):
        # No pod will come to the lost hosts' slots, as an evacuation has asked for others.
        awaited = assigned - {host.pin for host in observed.view.hosts.all}
    elif observed.now < (end := min(max(healing) + grace, min(healing) + 2 * grace)):
        message = f"giving the broken groups {grace} s to heal before they are replanned"
        return ReadyCondition("Repairing", message), end
    starting = [observed.view.starting_pods.get(pin, 0) for pin in awaited]
    if grace and observed.now < (end := min(starting, default=0) + _LONGEST_POD_START_SECONDS):
        return ReadyCondition(
            "Repairing", "waiting for the pods that are starting in place of the lost ones"
        ), end
    return None, None


def _broken_since(observed: ObservedPlacement, health: Health | None) -> dict[str, float]:
    return {
        key: observed.record.broken_since.get(key, observed.now) for key in (health.broken if health else ())
    }


def _publish_then_report(
    observed: ObservedPlacement, condition: ReadyCondition, health: Health | None
) -> UpdateStatus | Publish:
    """Reports the condition if drivers have been told the same already, and otherwise tells them first."""
    reservation, broken_since = health.reservation if health else None, _broken_since(observed, health)
    wanted = published_digest(observed, condition, reservation, sorted(broken_since))
    record = replace(
        observed.record,
        reservation=reservation,
        announced=wanted,
        broken_since=broken_since,
        moves=observed.moves.to_store,
    )
    if observed.record.announced != wanted:
        return Publish(condition, record)
    stored = observed.record.reservation
    labels_changed = reservation and stored and reservation.node_labels != stored.node_labels
    return UpdateStatus(
        condition, record if labels_changed or record.moves != observed.record.moves else None
    )
