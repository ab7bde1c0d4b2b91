"""The RayDefault strategy: Ray schedules everything, and only buffers get a host."""

from dataclasses import replace

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedWorker
from rlplacement.api.spec import Component, Constraint, JobTopology, PlacementSpec
from rlplacement.planner.assembly.writing import planned_component
from rlplacement.planner.inputs.pools import Share
from rlplacement.planner.refusal.edits import changed
from rlplacement.topology.inventory import Inventory

_ONE_HOST = Constraint(required=HOST_LEVEL)


def is_buffer(component: Component) -> bool:
    return component.effective_role == "Buffer"


def unconstrained(spec: PlacementSpec) -> PlacementSpec:
    """The job as Ray sees it. Buffers keep their selectors, and have a host each."""
    components = [
        changed(
            each,
            segments=(),
            topology=_ONE_HOST if is_buffer(each) else None,
            near=None,
            node_selector=each.node_selector if is_buffer(each) else None,
            spread=_ONE_HOST if is_buffer(each) and each.replicas > 1 else None,
        )
        for each in spec.components
    ]
    return changed(
        spec, components=tuple(components), topology=JobTopology(), max_workers_per_host=None, pools=()
    )


def without_twins(inventory: Inventory) -> Inventory:
    """Buffers need a host each, which may be on one Kubernetes node."""
    return replace(inventory, hosts=tuple(replace(host, node=host.name) for host in inventory.hosts))


def buffers_of(spec: PlacementSpec) -> PlacementSpec | None:
    """The part to plan: the buffers, and what it takes to count the replicas of `perHostOf`."""
    linked = {name for each in spec.components if each.per_host_of for name in (each.name, each.per_host_of)}
    bare = unconstrained(spec)
    components = tuple(each for each in bare.components if is_buffer(each) or each.name in linked)
    if not components:
        return None
    return changed(bare, strategy="Disaggregate", env_strategy="Default", components=components)


def left_to_ray(spec: PlacementSpec, inventory: Inventory, buffers: Plan | None) -> Plan:
    """From the plan of `buffers_of(spec)`."""
    placed = {each.name: each.workers for each in buffers.components} if buffers else {}
    hosts = {worker.host for each in spec.components if is_buffer(each) for worker in placed[each.name]}
    numbers = {host: number for number, host in enumerate(sorted(host for host in hosts if host is not None))}
    counts = {each.name: each.replicas * each.workers for each in spec.components}
    counts.update({name: len(workers) for name, workers in placed.items()})

    def worker(component: Component, index: int) -> PlannedWorker:
        name = component.name
        peers: tuple[int, ...] = ()
        if component.near:
            peers = (index * counts[component.near.component] // counts[name],)
        elif component.per_host_of:
            peers = placed[name][index].peers
        unplaced = PlannedWorker(*divmod(index, component.workers), None, (), None, None, peers)
        if is_buffer(component) and (found := placed[name][index]).host is not None:
            return unplaced._replace(host=numbers[found.host], gpus=found.gpus)
        return unplaced

    nodes = {host.name: host.node for host in inventory.hosts}
    used = [buffers.hosts[host] for host in numbers] if buffers else []
    return Plan(
        levels=inventory.levels,
        hosts=tuple(host._replace(node=nodes[host.name]) for host in used),
        groups=(),
        components=tuple(
            planned_component(each, Share(None), [worker(each, index) for index in range(counts[each.name])])
            for each in spec.components
        ),
        optimal=False,
        fewest_domains=dict.fromkeys((*inventory.levels, HOST_LEVEL), min(1, len(numbers))),
    )
