"""The order in which NeMo-RL's script of this name calls what the adapter changes."""

import sys

from nemo_rl.algorithms.grpo import async_grpo_train, grpo_train, setup
from nemo_rl.distributed.virtual_cluster import init_ray
from omegaconf import OmegaConf

DEFAULTS = [
    "checkpointing.enabled=true",
    "policy.dtensor_cfg.enabled=true",
    "policy.generation.backend=vllm",
    "policy.generation.colocated.enabled=true",
]


def main():
    config = OmegaConf.to_container(OmegaConf.from_dotlist([*DEFAULTS, *sys.argv[1:]]))
    init_ray()
    if "async_grpo" in config["grpo"]:
        async_grpo_train(config, setup(config))
    else:
        grpo_train(config, *setup(config))
