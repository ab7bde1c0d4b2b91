"""What the adapter replaces in NeMo-RL's module of this name. It can make no groups of its own."""

import os

import ray
from ray.util import remove_placement_group


def init_ray():
    ray.init(address="auto", runtime_env={"env_vars": dict(os.environ)})


class RayVirtualCluster:
    def __init__(self, name, bundle_ct_per_node_list, num_gpus_per_node, max_colocated_worker_groups=1):
        self.name, self.use_gpus, self.num_gpus_per_node = name, True, num_gpus_per_node
        self.max_colocated_worker_groups = max_colocated_worker_groups
        self.gpus = sum(bundle_ct_per_node_list)
        self._node_placement_groups = self._sorted_bundle_indices = None

    def world_size(self):
        return self.gpus

    def _init_placement_groups(self, strategy=None, use_unified_pg=False):
        return self._node_placement_groups

    def shutdown(self):
        for group in self._node_placement_groups or ():
            remove_placement_group(group)

    def __del__(self):
        self.shutdown()


def get_reordered_bundle(group):
    raise AssertionError("NeMo-RL would sort this group by node id")
