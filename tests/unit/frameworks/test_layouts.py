"""What the framework modules make of a plan, and the plans that they refuse."""

import pytest

from rlplacement import PlacementError
from rlplacement.client import probes
from rlplacement.frameworks import openrlhf, rlinf
from rlplacement.frameworks.verl_pools import Pools
from tests.clusters import component, job, racks
from tests.unit.client.placements import placed

TRAIN = component("train", workers=4, gpu=1)
ROLLOUT = component("rollout", replicas=2, workers=2, gpu=1)


def bundles_of(workers):
    return [(worker.group_id, worker.bundle_index, worker.node_id) for worker in workers]


def test_verl_engines_that_are_numbered_after_hybrid_ones_still_get_a_replica_each():
    placement = placed(job(TRAIN, ROLLOUT), racks([4, 4]))
    pools, replicas = Pools(placement), placement["rollout"].replicas
    assert pools.bundles("rollout_pool_3", [2]) == [bundles_of(replicas[1])]
    assert pools.bundles("rollout_pool_4", [2]) == [bundles_of(replicas[0])]
    assert pools.bundles("rollout_pool_3", [2]) == [bundles_of(replicas[1])]
    with pytest.raises(PlacementError, match="rollout has 4, 4 of them given to other pools"):
        pools.bundles("rollout_pool_5", [2])


@pytest.mark.parametrize(
    ("pool", "name"),
    [
        ("global_pool", "train"),
        ("x7Kq2a", "train"),
        ("reward_pool", "reward"),
        ("rollout_pool_reward_0", "reward"),
        ("rollout_pool_0_eval", "rollout"),
        ("judge", "judge"),
    ],
)
def test_a_verl_pool_finds_its_component(pool, name):
    spec = job(*(component(each, gpu=1) for each in ("train", "rollout", "reward", "judge")))
    placement = placed(spec, racks([4]))
    assert Pools(placement).bundles(pool, [1]) == [bundles_of(placement[name])]


@pytest.mark.parametrize(
    ("spec", "pool", "on_nodes", "problem"),
    [
        (job({**TRAIN, "workers": 8}), "global_pool", [4, 4], r"segments: \[\{size: 4, required: host\}\]"),
        (
            job({**ROLLOUT, "workers": 4}),
            "rollout_pool_0",
            [4],
            r"give rollout `topology: \{required: host\}`",
        ),
        (job(TRAIN), "global_pool", [2] * 3, "needs 6 GPUs, and train has 4"),
        (job(TRAIN), "teacher_pool", [2], "needs a component named teacher"),
        (job(TRAIN), "rollout_pool_0", [2], "needs a component named rollout"),
        (job(component("train", gpu=2)), "global_pool", [2], "a bundle for each GPU"),
        (job(TRAIN, strategy="RayDefault"), "global_pool", [2], "RayDefault"),
    ],
)
def test_a_verl_pool_that_does_not_match_says_what_to_change(spec, pool, on_nodes, problem):
    with pytest.raises(PlacementError, match=problem):
        Pools(placed(spec, racks([2, 2, 2, 2]))).bundles(pool, on_nodes)


@pytest.mark.parametrize(
    ("layout", "problem"), [("PerReplica", "in one group"), ("Single", "rank i in bundle i")]
)
def test_openrlhf_refuses_bundles_that_it_would_mix_up(layout, problem):
    placement = placed(job(TRAIN, ROLLOUT, layout=layout), racks([4, 4]))
    with pytest.raises(PlacementError, match=problem):
        openrlhf.placement_group(placement["rollout"])


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([(0,), (1,), (2,), (3,)], "0-3:0-3"),
        ([(0,), (1,), (8,), (9,)], "0-1:0-1,8-9:2-3"),
        ([(0, 1, 2, 3), (4, 5, 6, 7)], "0-7:0-1"),
        ([(0,), (0,), (1,), (1,)], "0-1:0-3"),
        ([(4,), (4,), (5,)], "4:0-1,5:2"),
    ],
)
def test_rlinf_rank_maps(ranks, text):
    assert rlinf.rank_map(ranks) == text


def test_rlinf_may_renumber_ranks_only_while_required_constraints_hold(monkeypatch, caplog):
    monkeypatch.setattr(
        probes, "devices", lambda bundles, along_with: [probes.Devices("", ("0",)) for _ in bundles]
    )
    actor = component("actor", workers=4, gpu=1, segments=[{"size": 2, "required": "rack"}])
    placement = placed(job(actor), racks([1, 1], [1, 1]))
    a, b, c, d = placement["actor"].nodes

    assert rlinf.config_for(placement, [a, b, c, d])["component_placement"] == {"actor": "0-3:0-3"}
    assert not caplog.records
    rlinf.config_for(placement, [c, d, a, b])
    assert "not as planned" in caplog.text
    with pytest.raises(PlacementError, match="run of 2 ranks of actor over more than one rack"):
        rlinf.config_for(placement, [a, c, b, d])
