"""slime is not on PyPI, so these use the result as its actors do: 0.4 of a GPU to train, 0.2 to roll out."""

from argparse import Namespace

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rlplacement
from rlplacement import PlacementError
from rlplacement.frameworks.slime import create_placement_groups, follows_rebuilds
from tests.frameworks.places import here, planned, run_with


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
    assert not follows_rebuilds(groups["rollout"])


def test_arguments_that_outgrow_the_placement_are_refused(reserve):
    placement = reserve("slime")
    with pytest.raises(PlacementError, match="ask for 8 GPUs, and rollout has 2"):
        create_placement_groups(arguments(rollout_num_gpus=8), placement)
    train_only = create_placement_groups(arguments(rollout_num_gpus=8, debug_train_only=True), placement)
    assert train_only["rollout"] == (None, [], [])


@ray.remote(num_cpus=0.2, num_gpus=0.2)
class Engine:
    def place(self):
        return here()


@ray.remote(num_cpus=0, label_selector={"host-id": "!d"})
class RolloutManager:
    """Gets the bundles once, and reads them again whenever it starts an engine."""

    def __init__(self, bundles):
        self.bundles, self.engines = bundles, {}

    def start(self, position):
        group, indices, gpu_ids = self.bundles
        base_gpu_id = gpu_ids[position]
        strategy = PlacementGroupSchedulingStrategy(group, indices[position], True)
        self.engines[position] = Engine.options(scheduling_strategy=strategy).remote()
        return base_gpu_id

    def place(self, position):
        return ray.get(self.engines[position].place.remote())


@pytest.mark.long
def test_an_engine_restarts_on_its_new_host_and_the_others_run_on(lab, reserve):
    engines = {"name": "rollout", "replicas": 3, "workers": 2, "resources": {"gpu": 1, "cpu": 1}}
    spec = {"components": [engines | {"topology": {"required": "host"}}]}
    args = arguments(debug_rollout_only=True, rollout_num_gpus=6, rollout_num_gpus_per_engine=2)
    # A spare host is held back, so that one engine is on a host that this test may kill.
    with rlplacement.reserve("spare", {"components": [{"name": "spare", "resources": {"gpu": 2}}]}) as spare:
        doomed = lab.add_node(gpus=2, labels={"host-id": "d", "rack-id": "r3"})
        try:
            rollout = reserve("restart", spec)["rollout"]
            lost = [worker.host for worker in rollout].index("d")
            kept = (lost + 2) % 6
            bundles = create_placement_groups(args, "restart")["rollout"]
            assert follows_rebuilds(bundles)
            manager = RolloutManager.remote(bundles)
            assert ray.get([manager.start.remote(kept), manager.start.remote(lost)], timeout=240) == [0, 0]
            before = ray.get([manager.place.remote(kept), manager.place.remote(lost)], timeout=240)
            assert before == planned([rollout[kept], rollout[lost]])
        finally:
            lab.kill(doomed)

    restarted = manager.start.remote(lost)
    reserve("restart", spec)
    assert ray.get(restarted, timeout=240) == 0
    assert ray.get(manager.place.remote(lost), timeout=240) == [spare["spare"][0].node_id, "0"]
    assert ray.get(manager.place.remote(kept), timeout=240) == before[0]
