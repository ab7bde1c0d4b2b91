"""slime's groups, steps, saves and stops. Its loop is in the driver's script, which has no hooks.

The script imports each of the functions below by name, after this has replaced it.
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray

from rlplacement.client.connection import connect
from rlplacement.client.launcher_link import Activity, busy, framework_restarts, placement_name
from rlplacement.frameworks import slime
from rlplacement.frameworks.adapters.resuming import folder_problems, refuse_settings
from rlplacement.frameworks.adapters.steps import Steps
from rlplacement.frameworks.gpu_bundles import component_for, connected
from rlplacement.frameworks.patching import Function, replaces

_steps = Steps()
# The arguments as the user gave them. Until there is a checkpoint, slime overwrites those that matter here.
_given: list[Any] = []


def adapt_arguments(module: Any) -> None:
    @replaces(module, "slime_validate_args")
    def remember(original: Function, args: Any) -> Any:
        _given[:] = [copy.copy(args)]
        return original(args)


def adapt_periodic_actions(module: Any) -> None:
    @replaces(module, "should_run_periodic_action")
    def also_to_stop(
        original: Function,
        rollout_id: int,
        interval: int | None,
        num_rollout_per_epoch: int | None = None,
        num_rollout: int | None = None,
    ) -> bool:
        is_due = original(rollout_id, interval, num_rollout_per_epoch, num_rollout)
        # The loop also asks whether to evaluate, and then it leaves out the number of rollouts.
        if num_rollout is not None and _steps.finish(rollout_id, is_final=rollout_id == num_rollout - 1):
            return True
        return bool(is_due)


def adapt_setup(module: Any) -> None:
    @replaces(module, "create_placement_groups")
    def from_plan(_: Function, args: Any) -> Any:
        return slime.create_placement_groups(args, connected(placement_name()))

    @replaces(module, "create_rollout_manager")
    @busy("start")
    def check_and_start_engines(original: Function, args: Any, pg: Any, *others: Any, **kwargs: Any) -> Any:
        if args.num_rollout != 0 and not args.debug_rollout_only:
            refuse_settings(resume_problems(args, _given[0] if _given else args))
        has_own_engines = not (args.colocate or args.debug_train_only or args.rollout_external)
        if args.use_fault_tolerance and has_own_engines:
            rollout = component_for(connect(placement_name()), "Rollout", "rollout")
            framework_restarts([rollout.name], follows_rebuilds=slime.follows_rebuilds(pg))
        return original(args, pg, *others, **kwargs)

    @replaces(module, "create_training_models")
    @busy("start")
    def start_and_follow(original: Function, args: Any, groups: Any, rollouts: Any, **kwargs: Any) -> Any:
        actor, critic = original(args, groups, rollouts, **kwargs)
        _follow(args, [model for model in (actor, critic) if model], rollouts)
        return actor, critic


def resume_problems(args: Any, given: Any) -> Iterator[str]:
    if args.save is None or args.save_interval is None:
        yield "slime never saves without --save and --save-interval: pass both"
        return
    if given.load is None or Path(given.load).resolve() != Path(args.save).resolve():
        yield (
            f"--load is {given.load or 'not set'}, so slime ignores what it saves: pass --load {args.save}, "
            "and the first weights as --ref-load"
        )
    for name in ("start_rollout_id", "ckpt_step", "finetune"):
        if (value := getattr(given, name, None)) is not None and value is not False:
            yield f"--{name.replace('_', '-')} makes every start begin at the same step: leave it out"
    yield from folder_problems("--save", args.save, connect(placement_name()))


def _follow(args: Any, models: list[Any], rollouts: Any) -> None:
    """A checkpoint is each model, and then the position in the data if slime keeps one."""

    def is_synchronous(rollout_id: int) -> bool:
        is_final = rollout_id == args.num_rollout - 1
        # With --release-train, the loop saves at each step and does not ask whether to.
        return _steps.finish(rollout_id, is_final=is_final) or is_final or args.release_train

    def end_save(rollout_id: int) -> None:
        in_background = getattr(args, "async_save", False) and not is_synchronous(rollout_id)
        _steps.save(rollout_id, in_background=in_background)
        if _steps.stopping:
            sys.exit()

    def follow_saves(model: Any) -> None:
        @replaces(model, "save_model")
        def save(original: Function, rollout_id: int, force_sync: bool = False) -> Any:
            force_sync = is_synchronous(rollout_id) or force_sync
            with busy("save"):
                result = original(rollout_id, force_sync=force_sync)
            if model is models[-1] and not args.rollout_global_dataset:
                end_save(rollout_id)
            return result

    for model in models:
        follow_saves(model)
    rollouts.eval = _awaited(rollouts.eval, "validation")
    rollouts.save = _awaited(rollouts.save, "save", then=end_save)


def _awaited(method: Any, activity: Activity, then: Function = lambda rollout_id: None) -> Any:
    """Stands in for an actor's method on one handle. The loop would wait for its result at once anyway."""

    def remote(rollout_id: int) -> Any:
        with busy(activity):
            ray.get(reference := method.remote(rollout_id))
        then(rollout_id)
        return reference

    return SimpleNamespace(remote=remote)
