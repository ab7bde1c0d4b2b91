"""What Kubernetes pods take from their nodes, counted as kube-scheduler counts it."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from rlplacement.api.quantity import parse_quantity

# By Kubernetes resource name.
Amounts = Mapping[str, Decimal]

ENDED_PHASES = ("Succeeded", "Failed")
# A field selector for the pods that take up room on a node.
BOUND_AND_UNFINISHED = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
# A host port and an anti-affinity are counted as resources with these prefixes. Every node has one of each.
HOST_PORT = "host port "
ANTI_AFFINITY = "room under the anti-affinity to "
ONE_PER_NODE = (HOST_PORT, ANTI_AFFINITY)

_ZERO, _ONE = Decimal(0), Decimal(1)
_MORE_THAN_ANY_NODE_HAS = Decimal(10) ** 30


def amounts_of(quantities: Mapping[str, Any] | None) -> dict[str, Decimal]:
    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}


def add_amounts(first: Amounts, *others: Amounts) -> dict[str, Decimal]:
    total = dict(first)
    for amounts in others:
        for name, amount in amounts.items():
            total[name] = total.get(name, _ZERO) + amount
    return total


def pod_requests(pod_spec: Mapping[str, Any]) -> dict[str, Decimal]:
    """All that a pod or a pod template takes: its effective requests, its host ports and one of `pods`."""
    total: dict[str, Decimal] = {}
    start_up: dict[str, Decimal] = {}
    for container in pod_spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            total = add_amounts(total, _requests(container))
        else:
            # It runs beside the sidecars that are listed before it.
            start_up = _larger(start_up, add_amounts(total, _requests(container)))
    for container in pod_spec.get("containers") or ():
        total = add_amounts(total, _requests(container))
    total = _larger(total, start_up)

    pod_level = pod_spec.get("resources") or {}
    total = _requested(pod_level.get("limits")) | total | _requested(pod_level.get("requests"))
    total = add_amounts(total, _requested(pod_spec.get("overhead")))
    total |= dict.fromkeys([*_host_ports(pod_spec), "pods"], _ONE)
    return {name: amount for name, amount in total.items() if amount > 0}


def holds_room(pod: Mapping[str, Any]) -> bool:
    """Whether the pod is bound and has not ended. A pod that is being deleted still holds its room."""
    return bool(pod["spec"].get("nodeName")) and (pod.get("status") or {}).get("phase") not in ENDED_PHASES


def use_of_pods(pods: Iterable[Mapping[str, Any]]) -> list[tuple[str, Amounts]]:
    return [(pod["spec"]["nodeName"], pod_requests(pod["spec"])) for pod in filter(holds_room, pods)]


def pods_that_fit(requests: Amounts, free: Amounts, at_most: int) -> int:
    counts = (int(left / requests[name]) for name, left in _free_of_requested(requests, free))
    return max(0, min([at_most, *counts]))


def short_of(requests: Amounts, free: Amounts) -> str | None:
    """Names a resource of which there is too little for one such pod."""
    return min(
        (name for name, left in _free_of_requested(requests, free) if left < requests[name]), default=None
    )


def _free_of_requested(requests: Amounts, free: Amounts) -> Iterator[tuple[str, Decimal]]:
    for name in requests:
        # A kubelet always reports `pods`, but a node file that was written by hand may not.
        if name in free or name != "pods":
            yield name, free.get(name, _ONE if name.startswith(ONE_PER_NODE) else _ZERO)


def _requests(container: Mapping[str, Any]) -> dict[str, Decimal]:
    # The API server fills in a missing request from the limit; a template has not been through that.
    resources = container.get("resources") or {}
    return _requested(resources.get("limits")) | _requested(resources.get("requests"))


def _requested(quantities: Mapping[str, Any] | None) -> dict[str, Decimal]:
    """The API server takes amounts such as 1e200, and one such pod must not stop us counting the rest."""
    amounts = {}
    for name, value in (quantities or {}).items():
        try:
            amounts[name] = parse_quantity(value)
        except ValueError:
            amounts[name] = _MORE_THAN_ANY_NODE_HAS
    return amounts


def _host_ports(pod_spec: Mapping[str, Any]) -> Iterator[str]:
    sidecars = [each for each in pod_spec.get("initContainers") or () if each.get("restartPolicy")]
    for container in (*sidecars, *(pod_spec.get("containers") or ())):
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (pod_spec.get("hostNetwork") and port.get("containerPort")):
                yield f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}"


def _larger(first: Amounts, second: Amounts) -> dict[str, Decimal]:
    return {name: max(first.get(name, _ZERO), second.get(name, _ZERO)) for name in {**first, **second}}
