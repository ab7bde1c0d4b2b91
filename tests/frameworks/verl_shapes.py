"""verl's own pools, worker groups and TensorRT-LLM replicas on many cluster shapes, with no Ray.

The plugin changes verl for good, so test_verl.py runs this file in a pytest of its own.
"""

import asyncio

import pytest
import ray
from omegaconf import OmegaConf
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.single_controller.ray.base import ResourcePoolManager, split_resource_pool
from verl.workers.rollout.trtllm_rollout.trtllm_async_server import TRTLLMReplica

from rlplacement.client import connection
from rlplacement.frameworks import verl_plugin
from tests.clusters import component, job
from tests.frameworks.places import planned
from tests.without_ray import RACKS, cluster, place_of, reserve

TRAIN = component("train", workers=32, gpu=1, cpu=1, segments=[{"size": 8, "required": "host"}])


class Recorded:
    """Stands in for an actor class. Its "actor" is the place that Ray was asked for."""

    @staticmethod
    def options(scheduling_strategy, **_):
        return type("Ready", (), {"remote": staticmethod(lambda: place_of(scheduling_strategy))})


class Engine(TRTLLMReplica):
    def get_ray_class_with_init_args(self):
        return RayClassWithInitArgs(Recorded)

    async def launch_servers(self):
        """Notes the bundles that TensorRT-LLM would start its own workers in."""
        groups, indices = self.get_pgs_and_bundle_indices()
        assert all(type(group) is PlacementGroup for group in groups)
        self.places = [
            place_of(PlacementGroupSchedulingStrategy(group, at))
            for group, each in zip(groups, indices, strict=True)
            for at in each
        ]


def engine(number, size):
    config = {"_target_": "verl.workers.config.RolloutConfig", "name": "trtllm"}
    return Engine(number, OmegaConf.create({**config, "tensor_model_parallel_size": size}), None, 8)


@pytest.mark.parametrize("shape", RACKS, ids=str)
@pytest.mark.parametrize("layout", ["PerReplica", "PerHost", "Single"])
@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_trainers_and_engines_get_their_planned_gpus(monkeypatch, shape, layout, size):
    on_host = [{"size": min(size, 8), "required": "host"}]
    rollout = component("rollout", replicas=32 // size, workers=size, gpu=1, cpu=1, segments=on_host)
    placement = reserve(monkeypatch, job(TRAIN, rollout, layout=layout), cluster(shape), seed=size)
    monkeypatch.setattr(connection, "connect", lambda name: placement)
    verl_plugin._install("job")
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(RayWorkerGroup, "_get_master_addr_port", lambda *_, **__: None)
    monkeypatch.setattr(RayWorkerGroup, "_bind_worker_method", lambda *_: None)

    pools = ResourcePoolManager({"global_pool": [8] * 4}, mapping={"actor": "global_pool"})
    pools.create_resource_pool()
    pool = pools.get_resource_pool("actor")
    trainers = RayWorkerGroup(pool, RayClassWithInitArgs(Recorded))
    assert trainers.workers == planned(placement["train"])

    for number, part in enumerate(split_resource_pool(pool, size)):
        on_trainers = planned(placement["train"][number * size : (number + 1) * size])
        hybrid, colocated, standalone = (engine(number, size) for _ in range(3))
        asyncio.run(hybrid.init_hybrid_colocated(trainers, pool))
        asyncio.run(colocated.init_colocated(part))
        asyncio.run(standalone.init_standalone())
        assert hybrid.places == colocated.places == on_trainers
        assert standalone.places == standalone.workers == planned(placement["rollout"].replicas[number])
