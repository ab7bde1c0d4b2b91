"""The launcher's policy, on a clock that the test moves."""

import pytest

from rlplacement.api.progress import MAX_INTERRUPTIONS, MAX_NODES, Progress
from rlplacement.launcher.record import Incident, JobRecord

MINUTE, HOUR = 60, 3600


class Job:
    def __init__(self, stall_seconds=None):
        self.now = 1000.0
        self.record = JobRecord(self.now, stall_seconds)

    def send(self, *message, after=0, sender="driver"):
        self.now += after
        self.record.receive(self.now, sender, list(message))

    def train(self, steps, *, seconds=10, save_at=()):
        for step in steps:
            self.send("asked", False, after=seconds)
            self.send("step", step, step in save_at)

    def restart(self, cause, *, after=0, down=0, nodes=()):
        self.record.interrupt(self.now + after, Incident(cause, "", nodes))
        self.now += after + down
        self.record.start(self.now)

    def has_limit(self, seconds):
        return not self.record.stall(self.now + seconds - 1) and self.record.stall(self.now + seconds + 1)

    @property
    def progress(self):
        return Progress.model_validate_json(self.record.progress("Training").model_dump_json())


@pytest.mark.parametrize("stall_seconds", [None, 5])
def test_a_program_that_reports_nothing_is_never_stalled(stall_seconds):
    job = Job(stall_seconds)
    job.restart("NodeLost")
    assert not job.record.stall(job.now + 1000 * HOUR)


@pytest.mark.parametrize(
    ("step", "flag", "limit"), [(10, None, 10 * MINUTE), (10 * MINUTE, None, 50 * MINUTE), (10, 30, 30)]
)
def test_the_limit_follows_the_steps_unless_it_is_given(step, flag, limit):
    job = Job(flag)
    job.train(range(3), seconds=step)
    assert job.has_limit(limit)


@pytest.mark.parametrize("flag", [None, 30])
def test_a_loop_that_reports_no_step_is_stalled_only_in_what_it_marks_or_if_it_stays_idle(flag):
    job = Job(flag)
    job.send("begin", "start")
    assert job.has_limit(HOUR)
    job.send("end", "start", after=10)
    assert job.has_limit(HOUR)
    assert job.record.stall(job.now + 1000 * HOUR).unless_computing
    samples = [False] * 9 + [True] + [False] * 10
    assert [job.record.is_idle(is_computing=each) for each in samples] == [False] * 19 + [True]


def test_the_second_step_may_be_as_slow_as_the_start():
    job = Job()
    job.train([0], seconds=HOUR)
    assert job.has_limit(5 * HOUR)
    assert job.progress.seconds_to_stop > HOUR


@pytest.mark.parametrize("flag", [None, 30])
@pytest.mark.parametrize("slow", ["start", "validation", "save", "unmarked save", "save to stop"])
def test_slow_phases_get_an_hour_the_first_time(slow, flag):
    job = Job(flag)
    job.train(range(3))
    if slow == "start":
        job.restart("PodLost")
    elif slow in ("validation", "save"):
        job.send("begin", slow)
    else:
        job.send("asked", slow == "save to stop", after=10)
    assert job.has_limit(HOUR)


def test_a_long_validation_raises_only_its_own_limit():
    job = Job()
    job.train(range(3))
    job.send("begin", "validation")
    job.send("end", "validation", after=50 * MINUTE)
    job.train([3])
    assert job.has_limit(10 * MINUTE)
    job.send("begin", "validation")
    assert job.has_limit(250 * MINUTE)


def test_an_activity_ends_with_the_process_that_began_it():
    job = Job(30)
    job.train(range(3))
    for sender in ("rank 0", "rank 1"):
        job.send("begin", "save", sender=sender)
    job.send("closed", sender="rank 0")
    assert job.has_limit(HOUR)
    job.send("closed", sender="rank 1")
    assert job.has_limit(30)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_slow_save_is_no_hang_even_if_every_step_so_far_has_saved(steps):
    job = Job(30)
    for step in range(steps):
        job.send("asked", False, after=1)
        job.send("step", step, True, after=20)
    assert job.has_limit(30)
    job.send("asked", False, after=1)
    assert job.has_limit(HOUR)


@pytest.mark.parametrize(("start", "limit"), [(10, 5 * MINUTE), (20 * MINUTE, 200 * MINUTE)])
def test_a_given_limit_shortens_the_wait_for_a_job_that_hangs_again_as_it_resumes(start, limit):
    job = Job(30)
    job.train([0], seconds=start, save_at=[0])
    job.restart("Stalled")
    assert job.has_limit(limit)


@pytest.mark.parametrize("saved", [False, True])
def test_a_program_that_asks_before_it_trains_is_not_taken_to_be_saving(saved):
    job = Job(30)
    for step in range(3):
        job.send("asked", False)
        job.send("step", step, saved, after=10)
    job.send("asked", False)
    assert job.has_limit(30)


def test_only_a_program_that_marks_nothing_may_be_in_an_unmarked_validation():
    job = Job()
    job.train(range(3))
    assert job.record.stall(job.now + 20 * MINUTE).unless_computing
    assert not job.record.stall(job.now + 2 * HOUR).unless_computing
    job.send("begin", "save")
    job.send("end", "save")
    assert not job.record.stall(job.now + 20 * MINUTE).unless_computing


def test_the_default_limit_doubles_until_the_job_gets_further():
    job = Job()
    job.train(range(3))
    job.restart("Stalled")
    job.train(range(3))
    assert job.has_limit(20 * MINUTE)
    job.train([3])
    assert job.has_limit(10 * MINUTE)


def test_only_the_programs_own_failures_count_and_only_new_ground_refills():
    job = Job()
    job.train(range(8), save_at=[4])
    for cause in ("NodeLost", "PodLost", "Evacuated", "Edited", "Crashed", "Stalled"):
        job.restart(cause)
        job.train(range(5, 8))
    assert job.record.failures == 2
    job.train([8])
    assert job.record.failures == 0
    job.restart("Crashed")
    job.train([5, 6], save_at=[6])
    assert job.record.failures == 0


@pytest.mark.parametrize("cause", ["PodLost", "NodeLost"])
@pytest.mark.parametrize("steps", [range(5, 8), ()], ids=["at one step", "before any report"])
@pytest.mark.parametrize(("max_restarts", "last_loss"), [(0, 10), (3, 10), (20, 21)])
def test_a_job_that_always_takes_its_host_down_is_given_up(cause, steps, max_restarts, last_loss):
    job = Job()
    for _ in range(last_loss):
        assert not job.record.reason_to_give_up(max_restarts)
        job.train(steps)
        job.restart(cause, after=10 * MINUTE)
    assert f"lost a host {last_loss} times" in job.record.reason_to_give_up(max_restarts)


@pytest.mark.parametrize(
    ("cause", "reports", "seconds"),
    [("PodLost", True, 1), ("NodeLost", False, 2 * HOUR), ("Evacuated", False, 1)],
)
def test_moves_and_losses_with_progress_between_them_never_end_a_job(cause, reports, seconds):
    job = Job()
    for step in range(30):
        job.train([step] if reports else ())
        job.restart(cause, after=seconds)
        assert not job.record.reason_to_give_up(max_restarts=0)


def test_the_time_to_stop_covers_a_step_a_validation_and_a_save():
    job = Job()
    assert job.progress.seconds_to_stop is None
    job.train(range(3), seconds=600)
    assert job.progress.seconds_to_stop == 2 * 600 + 30
    for activity, seconds in (("validation", 200), ("save", 100)):
        job.send("begin", activity)
        job.send("end", activity, after=seconds)
    assert job.progress.seconds_to_stop == 2 * 600 + 300


@pytest.mark.parametrize(
    ("reports", "to_save"),
    [
        pytest.param([(1, 3, False)], 30, id="no save yet"),
        pytest.param([(2, 3, True)], 9, id="with its step"),
        pytest.param([(1, 3, False), (1, 3, True)], 9, id="after its step"),
        pytest.param([(2, 3, False), (0, 3, True)], 9, id="by another rank"),
        pytest.param([(1, 3, False), (20, 3, True)], 30, id="slow"),
        pytest.param([(1, 3, True), (1, 4, False), (1, 5, False), (0, 4, True)], 30, id="in the background"),
    ],
)
def test_only_a_save_that_was_seen_to_be_quick_shortens_the_time_to_stop(reports, to_save):
    job = Job()
    for after, step, saved in [(2, 1, False), (2, 2, False), *reports]:
        job.send("step", step, saved, after=after)
    assert job.progress.seconds_to_stop == 2 * 2 + to_save


def test_an_interruption_runs_from_the_checkpoint_until_training_resumes():
    job = Job()
    job.now += 100
    job.train(range(8), save_at=[4])
    assert (job.progress.first_step, job.progress.training_since) == (0, 1100)
    job.restart("NodeLost", after=15, down=30, nodes=("n1",))
    (lost,) = job.progress.interruptions
    assert (lost.start, lost.end, lost.steps_lost, lost.nodes) == (1150, None, 3, ("n1",))
    job.now += 100
    job.train([5])
    assert (job.progress.interruptions[0].end, job.progress.interruptions[0].steps_lost) == (1325, 3)


@pytest.mark.parametrize(("steps", "resumed", "lost"), [(range(8), 0, 8), (range(10, 60, 10), 30, 3 * 10)])
def test_the_steps_lost_are_those_that_are_really_done_again(steps, resumed, lost):
    job = Job()
    job.train(steps, save_at=steps)
    job.restart("PodLost")
    job.train([resumed])
    assert job.progress.interruptions[0].steps_lost == lost


def test_a_failure_during_the_restart_counts_no_time_or_step_twice():
    job = Job()
    job.train(range(8), save_at=[4])
    job.restart("NodeLost", down=30)
    job.restart("Crashed", after=5)
    job.train([5], seconds=20)
    first, second = job.progress.interruptions
    assert (first.end, first.steps_lost, second.steps_lost) == (second.start, 3, 0)


def test_repeated_reports_and_late_saves_are_no_steps():
    job = Job()
    job.train(range(5))
    job.send("step", 4, False, sender="rank 1")
    job.send("step", 2, True, after=1)
    assert (job.progress.step, job.progress.step_at, job.progress.checkpoint) == (4, 1050, 2)


def test_a_report_stays_within_its_bounds():
    job = Job()
    for _ in range(MAX_INTERRUPTIONS + 5):
        job.restart("NodeLost", down=1, nodes=tuple(map(str, range(100))))
    assert [len(each.nodes) for each in job.progress.interruptions] == [MAX_NODES] * MAX_INTERRUPTIONS
    assert all(each.end == each.start + 1 for each in job.progress.interruptions)
