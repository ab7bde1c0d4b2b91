"""Finds nodes for exactly the pods that there are, once `filling` has given them their workers.

That is a plan on nodes, in which each pod is a worker that asks for the pod's requests, and must share a host
with the workers in it. So all of the job's constraints bind the pods, and the usual search packs them.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

from rlplacement.api.plan import Group, Plan, PlannedHost, PlannedWorker
from rlplacement.api.spec import Component, PlacementSpec, Pool, Resources
from rlplacement.planner.assembly.writing import planned_component
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.bulk import as_amounts
from rlplacement.planner.inputs.domains import DomainTree
from rlplacement.planner.inputs.pools import PoolUsage
from rlplacement.planner.inputs.request import PlanRequest
from rlplacement.planner.like_gpus import search_on_like_gpus
from rlplacement.planner.limits import TooManyUnitTypes
from rlplacement.planner.outcome import Previous
from rlplacement.planner.pods.constraints import PendingPod
from rlplacement.planner.pods.filling import MADE_UP, PodsToPlace, fillings, selecting
from rlplacement.planner.problem.bounds import fewest
from rlplacement.planner.refusal.edits import changed
from rlplacement.topology.inventory import Host
from rlplacement.topology.pods import pods_that_fit

# The name of the component of the pods that have nodes already, and of a resource that every node has.
_PINNED = f"{MADE_UP}pinned"
_PLENTY = 10**6


def packings(
    spec: PlacementSpec, previous: Previous | None, pods: PodsToPlace, budget: Budget
) -> Iterator[dict[str, str]]:
    """Yields nodes for the pods that this job needs, by pod id. It takes nothing from the capacity."""
    needed = {pod.replica for pod in pods.pending if not pod.optional}
    for filled in fillings(spec, previous, pods, budget):
        used = {host.name for host in filled.hosts}
        busy = {pod.replica for pod in pods.pending if MADE_UP + pod.id in used}
        # Pods with no workers are left to find room afterwards, unless that fails.
        for replicas in [busy] if needed <= busy else [busy, busy | needed]:
            if not (nodes := replicas and _place(spec, filled, pods, replicas, budget.part(0.6))):
                break
            yield nodes


def fewest_domains(plan: Plan, pods: PodsToPlace) -> dict[str, int]:
    """For each level, how many domains this plan's GPUs take at least, wherever the pods go."""
    gpus = sum(map(len, plan.bundles.column("gpus").cells()))
    tree = DomainTree(plan.levels, _nodes_as_hosts(pods))
    free = as_amounts([host.gpus for host in tree.hosts])
    offers = [tree.sums_at(at, free).tolist() for at in range(1, tree.host_depth)]
    offers.append([*(pod.shape.ray.gpus for pod in pods.pending), *(host.gpus for host in pods.running)])
    least = (fewest(each, gpus) for each in offers)
    return dict(zip(tree.levels, map(min, least, plan.fewest_domains.values()), strict=True))


def _place(
    spec: PlacementSpec, filled: Plan, pods: PodsToPlace, replicas: Collection[str], budget: Budget
) -> dict[str, str] | None:
    """Finds nodes for the pods of these KubeRay replicas."""
    by_shape = enumerate([pod for pod in alike if pod.replica in replicas] for alike in pods.by_shape)
    chosen = {f"{MADE_UP}{number}": alike for number, alike in by_shape if alike}
    # The worker that stands for each pod, as a component and a position, by the name of the pod's host.
    own = {MADE_UP + pod.id: (name, at) for name, alike in chosen.items() for at, pod in enumerate(alike)}
    sets = [(each.depth + 1, sorted(MADE_UP + pod for pod in each.pods)) for each in pods.same_domain]
    sets = [(depth, names) for depth, names in sets if not own.keys().isdisjoint(names)]
    pinned = {host.name: host.node for host in filled.hosts if host.name not in own}
    pinned |= {name: node for _, names in sets for name in names if (node := pods.placed.get(name[1:]))}
    own |= {name: (_PINNED, at) for at, name in enumerate(pinned)}
    on_one_node = {name: [worker] for name, worker in own.items()}
    for asked, planned in zip(spec.components, filled.components, strict=True):
        for at, worker in enumerate(() if asked.per_host_of else planned.workers):
            on_one_node[filled.hosts[worker.host or 0].name].append((asked.name, at))

    components, previous = [_as_component(name, alike) for name, alike in chosen.items()], None
    if pinned:
        asks = Resources(custom={_PINNED: 1})
        components.append(Component.model_construct(name=_PINNED, replicas=len(pinned), resources=asks))
        previous = _pinning(components[-1], list(pinned.values()), filled)
    tree = DomainTree(filled.levels, _nodes_as_hosts(pods))
    request = PlanRequest(_on_nodes(spec, filled, components), tree, previous)
    request.counts_replica_hosts = False
    request.ties = [
        *((tree.host_depth, workers) for workers in on_one_node.values()),
        *((depth, [own[name] for name in names if name in own]) for depth, names in sets),
    ]
    try:
        found = search_on_like_gpus(request, budget).assignment
    except TooManyUnitTypes:
        return None
    return found and {
        pod.id: tree.hosts[host].name
        for name, alike in chosen.items()
        for pod, host in zip(alike, found.hosts[name].tolist(), strict=True)
    }


def _nodes_as_hosts(pods: PodsToPlace) -> Iterator[Host]:
    """A host has what its node has free for pods, and a label for each shape that the node has room for."""
    capacity, shapes = pods.capacity, [alike[0].shape for alike in pods.by_shape]
    requested = {name for shape in shapes for name in shape.requests} - {"cpu", "memory"}
    has_stand_in_racks, in_pods = any(pod.replica_rack for pod in pods.pending), Counter[str]()
    for host in pods.running:
        in_pods[host.node] += host.gpus
    has_pods = {*in_pods, *pods.placed.values()}
    for node, domains in capacity.domains.items():
        rooms = [capacity.room_for(shape).get(node, 0) for shape in shapes]
        if not any(rooms) and node not in has_pods:
            continue
        free = capacity.free(node)
        custom = {name: pods_that_fit({name: Decimal(1)}, free, _PLENTY) for name in requested}
        # A replica is a rack on whichever of the unlabelled nodes it lands.
        is_any_rack = has_stand_in_racks and capacity.lacks_rack(node)
        yield Host(
            name=node,
            node=node,
            domains=(*domains[:-1], MADE_UP) if is_any_rack else domains,
            gpus=pods.free_gpus.get(node, 0) + in_pods[node],
            cpu=float(free.get("cpu", 0)),
            memory=int(free.get("memory", 0)),
            custom={**custom, _PINNED: _PLENTY},
            labels={
                **capacity.labels(node),
                **{f"{MADE_UP}{at}": "" for at, room in enumerate(rooms) if room},
            },
            gpu_kind=capacity.gpu_kinds[node],
        )


def _on_nodes(spec: PlacementSpec, filled: Plan, pods: Sequence[Component]) -> PlacementSpec:
    """The workers keep only their GPUs, as their pods are known to have all else that they ask for."""
    workers = [
        changed(
            asked,
            resources=Resources.model_construct(gpu=0 if asked.per_host_of else asked.resources.gpu),
            pool=planned.pool,
            gpu_range=planned.gpu_range,
        )
        for asked, planned in zip(spec.components, filled.components, strict=True)
    ]
    exclusive = {pool.name: pool.exclusive for pool in spec.pools}
    used = dict.fromkeys(each.pool for each in workers if each.pool)
    pools = tuple(Pool(name=name, exclusive=exclusive.get(name)) for name in used)
    fields = {"strategy": "Manual", "layout": "PerReplica", "max_workers_per_host": None}
    return changed(spec, components=(*workers, *pods), pools=pools, **fields)


def _as_component(name: str, pods: Sequence[PendingPod]) -> Component:
    custom = {resource: float(amount) for resource, amount in pods[0].shape.requests.items()}
    cpu, memory = custom.pop("cpu", 0), int(custom.pop("memory", 0))
    asks = Resources.model_construct(cpu=cpu, memory=memory, custom=custom)
    return Component.model_construct(
        name=name, replicas=len(pods), resources=asks, node_selector=selecting(name)
    )


def _pinning(pods: Component, nodes: Sequence[str], filled: Plan) -> Previous:
    """A plan in force in which each of these pods is a healthy group on its node, so that none may move."""
    workers = [PlannedWorker(at, 0, at, (), at, 0) for at in range(len(nodes))]
    plan = replace(
        filled,
        hosts=tuple(PlannedHost(node, node, ()) for node in nodes),
        groups=tuple(Group(str(at), ()) for at in range(len(nodes))),
        components=(planned_component(pods, PoolUsage(None), workers),),
    )
    return Previous(plan, repair=True)
