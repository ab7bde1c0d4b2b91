"""Checks that runs of consecutive ranks each lie in one domain, and says which edit would make them."""

from collections.abc import Hashable, Sequence

from rlplacement.api import spec
from rlplacement.api.names import HOST_LEVEL
from rlplacement.api.summary import closest_domain
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement


def spec_of(placement: Placement, component: str) -> spec.Component:
    return next(each for each in placement.spec.components if each.name == component)


def is_split(nodes: Sequence[Node], size: int, level: str) -> bool:
    """Whether any run of `size` of these nodes lies in more than one domain."""
    domains = [_domain(node, level) for node in nodes]
    return any(len(set(domains[start : start + size])) > 1 for start in range(0, len(domains), size))


def required_runs(component: spec.Component) -> list[tuple[int, str]]:
    """The size and level of each segment that requires a level, and of the replica if it does."""
    runs = [(segment.size, segment.required) for segment in component.segments]
    runs.append((component.workers, component.topology.required if component.topology else None))
    return [(size, level) for size, level in runs if level]


def remedy(component: spec.Component, gpus: int, level: str, kind: str = "required") -> str:
    """A valid edit of the component that keeps each run of this many GPUs in one domain."""
    name, size = component.name, max(1, round(gpus / (component.resources.gpu or 1)))
    if size == component.workers:
        return f"give {name} `topology: {{{kind}: {level}}}`"
    if component.workers % size:
        replicas = -(-component.replicas * component.workers // size)
        shape = f"replicas: {replicas}, workers: {size}, topology: {{{kind}: {level}}}"
        return f"give {name} `{shape}`" + (", and no segments" if component.segments else "")
    # Segments must nest, so the new one cannot stand beside these.
    clashes = [
        str(each.size)
        for each in component.segments
        if each.size == size or (each.size % size and size % each.size)
    ]
    instead = f", in place of its segment of {' and '.join(clashes)}" if clashes else ""
    return f"give {name} `segments: [{{size: {size}, {kind}: {level}}}]`{instead}"


def _domain(node: Node, level: str) -> Hashable:
    wider = tuple(domain for name, domain in node.domains.items() if name != HOST_LEVEL)
    return closest_domain(node.host, wider, list(node.domains).index(level))
