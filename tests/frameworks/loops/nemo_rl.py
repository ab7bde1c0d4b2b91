"""`python -m tests.frameworks.loops.nemo_rl OVERRIDES...`: run_grpo.py, with no model, engine or data set."""

import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch

from tests.frameworks.absent import stand_in_for
from tests.frameworks.journal import Journal
from tests.frameworks.loops import source_of

HELD_AT = 4


def policy(cluster, weights_path, **_):
    """Its weights are the number of steps that it has trained."""
    journal = Journal()
    journal.note("groups", [group.id.hex() for group in cluster._init_placement_groups()])
    steps = int(Path(weights_path).read_text()) if weights_path else 0

    def train(*_, **__):
        nonlocal steps
        steps += 1
        journal.note("train", steps)
        if steps == HELD_AT:
            journal.hold()
        metrics = {name: [1] for name in ("global_valid_toks", "token_mult_prob_error", "gen_kl_error")}
        return {"loss": torch.zeros(1), "grad_norm": torch.zeros(1), "all_mb_metrics": metrics}

    def save_checkpoint(weights_path, **_):
        journal.note_slowly("save", steps)
        Path(weights_path).parent.mkdir(exist_ok=True)
        Path(weights_path).write_text(str(steps))

    def zeros(data, **_):
        return dict.fromkeys(("logprobs", "reference_logprobs"), torch.zeros(data["input_ids"].shape))

    return MagicMock(
        train=train, save_checkpoint=save_checkpoint, get_logprobs=zeros, get_reference_policy_logprobs=zeros
    )


def message(role):
    return {"role": role, "content": "", "token_ids": torch.tensor([1, 2])}


def roll_out(policy_generation, input_batch, tokenizer, task_to_env, **_):
    if task_to_env == "validation":
        Journal().note_slowly("validate", None)
    for log in input_batch["message_log"]:
        log.append(message("assistant"))
    input_batch["total_reward"] = torch.rand(input_batch.size)
    return input_batch, {"mean_gen_tokens_per_sample": 2}


def data_and_environments(*_):
    prompt = {"length": 2, "extra_env_info": {}, "loss_multiplier": 1.0, "task_name": "none"}
    prompts = [{**prompt, "idx": index, "message_log": [message("user")]} for index in range(32)]
    return prompts, prompts[:1], "training", "validation"


def main():
    stand_in_for("torch.utils.tensorboard", "pynvml", "mlflow", "swanlab", "wandb", "matplotlib", "soundfile")
    from nemo_rl.algorithms import grpo

    engines = MagicMock(requires_kv_scale_sync=False, get_step_metrics=dict)
    grpo.Policy, grpo.VllmGeneration = policy, lambda **_: engines
    grpo.run_multi_turn_rollout, grpo.refit_policy_generation = roll_out, MagicMock()
    grpo.Logger, grpo.print_performance_metrics = MagicMock(), MagicMock()
    tokenizer = MagicMock(pad_token_id=0, eos_token_id=1)
    sys.argv[0] = str(source_of("nemo_rl") / "examples/run_grpo.py")
    script = runpy.run_path(sys.argv[0])["main"]
    script.__globals__.update(get_tokenizer=lambda _: tokenizer, setup_response_data=data_and_environments)
    script()


if __name__ == "__main__":
    main()
