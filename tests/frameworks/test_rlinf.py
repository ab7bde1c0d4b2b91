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


def test_nodes_with_no_rank_are_named(reserve, monkeypatch):
    reserve("rlinf")
    monkeypatch.setattr(rlinf, "NODE_RANK_VARIABLE", "NEVER_SET")
    with pytest.raises(PlacementError, match=r"from 0 to 3 .* a=unset, b=unset"):
        rlinf.cluster_config("rlinf")
