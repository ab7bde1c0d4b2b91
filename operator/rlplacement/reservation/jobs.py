"""Runs an order as a Ray job, and clears such jobs away."""

import asyncio
import base64
import io
import logging
import re
import time
import uuid
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from rlplacement.api.packing import pack, unpack
from rlplacement.reservation import script
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.reservation.orders import Order

log = logging.getLogger(__name__)

_JOB_ID = re.compile(r"rlplacement-[0-9a-f]{32}")
_FINISHED = ("SUCCEEDED", "FAILED", "STOPPED")
# An entrypoint of about 140 kB never starts, and stalls the cluster's later jobs too.
_MAX_INLINE_BYTES = 60_000
# For starting the job and for creating its groups.
_SLACK_SECONDS = 90
_MONITOR_SECONDS = 5
_TIDY_RETRY_SECONDS = 30
_LOADER = "import base64,sys,zlib;exec(zlib.decompress(base64.b64decode(sys.argv[1])));main(sys.argv[2])"

Result = TypeVar("Result", bound=BaseModel)


def longest_job_seconds(deadline: float) -> float:
    """A job may wait out one deadline for the lock, and another for its groups."""
    return 2 * deadline + _SLACK_SECONDS


async def run_job(dashboard: Dashboard, order: Order, result: type[Result]) -> Result:
    job_id = f"rlplacement-{uuid.uuid4().hex}"
    path = f"/api/jobs/{job_id}"
    argument = await asyncio.to_thread(pack, order)
    if len(argument) > _MAX_INLINE_BYTES:
        argument = await _upload(dashboard, argument)
    # Users' text is only ever inside the base64, so the shell sees none of it.
    entrypoint = f"exec \"$(command -v python || command -v python3)\" -c '{_LOADER}' {_source()} {argument}"
    await dashboard.call(
        "POST", "/api/jobs/", _ignore, body={"submission_id": job_id, "entrypoint": entrypoint}
    )

    status, message = await _wait(dashboard, path, longest_job_seconds(order["deadline"]))
    if status != "SUCCEEDED":
        raise RayError(f"the {order['action']} job {status.lower()}: {_last_line(message)}")
    return await dashboard.call("GET", f"{path}/logs", lambda reply: _read_result(reply["logs"], result))


class Janitor:
    """Deletes our finished jobs, those of an earlier controller too.

    Not at once: Ray's monitor goes on for some seconds, and brings back as failed a job that it misses.
    """

    def __init__(self) -> None:
        self._due: float | None = None
        self._finished: set[str] = set()

    @property
    def busy(self) -> bool:
        return self._due is not None

    def expect_jobs(self) -> None:
        self._due = self._due or time.monotonic() + _MONITOR_SECONDS

    async def tidy(self, dashboard: Dashboard) -> None:
        if self._due is None or time.monotonic() < self._due:
            return
        try:
            ours = await dashboard.call("GET", "/api/jobs/", _our_jobs)
            for job_id in self._finished & ours.keys():
                await dashboard.call("DELETE", f"/api/jobs/{job_id}", _ignore)
        except RayError as error:
            # No outage: on a busy cluster, the list of jobs alone can be too long to fetch.
            log.warning("could not delete finished jobs: %s", error)
            self._due = time.monotonic() + _TIDY_RETRY_SECONDS
            return
        self._finished = {job_id for job_id, status in ours.items() if status in _FINISHED} - self._finished
        self._due = time.monotonic() + _MONITOR_SECONDS if ours else None


def _our_jobs(reply: Any) -> dict[str, str]:
    jobs = {str(job.get("submission_id")): str(job["status"]) for job in reply}
    return {job_id: status for job_id, status in jobs.items() if _JOB_ID.fullmatch(job_id)}


async def _wait(dashboard: Dashboard, path: str, seconds: float) -> tuple[str, str]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        await asyncio.sleep(min(1, 0.05 + waited / 50))
        status, message = await dashboard.call(
            "GET", path, lambda job: (str(job["status"]), str(job["message"]))
        )
        if status in _FINISHED:
            return status, message
    await dashboard.call("POST", f"{path}/stop", _ignore)
    raise RayError(f"a job did not finish within {seconds:.0f} s")


async def _upload(dashboard: Dashboard, text: str) -> str:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as package:
        package.writestr("order", text)
    name = f"_ray_pkg_{uuid.uuid4().hex}.zip"
    await dashboard.call("PUT", f"/api/packages/gcs/{name}", _ignore, body=archive.getvalue())
    return f"gcs://{name}"


@cache
def _source() -> str:
    return base64.b64encode(zlib.compress(Path(script.__file__).read_bytes(), 9)).decode()


def _read_result(logs: str, result: type[Result]) -> Result:
    return result.model_validate(unpack(logs.rsplit(script.RESULT_MARK, 1)[1].split()[0]))


def _last_line(message: str) -> str:
    return next((line.strip() for line in reversed(message.splitlines()) if line.strip()), "")[:300]


def _ignore(_: Any) -> None:
    return None
