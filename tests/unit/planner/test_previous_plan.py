"""Replanning after a loss or an edit."""

from dataclasses import replace

import pytest

from rlplacement.planner import Previous
from rlplacement.topology.levels import DEFAULT_LEVELS, domains_of
from tests.clusters import component, grid, host, inventory, job, racks, without
from tests.unit.planner.reading import HOST, RACK, groups_of, hosts_of, part, planned, refused, sketch

SEGMENTS = [{"size": 4, **HOST}, {"size": 8, **RACK}]


def repair(before, *lost):
    """Breaks the groups that have a bundle on a lost host."""
    broken = {key for key, bundles in groups_of(before).items() if any(each[0] in lost for each in bundles)}
    return Previous(before, frozenset(broken), repair=True)


def rollout(replicas, **fields):
    return component("rollout", replicas=replicas, **{"workers": 2, "gpu": 1, "topology": HOST, **fields})


def test_a_better_place_does_not_move_a_running_job():
    spec = job(component("train", workers=4, gpu=1))
    before = planned(spec, racks([2], [2]))
    after = planned(spec, racks([2], [2], [4]), Previous(before))
    assert groups_of(after) == groups_of(before)


def test_a_spare_in_the_rack_takes_only_the_lost_ranks():
    spec = job(component("train", workers=16, gpu=1, segments=SEGMENTS))
    before = planned(spec, racks([4, 4], [4, 4]))
    after = planned(spec, without(racks([4, 4, 4], [4, 4], [8]), "r0-h0"), repair(before, "r0-h0"))
    assert sketch(after) == {"train": "r0-h2*4 r0-h1*4 r1-h0*4 r1-h1*4"}


def test_a_repair_keeps_the_order_of_the_hosts_that_stay_however_they_are_listed():
    spec, cluster = job(component("train", workers=16, gpu=1, segments=SEGMENTS)), racks([4, 4, 4], [4, 4])
    before = planned(spec, without(cluster, "r0-h0"))
    left = without(cluster, "r0-h1")
    after = planned(spec, left, repair(before, "r0-h1"))
    assert [each.name for each in after.hosts] == ["r0-h2", "r0-h0", "r1-h0", "r1-h1"]
    assert planned(spec, replace(left, hosts=left.hosts[::-1]), repair(before, "r0-h1")) == after


def test_with_no_spare_only_that_segment_moves():
    spec = job(
        component("train", workers=16, gpu=1, segments=SEGMENTS), component("buffer", perHostOf="train")
    )
    before = planned(spec, racks([4, 4], [4, 4]))
    after = planned(spec, without(racks([4, 4], [4, 4], [4, 4]), "r0-h0"), repair(before, "r0-h0"))
    assert sketch(after) == {
        "train": "r2-h0*4 r2-h1*4 r1-h0*4 r1-h1*4",
        "buffer": "r2-h0 | r2-h1 | r1-h0 | r1-h1",
    }


@pytest.mark.parametrize("layout", ["PerReplica", "PerHost"])
def test_a_repair_leaves_healthy_groups_exactly_as_they_are(layout):
    spec = job(rollout(3), layout=layout)
    before = planned(spec, racks([2, 2, 2]))
    previous = repair(before, "r0-h0")
    # The lost replica has to join a healthy one on its host, whose GPUs keep their numbers.
    after = groups_of(planned(spec, without(racks([2, 4, 2]), "r0-h0"), previous))
    [key] = previous.broken
    assert after == groups_of(before) | {key: [("r0-h1", (2,), 0, 0, ()), ("r0-h1", (3,), 0, 0, ())]}


def test_a_repair_refuses_what_an_edit_may_do():
    # Only by moving the rollout to c could the trainer have a whole host.
    spec = job(component("train", workers=4, gpu=1, topology=HOST), rollout(1))
    before = planned(spec, inventory(host("a", 4), host("b", 2)))
    cluster = inventory(host("b", 4), host("c", 2))
    refusal = refused(spec, cluster, repair(before, "a"))
    assert refusal.proved
    assert refusal.reason.startswith(
        "train-0 cannot be rebuilt while the healthy groups stay in place: "
        "train needs 1 host with 4 free GPUs; the best have 2 and 2."
    )
    after = planned(spec, cluster, Previous(before, frozenset({"train-0"})))
    assert sketch(after) == {"train": "b*4", "rollout": "c*2"}


def test_a_repair_refuses_to_move_a_group_that_is_not_broken():
    spec = job(rollout(2))
    before = planned(spec, racks([2, 2]))
    refusal = refused(spec, without(racks([2, 2, 2]), "r0-h0"), Previous(before, repair=True))
    assert "the healthy group rollout-0 cannot stay" in refusal.reason


@pytest.mark.parametrize("replicas", [1, 3, 6])
def test_growing_or_shrinking_keeps_the_other_replicas(replicas):
    def spec(count):
        return job(rollout(count), component("judge", gpu=1))

    cluster = racks([4, 4], [4, 4])
    before = planned(spec(4), cluster)
    after = groups_of(planned(spec(replicas), cluster, Previous(before)))
    kept = [*(f"rollout-{index}" for index in range(min(4, replicas))), "judge-0"]
    assert {key: after[key] for key in kept} == {key: groups_of(before)[key] for key in kept}
    assert len(after) == replicas + 1


def test_growing_keeps_the_peers_of_near_workers():
    def spec(envs):
        return job(
            rollout(2, workers=1), component("env", replicas=envs, near={"component": "rollout", **HOST})
        )

    before = planned(spec(4), racks([1, 1]))
    after = planned(spec(6), racks([1, 1]), Previous(before))
    assert [worker.peers[0] for worker in part(after, "env").workers] == [0, 0, 1, 1, 0, 1]


def test_an_edit_rebuilds_the_fewest_healthy_ranks():
    def spec(*more):
        return job(component("train", workers=3, gpu=1, topology=HOST), rollout(1, workers=1), *more)

    before = planned(spec(), inventory(host("a", 3), host("b", 1)))
    cluster = inventory(host("a", 4), host("b", 4), host("c", 3))
    after = planned(spec(component("judge", gpu=4)), cluster, Previous(before))
    assert (hosts_of(after, "train"), hosts_of(after, "judge")) == (["a"] * 3, ["b"])


def test_a_large_job_loses_a_rack():
    spec = job(
        component("train", workers=2048, gpu=1, segments=[{"size": 4, **HOST}, {"size": 64, **RACK}]),
        rollout(192, workers=16, topology=RACK),
    )
    cluster = grid(blocks=6, racks=14, hosts=16)
    before = planned(spec, cluster)
    rack = hosts_of(before, "train")[0].rpartition("-")[0]
    lost = [each.name for each in cluster.hosts if each.name.startswith(f"{rack}-")]
    after = planned(spec, without(cluster, *lost), repair(before, *lost))
    for name, moved in (("train", 64), ("rollout", 0)):
        assert (
            sum(old != new for old, new in zip(hosts_of(before, name), hosts_of(after, name), strict=True))
            == moved
        )


@pytest.mark.parametrize(
    "names", [["r2-n10", "r10-n1"], ["n007", "n10"], ["a-long-name-1", "b2"], ["n9", "n10"], ["n08", "n09"]]
)
def test_ranks_follow_the_numbers_in_names_and_a_plan_in_another_order_stays(names):
    spec = job(component("train", workers=2, gpu=4))
    cluster = inventory(*map(host, reversed(names)))
    made = planned(spec, cluster)
    assert hosts_of(made, "train") == names
    older = replace(made, hosts=made.hosts[::-1])
    assert groups_of(planned(spec, cluster, Previous(older, repair=True))) == groups_of(older)


def on_fabrics(*names, known=True, superpods=None):
    """A name's first letter is its fabric. Unless that is `known`, like-numbered superpods are one block."""
    hosts = []
    for name in names:
        superpod = {"backend.coreweave.cloud/superpod": (superpods or {}).get(name, "1")}
        labels = superpod | {"backend.coreweave.cloud/fabric": name[0]}
        domains = domains_of(labels if known else superpod, DEFAULT_LEVELS)
        hosts.append(replace(host(name), labels=labels, domains=domains))
    return inventory(*hosts)


@pytest.mark.parametrize("lost", ["a1", "b2"])
@pytest.mark.parametrize("whole_job", [False, True])
def test_a_plan_that_took_two_fabrics_for_one_block_heals(lost, whole_job):
    block = {"topology": {"required": "block"}}
    spec = job(
        component("train", workers=3, gpu=4, **block), rollout(1, workers=4), **block if whole_job else {}
    )
    before = planned(spec, on_fabrics("a1", "a2", "b1", "b2", known=False))
    cluster = without(on_fabrics("a1", "a2", "b1", "b2", "b3"), lost)
    after = planned(spec, cluster, repair(before, lost))
    assert groups_of(after) == {
        key: [("b3" if name == lost else name, *rest) for name, *rest in bundles]
        for key, bundles in groups_of(before).items()
    }
    assert {each.domains for each in after.hosts} == {before.hosts[0].domains}


def test_a_node_that_moved_to_another_superpod_of_its_fabric_is_in_another_block():
    spec = job(component("train", workers=2, gpu=4, topology={"required": "block"}))
    before = planned(spec, on_fabrics("a1", "a2"))
    refused(spec, on_fabrics("a1", "a2", superpods={"a2": "2"}), repair(before, "a2"))


def test_a_job_leaves_ray_default_for_a_spec_with_surplus():
    before = planned(job(rollout(3), strategy="RayDefault"), racks([2, 2, 2]))
    after = planned(job(rollout(3, minReplicas=1)), racks([2, 2]), Previous(before))
    assert len(after.groups) == 2


def test_a_repair_lists_each_host_where_it_is_today():
    spec, cluster = job(rollout(3, workers=4)), racks([4, 4, 4], [4])
    before = planned(spec, cluster)
    stays, renamed, moved, spare = cluster.hosts
    today = inventory(stays, replace(renamed, node="other"), replace(moved, domains=spare.domains))
    after = planned(spec, today, repair(before, renamed.name, moved.name))
    assert list(after.hosts) == [(each.name, each.node, each.domains) for each in today.hosts]


def test_a_cordoned_host_keeps_its_group_and_takes_no_other():
    spec = job(rollout(2))
    before = planned(spec, racks([2], [2]))
    cordoned = replace(host("r0-h0", 4), takes_new_groups=False)
    after = planned(spec, inventory(cordoned, host("new", 2, rack="r2")), repair(before, "r1-h0"))
    assert sketch(after) == {"rollout": "r0-h0*2 | new*2"}
