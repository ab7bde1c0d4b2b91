"""Those of slime's arguments that the adapter and the tests use."""

from pathlib import Path

from slime.backends.megatron_utils.arguments import megatron_parse_args

NUMBERS = (
    "actor-num-nodes actor-num-gpus-per-node rollout-num-gpus num-gpus-per-node num-rollout "
    "rollout-batch-size start-rollout-id save-interval eval-interval"
)
SWITCHES = "colocate debug-train-only debug-rollout-only release-train async-save use-fault-tolerance"


def add_arguments(parser):
    for name in NUMBERS.split():
        parser.add_argument(f"--{name}", type=int)
    for name in SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("save", "load", "ref-load"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--eval-prompt-data", nargs="+")
    parser.add_argument("--skip-eval-before-train", action="store_true")
    parser.add_argument(
        "--disable-rollout-global-dataset", dest="rollout_global_dataset", action="store_false"
    )
    parser.set_defaults(rollout_external=False)
    return parser


def slime_validate_args(args):
    if not (args.load and Path(args.load, "latest_checkpointed_iteration.txt").exists()):
        args.load, args.finetune, args.start_rollout_id = args.ref_load, True, 0


def parse_args():
    args = megatron_parse_args(add_arguments)
    slime_validate_args(args)
    return args
