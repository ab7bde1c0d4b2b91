"""Writes a plain RayJob for a script, and the ConfigMap that holds the script."""

import base64
import copy
import posixpath
import re
import shlex
from collections.abc import Mapping
from typing import Any

from rlplacement.api.quantity import parse_quantity
from rlplacement.cli.importing.pod_command import PodCommand
from rlplacement.cli.importing.pod_sizes import PodSizes, gpu_toleration

# These choose GPU nodes and their devices, which the head has no use for.
_ONLY_FOR_WORKERS = ("nodeSelector", "affinity", "resourceClaims", "resources", "topologySpreadConstraints")


def new_job(
    name: str,
    command: PodCommand,
    template: Mapping[str, Any],
    sizes: PodSizes,
    pods: int,
    ray_cpus: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the ConfigMap and the RayJob, whose pods are made from `template`."""
    config_map: dict[str, Any] = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": f"{name}-script"},
    }
    worker: dict[str, Any] = copy.deepcopy(dict(template))
    container = worker["spec"]["containers"][0]
    keys: list[str] = []
    for path, content in command.files.items():
        key = re.sub(r"[^-\w.]|^\.", "_", posixpath.basename(path), flags=re.ASCII)[-200:]
        keys.append(key := f"{len(keys)}-{key}" if key in keys else key)
        try:
            config_map["data"] = config_map.get("data", {}) | {key: content.decode()}
        except UnicodeError:
            config_map.setdefault("binaryData", {})[key] = base64.b64encode(content).decode()
        # Mounted one by one, the files leave their folder writable, and no edit reaches a running shell.
        container.setdefault("volumeMounts", []).append(
            {"name": "job-script", "mountPath": path, "subPath": key}
        )
    source = {"name": config_map["metadata"]["name"], "defaultMode": 0o555}
    worker["spec"].setdefault("volumes", []).append({"name": "job-script", "configMap": source})

    head = copy.deepcopy(worker)
    head["spec"] = {key: value for key, value in head["spec"].items() if key not in _ONLY_FOR_WORKERS}
    head["spec"]["containers"][0]["resources"] = {"limits": sizes.head}
    resources = container.setdefault("resources", {})
    # A limit of ours might be below the template's request. Kubernetes needs one for GPUs, however.
    requested = resources.get("requests", {}).keys() - {sizes.gpu_resource}
    ours = {key: value for key, value in sizes.worker.items() if key not in requested}
    resources["limits"] = ours | resources.get("limits", {})
    for pod in (worker, head) if sizes.head_needs_gpu_node else (worker,):
        if gpu_toleration(sizes.gpu_resource) not in pod["spec"].setdefault("tolerations", []):
            pod["spec"]["tolerations"].append(gpu_toleration(sizes.gpu_resource))

    _add_probes(head, 8265, "/api/gcs_healthz")
    _add_probes(worker, 52365, "/api/local_raylet_healthz")

    # During a move, the new pods start before the old ones go.
    counts = {"replicas": 0, "minReplicas": 0, "maxReplicas": 2 * pods}
    cpus = parse_quantity((resources.get("requests", {}) | resources["limits"])["cpu"])
    parameters = {"num-cpus": str(max(int(cpus), ray_cpus))}
    cluster = {
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head},
        "workerGroupSpecs": [
            {"groupName": "gpu", **counts, "rayStartParams": parameters, "template": worker}
        ],
    }
    # In the other modes, a second shell reads the entrypoint, and would expand the user's text.
    spec = {"entrypoint": shlex.join(command.words), "submissionMode": "HTTPMode", "rayClusterSpec": cluster}
    return config_map, {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": name}, "spec": spec}


def _add_probes(template: dict[str, Any], port: int, path: str) -> None:
    """KubeRay's own probes call wget, which an image may lack. These are as patient as those."""
    container = template["spec"]["containers"][0]
    for probe, failures in (("readinessProbe", 10), ("livenessProbe", 120)):
        timing = {"periodSeconds": 5, "timeoutSeconds": 5, "failureThreshold": failures}
        container.setdefault(probe, {"httpGet": {"port": port, "path": path}, **timing})
