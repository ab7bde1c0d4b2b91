"""The order in which slime's script of this name calls what the adapter changes."""

import ray
from slime.ray.placement_group import create_placement_groups, create_rollout_manager, create_training_models
from slime.utils.arguments import parse_args
from slime.utils.misc import should_run_periodic_action

args = parse_args()
groups = create_placement_groups(args)
rollouts, per_epoch = create_rollout_manager(args, groups["rollout"])
model, _ = create_training_models(args, groups, rollouts)
for step in range(args.start_rollout_id, args.num_rollout):
    ray.get(model.trainer.train.remote(step))
    if should_run_periodic_action(step, args.save_interval, per_epoch, args.num_rollout):
        model.save_model(step, force_sync=step == args.num_rollout - 1)
        if args.rollout_global_dataset:
            ray.get(rollouts.save.remote(step))
    if should_run_periodic_action(step, args.eval_interval, per_epoch):
        ray.get(rollouts.eval.remote(step))
