"""Runs the commands of docs/tasks/first-job.md, with real verl on CPUs.

The pods mount the framework tests' environment, so no image with verl is built or loaded. With
RLPLACEMENT_TIMELINE set to a path, the test draws the job's history there, for the README.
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

from e2e import faults, install, kube, kuberay
from e2e.cluster import lifecycle
from e2e.cluster.layout import GPU, GPU_NODES, KUBECONFIG, ray_image
from e2e.cluster.programs import call
from e2e.placements import Ray
from tests.frameworks import verl_on_cpu
from tests.frameworks.__main__ import environment
from tests.paths import CACHE, ROOT
from tests.raylab import FRUGAL, OBJECT_STORE_BYTES

JOB = "run-grpo"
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
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(OBJECT_STORE_BYTES),
    # The checkout gives the pods the stand-ins for CUDA and vLLM. The client comes from the operator's image.
    "PYTHONPATH": f"{kuberay.CHECKOUT}/e2e/in_pods:{kuberay.CHECKOUT}",
    "PYTHONUNBUFFERED": "1",
}


@pytest.fixture
def data():
    """The folder that stands for the shared volume. Every node sees the cache, under the same path."""
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="first-job-", ignore_cleanup_errors=True) as folder:
        call(environment(), "-m", f"{verl_on_cpu.__name__}.task", folder, cwd=ROOT)
        Path(folder, "log").touch()
        yield Path(folder)


@pytest.fixture
def gpu_pool():
    """With one GPU on each node, the ranks have a node each. A taint keeps the head off, as in a cloud."""
    gpus = {GPU: "1"}
    try:
        for node in GPU_NODES:
            kube.patch("node", node, {"spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}]}})
            kube.patch(
                "node", node, {"status": {"capacity": gpus, "allocatable": gpus}}, subresource="status"
            )
        yield
    finally:
        for node in GPU_NODES:
            lifecycle.equip(node)


def claim_volume(namespace, folder):
    access = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    volume = {
        "metadata": {"name": namespace},
        "spec": {"capacity": size, "hostPath": {"path": str(folder)}, **access},
    }
    kube.create_for(namespace, {"apiVersion": "v1", "kind": "PersistentVolume", **volume})
    claim = {
        "metadata": {"name": "checkpoints"},
        "spec": {"resources": {"requests": size}, "volumeName": namespace, **access},
    }
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", **claim}, namespace=namespace)
    kube.kubectl(
        "wait", "--for=jsonpath={.status.phase}=Bound", "pvc/checkpoints", "--timeout=2m", namespace=namespace
    )


def shrink_script(path):
    """The log goes to the shared volume too, since a head takes its own along."""
    steps = f"trainer.total_training_steps={STEPS}"
    overrides = shlex.join([*verl_on_cpu.overrides("/data", learning_rate=LEARNING_RATE), *SIZES, steps])
    script = path.read_text()
    assert f"trainer.save_freq={SAVE_FREQ} " in script
    path.write_text(script.replace('"$@"', f"{overrides} 2>&1 | tee -a /data/log"))


def pod_template():
    home = str(environment().parents[1])
    variables = {**VARIABLES, "PATH": f"{home}/bin:/usr/bin:/bin"}
    mounts = {"checkout": (str(ROOT), kuberay.CHECKOUT), "frameworks": (home, home)}
    container = {
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        # All nodes share this machine's few cores, so a worker must not outweigh the operator.
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}},
        "volumeMounts": [
            {"name": name, "mountPath": path, "readOnly": True} for name, (_, path) in mounts.items()
        ],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, (path, _) in mounts.items()]
    return {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1}


def prepare_tutorial(folder):
    """Writes the files that the page's commands need, and returns those with the test's options added."""
    example = shutil.copytree(ROOT / "examples/verl", folder / "examples/verl")
    shrink_script(example / "run_grpo.sh")
    (folder / "pod.yaml").write_text(yaml.safe_dump(pod_template()))
    options = f"--image {ray_image()} --pod-template pod.yaml --stall-seconds {STALL_SECONDS}"
    page = (ROOT / "docs/tasks/first-job.md").read_text()
    return re.findall(r"```sh\n(.*?)```", page.replace("--image IMAGE", options), re.S)


def shell_in(folder, namespace):
    """Returns a function that runs commands as a reader would, with the namespace as kubectl's default."""
    config = yaml.safe_load(KUBECONFIG.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "PATH": path}
    return lambda commands: call(
        "bash", "-euo", "pipefail", "-c", commands, cwd=folder, env=env, timeout=RECOVERY_SECONDS
    )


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
    operator, data, gpu_pool, namespace, tmp_path
):
    install.give_image_to_workers()
    claim_volume(namespace, data)
    # The job brings its own grant.
    kube.kubectl("delete", "rolebindings", "--all", namespace=namespace)
    starting, waiting, draining, deleting, looking, ending, planning = prepare_tutorial(tmp_path)
    run, job = shell_in(tmp_path, namespace), Job(namespace, data / "log")

    assert "which makes 2 pods" in " ".join(run(f"exec 2>&1\n{planning}").split())
    run(starting)
    run(waiting)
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
    if timeline := os.environ.get("RLPLACEMENT_TIMELINE"):
        Path(timeline).write_text(run(f"rlplacement history {JOB} -o svg"))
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
