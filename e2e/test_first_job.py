"""Runs the commands of docs/tasks/first-job.md as they are written, with real verl on CPUs.

The pods mount the framework tests' environment, so no image with verl is built or loaded.
"""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

import pytest
import yaml

from e2e import faults, kube, kuberay
from e2e.cluster.layout import GPU_NODES, KUBECONFIG
from e2e.cluster.programs import call
from e2e.placements import Ray
from tests.frameworks import verl_on_cpu
from tests.frameworks.__main__ import environment
from tests.paths import CACHE, ROOT
from tests.raylab import FRUGAL

JOB = "grpo"
# The job must outlast all the faults, and learn slowly enough for its reward to rise through them.
STEPS, LEARNING_RATE = 150, 0.003
SAVE_FREQ = 10
STALL_SECONDS = 90
RECOVERY_SECONDS = 900
# Each rank costs a process that imports torch, so there are two. Each has a pod, which fills a node.
SIZES = ["trainer.n_gpus_per_node=1", "actor_rollout_ref.rollout.tensor_model_parallel_size=1"]
VARIABLES = {
    **verl_on_cpu.ENVIRONMENT,
    **{name: value for name, value in FRUGAL.items() if "prestart" in name or "register_timeout" in name},
    "PYTHONUNBUFFERED": "1",
}


@pytest.fixture
def data():
    """The folder that stands for the shared volume. Every node sees the cache, under the same path."""
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="first-job-", ignore_cleanup_errors=True) as folder:
        call(environment(), "-m", f"{verl_on_cpu.__name__}.task", folder, cwd=ROOT)
        Path(folder, "log").touch()
        yield Path(folder)


def shrink_script(path):
    """The log goes to the shared volume too, since a head takes its own along."""
    steps = f"trainer.total_training_steps={STEPS}"
    overrides = shlex.join([*verl_on_cpu.overrides("/data", learning_rate=LEARNING_RATE), *SIZES, steps])
    script = path.read_text()
    assert f"trainer.save_freq={SAVE_FREQ} " in script
    path.write_text(script.replace('"$@"', f"{overrides} 2>&1 | tee -a /data/log"))


def adapt_job(path, data):
    job = kuberay.with_frameworks(kuberay.adapt(yaml.safe_load(path.read_text())))
    job["spec"]["entrypoint"] = job["spec"]["entrypoint"].replace(
        " -- ", f" --stall-seconds {STALL_SECONDS} -- "
    )
    cluster = job["spec"]["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    workers["rayStartParams"]["num-gpus"] = "1"
    for group in (cluster["headGroupSpec"], workers):
        volume = next(each for each in group["template"]["spec"]["volumes"] if each["name"] == "data")
        del volume["persistentVolumeClaim"]
        volume["hostPath"] = {"path": str(data)}
        variables = kuberay.ray_container(group)["env"]
        next(each for each in variables if each["name"] == "PYTHONPATH")["value"] += f":{kuberay.CHECKOUT}"
        variables += [{"name": name, "value": value} for name, value in VARIABLES.items()]
    path.write_text(yaml.safe_dump(job))


def shell_in(folder, namespace):
    """Returns a function that runs commands as a reader would, with the namespace as kubectl's default."""
    config = yaml.safe_load(KUBECONFIG.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "PATH": path}
    return lambda commands: call("bash", "-euc", commands, cwd=folder, env=env, timeout=RECOVERY_SECONDS)


class Job:
    def __init__(self, namespace, log):
        self._namespace, self._log = namespace, log

    def status(self):
        status = kube.get("rayjob", JOB, self._namespace).get("status", {})
        assert status.get("jobDeploymentStatus") != "Failed", self._log.read_text(errors="replace")[-20_000:]
        return status

    def pods(self, node_type):
        return kuberay.pods(self.status()["rayClusterName"], self._namespace, node_type)

    def starts(self):
        """The steps and rewards of each start of verl that has finished a step."""
        parts = self._log.read_text(errors="replace").split("ray init kwargs:")
        return list(filter(None, map(verl_on_cpu.rewards, parts)))

    def wait_for_start(self, number, *, steps=3):
        def trains():
            self.status()
            return len(starts := self.starts()) >= number and len(starts[-1]) >= steps

        kube.wait_until(trains, f"start {number} of verl to train", timeout=RECOVERY_SECONDS, interval=2)

    def freeze_a_trainer(self):
        ray = Ray(self.status()["rayClusterName"], self._namespace)
        actor = next(
            each
            for each in ray.rows("actors")
            if each["class_name"].endswith("WorkerDict") and each["state"] == "ALIVE"
        )
        node = ray.workers()[actor["node_id"]]
        pod = next(each for each in self.pods("worker") if each["spec"].get("nodeName") == node)
        command = ["bash", "-c", f"kill -STOP {actor['pid']}"]
        kube.kubectl("exec", pod["metadata"]["name"], "-c", "ray", "--", *command, namespace=self._namespace)


@pytest.mark.long
@pytest.mark.timeout(5400)
def test_verl_learns_through_a_drain_a_lost_pod_a_dead_node_a_hang_and_a_dead_head(
    operator, data, namespace, tmp_path
):
    example = shutil.copytree(ROOT / "examples/verl", tmp_path / "examples/verl")
    shrink_script(example / "run_grpo.sh")
    adapt_job(example / "rayjob.yaml", data)
    run, job = shell_in(tmp_path, namespace), Job(namespace, data / "log")
    page = (ROOT / "docs/tasks/first-job.md").read_text()
    importing, planning, starting, draining, deleting, looking, ending = re.findall(
        r"```sh\n(.*?)```", page, re.S
    )

    run(importing)
    assert "which makes 2 pods" in " ".join(run(f"exec 2>&1\n{planning}").split())
    run(starting)
    job.wait_for_start(1, steps=SAVE_FREQ + 1)
    assert kuberay.token_of(job.pods("head")[0])

    try:
        run(draining)
    finally:
        kube.kubectl("uncordon", *GPU_NODES)
    job.wait_for_start(2)

    run(deleting)
    job.wait_for_start(3)

    with faults.nodes_down(job.pods("worker")[0]["spec"]["nodeName"]):
        job.wait_for_start(4)

        # Booting the node takes many steps' time, so it stays down for the other faults.
        job.freeze_a_trainer()
        job.wait_for_start(5)

        kube.delete("pod", job.pods("head")[0]["metadata"]["name"], namespace, force=True)
        job.wait_for_start(6)

    kube.wait_until(lambda: job.status().get("jobStatus") == "SUCCEEDED", "the job to end", timeout=1800)
    assert_nothing_but_unsaved_steps_was_lost(job.starts())
    assert_the_reward_rose(job.starts())
    assert "Stalled" in run(looking)
    incidents = yaml.safe_load(run(f"rlplacement history {JOB} -o json"))["incidents"]
    assert [each["cause"] for each in incidents] == [
        "Evacuated",
        "PodLost",
        "NodeLost",
        "Stalled",
        "HeadLost",
    ]
    assert incidents[0]["stepsLost"] == 0
    run(ending)
    kube.wait_until(lambda: not kube.items("pods,rlplans,rayclusters", namespace), "the job to go")


def assert_nothing_but_unsaved_steps_was_lost(starts):
    ends, beginnings = [each[-1][0] for each in starts[:-1]], [each[0][0] for each in starts[1:]]
    done_again = [end + 1 - beginning for end, beginning in zip(ends, beginnings, strict=True)]
    assert done_again[0] == 0, "the drain lost steps"
    assert max(done_again) <= SAVE_FREQ, done_again
    assert starts[-1][-1][0] == STEPS


def assert_the_reward_rose(starts):
    rewards = list(dict(step for start in starts for step in start).values())
    third = len(rewards) // 3
    first, middle, last = mean(rewards[:third]), mean(rewards[third:-third]), mean(rewards[-third:])
    assert first < middle < last
    assert mean(rewards[:5]) < 0.2 < 0.8 < mean(rewards[-5:])
