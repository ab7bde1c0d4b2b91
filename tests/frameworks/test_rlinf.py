import pytest

from rlplacement import PlacementError
from rlplacement.frameworks import rlinf
from tests.frameworks.places import planned


def test_each_rank_is_on_its_planned_node_and_gpus(lab, reserve):
    placement = reserve("rlinf")

    seen = lab.run("from tests.frameworks.rlinf_job import main; main()", timeout=800)

    assert seen["actors"] == planned(placement["actor"])
    assert seen["by node group"] == seen["global"]
    for name in ("actor", "rollout", "env"):
        assert seen["global"][name] == planned(placement[name])
    assert [node for node, _ in seen["global"]["agent"]] == [worker.node_id for worker in placement["agent"]]


@pytest.mark.long
def test_a_component_on_nodes_that_are_not_neighbours_gets_one_unbroken_range(lab, reserve):
    one = {"gpu": 1}
    actor = {"name": "actor", "replicas": 2, "workers": 2, "resources": one, "spread": {"required": "rack"}}
    components = [
        {**actor, "gpuRange": "0-3"},
        {"name": "rollout", "resources": {"gpu": 2}, "gpuRange": "4-5"},
        {"name": "reward", "workers": 2, "resources": one, "gpuRange": "4-5"},
    ]
    pools = [{"name": "main", "gpusPerHost": 2}]
    placement = reserve("reasoning", {"strategy": "Manual", "pools": pools, "components": components})
    assert [node.host for node in placement["actor"].nodes] == ["a", "c"]

    seen = lab.run("from tests.frameworks.rlinf_job import reasoning; reasoning()", timeout=800)

    assert seen["actor"] == planned(placement["actor"])
    assert seen["rollout"] == planned(placement["rollout"])
    assert seen["engines"] == [placement["rollout"][0].node_id]


@pytest.mark.long
def test_the_mlp_policy_learns_on_the_plan(lab, reserve, tmp_path):
    one = {"resources": {"gpu": 1}}
    actor = {"name": "actor", "workers": 2, **one}
    placement = reserve("ppo", {"components": [actor, {"name": "rollout", **one}, {"name": "env", **one}]})

    script = f"from tests.frameworks.rlinf_on_cpu.job import main; main('ppo', '{tmp_path}')"
    seen = lab.run(script, env={"RLINF_EXT_MODULE": "tests.frameworks.rlinf_on_cpu.device"}, timeout=800)

    rewards = seen.pop("rewards")
    assert seen == {name: planned(placement[name]) for name in placement}
    assert len(rewards) == 12
    assert rewards[0] < 0.5
    assert rewards[-1] > rewards[0] + 0.15


def test_nodes_with_no_rank_are_named(reserve, monkeypatch):
    reserve("rlinf")
    monkeypatch.setattr(rlinf, "NODE_RANK_VARIABLE", "NEVER_SET")
    with pytest.raises(PlacementError, match=r"from 0 to 3 .* a=unset, b=unset"):
        rlinf.cluster_config("rlinf")
