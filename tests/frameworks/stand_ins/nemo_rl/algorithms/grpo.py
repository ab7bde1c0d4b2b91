"""How NeMo-RL's GRPO resumes, validates, saves and ends early."""

from unittest.mock import MagicMock

from nemo_rl.distributed.virtual_cluster import RayVirtualCluster
from nemo_rl.utils.checkpoint import CheckpointManager
from nemo_rl.utils.timer import TimeoutChecker

# The test sets these.
Policy = run_multi_turn_rollout = None


def setup(master_config):
    checkpoints = CheckpointManager(master_config["checkpointing"])
    last = checkpoints.get_latest_checkpoint_path()
    cluster = RayVirtualCluster("grpo_policy_cluster", [1], 1)
    policy = Policy(cluster=cluster, weights_path=last and f"{last}/weights")
    return policy, checkpoints, int(last.rpartition("_")[2]) if last else 0


def validate():
    run_multi_turn_rollout(None, MagicMock(size=1), None, "validation")


def grpo_train(config, policy, checkpoints, done):
    timeout, last = TimeoutChecker(), config["grpo"]["max_num_steps"]
    for step in range(done + 1, last + 1):
        policy.train()
        if step % config["grpo"]["val_period"] == 0:
            validate()
        is_out_of_time = timeout.check_save()
        if is_out_of_time or step == last or step % config["checkpointing"]["save_period"] == 0:
            folder = checkpoints.init_tmp_checkpoint(step)
            policy.save_checkpoint(weights_path=folder / "weights")
            checkpoints.finalize_checkpoint(folder)
        if is_out_of_time:
            break


def async_grpo_train(master_config, state):
    try:
        grpo_train(master_config, *state)
    except Exception as error:
        print(error)
