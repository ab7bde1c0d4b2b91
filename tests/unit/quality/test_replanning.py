"""Replans against brute force: what is rebuilt and moved counts before any other cost."""

import random
from dataclasses import replace

import pytest

from rlplacement.planner import plan
from rlplacement.planner.outcome import Previous, Refusal
from tests.clusters import without
from tests.planning.brute_force import best_cost
from tests.planning.cases import fragmented
from tests.planning.cost import assignment_of, cost_of_plan, runs
from tests.planning.verdicts import as_spaced_out, consistent_tiny_cases

pytestmark = pytest.mark.slow


def plans(cases):
    outcomes = ((seed, spec, cluster, plan(spec, cluster)) for seed, spec, cluster in cases)
    return [each for each in outcomes if not isinstance(each[3], Refusal)]


def contents(made):
    """Each group's bundles, and its workers with their places, in terms that hold across plans."""
    groups = {
        group.key: ([bundle._replace(host=made.hosts[bundle.host].name) for bundle in group.bundles], [])
        for group in made.groups
    }
    for each in made.components:
        for worker in each.workers:
            place = each.name, worker.replica, worker.rank, worker.gpus, worker.bundle_index
            groups[made.groups[worker.group].key][1].append(place)
    return groups


def lose_a_host(seed, cluster, made):
    lost = random.Random(seed).choice(made.hosts).name
    broken = {
        key for key, (bundles, _) in contents(made).items() if any(each.host == lost for each in bundles)
    }
    return without(cluster, lost), Previous(made, frozenset(broken), repair=True)


def moved(old_hosts, new_hosts):
    return [old.name != new.name for old, new in zip(old_hosts, new_hosts, strict=False)]


def assert_best(seed, spec, outcome, change, best):
    if best is None:
        assert isinstance(outcome, Refusal), seed
    else:
        assert not isinstance(outcome, Refusal), (seed, outcome)
        assert (change(assignment_of(outcome)), cost_of_plan(spec, outcome)) == best, seed


def test_with_nothing_changed_nothing_moves():
    for seed, spec, cluster, made in plans(consistent_tiny_cases(range(2000, 2120))):
        # Idle hosts have joined, on which a fresh plan might well be better.
        idle = [
            replace(each, name=f"new-{each.name}", node=f"new-{each.name}", gpus=16) for each in cluster.hosts
        ]
        larger = replace(cluster, hosts=(*idle, *cluster.hosts))
        for repair in (False, True):
            assert contents(plan(spec, larger, Previous(made, repair=repair))) == contents(made), seed


def test_a_repair_leaves_healthy_groups_exactly_as_they_are():
    cases = [
        *consistent_tiny_cases(range(3000, 3150)),
        *((seed, *fragmented(seed)) for seed in range(3000, 3020)),
    ]
    kept = 0
    for seed, spec, cluster, made in plans(cases):
        smaller, previous = lose_a_host(seed, cluster, made)
        outcome = plan(spec, smaller, previous)
        # A buffer goes when the trainer leaves its host.
        if isinstance(outcome, Refusal) or any(each.per_host_of for each in spec.components):
            continue
        healthy = {key: group for key, group in contents(made).items() if key not in previous.broken}
        assert {key: contents(outcome).get(key) for key in healthy} == healthy, seed
        kept += len(healthy)
    assert kept > 40


def repair_against_brute_force(seed, spec, cluster, made):
    smaller, previous = lose_a_host(seed, cluster, made)

    def change(assignment):
        old = assignment_of(made)
        gone = [
            made.groups[worker.group].key in previous.broken
            for each in made.components
            for worker, left in zip(each.workers, moved(old[each.name], assignment[each.name]), strict=True)
            if left
        ]
        return gone.count(False), len(gone)

    best = best_cost(as_spaced_out(spec, made) or spec, smaller, change=change)
    possible = best is not None and best[0][0] == 0
    assert_best(seed, spec, plan(spec, smaller, previous), change, best if possible else None)
    return possible


def test_a_repair_moves_the_fewest_ranks():
    cases = [
        case for case in consistent_tiny_cases(range(4000, 4200)) if not case[1].components[-1].per_host_of
    ]
    assert sum(repair_against_brute_force(*case) for case in plans(cases)) > 25


def edit_against_brute_force(seed, spec, cluster):
    """The plan in force is scattered, knows no constraints, and lacks a replica if there are several."""
    loose = {"segments": (), "topology": None, "spread": None, "node_selector": None}
    before = [
        each.model_copy(update=loose | {"replicas": max(1, each.replicas - 1)}) for each in spec.components
    ]
    made = plan(spec.model_copy(update={"components": tuple(before), "max_workers_per_host": 2}), cluster)
    if isinstance(made, Refusal):
        return None

    def change(assignment):
        old = assignment_of(made)
        replicas = [
            run for each in before for run in runs(moved(old[each.name], assignment[each.name]), each.workers)
        ]
        return sum(len(replica) for replica in replicas if any(replica)), sum(map(sum, replicas))

    best = best_cost(spec, cluster, change=change)
    assert_best(seed, spec, plan(spec, cluster, Previous(made)), change, best)
    return best and best[0][0]


@pytest.mark.long
def test_an_edit_rebuilds_the_fewest_ranks():
    rebuilt = [
        edit_against_brute_force(*case) for case in consistent_tiny_cases(range(5000, 5400), plain=True)
    ]
    assert rebuilt.count(0) > 40
    assert sum(map(bool, rebuilt)) > 10
