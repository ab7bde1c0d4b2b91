"""Plans on nodes: each as one host, or cut into the pods of a RayCluster. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlplacement import planner
from rlplacement.api import names
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted
from rlplacement.cli.site import Site
from rlplacement.planner import Refusal
from rlplacement.topology.candidates import Candidates, candidate_hosts
from rlplacement.topology.inventory import Inventory
from rlplacement.topology.kuberay import PodShape
from rlplacement.topology.levels import label_value
from rlplacement.topology.nodes import inventory_of_nodes
from rlplacement.topology.pods import free_on_nodes, occupied_node


@dataclass(frozen=True)
class Outcome:
    result: Plan | Refusal
    inventory: Inventory
    # By host, its worker group; empty where hosts are whole nodes.
    pod_groups: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def is_worker_of(pod: Mapping[str, Any], namespace: str | None, cluster: str) -> bool:
    metadata = pod.get("metadata") or {}
    labels = metadata.get("labels") or {}
    return (
        namespace in (None, metadata.get("namespace"))
        and labels.get(names.KUBERAY_CLUSTER) == cluster
        and labels.get(names.KUBERAY_NODE_TYPE) == "worker"
    )


def plan_on_nodes(spec: PlacementSpec, site: Site) -> Outcome:
    nodes = site.nodes
    if any(map(occupied_node, site.pods)):
        free = free_on_nodes(nodes, site.pods)
        nodes = [_with_allocatable(node, free[node["metadata"]["name"]]) for node in nodes]
    inventory = inventory_of_nodes(nodes, site.levels, site.gpu_resources)
    return Outcome(planner.plan(spec, inventory), inventory)


def plan_on_pods(spec: PlacementSpec, site: Site, shapes: Sequence[PodShape]) -> Outcome:
    """Takes the pods to go where the plan wants them, as they do under steering."""
    offered = candidate_hosts(shapes, site.nodes, free_on_nodes(site.nodes, site.pods), site.levels)
    offered = _with_replica_racks(offered)
    notes = [
        f"the nodes have room for {room} of the {counted(kind.count, 'pod')} of {kind.name}"
        for kind, room in offered.lacking()
    ]
    result, candidates, shortages = offered.plan_within_counts(lambda hosts: planner.plan(spec, hosts))
    if isinstance(result, Plan):
        result = replace(result, optimal=result.optimal and candidates.complete)
    else:
        proved = (result.proved and candidates.complete) or _too_few_gpus(spec, shapes)
        result = Refusal("; ".join([*shortages, result.reason]), proved)
    groups = {host: offered.kinds[kind].name for host, kind in offered.kind_of.items()}
    return Outcome(result, offered.inventory, groups, tuple(notes))


def _too_few_gpus(spec: PlacementSpec, shapes: Sequence[PodShape]) -> bool:
    """A bound that holds under every strategy: no component shares GPUs with itself beyond its footprint."""
    gpus = sum(shape.count * shape.ray.gpus for shape in shapes)
    needs = [each.replicas * each.workers * each.resources.gpu for each in spec.components]
    apart = spec.strategy == "Disaggregate" and spec.env_strategy == "Default"
    return (sum(needs) if apart else max(needs)) > gpus + 1e-6


def _with_allocatable(node: dict[str, Any], amounts: Mapping[str, object]) -> dict[str, Any]:
    allocatable = {name: f"{amount:f}" for name, amount in amounts.items()}
    return node | {"status": (node.get("status") or {}) | {"allocatable": allocatable}}


def _with_replica_racks(candidates: Candidates) -> Candidates:
    """Where no node has a rack label, each multi-host replica is taken as a rack, as in the cluster."""
    inventory = candidates.inventory
    if "rack" not in inventory.levels:
        return candidates
    depth = inventory.levels.index("rack")
    if any(host.domains[depth] for host in inventory.hosts):
        return candidates
    seen: Counter[int] = Counter()
    hosts = []
    for host in inventory.hosts:
        index = candidates.kind_of[host.name]
        kind = candidates.kinds[index]
        size = kind.shapes[0].hosts_per_replica
        if size == 1:
            hosts.append(host)
        elif seen[index] < kind.count:
            rack = label_value(f"{kind.shapes[0].group}-{seen[index] // size}")
            hosts.append(replace(host, domains=(*host.domains[:depth], rack, *host.domains[depth + 1 :])))
            seen[index] += 1
    if not seen:
        return candidates
    # Which nodes a replica gets only matters if they differ.
    alike = len({(host.domains, *sorted(host.labels.items())) for host in inventory.hosts}) == 1
    kind_of = {host.name: candidates.kind_of[host.name] for host in hosts}
    return Candidates(
        replace(inventory, hosts=tuple(hosts)), candidates.kinds, kind_of, candidates.complete and alike
    )
