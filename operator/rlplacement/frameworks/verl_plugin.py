"""verl: makes its resource pools use a placement's groups, in the plan's rank order.

verl loads this module in every process, through the entry point `verl.plugins`. It does nothing unless
RLPLACEMENT_VERL names a placement.
"""

import copy
import functools
import json
import logging
import os
from collections.abc import Callable
from typing import Any

VARIABLE = "RLPLACEMENT_VERL"

_Function = Callable[..., Any]


def _install(name: str) -> None:
    import ray
    from verl.single_controller.ray import base

    from rlplacement.client import ray_state
    from rlplacement.client.connection import connect
    from rlplacement.frameworks.verl_pools import NodeBundles, Pools

    # Only the process that builds the pools connects, and only once.
    planned_pools = functools.cache(lambda: Pools(connect(name)))

    @_replaces(base.RayResourcePool, "get_placement_groups")
    def from_plan(original: _Function, pool: Any, *args: Any, **kwargs: Any) -> Any:
        if pool.pgs is None and pool.use_gpu:
            by_node = planned_pools().bundles(pool.name_prefix, pool.store)
            pool.pgs = [NodeBundles(bundles, pool.max_colocate_count) for bundles in by_node]
        return original(pool, *args, **kwargs)

    @_replaces(base.ResourcePoolManager, "_check_resource_available")
    def check_against_plan(_: _Function, pools: Any) -> None:
        # verl's own check counts reserved GPUs as missing.
        for pool in pools.resource_pool_dict.values():
            pool.get_placement_groups()

    @_replaces(base, "sort_placement_group_by_node_ip")
    def keep_order(original: _Function, groups: list[Any]) -> Any:
        return groups if all(isinstance(group, NodeBundles) for group in groups) else original(groups)

    @_replaces(base.RayClassWithInitArgs, "__call__")
    def start_in_bundle(
        original: _Function,
        actor: Any,
        placement_group: Any,
        placement_group_bundle_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        group, index = placement_group, placement_group_bundle_idx
        if isinstance(group, NodeBundles):
            # Each actor on a GPU asks for one CPU. If the bundle has too few, the last would never start.
            if (cpus := group.bundle_specs[index].get("CPU", 0)) < group.sharers:
                actor = copy.copy(actor)
                actor._options = {"num_cpus": cpus * 10_000 // group.sharers / 10_000, **actor._options}
            bundle = group.bundles[index]
            group, index = ray_state.group_handle(bundle.group_id), bundle.bundle_index
        return original(actor, group, index, *args, **kwargs)

    @_replaces(base.RayWorkerGroup, "_get_master_addr_port")
    def master_on_rank_0(
        original: _Function, workers: Any, pg: Any, bundle_index: int = 0, master_port_range: Any = None
    ) -> None:
        if isinstance(pg, NodeBundles) and workers._master_addr is None and workers._master_port is None:
            on_node = base.NodeAffinitySchedulingStrategy(pg.bundles[bundle_index].node_id, soft=False)
            task = base.get_master_addr_port.options(num_cpus=0, scheduling_strategy=on_node)
            workers._master_addr, workers._master_port = ray.get(task.remote(master_port_range))
        else:
            original(workers, pg, bundle_index, master_port_range)

    @_replaces(ray, "init")
    def pass_variable_on(original: _Function, *args: Any, **kwargs: Any) -> Any:
        # verl builds its pools inside an actor, which does not inherit the driver's environment.
        # Ray refuses a variable that the submitted job sets too.
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
        if VARIABLE not in (job.get("env_vars") or {}) and not kwargs.get("job_config"):
            runtime_env = dict(kwargs.get("runtime_env") or {})
            runtime_env["env_vars"] = {VARIABLE: name, **(runtime_env.get("env_vars") or {})}
            kwargs["runtime_env"] = runtime_env
        return original(*args, **kwargs)


def _replaces(owner: Any, attribute: str) -> Callable[[_Function], None]:
    """Puts a function in the place of `owner.attribute`. It gets the original as its first argument."""
    original = getattr(owner, attribute)

    def replace(function: _Function) -> None:
        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, attribute, replacement)

    return replace


if _name := os.environ.get(VARIABLE):
    try:
        _install(_name)
    except Exception as error:
        # verl hides an Exception from a plugin, and would go on to place the job its own way.
        logging.getLogger("rlplacement").exception("the plugin does not fit this version of verl")
        raise SystemExit(f"{VARIABLE} is set, but the plugin failed: {error}") from error
