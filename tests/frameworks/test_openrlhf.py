import importlib
import sys
from unittest.mock import MagicMock

import pytest
import ray

from rlplacement.frameworks.openrlhf import placement_group
from tests.frameworks.places import here, planned

# These need a GPU to install, and have no part in placing actors.
ENGINES = ["openrlhf.models", "openrlhf.utils.deepspeed", "openrlhf.trainer.ray.vllm_engine"]


@pytest.fixture
def launcher(monkeypatch):
    for name in ENGINES:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    return importlib.import_module("openrlhf.trainer.ray.launcher")


def test_actors_and_engines_share_the_planned_gpus(reserve, launcher):
    from openrlhf.trainer.ray.utils import get_bundle_indices

    @ray.remote
    class Rank:
        def __init__(self, world_size, rank, master_addr, master_port):
            self.rank = rank

        def get_master_addr_port(self):
            return ray.util.get_node_ip_address(), 1

        def report(self):
            return self.rank, here()

    placement = reserve("openrlhf")
    group = placement_group(placement["actor"])
    actors = launcher.RayActorGroup(2, 2, Rank, pg=group, num_gpus_per_actor=0.2)
    assert ray.get(actors.async_run_method("report"), timeout=240) == list(
        enumerate(planned(placement["actor"]))
    )

    assert placement_group(placement["rollout"]).id == group.id
    for engine in placement["rollout"].replicas:
        assert get_bundle_indices(group, engine.number, 2) == [worker.bundle_index for worker in engine]
