"""Pods as people write them, checked against what the real Ray makes of each."""

import os
import sys
from pathlib import Path

import pytest

from rlplacement.reservation.dashboard import Dashboard, RayError, open_session
from rlplacement.reservation.jobs import run_job
from rlplacement.reservation.orders import survey_order
from rlplacement.topology.kuberay import shape_of_pod
from tests.ray.containers import joining_flags, run_containers
from tests.raylab import RayLab
from tests.unit.webhook.forms import BASH, GENERATED, OVERWRITE, Form
from tests.unit.webhook.pods import admitted, bound, ray_pod

pytestmark = pytest.mark.long

AMOUNTS = ["--num-cpus=3", "--num-gpus=2", "--memory=1000000000"]
# Each takes the flags that the node needs, and returns the pod.
PODS = {
    "double-quotes": lambda flags: ray_pod(flags=[*flags, r'--resources="{\"sim\": 1, \"arm\": 5}"']),
    "variable": lambda flags: ray_pod(
        Form({}, command=BASH, args=[f"eval ${GENERATED} --num-cpus=5"], annotations=OVERWRITE),
        flags=[*flags, """--resources='{"sim":2}'"""],
    ),
    "no-shell": lambda flags: ray_pod(
        Form({}, command=["ray", "start", *flags, "--resources", '{"sim": 3}'], annotations=OVERWRITE),
        flags=["--num-gpus=8"],
    ),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Ray looks for `uv run` among a job's ancestors, so it is enough that the job's Python runs under it."""
    directory, uv = tmp_path_factory.mktemp("bin"), Path(sys.executable).with_name("uv")
    (directory / "python").write_text(
        f'#!/bin/sh\nexec {uv} run --no-project --offline {sys.executable} "$@"\n'
    )
    (directory / "python").chmod(0o755)
    with RayLab(env={"PATH": f"{directory}:{os.environ['PATH']}"}) as started:
        yield started


def test_the_resources_that_are_read_from_a_pod_are_those_that_ray_reports(lab):
    pods = {
        name: bound(admitted(build([*joining_flags(lab, name, index), *AMOUNTS])))
        for index, (name, build) in enumerate(PODS.items(), 1)
    }
    for name, node in run_containers(lab, pods).items():
        reported = {k: v for k, v in node["Resources"].items() if not k.startswith(("node:", "object_store"))}
        assert shape_of_pod(pods[name]["spec"], {}).ray.amounts(0, 0) == reported, name


async def test_under_uv_run_a_job_uploads_no_working_directory(lab):
    async with open_session() as session:
        await run_job(Dashboard(session, lab.dashboard_url), survey_order("", "", deadline=120))
    (config,) = lab.run("""
        import json, ray
        from ray.core.generated.gcs_pb2 import JobTableData
        ray.init()
        table = ray._private.state.state._connect_and_get_accessor().get_job_table()
        configs = [JobTableData.FromString(each).config for each in table]
        print(json.dumps([str(each) for each in configs if "job_submission_id" in each.metadata]))
    """)
    assert "working_dir" not in config


async def test_a_ray_without_authentication_wants_no_token_and_would_refuse_one(lab):
    async with open_session() as session:
        dashboard = Dashboard(session, lab.dashboard_url, "left-over")
        assert not await dashboard.wants_token()
        with pytest.raises(RayError, match="HTTP 401"):
            await dashboard.identity()
