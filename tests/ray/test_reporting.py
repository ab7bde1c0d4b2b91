"""A launcher's report reaches the controller through real Ray, which takes it for a job that has ended."""

import asyncio
import sys

import pytest

from rlplacement.api.packing import unpack
from rlplacement.api.progress import MAX_INTERRUPTIONS, MAX_NODES, Interruption, Progress, report_id
from rlplacement.controller.history.loop import fetch_report
from rlplacement.reservation.dashboard import Dashboard, open_session
from rlplacement.reservation.jobs import run_job
from rlplacement.reservation.orders import survey_order
from tests.ray_versions import OLDEST_RAY, python_with_ray
from tests.raylab import RayLab

NAME = "team.grpo"
LONGEST = Interruption(start=1.5, end=2.5, cause="NodeLost", nodes=("n" * 253,) * MAX_NODES)
LARGEST = Progress(launched_at=1, state="Training", step=7, interruptions=(LONGEST,) * MAX_INTERRUPTIONS)
DRIVER = """
    import json, os, time, ray

    @ray.remote(num_cpus=1)
    def publish_from_a_worker(name, text):
        from rlplacement.api.progress import Progress
        from rlplacement.client.reporting import publish_progress

        publish_progress(name, Progress.model_validate_json(text))
        began = time.perf_counter()
        for _ in range(100):
            publish_progress("other", Progress(launched_at=1, state="Starting"))
        return (time.perf_counter() - began) / 100

    ray.init()
    print(json.dumps([ray.get(publish_from_a_worker.remote(os.environ["NAME"], os.environ["REPORT"]))]))
"""


@pytest.mark.parametrize(
    ("version", "token"), [(None, "5e" * 32), pytest.param(OLDEST_RAY, None, marks=pytest.mark.long)]
)
def test_a_report_from_a_worker_node_is_read_over_http(version, token):
    async def check(lab):
        async with open_session() as session:
            dashboard = Dashboard(session, lab.dashboard_url, token)
            assert await fetch_report(dashboard, NAME) is None
            (seconds,) = lab.run(DRIVER, env={"NAME": NAME, "REPORT": LARGEST.model_dump_json()})
            print(f"a report takes {seconds * 1000:.2f} ms")
            # The first job that is submitted makes Ray look for jobs to recover.
            assert len(unpack(await run_job(dashboard, survey_order("", "", deadline=60)))["nodes"]) == 2
            assert await fetch_report(dashboard, NAME) == LARGEST
            assert (await fetch_report(dashboard, "other")).state == "Starting"

    with RayLab(python_with_ray(version) if version else sys.executable, token=token) as lab:
        lab.add_node(cpus=1)
        asyncio.run(check(lab))
        assert {job["submission_id"]: job["status"] for job in lab.get("/api/jobs/")}[
            report_id(NAME)
        ] == "SUCCEEDED"
