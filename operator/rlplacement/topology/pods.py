"""What Kubernetes pods take from their nodes, counted as kube-scheduler counts it."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from rlplacement.api.quantity import parse_quantity

# By Kubernetes resource name.
Amounts = Mapping[str, Decimal]

ENDED_PHASES = ("Succeeded", "Failed")

_ZERO = Decimal(0)


def amounts_of(quantities: Mapping[str, Any] | None) -> dict[str, Decimal]:
    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}


def pod_requests(pod_spec: Mapping[str, Any]) -> dict[str, Decimal]:
    """The effective requests of a pod or a pod template. They include one of the node's `pods`."""
    total: dict[str, Decimal] = {}
    start_up: dict[str, Decimal] = {}
    for container in pod_spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            total = _sum(total, _requests(container))
        else:
            # It runs beside the sidecars that are listed before it.
            start_up = _most(start_up, _sum(total, _requests(container)))
    for container in pod_spec.get("containers") or ():
        total = _sum(total, _requests(container))
    total = _most(total, start_up)

    pod_level = pod_spec.get("resources") or {}
    total = amounts_of(pod_level.get("limits")) | total | amounts_of(pod_level.get("requests"))
    total = _sum(total, amounts_of(pod_spec.get("overhead")))
    return {name: amount for name, amount in total.items() if amount > 0} | {"pods": Decimal(1)}


def occupied_node(pod: Mapping[str, Any]) -> str | None:
    """The node whose resources the pod holds. A pod that is being deleted still holds them."""
    if (pod.get("status") or {}).get("phase") in ENDED_PHASES:
        return None
    return (pod.get("spec") or {}).get("nodeName") or None


def free_on_nodes(
    nodes: Iterable[Mapping[str, Any]], pods: Iterable[Mapping[str, Any]]
) -> dict[str, dict[str, Decimal]]:
    """By node name: what is allocatable, less what the pods there request."""
    free = {
        node["metadata"]["name"]: amounts_of((node.get("status") or {}).get("allocatable")) for node in nodes
    }
    for pod in pods:
        if (name := occupied_node(pod)) in free:
            take(free[name], pod_requests(pod["spec"]))
    return free


def take(free: dict[str, Decimal], requests: Amounts, times: int = 1) -> None:
    for name in requests.keys() & free.keys():
        free[name] = max(_ZERO, free[name] - requests[name] * times)


def room_for(requests: Amounts, free: Amounts, at_most: int) -> int:
    """How many pods with these requests fit."""
    return min([at_most, *(int(free.get(name, _ZERO) / requests[name]) for name in _limited(requests, free))])


def short_of(requests: Amounts, free: Amounts) -> str | None:
    """A resource of which there is too little for one such pod."""
    return next((name for name in _limited(requests, free) if free.get(name, _ZERO) < requests[name]), None)


def _limited(requests: Amounts, free: Amounts) -> list[str]:
    # A kubelet always reports `pods`; a node file that was written by hand may not.
    return sorted(name for name in requests if name != "pods" or name in free)


def _requests(container: Mapping[str, Any]) -> dict[str, Decimal]:
    # The API server fills in a missing request from the limit; a template has not been through that.
    resources = container.get("resources") or {}
    return amounts_of(resources.get("limits")) | amounts_of(resources.get("requests"))


def _sum(first: Amounts, second: Amounts) -> dict[str, Decimal]:
    return {name: first.get(name, _ZERO) + second.get(name, _ZERO) for name in {**first, **second}}


def _most(first: Amounts, second: Amounts) -> dict[str, Decimal]:
    return {name: max(first.get(name, _ZERO), second.get(name, _ZERO)) for name in {**first, **second}}
