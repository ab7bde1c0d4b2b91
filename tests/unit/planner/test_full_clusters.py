"""Jobs that fit only if unlike sizes share racks, and jobs that are a little too large."""

from dataclasses import replace

import numpy as np
import pytest

from rlplacement.api.summary import domains_spanned
from rlplacement.planner import Previous, plan
from rlplacement.planner.budget import Budget
from rlplacement.planner.patterns import packer
from rlplacement.planner.patterns.exchanging import best_exchanges
from rlplacement.planner.refusal import remedies
from tests.clusters import component, grid, host, inventory, job, without
from tests.planning.brute_force import is_valid
from tests.planning.ranges import pool_gpus
from tests.planning.tight import FEATURES, tight_case
from tests.unit.planner.reading import HOST, RACK, groups_of, planned, refused


def nvl72(racks):
    return grid(racks=racks, hosts=18)


def engines(name, replicas, workers):
    return component(name, replicas=replicas, workers=workers, gpu=1, topology=RACK)


def two_sizes(racks, **fields):
    """Fills these racks exactly, as 32 + 20 + 20 is 72."""
    return job(engines("large", racks, 32), engines("small", 2 * racks, 20), **fields)


@pytest.mark.parametrize(("needed", "racks"), [(20, 20), (20, 22), (20, 24), (150, 150), (150, 200)])
def test_unlike_sizes_share_racks(needed, racks):
    made = planned(two_sizes(needed), nvl72(racks))
    assert (domains_spanned(made)["rack"], made.fewest_domains["rack"], made.optimal) == (
        needed,
        needed,
        True,
    )


def test_the_lower_bound_knows_which_sizes_cannot_share_a_rack():
    made = planned(job(engines("large", 30, 44), engines("small", 20, 32)), nvl72(60))
    assert (domains_spanned(made)["rack"], made.fewest_domains["rack"], made.optimal) == (40, 40, True)


def test_a_plan_is_optimal_if_its_fewest_blocks_have_no_better_racks():
    cluster = grid(blocks=40, racks=4, hosts=16)
    cluster = without(cluster, *(f"z0-b{block}-r0-h0" for block in range(40)))
    made = planned(job(engines("rollout", 15 * 30, 16)), cluster)
    assert domains_spanned(made) | {"host": 0} == {"zone": 1, "block": 30, "rack": 120, "host": 0}
    assert (made.optimal, made.fewest_domains["rack"]) == (True, 113)


def test_an_exclusive_pool_leaves_the_other_racks_to_be_packed():
    train = component("train", workers=640, gpu=1, segments=[{"size": 64, **RACK}])
    spec = job(
        train,
        engines("large", 20, 32),
        engines("small", 40, 20),
        pools=[{"name": "train", "exclusive": "rack"}],
    )
    assert domains_spanned(planned(spec, nvl72(30)))["rack"] == 30


def test_a_wider_rule_inside_the_job_s_own_changes_nothing():
    places = [("b0", "r0"), *[("b1", "r0"), ("b1", "r1")] * 7]
    cluster = inventory(*(host(f"h{at}", block=block, rack=rack) for at, (block, rack) in enumerate(places)))
    parts = [
        component(
            name, workers=workers, gpu=4, segments=[{"size": size, **RACK}], topology={"required": "zone"}
        )
        for name, workers, size in (("a", 6, 3), ("b", 8, 2))
    ]
    assert len(planned(job(*parts, topology={"required": "block"}), cluster).hosts) == 14


@pytest.mark.slow
@pytest.mark.parametrize("fill", [0.97, 1])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_job_that_was_built_to_fit_is_placed_in_any_order_of_the_hosts(feature, fill):
    spec, cluster, known = tight_case(1, feature, 400, fill, even=fill == 1)
    assert is_valid(spec, cluster.levels, known, pool_gpus(spec))
    assert planned(spec, cluster) == plan(spec, replace(cluster, hosts=cluster.hosts[::-1]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "fill"),
    [
        (3012, 0.97),
        (3030, 0.97),
        (3033, 0.9),
        (6024, 0.9),
        (6033, 0.97),
        (7027, 0.9),
        (7048, 0.97),
        (8022, 0.9),
        (8049, 0.9),
        (10014, 0.97),
        (10027, 0.9),
    ],
)
def test_sets_and_spreads_fill_dozens_of_blocks_exactly(seed, fill):
    spec, cluster, _ = tight_case(seed, "all", 5_000, fill, even=seed % 2 == 0)
    assert len(planned(spec, cluster).components) == len(spec.components)


def test_an_item_fits_only_if_three_blocks_change_at_once():
    """Each of the exchanges alone leaves more missing than there was."""
    gains = [(3, -2, 0), (5, -9, -9), (0, 2, -3), (-2, 0, 3)]
    changes = [np.array([(0, 0, 0), each]) for each in gains]
    assert best_exchanges(changes, np.array([1, 0, 0]), np.ones(3, int), Budget(10_000)) == [1, 0, 1, 1]


@pytest.mark.slow
def test_a_piece_that_a_spread_makes_worthless_does_not_hide_a_rack_s_other_patterns(monkeypatch):
    monkeypatch.setattr(packer, "pack_blocks", lambda *_: None)
    spec, cluster, _ = tight_case(3010, "all", 5_000, 0.9)
    assert len(planned(spec, cluster).components) == len(spec.components)


def test_a_job_that_grows_into_the_last_racks_keeps_its_groups():
    before = planned(two_sizes(100), nvl72(100))
    after = planned(two_sizes(250), grid(racks=250, hosts=18), Previous(before))
    assert groups_of(before).items() <= groups_of(after).items()


def test_a_repair_packs_the_broken_groups_into_the_racks_that_are_left():
    before = planned(two_sizes(250), nvl72(250))
    lost = {host.name for host in nvl72(100).hosts}
    old = groups_of(before)
    broken = frozenset(key for key, bundles in old.items() if bundles[0][0] in lost)
    after = groups_of(
        planned(two_sizes(250), without(nvl72(350), *lost), Previous(before, broken, repair=True))
    )
    assert all(after[key] == old[key] for key in old.keys() - broken)


def test_pieces_of_over_half_a_rack_are_counted():
    train = component("train", workers=1_600, gpu=1, segments=[{"size": 40, **RACK}])
    refusal = refused(job(train, engines("rollout", 17, 48)), nvl72(56))
    assert refusal.proved
    assert "in whole lots of 40 GPUs, it needs 57 and the racks hold 56" in refusal.reason


def test_a_job_that_no_count_rules_out_is_proved_too_large_by_its_patterns():
    refusal = refused(job(engines("large", 281, 32), engines("small", 556, 20)), nvl72(279))
    assert refusal.proved
    assert "Smallest change that would fit" in refusal.reason


def test_a_job_that_is_too_large_by_counting_gets_its_remedy_from_one_plan(monkeypatch):
    plans, fits = [], remedies.fits
    monkeypatch.setattr(remedies, "fits", lambda *case: plans.append(case) or fits(*case))
    segments = [{"size": 4, **HOST}, {"size": 64, **RACK}]
    spec = job(component("train", workers=20_480, gpu=1, segments=segments), engines("rollout", 1_920, 16))
    refusal = refused(spec, nvl72(695))
    assert (refusal.proved, len(plans)) == (True, 1)
    assert refusal.reason.endswith("add 1,888 hosts with 4 free GPUs each in 105 new racks.")


def test_the_hosts_to_add_are_those_that_the_best_packing_needs():
    assert "add 18 hosts with 4 free GPUs each in 1 new rack" in refused(two_sizes(100), nvl72(99)).reason


def test_no_host_is_added_to_a_rack_that_is_at_its_cap():
    cluster = without(nvl72(10), *(f"z0-b0-r{rack}-h0" for rack in range(1, 10)))
    spec = job(engines("rollout", 44, 16), topology={"maxHostsPer": {"rack": 16}})
    assert "add 16 hosts with 4 free GPUs each in 1 new rack" in refused(spec, cluster).reason


def test_a_spread_that_lacks_a_block_gets_its_new_hosts_in_one():
    segments = [{"size": 40, **RACK}]
    apart = component("apart", replicas=3, workers=80, gpu=1, segments=segments, spread={"required": "block"})
    refusal = refused(job(apart, engines("rollout", 4, 32)), grid(blocks=2, racks=2, hosts=18))
    assert "add 28 hosts with 4 free GPUs each in 2 new racks, using 1 new block" in refusal.reason


def test_new_racks_get_hosts_with_only_cpus_if_their_gpu_hosts_have_too_few():
    env = component("env", replicas=48, cpu=6, near={"component": "rollout", **RACK})
    racks = [{"block": "b0", "rack": f"r{rack}"} for rack in range(2)]
    cluster = inventory(
        *(host(f"{at['rack']}-h{n}", 4, cpu=1, **at) for at in racks for n in range(4)),
        *(host(f"{at['rack']}-cpu", 0, cpu=96, **at) for at in racks),
    )
    refusal = refused(job(engines("rollout", 3, 16), env), cluster)
    assert "add 4 hosts with 4 free GPUs each and 1 host with 96 free CPUs in 1 new rack" in refusal.reason


def test_a_search_that_gives_up_asks_for_no_host_that_is_not_needed(monkeypatch):
    """With no budget only the greedy search runs, and that would need a fifth more racks."""
    fits = remedies.fits
    monkeypatch.setattr(remedies, "fits", lambda *case: fits(*case[:-1], Budget(0)))
    refusal = plan(two_sizes(40), nvl72(40), budget=Budget(0))
    assert not refusal.proved
    assert "add " not in refusal.reason


def test_more_exclusive_pools_than_domains_are_refused_with_proof():
    pools = [{"name": f"p{index}", "exclusive": "block"} for index in range(9)]
    parts = [component(pool["name"], workers=8, gpu=1, pool=pool["name"]) for pool in pools]
    assert refused(job(*parts, strategy="Manual", pools=pools), grid(blocks=8, racks=16, hosts=18)).proved


def test_a_remedy_on_a_large_full_cluster_asks_for_no_more_than_is_needed():
    refusal = refused(job(engines("large", 200, 40), engines("other", 79, 48)), nvl72(278))
    assert "add 10 hosts with 4 free GPUs each in 1 new rack" in refusal.reason
