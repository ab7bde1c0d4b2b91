"""The checks of `rlplacement doctor`. Each is a pure function of the objects that kubectl returned."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlplacement.api import names
from rlplacement.api.spelling import counted, some
from rlplacement.api.status import condition_of
from rlplacement.cli.doctor.annotations import check_annotations
from rlplacement.cli.doctor.at_risk import check_at_risk
from rlplacement.cli.doctor.findings import (
    CannotCheck,
    ClusterObjects,
    Finding,
    Object,
    name_of,
    or_empty,
    settings_of,
)
from rlplacement.cli.doctor.multi_host import check_replica_racks
from rlplacement.cli.doctor.rbac import ALL, readable_secrets
from rlplacement.cli.installation import deployment_of
from rlplacement.cli.kubectl import KubectlFailed
from rlplacement.runtime.settings import Settings
from rlplacement.topology.kuberay import is_ray_pod, lacks_topology, opts_out
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.version import OLDEST_RAY

OLDEST_KUBERAY = (1, 5)
_GATE = "RayMultiHostIndexing"
_GATE_ON_FROM = (1, 6)
_INSTALL = "install the chart: helm upgrade --install rlplacement charts/rlplacement -n rlplacement-system"


def run_checks(objects: ClusterObjects) -> dict[str, Finding]:
    checks = {
        "controller": _check_controller,
        "webhook": _check_webhook,
        "version": _check_version,
        "secrets": _check_secrets,
        "kuberay": _check_kuberay,
        "feature-gate": _check_feature_gate,
        "ray": _check_ray,
        "node-labels": _check_node_labels,
        "pod-labels": _check_pod_labels,
        "placements": _check_placements,
        "at-risk": check_at_risk,
        "annotations": check_annotations,
        "replica-racks": check_replica_racks,
    }
    findings = {}
    for name, check in checks.items():
        try:
            findings[name] = check(objects)
        except (KubectlFailed, CannotCheck) as cause:
            findings[name] = Finding("unknown", str(cause))
    return findings


def _check_controller(objects: ClusterObjects) -> Finding:
    if names.GROUP not in objects.api_groups:
        return Finding("failed", f"the cluster has no {names.KIND} resource", _INSTALL)
    return _check_deployment(objects, "controller")


def _check_deployment(objects: ClusterObjects, part: str) -> Finding:
    deployment = deployment_of(objects.our_deployments.result(), part)
    if deployment is None:
        return Finding("failed", f"there is no {part} Deployment", _INSTALL)
    metadata = deployment["metadata"]
    ready = deployment.get("status", {}).get("readyReplicas", 0)
    wanted = deployment["spec"].get("replicas", 1)
    detail = f"{name_of(deployment)} has {ready} of {counted(wanted, 'replica')} ready"
    if ready and ready >= wanted:
        return Finding("ok", detail)
    remedy = f"see its logs, and kubectl -n {metadata['namespace']} describe deployment/{metadata['name']}"
    return Finding("warning" if ready else "failed", detail, remedy)


def _check_webhook(objects: ClusterObjects) -> Finding:
    # The webhook fails open, so ready replicas do not prove that it is called. A mutated trial pod does.
    running = None if objects.our_deployments.exception() else _check_deployment(objects, "webhook")
    if running and running.result == "failed":
        return running
    place = f"the namespace {objects.namespace}"
    if not settings_of(objects).serves(objects.namespace):
        return Finding(
            "failed", f"{place} is outside its scope", "use another, or change the chart's namespaces"
        )
    if names.RAY_LABELS_ANNOTATION not in (objects.trial_pod.result()["metadata"].get("annotations") or {}):
        return Finding(
            "failed",
            f"a trial Ray pod in {place} came back unchanged",
            "check that the MutatingWebhookConfiguration exists and has a caBundle, and that no firewall or "
            "NetworkPolicy keeps the API server from the webhook's port 9443",
        )
    if running and running.result != "ok":
        return running
    return Finding("ok", f"it prepared a trial Ray pod in {place}")


def _check_version(objects: ClusterObjects) -> Finding:
    controller = _controller(objects)["metadata"]
    chart = controller["labels"].get("app.kubernetes.io/version")
    leases = (
        each for each in objects.leases.result() if each["metadata"]["namespace"] == controller["namespace"]
    )
    if (lease := next(leases, None)) is None or not (leader := lease["spec"].get("holderIdentity")):
        raise CannotCheck("no controller leads")
    noted = (lease["metadata"].get("annotations") or {}).get(names.LEADER_VERSION_ANNOTATION, "")
    holder, _, image = noted.partition("=")
    if (holder, image) == (leader, chart):
        return Finding("ok", f"the chart and the running image are both at {chart}")
    return Finding(
        "warning",
        f"the chart is at {chart}, but the running image is {f'at {image}' if holder == leader else 'older'}",
        "build and push the image from the chart's checkout, and upgrade with its image.tag or image.digest",
    )


def _controller(objects: ClusterObjects) -> Object:
    if controller := deployment_of(objects.our_deployments.result(), "controller"):
        return controller
    raise CannotCheck("there is no controller Deployment")


def _check_secrets(objects: ClusterObjects) -> Finding:
    controller = _controller(objects)
    account = controller["spec"]["template"]["spec"].get("serviceAccountName", "default")
    readable = readable_secrets(objects.rbac.result(), controller["metadata"]["namespace"], account)
    grants = [
        ("any Secret" if ALL in secrets else f"the Secrets named {', '.join(sorted(secrets))}")
        + f" in {namespace or 'every namespace, kube-system included'}"
        for namespace, secrets in sorted(readable.items())
    ]
    detail = f"the controller may read {'; '.join(grants) or 'no Secret'}"
    if any(ALL in readable.get(namespace, ()) for namespace in (ALL, "kube-system")):
        remedy = "remove the binding that grants this, and grant Ray's tokens only where its clusters run"
        return Finding("warning", detail, remedy)
    return Finding("ok", detail)


def _check_kuberay(objects: ClusterObjects) -> Finding:
    needed = f"KubeRay {_dotted(OLDEST_KUBERAY)} or later"
    if "ray.io" not in objects.api_groups:
        return Finding("failed", "the cluster has no RayCluster resource", f"install {needed}")
    deployment, container = _kuberay_operator(objects)
    if not deployment.get("status", {}).get("readyReplicas"):
        return Finding("failed", f"{name_of(deployment)} has no ready replica", "see its events and logs")
    if (version := _image_version(container)) is None:
        return Finding("unknown", f"the image {container['image']} names no version; {needed} is needed")
    if version < OLDEST_KUBERAY:
        return Finding("failed", f"KubeRay is at {_dotted(version)}", f"upgrade to {needed}")
    return Finding("ok", f"KubeRay {_dotted(version)}")


def _check_feature_gate(objects: ClusterObjects) -> Finding:
    _, container = _kuberay_operator(objects)
    command = " ".join([*container.get("command", ()), *container.get("args", ())])
    settings, version = re.findall(rf"{_GATE}=(\w+)", command), _image_version(container)
    if not settings and version is None:
        return Finding("unknown", f"{_GATE} is not set, and its default depends on KubeRay's version")
    on_by_default = version is not None and version >= _GATE_ON_FROM
    if settings[-1].lower() in ("true", "t", "1") if settings else on_by_default:
        return Finding("ok", f"{_GATE} is on")
    return Finding(
        "warning",
        f"{_GATE} is off, so the pods of a multi-host group don't say which replica they belong to",
        f"give KubeRay --feature-gates={_GATE}=true (featureGates in its chart)",
    )


def _check_ray(objects: ClusterObjects) -> Finding:
    versions = {name_of(cluster): _ray_version(cluster) for cluster in objects.ray_clusters.result()}
    known = {name: version for name, version in versions.items() if version}
    old = [f"{name} ({_dotted(version)})" for name, version in known.items() if version < OLDEST_RAY]
    reasons = {name_of(each): _ready_condition(each).get("reason") for each in or_empty(objects.placements)}
    old += [name for name, reason in reasons.items() if reason == "UnsupportedRay"]
    if old:
        return Finding("failed", f"too old a Ray: {some(old)}", f"use Ray {_dotted(OLDEST_RAY)} or later")
    if unknown := [name for name, version in versions.items() if version is None]:
        return Finding("unknown", f"neither the image nor spec.rayVersion names a version: {some(unknown)}")
    listed = ", ".join(map(_dotted, sorted(set(known.values()))))
    return Finding("ok", f"Ray {listed}" if known else "there is no RayCluster")


def _check_node_labels(objects: ClusterObjects) -> Finding:
    settings = settings_of(objects)
    level = settings.levels[-1]
    nodes = [node for node in objects.nodes.result() if _has_gpus(node, settings)]
    if not nodes:
        return Finding(
            "warning", "no node offers GPUs", "run the vendor's device plugin, or set gpuResources"
        )
    if lacking := [name_of(node) for node in nodes if not level.key_on(node["metadata"].get("labels") or {})]:
        return Finding(
            "warning",
            f"no {level.name} label on {counted(len(lacking), 'GPU node')}: {some(lacking)}",
            f"kubectl label node NODE {level.node_labels[0]}=VALUE, or set the chart's levels; "
            "`rlplacement topology` shows what is there",
        )
    return Finding("ok", f"every GPU node has a {level.name} label ({len(nodes):,})")


def _check_pod_labels(objects: ClusterObjects) -> Finding:
    settings = settings_of(objects)
    pods = {
        name_of(pod): metadata
        for pod in objects.pods.result()
        if pod["spec"].get("nodeName")
        and is_ray_pod(metadata := pod["metadata"])
        and settings.serves(metadata["namespace"])
        and not opts_out(metadata)
    }
    if bare := [name for name, metadata in pods.items() if lacks_topology(metadata)]:
        return Finding(
            "warning",
            f"{counted(len(bare), 'Ray pod')} started without topology labels: {some(bare)}",
            "placements work without them; for the labels, delete these pods while the webhook is up",
        )
    return Finding(
        "ok", f"every Ray pod has topology labels ({len(pods):,})" if pods else "there is no Ray pod"
    )


def _check_placements(objects: ClusterObjects) -> Finding:
    placements = objects.placements.result()
    waiting = [
        f"{name_of(each)} ({ready.get('reason', 'not seen by the controller')})"
        for each in placements
        if (ready := _ready_condition(each)).get("status") != "True" and ready.get("reason") != "Released"
    ]
    if waiting:
        return Finding("warning", f"not Ready: {some(waiting)}", "`rlplacement status NAME` says why")
    return Finding("ok", f"{counted(len(placements), 'placement')}, none waiting")


def _kuberay_operator(objects: ClusterObjects) -> tuple[Object, Object]:
    for deployment in objects.kuberay_deployments.result():
        return deployment, deployment["spec"]["template"]["spec"]["containers"][0]
    raise CannotCheck("no Deployment is labelled kuberay-operator; a cloud may run KubeRay out of sight")


def _version(text: str) -> tuple[int, int] | None:
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def _image_version(container: Mapping[str, Any]) -> tuple[int, int] | None:
    return _version(container.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[2])


def _ray_version(cluster: Object) -> tuple[int, int] | None:
    head = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    # Only the tags of Ray's own images name a version of Ray.
    official = re.search(r"(^|/)ray(-ml|-llm)?:", head.get("image", ""))
    return (_image_version(head) if official else None) or _version(cluster["spec"].get("rayVersion", ""))


def _has_gpus(node: Object, settings: Settings) -> bool:
    offers = node.get("status", {}).get("allocatable", {})
    return any(
        is_gpu_resource(name, settings.gpu_resources) and amount != "0" for name, amount in offers.items()
    )


def _ready_condition(placement: Object) -> Object:
    return condition_of(placement.get("status") or {}, "Ready")


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))
