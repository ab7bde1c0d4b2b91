"""slime: stands in for its `create_placement_groups`."""

from typing import Any

import ray

from rlplacement.client import probes, ray_state
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.frameworks.gpu_bundles import component_for, gpu_bundles, only_group

# The group, its bundles in rank order, and the physical GPU of each.
Bundles = tuple[Any, list[int], list[int | str]]


def create_placement_groups(args: Any, placement: Placement | str) -> dict[str, Bundles | None]:
    """What slime's function of this name returns for the same `args`, from the placement."""
    if isinstance(placement, str):
        # slime leaves it to Ray to connect at the first call.
        if not ray.is_initialized():
            ray.init()
        placement = connect(placement)
    unused: Bundles = (None, [], [])
    actor = rollout = unused
    train_gpus = args.actor_num_nodes * args.actor_num_gpus_per_node
    if not getattr(args, "debug_rollout_only", False):
        actor = _bundles(component_for(placement, "Train", "actor", "train"), train_gpus)
    if not (getattr(args, "debug_train_only", False) or getattr(args, "rollout_external", False)):
        rollout = _bundles(component_for(placement, "Rollout", "rollout"), args.rollout_num_gpus)
    critic = None
    if getattr(args, "use_critic", False):
        critic = _bundles(placement["critic"], train_gpus) if "critic" in placement else actor
    return {"actor": actor, "rollout": rollout, "critic": critic}


def _bundles(component: Component, gpus: int) -> Bundles:
    group_id = only_group(component)
    bundles = gpu_bundles(component)
    if len(bundles) < gpus:
        raise PlacementError(
            f"slime's arguments ask for {gpus} GPUs, and {component.name} has {len(bundles)}"
        )
    if not all(worker.resources.cpu for worker in component):
        raise PlacementError(f"slime's actors take some CPU: give {component.name} `resources.cpu: 1`")
    ids = [each.ids[0] for each in probes.devices(bundles)]
    return (
        ray_state.group_handle(group_id),
        [each.bundle_index for each in bundles],
        [int(gpu) if gpu.isdigit() else gpu for gpu in ids],
    )
