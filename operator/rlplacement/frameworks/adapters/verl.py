"""verl's steps, saves and stops. Its loop runs in an actor, and `verl_plugin` gives it the groups.

verl's checkpoint callback hears of no step, and there is room for only one, which is left to the user. So
this wraps methods of the trainer object, which also covers a subclass that overrides them.
"""

import sys
from collections.abc import Iterator
from typing import Any

from rlplacement.client.connection import connect
from rlplacement.client.launcher_link import busy, placement_name
from rlplacement.frameworks.adapters.resuming import folder_problems, refuse_settings
from rlplacement.frameworks.adapters.steps import Steps
from rlplacement.frameworks.patching import Function, replaces


def adapt_trainer(module: Any) -> None:
    _adapt(module.PPOTrainer, start="init", step="step", exits=False)


def adapt_legacy_trainer(module: Any) -> None:
    """The trainer of `trainer.use_v1=False` and of the recipes. Its loop reads no limit that would end it."""
    _adapt(module.RayPPOTrainer, start="init_workers", step="_update_actor", exits=True)


def _adapt(trainer_class: Any, *, start: str, step: str, exits: bool) -> None:
    @replaces(trainer_class, "__init__")
    def check_and_follow(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with busy("start"):
            original(trainer, *args, **kwargs)
            if not trainer.config.trainer.get("val_only"):
                refuse_settings(resume_problems(trainer.config))
        setattr(trainer, start, busy("start")(getattr(trainer, start)))
        trainer._validate = busy("validation")(trainer._validate)
        _follow(trainer, step, exits)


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


def _follow(trainer: Any, step: str, exits: bool) -> None:
    steps = Steps()

    @replaces(trainer, step)
    def report(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if steps.finish(trainer.global_steps, is_final=trainer.global_steps >= trainer.total_training_steps):
            # verl then saves at its usual point, before the engines take the GPUs' memory back.
            trainer.config.trainer.save_freq = 1
        return result

    @replaces(trainer, "_save_checkpoint")
    def save(original: Function, *args: Any, **kwargs: Any) -> None:
        with busy("save"):
            original(*args, **kwargs)
        steps.save(trainer.global_steps)
        if steps.stopping and exits:
            sys.exit()
        if steps.stopping:
            trainer.total_training_steps = trainer.global_steps
