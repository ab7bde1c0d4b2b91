"""`python -m tests.frameworks.loops.slime SCRIPT ARGUMENTS...`, with no Megatron and no SGLang."""

import argparse
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import ray

from tests.frameworks.absent import stand_in_for
from tests.frameworks.journal import Journal
from tests.frameworks.loops import source_of

HELD_AT = 3
LAST_CHECKPOINT = "latest_checkpointed_iteration.txt"


class Trainer:
    def __init__(self, *_):
        self.unwritten = None

    def get_master_addr_and_port(self):
        return "", 0

    def init(self, args, *_, **__):
        self.args = args
        Journal().note("trainer", [ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])])
        return int(Path(args.load, LAST_CHECKPOINT).read_text()) + 1 if args.load else 0

    def train(self, rollout_id, *_, **__):
        Journal().note("train", rollout_id)
        if rollout_id == HELD_AT:
            Journal().hold()

    def save_model(self, rollout_id, force_sync):
        """As in Megatron, a save in the background is complete only once the next begins."""
        Journal().note_slowly("save", rollout_id)
        written = self.unwritten if self.args.async_save and not force_sync else rollout_id
        self.unwritten = rollout_id
        if written is not None:
            Path(self.args.save, LAST_CHECKPOINT).write_text(str(written))

    def ignore(self, *_):
        pass

    set_rollout_manager = update_weights = clear_memory = ignore


@ray.remote
class RolloutManager:
    def __init__(self, *_):
        pass

    def eval(self, rollout_id):
        Journal().note_slowly("validate", rollout_id)

    def save(self, rollout_id):
        Journal().note("save data", rollout_id)

    def ignore(self, *_):
        pass

    generate = load = dispose = ignore


def parse_megatron_args(extra_args_provider, **_):
    parser = argparse.ArgumentParser()
    for flag in ("--finetune", "--no-save-optim"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--ckpt-step", type=int)
    return extra_args_provider(parser).parse_args()


def main():
    stand_in_for("sglang", "sglang_router", "wandb")
    no_checks = {"validate_args": lambda args: None}
    modules = {
        "backends.megatron_utils.actor": {"MegatronTrainRayActor": Trainer},
        "backends.megatron_utils.arguments": {"megatron_parse_args": parse_megatron_args, **no_checks},
        "backends.sglang_utils.arguments": {"sglang_parse_args": argparse.Namespace, **no_checks},
        "ray.rollout": {"RolloutManager": RolloutManager},
    }
    sys.modules.update({f"slime.{name}": SimpleNamespace(**names) for name, names in modules.items()})
    sys.argv.pop(0)
    runpy.run_path(str(source_of("slime") / sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
