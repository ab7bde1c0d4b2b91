"""The ways to run the job, as manifests for the test cluster."""

import sys
from dataclasses import dataclass

import yaml

from benchmarks.training.job import GPUS_PER_HOST, HOSTS
from e2e import kuberay
from e2e.cluster.layout import GPU, ON_SYSTEM_NODE, ray_image
from e2e.cluster.programs import call
from e2e.placements import component
from rlplacement.api import names
from tests.paths import ROOT

NAME = "goodput"
POD_START_SECONDS = 30
# Set-ups that run at once keep to the nodes that have their own value of this label.
NODES_KEY = "e2e.rlplacement.io/benchmark"

_EXAMPLE = ROOT / "examples/verl/run_grpo.sh"
_PROGRAM = f"python {kuberay.CHECKOUT}/benchmarks/training/job.py /data"
_UNDER_RUN = f"{_PROGRAM} --placement"
# The test cluster's image shortens these.
_RAYS_DEFAULT_TIMERS = {
    "RAY_health_check_period_ms": "3000",
    "RAY_health_check_timeout_ms": "10000",
    "RAY_health_check_failure_threshold": "5",
}


@dataclass(frozen=True)
class Setup:
    title: str
    command: str
    spares: int = 0
    # Without GPUs, one pod on the system node holds all workers, so the job takes no node from the others.
    has_gpus: bool = True

    @property
    def is_under_run(self):
        return self.command == _UNDER_RUN

    @property
    def pods(self):
        return HOSTS + self.spares if self.has_gpus else 1


SETUPS = {
    "rayjob": Setup("RayJob's backoffLimit", _PROGRAM),
    "in-place": Setup("Retry in place", f"until {_PROGRAM}; do sleep 1; done"),
    "run": Setup("rlplacement run", _UNDER_RUN),
    "spare": Setup("rlplacement run, one spare", _UNDER_RUN, spares=1),
    "hang": Setup("rlplacement run, a hang", _UNDER_RUN, has_gpus=False),
}
BASELINES = ("rayjob", "in-place")


def manifests(setup, folder, nodes_label, operator_image):
    """The program's files and log go to `folder`."""
    *others, job = _imported(setup, operator_image) if setup.is_under_run else [_plain(setup)]
    job["spec"]["entrypoint"] += " >>/data/log 2>&1"
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    for group in (head, workers):
        pod, container = group["template"]["spec"], kuberay.ray_container(group)
        # A variable that comes later wins, so the job may set Ray's timers itself.
        container["env"][:0] = [
            {"name": name, "value": value} for name, value in _RAYS_DEFAULT_TIMERS.items()
        ]
        # Kubernetes' default is 30 s.
        del pod["terminationGracePeriodSeconds"]
        pull = {"name": "pull", "image": container["image"], "command": ["sleep", str(POD_START_SECONDS)]}
        pod["initContainers"] = [pull, *pod.get("initContainers", ())]
    head["template"]["spec"]["volumes"].append({"name": "data", "hostPath": {"path": str(folder)}})
    kuberay.ray_container(head)["volumeMounts"].append({"name": "data", "mountPath": "/data"})
    _give_nodes(workers, setup, nodes_label)
    return [*others, job]


def _plain(setup):
    return kuberay.ray_job(NAME, setup.command, kuberay.worker_group(replicas=HOSTS), backoffLimit=10)


def _imported(setup, operator_image):
    """The job that `import --image` writes for the verl example, with our program and its workers put in."""
    flags = "--image", ray_image(), "--name", NAME, "--nodes", "1x3x4", "--operator-image", operator_image
    written = call(sys.executable, "-m", "rlplacement", "import", _EXAMPLE, *flags)
    script, *others, job = map(kuberay.adapt, yaml.safe_load_all(written))
    script["data"][_EXAMPLE.name] = f"exec {setup.command}"
    annotations = job["metadata"]["annotations"]
    repair = yaml.safe_load(annotations[names.PLACEMENT_ANNOTATION])["repair"]
    spec = {
        "components": [component("train", gpu=GPUS_PER_HOST * setup.has_gpus, replicas=HOSTS)],
        "scale": {"component": "train"},
        # The test cluster's racks have two nodes, which the job alone would fill.
        "repair": repair | ({"spareHostsPer": {"zone": setup.spares}} if setup.spares else {}),
    }
    annotations[names.PLACEMENT_ANNOTATION] = yaml.safe_dump(spec)
    return [script, *others, job]


def _give_nodes(workers, setup, nodes_label):
    pod, container = workers["template"]["spec"], kuberay.ray_container(workers)
    pod["nodeSelector"] = {NODES_KEY: nodes_label} if setup.has_gpus else ON_SYSTEM_NODE
    # Ray starts a process for each CPU, and a pod that does so on this machine slows down all the others.
    workers["rayStartParams"]["num-cpus"] = str(1 if setup.has_gpus else HOSTS)
    container["env"].append({"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
    if not setup.has_gpus:
        del container["resources"]["limits"][GPU]
