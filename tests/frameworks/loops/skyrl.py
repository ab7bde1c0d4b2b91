"""`python -m tests.frameworks.loops.skyrl OVERRIDES...`: SkyRL's entry point, with no model or engine."""

import functools
import runpy
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock

import ray
import wrapt

from tests.frameworks.absent import stand_in_for
from tests.frameworks.journal import Journal

ENTRY_POINT = "skyrl.train.entrypoints.main_base"
ABSENT = ("pybase64", "vllm_router", "cloudpathlib")
HELD_AT = 4


class Prompts(list):
    def collate_fn(self, prompts):
        return prompts


def stand_in_workers(trainer, *_):
    """The weights are the number of steps that have been trained."""
    from skyrl.train.utils.callbacks import TrainingCallback

    journal, steps = Journal(), 0
    journal.note("groups", trainer.colocate_pg and trainer.colocate_pg.pg.id.hex())

    def train(_):
        nonlocal steps
        steps += 1
        journal.note("train", steps)
        if steps == HELD_AT:
            journal.hold()
        return {}

    def save(model, folder, tokenizer):
        journal.note_slowly("save", steps)
        Path(folder).write_text(str(steps))

    def load(model, folder, **_):
        nonlocal steps
        steps = int(Path(folder).read_text())

    async def validate(**_):
        journal.note_slowly("validate", steps)
        return {}

    class UsersCallback(TrainingCallback):
        def on_save(self, trainer, state, control):
            journal.note("callback", state.global_step)

    if not trainer.cfg.trainer.fully_async.enabled:
        trainer.add_callback(UsersCallback())
    trainer.dispatch = MagicMock(save_checkpoint=save, load_checkpoint=load, get_timing_metrics=dict)
    trainer.dispatch.save_weights_for_sampler = AsyncMock()
    trainer.dispatch.get_node_ids, trainer.dispatch.get_lcm_dp_size = list, lambda: 1
    trainer.train_critic_and_policy = train
    trainer.save_models = lambda: journal.note("export", steps)
    trainer.eval = validate
    batch = MagicMock(get=lambda _: None)
    trainer.generate = AsyncMock()
    trainer.postprocess_generator_output = lambda output, uids: (output, uids)
    trainer.fwd_logprobs_values_reward = trainer.compute_advantages_and_returns = lambda _: batch
    trainer.convert_to_training_input = lambda *_: batch
    trainer.convert_generation_group_mini_batch_to_training_input = lambda *_: batch


def stand_in_experiment(module):
    from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer

    def get_trainer(_, **arguments):
        is_async = arguments["cfg"].trainer.fully_async.enabled
        return (FullyAsyncRayPPOTrainer if is_async else module.RayPPOTrainer)(**arguments)

    prompts = [{"prompt": [], "env_class": None, "env_extras": {}, "uid": str(uid)} for uid in range(64)]
    experiment = module.BasePPOExp
    experiment.get_train_dataset = experiment.get_eval_dataset = lambda _: Prompts(prompts)
    experiment.get_inference_client = experiment.get_generator = lambda *_: AsyncMock()
    experiment.get_trainer = get_trainer
    module.get_tokenizer = MagicMock()
    module.RayPPOTrainer.build_models = stand_in_workers


def prepare_process():
    """Every worker runs this, and only the one that imports SkyRL pays for it."""
    stand_in_for(*ABSENT)
    stand_in_for("skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker")
    wrapt.register_post_import_hook(stand_in_experiment, ENTRY_POINT)


def init_with_setup_hook(init, runtime_env=None, **arguments):
    hook = {"worker_process_setup_hook": f"{__spec__.name}.prepare_process"}
    return init(runtime_env=(runtime_env or {}) | hook, **arguments)


if __name__ == "__main__":
    stand_in_for(*ABSENT)
    ray.init = functools.partial(init_with_setup_hook, ray.init)
    runpy.run_module(ENTRY_POINT, run_name="__main__", alter_sys=True)
