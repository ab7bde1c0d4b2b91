"""Clears our jobs out of a Ray cluster, including those of an earlier controller."""

import logging
import re
import time
from typing import Any

from rlplacement.api.packing import pack
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.reservation.jobs import FINISHED, JOB_PREFIX, upload
from rlplacement.reservation.orders import end_order
from rlplacement.reservation.standby import STANDBY_PREFIX

log = logging.getLogger(__name__)

_JOB_ID = re.compile(rf"({JOB_PREFIX}|{STANDBY_PREFIX})[0-9a-f]{{32}}")
_MONITOR_SECONDS = 5
_RETRY_SECONDS = 30


class JobCleaner:
    """Ends the standby jobs that are not in use, and deletes the jobs that have finished.

    It waits first, as Ray monitors a job for some seconds longer and brings back a missing one as failed.
    """

    def __init__(self) -> None:
        self._due: float | None = None
        self._finished: set[str] = set()

    @property
    def has_work(self) -> bool:
        return self._due is not None

    def expect_jobs(self) -> None:
        self._due = self._due or time.monotonic() + _MONITOR_SECONDS

    async def clean(self, dashboard: Dashboard, keep: str | None = None) -> None:
        """`keep` is the id of the standby job in use."""
        if self._due is None or time.monotonic() < self._due:
            return
        try:
            ours = await dashboard.call("GET", "/api/jobs/", _our_jobs)
            ours.pop(keep or "", None)
            for job_id, status in ours.items():
                if job_id in self._finished:
                    await dashboard.call("DELETE", f"/api/jobs/{job_id}", bool)
                elif job_id.startswith(STANDBY_PREFIX) and status not in FINISHED:
                    # Stopping the job could cut an order short.
                    await upload(dashboard, job_id, pack(end_order()))
        except RayError as error:
            # This is no outage, because on a busy cluster the list of jobs alone can be too long to fetch.
            log.warning("could not delete finished jobs: %s", error)
            self._due = time.monotonic() + _RETRY_SECONDS
            return
        self._finished = {job_id for job_id, status in ours.items() if status in FINISHED} - self._finished
        self._due = time.monotonic() + _MONITOR_SECONDS if ours else None


def _our_jobs(reply: Any) -> dict[str, str]:
    jobs = {str(job.get("submission_id")): str(job["status"]) for job in reply}
    return {job_id: status for job_id, status in jobs.items() if _JOB_ID.fullmatch(job_id)}
