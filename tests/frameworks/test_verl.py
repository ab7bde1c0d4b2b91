import subprocess
import sys
from pathlib import Path

import pytest

from rlplacement import PlacementError
from rlplacement.frameworks.verl_pools import NodeBundles, Pools
from tests.frameworks.places import planned


@pytest.mark.long
def test_one_variable_puts_trainers_and_engines_on_the_plan(lab, reserve):
    placement = reserve("verl")
    train, rollout = placement["train"], placement["rollout"]
    addresses = [worker.address for worker in train]
    assert addresses != sorted(addresses), "verl's own order must differ from the plan's"

    script = "from tests.frameworks.verl_job import main; main()"
    seen = lab.run(script, env={"RLPLACEMENT_VERL": "verl"}, timeout=800)

    assert [each["place"] for each in seen["train"]] == planned(train)
    assert [(each["rank"], each["master"]) for each in seen["train"]] == [(r, addresses[0]) for r in range(4)]
    assert [each["place"] for each in seen["split"]] == planned(train[-1:])
    assert [each["place"] for each in seen["rollout"]] == planned(rollout)
    assert "ask for 6 GPUs, and train has 4" in seen["too large"]
    assert "or change trainer.nnodes (3)" in seen["too large"]
    assert not placement.lost()


def test_without_the_variable_verl_is_untouched():
    from verl.single_controller.ray import base

    assert not hasattr(base.RayResourcePool.get_placement_groups, "__wrapped__")


def test_code_that_bypasses_the_plugin_gets_a_group_only_if_its_bundles_line_up(reserve):
    placement = reserve("verl")
    first, second = (NodeBundles(each, 1) for each in Pools(placement).bundles("global_pool", [2, 2]))
    assert first.id == placement["train"][0].group.id
    with pytest.raises(PlacementError, match="layout: PerHost"):
        _ = second.id

    placement.release()

    engines = {"name": "rollout", "replicas": 2, "resources": {"gpu": 1}}
    pools = Pools(reserve("engines", {"layout": "PerHost", "components": [engines]}))
    with pytest.raises(PlacementError, match="a replica with `workers: 1`, under `layout: PerReplica`"):
        _ = NodeBundles(*pools.bundles("rollout_pool_1", [1]), 1).id


@pytest.mark.long
def test_verls_own_classes_follow_the_plan_on_many_cluster_shapes():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("verl_shapes.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
