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
from functools import cache, partial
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
# This is the time that a job gets to start and to submit its groups.
_SLACK_SECONDS = 90
_MONITOR_SECONDS = 5
_CLEAN_RETRY_SECONDS = 30
# If the head runs under `uv run`, Ray would otherwise upload its working directory for each of our jobs.
_RUN_PYTHON = 'exec env RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 "$(command -v python || command -v python3)"'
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
    entrypoint = f"{_RUN_PYTHON} -c '{_LOADER}' {_packed_script()} {argument}"
    await dashboard.call(
        "POST", "/api/jobs/", _ignore, body={"submission_id": job_id, "entrypoint": entrypoint}
    )

    status, message = await _wait_for_job(dashboard, path, longest_job_seconds(order["deadline"]))
    if status != "SUCCEEDED":
        raise RayError(f"the {order['action']} job {status.lower()}: {message}")
    return await dashboard.call("GET", f"{path}/logs", partial(_read_result, result), compressed=True)


class JobCleaner:
    """Deletes our finished jobs, including those of an earlier controller.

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

    async def delete_finished_jobs(self, dashboard: Dashboard) -> None:
        if self._due is None or time.monotonic() < self._due:
            return
        try:
            ours = await dashboard.call("GET", "/api/jobs/", _our_jobs)
            for job_id in self._finished & ours.keys():
                await dashboard.call("DELETE", f"/api/jobs/{job_id}", _ignore)
        except RayError as error:
            # This is no outage, because on a busy cluster the list of jobs alone can be too long to fetch.
            log.warning("could not delete finished jobs: %s", error)
            self._due = time.monotonic() + _CLEAN_RETRY_SECONDS
            return
        self._finished = {job_id for job_id, status in ours.items() if status in _FINISHED} - self._finished
        self._due = time.monotonic() + _MONITOR_SECONDS if ours else None


def _our_jobs(reply: Any) -> dict[str, str]:
    jobs = {str(job.get("submission_id")): str(job["status"]) for job in reply}
    return {job_id: status for job_id, status in jobs.items() if _JOB_ID.fullmatch(job_id)}


async def _wait_for_job(dashboard: Dashboard, path: str, seconds: float) -> tuple[str, str]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        await asyncio.sleep(min(1, 0.05 + waited / 50))
        status, message = await dashboard.call("GET", path, _job_status)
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
def _packed_script() -> str:
    return base64.b64encode(zlib.compress(Path(script.__file__).read_bytes(), 9)).decode()


def _read_result(result: type[Result], reply: Any) -> Result:
    return result.model_validate(unpack(reply["logs"].rsplit(script.RESULT_MARK, 1)[1].split()[0]))


def _job_status(job: Any) -> tuple[str, str]:
    """The job's status, and the last line of its message."""
    return str(job["status"])[:40], str(job["message"]).strip().rpartition("\n")[2].strip()[:300]


def _ignore(_: Any) -> None:
    return None
