"""What holds for every plan, optimal or not."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import pytest

from rlplacement.planner import plan
from rlplacement.planner.outcome import Refusal
from tests.clusters import component, grid, job
from tests.paths import ROOT
from tests.planning.cases import fragmented
from tests.planning.cost import assignment_of, cost_of_plan, near_domain, packings, runs
from tests.planning.verdicts import consistent_tiny_cases

pytestmark = pytest.mark.slow

CASES = [
    *consistent_tiny_cases(range(1000, 1120)),
    *((seed, *fragmented(seed)) for seed in range(1000, 1020)),
]


@pytest.fixture(scope="module")
def outcomes():
    return [(seed, spec, cluster, plan(spec, cluster)) for seed, spec, cluster in CASES]


@pytest.fixture(scope="module")
def plans(outcomes):
    return [each for each in outcomes if not isinstance(each[3], Refusal)]


def test_the_order_of_the_hosts_does_not_matter(outcomes):
    for seed, spec, cluster, outcome in outcomes:
        shuffled = tuple(random.Random(seed).sample(cluster.hosts, len(cluster.hosts)))
        assert plan(spec, replace(cluster, hosts=shuffled)) == outcome, seed


def test_another_process_makes_the_same_plans():
    script = (
        "from rlplacement.planner import plan\n"
        "from tests.planning.verdicts import consistent_tiny_cases\n"
        "print([plan(spec, cluster) for _, spec, cluster in consistent_tiny_cases(range(60))])"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=ROOT,
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in "12"
    )
    assert first == second
    assert b"PlannedWorker" in first


def test_broken_preferences_are_reported(plans):
    for seed, spec, _, made in plans:
        assert bool(made.broken_preferences) == bool(cost_of_plan(spec, made).broken_preferences), seed


def test_ranks_follow_the_tree(plans):
    """A replica that leaves a domain never comes back to it, unless a constraint cuts across the tree."""
    checked = 0
    for seed, spec, cluster, made in plans:
        if spec.strategy != "Disaggregate" or spec.env_strategy != "Default" or spec.pools:
            continue
        if any(each.near or each.resources.gpu % 1 for each in spec.components):
            continue
        for each in spec.components:
            if any(size < each.workers and constraint.preferred for constraint, size in packings(each)):
                continue
            for replica in runs(assignment_of(made)[each.name], each.workers):
                for level in (*cluster.levels, "host"):
                    visits = [
                        key
                        for key, _ in groupby(near_domain(cluster.levels, host, level) for host in replica)
                    ]
                    assert len(visits) == len(set(visits)), (seed, each.name, level)
                checked += len(replica) > 2
    assert checked > 20


def test_the_tightest_fit_keeps_large_free_domains_whole():
    draw = random.Random(0)
    for _ in range(30):
        cluster = grid(racks=6, gpus=8)
        cluster = replace(
            cluster, hosts=tuple(replace(host, gpus=draw.randint(3, 8)) for host in cluster.hosts)
        )
        workers = draw.randint(1, max(host.gpus for host in cluster.hosts))
        [chosen] = plan(job(component("train", workers=workers, gpu=1)), cluster).hosts
        free = {host.name: host.gpus for host in cluster.hosts}
        assert free[chosen.name] == min(gpus for gpus in free.values() if gpus >= workers)
