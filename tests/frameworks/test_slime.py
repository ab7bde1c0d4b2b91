"""slime is not on PyPI, so these use the result as its actors do: 0.4 of a GPU to train, 0.2 to roll out."""

from argparse import Namespace

import pytest
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement import PlacementError
from rlplacement.frameworks.slime import create_placement_groups
from tests.frameworks.places import planned, run_with


def arguments(**changes):
    return Namespace(**{"actor_num_nodes": 2, "actor_num_gpus_per_node": 2, "rollout_num_gpus": 2, **changes})


def test_the_bundles_are_in_rank_order_with_their_physical_gpus(reserve):
    placement = reserve("slime")
    groups = create_placement_groups(arguments(use_critic=True), "slime")
    for role, share in (("actor", 0.4), ("rollout", 0.2)):
        group, indices, gpu_ids = groups[role]
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in indices]
        seen = run_with(strategies, num_gpus=share, num_cpus=share)
        assert seen == planned(placement[role])
        assert gpu_ids == [int(gpu) for _, gpu in seen]
    assert groups["critic"] == groups["actor"]


def test_colocated_engines_get_the_trainers_bundles(reserve):
    one = {"gpu": 1, "cpu": 1}
    components = [
        {"name": "actor", "workers": 4, "resources": one},
        {"name": "rollout", "replicas": 2, "resources": {**one, "gpu": 2}},
    ]
    placement = reserve("colocated", {"strategy": "Colocate", "components": components})
    groups = create_placement_groups(arguments(rollout_num_gpus=4), placement)
    assert groups["rollout"] == groups["actor"]
    assert groups["critic"] is None


def test_arguments_that_outgrow_the_placement_are_refused(reserve):
    placement = reserve("slime")
    with pytest.raises(PlacementError, match="ask for 8 GPUs, and rollout has 2"):
        create_placement_groups(arguments(rollout_num_gpus=8), placement)
    train_only = create_placement_groups(arguments(rollout_num_gpus=8, debug_train_only=True), placement)
    assert train_only["rollout"] == (None, [], [])
