"""The RayDefault strategy, under which Ray schedules every worker and only buffers are given a host."""

from dataclasses import replace

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedWorker
from rlplacement.api.spec import Component, Constraint, JobTopology, PlacementSpec
from rlplacement.planner.assembly.writing import planned_component
from rlplacement.planner.inputs.pools import PoolUsage, worker_count
from rlplacement.planner.refusal.edits import changed
from rlplacement.topology.inventory import Inventory

_ONE_HOST = Constraint(required=HOST_LEVEL)


def _is_buffer(component: Component) -> bool:
    return component.effective_role == "Buffer"


def unconstrained(spec: PlacementSpec) -> PlacementSpec:
    """Drops every constraint, except that buffers keep their selectors and need a host for each replica."""
    components = tuple(
        changed(
            each, segments=(), near=None, topology=_ONE_HOST, spread=_ONE_HOST if each.replicas > 1 else None
        )
        if _is_buffer(each)
        else changed(each, segments=(), near=None, topology=None, spread=None, node_selector=None)
        for each in spec.components
    )
    return changed(spec, components=components, topology=JobTopology(), max_workers_per_host=None, pools=())


def with_a_node_for_each_host(inventory: Inventory) -> Inventory:
    """Treats each host as a Kubernetes node of its own.

    A spread by host compares nodes, and this lets two buffer replicas share a real one.
    """
    return replace(inventory, hosts=tuple(replace(host, node=host.name) for host in inventory.hosts))


def part_to_plan(spec: PlacementSpec) -> PlacementSpec | None:
    """Keeps the buffers, and both ends of each `perHostOf`, whose replicas only a plan can count."""
    linked = {name for each in spec.components if each.per_host_of for name in (each.name, each.per_host_of)}
    kept = tuple(each for each in spec.components if _is_buffer(each) or each.name in linked)
    return changed(spec, strategy="Disaggregate", env_strategy="Default", components=kept) if kept else None


def complete_plan(spec: PlacementSpec, inventory: Inventory, buffers: Plan | None) -> Plan:
    """Extends the plan of `part_to_plan` to the whole job. It has no groups, and only buffers have hosts."""
    placed = {each.name: each.workers for each in buffers.components} if buffers else {}
    hosts = {worker.host for each in spec.components if _is_buffer(each) for worker in placed[each.name]}
    numbers = {host: number for number, host in enumerate(sorted(host for host in hosts if host is not None))}
    counts = {each.name: len(placed.get(each.name, ())) or worker_count(each) for each in spec.components}

    def worker(component: Component, index: int) -> PlannedWorker:
        name = component.name
        peers = placed[name][index].peers if component.per_host_of else ()
        if component.near:
            peers = (index * counts[component.near.component] // counts[name],)
        unplaced = PlannedWorker(*divmod(index, component.workers), None, (), None, None, peers)
        if _is_buffer(component) and (found := placed[name][index]).host is not None:
            return unplaced._replace(host=numbers[found.host], gpus=found.gpus)
        return unplaced

    nodes = {host.name: host.node for host in inventory.hosts}
    used = [buffers.hosts[host] for host in numbers] if buffers else []
    return Plan(
        levels=inventory.levels,
        hosts=tuple(host._replace(node=nodes[host.name]) for host in used),
        groups=(),
        components=tuple(
            planned_component(
                each, PoolUsage(None), tuple(worker(each, at) for at in range(counts[each.name]))
            )
            for each in spec.components
        ),
        optimal=False,
        fewest_domains=dict.fromkeys((*inventory.levels, HOST_LEVEL), min(1, len(numbers))),
    )
