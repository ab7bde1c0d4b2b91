"""OpenRLHF: the groups for `RayActorGroup(pg=)` and `create_vllm_engines(shared_pg=)`."""

from typing import Any

from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.frameworks.gpu_bundles import gpu_bundles, only_group


def placement_group(component: Component) -> Any:
    """The component's group. OpenRLHF puts rank i in bundle i, so this checks that the plan does too."""
    group = ray_state.group_handle(only_group(component))
    indices = [bundle.bundle_index for bundle in gpu_bundles(component)]
    if indices != list(range(len(indices))):
        raise PlacementError(
            f"OpenRLHF puts rank i in bundle i, but {component.name} has other bundles of its group: "
            "use `layout: PerReplica`, and let components that overlap start at the same GPU"
        )
    if not all(bundle.get("CPU") for bundle in group.bundle_specs[: len(indices)]):
        raise PlacementError(f"OpenRLHF's actors take some CPU: give {component.name} `resources.cpu: 1`")
    return group
