"""verl's steps, saves and stops. Its loop runs in an actor, and `verl_plugin` gives it the groups.

verl's checkpoint callback hears of no step, and there is room for only one, which is left to the user. So
this wraps methods of the trainer object, which also covers a subclass that overrides them.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from rlplacement.client.connection import connect
from rlplacement.client.launcher_link import busy, placement_name
from rlplacement.frameworks.adapters.resuming import folder_problems, refuse_settings
from rlplacement.frameworks.adapters.steps import Steps
from rlplacement.frameworks.patching import Function, replaces


class StoppedOnRequest(Exception):
    """Ends a loop that reads no limit. `SystemExit` would leave an asynchronous actor hanging."""


def adapt_trainer(module: Any) -> None:
    def follow(trainer: Any) -> None:
        def end_loop(step: int) -> None:
            trainer.total_training_steps = step

        _follow_steps(trainer, start="init", step="step", end_loop=end_loop)

    _once_created(module.PPOTrainer, follow)


def adapt_legacy_trainer(module: Any) -> None:
    """The trainer of `trainer.use_v1=False` and of the recipes."""
    _once_created(module.RayPPOTrainer, _follow_legacy_steps)


def adapt_one_step_off_trainer(module: Any) -> None:
    """It derives from the legacy trainer, and does not call its constructor."""
    _once_created(module.OneStepOffRayTrainer, _follow_legacy_steps)


def adapt_fully_async_trainer(module: Any) -> None:
    """The trainer is an actor, and Ray ships its class by value, with the constructor that is set here."""
    _once_created(module.FullyAsyncTrainer.__ray_metadata__.modified_class, _follow_weight_versions)


def _once_created(trainer_class: Any, follow: Callable[[Any], None]) -> None:
    @replaces(trainer_class, "__init__")
    def check_and_follow(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with busy("start"):
            original(trainer, *args, **kwargs)
            if not trainer.config.trainer.get("val_only"):
                refuse_settings(resume_problems(trainer.config))
        follow(trainer)


def resume_problems(config: Any) -> Iterator[str]:
    trainer = config.trainer
    if trainer.save_freq <= 0:
        yield f"trainer.save_freq is {trainer.save_freq}, so verl never saves: set it to a number of steps"
    if trainer.resume_mode != "auto":
        yield f"trainer.resume_mode is {trainer.resume_mode}, so verl ignores its last save: set it to auto"
    if config.actor_rollout_ref.actor.get("checkpoint", {}).get("async_save"):
        # It leaves latest_checkpointed_iteration.txt to a finalizer of Megatron's, which it never runs.
        yield (
            "with actor_rollout_ref.actor.checkpoint.async_save, verl does not record which checkpoint is "
            "the last: set it to False"
        )
    yield from folder_problems(
        "trainer.default_local_dir", trainer.default_local_dir, connect(placement_name())
    )


def _follow_legacy_steps(trainer: Any) -> None:
    _follow_steps(trainer, start="init_workers", step="_update_actor", end_loop=_raise_stop)


def _follow_steps(trainer: Any, *, start: str, step: str, end_loop: Callable[[int], None]) -> None:
    setattr(trainer, start, busy("start")(getattr(trainer, start)))
    trainer._validate = busy("validation")(trainer._validate)
    finish = _follow_saves(trainer, end_loop)

    @replaces(trainer, step)
    def report(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        finish(trainer.global_steps, trainer.total_training_steps)
        return result

    # A critic's warm-up and many recipes never call that method, but every loop logs its steps.
    @replaces(importlib.import_module("verl.utils.tracking").Tracking, "log")
    def report_if_missed(original: Function, logger: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        original(logger, data, *args, **kwargs)
        if "timing_s/step" in data:
            # This step's chance to save has passed, so a stop comes after the next.
            finish(trainer.global_steps, trainer.total_training_steps - 1)


def _follow_weight_versions(trainer: Any) -> None:
    """The fully asynchronous trainer saves only as it sends the engines new weights, so that is its step."""
    finish = _follow_saves(trainer, _raise_stop, counter="current_param_version")
    # The start is a series of calls from another actor, and those do not pass through this object's methods.
    starting = contextlib.ExitStack()
    starting.enter_context(busy("start"))

    @replaces(trainer, "fit_step")
    def end_start(original: Function, *args: Any, **kwargs: Any) -> Any:
        starting.close()
        return original(*args, **kwargs)

    @replaces(trainer, "_fit_validate")
    async def validate(original: Function, *args: Any, **kwargs: Any) -> Any:
        with busy("validation"):
            return await original(*args, **kwargs)

    @replaces(trainer, "_fit_update_local_step")
    def report(original: Function) -> None:
        before = trainer.current_param_version
        original()
        if trainer.current_param_version != before:
            finish(trainer.current_param_version, trainer.total_train_steps)


def _follow_saves(
    trainer: Any, end_loop: Callable[[int], None], counter: str = "global_steps"
) -> Callable[[int, int], None]:
    """Returns the function to call with the number of each finished step, and that of the last."""
    steps = Steps()

    def finish(step: int, last: int) -> None:
        if steps.finish(step, is_final=step >= last):
            # verl then saves at its usual point, before the engines take the GPUs' memory back.
            trainer.config.trainer.save_freq = 1

    @replaces(trainer, "_save_checkpoint")
    def save(original: Function, *args: Any, **kwargs: Any) -> None:
        with busy("save"):
            original(*args, **kwargs)
        steps.save(step := getattr(trainer, counter))
        if steps.stopping:
            end_loop(step)

    return finish


def _raise_stop(step: int) -> None:
    raise StoppedOnRequest(f"step {step} is saved, and `rlplacement run` will start the job again")
