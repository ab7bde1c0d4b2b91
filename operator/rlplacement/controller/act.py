"""Carries out one step for one placement: store first, then change Ray, then say so."""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from rlplacement.api.published import Published
from rlplacement.api.record import Record, Reservation
from rlplacement.controller import metrics
from rlplacement.controller.decide import (
    Announce,
    LetGo,
    Protect,
    Release,
    Replan,
    Report,
    Step,
    announcement_digest,
    public,
)
from rlplacement.controller.observer import Observer
from rlplacement.controller.planning import Proposal, Refused, propose
from rlplacement.controller.snapshot import JobFailure, Purpose, Setback, Snapshot
from rlplacement.controller.status import build_status
from rlplacement.controller.verdict import RESERVED, Verdict
from rlplacement.controller.view import RayView
from rlplacement.controller.writer import Writer
from rlplacement.reservation.dashboard import RayError
from rlplacement.reservation.hosts import has_passing_use
from rlplacement.reservation.orders import apply_order, release_order, survey_order
from rlplacement.reservation.survey import Applied, Survey
from rlplacement.runtime.kube import KubeError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 10
_LAST_RETRY_SECONDS = 600
_LAST_JOB_RETRY_SECONDS = 30


@dataclass
class Memory:
    """What the leader knows about a placement beyond what is stored. Losing it costs one more survey."""

    setbacks: dict[Purpose, Setback] = field(default_factory=dict)
    failure: JobFailure | None = None
    released: bool = False


@dataclass
class Action:
    snapshot: Snapshot
    writer: Writer
    observer: Observer
    memory: Memory

    async def take(self, step: Step) -> None:
        match step:
            case Protect():
                await self.writer.protect()
            case LetGo():
                await self.writer.let_go()
            case Report():
                await self._report(step)
            case _:
                await self._take_in_ray(step)

    async def warn(self, step: Announce | Replan) -> None:
        """Bad news goes into the status before the job that it waits for; good news only after."""
        failure = self.snapshot.failure
        if step.verdict.reason != "Reserved" and not (failure and failure.lasting):
            await self._set_status(step.verdict, self._reservation)

    async def _take_in_ray(self, step: Release | Announce | Replan) -> None:
        try:
            if isinstance(step, Release):
                await self._release()
            elif isinstance(step, Announce):
                await self._announce(step)
            else:
                await self._replan(step)
        except RayError as error:
            self._fail(Verdict("RayUnreachable", str(error)))
            log.warning("a Ray job failed: %s", error, extra=self.writer.log_fields)
        except Exception as error:
            # What only this placement trips over must not keep the cluster's others from their turn.
            if not (isinstance(error, KubeError) and error.passing):
                self._fail(Verdict("Reserving", f"the controller failed and will try again: {error}"))
            raise
        else:
            self.memory.failure = None

    def _fail(self, verdict: Verdict) -> None:
        count = self.memory.failure.count + 1 if self.memory.failure else 1
        retry_at = time.time() + min(2 ** min(count - 1, 10), _LAST_JOB_RETRY_SECONDS)
        self.memory.failure = JobFailure(verdict, retry_at, count)

    async def _report(self, step: Report) -> None:
        if step.verdict == RESERVED:
            self.memory.setbacks.clear()
            self.memory.failure = None
        if step.record:
            await self.writer.store(step.record)
        if step.verdict:
            await self._set_status(
                step.verdict, step.record.reservation if step.record else self._reservation
            )

    async def _release(self) -> None:
        if not self.memory.released:
            await self.observer.run(
                release_order([self.writer.placement.uid], deadline=self._deadline), Applied
            )
            self.memory.released = True
            log.info("released the groups", extra=self.writer.log_fields)
        await self.writer.let_go()

    async def _announce(self, step: Announce) -> None:
        # Until the job is done, what is stored must still name every group that Ray may hold.
        before = replace(step.record, reservation=step.record.reservation or self.snapshot.record.reservation)
        stored, _ = await self._apply(before, step.record.reservation, step.verdict)
        await self.writer.store(
            replace(stored, reservation=step.record.reservation, announced=step.record.announced)
        )

    async def _replan(self, step: Replan) -> None:
        placement, ray = self.snapshot.placement, self._ray
        order = survey_order(placement.name, placement.uid, deadline=self._deadline)
        # The actors first: one that ends in between then makes us look again.
        actors = await self.observer.actors()
        survey = await self.observer.run(order, Survey)
        if survey.sequence is None:
            raise RayError("Ray has this placement's UID on record as deleted")
        record = replace(self.snapshot.record, sequence=max(self.snapshot.record.sequence, survey.sequence))
        view = replace(ray, actors=actors.rows, complete=ray.complete and actors.complete)
        self.snapshot = replace(self.snapshot, record=record, ray=view)
        with metrics.PLANNING_SECONDS.time():
            outcome = await asyncio.to_thread(propose, self.snapshot, step.purpose, survey)
        if isinstance(outcome, Refused):
            metrics.REFUSALS.inc()
            self._set_back(
                step.purpose, outcome.verdict, retry=not view.complete or has_passing_use(survey, view.actors)
            )
            await self._fall_back(record, outcome.fallback)
        else:
            await self._reserve(step, outcome)

    async def _reserve(self, step: Replan, proposal: Proposal) -> None:
        reservation, old = proposal.reservation, self.snapshot.record
        if step.purpose == "spec":
            # This also records the cluster in which there are groups to release.
            await self._set_status(Verdict("Reserving", "creating the groups"), reservation)
        record = replace(old, reservation=reservation, revision=max(old.revision, reservation.revision))
        stored, result = await self._apply(
            replace(record, broken_since={}), reservation, step.then, proposal.create
        )
        if result.outcome == "done":
            announced = announcement_digest(
                step.then, self.snapshot.placement.generation, reservation, [], self._ray
            )
            await self.writer.store(replace(stored, announced=announced))
            self.memory.setbacks.pop(step.purpose, None)
            (metrics.PLANS if step.purpose == "spec" else metrics.REPAIRS).inc()
            log.info(
                "reserved",
                extra={
                    "revision": reservation.revision,
                    "new_groups": len(proposal.create),
                    **self.writer.log_fields,
                },
            )
        else:
            metrics.ROLLBACKS.inc()
            message = f"rolled back, as Ray left {len(result.pending)} of the groups pending; will try again"
            self._set_back(step.purpose, Verdict("Reserving", message), retry=True)
            await self.writer.store(
                replace(stored, reservation=proposal.fallback, broken_since=old.broken_since)
            )

    async def _fall_back(self, record: Record, reservation: Reservation | None) -> None:
        """Stores a change of the plan in force; the next announcement then removes what it lacks."""
        revisions = [each.revision if each else 0 for each in (record.reservation, reservation)]
        if revisions[0] != revisions[1]:
            revision = max(record.revision, *revisions)
            await self.writer.store(replace(record, reservation=reservation, revision=revision, announced=""))

    async def _apply(
        self, record: Record, reservation: Reservation | None, verdict: Verdict, create: Collection[str] = ()
    ) -> tuple[Record, Applied]:
        placement = self.snapshot.placement
        record = replace(record, sequence=record.sequence + 1, announced="")
        await self.writer.store(record)
        heading = Published(
            name=placement.name,
            uid=placement.uid,
            sequence=record.sequence,
            ready=verdict.serving,
            reason=verdict.reason,
            message=public(verdict).message,
            observed_generation=placement.generation,
            broken=tuple(sorted(record.broken_since)),
        )
        order = await asyncio.to_thread(
            apply_order, heading, reservation, self._ray.hosts.all, create=create, deadline=self._deadline
        )
        result = await self.observer.run(order, Applied)
        if result.outcome == "overtaken":
            # By another controller, and then this write fails; or the stored count was lost.
            await self.writer.store(replace(record, sequence=max(record.sequence, result.sequence or 0)))
        if result.outcome not in ("done", "rolledBack"):
            raise RayError("the cluster changed while a job was running")
        return record, result

    def _set_back(self, purpose: Purpose, verdict: Verdict, *, retry: bool) -> None:
        circumstances, last = self.snapshot.circumstances(), self.memory.setbacks.get(purpose)
        count = last.count + 1 if last and last.circumstances == circumstances else 1
        retry_at = time.time() + min(_FIRST_RETRY_SECONDS * 2 ** min(count - 1, 10), _LAST_RETRY_SECONDS)
        holders = self.snapshot.holders()
        self.memory.setbacks[purpose] = Setback(
            verdict, circumstances, holders, retry_at if retry else None, count
        )

    async def _set_status(self, verdict: Verdict, reservation: Reservation | None) -> None:
        snapshot = self.snapshot
        damage = None
        if isinstance(snapshot.ray, RayView):
            damage = snapshot.health.damage if snapshot.health and snapshot.health.broken else ""
        await self.writer.set_status(
            build_status(
                self.writer.placement,
                verdict,
                cluster=snapshot.target.cluster.name if snapshot.target.cluster else None,
                reservation=reservation,
                damage=damage,
                now=time.time(),
            )
        )

    @property
    def _reservation(self) -> Reservation | None:
        return self.snapshot.health.reservation if self.snapshot.health else self.snapshot.record.reservation

    @property
    def _ray(self) -> RayView:
        assert isinstance(self.snapshot.ray, RayView)
        return self.snapshot.ray

    @property
    def _deadline(self) -> float:
        return self.snapshot.settings.reserve_timeout_seconds
