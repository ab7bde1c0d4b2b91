"""The planner against exact answers. `make bench ONLY=planner_optimum` runs more seeds."""

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.planner import plan
from tests.planning.brute_force import best_cost
from tests.planning.cases import fragmented, mixed
from tests.planning.oracle import optimum
from tests.planning.tiny import tiny
from tests.planning.verdicts import IMPOSSIBLE, OPTIMAL, REFUSED, WORSE, brute_force_verdict, tally, verdict

pytestmark = pytest.mark.slow


def test_the_oracle_agrees_with_brute_force():
    feasible = 0
    for seed in range(100):
        spec, cluster = tiny(seed, plain=True)
        _, best = best_cost(spec, cluster) or ((), None)
        assert optimum(spec, cluster) == best, seed
        feasible += best is not None
    assert feasible > 50


@pytest.mark.long
def test_on_fragmented_clusters_none_is_refused_and_99_percent_are_optimal():
    def judge(seed):
        spec, cluster = fragmented(seed)
        return verdict(spec, plan(spec, cluster), optimum(spec, cluster))

    counts, short = tally(judge, range(145))
    assert counts[REFUSED] == 0, short
    assert counts[OPTIMAL] >= max(100, 99 * counts[WORSE]), short


def test_several_components_on_mixed_hosts_are_optimal():
    def judge(seed):
        spec, cluster = mixed(seed)
        return verdict(spec, plan(spec, cluster), optimum(spec, cluster))

    counts, short = tally(judge, range(12))
    assert short == {}
    assert counts[OPTIMAL] > 6


def test_every_feature_is_optimal_on_tiny_clusters():
    def judge(seed):
        spec, cluster = tiny(seed)
        try:
            return brute_force_verdict(spec, cluster)
        except InvalidSpec:
            return "contradictory"

    counts, short = tally(judge, range(500))
    assert short == {}
    assert counts[OPTIMAL] > 200
    assert counts[IMPOSSIBLE] > 50
