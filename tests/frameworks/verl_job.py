"""A verl job as main_ppo builds it, less the models: its pools are made inside an actor."""

import asyncio
import json

import ray
from hydra import compose, initialize_config_module
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.single_controller.ray.base import ResourcePoolManager, split_resource_pool
from verl.utils.device import auto_set_device

from rlplacement import PlacementError
from tests.frameworks.places import here


@ray.remote
class Rank(Worker):
    def report(self):
        return {"rank": self.rank, "master": self._master_addr, "place": here()}


def reports(workers):
    return ray.get([worker.report.remote() for worker in workers])


def standalone_engine(number):
    from omegaconf import OmegaConf
    from verl.workers.rollout.replica import RolloutReplica

    class Engine(RolloutReplica):
        def get_ray_class_with_init_args(self):
            return RayClassWithInitArgs(Rank)

        async def launch_servers(self):
            pass

    config = {
        "_target_": "verl.workers.config.RolloutConfig",
        "name": "vllm",
        "tensor_model_parallel_size": 1,
    }
    engine = Engine(number, OmegaConf.create(config), model_config=None, gpus_per_node=2)
    asyncio.run(engine.init_standalone())
    return engine


@ray.remote(num_cpus=1)
class TaskRunner:
    def run(self):
        pools = ResourcePoolManager({"global_pool": [2, 2]}, mapping={"actor": "global_pool"})
        pools.create_resource_pool()
        pool = pools.get_resource_pool("actor")
        trainers = RayWorkerGroup(pool, RayClassWithInitArgs(Rank))
        # A second worker group on the last GPU, as for a colocated reward model.
        last = RayWorkerGroup(split_resource_pool(pool, 1)[-1], RayClassWithInitArgs(Rank))
        engines = [standalone_engine(number) for number in range(2)]
        return {
            "train": reports(trainers.workers),
            "split": reports(last.workers),
            "rollout": reports(engine.workers[0] for engine in engines),
        }


def main():
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", ["trainer.nnodes=2", "trainer.n_gpus_per_node=2"])
    auto_set_device(config)
    ray.init(runtime_env={"env_vars": {"NCCL_DEBUG": "WARN"}})
    seen = ray.get(TaskRunner.remote().run.remote())
    config.trainer.nnodes = 3
    try:
        auto_set_device(config)
    except PlacementError as error:
        seen["too large"] = str(error)
    print(json.dumps(seen))
