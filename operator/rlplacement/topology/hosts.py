"""Builds hosts from Kubernetes objects: whole nodes, and pods as the Ray nodes that they will be.

What is built here must equal what `ray_resources` finds once the pods run. Otherwise steering would lift
the gates of pods on which the controller then finds no plan.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.record import Reservation
from rlplacement.topology.capacity import NodeCapacity, NodeUse
from rlplacement.topology.gpu_kinds import gpu_kind_of_node
from rlplacement.topology.inventory import Host, Inventory, RayAmounts, build_host
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import Level, domains_of, label_value
from rlplacement.topology.node_rules import ANY_POD
from rlplacement.topology.nodes import DEFAULT_GPU_RESOURCES, is_gpu_resource, ray_accelerator
from rlplacement.topology.pods import HOST_PORT
from rlplacement.topology.ray_resources import (
    SIZED_BY_ANOTHER,
    ResourceUse,
    resources_of_bundles,
    total_by_host,
    unusable_gpu_fractions,
    usable_part,
)


class PlacedPod(NamedTuple):
    """A pod that is bound to a node, or has been given one."""

    name: str
    node: str
    shape: PodShape
    slot_id: str | None = None
    # See `replica_rack`.
    replica_rack: str | None = None
    is_sized_by_another: bool = False


class BundleHolders(NamedTuple):
    """Tells which pods have a plan's bundles, and is much smaller than the plan."""

    slot_labels: frozenset[str] = frozenset()
    # Those of the hosts without slots. A host is named after its pod or its node.
    host_names: frozenset[str] = frozenset()

    def include(self, pod: str, node: str, slot_id: str | None) -> bool:
        has_slot = slot_id is not None and label_value(slot_id) in self.slot_labels
        return has_slot or pod in self.host_names or node in self.host_names


def inventory_of_nodes(
    nodes: Iterable[Mapping[str, Any]],
    levels: Sequence[Level],
    gpu_resources: Sequence[str] = DEFAULT_GPU_RESOURCES,
    used: Iterable[NodeUse] = (),
) -> Inventory:
    """Takes each usable node as one host, as if one Ray pod filled all that is free there."""
    capacity = NodeCapacity(nodes, levels, used)
    hosts, left_out = [], Counter[str]()
    for name, node in capacity.nodes.items():
        if cause := ANY_POD.rejects(node):
            left_out[cause] += 1
            continue
        free = {key: float(amount) for key, amount in capacity.free(name).items() if HOST_PORT not in key}
        free |= {ray_name: amount for key, amount in free.items() if (ray_name := ray_accelerator(key))}
        gpus = [key for key in free if is_gpu_resource(key, gpu_resources)]
        free |= {"GPU": sum(int(free.pop(key)) for key in gpus), "CPU": free.pop("cpu", 0)}
        kind = gpu_kind_of_node(node)
        hosts.append(
            build_host(name, name, capacity.domains[name], free, capacity.labels(name), gpu_kind=kind)
        )
    return Inventory(capacity.level_names, tuple(hosts), dict(left_out))


def host_of_pod(pod: PlacedPod, capacity: NodeCapacity, free: RayAmounts | None = None) -> Host:
    """The host has the pod's name. Unless `free` says otherwise, nothing of it is in use."""
    labels = capacity.labels(pod.node)
    domains = capacity.domains[pod.node]
    if pod.replica_rack:
        domains = domains_of(labels, capacity.levels, replica=pod.replica_rack)
    free, group = (_offered_to_ray(pod, capacity), pod.shape.group) if free is None else (free, "")
    kind = capacity.gpu_kinds[pod.node]
    return build_host(
        pod.name, pod.node, domains, free, labels, head=pod.shape.head, worker_group=group, gpu_kind=kind
    )


def running_hosts(
    pods: Sequence[PlacedPod],
    capacity: NodeCapacity,
    own: Reservation | None,
    others: Iterable[Reservation],
    foreign: Sequence[ResourceUse] = (),
) -> dict[str, Host]:
    """What a placement may use of pods that have nodes, by pod name. Hosts are named as in its plan in force.

    `own` is that plan, `others` are the plans of the cluster's other placements, and `foreign` is what
    groups and actors of no placement hold, by pod name.
    """
    planned_names = {pod: host for host, pod in _pods_of(own, pods).items()} if own else {}
    ours = total_by_host(use_by_plan(replace(own, spares=()), pods) if own else ())
    fractions = [(pod, {"GPU": left}) for pod, left in unusable_gpu_fractions(foreign).items()]
    planned = (use for reservation in others for use in use_by_plan(reservation, pods))
    theirs = total_by_host([*foreign, *fractions, *planned])
    hosts = {}
    for pod in pods:
        unusable = pod.shape.rules.why_no_new_groups(capacity.nodes[pod.node], pod.name)
        unusable = SIZED_BY_ANOTHER if pod.is_sized_by_another else unusable
        free = usable_part(_offered_to_ray(pod, capacity), ours[pod.name], theirs[pod.name], unusable)
        if free is not None:
            name = planned_names.get(pod.name) or f"{pod.node}/{pod.name}"
            host = host_of_pod(pod._replace(name=name), capacity, free)
            hosts[pod.name] = replace(host, takes_new_groups=False) if unusable else host
    return hosts


def use_by_plan(reservation: Reservation, pods: Sequence[PlacedPod]) -> list[ResourceUse]:
    """The bundles and spares that a stored plan has on these pods, by pod name."""
    pod_names, plan = _pods_of(reservation, pods), reservation.plan
    hosts = (plan.hosts[at].name for at in plan.bundles.column("host").numbers)
    uses: list[ResourceUse] = list(zip(hosts, resources_of_bundles(plan), strict=True))
    uses += [(each.host.name, each.resources) for each in reservation.spares]
    return [(pod_names[host], amounts) for host, amounts in uses if host in pod_names]


def bundle_holders(reservation: Reservation) -> BundleHolders:
    plan = reservation.plan
    holders = {plan.hosts[at].name for at in plan.bundles.column("host").numbers}
    by_slot, unsteered = pinned_hosts(reservation)
    return BundleHolders(
        frozenset(slot for slot, host in by_slot.items() if host in holders), frozenset(unsteered & holders)
    )


def hosts_on_new_nodes(shape: PodShape, replicas: int, inventory: Inventory, *, apart: bool) -> list[Host]:
    """Guesses at pods on nodes that do not exist yet, taking the largest running host as their model.

    They are all in the model's domains or, with `apart`, each replica has a narrowest domain of its own.
    """
    model = max(inventory.hosts, key=lambda host: (not host.head, host.gpus, host.name), default=None)
    domains = model.domains if model and any(model.domains) else ("new",) * len(inventory.levels)
    total = shape.ray.amounts(model.cpu if model else 0, model.memory if model else 0)
    labels = {**(model.labels if model else {}), **shape.rules.selector}
    hosts = []
    for replica in (f"{shape.group}+{number}" for number in range(replicas)):
        own_domains = (*domains[:-1], replica) if apart and domains else domains
        for name in (f"{replica}+{index}" for index in range(shape.hosts_per_replica)):
            hosts.append(build_host(name, name, own_domains, total, labels))
    return hosts


def _offered_to_ray(pod: PlacedPod, capacity: NodeCapacity) -> RayAmounts:
    whole_node = capacity.allocatable(pod.node)
    return pod.shape.ray.amounts(float(whole_node.get("cpu", 0)), int(whole_node.get("memory", 0)))


def pinned_hosts(reservation: Reservation) -> tuple[dict[str, str], set[str]]:
    """The names of a reservation's hosts and spares: those with slots by slot label, and the others."""
    by_slot, unsteered = {}, set()
    spares = ((each.host, each.pin) for each in reservation.spares)
    for host, (label, value) in (*zip(reservation.plan.hosts, reservation.pins, strict=True), *spares):
        if label == names.SLOT_ID:
            by_slot[value] = host.name
        else:
            unsteered.add(host.name)
    return by_slot, unsteered


def _pods_of(reservation: Reservation, pods: Sequence[PlacedPod]) -> dict[str, str]:
    """The name of the pod behind each of a reservation's hosts and spares, by the host's name."""
    by_slot, unsteered = pinned_hosts(reservation)
    found = {}
    # A host is named after its pod or its node, and a worker has the first right to the node's name.
    for pod in sorted(pods, key=lambda pod: (pod.shape.head, pod.name)):
        if pod.slot_id and label_value(pod.slot_id) in by_slot:
            found[by_slot[label_value(pod.slot_id)]] = pod.name
        elif name := next((each for each in (pod.name, pod.node) if each in unsteered), None):
            unsteered.remove(name)
            found[name] = pod.name
    return found
