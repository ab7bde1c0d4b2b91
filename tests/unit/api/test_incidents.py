import pytest

from rlplacement.api.history import Disruption, History, Incident
from rlplacement.api.incidents import failed_nodes, incidents_of, training_share
from rlplacement.api.progress import Interruption, Progress

HOUR = 3600


def history(*interruptions, step=9, **fields):
    progress = Progress(launched_at=0, state="Training", step=step, interruptions=interruptions)
    return History(began=0, counted_at=0, settled_until=0, gpus=8, progress=progress, **fields)


@pytest.mark.parametrize(
    ("cause", "hours", "now", "last_choice_until", "is_avoided"),
    [
        ("NodeLost", [1], 1.9, 2, False),
        ("NodeLost", [1], 2, None, False),
        ("NodeLost", [1, 2], 2.5, 3, False),
        ("NodeLost", [1, 2, 20], 25.9, 26, True),
        ("NodeLost", [1, 2, 20], 26, None, False),
        ("NodeLost", [1, 2, 26], 26.5, 27, False),
        ("PodLost", [1, 2, 3], 3, None, False),
        ("Evacuated", [1, 2, 3], 3, None, False),
    ],
)
def test_a_lost_node_is_the_last_choice_and_then_avoided(cause, hours, now, last_choice_until, is_avoided):
    incidents = [Incident(start=at * HOUR - 60, end=at * HOUR, cause=cause, nodes=("a",)) for at in hours]
    until = {"a": last_choice_until * HOUR} if last_choice_until else {}
    assert failed_nodes(history(incidents=incidents), now * HOUR) == (until, until if is_avoided else {})


def test_a_loss_counts_at_once_and_only_against_the_node_that_is_down():
    lost = Disruption(start=50, cause="NodeLost", nodes=("a", "peer"), dead_nodes=("a",))
    assert failed_nodes(history(disruptions=[lost]), 60).last_choice == {"a": 60 + HOUR}


def test_two_interruptions_since_one_checkpoint_lose_no_time_twice():
    found = history(
        Interruption(start=100, end=150, cause="Crashed"), Interruption(start=100, end=200, cause="Stalled")
    )
    assert [(each.start, each.gpu_seconds_lost) for each in incidents_of(found, 400)] == [
        (100, 400),
        (150, 400),
    ]
    assert training_share(found, 400) == 0.75


@pytest.mark.parametrize(
    ("reported", "seen", "only_spares", "cause"),
    [
        ("Evacuated", "Edited", False, "Edited"),
        ("Crashed", "Evacuated", False, "Evacuated"),
        ("Stalled", "NodeLost", False, "NodeLost"),
        ("Stalled", "Edited", False, "Stalled"),
        ("PodLost", "Evacuated", False, "PodLost"),
        ("PodLost", "NodeLost", True, "NodeLost"),
        ("Evacuated", "PodLost", True, "Evacuated"),
    ],
)
def test_what_the_controller_saw_explains_only_what_it_can(reported, seen, only_spares, cause):
    disruption = Disruption(start=120, end=130, cause=seen, only_spares=only_spares)
    found = history(Interruption(start=100, end=150, cause=reported), disruptions=[disruption])
    assert [each.cause for each in incidents_of(found, 200)] == [cause]


def test_the_steps_lost_by_a_program_that_reports_none_are_unknown():
    found = history(Interruption(start=100, end=150, cause="PodLost"), step=None)
    assert incidents_of(found, 200)[0].steps_lost is None
