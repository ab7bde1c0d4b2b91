"""What the job has done so far, and what follows from that: its stall limit, its restarts and its report.

There is no I/O and no clock here. Every time is given, in seconds since the epoch.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from rlplacement.api.progress import MAX_INTERRUPTIONS, MAX_NODES, Cause, Interruption, Progress, State
from rlplacement.client.tracker import DEFAULT_SAVE_SECONDS, STEPS_TIMED, seconds_to_stop

# A limit is this many times the longest that the same thing has taken before, and at least its floor.
_STALL_FACTOR = 5
_STEP_FLOOR_SECONDS = 600
_ACTIVITY_FLOOR_SECONDS = 3600
# A loop that reports no steps is asked this often whether it computes, since any one moment may be a pause.
_IDLE_SAMPLES = 10
# A job whose saves are quick works on through most of a deleted pod's grace period. Its last save may take
# this many times as long as the longest step with a save, and a few seconds more.
_SAVE_FACTOR, _SAVE_SLACK_SECONDS = 3, 3
# A program that asks this soon after its last report has not trained in between.
_AT_ONCE_SECONDS = 0.02
# A job that takes its own host down, as by running out of memory, looks like a fault of the cluster. So it is
# given up at this many losses with no progress between them, which is more than a bad day explains.
_MAX_LOSSES = 10
# A program that reports nothing is taken to have made progress once it has run for this long.
_UNREPORTED_PROGRESS_SECONDS = 3600


class Incident(NamedTuple):
    """Why the command is ended, or asked to stop."""

    cause: Cause
    # This is a clause for the log.
    description: str
    nodes: tuple[str, ...] = ()

    @property
    def spends_a_restart(self) -> bool:
        return self.cause in ("Crashed", "Stalled")


class Stall(NamedTuple):
    seconds: float
    # The job may be in a validation that it has not marked, so it is stalled only if it is also idle.
    unless_computing: bool


@dataclass
class Attempt:
    """One start of the command."""

    started_at: float
    # This is the time of the last step, or of the last beginning or end of an activity.
    active_at: float
    step: int | None = None
    step_at: float | None = None
    # The time and the number of the last step that a restart would keep.
    kept_at: float | None = None
    kept_step: int = 0
    # The activities that are under way, counted by the connection that began them.
    activities: Counter[tuple[Hashable, str]] = field(default_factory=Counter)
    # When `should_stop` was first called in this step.
    asked_at: float | None = None
    idle_samples: int = 0
    is_stopping: bool = False
    saved_to_stop_at: float | None = None
    refusal: str | None = None
    # For each component that the framework restarts, whether it can do so in a group that was rebuilt.
    restarted_by_framework: dict[str, bool] = field(default_factory=dict)

    def is_in(self, activity: str) -> bool:
        return any(each == activity for _, each in self.activities)


class JobRecord:
    def __init__(self, now: float, stall_seconds: float | None) -> None:
        self.attempt = Attempt(now, now)
        # Since the job last made progress: its crashes and stalls, the stalls alone, and its lost hosts.
        self.failures = self._stalls = self._losses = 0
        self._stall_seconds = stall_seconds
        self._report: dict[str, Any] = {"launched_at": now}
        self._interruptions: deque[Interruption] = deque(maxlen=MAX_INTERRUPTIONS)
        self._step_seconds: deque[float] = deque(maxlen=STEPS_TIMED)
        # The longest that a "step", and each kind of activity, has taken.
        self._longest: dict[str, float] = defaultdict(float)
        self._longest_step_with_save: float | None = None
        self._furthest_step = self._furthest_checkpoint = -1
        # The difference between the numbers of two reports, since a program need not report every step.
        self._stride = 1
        self._marks_activities = self._asks_before_saving = False

    @property
    def has_reported(self) -> bool:
        return self._furthest_step >= 0 or self._marks_activities

    @property
    def seconds_to_stop(self) -> float:
        # Until a step has been timed, all that is known is that the first one fitted into the start.
        steps = self._step_seconds or [self._longest["start"]]
        pauses = self._longest["save"] + self._longest["validation"]
        timed = inf if self._longest_step_with_save is None else self._longest_step_with_save
        to_save = min(DEFAULT_SAVE_SECONDS, _SAVE_FACTOR * timed + _SAVE_SLACK_SECONDS + pauses)
        return seconds_to_stop(steps, max(to_save, pauses))

    def start(self, now: float) -> None:
        self.attempt = Attempt(now, now)
        if not self.has_reported:
            self.close_interruption(now)

    def receive(self, now: float, sender: Hashable, message: Sequence[Any]) -> None:
        """Takes a message of `client.launcher_link`, or ["closed"] once the sender has gone."""
        attempt = self.attempt
        match message:
            case ["step", int(step), bool(saved)]:
                self._take_step(now, step, saved)
            case ["asked", bool(answer)]:
                attempt.is_stopping |= answer
                if attempt.asked_at is None:
                    if self._asks_before_saving:
                        self._time_activity(now)
                    attempt.asked_at = now
            case ["begin", str(activity)]:
                self._time_activity(now)
                self._marks_activities = True
                attempt.activities[sender, activity] += 1
            case ["end", str(activity)]:
                self._time_activity(now)
                attempt.activities -= Counter([(sender, activity)])
            case ["closed"]:
                if begun := Counter({key: n for key, n in attempt.activities.items() if key[0] == sender}):
                    self._time_activity(now)
                    attempt.activities -= begun
            case ["refuse", str(text)]:
                attempt.refusal = attempt.refusal or text
            case ["restarts", list(components), bool(follows_rebuilds)]:
                attempt.restarted_by_framework |= dict.fromkeys(map(str, components), follows_rebuilds)

    def stall(self, now: float) -> Stall | None:
        activity, quiet = self._activity(), now - self.attempt.active_at
        longest_step = self._longest["step"] if self._step_seconds else self._longest["start"]
        # The limit doubles after a stall, so that a job that was only slow gets through at a later try.
        limit = (
            self._stall_seconds or max(_STEP_FLOOR_SECONDS, _STALL_FACTOR * longest_step) * 2**self._stalls
        )
        patient_limit = max(
            limit, _ACTIVITY_FLOOR_SECONDS * 2**self._stalls, _STALL_FACTOR * self._longest[activity]
        )
        # A job that has just stalled may hang again before its first report, which looks like a slow start.
        is_unmarked_start = activity == "start" and not self._marks_activities
        if self._stall_seconds and self._stalls and is_unmarked_start:
            patient_limit = _STALL_FACTOR * max(limit, self._longest["start"]) * 2**self._stalls
        if not self.has_reported or quiet <= (limit if activity == "step" else patient_limit):
            return None
        may_be_validating = quiet <= patient_limit and not (self._stall_seconds or self._marks_activities)
        return Stall(quiet, unless_computing=may_be_validating or self._may_train_unheard)

    def is_idle(self, *, is_computing: bool) -> bool:
        """Takes a sample of the job's processes, and returns whether enough in a row have shown no work."""
        self.attempt.idle_samples = 0 if is_computing else self.attempt.idle_samples + 1
        return self.attempt.idle_samples >= (_IDLE_SAMPLES if self._may_train_unheard else 1)

    @property
    def _may_train_unheard(self) -> bool:
        """An adapter marks the start of any loop, but may never hear of a step in a user's own loop."""
        return self._furthest_step < 0 and not self.attempt.activities

    def interrupt(self, now: float, incident: Incident) -> None:
        attempt = self.attempt
        self.failures += incident.spends_a_restart
        self._stalls += incident.cause == "Stalled"
        if not self.has_reported and now > attempt.started_at + _UNREPORTED_PROGRESS_SECONDS:
            self._losses = 0
        self._losses += incident.cause in ("NodeLost", "PodLost")
        self.close_interruption(now)
        self._interruptions.append(
            Interruption(
                start=now if attempt.kept_at is None else attempt.kept_at,
                cause=incident.cause,
                nodes=incident.nodes[:MAX_NODES],
                steps_lost=0 if attempt.step is None else max(0, attempt.step - attempt.kept_step),
            )
        )

    def reason_to_give_up(self, max_restarts: int) -> str | None:
        if self.failures > max_restarts:
            return f"--max-restarts is {max_restarts}, and none is left"
        if self._losses >= max(_MAX_LOSSES, max_restarts + 1):
            return (
                f"the job has lost a host {self._losses} times with no progress in between, and may be the "
                "cause itself: see whether its pods run out of memory"
            )
        return None

    def close_interruption(self, now: float, **corrections: int) -> None:
        if self._interruptions and (last := self._interruptions[-1]).end is None:
            self._interruptions[-1] = last.model_copy(update={"end": max(now, last.start), **corrections})

    def progress(self, state: State) -> Progress:
        return Progress(
            state=state,
            seconds_to_stop=self.seconds_to_stop if self._furthest_step >= 0 else None,
            interruptions=tuple(self._interruptions),
            **self._report,
        )

    def _activity(self) -> str:
        attempt = self.attempt
        if attempt.activities:
            return next(reversed(attempt.activities))[1]
        if attempt.step is None:
            return "start"
        # In the documented loop, nothing but the save comes between `should_stop` and `report_step`.
        is_saving = attempt.is_stopping or (self._asks_before_saving and attempt.asked_at is not None)
        return "save" if is_saving else "step"

    def _time_activity(self, now: float) -> None:
        activity = self._activity()
        self._longest[activity] = max(self._longest[activity], now - self.attempt.active_at)
        self.attempt.active_at = now

    def _take_step(self, now: float, step: int, saved: bool) -> None:
        attempt = self.attempt
        self._time_activity(now)
        if saved:
            self._time_save(now, step)
        # Several ranks may report one step, and a save in the background is reported after later steps.
        is_repeated = attempt.step is not None and (step == attempt.step or (saved and step < attempt.step))
        if not is_repeated:
            if attempt.step is None or attempt.step_at is None:
                self._resume(now, step)
            else:
                self._step_seconds.append(now - attempt.step_at)
                self._stride = max(1, step - attempt.step)
                # The first step's length was not known when it was reported.
                if len(self._step_seconds) == 1 and self._report["first_step"] == attempt.step:
                    began = max(attempt.started_at, attempt.step_at - self._step_seconds[0])
                    self._report["training_since"] = began
            # The documented loop asks once it has trained. A save may take any share of the step's time.
            before = attempt.step_at or attempt.started_at
            trained_by = before + _AT_ONCE_SECONDS if saved else (before + now) / 2
            self._asks_before_saving = attempt.asked_at is not None and attempt.asked_at > trained_by
            attempt.step, attempt.step_at = step, now
            self._report |= {"step": step, "step_at": now}
        if step == attempt.step:
            attempt.asked_at = None
        if saved:
            attempt.kept_at, attempt.kept_step = now, step
            self._report |= {"checkpoint": step, "checkpoint_at": now}
            if attempt.is_stopping and step == attempt.step:
                attempt.saved_to_stop_at = attempt.saved_to_stop_at or now
        # Steps that are only done again are no progress, or a job that always fails at one would never end.
        if step > self._furthest_step or (saved and step > self._furthest_checkpoint):
            self.failures = self._stalls = self._losses = 0
        self._furthest_step = max(self._furthest_step, step)
        self._furthest_checkpoint = max(self._furthest_checkpoint, step if saved else -1)

    def _time_save(self, now: float, step: int) -> None:
        attempt = self.attempt
        if attempt.step is None or attempt.step_at is None:
            return
        if step < attempt.step:
            # How long a save in the background took is not known.
            took = inf
        else:
            reported_before = self._step_seconds[-1] if step == attempt.step and self._step_seconds else 0
            took = reported_before + now - attempt.step_at
        self._longest_step_with_save = max(self._longest_step_with_save or 0, took)

    def _resume(self, now: float, step: int) -> None:
        """The first step of an attempt shows where the job has really resumed."""
        attempt = self.attempt
        attempt.kept_at = max(attempt.started_at, now - min(self._step_seconds, default=0))
        attempt.kept_step = step - self._stride
        lost_steps = max(0, self._report.get("step", 0) - attempt.kept_step)
        # If attempts have failed since the last step, an earlier interruption has counted those steps.
        follows_training = self._interruptions and self._interruptions[-1].start <= self._report.get(
            "step_at", -1
        )
        self.close_interruption(attempt.kept_at, **({"steps_lost": lost_steps} if follows_training else {}))
        self._report = {"first_step": step, "training_since": attempt.kept_at} | self._report
