"""The RayDefault strategy: Ray schedules everything, and only buffers get a host."""

from dataclasses import replace

from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.plan import Plan, PlannedComponent, PlannedWorker
from rlplacement.api.spec import Component, Constraint, JobTopology, PlacementSpec
from rlplacement.planner.assembly import planned
from rlplacement.planner.edits import changed
from rlplacement.planner.pools import Share


def is_buffer(component: Component) -> bool:
    return component.effective_role == "Buffer" or component.per_host_of is not None


def unconstrained(spec: PlacementSpec) -> PlacementSpec:
    """The job as Ray sees it. Buffers keep their selectors, and would rather have a host each."""
    components = [
        changed(
            each,
            segments=(),
            topology=None,
            near=None,
            node_selector=each.node_selector if is_buffer(each) else None,
            spread=Constraint(preferred=HOST_LEVEL) if is_buffer(each) and each.replicas > 1 else None,
        )
        for each in spec.components
    ]
    return changed(
        spec, components=tuple(components), topology=JobTopology(), max_workers_per_host=None, pools=()
    )


def buffers_of(spec: PlacementSpec) -> PlacementSpec | None:
    """The part to plan: the buffers, and the components whose hosts decide how many of them there are."""
    followed = {each.per_host_of for each in spec.components}
    components = tuple(
        each for each in unconstrained(spec).components if is_buffer(each) or each.name in followed
    )
    if not components:
        return None
    return changed(
        unconstrained(spec), strategy="Disaggregate", env_strategy="Default", components=components
    )


def left_to_ray(spec: PlacementSpec, levels: tuple[str, ...], buffers: Plan | None) -> Plan:
    """From the plan of `buffers_of(spec)`."""
    names = {each.name for each in spec.components if is_buffer(each)}
    placed = {each.name: each for each in buffers.components if each.name in names} if buffers else {}
    used = sorted(
        {worker.host for each in placed.values() for worker in each.workers if worker.host is not None}
    )
    numbers: dict[int | None, int] = {host: number for number, host in enumerate(used)}
    counts = {each.name: each.replicas * each.workers for each in spec.components}

    def component(each: Component) -> PlannedComponent:
        count = counts[each.name]
        peers = [
            (index * counts[each.near.component] // count,) if each.near else () for index in range(count)
        ]
        if each.name in placed:
            workers = [
                worker._replace(
                    host=numbers[worker.host], group=None, bundle_index=None, peers=worker.peers or peers[at]
                )
                for at, worker in enumerate(placed[each.name].workers)
            ]
        else:
            workers = [
                PlannedWorker(*divmod(at, each.workers), None, (), None, None, peers[at])
                for at in range(count)
            ]
        return planned(each, Share(None), workers)

    plan = Plan(
        levels=levels,
        hosts=tuple(buffers.hosts[host] for host in used) if buffers else (),
        groups=(),
        components=tuple(map(component, spec.components)),
        optimal=False,
        fewest_domains={},
    )
    return replace(plan, fewest_domains=dict.fromkeys((*levels, HOST_LEVEL), min(1, len(used))))
