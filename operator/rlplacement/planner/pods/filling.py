"""Decides which workers share each pending pod, by planning as if the pods were already close together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan
from rlplacement.api.selector import Selector
from rlplacement.api.spec import Component, Constraint, JobTopology, PlacementSpec
from rlplacement.planner import planning
from rlplacement.planner.budget import Budget
from rlplacement.planner.inputs.bundle_table import rank_constraints
from rlplacement.planner.inputs.pools import gpus_for
from rlplacement.planner.outcome import Previous
from rlplacement.planner.pods.constraints import PendingPod, SameDomain
from rlplacement.planner.refusal.edits import changed
from rlplacement.topology.capacity import NodeCapacity
from rlplacement.topology.gpu_kinds import UNKNOWN_KIND
from rlplacement.topology.hosts import PlacedPod, host_of_pod
from rlplacement.topology.inventory import Host, Inventory
from rlplacement.topology.nodes import is_gpu_resource

# This starts the names that are made up here. No real name does, and it sorts after all of those.
MADE_UP = "~"


@dataclass(frozen=True)
class PodsToPlace:
    """`by_shape` has the pending pods. The other fields are the arguments of `plan_pods`."""

    by_shape: Sequence[list[PendingPod]]
    capacity: NodeCapacity
    running: Sequence[Host]
    placed: Mapping[str, str]
    same_domain: Sequence[SameDomain]

    @property
    def pending(self) -> list[PendingPod]:
        return [pod for alike in self.by_shape for pod in alike]

    @cached_property
    def free_gpus(self) -> dict[str, int]:
        """The most GPUs that the pods could have on each node that has room for any pod."""
        found: dict[str, int] = {}
        for shape in (alike[0].shape for alike in self.by_shape):
            for node, room in self.capacity.room_for(shape).items():
                if room:
                    # Ray may be told of more GPUs than a pod requests.
                    found[node] = max(found.get(node, 0), room * shape.ray.gpus)
        for node, gpus in found.items():
            free = self.capacity.free(node).items()
            found[node] = max([gpus, *(int(amount) for name, amount in free if is_gpu_resource(name))])
        return found


def fillings(
    spec: PlacementSpec, previous: Previous | None, pods: PodsToPlace, budget: Budget
) -> Iterator[Plan]:
    """Yields plans on the running hosts and on the pending pods, each of which is named `MADE_UP` and its id.

    Two replicas that share a pod must share its rack. If that fails, each takes only pods that it fills.
    """
    tried = []
    for may_share, racks in product((True, False), _imagined_racks(pods)):
        if budget.is_spent:
            return
        inventory = Inventory(pods.capacity.level_names, tuple(_hosts(spec, pods, racks, may_share)))
        if inventory not in tried:
            tried.append(inventory)
            filled = planning.plan(_for_filling(spec), inventory, previous, budget.part(0.3))
            yield from [filled] if isinstance(filled, Plan) else ()


def selecting(label: str) -> Selector:
    return Selector.model_construct(match_labels={label: ""})


def _imagined_racks(pods: PodsToPlace) -> Iterator[dict[str, str]]:
    """By host name: a rack for the pods that stay together anyway, then for all, then for running ones."""
    together = {pod.id: pod.replica_rack or "" for pod in pods.pending}
    for each in sorted(pods.same_domain, key=lambda each: each.depth):
        together |= dict.fromkeys(each.pods, min(each.pods))
    yield (racks := {MADE_UP + pod: rack for pod, rack in together.items()})
    yield dict.fromkeys(racks, "")
    yield dict.fromkeys([*racks, *(host.name for host in pods.running)], "")


def _hosts(
    spec: PlacementSpec, pods: PodsToPlace, racks: Mapping[str, str], may_share: bool
) -> Iterator[Host]:
    """A host has a label for each component that may use it."""
    capacity, depth = pods.capacity, len(pods.capacity.levels)
    wider = pods.running[-1].domains[:-1] if pods.running else (MADE_UP,) * (depth - 1)

    def imagined(host: Host, name: str, node: str, labels: Mapping[str, str]) -> Host:
        domains = (*wider, MADE_UP + racks[name])[:depth] if name in racks else host.domains
        return replace(host, name=name, node=node, domains=domains, labels=labels)

    for host in pods.running:
        labels = {each.name: "" for each in spec.components if _selects_any(each, [host.labels])}
        yield imagined(host, host.name, host.node, labels)
    # The pods that must run take their room, whether or not they get workers.
    left = sum(pods.free_gpus.values()) - sum(pod.shape.ray.gpus for pod in pods.pending if not pod.optional)
    for alike in pods.by_shape:
        room = capacity.room_for(shape := alike[0].shape)
        if not (nodes := [node for node in room if room[node]]):
            continue
        kinds = {capacity.gpu_kinds[node] for node in nodes}
        model = host_of_pod(PlacedPod("", nodes[0], shape), capacity)
        model = replace(model, gpu_kind=kinds.pop() if len(kinds) == 1 else UNKNOWN_KIND)
        users = (each for each in spec.components if may_share or _fills(each, shape.ray.gpus))
        labels = {each.name: "" for each in users if _selects_any(each, list(map(capacity.labels, nodes)))}
        most = max(0, left) // shape.ray.gpus if shape.ray.gpus else None
        optional = [pod for pod in alike if pod.optional][:most]
        for pod in [*(pod for pod in alike if not pod.optional), *optional][: sum(room.values())]:
            yield imagined(model, MADE_UP + pod.id, MADE_UP + pod.id, labels)


def _selects_any(component: Component, nodes: Sequence[Mapping[str, str]]) -> bool:
    return component.node_selector is None or any(map(component.node_selector.matches, nodes))


def _fills(component: Component, gpus: int) -> bool:
    """Whether the component's runs of ranks can be cut into pods of this many GPUs with none split."""
    runs = (gpus_for(component, size) for size, _, levels in rank_constraints(component) if levels.required)
    return not gpus or all(not run or run % gpus == 0 or gpus % run == 0 for run in runs)


def _for_filling(spec: PlacementSpec) -> PlacementSpec:
    """What must be apart at any level gets pods of its own. How far apart is decided with the pods' nodes."""

    def apart(spread: Constraint | None) -> Constraint | None:
        return spread and (
            Constraint(required=HOST_LEVEL) if spread.required else Constraint(preferred=HOST_LEVEL)
        )

    components = (
        changed(c, spread=apart(c.spread), node_selector=selecting(c.name)) for c in spec.components
    )
    pools = (changed(pool, exclusive=pool.exclusive and HOST_LEVEL) for pool in spec.pools)
    return changed(spec, components=tuple(components), pools=tuple(pools), topology=JobTopology())
