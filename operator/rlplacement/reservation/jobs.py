"""Runs an order as a Ray job."""

import asyncio
import base64
import io
import time
import uuid
import zipfile
import zlib
from collections.abc import AsyncIterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from rlplacement.api.packing import pack
from rlplacement.reservation import script
from rlplacement.reservation.dashboard import Dashboard, RayError
from rlplacement.reservation.orders import Order

JOB_PREFIX = "rlplacement-"
FINISHED = ("SUCCEEDED", "FAILED", "STOPPED")
# An entrypoint of about 140 kB never starts, and stalls the cluster's later jobs too.
_MAX_INLINE_BYTES = 60_000
# This is the time that a job gets to start and to submit its groups.
_SLACK_SECONDS = 90
# Ray starts two Python processes for a job, one after the other, so none is over sooner.
_SHORTEST_JOB_SECONDS = 1
# If the head runs under `uv run`, Ray would otherwise upload its working directory for each of our jobs.
_RUN_PYTHON = 'exec env RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 "$(command -v python || command -v python3)"'
_LOADER = "import base64,sys,zlib;exec(zlib.decompress(base64.b64decode(sys.argv[1])));main(sys.argv[2])"


def longest_job_seconds(deadline: float) -> float:
    """A job may wait out one deadline for the lock, and another for its groups."""
    return 2 * deadline + _SLACK_SECONDS


async def run_job(dashboard: Dashboard, order: Order) -> str:
    """Returns the job's result as it was printed, for `unpack_result`."""
    job_id = JOB_PREFIX + uuid.uuid4().hex
    await submit(dashboard, job_id, order)
    await asyncio.sleep(_SHORTEST_JOB_SECONDS)
    async for has_ended in watch_job(dashboard, job_id, order):
        if has_ended and (found := await fetch_result(dashboard, job_id)):
            return found
    raise RayError(f"the log of the {order['action']} job has no result")


async def submit(dashboard: Dashboard, job_id: str, order: Order) -> None:
    argument = await asyncio.to_thread(pack, order)
    if len(argument) > _MAX_INLINE_BYTES:
        await upload(dashboard, job_id, argument)
        argument = inbox_of(job_id)
    # Users' text is only ever inside the base64, so the shell sees none of it.
    entrypoint = f"{_RUN_PYTHON} -c '{_LOADER}' {_packed_script()} {argument}"
    await dashboard.call(
        "POST", "/api/jobs/", _ignore, body={"submission_id": job_id, "entrypoint": entrypoint}
    )


def inbox_of(job_id: str) -> str:
    """The address under which a job finds an order that was uploaded for it."""
    return f"gcs://_ray_pkg_{job_id.rpartition('-')[2]}.zip"


async def upload(dashboard: Dashboard, job_id: str, packed_order: str) -> None:
    """Uploading a package is the only way to write to Ray's key-value store over HTTP."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as package:
        package.writestr("order", packed_order)
    path = "/api/packages/" + inbox_of(job_id).replace("://", "/")
    await dashboard.call("PUT", path, _ignore, body=archive.getvalue())


async def watch_job(dashboard: Dashboard, job_id: str, order: Order) -> AsyncIterator[bool]:
    """Yields whether the job has ended, until it has. Raises if it fails, or takes too long for the order."""
    start, seconds = time.monotonic(), longest_job_seconds(order["deadline"])
    while (waited := time.monotonic() - start) < seconds:
        await asyncio.sleep(min(1, 0.05 + waited / 50))
        status, message = await job_status(dashboard, job_id)
        if status in FINISHED and status != "SUCCEEDED":
            raise RayError(f"the {order['action']} job {status.lower()}: {message}")
        yield status in FINISHED
        if status in FINISHED:
            return
    await dashboard.call("POST", f"/api/jobs/{job_id}/stop", _ignore)
    raise RayError(f"a job did not finish within {seconds:.0f} s")


async def job_status(dashboard: Dashboard, job_id: str) -> tuple[str, str]:
    """The job's status, and the last line of its message."""
    return await dashboard.call("GET", f"/api/jobs/{job_id}", _read_status)


async def fetch_result(dashboard: Dashboard, job_id: str, order_id: str = "") -> str | None:
    """Returns None if the job has not printed the whole result yet."""
    read = partial(_find_result, order_id + script.RESULT_MARK)
    return await dashboard.call("GET", f"/api/jobs/{job_id}/logs", read)


@cache
def _packed_script() -> str:
    return base64.b64encode(zlib.compress(Path(script.__file__).read_bytes(), 9)).decode()


def _find_result(mark: str, reply: Any) -> str | None:
    _, found, rest = reply["logs"].rpartition(mark)
    line, is_whole, _ = rest.partition("\n")
    return str(line.split()[0]) if found and is_whole else None


def _read_status(job: Any) -> tuple[str, str]:
    return str(job["status"])[:40], str(job["message"]).strip().rpartition("\n")[2].strip()[:300]


def _ignore(_: Any) -> None:
    return None
