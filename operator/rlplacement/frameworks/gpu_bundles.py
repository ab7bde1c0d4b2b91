"""Most frameworks start one process for each GPU, each in a bundle of its own."""

from rlplacement.api.spec import Role
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.probes import BundleLocation
from rlplacement.client.worker import bundles_with_gpus


def gpu_bundles(component: Component) -> list[BundleLocation]:
    """The bundle of each of the component's GPUs, in rank order."""
    for worker in component:
        if worker.group_id is None or worker.node is None:
            raise PlacementError(f"{component.name} has no groups: the strategy is RayDefault")
        if not worker.gpu_bundles or len(worker.gpu_bundles) < worker.resources.gpu:
            raise PlacementError(
                f"this framework needs a bundle for each GPU: give {component.name} `resources.gpu: 1`, "
                "and a worker for each GPU"
            )
    return bundles_with_gpus(component)


def only_group(component: Component) -> str:
    groups = {bundle.group_id for bundle in gpu_bundles(component)}
    if len(groups) > 1:
        raise PlacementError(
            f"this framework needs {component.name} in one group, and it is in {len(groups)}: "
            "write it as one replica with segments, under `layout: PerReplica`"
        )
    return groups.pop()


def component_for(placement: Placement, role: Role, *names: str) -> Component:
    """The first component with one of the names, or else the only one with the role."""
    for name in names:
        if name in placement:
            return placement[name]
    found = placement.by_role(role)
    if len(found) != 1:
        raise PlacementError(
            f"placement {placement.name!r} needs a component named {' or '.join(names)}, or just one "
            f"with the role {role}; it has {', '.join(placement)}"
        )
    return found[0]
