"""Keeps a Ray job running that waits for orders, since starting a job for each takes about 3 s.

It only saves time. An order that finds no standby job is run as a job of its own, and the script's lock
and sequence numbers treat both alike.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable

from rlplacement.api.packing import pack
from rlplacement.reservation import jobs
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.reservation.orders import Order, standby_order

log = logging.getLogger(__name__)

STANDBY_PREFIX = jobs.JOB_PREFIX + "standby-"
# The job ends by itself after this long with no order, so that none outlasts an uninstalled operator.
_IDLE_SECONDS = 3600
# A job that cannot start is therefore tried no more often than this.
_CHECK_SECONDS = 30


class StandbyJob:
    def __init__(self, on_abandon: Callable[[], None]) -> None:
        """`on_abandon` is called whenever Ray may be left with a job that is no longer in use."""
        self.job_id: str | None = None
        self._on_abandon = on_abandon
        self._check_at = 0.0
        self._is_busy = False

    async def reconcile(self, dashboard: Dashboard, *, wanted: bool) -> None:
        """Starts the job, replaces one that has ended, or abandons one that is not wanted."""
        if not wanted:
            self._abandon(self.job_id)
            return
        if time.monotonic() < self._check_at:
            return
        self._check_at = time.monotonic() + _CHECK_SECONDS
        try:
            # A job starts in seconds, so one that is still pending since the last check is stuck.
            if not (self.job_id and await self._status(dashboard, self.job_id) == "RUNNING"):
                await self._start(dashboard)
        except RayError as error:
            log.warning("could not keep a standby job running: %s", error)

    async def run(self, dashboard: Dashboard, order: Order) -> str | None:
        """Returns None if no standby job has taken the order."""
        job_id, order_id = self.job_id, uuid.uuid4().hex
        if job_id is None or self._is_busy:
            return None
        self._is_busy = True
        try:
            if (status := await self._status(dashboard, job_id)) == "PENDING":
                return None
            if status == "RUNNING":
                await jobs.upload(dashboard, job_id, await asyncio.to_thread(pack, {**order, "id": order_id}))
                async for _ in jobs.watch_job(dashboard, job_id, order):
                    if found := await jobs.fetch_result(dashboard, job_id, order_id):
                        return found
        except RayError:
            # The job may still be at work on this order, and would then hold up the next.
            self._abandon(job_id)
            raise
        finally:
            self._is_busy = False
        self._abandon(job_id)
        return None

    async def _start(self, dashboard: Dashboard) -> None:
        self._abandon(self.job_id)
        # If the reply is lost, the job may run all the same, so its id is kept from the start.
        self.job_id = job_id = STANDBY_PREFIX + uuid.uuid4().hex
        await jobs.submit(dashboard, job_id, standby_order(jobs.inbox_of(job_id), idle_seconds=_IDLE_SECONDS))

    async def _status(self, dashboard: Dashboard, job_id: str) -> str | None:
        try:
            status, _ = await jobs.job_status(dashboard, job_id)
        except RayError as error:
            # A head that has restarted knows none of its earlier jobs.
            if error.status == 404:
                return None
            raise
        return status

    def _abandon(self, job_id: str | None) -> None:
        if job_id and job_id == self.job_id:
            self.job_id = None
            self._on_abandon()
