import random

from rlplacement.planner.checker import violations
from tests.planning.brute_force import assignment_from, is_valid, same_host_sets, valid_peers
from tests.planning.drawing import plan_from
from tests.planning.ranges import pool_gpus
from tests.planning.tiny import tiny


def test_the_checker_and_brute_force_agree_on_random_assignments():
    verdicts = []
    for seed in range(300):
        spec, cluster = tiny(seed)
        draw, sets = random.Random(seed), same_host_sets(spec)
        for _ in range(8):
            hosts = draw.sample(cluster.hosts, draw.randint(1, len(cluster.hosts)))
            assignment = assignment_from(spec, sets, draw.choices(hosts, k=len(sets)))
            valid = is_valid(spec, cluster.levels, assignment, pool_gpus(spec))
            valid = valid and bool(valid_peers(spec, cluster.levels, assignment))
            found = violations(spec, cluster, plan_from(spec, cluster.levels, assignment))
            assert valid == (not found), (seed, found)
            verdicts.append(valid)
    assert min(verdicts.count(True), verdicts.count(False)) > 300
