"""The actor from which NeMo-RL starts its workers."""

import importlib
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


class RayWorkerBuilder:
    @ray.remote(num_cpus=0)
    class IsolatedWorkerInitializer:
        def __init__(self, ray_actor_class_fqn):
            self.ray_actor_class_fqn = ray_actor_class_fqn

        def create_worker(self, group, index, num_gpus, bundle_indices, **options):
            assert "rlplacement" not in sys.modules, "NeMo-RL's other environments do not have it"
            module, _, name = self.ray_actor_class_fqn.rpartition(".")
            worker = getattr(importlib.import_module(module), name)
            variables = worker.configure_worker(num_gpus=num_gpus, bundle_indices=bundle_indices)[1]
            strategy = PlacementGroupSchedulingStrategy(group, index)
            return worker.options(scheduling_strategy=strategy, num_gpus=num_gpus, **options).remote(
                variables
            )


@ray.remote
class Worker:
    @staticmethod
    def configure_worker(num_gpus, bundle_indices):
        """As for vLLM, the port follows from the first bundle."""
        return {}, {"VLLM_PORT": str(7000 + 100 * bundle_indices[1][0])}, {}, {}

    def __init__(self, variables):
        self.variables = variables

    def report(self):
        return [ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])], self.variables[
            "VLLM_PORT"
        ]
