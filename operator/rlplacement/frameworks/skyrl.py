"""SkyRL: makes its trainers and inference engines use a placement's groups, in the plan's rank order."""

import dataclasses
import importlib
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from rlplacement.client import ray_state
from rlplacement.client.component import Component
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.placement import Placement
from rlplacement.frameworks import skyrl_needs
from rlplacement.frameworks.gpu_bundles import Gpu, component_for, gpu_bundles, in_gpu_order, only_group
from rlplacement.frameworks.patching import Function, replaces
from rlplacement.frameworks.settings_check import check_settings

_BACKEND = "skyrl.backends.skyrl_train"


def install(config: Any, placement: Placement | str) -> None:
    """Checks SkyRL's config against the placement, and makes SkyRL use it. Call it before `BasePPOExp`."""
    planned = connect(placement) if isinstance(placement, str) else placement
    check_settings(planned, "SkyRL", lambda: skyrl_needs.needs(dataclasses.asdict(config)))
    engine = config.generator.inference_engine
    engine_gpus = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
    load = importlib.import_module

    def model(name: str) -> Any:
        policy = name == "policy"
        component = component_for(planned, "Train", "train", "policy", "actor") if policy else planned[name]
        sizes = config.trainer.placement
        return _model_group(
            component, getattr(sizes, f"{name}_num_nodes") * getattr(sizes, f"{name}_num_gpus_per_node")
        )

    @replaces(load("skyrl.train.entrypoints.main_base").BasePPOExp, "get_colocate_pg")
    def shared_group(_: Function, experiment: Any, *__: Any, **___: Any) -> Any:
        return model("policy") if experiment.cfg.trainer.placement.colocate_all else None

    @replaces(load("skyrl.train.trainer"), "placement_group")
    def group_of_policy_and_ref(*_: Any, **__: Any) -> Any:
        return model("policy").pg

    @replaces(load(f"{_BACKEND}.workers.worker").PPORayActorGroup, "_initiate_actors")
    def start_model(original: Function, actors: Any, group: Any, num_gpus_per_actor: float) -> None:
        # A model that is given a group shares the policy's. The others are told apart by their base class.
        bases = () if group else [each.__name__ for each in actors.ray_actor_type.__ray_actor_class__.__mro__]
        name = "critic" if "CriticWorkerBase" in bases else "ref" if "RefWorkerBase" in bases else "policy"
        original(actors, model(name), num_gpus_per_actor)

    @replaces(load(f"{_BACKEND}.inference_servers.setup"), "create_inference_servers")
    def start_engines(original: Function, *args: Any, placement_group: Any = None, **kwargs: Any) -> Any:
        if placement_group is None:
            placement_group = _Engines(component_for(planned, "Rollout", "rollout"), engine_gpus)
        return original(*args, placement_group=placement_group, **kwargs)

    @replaces(load(f"{_BACKEND}.inference_servers.server_group").ServerGroup, "__init__")
    def in_own_group(original: Function, *args: Any, **kwargs: Any) -> None:
        if isinstance(engines := kwargs.get("placement_group"), _Engines):
            group = engines.group_at(kwargs.get("placement_group_bundle_offset", 0))
            kwargs |= {"placement_group": group, "placement_group_bundle_offset": 0}
        original(*args, **kwargs)


def _resolved(gpus: Sequence[Gpu]) -> Any:
    """SkyRL's wrapper of a group, filled in so that it does not sort the bundles by node id."""
    wrapper = importlib.import_module("skyrl.train.utils.utils").ResolvedPlacementGroup
    resolved = wrapper(ray_state.group_handle(gpus[0][0].group_id))
    resolved._bundle_placement = [(bundle.bundle_index, bundle.node_id, gpu) for bundle, gpu in gpus]
    return resolved


def _model_group(component: Component, gpus: int) -> Any:
    # In a group of any other size, SkyRL takes each bundle for a whole node.
    if (size := ray_state.group_handle(only_group(component)).bundle_count) != gpus:
        raise PlacementError(
            f"SkyRL needs a group of exactly {gpus} bundles for {component.name}, and its group has {size}: "
            f"give it `workers: {gpus}`, under `layout: PerReplica`"
        )
    _require_cpu(component)
    return _resolved(in_gpu_order(gpu_bundles(component)))


def _require_cpu(component: Component) -> None:
    if any(worker.resources.cpu < 1 for worker in component):
        raise PlacementError(f"SkyRL's actors take a CPU: give {component.name} `resources.cpu: 1`")


class _Engines:
    """Stands in for the one group that SkyRL makes for all engines that have GPUs of their own."""

    def __init__(self, component: Component, engine_gpus: int) -> None:
        _require_cpu(component)
        self._name, self._size = component.name, engine_gpus
        self._gpus = in_gpu_order(gpu_bundles(component))

    def group_at(self, offset: int) -> Any:
        group_id = self._gpus[offset][0].group_id
        gpus = list(
            takewhile(lambda gpu: gpu[0].group_id == group_id, self._gpus[offset : offset + self._size])
        )
        if len(gpus) < self._size:
            raise PlacementError(
                f"SkyRL starts each engine of {self._size} GPUs in one group: give {self._name} "
                f"`workers: {self._size}`, under `layout: PerReplica`"
            )
        return _resolved(gpus)
