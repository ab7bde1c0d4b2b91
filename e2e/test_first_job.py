"""Runs the commands of docs/tasks/first-job.md as they are written."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from e2e import kube, kuberay
from e2e.cluster.layout import KUBECONFIG, RACK_OF
from e2e.cluster.programs import CommandFailed, call
from e2e.placements import Ray
from tests.paths import ROOT

# Like verl, it exits when it loses a worker. It has an actor on each host.
TRAINER = """
import os, time, ray, rlplacement
ray.init()
@ray.remote
class Rank:
    def step(self): pass
ranks = rlplacement.connect(os.environ["RLPLACEMENT_VERL"], timeout=600)["train"]
actors = [Rank.options(**each.options()).remote() for each in ranks[::4]]
ray.get([each.step.remote() for each in actors])
print("training on", *(each.host for each in ranks[::4]), flush=True)
while True:
    ray.get([each.step.remote() for each in actors])
    time.sleep(1)
"""


@pytest.mark.long
def test_the_page_leads_to_a_job_that_heals(operator, namespace, tmp_path):
    example = shutil.copytree(ROOT / "examples/verl", tmp_path / "examples/verl")
    job = kuberay.adapt(yaml.safe_load((example / "rayjob.yaml").read_text()))
    head = job["spec"]["rayClusterSpec"]["headGroupSpec"]
    head["template"]["spec"]["volumes"].append({"name": "trainer", "configMap": {"name": "trainer"}})
    kuberay.ray_container(head)["volumeMounts"].append({"name": "trainer", "mountPath": "/app/verl/trainer"})
    kuberay.ray_container(head)["workingDir"] = "/app"
    (example / "rayjob.yaml").write_text(yaml.safe_dump(job))
    kube.kubectl(
        "create", "configmap", "trainer", f"--from-literal=main_ppo.py={TRAINER}", namespace=namespace
    )

    config = yaml.safe_load(KUBECONFIG.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig"), "PATH": path}
    page = (ROOT / "docs/tasks/first-job.md").read_text()
    importing, planning, starting, losing, ending = re.findall(r"```sh\n(.*?)```", page, re.S)

    def run(commands):
        return call("bash", "-euc", commands, cwd=tmp_path, env=env, timeout=900)

    def starts(count):
        def logged():
            status = kube.get("rayjob", "grpo", namespace)["status"]
            logs = Ray(status["rayClusterName"], namespace).get(f"/api/jobs/{status['jobId']}/logs")["logs"]
            found = re.findall(r"^training on (\S+) (\S+)$", logs, re.M)
            return found if len(found) >= count else None

        return kube.wait_until(logged, f"start {count} of the trainer", retry=(CommandFailed, OSError))

    run(importing)
    assert "which makes 2 pods" in " ".join(run(f"exec 2>&1\n{planning}").split())
    run(starting)
    (hosts,) = starts(1)
    assert len({RACK_OF[host] for host in hosts}) == 1
    run(losing)
    assert starts(2) == [hosts, hosts]
    run(ending)
    kube.wait_until(lambda: not kube.items("pods,rlplans,rayclusters", namespace), "the job to go")
