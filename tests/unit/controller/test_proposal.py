from dataclasses import replace

import pytest

from rlplacement.api.published import Published
from rlplacement.api.record import Record
from rlplacement.controller.proposal import NoProposal, propose
from rlplacement.controller.targets import Target
from rlplacement.reservation.groups import group_names
from rlplacement.reservation.orders import apply_order
from rlplacement.topology.kuberay import PodShape, WorkerGroup
from rlplacement.topology.ray_start import RayResources
from tests.snapshots import (
    ROLLOUT,
    TRAIN,
    UID,
    cluster,
    groups_of,
    hosts,
    hosts_of,
    live,
    placement,
    reserved,
    snapshot,
    survey_of,
    without,
)


@pytest.fixture(scope="module")
def record():
    """train on a1 and a2, rollout on c1."""
    return reserved(on=hosts("a1 a2 c1"))


def published(record):
    heading = Published(name="job", uid=UID, sequence=1, ready=True, reason="Reserved", observed_generation=1)
    value = apply_order(heading, record.reservation, hosts(), deadline=1)["published"]
    return {**value, "groups": group_names(UID, record.reservation)}


def proposal(seen, purpose, served):
    return propose(seen, purpose, survey_of(seen, served and published(served)))


def test_a_repair_rebuilds_only_the_broken_group(record):
    result = proposal(snapshot(record=record, on=without(hosts(), "a2")), "repair", record)
    assert result.create == {"train-0"}
    assert hosts_of(result.reservation, "train-0") == ["b1", "b2"]
    assert (
        group_names(UID, result.reservation)["rollout-0"] == group_names(UID, record.reservation)["rollout-0"]
    )
    assert (result.reservation.revision, result.fallback.revision) == (2, 1)


def test_a_repair_with_no_room_keeps_what_is_left(record):
    result = proposal(snapshot(record=record, on=hosts("a1 c1")), "repair", record)
    assert result.refusal.message.startswith("the broken groups cannot be replanned: ")
    assert result.in_force.revision == 1


def test_half_of_a_first_plan_is_all_or_nothing(record):
    half = groups_of(record.reservation, hosts())[1:]
    result = proposal(snapshot(record=record, groups=half), "repair", served=None)
    assert (result.create, result.fallback) == ({"train-0", "rollout-0"}, None)
    result = proposal(snapshot(record=record, groups=half, on=hosts("a1 c1")), "repair", served=None)
    assert (type(result), result.in_force) == (NoProposal, None)


def test_a_healthy_group_keeps_its_name_though_its_host_needs_another_pin_now(record):
    groups = groups_of(record.reservation, hosts())
    on = tuple(replace(host, pin=("ray.io/node-id", host.ray.id)) for host in hosts())
    grown = placement(TRAIN, {**ROLLOUT, "replicas": 2}, generation=2)
    result = proposal(snapshot(grown, record=record, on=on, groups=groups), "spec", record)
    assert result.create == {"rollout-1"}
    assert group_names(UID, result.reservation).items() > group_names(UID, record.reservation).items()


def test_a_cordoned_host_keeps_its_group_and_gets_no_new_one(record):
    on = (*hosts("a1 a2"), live("c1", unusable="cordoned"), live("c2", unusable="cordoned"), live("b1"))
    grown = placement(TRAIN, {**ROLLOUT, "replicas": 2}, generation=2)
    result = proposal(snapshot(grown, record=record, on=on), "spec", record)
    assert [hosts_of(result.reservation, f"rollout-{replica}") for replica in (0, 1)] == [["c1"], ["b1"]]


def test_a_lost_record_is_recovered_from_ray(record):
    seen = snapshot(record=Record("cluster-1"), groups=groups_of(record.reservation, hosts()))
    result = proposal(seen, "spec", record)
    assert (result.reservation, result.create) == (record.reservation, set())


@pytest.mark.parametrize(
    ("autoscaling", "most", "hosts_per_replica", "advice"),
    [
        (True, 99, 1, "minReplicas: 7 on"),
        (True, 99, 2, "minReplicas: 4 on"),
        (True, 6, 1, None),
        (False, 99, 1, None),
    ],
)
def test_a_refusal_says_which_min_replicas_would_do(autoscaling, most, hosts_per_replica, advice):
    group = WorkerGroup(
        PodShape("gpu", 4, {}, RayResources(4, 8, 0), hosts_per_replica=hosts_per_replica), 0, most
    )
    seen = snapshot(
        placement(TRAIN, {**ROLLOUT, "replicas": 5}),
        on=hosts("a1 a2 b1 b2"),
        target=Target(cluster(autoscaling=autoscaling, groups=(group,))),
    )
    message = proposal(seen, "spec", None).refusal.message
    assert advice in message if advice else "minReplicas" not in message
