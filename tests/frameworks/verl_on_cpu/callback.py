"""A user's own checkpoint callback, which holds the job at its first save."""

from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from tests.frameworks.journal import Journal


class NoteSaves(CheckpointCallback):
    def on_save(self, trainer, global_step, **_):
        Journal().note("save", global_step)
        Journal().hold()
