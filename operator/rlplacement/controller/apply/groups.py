"""Carries out one step for one placement: it stores first, then changes Ray's groups, and then reports."""

import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from rlplacement.api.published import Published
from rlplacement.api.record import Move, Record, Reservation
from rlplacement.api.spelling import some
from rlplacement.controller import metrics
from rlplacement.controller.at_risk import hosts_at_risk
from rlplacement.controller.cache import ClusterKey
from rlplacement.controller.clients import Clients
from rlplacement.controller.decide import (
    AddFinalizer,
    JobStep,
    KubernetesStep,
    Publish,
    ReleaseGroups,
    RemoveFinalizer,
    Replan,
    UpdateStatus,
    decide,
    message_for_drivers,
    published_digest,
)
from rlplacement.controller.moves import for_drivers
from rlplacement.controller.observed import MENDING, FailedAttempt, JobFailure, ObservedPlacement, Purpose
from rlplacement.controller.pinning import Proposal
from rlplacement.controller.poller import Poller, Surveyed
from rlplacement.controller.proposal import propose_on_survey
from rlplacement.controller.queue import backoff_seconds
from rlplacement.controller.quota import check_room_for_plan
from rlplacement.controller.ray_view import RayView
from rlplacement.controller.status import RESERVED, Event, ReadyCondition, build_status
from rlplacement.controller.subprocesses import OverLimit, WorkOutdated
from rlplacement.controller.writer import Writer, log_fields
from rlplacement.reservation.dashboard import RayError
from rlplacement.reservation.orders import OrderResult, apply_order, release_order
from rlplacement.runtime.kube import KubeError
from rlplacement.topology.device_catalog import DeviceCatalog

log = logging.getLogger(__name__)

# Each pair is the first and the longest pause, in seconds.
_PLAN_RETRY = 10, 600
_JOB_RETRY = 1, 30
# This equals no digest. Unlike an empty `announced`, it says that no job's outcome is open.
_NOT_PUBLISHED = "not published"
_PARTLY_MENDED = ReadyCondition("Repairing", "only some of the broken groups could be mended")


@dataclass
class RetryState:
    """What the leader knows about a placement beyond what is stored. Losing it costs one more survey."""

    failed_attempts: dict[Purpose, FailedAttempt] = field(default_factory=dict)
    job_failure: JobFailure | None = None
    # The first conflict is retried at once, and further ones after a pause. Otherwise two leaders could each
    # keep storing a new order while the other's job runs, and neither would ever finish.
    had_conflict: bool = False
    # Whether the placement's groups have been released for good.
    released: bool = False


class StepRunner:
    def __init__(
        self, clients: Clients, poller: Poller | None, observed: ObservedPlacement, retries: RetryState
    ) -> None:
        self._clients, self._poller_if_any, self.observed, self._retries = clients, poller, observed, retries
        self._writer = Writer(clients, observed.placement, observed.stored_plan)
        self._deadline = clients.settings.reserve_timeout_seconds
        self._log_fields = log_fields(observed.placement)

    async def run(self, step: KubernetesStep) -> None:
        match step:
            case AddFinalizer():
                await self._writer.add_finalizer()
            case RemoveFinalizer(leaves_groups):
                if leaves_groups:
                    await self._writer.leave_plan_to(self.observed.cluster)
                await self._writer.remove_finalizer()
            case UpdateStatus(condition, record):
                if condition == RESERVED:
                    self._forget_failures()
                    self._retries.job_failure = None
                if record:
                    await self._writer.store(record)
                if condition:
                    await self._set_status(condition, record.reservation if record else self._reservation)

    def _forget_failures(self) -> None:
        """A placement that is Ready may still lack room for an evacuation, for surplus or for spares."""
        health = self.observed.health
        lasting = {"evacuation": self.observed.moves.at_risk, "surplus": health and health.shortfall}
        self._retries.failed_attempts = {
            purpose: each for purpose, each in self._retries.failed_attempts.items() if lasting.get(purpose)
        }

    async def report_before(self, step: KubernetesStep | JobStep) -> None:
        """Bad news goes into the status without waiting for a Ray job, and good news only after the job."""
        failure = self.observed.job_failure
        condition = step.condition if isinstance(step, Publish | Replan | UpdateStatus) else None
        if condition is None or (failure and failure.to_report):
            return
        if condition.reason != "Reserved" or self.observed.is_ready_with_bad_news:
            await self._set_status(condition, self._reservation)

    async def report_damage_since(self, running_from: ObservedPlacement) -> None:
        """While the placement's own job runs, only damage to the plan that was in force before is news."""
        old, new = running_from.health, self.observed.health
        same_plan = old and new and old.reservation.revision == new.reservation.revision
        # The job itself may be removing the groups that are missing.
        if same_plan and old and new and new.broken.keys() - new.missing - old.broken.keys():
            await self.report_before(decide(self.observed))

    async def run_job(self, step: JobStep, list_devices: Callable[[], Awaitable[DeviceCatalog]]) -> None:
        try:
            match step:
                case ReleaseGroups():
                    await self._release_groups()
                case Publish():
                    await self._publish(step)
                case Replan():
                    placement, hosts = self.observed.placement, self.observed.view.hosts
                    if any(host.may_claim_gpus for host in hosts.all):
                        kinds = (await list_devices()).gpu_kinds
                        hosts = replace(hosts, all=tuple(host.with_claimed_gpus(kinds) for host in hosts.all))
                        self.observed = replace(self.observed, ray=replace(self.observed.view, hosts=hosts))
                    async with self._poller.survey(placement.name, placement.uid) as surveyed:
                        await self._replan(step, surveyed)
        except WorkOutdated:
            log.info("stopped planning, as the placement or its cluster has changed", extra=self._log_fields)
        except RayError as error:
            self._record_job_failure(ReadyCondition("RayUnreachable", str(error)))
            log.warning("a Ray job failed: %s", error, extra=self._log_fields)
        except Exception as error:
            # A pause lets the cluster's other placements have their turn.
            if not (isinstance(error, KubeError) and error.retryable):
                message = f"the controller failed and will try again: {error}"
                self._record_job_failure(ReadyCondition("Reserving", message))
            elif error.status != 409 or self._retries.had_conflict:
                self._record_job_failure(None)
            else:
                self._retries.had_conflict = True
            raise
        else:
            self._retries.job_failure, self._retries.had_conflict = None, False

    def _record_job_failure(self, condition: ReadyCondition | None) -> None:
        count = self._retries.job_failure.count + 1 if self._retries.job_failure else 1
        self._retries.job_failure = JobFailure(
            condition, time.time() + backoff_seconds(count, *_JOB_RETRY), count
        )

    async def _release_groups(self) -> None:
        if not self._retries.released:
            order = release_order([self.observed.placement.uid], deadline=self._deadline)
            async with self._poller.turn:
                await self._poller.carry_out(order)
            self._retries.released = True
            log.info("released the groups", extra=self._log_fields)
        await self._writer.remove_finalizer()

    async def _publish(self, step: Publish) -> None:
        # Until the job is done, what is stored must still name every group that Ray may hold.
        before = replace(step.record, reservation=step.record.reservation or self.observed.record.reservation)
        async with self._poller.turn:
            stored, _ = await self._apply(before, step.record.reservation, step.condition)
        await self._writer.store(
            replace(stored, reservation=step.record.reservation, announced=step.record.announced)
        )

    async def _replan(self, step: Replan, surveyed: Surveyed) -> None:
        placement, ray, actors = self.observed.placement, self.observed.view, surveyed.actors
        ray = replace(
            ray, actors=actors.rows, has_all_actors=actors.complete, complete=ray.complete and actors.complete
        )
        self.observed = replace(self.observed, ray=ray)
        try:
            with metrics.PLANNING_SECONDS.time():
                # The survey has the groups too, so the poller's need not travel to the child process.
                lean = replace(self.observed, ray=replace(ray, groups=()), stored_plan=None)
                work = partial(propose_on_survey, lean, step, surveyed.packed)
                outcome, sequence, has_unexplained_use = await self._clients.subprocesses.plan(
                    placement.namespace, work, partial(self._plan_is_outdated, surveyed)
                )
            record = replace(self.observed.record, sequence=max(self.observed.record.sequence, sequence))
            self.observed = replace(self.observed, record=record)
            if to_store := outcome.reservation if isinstance(outcome, Proposal) else outcome.in_force:
                await self._check_room_for(to_store, step.purpose)
        except OverLimit as error:
            stopped = ReadyCondition("DoesNotFit", f"planning was stopped, as {error}; will try again")
            self._record_failed_attempt(step.purpose, stopped, retry=True)
            return
        if isinstance(outcome, Proposal):
            async with self._poller.turn:
                if self._may_have_lost_room(surveyed):
                    raise WorkOutdated
                self._poller.reservations += 1
                await self._reserve(step, outcome)
            return
        if outcome.due is not None:
            record = await self._store_due_moves(outcome.due, outcome.refusal)
        if outcome.refusal:
            metrics.REFUSALS.inc(step.purpose in ("spec", "repair"))
            retry = not ray.complete or has_unexplained_use
            self._record_failed_attempt(
                step.purpose, outcome.refusal, retry=retry, not_after=step.grace_ends_at
            )
        old, new = (each.revision if each else 0 for each in (record.reservation, outcome.in_force))
        if old != new or (new and not record.announced):
            # The next publication removes the groups that the plan in force does not have.
            record = replace(record, reservation=outcome.in_force, revision=max(record.revision, old, new))
            await self._writer.store(replace(record, announced=_NOT_PUBLISHED))

    async def _check_room_for(self, reservation: Reservation, purpose: Purpose) -> None:
        placement, mends = self.observed.placement, purpose in MENDING
        stored = dict(self._clients.cache.plans.within(placement.namespace))
        check = partial(check_room_for_plan, reservation, placement.name, stored, mends=mends)
        await self._clients.subprocesses.in_thread(placement.namespace, check)

    async def _store_due_moves(self, due: tuple[Move, ...], refusal: ReadyCondition | None) -> Record:
        before, last = self.observed.moves, self._retries.failed_attempts.get("evacuation")
        record = replace(self.observed.record, moves=replace(before, due=due).to_store)
        if record.moves != self.observed.record.moves:
            await self._writer.store(record)
        if new := sorted({each.group for each in due} - {each.group for each in before.due}):
            message = f"{some(new)} can leave now; each group does once its actors have ended"
            await self._writer.post(Event("Normal", "Evacuating", message))
        if refusal and refusal.message and refusal != (last and last.condition):
            await self._writer.post(Event("Warning", "CannotEvacuate", refusal.message))
        if refusal is None:
            self._retries.failed_attempts.pop("spec", None)
        return record

    def _plan_is_outdated(self, surveyed: Surveyed) -> bool:
        """It is once it may have lost its room, or the placement was edited, deleted or made anew."""
        planned = self.observed.placement
        latest = self._clients.cache.placements.get(planned.namespace, planned.name)
        is_same = latest is not None and (latest.uid, latest.generation) == (planned.uid, planned.generation)
        return not is_same or self._may_have_lost_room(surveyed)

    def _may_have_lost_room(self, surveyed: Surveyed) -> bool:
        """Whether another placement has reserved meanwhile, or KubeRay has been told to delete a host."""
        before = self.observed.cluster
        latest = self._clients.cache.cluster(ClusterKey.of(before)) or before
        named = latest.workers_to_delete - before.workers_to_delete
        loses_a_host = not named.isdisjoint(self.observed.view.hosts.pod_names.values())
        return loses_a_host or self._poller.reservations != surveyed.reservations

    async def _reserve(self, step: Replan, proposal: Proposal) -> None:
        reservation, old = proposal.reservation, self.observed.record
        if step.purpose == "spec":
            # This also records the cluster in which there will be groups to release.
            await self._set_status(ReadyCondition("Reserving", "creating the groups"), reservation)
        revision = max(old.revision, reservation.revision)
        broken_since = {key: old.broken_since.get(key, self.observed.now) for key in proposal.still_broken}
        changed = proposal.changed_groups(old.reservation) if old.reservation else set()
        self.observed = replace(
            self.observed, moves=self.observed.moves.after(changed, reservation.generation)
        )
        record = replace(
            old,
            reservation=reservation,
            revision=revision,
            broken_since=broken_since,
            moves=self.observed.moves.to_store,
        )
        condition = step.on_success if proposal.is_enough else _PARTLY_MENDED
        stored, result = await self._apply(record, reservation, condition, proposal.create)
        if result.outcome == "done":
            announced = published_digest(self.observed, condition, reservation, sorted(broken_since))
            await self._writer.store(replace(stored, announced=announced))
            self._retries.failed_attempts.pop(step.purpose, None)
            {"repair": metrics.REPAIRS, "evacuation": metrics.EVACUATIONS}.get(
                step.purpose, metrics.PLANS
            ).inc()
            if step.purpose == "evacuation":
                await self._writer.post(
                    Event("Normal", "Evacuated", f"moved or gave up {some(sorted(changed))}")
                )
            counts = {"revision": reservation.revision, "new_groups": len(proposal.create)}
            log.info("reserved", extra={**counts, **self._log_fields})
            return
        metrics.ROLLBACKS.inc()
        rolled_back = ReadyCondition("Reserving", f"{result.describe_rollback()}; will try again")
        # The old groups that made room must be put back first, and doing so must not start the edit again.
        wait = step.purpose == "spec" and bool(result.displaced)
        self._record_failed_attempt(step.purpose, rolled_back, retry=True, whatever_changes=wait)
        await self._writer.store(
            replace(stored, reservation=proposal.fallback, broken_since=old.broken_since, moves=old.moves)
        )

    async def _apply(
        self,
        record: Record,
        reservation: Reservation | None,
        condition: ReadyCondition,
        create: Collection[str] = (),
    ) -> tuple[Record, OrderResult]:
        """Stores the record under a new sequence number, and then has Ray match the reservation."""
        placement, hosts = self.observed.placement, self.observed.view.hosts.all
        record = replace(record, sequence=record.sequence + 1, announced="")
        await self._writer.store(record)
        heading = Published(
            name=placement.name,
            uid=placement.uid,
            sequence=record.sequence,
            ready=condition.serving,
            reason=condition.reason,
            message=message_for_drivers(condition),
            observed_generation=placement.generation,
            broken=tuple(sorted(record.broken_since)),
            at_risk=hosts_at_risk(reservation, hosts),
            moves=for_drivers(record.moves, self.observed.now),
        )
        build_order = partial(
            apply_order,
            heading,
            reservation,
            hosts,
            create=create,
            deadline=self._deadline,
            keep_running=self.observed.hosts_to_keep_running(reservation),
        )
        order = await self._clients.subprocesses.in_thread(placement.namespace, build_order)
        result = await self._poller.carry_out(order)
        if result.outcome == "overtaken":
            # Either another controller did that, and then this write fails, or the stored number was lost.
            await self._writer.store(replace(record, sequence=max(record.sequence, result.sequence or 0)))
        if result.outcome not in ("done", "rolledBack"):
            raise RayError("the cluster changed while a job was running")
        return record, result

    def _record_failed_attempt(
        self,
        purpose: Purpose,
        condition: ReadyCondition,
        *,
        retry: bool,
        whatever_changes: bool = False,
        not_after: float | None = None,
    ) -> None:
        """With `retry`, the next attempt comes after a pause even if no change is seen."""
        observed, last = self.observed, self._retries.failed_attempts.get(purpose)
        generation, inputs = (
            observed.placement.generation,
            None if whatever_changes else observed.planning_inputs(purpose),
        )
        count = last.count + 1 if last and (last.generation, last.inputs) == (generation, inputs) else 1
        after_pause = time.time() + backoff_seconds(count, *_PLAN_RETRY) if retry else None
        retry_at = min(filter(None, (after_pause, not_after)), default=None)
        self._retries.failed_attempts[purpose] = FailedAttempt(
            condition, generation, inputs, observed.resource_holders(), retry_at, count
        )

    async def _set_status(self, condition: ReadyCondition, reservation: Reservation | None) -> None:
        observed, damage = self.observed, None
        if isinstance(observed.ray, RayView):
            damage = observed.health.damage if observed.health and observed.health.broken else ""
        broken = observed.health.broken.keys() if observed.health else observed.record.broken_since.keys()
        placement, cluster = self._writer.placement, observed.target.cluster
        await self._writer.set_status(
            build_status(
                placement,
                condition,
                cluster=cluster,
                reservation=reservation,
                damage=damage,
                now=time.time(),
                hosts=observed.ray.hosts.all if isinstance(observed.ray, RayView) else None,
                broken=broken,
                sizing=observed.steering.sizing,
            )
        )

    @property
    def _reservation(self) -> Reservation | None:
        return self.observed.health.reservation if self.observed.health else self.observed.record.reservation

    @property
    def _poller(self) -> Poller:
        assert self._poller_if_any is not None, "a job is only ever due for a cluster that is polled"
        return self._poller_if_any
