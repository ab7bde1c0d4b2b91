"""NeMo-RL's reward model makes its cluster inside an actor."""

import ray
from nemo_rl.distributed.virtual_cluster import RayVirtualCluster


@ray.remote(num_cpus=0)
class RewardModelEnvironment:
    def groups(self):
        cluster = RayVirtualCluster("grpo_reward_model_cluster", [1], num_gpus_per_node=1)
        return [group.id.hex() for group in cluster._init_placement_groups()]
