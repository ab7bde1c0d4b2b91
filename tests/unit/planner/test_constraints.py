"""Each constraint, and each step of the cost order, on a cluster small enough to check by eye.

In `racks([4, 2], [8])` each list is a rack, and each number the free GPUs of a host:

    r0: h0 ####  h1 ##
    r1: h0 ########
"""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.clusters import GIB, component, grid, host, inventory, job, racks
from tests.unit.planner.reading import HOST, RACK, hosts_of, part, planned, refused, sketch


def train(workers, **fields):
    return component("train", workers=workers, **{"gpu": 1, **fields})


def rollout(replicas, workers, **fields):
    return component("rollout", replicas=replicas, workers=workers, **{"gpu": 1, **fields})


CASES = {
    "fewer racks beat fewer hosts": (
        racks([2, 2, 2, 2], [4], [4]),
        job(train(8)),
        {"train": "r0-h0*2 r0-h1*2 r0-h2*2 r0-h3*2"},
    ),
    "fewer hosts beat a tighter rack": (
        racks([2, 2, 2, 2], [4, 4, 4]),
        job(train(8)),
        {"train": "r1-h0*4 r1-h1*4"},
    ),
    "the tightest rack": (racks([4, 4, 4], [4, 4], [4] * 4), job(train(8)), {"train": "r1-h0*4 r1-h1*4"}),
    "the tightest host": (racks([8, 3, 2, 4]), job(train(3)), {"train": "r0-h1*3"}),
    "a segment leaves odd GPUs alone": (
        racks([3, 3, 3], [2, 2, 2, 1]),
        job(train(6, segments=[{"size": 2, **HOST}])),
        {"train": "r1-h0*2 r1-h1*2 r1-h2*2"},
    ),
    "nested segments": (
        racks([4, 2, 1], [3, 1], [2, 2]),
        job(train(8, segments=[{"size": 2, **HOST}, {"size": 4, **RACK}])),
        {"train": "r0-h0*4 r2-h0*2 r2-h1*2"},
    ),
    "a preferred segment outweighs a rack": (
        racks([3, 3, 2], [4], [4]),
        job(train(8, segments=[{"size": 4, "preferred": "host"}])),
        {"train": "r1-h0*4 r2-h0*4"},
    ),
    "the required level is the fallback": (
        racks([3, 1], [3], [3]),
        job(train(4, topology={"preferred": "host", **RACK})),
        {"train": "r0-h0*3 r0-h1"},
    ),
    # Giving the trainer its tightest rack would leave no room for the second replica.
    "one component looks ahead to the next": (
        racks([3, 3], [7]),
        job(train(4, topology=RACK), rollout(3, 3, topology=HOST)),
        {"train": "r1-h0*4", "rollout": "r0-h0*3 | r0-h1*3 | r1-h0*3"},
    ),
    "a required spread": (
        racks([8, 8], [2], [1]),
        job(rollout(2, 2, topology=RACK, spread=RACK)),
        {"rollout": "r0-h0*2 | r1-h0*2"},
    ),
    "a preferred spread is even": (
        racks([8], [8]),
        job(rollout(4, 1, spread={"preferred": "rack"})),
        {"rollout": "r0-h0 | r0-h0 | r1-h0 | r1-h0"},
    ),
    "near, shared out evenly": (
        racks([1, 1]),
        job(rollout(2, 1), component("env", replicas=4, cpu=1, near={"component": "rollout", **HOST})),
        {"rollout": "r0-h0 | r0-h1", "env": "r0-h0 | r0-h0 | r0-h1 | r0-h1"},
    ),
    "near makes its peer leave room": (
        racks([2, 2], cpu=4),
        job(
            rollout(1, 2),
            component("env", replicas=2, cpu=3, near={"component": "rollout", "preferred": "host"}),
        ),
        {"rollout": "r0-h0 r0-h1", "env": "r0-h0 | r0-h1"},
    ),
    "perHostOf needs room on each host": (
        inventory(host("a", memory=8 * GIB), host("b"), host("c")),
        job(train(8), component("buffer", perHostOf="train", memory="64Gi")),
        {"train": "b*4 c*4", "buffer": "b | c"},
    ),
    "a selector": (
        inventory(host("a"), host("b", labels={"gpu": "new"})),
        job(train(4), rollout(1, 4, nodeSelector={"matchLabels": {"gpu": "new"}})),
        {"train": "a*4", "rollout": "b*4"},
    ),
    "maxHostsPer": (
        racks([4, 4, 4], [4]),
        job(train(12), topology={"maxHostsPer": {"rack": 2}}),
        {"train": "r0-h0*4 r0-h1*4 r1-h0*4"},
    ),
    "maxWorkersPerHost": (racks([8, 8]), job(train(4), maxWorkersPerHost=2), {"train": "r0-h0*2 r0-h1*2"}),
    "the head runs nothing": (inventory(host("a", head=True), host("b", 8)), job(train(4)), {"train": "b*4"}),
    "useHead": (inventory(host("a", head=True), host("b", 8)), job(train(4), useHead=True), {"train": "a*4"}),
    "CPUs bind before GPUs": (racks([8, 8], cpu=8), job(train(4, cpu=4)), {"train": "r0-h0*2 r0-h1*2"}),
    "a custom resource": (
        inventory(host("a"), host("b", custom={"license": 2})),
        job(component("sim", workers=2, custom={"license": 1})),
        {"sim": "b*2"},
    ),
    "one rack name in two blocks is two racks": (
        inventory(host("a", block="b0"), host("b", block="b1"), host("c", rack="r1"), host("d", rack="r1")),
        job(train(8, topology=RACK)),
        {"train": "c*4 d*4"},
    ),
    "a rack with no block label is still a rack": (
        inventory(host("a", block=None), host("b", block=None)),
        job(train(8, topology={"required": "block"})),
        {"train": "a*4 b*4"},
    ),
    "twin hosts are not apart": (
        inventory(host("a", node="n"), host("b", node="n"), host("c", 8)),
        job(rollout(2, 4, spread=HOST)),
        {"rollout": "a*4 | c*4"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_best_plan(name):
    cluster, spec, expected = CASES[name]
    assert sketch(planned(spec, cluster)) == expected


@pytest.mark.parametrize("name", CASES)
def test_the_order_of_hosts_changes_nothing(name):
    cluster, spec, _ = CASES[name]
    shuffled = random.Random(name).sample(cluster.hosts, len(cluster.hosts))
    assert planned(spec, replace(cluster, hosts=tuple(shuffled))) == planned(spec, cluster)


def test_unlabelled_hosts_are_not_close():
    cluster = inventory(host("a", rack=None), host("b", rack=None))
    assert refused(job(train(8, topology=RACK)), cluster).proved
    assert sketch(planned(job(train(4, topology=RACK)), cluster)) == {"train": "a*4"}


def test_unlabelled_hosts_are_not_far():
    cluster = inventory(host("a"), host("b", rack=None))
    assert (
        "1 with no rack label for the spread of rollout"
        in refused(job(rollout(2, 1, spread=RACK)), cluster).reason
    )


def test_the_job_prefers_one_zone_unless_a_spread_names_it():
    # Two replicas would each have a host to themselves if the job took both zones.
    cluster = inventory(host("a", 4), host("b", 2), host("c", 2), host("d", 4, zone="z1"))
    assert set(hosts_of(planned(job(rollout(2, 4)), cluster), "rollout")) == {"a", "b", "c"}
    assert sketch(planned(job(rollout(2, 4), topology={}), cluster)) == {"rollout": "a*4 | d*4"}
    spread = planned(job(rollout(2, 4, spread={"preferred": "zone"})), cluster)
    assert (sketch(spread), spread.broken_preferences) == ({"rollout": "a*4 | d*4"}, ())


def test_whole_segments_come_before_the_order_of_the_tree():
    made = planned(job(train(16, segments=[{"size": 4, "preferred": "host"}])), racks([5, 5, 6]))
    assert made.broken_preferences == ("train: 1 of 4 segments of 4 span more than one host",)
    assert made.optimal


def test_a_required_segment_holds_when_its_preferred_level_cannot():
    spec = job(train(8, segments=[{"size": 2, "preferred": "host", **RACK}]))
    made = planned(spec, racks([3, 1, 1], [3, 1]))
    assert Counter(name[:2] for name in hosts_of(made, "train")) == {"r0": 4, "r1": 4}
    assert made.broken_preferences == ("train: 2 of 4 segments of 2 span more than one host",)


def test_peers():
    spec = job(
        train(4),
        component("buffer", perHostOf="train"),
        component("env", replicas=6, near={"component": "train", "preferred": "host"}),
    )
    made = planned(spec, racks([2, 2]))
    assert [worker.peers for worker in part(made, "buffer").workers] == [(0, 1), (2, 3)]
    assert [worker.peers for worker in part(made, "env").workers] == [(0,), (0,), (1,), (2,), (2,), (3,)]


def test_a_large_job_on_whole_racks_meets_its_bounds():
    spec = job(
        train(1024, segments=[{"size": 4, **HOST}, {"size": 64, **RACK}]), rollout(64, 16, topology=RACK)
    )
    made = planned(spec, grid(blocks=5, racks=8, hosts=16))
    assert made.optimal
    assert made.fewest_domains == {"zone": 1, "block": 4, "rack": 32, "host": 512}
    assert len(made.hosts) == 512


@pytest.mark.parametrize("envs", [0, 1000])
def test_many_replicas_on_a_large_cluster_with_no_labels(envs):
    near = [component("env", replicas=envs, near={"component": "rollout", **HOST})] if envs else []
    cluster = inventory(*(host(f"h{index:03}", zone=None, block=None, rack=None) for index in range(400)))
    assert len(planned(job(rollout(96, 16), *near), cluster).hosts) == 384


def test_replicas_with_uneven_near_workers_still_take_whole_hosts():
    spec = job(
        rollout(100, 8, topology=RACK), component("env", replicas=1000, near={"component": "rollout", **HOST})
    )
    assert len(planned(spec, racks(*[[4, 2, 4, 2, 4, 3, 4, 1]] * 60)).hosts) == 200


def test_hosts_that_share_a_broken_segment_are_neighbours():
    made = planned(job(train(16, segments=[{"size": 4, "preferred": "host"}])), racks([6, 4, 6]))
    assert sketch(made) == {"train": "r0-h0*6 r0-h2*6 r0-h1*4"}
