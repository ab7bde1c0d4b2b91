"""RLightning: replaces its `GlobalResourceManager` with one that answers from a placement."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rlplacement.api.spec import Role
from rlplacement.client.connection import connect
from rlplacement.client.errors import PlacementError
from rlplacement.client.nodes import Node
from rlplacement.client.placement import Placement
from rlplacement.client.worker import Worker, assign_by_host

_ROLES: dict[str, Role] = {"train": "Train", "eval": "Rollout", "env": "Env", "buffer": "Buffer"}
_STRATEGIES = {
    "Disaggregate": "disaggregate",
    "Colocate": "colocate",
    "Manual": "resource_pool",
    "RayDefault": "default",
}


def install(placement: Placement | str) -> "PlannedResources":
    """Makes RLightning use the placement. Call it before `launch`, which connects to Ray."""
    resources = PlannedResources(placement)
    importlib.import_module("rlightning.utils.placement").GlobalResourceManager._instance = resources
    launch: Any = importlib.import_module("rlightning.utils.launch")
    validate = launch.validate_config_for_placement
    launch.validate_config_for_placement = lambda config: resources.fit(validate(config))
    return resources


@dataclass(frozen=True)
class ResourcePool:
    name: str
    nodes: tuple[Node, ...]
    total_gpus: int
    component_types: list[str]
    # The pool's GPUs that each component type fills.
    ranges: dict[str, str]

    @property
    def node_ids(self) -> list[str]:
        return [node.node_id for node in self.nodes]

    @property
    def num_nodes(self) -> int:
        return len(self.nodes)

    def get_component_indices(self, component_type: str) -> str:
        return self.ranges.get(component_type, "")


class PlannedResources:
    """A component type is all the components of one role, in the order of the spec."""

    def __init__(self, placement: Placement | str) -> None:
        self._source = placement
        self._scheduling: Any = None
        self._placement_config: Any = None

    @cached_property
    def placement(self) -> Placement:
        return connect(self._source) if isinstance(self._source, str) else self._source

    @cached_property
    def _workers(self) -> dict[str, list[Worker]]:
        return {
            kind: [worker for component in self.placement.by_role(role) for worker in component]
            for kind, role in _ROLES.items()
        }

    @property
    def is_initialized(self) -> bool:
        return self._scheduling is not None

    def initialize(self, cluster_cfg: Any, scheduling: Any, config_path: str | None = None) -> None:
        """Checks RLightning's config against the placement, which decides the number of buffers."""
        asked = {
            "train": scheduling.train_worker.worker_num,
            "eval": scheduling.eval_worker.worker_num,
            "env": sum(group.worker_num for group in scheduling.env_worker or ()),
        }
        for kind, count in asked.items():
            if count != (planned := len(self._workers[kind])):
                raise PlacementError(
                    f"RLightning's config has {count} {kind} workers, and placement "
                    f"{self.placement.name!r} has {planned} with the role {_ROLES[kind]}"
                )
        for kind in ("train", "eval", "buffer"):
            if short := [w for w in self._workers[kind] if w.group_id and w.resources.cpu < 1]:
                raise PlacementError(f"RLightning takes a CPU for each worker: give {short[0].component} one")
        if buffers := self._workers["buffer"]:
            scheduling.buffer_worker.worker_num = len(buffers)
        elif scheduling.buffer_worker.worker_num == "auto":
            raise PlacementError("`buffer_worker_num: auto` needs a buffer component with `perHostOf: train`")
        self._placement_config, self._scheduling = cluster_cfg.placement, scheduling

    def fit(self, config: Any) -> Any:
        """Makes the config ask Ray for what the bundles hold. Left alone, every worker asks for 0.1 GPU."""
        for kind in ("train", "eval"):
            if workers := self._workers[kind]:
                setattr(config.cluster, f"{kind}_each_gpu_num", min(worker.num_gpus for worker in workers))
        envs = iter(self._workers["env"])
        for group in config.env:
            if workers := [next(envs) for _ in range(group.num_workers)]:
                group.num_gpus = min(worker.num_gpus for worker in workers)
                group.num_cpus = min(group.num_cpus, *(worker.resources.cpu for worker in workers))
        return config

    def get_scheduling(self) -> Any:
        return self._scheduling

    def get_placement_config(self) -> Any:
        return self._placement_config

    def get_placement_strategy(self) -> str:
        return _STRATEGIES[self.placement.spec.strategy]

    def get_scheduling_strategy(self, component_type: str, worker_index: int = 0) -> Any:
        workers = self._workers.get(component_type)
        if not workers:
            return "DEFAULT"
        if not 0 <= worker_index < len(workers):
            raise PlacementError(f"there are {len(workers)} {component_type} workers, and no {worker_index}")
        worker = workers[worker_index]
        if worker.group_id:
            return PlacementGroupSchedulingStrategy(worker.group, worker.bundle_index)
        return NodeAffinitySchedulingStrategy(worker.node_id, soft=False) if worker.node else "DEFAULT"

    def get_storage_to_train_workers(self) -> dict[int, list[int]]:
        buffers, trainers = self._workers["buffer"], self._workers["train"]
        index_of = {worker: index for index, worker in enumerate(trainers)}
        served = assign_by_host(trainers, buffers)
        return {at: [index_of[worker] for worker in served[buffer]] for at, buffer in enumerate(buffers)}

    def get_component_distribution(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By Ray node id and component type, the `count` and the `ids` of the workers."""
        distribution: dict[str, dict[str, dict[str, Any]]] = {}
        if self.get_placement_strategy() == "default":
            # Ray chooses most hosts here, and RLightning would take a partial answer for a complete one.
            return distribution
        for kind, workers in self._workers.items():
            for index, worker in enumerate(workers):
                on_node = distribution.setdefault(worker.node_id or "", {})
                entry = on_node.setdefault(kind, {"count": 0, "ids": []})
                entry["count"] += 1
                entry["ids"].append(index)
        return distribution

    def get_resource_pools(
        self, pool_name: str | None = None
    ) -> dict[str, ResourcePool] | ResourcePool | None:
        pools = {name: self._pool(name, nodes) for name, nodes in self.placement.pools.items()}
        return pools if pool_name is None else pools.get(pool_name)

    def get_pool_for_component(self, component_type: str) -> ResourcePool | None:
        pools = (self._pool(name, nodes) for name, nodes in self.placement.pools.items())
        return next((pool for pool in pools if component_type in pool.component_types), None)

    def cleanup(self) -> None:
        """The groups belong to the placement, and outlive the job."""

    def _pool(self, name: str, nodes: tuple[Node, ...]) -> ResourcePool:
        members = [component for component in self.placement.plan.components if component.pool == name]
        gpus = {(worker.host, gpu) for each in members for worker in each.workers for gpu in worker.gpus}
        of_kind = {kind: [each for each in members if each.role == role] for kind, role in _ROLES.items()}
        ranges = {
            kind: ",".join(each.gpu_range for each in components if each.gpu_range)
            for kind, components in of_kind.items()
        }
        return ResourcePool(name, nodes, len(gpus), [kind for kind in of_kind if of_kind[kind]], ranges)
