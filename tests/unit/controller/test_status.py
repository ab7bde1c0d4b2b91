from rlplacement.api.status import condition_of
from rlplacement.controller.status import RESERVED, ReadyCondition, build_status, events_for
from tests.snapshots import cluster, placement, reserved


def status(verdict, *, old=None, now=0, reservation=None, damage=""):
    wanted = placement(status=old or {})
    return build_status(wanted, verdict, cluster=cluster(), reservation=reservation, damage=damage, now=now)


def test_a_conditions_time_changes_only_with_its_status():
    first = status(ReadyCondition("WaitingForWorkers"))
    second = status(ReadyCondition("Reserving"), old=first, now=60)
    third = status(RESERVED, old=second, now=120, reservation=reserved().reservation)
    times = [condition_of(each, "Ready")["lastTransitionTime"][-6:] for each in (first, second, third)]
    assert times == ["00:00Z", "00:00Z", "02:00Z"]
    assert status(RESERVED, old=third, now=999, reservation=reserved().reservation) == third


def test_degraded_is_unknown_while_ray_cannot_be_asked():
    held = reserved().reservation
    found = [status(RESERVED, reservation=held, damage=damage) for damage in ("", "lost a1", None)]
    assert [condition_of(each, "Degraded")["status"] for each in found] == ["False", "True", "Unknown"]


def test_each_new_refusal_is_an_event_and_a_new_count_of_workers_is_not():
    def events(reason):
        return events_for(status(ReadyCondition(reason, "before")), status(ReadyCondition(reason, "after")))

    assert [(event.type, event.message) for event in events("DoesNotFit")] == [("Warning", "after")]
    assert events("WaitingForWorkers") == []
