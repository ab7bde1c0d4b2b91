"""Lets unedited verl train a tiny model on CPUs, through verl's own extension points.

verl still asks Ray for GPUs, which are fake. Every Ray node needs `ENVIRONMENT`, and the checkout on its
PYTHONPATH. `python -m tests.frameworks.verl_on_cpu.task FOLDER` writes the model and the data, and
`overrides(FOLDER)` are the settings that use them.

| Module | Stands in for |
|---|---|
| `device` | CUDA |
| `process_group` | NCCL |
| `engine` | vLLM |
| `weight_transfer` | NCCL between the trainers and engines that are apart |
| `task` | A pretrained model, a data set and a reward |
"""

import re

ENGINE = "cpu"
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": f"{__name__}.device",
    "VERL_PLATFORM": "cpu",
    # verl registers its FSDP engine for this device name, though nothing in it needs CUDA.
    "VERL_ENGINE_DEVICE": "cuda",
    # Ray would take the lines of two steps for one that is repeated.
    "RAY_DEDUP_LOGS": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TQ_NUM_THREADS": "1",
}


def overrides(folder, *, learning_rate):
    """Hydra's overrides for GRPO on the task in `folder`, with as few processes as verl allows."""
    model_and_engine = {
        "model.path": f"{folder}/model",
        "model.external_lib": f"{__name__}.process_group",
        "model.use_remove_padding": False,
        "model.enable_gradient_checkpointing": False,
        "actor.strategy": "fsdp2",
        "actor.use_torch_compile": False,
        "actor.fsdp_config.use_torch_compile": False,
        "actor.ppo_mini_batch_size": 8,
        "actor.ppo_micro_batch_size_per_gpu": 16,
        "actor.optim.lr": learning_rate,
        "rollout.name": ENGINE,
        "rollout.n": 4,
        "rollout.log_prob_micro_batch_size_per_gpu": 16,
        "rollout.agent.num_workers": 1,
    }
    settings = {
        **{f"actor_rollout_ref.{key}": value for key, value in model_and_engine.items()},
        "+actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
        "algorithm.adv_estimator": "grpo",
        "data.train_files": f"{folder}/train.parquet",
        "data.val_files": f"{folder}/test.parquet",
        "data.train_batch_size": 8,
        "data.max_prompt_length": 8,
        "data.max_response_length": 4,
        "data.dataloader_num_workers": 0,
        "data.filter_overlong_prompts": False,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": f"pkg://{__name__}.task",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 2,
        "trainer.device": "cpu",
        "trainer.logger": "[console]",
        "hydra.run.dir": f"{folder}/hydra",
    }
    return [f"{key}={value}" for key, value in settings.items()]


def rewards(log):
    """The step and the mean reward of each step that verl has logged, in the log's order."""
    found = re.findall(r" step:(\d+) - .*critic/score/mean:([\d.]+).*timing_s/step:([\d.]+)", log)
    # Ray nodes on one machine each pass on the same line. A step that is done again has another duration.
    return [(int(step), float(reward)) for step, reward, _ in dict.fromkeys(found)]
