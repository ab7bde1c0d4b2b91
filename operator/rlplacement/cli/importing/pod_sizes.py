"""Works out the pods of a job: how large each is, so that it fits the nodes, and how many there are."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from rlplacement import planner
from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan
from rlplacement.api.spec import PlacementSpec
from rlplacement.cli.messages import BadInput, note
from rlplacement.cli.shorthand import GPU_RESOURCE, nodes_of_shorthand
from rlplacement.cli.site import Site
from rlplacement.topology.gpu_kinds import gpu_kind_of_node
from rlplacement.topology.hosts import inventory_of_nodes
from rlplacement.topology.node_rules import ANY_POD, BUILT_IN_TAINTS, node_rules
from rlplacement.topology.nodes import is_gpu_resource
from rlplacement.topology.pods import add_amounts, amounts_of, pod_requests

_GIB = 2**30
# The parts of a GPU node that its workers take, and that is left for the head if no other node can hold it.
_WORKERS_SHARE, _HEAD_SHARE = Decimal("0.8"), Decimal("0.15")
_LARGEST_HEAD = {"cpu": Decimal(8), "memory": Decimal(32 * _GIB)}
_SMALLEST_HEAD = {"cpu": Decimal(1), "memory": Decimal(4 * _GIB)}
# Where there is no node to go by. The clouds' machines for training all have more than this.
_FOR_EACH_GPU = {"cpu": Decimal(8), "memory": Decimal(64 * _GIB)}
# verl starts about this many actors of one CPU outside the placement, on all nodes in turn.
_OWN_ACTORS = 32


@dataclass(frozen=True)
class Node:
    body: Mapping[str, Any]
    gpu_resource: str
    gpus: int
    # The CPUs and memory that its DaemonSets leave.
    room: dict[str, Decimal]


@dataclass(frozen=True)
class PodSizes:
    # The containers' limits.
    worker: dict[str, str]
    head: dict[str, str]
    gpu_resource: str
    head_needs_gpu_node: bool
    # What the sizes were taken from, for a comment.
    origin: str


def gpu_toleration(gpu_resource: str) -> dict[str, str]:
    return {"key": gpu_resource, "operator": "Exists", "effect": "NoSchedule"}


def pod_sizes(spec: PlacementSpec, site: Site, pod: Mapping[str, Any]) -> PodSizes:
    """`pod` is the spec in the user's template, whose GPUs count if it has any."""
    nodes, needed = _nodes(site), _gpus_on_one_host(spec)
    own = [
        (name, int(n)) for name, n in pod_requests(pod).items() if is_gpu_resource(name, site.gpu_resources)
    ]
    # Made-up nodes are taken to have any label.
    selecting = {} if site.origin == "shorthand" else pod
    if usable := _gpu_nodes(nodes, selecting, own[0][1] if own else needed):
        resource, most = usable[0].gpu_resource, usable[0].gpus
        room = {name: min(node.room[name] for node in usable) for name in _FOR_EACH_GPU}
        origin = (
            f"{_WORKERS_SHARE:.0%} of what a node such as {usable[0].body['metadata']['name']} has for them"
        )
    else:
        resource, most = own[0] if own else (GPU_RESOURCE, needed)
        room = {name: amount * most / _WORKERS_SHARE for name, amount in _FOR_EACH_GPU.items()}
        origin = "a guess, as there was no GPU node to go by"
        note(f"with no GPU node to go by, a pod gets {most} GPUs, and 8 CPUs and 64Gi for each; see --nodes")
    # Fewer and larger pods keep more ranks on one NVLink, as long as they leave no more GPUs unused.
    choices = [own[0][1]] if own else [n for n in range(most, 0, -1) if n % needed == 0]
    gpus = min(choices, key=lambda n: n * pods_needed(spec, site, n)) if choices[1:] else choices[0]
    worker = {name: amount * _WORKERS_SHARE * gpus / most for name, amount in room.items()}

    rules = node_rules({"tolerations": pod.get("tolerations")})
    halves = [
        {name: amount / 2 for name, amount in node.room.items()}
        for node in nodes
        if not node.gpus and not rules.rejects(node.body)
    ]
    large = [half for half in halves if all(half[name] >= least for name, least in _SMALLEST_HEAD.items())]
    beside_workers = {name: amount * _HEAD_SHARE for name, amount in room.items()}
    head = max(large, key=lambda half: half["memory"], default=beside_workers)
    head = {name: min(head[name], largest) for name, largest in _LARGEST_HEAD.items()}
    return PodSizes(_limits(worker) | {resource: str(gpus)}, _limits(head), resource, not large, origin)


def pods_needed(spec: PlacementSpec, site: Site, gpus_per_pod: int) -> int:
    """Without spares. It plans on as many made-up hosts as it takes, since nodes may be yet to come."""
    hosts = sum(
        spec.wanted_replicas(each) * math.ceil(each.workers * (each.resources.gpu or 1))
        for each in spec.components
    )
    hosts = min(2 * math.ceil(hosts / gpus_per_pod) + len(spec.components), 100_000)
    nodes = nodes_of_shorthand(f"{hosts}x{gpus_per_pod}", site.levels)
    plan = planner.plan(spec, inventory_of_nodes(nodes, site.levels, site.gpu_resources, ()))
    if not isinstance(plan, Plan):
        raise BadInput(f"the job does not fit pods of {gpus_per_pod} GPUs: {plan.reason}")
    return len(plan.hosts)


def fewest_ray_cpus(spec: PlacementSpec, gpus_per_pod: int, pods: int) -> int:
    """The CPUs that a worker must tell Ray of, even on a node that has fewer.

    An actor that finds no free CPU in Ray's books never starts, though it would hardly use one.
    """
    sharing = len(spec.components) if spec.strategy == "Colocate" else 1
    return gpus_per_pod * sharing + max(math.ceil(_OWN_ACTORS / pods), 4)


def _gpus_on_one_host(spec: PlacementSpec) -> int:
    """The longest run of GPUs that must share a host. An imported worker has one GPU."""
    runs = [pool.gpus_per_host or 1 for pool in spec.pools]
    for each in spec.components:
        runs += [segment.size for segment in each.segments if segment.required == HOST_LEVEL]
        runs += [each.workers] if each.topology and each.topology.required == HOST_LEVEL else []
    return max(runs, default=1)


def _nodes(site: Site) -> list[Node]:
    """The nodes as they are when healthy and empty: a job outlasts a cordon, and other jobs."""
    daemons: dict[str, dict[str, Decimal]] = defaultdict(dict)
    for pod in site.pods:
        if any(
            owner.get("kind") == "DaemonSet" for owner in pod.get("metadata", {}).get("ownerReferences", ())
        ):
            name = pod["spec"].get("nodeName", "")
            daemons[name] = add_amounts(daemons[name], pod_requests(pod["spec"]))
    nodes = []
    for node in site.nodes:
        amounts = amounts_of(node.get("status", {}).get("allocatable"))
        gpus = [
            (name, int(n)) for name, n in amounts.items() if n and is_gpu_resource(name, site.gpu_resources)
        ]
        used = daemons[node["metadata"]["name"]]
        room = {name: amounts.get(name, Decimal(0)) - used.get(name, 0) for name in _FOR_EACH_GPU}
        taints = [
            each
            for each in node.get("spec", {}).get("taints", ())
            if not each.get("key", "").startswith(BUILT_IN_TAINTS)
        ]
        status = node.get("status", {}) | {"conditions": [{"type": "Ready", "status": "True"}]}
        body = {"metadata": node["metadata"], "spec": {"taints": taints}, "status": status}
        if min(room.values()) > 0:
            nodes.append(Node(body, *(gpus[0] if gpus else ("", 0)), room))
    return nodes


def _gpu_nodes(nodes: Sequence[Node], pod: Mapping[str, Any], gpus: int) -> list[Node]:
    """Of the kinds of node that the pod could run on, the one with the most GPUs in all."""
    kinds, causes = defaultdict(list), []
    for node in (each for each in nodes if each.gpus):
        # A selector that matches no node may be meant for a pool that has none yet.
        if replace(node_rules(pod), tolerations=ANY_POD.tolerations).rejects(node.body):
            continue
        tolerations = [*(pod.get("tolerations") or ()), gpu_toleration(node.gpu_resource)]
        cause = node_rules({"tolerations": tolerations}).rejects(node.body)
        if cause or node.gpus < gpus:
            causes.append(cause or f"with only {node.gpus} GPUs")
        else:
            kinds[node.gpu_resource, node.gpus, gpu_kind_of_node(node.body)].append(node)
    if causes and not kinds:
        counts = ", ".join(f"{causes.count(cause)} {cause}" for cause in list(dict.fromkeys(causes))[:5])
        raise BadInput(
            f"the job needs {gpus} GPUs on one node, and no GPU node can take it: {counts}. "
            "Change the script's sizes, give a --pod-template with tolerations, or describe other --nodes"
        )
    return max(kinds.values(), key=lambda alike: len(alike) * alike[0].gpus, default=[])


def _limits(amounts: Mapping[str, Decimal]) -> dict[str, str]:
    cpu, memory = amounts["cpu"], amounts["memory"]
    return {
        "cpu": str(int(cpu)) if cpu >= 4 else f"{int(cpu * 1000)}m",
        "memory": f"{int(memory / _GIB)}Gi" if memory >= 8 * _GIB else f"{int(memory / 2**20)}Mi",
    }
