from dataclasses import replace

import pytest

from rlplacement.api.errors import UnreadableFormat
from rlplacement.controller.decide import (
    AddFinalizer,
    Publish,
    ReleaseGroups,
    RemoveFinalizer,
    Replan,
    UpdateStatus,
    decide,
)
from rlplacement.controller.observed import FailedAttempt, JobFailure
from rlplacement.controller.ray_view import Outage
from rlplacement.controller.status import RESERVED, ReadyCondition
from rlplacement.controller.targets import Target
from rlplacement.topology.ray_state import RayGroup
from tests.snapshots import NOW, TRAIN, cluster, hosts, hosts_of, live, placement, reserved, snapshot, without

UNREACHABLE = ReadyCondition("RayUnreachable", "no answer")
NO_ROOM = ReadyCondition("DoesNotFit", "no room")
NO_CLUSTER = Target(None, ReadyCondition("WaitingForCluster", "gone"))
THEIRS = RayGroup(id="theirs", name="theirs", state="CREATED")


@pytest.fixture(scope="module")
def record():
    return reserved()


def announced(record, **fields):
    """The record once drivers have been told what there is to tell."""
    return decide(snapshot(record=record, **fields)).record


def lacking(record, *keys):
    return without(hosts(), *(hosts_of(record.reservation, key)[0] for key in keys))


def refused(seen, purpose="spec", retry_at=None):
    return {
        purpose: FailedAttempt(
            NO_ROOM,
            seen.placement.generation,
            seen.planning_inputs("spec"),
            seen.resource_holders(),
            retry_at,
        )
    }


def test_the_finalizer_comes_before_anything_else():
    assert decide(snapshot(placement(finalizers=()))) == AddFinalizer()


@pytest.mark.parametrize(("waited", "step"), [(119, Publish), (120, Replan)])
def test_a_first_plan_waits_for_the_workers_until_their_number_has_settled(waited, step):
    assert isinstance(decide(snapshot(target=Target(cluster(desired_workers=6)), now=NOW + waited)), step)


def test_one_more_worker_changes_the_status_but_costs_no_job():
    waiting = {"target": Target(cluster(desired_workers=6))}
    record = announced(None, on=hosts("a1"), **waiting)
    step = decide(snapshot(record=record, on=hosts("a1 a2"), **waiting))
    assert step == UpdateStatus(ReadyCondition("WaitingForWorkers", "2 of 6 workers are up"))


def test_ready_is_reported_only_after_drivers_have_been_told(record):
    step = decide(snapshot(record=record))
    assert (type(step), step.condition) == (Publish, RESERVED)
    assert decide(snapshot(record=step.record)) == UpdateStatus(RESERVED)


def test_drivers_are_told_of_a_group_that_healed_on_another_ray_node(record):
    name = hosts_of(record.reservation, "train-0")[0]
    healed = (*without(hosts(), name), live(name, ray_id="new"))
    step = decide(snapshot(record=announced(record), on=healed))
    assert (type(step), step.condition) == (Publish, RESERVED)


@pytest.mark.parametrize(
    ("train_lost", "rollout_lost", "due"),
    [(119, None, False), (120, None, True), (200, 100, False), (240, 100, True), (130, 120, True)],
)
def test_broken_groups_get_their_grace_period(record, train_lost, rollout_lost, due):
    since = {"train-0": NOW - train_lost} | ({"rollout-0": NOW - rollout_lost} if rollout_lost else {})
    step = decide(snapshot(record=replace(record, broken_since=since), on=lacking(record, *since)))
    assert isinstance(step, Replan if due else Publish)
    assert (step.condition.reason, step.condition.serving) == ("Repairing", False)


def test_replanning_can_be_turned_off():
    wanted = placement(spec={"repair": {"replan": False}})
    record = replace(reserved(wanted), broken_since={"train-0": 0})
    assert isinstance(decide(snapshot(wanted, record=record, on=lacking(record, "train-0"))), Publish)


def test_a_group_that_ray_does_not_hold_gets_no_grace(record):
    step = decide(snapshot(record=record, groups=snapshot(record=record).ray.groups[1:]))
    assert (type(step), step.purpose) == (Replan, "repair")


def test_after_a_head_restart_the_workers_are_awaited_again(record):
    seen = snapshot(record=record, groups=(), on=hosts("a1"), target=Target(cluster(desired_workers=5)))
    assert decide(seen).condition.reason == "WaitingForWorkers"


def test_a_refusal_stands_until_something_could_make_a_difference():
    setbacks = refused(snapshot(groups=[THEIRS]), retry_at=NOW + 60)
    another = replace(THEIRS, id="another")
    for same in ({"groups": [THEIRS]}, {"groups": [THEIRS, another]}):
        assert isinstance(decide(snapshot(failed_attempts=setbacks, **same)), Publish)
    for changed in (
        {"groups": []},
        {"groups": [THEIRS], "on": hosts("a1 a2 b1 b2 c1 c2")},
        {"groups": [THEIRS], "wanted": placement(generation=2)},
        {"groups": [THEIRS], "now": NOW + 60},
    ):
        assert isinstance(decide(snapshot(failed_attempts=setbacks, **changed)), Replan)


@pytest.mark.parametrize(("edit", "reason"), [((TRAIN,), "DoesNotFit"), ((TRAIN, TRAIN), "InvalidSpec")])
def test_a_refused_edit_leaves_the_plan_in_service(record, edit, reason):
    seen = snapshot(placement(*edit, generation=2), record=record)
    step = decide(replace(seen, failed_attempts=refused(seen)))
    assert (step.condition.reason, step.condition.serving) == (reason, True)
    assert step.record.reservation == record.reservation


def test_repairs_go_on_while_an_edit_is_refused(record):
    broken = replace(record, broken_since={"train-0": 0})
    seen = snapshot(placement(TRAIN, generation=2), record=broken, on=lacking(record, "train-0"))
    step = decide(replace(seen, failed_attempts=refused(seen)))
    assert (step.purpose, step.on_success.reason) == ("repair", "DoesNotFit")


@pytest.mark.parametrize(("lasted", "verdict"), [(14, None), (15, UNREACHABLE)])
def test_a_short_outage_changes_no_status(record, lasted, verdict):
    assert decide(
        snapshot(record=record, ray=Outage(UNREACHABLE, NOW - lasted), health=None)
    ) == UpdateStatus(verdict)


def test_a_failed_job_is_not_repeated_at_once():
    assert decide(snapshot(job_failure=JobFailure(UNREACHABLE, NOW + 1))) == UpdateStatus(None)
    assert decide(snapshot(job_failure=JobFailure(UNREACHABLE, NOW + 1, count=2))) == UpdateStatus(
        UNREACHABLE
    )
    assert isinstance(decide(snapshot(job_failure=JobFailure(UNREACHABLE, NOW))), Replan)


def test_the_plan_is_forgotten_with_its_cluster_but_its_numbers_are_not(record):
    step = decide(snapshot(record=record, target=NO_CLUSTER, ray=None, health=None))
    assert (step.record.reservation, step.record.revision, step.record.sequence) == (None, 1, 1)


def test_a_finished_job_gives_up_its_groups(record):
    step = decide(snapshot(record=record, target=Target(cluster(), ReadyCondition("Released", "finished"))))
    assert (type(step), step.record.reservation) == (Publish, None)


def test_a_plan_in_a_later_format_is_left_alone():
    step = decide(snapshot(unreadable=UnreadableFormat("format 2")))
    assert (type(step), step.condition.reason, step.record) == (UpdateStatus, "UnreadablePlan", None)


@pytest.mark.parametrize(
    ("deleted_for", "fields", "step"),
    [
        (0, {}, ReleaseGroups),
        (999, {}, ReleaseGroups),
        (0, {"target": NO_CLUSTER, "ray": None}, RemoveFinalizer),
        (120, {"ray": Outage(UNREACHABLE, 0)}, UpdateStatus),
        (121, {"ray": Outage(UNREACHABLE, 0)}, RemoveFinalizer),
        (121, {"job_failure": JobFailure(UNREACHABLE, NOW + 9)}, RemoveFinalizer),
    ],
)
def test_deletion_never_wedges(record, deleted_for, fields, step):
    assert isinstance(decide(snapshot(placement(deleted=NOW - deleted_for), record=record, **fields)), step)


def test_a_placement_that_never_acted_does_not_wait_for_ray():
    assert decide(snapshot(placement(deleted=NOW), ray=Outage(UNREACHABLE, NOW))) == RemoveFinalizer()
