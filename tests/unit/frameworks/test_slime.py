"""What slime is handed on many cluster shapes, read as its trainers and its `start_engines` read it."""

from argparse import Namespace

import pytest
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlplacement import PlacementError
from rlplacement.client import probes
from rlplacement.frameworks import slime
from rlplacement.importer.needs import as_spec
from rlplacement.importer.slime import needs
from tests.clusters import component, host, inventory, job, racks, without
from tests.without_ray import RACKS, cluster, place_of, reserve

ACTOR = component("actor", workers=16, gpu=1, cpu=1, segments=[{"size": 8, "required": "host"}])


def engines(count, size, **fields):
    on_host = {"segments": [{"size": min(size, 8), "required": "host"}]}
    return component("rollout", replicas=count, workers=size, gpu=1, cpu=1, **on_host | fields)


def arguments(count, size, **changes):
    trainers = {"actor_num_nodes": 2, "actor_num_gpus_per_node": 8, "num_gpus_per_node": 8, "colocate": False}
    rollout = {"rollout_num_gpus": count * size, "rollout_num_gpus_per_engine": size}
    return Namespace(**trainers | rollout | changes)


def places(bundles):
    """The node and GPU of each position, which must be the GPU that slime is told."""
    group, indices, gpu_ids = bundles
    found = [place_of(PlacementGroupSchedulingStrategy(group, indices[at])) for at in range(len(gpu_ids))]
    assert [int(gpu) for _, gpu in found] == [gpu_ids[at] for at in range(len(gpu_ids))]
    return [(node, int(gpu)) for node, gpu in found]


def assert_slime_can_start(found, size):
    for start in range(0, len(found), min(size, 8)):
        node, first = found[start]
        assert found[start : start + min(size, 8)] == [(node, first + step) for step in range(min(size, 8))]
    for start in range(0, len(found), 8):
        assert len({node for node, _ in found[start : start + 8]}) == 1


@pytest.mark.parametrize("shape", RACKS, ids=str)
@pytest.mark.parametrize(("count", "size"), [(12, 1), (10, 2), (6, 4), (3, 8), (2, 16)])
def test_each_engine_has_consecutive_gpus_in_a_group_of_its_own(monkeypatch, shape, count, size):
    spec = job(ACTOR, engines(count, size))
    placement = reserve(monkeypatch, spec, cluster(shape), seed=count, shuffle_bundles=True)
    groups = slime.create_placement_groups(arguments(count, size), placement)

    trainers = places(groups["actor"])
    assert trainers == [(worker.node_id, worker.rank % 8) for worker in placement["actor"]]
    found = places(groups["rollout"])
    assert_slime_can_start(found, size)
    assert {frozenset(found[start : start + size]) for start in range(0, len(found), size)} == {
        frozenset((worker.node_id, int(worker.gpu_ids()[0])) for worker in replica)
        for replica in placement["rollout"].replicas
    }


@pytest.mark.parametrize("shape", RACKS, ids=str)
@pytest.mark.parametrize(("count", "size"), [(8, 2), (3, 4), (1, 16), (6, 4)])
def test_colocated_engines_are_on_the_gpus_of_the_same_trainers(monkeypatch, shape, count, size):
    spec = job(ACTOR, engines(count, size), strategy="Colocate")
    placement = reserve(monkeypatch, spec, cluster(shape), shuffle_bundles=True)
    groups = slime.create_placement_groups(arguments(count, size, colocate=True), placement)
    trainers, found = places(groups["actor"]), places(groups["rollout"])
    assert_slime_can_start(found, size)
    assert trainers[: len(found)] == found[:16]


@pytest.mark.parametrize(
    ("strategy", "colocate", "remedy"),
    [("Disaggregate", True, "set `strategy: Colocate`"), ("Colocate", False, "pass --colocate")],
)
def test_colocate_must_agree_with_the_placement(monkeypatch, strategy, colocate, remedy):
    placement = reserve(monkeypatch, job(ACTOR, engines(4, 4), strategy=strategy), cluster((8,)))
    with pytest.raises(PlacementError, match=remedy):
        slime.create_placement_groups(arguments(4, 4, colocate=colocate), placement)


def test_engines_that_slime_would_give_the_wrong_address_are_refused(monkeypatch):
    hosts, args = racks([8, 8, 4, 4], [8]), arguments(4, 2)
    scattered = job(ACTOR, engines(4, 2, spread={"preferred": "host"}))
    with pytest.raises(PlacementError, match="give the pool of rollout `gpusPerHost: 8`"):
        slime.create_placement_groups(args, reserve(monkeypatch, scattered, hosts))
    packed = job(ACTOR, engines(4, 2), pools=[{"name": "rollout", "gpusPerHost": 8}])
    assert_slime_can_start(
        places(slime.create_placement_groups(args, reserve(monkeypatch, packed, hosts))["rollout"]), 2
    )


def test_an_engine_whose_gpus_have_a_gap_is_refused(monkeypatch):
    placement = reserve(monkeypatch, job(ACTOR, engines(1, 2)), cluster((8,)))
    every_other = lambda bundles: [probes.Devices("", (str(2 * each.bundle_index),)) for each in bundles]  # noqa: E731
    monkeypatch.setattr(probes, "devices", every_other)
    with pytest.raises(PlacementError, match="consecutive GPUs, and Ray gave an engine 0, 2"):
        slime.create_placement_groups(arguments(1, 2), placement)


@pytest.mark.parametrize("shape", [(8,), (3, 3, 2)], ids=str)
@pytest.mark.parametrize(
    ("colocate", "count", "size"), [(False, 6, 2), (False, 3, 1), (True, 10, 2), (False, 2, 16)]
)
def test_what_import_writes_is_accepted_where_other_jobs_hold_gpus(monkeypatch, shape, colocate, count, size):
    args = arguments(count, size, colocate=colocate)
    spec = as_spec(needs(vars(args))).spec
    hosts = inventory(*(host(f"part-{at}", 6, rack="r0") for at in range(3)), *cluster(shape).hosts)
    placement = reserve(monkeypatch, job(*spec.pop("components"), **spec), hosts)
    assert_slime_can_start(places(slime.create_placement_groups(args, placement)["rollout"]), size)


def test_a_restart_in_a_replica_that_is_gone_says_so(monkeypatch):
    hosts = cluster((8,))
    before = reserve(monkeypatch, job(ACTOR, engines(2, 8)), hosts)
    _, _, gpu_ids = slime.create_placement_groups(arguments(2, 8), before)["rollout"]
    after = reserve(monkeypatch, job(ACTOR, engines(1, 8)), without(hosts, before["rollout"][8].host))
    monkeypatch.setattr(slime, "connect", lambda name: after)
    assert gpu_ids[0] == 0
    with pytest.raises(PlacementError, match="replica 1 of rollout, which no longer has its 8 GPUs"):
        gpu_ids[8]
