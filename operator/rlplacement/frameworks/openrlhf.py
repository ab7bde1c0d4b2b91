"""OpenRLHF: the groups for `RayActorGroup(pg=)` and `create_vllm_engines(shared_pg=)`."""

from dataclasses import replace
from typing import Any

from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.frameworks.gpu_bundles import connected, gpu_bundles, only_group
from rlplacement.frameworks.settings_check import check_settings
from rlplacement.importer import rank_order
from rlplacement.importer.needs import Needs, Size, engines, worker_group
from rlplacement.importer.setting import Setting


def check(args: Any, placement: Placement | str) -> None:
    """Checks the sizes that OpenRLHF's arguments give the actor and the engines against the placement."""
    sections = {name: vars(each) for name, each in vars(args).items() if hasattr(each, "__dict__")}
    check_settings(connected(placement), "OpenRLHF", lambda: _needs(Setting(sections)))


def _needs(root: Setting) -> Needs:
    nodes, per_node = Size.read(root["actor"]["num_nodes"]), Size.read(root["actor"]["num_gpus_per_node"])
    tensor, ring = (Size.read(root["ds"][name], 1) for name in ("tensor_parallel_size", "ring_attn_size"))
    actor = worker_group(
        "actor", "Train", nodes, per_node, rank_order.mesh(tensor=tensor, ring_attention=ring)
    )
    if not root["vllm"]["num_engines"].count(0):
        return Needs((actor,))
    engine = Size.read(root["vllm"]["tensor_parallel_size"], 1)
    gpus = Size.read(root["vllm"]["num_engines"]).times(engine)
    colocated = root["train"]["colocate_all"].is_on() and not root["train"]["async_enable"].is_on()
    # OpenRLHF takes one group for all engines, so they are the segments of one replica.
    rollout = replace(engines(gpus, engine, per_node, colocated=colocated), replicas=1, workers=gpus.count)
    return Needs((actor, rollout))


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
