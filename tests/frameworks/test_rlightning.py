"""RLightning is not on PyPI, so these ask what its launcher, buffer and router ask."""

from types import SimpleNamespace

import pytest
import yaml

from rlplacement import PlacementError
from rlplacement.frameworks.rlightning import PlannedResources
from tests.frameworks.places import planned, run_with
from tests.paths import ROOT

EXAMPLE = yaml.safe_load((ROOT / "examples/frameworks/rlightning.yaml").read_text())["spec"]
TRAIN, EVAL, ENV, BUFFER = EXAMPLE["components"]
GPU_ENV = {**ENV, "resources": {"gpu": 0.5, "cpu": 1}}
MANUAL = [
    {**TRAIN, "pool": "all", "gpuRange": "0-3"},
    {**EVAL, "pool": "all", "gpuRange": "3,5"},
    {**ENV, "pool": "all"},
    {**BUFFER, "pool": "all"},
]


def initialized(placement, train=4, buffers="auto"):
    def workers(count):
        return SimpleNamespace(worker_num=count)

    resources = PlannedResources(placement)
    scheduling = SimpleNamespace(
        train_worker=workers(train),
        eval_worker=workers(2),
        env_worker=[workers(1), workers(1)],
        buffer_worker=workers(buffers),
    )
    resources.initialize(SimpleNamespace(placement=None), scheduling)
    return resources


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        ("disaggregate", {}),
        ("disaggregate", {"envStrategy": "DeviceColocate", "components": [TRAIN, EVAL, GPU_ENV, BUFFER]}),
        ("colocate", {"strategy": "Colocate"}),
        (
            "resource_pool",
            {"strategy": "Manual", "pools": [{"name": "all", "gpusPerHost": 2}], "components": MANUAL},
        ),
    ],
)
def test_workers_start_where_the_distribution_says(reserve, strategy, changes):
    placement = reserve("rlightning", EXAMPLE | changes)
    resources = initialized("rlightning")
    assert resources.get_placement_strategy() == strategy
    assert resources.get_scheduling().buffer_worker.worker_num == 2

    envs = [SimpleNamespace(num_workers=1, num_gpus=0.1, num_cpus=1) for _ in range(2)]
    cluster = resources.fit(SimpleNamespace(cluster=SimpleNamespace(), env=envs)).cluster
    gpus = {"train": cluster.train_each_gpu_num, "eval": cluster.eval_each_gpu_num, "env": envs[0].num_gpus}
    distribution = resources.get_component_distribution()
    for kind, workers in placement.items():
        strategies = [resources.get_scheduling_strategy(kind, index) for index in range(len(workers))]
        seen = run_with(strategies, num_cpus=1, num_gpus=gpus.get(kind, 0))
        assert all(index in distribution[node][kind]["ids"] for index, (node, _) in enumerate(seen))
        if gpus.get(kind):
            assert seen == planned(workers)
        assert {node for node, _ in seen} <= set(resources.get_pool_for_component(kind).node_ids)

    assert resources.get_storage_to_train_workers() == {
        on_node["buffer"]["ids"][0]: on_node["train"]["ids"]
        for on_node in distribution.values()
        if "train" in on_node
    }
    resources.cleanup()
    assert not placement.lost()


def test_the_pools_are_the_placements(reserve):
    resources = initialized(reserve("rlightning"))
    train = resources.get_resource_pools("train")
    assert (train.num_nodes, train.total_gpus, train.component_types) == (2, 4, ["train", "buffer"])
    assert resources.get_resource_pools()["rollout"].get_component_indices("eval") == "0-1"


def test_by_default_only_buffers_are_placed(reserve):
    components = [TRAIN, EVAL, ENV, {"name": "buffer", "replicas": 2}]
    resources = initialized(reserve("default", {"strategy": "RayDefault", "components": components}))
    assert resources.get_placement_strategy() == "default"
    assert resources.get_scheduling_strategy("train", 3) == "DEFAULT"
    seen = run_with([resources.get_scheduling_strategy("buffer", index) for index in range(2)])
    assert len({node for node, _ in seen}) == 2
    assert resources.get_storage_to_train_workers() == {0: [0, 2], 1: [1, 3]}


def test_a_config_that_disagrees_is_refused(reserve):
    with pytest.raises(PlacementError, match=r"has 8 train workers, and placement 'rlightning' has 4"):
        initialized(reserve("rlightning"), train=8)
