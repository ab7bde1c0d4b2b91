"""How slime starts its actors, for one trainer. It can make no groups of its own."""

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from slime.backends.megatron_utils.actor import MegatronTrainRayActor
from slime.ray.rollout import RolloutManager


class Model:
    def __init__(self, group, bundles, _gpu_ids):
        in_bundle = PlacementGroupSchedulingStrategy(group, bundles[0])
        options = {"num_cpus": 0.4, "num_gpus": 0.4, "scheduling_strategy": in_bundle}
        self.trainer = ray.remote(**options)(MegatronTrainRayActor).remote()

    def save_model(self, rollout_id, force_sync=False):
        ray.get(self.trainer.save_model.remote(rollout_id, force_sync=force_sync))


def create_placement_groups(args):
    raise AssertionError("slime would wait for GPUs that the placement holds")


def create_rollout_manager(args, pg):
    return RolloutManager.options(num_cpus=1).remote(args, pg), None


def create_training_models(args, pgs, rollout_manager):
    model = Model(*pgs["actor"])
    resumes_at = ray.get(model.trainer.init.remote(args))
    if args.start_rollout_id is None:
        args.start_rollout_id = resumes_at
    return model, None
