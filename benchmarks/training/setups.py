"""The ways to run the job, as manifests for the test cluster."""

from dataclasses import dataclass

import yaml

from benchmarks.training.job import GPUS_PER_HOST, HOSTS
from e2e import kuberay
from e2e.cluster.layout import ON_SYSTEM_NODE
from e2e.placements import component, placement
from rlplacement.api import names
from tests.paths import ROOT

NAME = "goodput"
POD_START_SECONDS = 30
# Set-ups that run at once keep to the nodes that have their own value of this label.
NODES_KEY = "e2e.rlplacement.io/benchmark"

_EXAMPLE = ROOT / "examples/verl/rayjob.yaml"
_PROGRAM = f"python {kuberay.CHECKOUT}/benchmarks/training/job.py /data"
_UNDER_RUN = f"python -m rlplacement run -- {_PROGRAM} --placement"
# The test cluster's image shortens these.
_RAYS_DEFAULT_TIMERS = {
    "RAY_health_check_period_ms": "3000",
    "RAY_health_check_timeout_ms": "10000",
    "RAY_health_check_failure_threshold": "5",
}


@dataclass(frozen=True)
class Setup:
    title: str
    entrypoint: str
    spares: int = 0
    # Without GPUs, one pod on the system node holds all workers, so the job takes no node from the others.
    has_gpus: bool = True

    @property
    def is_under_run(self):
        return self.entrypoint == _UNDER_RUN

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


def manifests(setup, folder, nodes_label):
    """The program's files and log go to `folder`."""
    workers = _worker_group(setup, nodes_label)
    job = kuberay.ray_job(NAME, f"{setup.entrypoint} >>/data/log 2>&1", workers, backoffLimit=10)
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    example = _example_cluster()
    for group, in_example in ((head, example["headGroupSpec"]), (workers, example["workerGroupSpecs"][0])):
        pod, container = group["template"]["spec"], kuberay.ray_container(group)
        variables = _RAYS_DEFAULT_TIMERS | (_ray_settings(in_example) if setup.is_under_run else {})
        container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
        # Kubernetes' default is 30 s.
        del pod["terminationGracePeriodSeconds"]
        pull = {"name": "pull", "image": container["image"], "command": ["sleep", str(POD_START_SECONDS)]}
        pod["initContainers"] = [pull]
    head["template"]["spec"]["volumes"].append({"name": "data", "hostPath": {"path": str(folder)}})
    kuberay.ray_container(head)["volumeMounts"].append({"name": "data", "mountPath": "/data"})
    if not setup.is_under_run:
        return [job]
    train = component("train", gpu=GPUS_PER_HOST * setup.has_gpus, replicas=HOSTS)
    # The test cluster's racks have two nodes, which the job alone would fill.
    repair = {"evacuate": True, **({"spareHostsPer": {"zone": setup.spares}} if setup.spares else {})}
    scale = {"component": "train", "replicas": HOSTS}
    return [placement(NAME, NAME, train, kind="RayJob", repair=repair, scale=scale), job]


def _worker_group(setup, nodes_label):
    if not setup.has_gpus:
        return kuberay.worker_group(gpus=0, cpus=HOSTS, node_selector=ON_SYSTEM_NODE)
    # Ray starts a process for each CPU, and a pod that does so on this machine slows down all the others.
    group = kuberay.worker_group(
        replicas=0 if setup.is_under_run else HOSTS,
        cpus=1,
        annotations={names.STEER: NAME, names.SIZED_BY: NAME} if setup.is_under_run else None,
        node_selector={NODES_KEY: nodes_label},
    )
    node_name = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    kuberay.ray_container(group)["env"].append(node_name)
    return group


def _example_cluster():
    documents = yaml.safe_load_all(_EXAMPLE.read_text())
    return next(each for each in documents if each and each["kind"] == "RayJob")["spec"]["rayClusterSpec"]


def _ray_settings(group):
    """The job under `run` has whatever the example sets for Ray, and no more."""
    variables = kuberay.ray_container(group).get("env") or ()
    return {
        each["name"]: each["value"]
        for each in variables
        if each["name"].startswith("RAY_") and "value" in each
    }
