"""Runs the `rlplacement` command in this process, and builds the objects that it reads."""

import json

import yaml
from click.testing import CliRunner

from rlplacement.cli.commands import rlplacement

RACK_KEY = "rlplacement.io/rack"


def run(*arguments, stdin=None, code=0, env=None):
    """Return click's result, after checking the exit code. A crash is raised, not turned into one."""
    environment = {"RLPLACEMENT_DEBUG": "1", "FORCE_COLOR": None, "NO_COLOR": None, **(env or {})}
    result = CliRunner().invoke(rlplacement, [str(each) for each in arguments], stdin, environment, False)
    assert code in (None, result.exit_code), result.output
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "-o", "json", **options).stdout)


def placement(*components, name="job", **spec):
    return {
        "apiVersion": "rlplacement.io/v1alpha1",
        "kind": "RLPlacement",
        "metadata": {"name": name},
        "spec": {"clusterRef": {"name": "ray"}, "components": list(components), **spec},
    }


def write(path, *documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(*documents) if path.suffix == ".json" else yaml.safe_dump_all(documents))
    return path


def kube_node(name, rack="r0", *, gpus=4, cpu=32, labels=None, taints=(), **allocatable):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {**({RACK_KEY: rack} if rack else {}), **(labels or {})}},
        "spec": {"taints": list(taints)},
        "status": {
            "allocatable": {"cpu": str(cpu), "memory": "256Gi", "nvidia.com/gpu": str(gpus), **allocatable},
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def kube_list(*objects):
    return {"apiVersion": "v1", "kind": "List", "items": list(objects)}


def container(*, gpus=0, **limits):
    return {"name": "main", "resources": {"limits": {**({"nvidia.com/gpu": gpus} if gpus else {}), **limits}}}


def kube_pod(name, node, *, namespace="default", labels=None, phase="Running", **limits):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {"nodeName": node, "containers": [container(**limits)]},
        "status": {"phase": phase},
    }


def worker_group(name="gpu", *, replicas=1, gpus=4, cpu=8, pod=None, **fields):
    template = {"spec": {"containers": [container(gpus=gpus, cpu=cpu)], **(pod or {})}}
    return {"groupName": name, "replicas": replicas, "template": template, **fields}


def ray_cluster(*groups, name="ray"):
    head = {"template": {"spec": {"containers": [container(cpu=2) | {"image": "rayproject/ray:2.50.0"}]}}}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": name},
        "spec": {"headGroupSpec": head, "workerGroupSpecs": list(groups)},
    }


def ray_job(*groups, name="job"):
    spec = {"entrypoint": "python train.py", "rayClusterSpec": ray_cluster(*groups)["spec"]}
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": name}, "spec": spec}


def carrying(owner, *components, text=None, **spec):
    """The RayJob or RayCluster with a placement in its annotation. `text` is for one that is no spec."""
    text = yaml.safe_dump({"components": list(components), **spec}) if text is None else text
    return owner | {"metadata": owner["metadata"] | {"annotations": {"rlplacement.io/placement": text}}}
