"""Gathers the objects that describe claimed devices, from the manifests and the nodes' file or cluster."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from rlplacement.cli.files.nodes import parse_state
from rlplacement.cli.files.objects import Found
from rlplacement.cli.kubectl import Kubectl, KubectlFailed
from rlplacement.cli.site import Site
from rlplacement.topology.device_catalog import COMPUTE_DOMAIN_DRIVER, PLURALS, DeviceCatalog
from rlplacement.topology.devices import DeviceCounter, needs_catalog
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.nodes import is_gpu_resource

_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
_TEMPLATE = "ResourceClaimTemplate"


def devices_for_pods(
    site: Site,
    kubectl: Kubectl,
    shapes: Sequence[PodShape],
    manifests: Sequence[Found],
    namespace: str | None,
) -> DeviceCounter:
    """With no `namespace`, the pods may use the claim templates of any."""
    if site.origin == "shorthand":
        return DeviceCounter(DeviceCatalog(unavailable="made-up nodes have no devices"), "", ())
    if not needs_catalog(shapes, site.nodes, site.gpu_resources):
        return DeviceCounter(DeviceCatalog(), "", ())
    if site.origin == "live":
        namespace = namespace or kubectl.current_namespace()
    # Of two templates with one name, the later counts. A domain that exists has a template already.
    to_come = [_template_of(each.checked()) for each in manifests if each.kind == "ComputeDomain"]
    written = [each.checked() for each in manifests if each.kind in (_TEMPLATE, "DeviceClass")]
    return DeviceCounter(_catalog(site, kubectl, to_come, written, namespace), "", shapes)


def devices_for_whole_nodes(site: Site, kubectl: Kubectl) -> DeviceCounter:
    """A live cluster is asked for its devices only if no device plugin offers a GPU."""
    listed = (name for node in site.nodes for name in node.get("status", {}).get("allocatable", ()))
    if site.origin == "live" and any(is_gpu_resource(name, site.gpu_resources) for name in listed):
        return DeviceCounter(DeviceCatalog(), "", ())
    return DeviceCounter(_catalog(site, kubectl, (), (), None), "", (), whole_nodes=True)


def with_devices(site: Site, devices: DeviceCounter, freed_pods: Collection[str] = ()) -> Site:
    """The claims of the pods with the UIDs in `freed_pods` do not count."""
    nodes = [dict(devices.node_with_devices(node)) for node in site.nodes]
    return replace(site, nodes=nodes, claimed=devices.allocated(except_pods=freed_pods))


def _catalog(
    site: Site,
    kubectl: Kubectl,
    before: Sequence[dict[str, Any]],
    after: Sequence[dict[str, Any]],
    namespace: str | None,
) -> DeviceCatalog:
    """The namespace's templates are all filed under the namespace ""."""
    try:
        existing = _live_objects(kubectl) if site.origin == "live" else site.device_objects
    except KubectlFailed as error:
        return DeviceCatalog(unavailable=str(error))
    if not any(each["kind"] == "ResourceSlice" for each in existing) and site.origin == "file":
        return DeviceCatalog(unavailable="the nodes' file has no ResourceSlice")
    catalog = DeviceCatalog()
    for body in sorted([*before, *existing, *after], key=lambda each: list(PLURALS).index(each["kind"])):
        metadata = body.get("metadata", {})
        if body["kind"] != _TEMPLATE:
            catalog.add(body["kind"], body)
        elif not namespace or metadata.get("namespace") in (None, namespace):
            catalog.add(_TEMPLATE, body | {"metadata": {"name": metadata["name"]}})
    return catalog


def _live_objects(kubectl: Kubectl) -> list[dict[str, Any]]:
    kinds = ",".join(f"{plural}.v1.resource.k8s.io" for plural in PLURALS.values())
    output = kubectl.run("get", kinds, "--all-namespaces", "-o", "json")
    return parse_state(output, "kubectl get resourceslices", expected=None).device_objects


def _template_of(domain: dict[str, Any]) -> dict[str, Any]:
    """The ResourceClaimTemplate that NVIDIA's controller makes for a ComputeDomain."""
    metadata = domain["metadata"]
    config = {"driver": COMPUTE_DOMAIN_DRIVER, "parameters": {"domainID": metadata.get("uid", "new")}}
    devices = {"requests": [{"exactly": {"deviceClassName": _CHANNEL_CLASS}}], "config": [{"opaque": config}]}
    return {
        "kind": _TEMPLATE,
        "metadata": metadata | domain["spec"]["channel"]["resourceClaimTemplate"],
        "spec": {"spec": {"devices": devices}},
    }
