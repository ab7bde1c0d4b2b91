"""SkyRL's groups, steps, saves and stops. Its loop runs in a Ray task, and is followed by a callback.

A stop lowers `max_training_steps`. An exit would not do, since Ray runs a task again if its process ends.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlplacement.client import probes
from rlplacement.client.connection import connect
from rlplacement.client.launcher_link import busy, placement_name
from rlplacement.frameworks import skyrl
from rlplacement.frameworks.adapters.resuming import folder_problems, refuse_settings
from rlplacement.frameworks.adapters.steps import Steps
from rlplacement.frameworks.gpu_bundles import component_for, gpu_bundles
from rlplacement.frameworks.patching import Function, replaces

_ENTRY_POINT = "skyrl.train.entrypoints.main_base"


def adapt_driver(module: Any) -> None:
    @replaces(module, "initialize_ray")
    def use_the_adapted_class(original: Function, *args: Any, **kwargs: Any) -> Any:
        # Under `python -m`, the entry point has its own copy of the class, which Ray would send.
        main: Any = sys.modules["__main__"]
        if getattr(main.__spec__, "name", None) == _ENTRY_POINT:
            main.BasePPOExp = importlib.import_module(_ENTRY_POINT).BasePPOExp
        return original(*args, **kwargs)

    @replaces(module, "peer_access_supported")
    def ask_a_trainers_host(original: Function, max_num_gpus_per_node: int) -> Any:
        if max_num_gpus_per_node <= 1 or module.torch.cuda.is_available():
            return original(max_num_gpus_per_node)
        # On a head with no GPUs, SkyRL would wait for two free ones, and the placement may hold them all.
        with ray.init():
            return _run_with_trainers_gpus(module.run_p2p_access_check)


def _run_with_trainers_gpus(function: Function) -> Any:
    bundles = gpu_bundles(component_for(connect(placement_name()), "Train", "train", "policy", "actor"))
    node_id = bundles[0].node_id
    devices = probes.devices([bundle for bundle in bundles if bundle.node_id == node_id])
    variable, ids = devices[0].variable, ",".join(gpu for each in devices for gpu in each.ids)
    visible = {variable: ids, f"RAY_EXPERIMENTAL_NOSET_{variable}": "1"}
    # The process ends with the task, so that it keeps none of the GPUs' memory.
    task = ray.remote(num_cpus=0, max_calls=1, runtime_env={"env_vars": visible})(function)
    return ray.get(task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, False)).remote())


def adapt_experiment(module: Any) -> None:
    @replaces(module.BasePPOExp, "__init__")
    @busy("start")
    def use_placement(original: Function, experiment: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        skyrl.install(cfg, connect(placement_name()))
        original(experiment, cfg, *args, **kwargs)

    @replaces(module.BasePPOExp, "_setup_trainer")
    @busy("start")
    def check_and_follow(original: Function, experiment: Any) -> Any:
        refuse_settings(resume_problems(experiment.cfg.trainer))
        trainer = original(experiment)
        _follow(trainer)
        return trainer


def resume_problems(settings: Any) -> Iterator[str]:
    if (interval := settings.ckpt_interval) <= 0:
        yield f"trainer.ckpt_interval is {interval}, so SkyRL never saves: set it to a number of steps"
    if (mode := settings.resume_mode) != "latest":
        yield f"trainer.resume_mode is {mode}, so SkyRL ignores its last save: set it to latest"
    yield from folder_problems("trainer.ckpt_path", settings.ckpt_path, connect(placement_name()))


def _follow(trainer: Any) -> None:
    steps, settings = Steps(), trainer.cfg.trainer
    trainer.load_checkpoints = busy("start")(trainer.load_checkpoints)
    trainer.save_models = busy("save")(trainer.save_models)

    def finish_step() -> None:
        step = trainer.global_step
        if steps.finish(step, is_final=step >= trainer.total_training_steps):
            settings.ckpt_interval, settings.max_training_steps = 1, step
            if step % max(settings.hf_save_interval, 1):
                # The end of the loop would export the model, as if the training were over.
                settings.hf_save_interval = -1

    @replaces(trainer, "save_checkpoints")
    def save(original: Function) -> Any:
        with busy("save"):
            folder = original()
            if steps.stopping:
                for model in ("policy", "critic") if trainer.has_critic else ("policy",):
                    trainer.dispatch.finalize_pending_saves(model)
                # The fully asynchronous loop would save again as it ends, under the next step's number.
                settings.ckpt_interval = -1
        in_background = (
            settings.strategy == "megatron" and settings.policy.megatron_config.async_dist_ckpt_save
        )
        # As it ends, the loop may save again, even if it has run no step.
        if steps.last is not None:
            steps.save(steps.last, in_background=in_background and not steps.stopping)
        return folder

    @replaces(trainer, "eval")
    async def validate(original: Function, *args: Any, **kwargs: Any) -> Any:
        with busy("validation"):
            return await original(*args, **kwargs)

    class Callback(importlib.import_module("skyrl.train.utils.callbacks").TrainingCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any) -> None:
            finish_step()

        def on_train_end(self, *_: Any) -> None:
            steps.complete_save()

    with contextlib.suppress(NotImplementedError):
        trainer.add_callback(Callback())

    # The fully asynchronous trainer takes no callbacks, and a subclass with a loop of its own may call none.
    @replaces(trainer, "train_critic_and_policy")
    def train(original: Function, *args: Any, **kwargs: Any) -> Any:
        status = original(*args, **kwargs)
        finish_step()
        return status
