"""verl: makes its resource pools use a placement's groups, in the plan's rank order.

verl loads this module in every process, through the entry point `verl.plugins`. It does nothing unless
the job runs under `rlplacement run`, or RLPLACEMENT_VERL names a placement.
"""

import contextlib
import copy
import functools
import json
import logging
import os
from typing import Any

from rlplacement.client.launcher_link import placement_name
from rlplacement.frameworks.patching import Function, replaces

VARIABLE = "RLPLACEMENT_VERL"


def _install(name: str) -> None:
    _place_pools(name)
    _prepare_driver(name)


def _place_pools(name: str) -> None:
    import ray
    from verl.single_controller.ray import base

    from rlplacement.client.connection import connect
    from rlplacement.frameworks.verl_pools import NodeBundles, Pools

    # Only the process that builds the pools connects, and only once.
    planned_pools = functools.cache(lambda: Pools(connect(name)))

    @replaces(base.RayResourcePool, "get_placement_groups")
    def from_plan(original: Function, pool: Any, *args: Any, **kwargs: Any) -> Any:
        if pool.pgs is None and pool.use_gpu:
            by_node = planned_pools().bundles(pool.name_prefix, pool.store)
            pool.pgs = [NodeBundles(bundles, pool.max_colocate_count) for bundles in by_node]
            _hand_real_groups_to_trtllm()
        return original(pool, *args, **kwargs)

    @replaces(base.ResourcePoolManager, "_check_resource_available")
    def check_against_plan(_: Function, pools: Any) -> None:
        # verl's own check counts reserved GPUs as missing.
        for pool in pools.resource_pool_dict.values():
            pool.get_placement_groups()

    @replaces(base, "sort_placement_group_by_node_ip")
    def keep_order(original: Function, groups: list[Any]) -> Any:
        return groups if all(isinstance(group, NodeBundles) for group in groups) else original(groups)

    @replaces(base.RayClassWithInitArgs, "__call__")
    def share_the_bundles_cpu(
        original: Function,
        actor: Any,
        placement_group: Any,
        placement_group_bundle_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        group, index = placement_group, placement_group_bundle_idx
        # Each actor on a GPU asks for one CPU. If the bundle has too few, the last would never start.
        if (
            isinstance(group, NodeBundles)
            and (cpus := group.bundle_specs[index].get("CPU", 0)) < group.sharers
        ):
            actor = copy.copy(actor)
            actor._options = {"num_cpus": cpus * 10_000 // group.sharers / 10_000, **actor._options}
        return original(actor, group, index, *args, **kwargs)

    @replaces(base.RayWorkerGroup, "_get_master_addr_port")
    def master_on_rank_0(
        original: Function, workers: Any, pg: Any, bundle_index: int = 0, master_port_range: Any = None
    ) -> None:
        if isinstance(pg, NodeBundles) and workers._master_addr is None and workers._master_port is None:
            on_node = base.NodeAffinitySchedulingStrategy(pg.bundles[bundle_index].node_id, soft=False)
            task = base.get_master_addr_port.options(num_cpus=0, scheduling_strategy=on_node)
            workers._master_addr, workers._master_port = ray.get(task.remote(master_port_range))
        else:
            original(workers, pg, bundle_index, master_port_range)


def _hand_real_groups_to_trtllm() -> None:
    """TensorRT-LLM starts its own workers in the groups. Only a process with pools pays for this import."""
    from rlplacement.frameworks.verl_pools import real_groups

    # If this verl can't import it, no job uses it.
    with contextlib.suppress(ImportError):
        from verl.workers.rollout.trtllm_rollout.trtllm_async_server import TRTLLMReplica

        replaces(TRTLLMReplica, "get_pgs_and_bundle_indices")(lambda own, replica: real_groups(*own(replica)))


def _prepare_driver(name: str) -> None:
    import ray
    from omegaconf import OmegaConf
    from verl.utils import config as configs
    from verl.utils import device

    from rlplacement.client.connection import connect
    from rlplacement.frameworks.settings_check import check_settings
    from rlplacement.importer import verl as settings

    # verl's entry points hand their config to one of the two functions below, often before `ray.init`.
    unchecked: list[Any] = []

    def check_config() -> None:
        if unchecked and ray.is_initialized():
            config: Any = OmegaConf.to_container(unchecked.pop())
            check_settings(connect(name), "verl", lambda: settings.needs(config))

    def note_config(original: Function, config: Any, *args: Any, **kwargs: Any) -> Any:
        unchecked[:] = [config]
        _keep_storage_off_the_head(config)
        result = original(config, *args, **kwargs)
        check_config()
        return result

    replaces(configs, "validate_config")(note_config)
    replaces(device, "auto_set_device")(note_config)

    @replaces(ray, "init")
    def pass_variable_on_and_check(original: Function, *args: Any, **kwargs: Any) -> Any:
        # verl builds its pools inside an actor, which does not inherit the driver's environment.
        # Ray refuses a variable that the submitted job sets too.
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
        if VARIABLE not in (job.get("env_vars") or {}) and not kwargs.get("job_config"):
            runtime_env = dict(kwargs.get("runtime_env") or {})
            runtime_env["env_vars"] = {VARIABLE: name, **(runtime_env.get("env_vars") or {})}
            kwargs["runtime_env"] = runtime_env
        context = original(*args, **kwargs)
        check_config()
        return context


def _keep_storage_off_the_head(config: Any) -> None:
    """TransferQueue pins an actor of one CPU to every node in turn, and fails on a head that has no CPUs."""
    from omegaconf import OmegaConf

    storage = "transfer_queue.backend.SimpleStorage"
    setting = f"{storage}.required_node_resource"
    if OmegaConf.select(config, storage) and not OmegaConf.select(config, setting):
        OmegaConf.update(config, setting, "CPU", force_add=True)


if _name := os.environ.get(VARIABLE) or placement_name():
    try:
        _install(_name)
    except Exception as error:
        # verl hides an Exception from a plugin, and would go on to place the job its own way.
        logging.getLogger("rlplacement").exception("the plugin does not fit this version of verl")
        raise SystemExit(f"rlplacement's plugin for verl failed: {error}") from error
