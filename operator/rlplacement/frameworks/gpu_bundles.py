"""Most frameworks start one process for each GPU, each in a bundle of its own."""

from collections.abc import Sequence
from itertools import groupby

import ray

from rlplacement.api.spec import Role
from rlplacement.client import probes
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.probes import BundleLocation
from rlplacement.client.worker import bundles_with_gpus

# A bundle, and the id of its physical GPU.
Gpu = tuple[BundleLocation, int | str]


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


def in_gpu_order(bundles: Sequence[BundleLocation]) -> list[Gpu]:
    """Each bundle with its physical GPU. A group's neighbouring bundles on a host are sorted by that GPU."""
    ids = [each.ids[0] for each in probes.devices(bundles)]
    runs = groupby(zip(bundles, ids, strict=True), key=lambda pair: (pair[0].group_id, pair[0].node_id))
    ordered = [pair for _, run in runs for pair in sorted(run, key=lambda pair: (len(pair[1]), pair[1]))]
    return [(bundle, int(gpu) if gpu.isdigit() else gpu) for bundle, gpu in ordered]


def only_group(component: Component) -> str:
    groups = {bundle.group_id for bundle in gpu_bundles(component)}
    if len(groups) != 1:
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


def connected(placement: Placement | str | None) -> Placement:
    """Frameworks often leave it to Ray to connect at their first call, so this connects if it must."""
    if isinstance(placement, Placement):
        return placement
    if not ray.is_initialized():
        ray.init()
    return connect(placement)
