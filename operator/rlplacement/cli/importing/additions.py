"""Adds to a RayJob all that rlplacement needs to look after it. What the job sets itself stays."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlplacement.api import names
from rlplacement.cli.export.schedulers import KUEUE
from rlplacement.cli.messages import BadInput
from rlplacement.client_copy import ACTIVATE, IN_RAY_JOB
from rlplacement.importer.shell.syntax import parse
from rlplacement.topology.kuberay import cluster_spec, is_managed_by_kueue
from rlplacement.topology.ray_start import ray_container

_CLIENT_FOLDER = "/opt/rlplacement"
_CLIENT = "rlplacement-client"
_CHANNEL = "compute-domain-channel"
_LAUNCHER = "python3 -m rlplacement run"
_RETRIES = 3
_FIRST_RAY_WITH_TOKENS = "2.52.0"


@dataclass(frozen=True)
class Additions:
    # The annotation's text.
    placement: str
    image: str
    # The operator's `image`, with its `imagePullPolicy` if that is known.
    operator_image: Mapping[str, str]
    # The name of a PersistentVolumeClaim, by the path to mount it at.
    volumes: Mapping[str, str]
    priority_class: str | None
    queue: str | None
    # The ResourceClaimTemplate of a ComputeDomain.
    channel: str | None
    # The worker groups that have GPUs, and how many pods they need with the spares, if that was worked out.
    gpu_groups: tuple[str, ...]
    pods: int | None
    # Whether the entrypoint starts Ray or submits a job to it.
    manages_ray: bool
    stall_seconds: float | None


def with_additions(plain: Mapping[str, Any], additions: Additions) -> dict[str, Any]:
    # YAML's anchors make several parts of a manifest one object, which a copy by way of JSON parts again.
    job: dict[str, Any] = json.loads(json.dumps(plain))
    spec = job["spec"]
    _part(job["metadata"], "annotations", {})[names.PLACEMENT_ANNOTATION] = additions.placement
    if additions.queue:
        _part(job["metadata"], "labels", {})[KUEUE.queue_label] = additions.queue
    is_queued = is_managed_by_kueue(job)
    spec["entrypoint"] = _under_launcher(spec["entrypoint"], additions)
    cluster = spec.pop("rayClusterSpec")
    version = str(cluster.get("rayVersion") or _FIRST_RAY_WITH_TOKENS)
    if _numbers(version) >= _numbers(_FIRST_RAY_WITH_TOKENS):
        cluster = {"rayVersion": version, "authOptions": {"mode": "token"}} | cluster
    for key, value in (("backoffLimit", _RETRIES), ("shutdownAfterJobFinishes", True)):
        spec.setdefault(key, value)
    if is_queued and not spec["shutdownAfterJobFinishes"]:
        raise BadInput("Kueue takes a RayJob only with shutdownAfterJobFinishes: true")
    spec["rayClusterSpec"] = cluster

    groups = cluster.get("workerGroupSpecs") or []
    for group in (cluster["headGroupSpec"], *groups):
        _add_to_pod(group["template"], additions)
    for group in (each for each in groups if each["groupName"] in additions.gpu_groups):
        metadata = _part(group["template"], "metadata", {})
        for key in (names.STEER,) if is_queued else (names.STEER, names.SIZED_BY):
            if not names.requested(metadata, key):
                _part(metadata, "annotations", {})[key] = job["metadata"].get("name") or names.ONLY_PLACEMENT
        if additions.channel:
            _claim_channel(group["template"]["spec"], additions.channel)
        if additions.pods and is_queued:
            group |= dict.fromkeys(
                ("replicas", "minReplicas", "maxReplicas"), max(additions.pods, group.get("replicas") or 0)
            )
        elif additions.pods and group.get("maxReplicas") is not None:
            group["maxReplicas"] = max(group["maxReplicas"], additions.pods)
    return job


def notes_on(plain: Mapping[str, Any], job: Mapping[str, Any]) -> Iterator[str]:
    """Tells what the user's job keeps in place of an addition, and which of its own values had to change."""
    before, after = cluster_spec(plain), cluster_spec(job)
    for key in ("backoffLimit", "shutdownAfterJobFinishes"):
        if not job["spec"][key]:
            yield f"the job's own {key}: {json.dumps(job['spec'][key])} is kept"
    if (after.get("authOptions") or {}).get("mode") != "token":
        yield "the job's rayVersion or authOptions leave tokens off, so whoever reaches its head can run code"
    groups = ([each["headGroupSpec"], *each["workerGroupSpecs"]] for each in (before, after))
    for old, new in zip(*groups, strict=True):
        was, image = (ray_container(each["template"]["spec"]).get("image") for each in (old, new))
        if was not in (None, image):
            yield f"--image takes the place of {was}"
        if old.get("maxReplicas") != new.get("maxReplicas"):
            yield f"the maxReplicas of {new['groupName']} becomes {new['maxReplicas']}, as the job needs"


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d{1,9}", version)[:2]]


def _part(parent: dict[str, Any], key: str, empty: Any) -> Any:
    """Like `setdefault`, but to Kubernetes a null field is a missing one too."""
    parent[key] = parent.get(key) or empty
    return parent[key]


def _under_launcher(entrypoint: str, additions: Additions) -> str:
    flags = f" --stall-seconds {additions.stall_seconds:.15g}" if additions.stall_seconds else ""
    if re.search(r"\brlplacement run\s", entrypoint):
        if flags:
            raise BadInput("--stall-seconds: the entrypoint has `rlplacement run` already, so write it there")
        return entrypoint
    launcher = f"{_LAUNCHER}{flags} --"
    if additions.manages_ray:
        launcher += f" bash {_CLIENT_FOLDER}/{IN_RAY_JOB}"
    statements = parse(entrypoint).parts
    is_program = [each.type for each in statements] == ["command"] and statements[0].parts[
        0
    ].type == "command_name"
    if is_program and not re.match(r"\s*(#|(exec|source|eval|time|ray|\.)\s)", entrypoint):
        return f"{launcher} {entrypoint.lstrip()}"
    return f"{launcher} bash -c {shlex.quote(entrypoint)}"


def _add_to_pod(template: dict[str, Any], additions: Additions) -> None:
    pod = template["spec"]
    container = pod["containers"][0]
    pod["containers"][0] = container = {"name": "ray", "image": "", **container} | {"image": additions.image}
    if additions.priority_class:
        pod["priorityClassName"] = additions.priority_class
    for path, claim in additions.volumes.items():
        if not _mount(pod, claim, path, {"persistentVolumeClaim": {"claimName": claim}}):
            raise BadInput(f"--volume {claim}:{path}: the pods have another volume at that path")
    # With no limit of its own, it may grow to the pod's memory. Ray's object store and NCCL both use it.
    _mount(pod, "shared-memory", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if any(each["name"] == _CLIENT for each in pod.get("initContainers") or ()):
        return
    if not (volume := _mount(pod, _CLIENT, _CLIENT_FOLDER, {"emptyDir": {}})):
        raise BadInput(f"the pods have a volume at {_CLIENT_FOLDER}, where the client goes")
    _part(pod, "initContainers", []).append(
        {
            "name": _CLIENT,
            **additions.operator_image,
            "command": ["python", "-m", "rlplacement.client_copy", _CLIENT_FOLDER],
            "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "1", "memory": "64Mi"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": volume, "mountPath": _CLIENT_FOLDER}],
        }
    )
    _activate_client(template)


def _mount(pod: dict[str, Any], name: str, path: str, source: dict[str, Any]) -> str | None:
    """Returns the volume's name, or None if another volume is at that path."""
    volumes, mounts = _part(pod, "volumes", []), _part(pod["containers"][0], "volumeMounts", [])
    # A pod that lists one claim twice never starts.
    same = [
        each["name"]
        for each in volumes
        if "persistentVolumeClaim" in source and source.items() <= each.items()
    ]
    if there := [each["name"] for each in mounts if each["mountPath"].rstrip("/") == path]:
        return there[0] if there[0] in same else None
    name, taken = name.replace(".", "-")[:58].rstrip("-"), {each["name"] for each in volumes}
    free = next(
        each for each in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3))) if each not in taken
    )
    volumes += [] if same else [{"name": free, **source}]
    mounts.append({"name": (same or [free])[0], "mountPath": path})
    return str(mounts[-1]["name"])


def _activate_client(template: dict[str, Any]) -> None:
    """Setting PYTHONPATH in `env` would replace the image's own."""
    container, activate = template["spec"]["containers"][0], f". {_CLIENT_FOLDER}/{ACTIVATE} &&"
    command, arguments = container.get("command") or [], container.get("args") or []
    words = [*command, *arguments]
    annotations = (template.get("metadata") or {}).get("annotations") or {}
    if (
        "ray start" not in " ".join(words)
        and str(annotations.get("ray.io/overwrite-container-cmd")).lower() != "true"
    ):
        # KubeRay joins these words, and has bash run them before its own `ray start`.
        container["command"] = [activate, *command] if words else [activate.removesuffix(" &&")]
    elif command and command[0].endswith("bash") and all(word.startswith("-") for word in words[1:-1]):
        holder = arguments or command
        holder[-1] = f"{activate} {holder[-1]}"
    else:
        raise BadInput(
            f"a pod starts Ray with {shlex.join(words)[:80]}; write that as `bash -c`, to get the client"
        )


def _claim_channel(pod: dict[str, Any], channel: str) -> None:
    if all(each["name"] != _CHANNEL for each in _part(pod, "resourceClaims", [])):
        pod["resourceClaims"].append({"name": _CHANNEL, "resourceClaimTemplateName": channel})
        _part(_part(pod["containers"][0], "resources", {}), "claims", []).append({"name": _CHANNEL})
