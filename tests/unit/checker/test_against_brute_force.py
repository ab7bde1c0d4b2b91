import random

from rlplacement.planner.checker import violations
from tests.planning.brute_force import is_valid, placement_from, tied_workers, valid_peers
from tests.planning.drawing import plan_from
from tests.planning.ranges import pool_gpus
from tests.planning.tiny import tiny


def test_the_checker_and_brute_force_agree_on_random_placements():
    verdicts = []
    for seed in range(300):
        spec, cluster = tiny(seed)
        draw, tied = random.Random(seed), tied_workers(spec)
        for _ in range(8):
            hosts = draw.sample(cluster.hosts, draw.randint(1, len(cluster.hosts)))
            placement = placement_from(spec, tied, draw.choices(hosts, k=len(tied)))
            valid = is_valid(spec, cluster.levels, placement, pool_gpus(spec))
            valid = valid and bool(valid_peers(spec, cluster.levels, placement))
            found = violations(spec, cluster, plan_from(spec, cluster.levels, placement))
            assert valid == (not found), (seed, found)
            verdicts.append(valid)
    assert min(verdicts.count(True), verdicts.count(False)) > 300
