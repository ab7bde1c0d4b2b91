"""NeMo-RL: makes each `RayVirtualCluster` use a component's groups, in the plan's rank order.

NeMo-RL starts its workers from actors in other virtual environments, where rlplacement is not installed.
So it is given Ray's own groups, and the classes that reach those actors are defined inside functions, which
makes Ray send them by value.
"""

import functools
import importlib
import sys
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from ray.util.placement_group import PlacementGroup

from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.client.probes import BundleLocation
from rlplacement.client.worker import bundles_with_gpus
from rlplacement.frameworks.gpu_bundles import Gpu, component_for, gpu_bundles, in_gpu_order
from rlplacement.frameworks.group_view import GroupView
from rlplacement.frameworks.nemo_rl_workers import adapt_initializer
from rlplacement.frameworks.patching import Function, replaces
from rlplacement.frameworks.segments import spec_of
from rlplacement.frameworks.settings_check import check_settings, component_named
from rlplacement.frameworks.sglang_engines import EngineLayout
from rlplacement.importer import nemo_rl as settings

_CLUSTERS = "nemo_rl.distributed.virtual_cluster"


def install(config: Any, placement: Placement | str) -> None:
    """Checks NeMo-RL's config against the placement, and makes NeMo-RL use it. Call it after `init_ray`."""
    placement = connect(placement) if isinstance(placement, str) else placement
    check_config(plain_config(config), placement)
    use_groups(placement)


def check_config(data: Mapping[str, Any], placement: Placement) -> None:
    needs = check_settings(placement, "NeMo-RL", lambda: settings.needs(data))
    generation = (data.get("policy") or data).get("generation") or {}
    for need in needs.components if needs else ():
        if need.role == "Rollout":
            component = component_named(placement, needs.components[0] if needs and need.colocated else need)
            if generation.get("backend") == "sglang":
                per_node = min(data["cluster"]["gpus_per_node"], need.gpus)
                layout = EngineLayout(
                    spec_of(placement, component.name), min(need.workers, per_node), per_node
                )
                layout.check(_for_sglang(placement, component, need.gpus, per_node))
            else:
                _check_whole_engines(component, need.gpus, need.workers)


def use_groups(placement: Placement) -> None:
    _use(placement)
    if "reward" in placement:
        # The reward model makes its cluster inside an actor. Ray sends that class by value, with this name.
        environment: Any = importlib.import_module("nemo_rl.environments.reward_model_environment")
        environment.RayVirtualCluster = functools.partial(_cluster_in_actor, placement)


def plain_config(config: Any) -> Mapping[str, Any]:
    if hasattr(config, "model_dump"):
        return dict(config.model_dump(warnings=False))
    if isinstance(config, dict):
        return config
    from omegaconf import OmegaConf

    data: Any = OmegaConf.to_container(config, resolve=True)
    return dict(data)


def _check_whole_engines(component: Component, gpus: int, engine: int) -> None:
    groups = Counter(bundle.group_id for bundle in gpu_bundles(component)[:gpus])
    if any(size % engine for size in groups.values()):
        raise PlacementError(
            f"NeMo-RL starts each engine of {engine} GPUs in one group, and the plan cuts one in two: "
            f"use `layout: PerReplica`, and give {component.name} a multiple of {engine} `workers`"
        )


def _cluster_in_actor(placement: Placement, *args: Any, **kwargs: Any) -> Any:
    _use(placement)
    return importlib.import_module(_CLUSTERS).RayVirtualCluster(*args, **kwargs)


def _use(placement: Placement) -> None:
    module: Any = importlib.import_module(_CLUSTERS)
    components = _Components(placement)
    # The GPUs of each cluster that wants one group for all nodes, by the group that it was given.
    unified: dict[Any, list[Gpu]] = {}

    class PlannedCluster(module.RayVirtualCluster):  # type: ignore[misc]
        def shutdown(self) -> bool:
            """NeMo-RL would remove the placement's groups whenever any copy of a cluster is collected."""
            return True

    @replaces(module.RayVirtualCluster, "__init__")
    def from_plan(original: Function, cluster: Any, *args: Any, **kwargs: Any) -> None:
        original(cluster, *args, **kwargs)
        if cluster.use_gpus:
            bundles = _bundles(components.of(cluster.name), cluster)
            groups = _groups(bundles, components.of(cluster.name))
            cluster.__class__, cluster._node_placement_groups = PlannedCluster, groups
            if len(groups) == 1:
                # NeMo-RL numbers ranks along this list, which it would otherwise sort by node id.
                cluster._sorted_bundle_indices = [bundle.bundle_index for bundle, _ in in_gpu_order(bundles)]

    @replaces(module.RayVirtualCluster, "_init_placement_groups")
    def one_group_for_sglang(
        original: Function, cluster: Any, strategy: str | None = None, use_unified_pg: bool = False
    ) -> Any:
        # The other engines ignore this result, and read the cluster's groups.
        groups = original(cluster, strategy, use_unified_pg)
        if use_unified_pg and isinstance(cluster, PlannedCluster):
            component = components.of(cluster.name)
            gpus = _for_sglang(placement, component, cluster.world_size(), cluster.num_gpus_per_node)
            groups = groups if len(groups) == 1 else [GroupView([bundle for bundle, _ in gpus])]
            unified[groups[0]] = gpus
        return groups

    def in_planned_order(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
        if group not in unified:
            return original(group, *args, **kwargs)
        gpus = unified[group]
        indices = (
            range(len(gpus)) if isinstance(group, GroupView) else [each.bundle_index for each, _ in gpus]
        )
        return list(indices), [gpu for _, gpu in gpus], ()

    for owner in (module, sys.modules.get("nemo_rl.models.generation.sglang.sglang_generation")):
        if hasattr(owner, "get_reordered_bundle"):
            replaces(owner, "get_reordered_bundle")(in_planned_order)
    adapt_initializer(placement)


class _Components:
    """Finds the component of each cluster, by the names that NeMo-RL's algorithms give their clusters."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._teachers: dict[str, int] = {}

    def of(self, cluster: str) -> Component:
        placement = self._placement
        if cluster in placement:
            return placement[cluster]
        if cluster.startswith("teacher_"):
            number = self._teachers.setdefault(cluster, len(self._teachers))
            return self._named(
                cluster, "teacher" if "teacher" in placement and not number else f"teacher-{number}"
            )
        if cluster.endswith("reward_model_cluster"):
            return self._named(cluster, "reward")
        if cluster.endswith(("inference_cluster", "eval_cluster")):
            return component_for(placement, "Rollout", "rollout")
        return component_for(placement, "Train", "train", "actor", "policy")

    def _named(self, cluster: str, name: str) -> Component:
        if name not in self._placement:
            raise PlacementError(
                f"NeMo-RL's cluster {cluster!r} needs a component named {name} in {self._placement.name!r}"
            )
        return self._placement[name]


def _bundles(component: Component, cluster: Any) -> list[BundleLocation]:
    bundles, wanted = gpu_bundles(component), cluster.world_size()
    if len(bundles) < wanted:
        raise PlacementError(
            f"NeMo-RL's cluster {cluster.name!r} needs {wanted} GPUs, and {component.name} has {len(bundles)}"
        )
    return bundles[:wanted]


def _groups(bundles: list[BundleLocation], component: Component) -> list[Any]:
    """NeMo-RL starts a worker in every bundle of a group, so each handle shows only the cluster's bundles."""
    groups = []
    for group_id, run in groupby(bundles, key=lambda bundle: bundle.group_id):
        indices = [bundle.bundle_index for bundle in run]
        if indices != list(range(len(indices))):
            raise PlacementError(
                f"NeMo-RL fills a group from its first bundle, and {component.name} shares a group with a "
                "component that comes before it: use `layout: PerReplica`"
            )
        group = ray_state.group_handle(group_id)
        groups.append(PlacementGroup(group.id, group.bundle_specs[: len(indices)]))
    return groups


def _for_sglang(placement: Placement, component: Component, gpus: int, per_node: int) -> list[Gpu]:
    replicas = EngineLayout(spec_of(placement, component.name), 1, per_node).full_hosts_first(component)
    return in_gpu_order([bundle for replica in replicas for bundle in bundles_with_gpus(replica)][:gpus])
