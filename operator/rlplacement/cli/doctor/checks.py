"""The checks of `rlplacement doctor`. Each is a pure function of what was seen in the cluster."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from rlplacement.api import names
from rlplacement.api.spelling import counted, some
from rlplacement.api.status import condition_of
from rlplacement.cli.installation import part_of, settings_of
from rlplacement.runtime.settings import Settings
from rlplacement.topology.kuberay import is_ray_pod, lacks_topology, opts_out
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.version import OLDEST_RAY

OLDEST_KUBERAY = (1, 5)
_GATE = "RayMultiHostIndexing"
_GATE_ON_FROM = (1, 6)
_INSTALL = "install the chart: helm upgrade --install rlplacement charts/rlplacement -n rlplacement-system"

Object = dict[str, Any]
Result = Literal["ok", "warning", "failed", "unknown"]
_T = TypeVar("_T")


class Unseen(Exception):
    """What could not be read, most often for lack of a right."""


@dataclass(frozen=True)
class Evidence:
    namespace: str
    api_groups: frozenset[str]
    # Ours, then KubeRay's.
    deployments: list[Object] | Unseen
    kuberay: list[Object] | Unseen
    # A Ray pod as the API server would have stored it.
    trial_pod: Object | Unseen
    nodes: list[Object] | Unseen
    pods: list[Object] | Unseen
    clusters: list[Object] | Unseen
    placements: list[Object] | Unseen


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str
    remedy: str


class _Verdict(NamedTuple):
    result: Result
    detail: str
    remedy: str = ""


def findings(evidence: Evidence) -> list[Finding]:
    checks: dict[str, Callable[[Evidence], _Verdict]] = {
        "controller": _controller,
        "webhook": _webhook,
        "kuberay": _kuberay,
        "feature-gate": _feature_gate,
        "ray": _ray,
        "node-labels": _node_labels,
        "pod-labels": _pod_labels,
        "placements": _placements,
    }
    found = []
    for name, check in checks.items():
        try:
            found.append(Finding(name, *check(evidence)))
        except Unseen as cause:
            found.append(Finding(name, "unknown", str(cause), ""))
    return found


def _controller(evidence: Evidence) -> _Verdict:
    if names.GROUP not in evidence.api_groups:
        return _Verdict("failed", f"the cluster has no {names.KIND} resource", _INSTALL)
    return _deployment(evidence, "controller")


def _deployment(evidence: Evidence, part: str) -> _Verdict:
    deployment = part_of(_seen(evidence.deployments), part)
    if deployment is None:
        return _Verdict("failed", f"there is no {part} Deployment", _INSTALL)
    metadata = deployment["metadata"]
    ready, wanted = (
        deployment.get("status", {}).get("readyReplicas", 0),
        deployment["spec"].get("replicas", 1),
    )
    detail = f"{_name(deployment)} has {ready} of {counted(wanted, 'replica')} ready"
    if ready and ready >= wanted:
        return _Verdict("ok", detail)
    remedy = f"see its logs, and kubectl -n {metadata['namespace']} describe deployment/{metadata['name']}"
    return _Verdict("warning" if ready else "failed", detail, remedy)


def _webhook(evidence: Evidence) -> _Verdict:
    # It fails open, so ready pods prove little. Only a pod that comes back changed does.
    running = None if isinstance(evidence.deployments, Unseen) else _deployment(evidence, "webhook")
    if running and running.result == "failed":
        return running
    place = f"the namespace {evidence.namespace}"
    if not _settings(evidence).serves(evidence.namespace):
        return _Verdict(
            "failed", f"{place} is outside its scope", "use another, or change the chart's namespaces"
        )
    if names.RAY_LABELS_ANNOTATION not in (_seen(evidence.trial_pod)["metadata"].get("annotations") or {}):
        return _Verdict(
            "failed",
            f"a trial Ray pod in {place} came back unchanged",
            "check that the MutatingWebhookConfiguration exists and has a caBundle, and that no firewall or "
            "NetworkPolicy keeps the API server from the webhook's port 9443",
        )
    if running and running.result != "ok":
        return running
    return _Verdict("ok", f"it prepared a trial Ray pod in {place}")


def _kuberay(evidence: Evidence) -> _Verdict:
    needed = f"KubeRay {_dotted(OLDEST_KUBERAY)} or later"
    if "ray.io" not in evidence.api_groups:
        return _Verdict("failed", "the cluster has no RayCluster resource", f"install {needed}")
    deployment, container = _kuberay_operator(evidence)
    if not deployment.get("status", {}).get("readyReplicas"):
        return _Verdict("failed", f"{_name(deployment)} has no ready replica", "see its events and logs")
    if (version := _image_version(container)) is None:
        return _Verdict("unknown", f"the image {container['image']} names no version; {needed} is needed")
    if version < OLDEST_KUBERAY:
        return _Verdict("failed", f"KubeRay is at {_dotted(version)}", f"upgrade to {needed}")
    return _Verdict("ok", f"KubeRay {_dotted(version)}")


def _feature_gate(evidence: Evidence) -> _Verdict:
    _, container = _kuberay_operator(evidence)
    command = " ".join([*container.get("command", ()), *container.get("args", ())])
    settings, version = re.findall(rf"{_GATE}=(\w+)", command), _image_version(container)
    if not settings and version is None:
        return _Verdict("unknown", f"{_GATE} is not set, and its default depends on KubeRay's version")
    if settings[-1].lower() in ("true", "t", "1") if settings else version and version >= _GATE_ON_FROM:
        return _Verdict("ok", f"{_GATE} is on")
    return _Verdict(
        "warning",
        f"{_GATE} is off, so the pods of a multi-host group don't say which replica they belong to",
        f"give KubeRay --feature-gates={_GATE}=true (featureGates in its chart)",
    )


def _ray(evidence: Evidence) -> _Verdict:
    versions = {_name(cluster): _ray_version(cluster) for cluster in _seen(evidence.clusters)}
    old = [
        f"{name} ({_dotted(version)})"
        for name, version in versions.items()
        if version and version < OLDEST_RAY
    ]
    old += [
        _name(each)
        for each in _or_none(evidence.placements)
        if _ready(each).get("reason") == "UnsupportedRay"
    ]
    if old:
        return _Verdict("failed", f"too old a Ray: {some(old)}", f"use Ray {_dotted(OLDEST_RAY)} or later")
    if unknown := [name for name, version in versions.items() if version is None]:
        return _Verdict("unknown", f"neither the image nor spec.rayVersion names a version: {some(unknown)}")
    known = sorted({version for version in versions.values() if version})
    return _Verdict("ok", f"Ray {', '.join(map(_dotted, known))}" if known else "there is no RayCluster")


def _node_labels(evidence: Evidence) -> _Verdict:
    settings = _settings(evidence)
    level = settings.levels[-1]
    nodes = [node for node in _seen(evidence.nodes) if _has_gpus(node, settings)]
    if not nodes:
        return _Verdict(
            "warning", "no node offers GPUs", "run the vendor's device plugin, or set gpuResources"
        )
    if lacking := [_name(node) for node in nodes if not level.key_on(node["metadata"].get("labels") or {})]:
        return _Verdict(
            "warning",
            f"no {level.name} label on {counted(len(lacking), 'GPU node')}: {some(lacking)}",
            f"kubectl label node NODE {level.node_labels[0]}=VALUE, or set the chart's levels; "
            "`rlplacement topology` shows what is there",
        )
    return _Verdict("ok", f"every GPU node has a {level.name} label ({len(nodes):,})")


def _pod_labels(evidence: Evidence) -> _Verdict:
    settings = _settings(evidence)
    pods = {
        _name(pod): metadata
        for pod in _seen(evidence.pods)
        if pod["spec"].get("nodeName")
        and is_ray_pod(metadata := pod["metadata"])
        and settings.serves(metadata["namespace"])
        and not opts_out(metadata)
    }
    if bare := [name for name, metadata in pods.items() if lacks_topology(metadata)]:
        return _Verdict(
            "warning",
            f"{counted(len(bare), 'Ray pod')} started without topology labels: {some(bare)}",
            "placements work without them; for the labels, delete these pods while the webhook is up",
        )
    return _Verdict(
        "ok", f"every Ray pod has topology labels ({len(pods):,})" if pods else "there is no Ray pod"
    )


def _placements(evidence: Evidence) -> _Verdict:
    placements = _seen(evidence.placements)
    waiting = [
        f"{_name(each)} ({_ready(each).get('reason', 'not seen by the controller')})"
        for each in placements
        if _ready(each).get("status") != "True" and _ready(each).get("reason") != "Released"
    ]
    if waiting:
        return _Verdict("warning", f"not Ready: {some(waiting)}", "`rlplacement status NAME` says why")
    return _Verdict("ok", f"{counted(len(placements), 'placement')}, none waiting")


def _seen(value: _T | Unseen) -> _T:
    if isinstance(value, Unseen):
        raise value
    return value


def _or_none(objects: list[Object] | Unseen) -> list[Object]:
    return [] if isinstance(objects, Unseen) else objects


def _settings(evidence: Evidence) -> Settings:
    controller = part_of(_or_none(evidence.deployments), "controller")
    try:
        return settings_of(controller) if controller else Settings()
    except ValueError as error:
        raise Unseen(str(error)) from None


def _kuberay_operator(evidence: Evidence) -> tuple[Object, Object]:
    for deployment in _seen(evidence.kuberay):
        return deployment, deployment["spec"]["template"]["spec"]["containers"][0]
    raise Unseen("no Deployment is labelled kuberay-operator; a cloud may run KubeRay out of sight")


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _image_version(container: Mapping[str, Any]) -> tuple[int, int] | None:
    return _version(container.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[2])


def _ray_version(cluster: Object) -> tuple[int, int] | None:
    head = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    # The tag of any other image is that image's own version.
    official = re.search(r"(^|/)ray(-ml|-llm)?:", head.get("image", ""))
    return (_image_version(head) if official else None) or _version(cluster["spec"].get("rayVersion", ""))


def _has_gpus(node: Object, settings: Settings) -> bool:
    offers = node.get("status", {}).get("allocatable", {})
    return any(
        is_gpu_resource(name, settings.gpu_resources) and amount != "0" for name, amount in offers.items()
    )


def _ready(placement: Object) -> Object:
    return condition_of(placement.get("status") or {}, "Ready")


def _name(found: Object) -> str:
    return "/".join(filter(None, [found["metadata"].get("namespace"), found["metadata"]["name"]]))


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))
