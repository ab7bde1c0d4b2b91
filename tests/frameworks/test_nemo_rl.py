"""NeMo-RL is not on PyPI, so these use its clusters as its workers do, through the modules in stand_ins/."""

import gc
import sys
from pathlib import Path

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement import PlacementError
from rlplacement.frameworks import nemo_rl
from rlplacement.importer import nemo_rl as settings
from rlplacement.importer.needs import as_spec
from tests.frameworks.places import planned, run_with

STAND_INS = Path(__file__).with_name("stand_ins")


def config(*, colocated=False, nodes=3, tensor=1, backend="vllm", **top):
    generation = {
        "backend": backend,
        "vllm_cfg": {"tensor_parallel_size": tensor},
        "sglang_cfg": {"gpus_per_server": tensor},
        "colocated": {"enabled": colocated, "resources": {"num_nodes": 1, "gpus_per_node": 2}},
    }
    policy = {"dtensor_cfg": {"enabled": True, "tensor_parallel_size": 2}, "generation": generation}
    return {"cluster": {"num_nodes": nodes, "gpus_per_node": 2}, "policy": policy, **top}


@pytest.fixture
def install(reserve, monkeypatch):
    """Reserves what `rlplacement import` writes for a config, and returns that and NeMo-RL's module."""
    monkeypatch.syspath_prepend(STAND_INS)

    def install(data, **changes):
        placement = reserve("nemo-rl", as_spec(settings.needs(data)).spec | changes)
        nemo_rl.install(data, "nemo-rl")
        return placement, sys.modules["nemo_rl.distributed.virtual_cluster"]

    return install


def start_workers(cluster):
    """A worker in every bundle: along the sorted bundles of a single group, or else group by group."""
    from nemo_rl.distributed.worker_groups import RayWorkerBuilder

    initializer = RayWorkerBuilder.IsolatedWorkerInitializer.remote(
        "nemo_rl.distributed.worker_groups.Worker"
    )
    share = 1 / cluster.max_colocated_worker_groups
    workers = [
        initializer.create_worker.remote(group, index, share, (number, [index]))
        for number, group in enumerate(cluster._init_placement_groups())
        for index in cluster._sorted_bundle_indices or range(group.bundle_count)
    ]
    workers = ray.get(workers, timeout=240)
    places, ports = zip(*ray.get([worker.report.remote() for worker in workers], timeout=240), strict=True)
    return list(places), ports, (initializer, workers)


def test_trainers_and_engines_are_on_the_plan_and_its_groups_outlive_the_clusters(install):
    placement, module = install(config())
    train = module.RayVirtualCluster("grpo_train_cluster", [2, 2], 2)
    inference = module.RayVirtualCluster("grpo_inference_cluster", [2], 2)
    expected = planned(placement["train"])
    assert expected != sorted(expected), "NeMo-RL's own order must differ from the plan's"

    assert start_workers(train)[0] == expected
    places, ports, _ = start_workers(inference)
    assert places == planned(placement["rollout"])
    assert ports == ("7000", "7100")

    ray.get(ray.remote(num_cpus=0)(lambda copy: copy.shutdown()).remote(train))
    del train, inference
    gc.collect()
    assert not placement.lost()


@pytest.mark.long
def test_three_colocated_worker_groups_share_two_cpus(install):
    placement, module = install(config(colocated=True, nodes=1, tensor=2))
    cluster = module.RayVirtualCluster("ppo_policy_cluster", [2], 2, max_colocated_worker_groups=3)
    started = [start_workers(cluster) for _ in range(3)]
    assert [places for places, _, _ in started] == [planned(placement["train"])] * 3


@pytest.mark.long
def test_sglang_gets_one_group_for_all_engines(install):
    placement, module = install(config(backend="sglang"))
    (group,) = module.RayVirtualCluster("grpo_inference_cluster", [2], 2)._init_placement_groups("PACK", True)
    indices, gpu_ids, _ = module.get_reordered_bundle(group)
    seen = run_with(
        [PlacementGroupSchedulingStrategy(group, at) for at in indices], num_gpus=0.2, num_cpus=0.2
    )
    assert seen == planned(placement["rollout"])
    assert gpu_ids == [int(gpu) for _, gpu in seen]


@pytest.mark.long
def test_the_reward_model_finds_its_component_from_inside_its_actor(install):
    model = {"resources": {"num_nodes": 1, "gpus_per_node": 1}}
    placement, _ = install(
        config(colocated=True, data={"env_name": "reward_model"}, env={"reward_model": model})
    )
    environment = sys.modules["nemo_rl.environments.reward_model_environment"].RewardModelEnvironment.remote()
    assert ray.get(environment.groups.remote(), timeout=240) == [placement["reward"][0].group_id]


def test_settings_that_do_not_fit_say_what_to_change(install):
    placement, _ = install(config())
    with pytest.raises(PlacementError, match=r"cuts one in two: .* a multiple of 2 `workers`"):
        nemo_rl.install(config(tensor=2), placement)
    with pytest.raises(
        PlacementError, match=r"ask for 6 GPUs, and train has 4: .* change \[cluster.num_nodes"
    ):
        nemo_rl.install(config(nodes=4), placement)
    placement, module = install(config(), layout="Single")
    with pytest.raises(PlacementError, match="use `layout: PerReplica`"):
        module.RayVirtualCluster("grpo_inference_cluster", [2], 2)
