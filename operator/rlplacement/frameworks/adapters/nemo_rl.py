"""NeMo-RL's groups, steps, saves and stops.

After each step, every algorithm asks its `TimeoutChecker` whether time has run out, and if so it saves and
returns. That is how a job is stopped. The checker is not told the step, so this counts from the checkpoint.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlplacement.client.connection import connect
from rlplacement.client.launcher_link import busy, framework_restarts, placement_name
from rlplacement.client.placement import Placement
from rlplacement.frameworks import nemo_rl
from rlplacement.frameworks.adapters.resuming import folder_problems, refuse_settings
from rlplacement.frameworks.adapters.steps import Steps
from rlplacement.frameworks.gpu_bundles import component_for
from rlplacement.frameworks.patching import Function, replaces

_steps = Steps()


def adapt_clusters(module: Any) -> None:
    @replaces(module, "init_ray")
    def use_placement(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        # The config comes later, and the reward model's cluster is made before it.
        nemo_rl.use_groups(connect(placement_name()))


def adapt_algorithm(module: Any) -> None:
    """Each module has only some of these functions."""
    for name in vars(module).keys() & {"setup", "setup_single_controller"}:
        replaces(module, name)(_check_and_set_up)
    for name in vars(module).keys() & {"validate", "validate_sync"}:
        setattr(module, name, busy("validation")(getattr(module, name)))
    for name in vars(module).keys() & {"async_grpo_train"}:
        replaces(module, name)(_fail_if_cut_short)


@busy("start")
def _check_and_set_up(original: Function, master_config: Any, *args: Any, **kwargs: Any) -> Any:
    placement, config = connect(placement_name()), nemo_rl.plain_config(master_config)
    refuse_settings(resume_problems(config["checkpointing"], placement))
    nemo_rl.check_config(config, placement)
    health = (config.get("async_rl") or {}).get("generation_fleet_health") or {}
    if health.get("enabled") and health.get("restart_dead_shards"):
        framework_restarts([component_for(placement, "Rollout", "rollout").name])
    return original(master_config, *args, **kwargs)


def _fail_if_cut_short(original: Function, *args: Any, **kwargs: Any) -> None:
    """In 0.7, asynchronous GRPO prints any error and returns, so a crash would end the job as a success."""
    original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    grpo = nemo_rl.plain_config(arguments["master_config"])["grpo"]
    done, wanted = _steps.last or 0, grpo["max_num_steps"]
    if done < wanted and not _steps.stopping and not grpo.get("stop_at_validation_metric"):
        sys.exit(f"NeMo-RL's loop has ended after {done} of its {wanted} steps")


def resume_problems(checkpointing: Mapping[str, Any], placement: Placement) -> Iterator[str]:
    if checkpointing["enabled"]:
        yield from folder_problems("checkpointing.checkpoint_dir", checkpointing["checkpoint_dir"], placement)
    else:
        yield "checkpointing.enabled is false, so NeMo-RL never saves: set it to true"


def adapt_timeout(module: Any) -> None:
    @replaces(module.TimeoutChecker, "check_save")
    def also_to_stop(original: Function, checker: Any) -> bool:
        _steps.finish((_steps.last or 0) + 1)
        _steps.stopping |= bool(original(checker))
        return _steps.stopping


def adapt_checkpoints(module: Any) -> None:
    checkpoints, saving = module.CheckpointManager, contextlib.ExitStack()

    @replaces(checkpoints, "__init__")
    def count_from_the_last(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if last := self.get_latest_checkpoint_path():
            _steps.last = _step_of(last)

    @replaces(checkpoints, "init_tmp_checkpoint")
    def begin_save(original: Function, *args: Any, **kwargs: Any) -> Any:
        saving.enter_context(busy("save"))
        return original(*args, **kwargs)

    # After 0.7, a save may complete in a thread, which renames the folder without `finalize_checkpoint`.
    renames = "_rename_checkpoint" if hasattr(checkpoints, "_rename_checkpoint") else "finalize_checkpoint"

    @replaces(checkpoints, renames)
    def end_save(original: Function, self: Any, checkpoint_path: Any) -> None:
        with saving:
            original(self, checkpoint_path)
        _steps.save(_step_of(checkpoint_path))


def _step_of(folder: Any) -> int:
    """The folders are named step_N, and tmp_step_N until they are complete."""
    return int(Path(folder).name.rpartition("_")[2])
