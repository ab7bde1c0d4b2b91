"""Adds a sample and a launcher's report to a history. It is pure."""

from collections.abc import Iterable
from typing import Any

from rlplacement.api.history import MAX_INCIDENTS, History
from rlplacement.api.incidents import add_to_totals, gather_evidence, incident_from, incidents_of
from rlplacement.api.progress import MAX_INTERRUPTIONS, Interruption, Progress
from rlplacement.controller.history.disruptions import Memory, next_disruptions
from rlplacement.controller.history.sample import Sample

# An incident settles this long after its end, by when Kubernetes has noticed if a node was lost.
SETTLE_SECONDS = 120
# An incident is priced at the sizes that the job had during it, of which this many are remembered.
_MOST_SIZES = 20
# Beyond this many, the oldest settle at once. A launcher reports twice as many, so none is missed.
_MOST_UNSETTLED = 10
# A report about a time further ahead than this is not believed.
_MOST_CLOCK_SKEW_SECONDS = 300

_ENDED_STATES = ("Finished", "Failed")
_LAST_KNOWN = ("step", "step_at", "checkpoint", "checkpoint_at")


def begin_history(sample: Sample, began: float) -> History:
    return History(began=began, head=sample.head, gpus=sample.gpus, counted_at=began, settled_until=began)


def next_history(history: History, memory: Memory, sample: Sample, report: Progress | None) -> History:
    history = _changed(history, disruptions=next_disruptions(history, memory, sample))
    if report and _is_news(report, history.progress, sample.time):
        history = _with_report(history, _with_own_nodes(report, history, sample), sample.time)
    if sample.phase in ("Stopped", "Failed"):
        history = _with_all_ended(_changed(history, head=""), sample.time)
    elif sample.holdings and (history.head or sample.holdings.is_whole):
        history = _changed(history, head=sample.head)
    # Only a launcher that starts anew again and again, with made-up times, has more than these.
    history = _changed(history, earlier_interruptions=history.earlier_interruptions[-MAX_INTERRUPTIONS:])
    return _with_settled(_with_gpu_time(history, sample), sample.time)


def without_steps(history: History) -> History:
    """Leaves out what changes with every step or save."""
    often = dict.fromkeys([*_LAST_KNOWN, "seconds_to_stop"])
    return _changed(history, progress=history.progress and history.progress.model_copy(update=often))


def _is_news(report: Progress, old: Progress | None, now: float) -> bool:
    """Ray keeps the last report of a launcher that has ended. Of two launchers, the later one counts."""
    times = [report.launched_at, report.training_since, report.step_at, report.checkpoint_at]
    times += [at for each in report.interruptions for at in (each.start, each.end)]
    if max(filter(None, times), default=0) > now + _MOST_CLOCK_SKEW_SECONDS:
        return False
    if old is None or report.launched_at > old.launched_at:
        return True
    return report.launched_at == old.launched_at and old.state not in _ENDED_STATES


def _with_own_nodes(report: Progress, history: History, sample: Sample) -> Progress:
    """Keeps the interruptions that have not settled, and of their nodes those that the cluster has used."""
    unsettled = [
        each for each in report.interruptions if each.end is None or each.end > history.settled_until
    ]
    if not unsettled:
        return report.model_copy(update={"interruptions": ()})
    told = history.progress.interruptions if history.progress else ()
    known = {node for each in told for node in each.nodes}
    known |= {node for each in history.disruptions for node in each.nodes}
    known |= {host.node for host in sample.holdings.hosts.values()} if sample.holdings else set()
    kept = (
        each.model_copy(update={"nodes": tuple(filter(known.__contains__, dict.fromkeys(each.nodes)))})
        for each in unsettled
    )
    return report.model_copy(update={"interruptions": tuple(kept)})


def _with_report(history: History, report: Progress, now: float) -> History:
    old, earlier = history.progress, list(history.earlier_interruptions)
    is_new_launcher = old is None or old.launched_at != report.launched_at
    if (
        old is None
        and not (history.totals or history.disruptions)
        and report.launched_at > history.counted_at
    ):
        # A RayCluster may have held the groups for long before the job was submitted.
        history = _changed(history, gpu_seconds=0, counted_at=min(now, report.launched_at))
    if old and is_new_launcher:
        earlier += old.interruptions
        was_cut_off = history.is_counting and not history.has_finished and old.training_since is not None
        if was_cut_off and all(each.end is not None for each in earlier):
            # If the head was lost, the controller has seen that, and its word on the cause counts.
            kept_until = max(old.checkpoint_at or 0, old.training_since or 0)
            earlier.append(Interruption(start=kept_until, cause="Crashed"))
    startup = history.startup_gpu_seconds
    if report.training_since is not None and (is_new_launcher or (old and old.training_since is None)):
        if old and any(each.end is None for each in earlier):
            earlier = [each if each.end is not None else _resumed(each, old, report) for each in earlier]
        elif history.is_counting:
            startup += _uncounted_gpu_seconds(history, report.launched_at, report.training_since)
    if old:
        last_known = {name: getattr(old, name) for name in _LAST_KNOWN if getattr(report, name) is None}
        report = report.model_copy(update=last_known)
    history = _changed(
        history, progress=report, earlier_interruptions=tuple(earlier), startup_gpu_seconds=startup
    )
    return _with_all_ended(history, now) if report.state in _ENDED_STATES else history


def _resumed(gap: Interruption, old: Progress, new: Progress) -> Interruption:
    """Ends the time between two launchers. Only the controller knows both the last step and the first."""
    repeated = 0 if old.step is None or new.first_step is None else max(0, old.step - new.first_step + 1)
    start = gap.start if repeated or gap.steps_lost else max(gap.start, old.step_at or 0)
    update = {"start": start, "end": new.training_since, "steps_lost": max(repeated, gap.steps_lost)}
    return gap.model_copy(update=update)


def _uncounted_gpu_seconds(history: History, start: float, end: float) -> float:
    """Leaves out what the incidents of that time have cost, which is counted already."""
    start = max(start, history.counted_at)
    lost = sum(each.gpu_seconds_lost for each in incidents_of(history, end) if start <= each.start < end)
    return max(0, history.gpu_seconds_between(start, end) - lost)


def _with_all_ended(history: History, now: float) -> History:
    def ended(interruptions: Iterable[Interruption]) -> tuple[Interruption, ...]:
        return tuple(
            each.model_copy(update={"end": now}) if each.end is None else each for each in interruptions
        )

    report = history.progress
    return _changed(
        history,
        earlier_interruptions=ended(history.earlier_interruptions),
        progress=report and report.model_copy(update={"interruptions": ended(report.interruptions)}),
    )


def _with_gpu_time(history: History, sample: Sample) -> History:
    """A RayCluster holds the groups after its job has ended, but that is no time of the job's."""
    has_failed = history.progress is not None and history.progress.state == "Failed"
    awaits_retry = any(each.cause in ("Crashed", "HeadLost") for each in history.disruptions)
    is_over = history.has_finished or (has_failed and not awaits_retry)
    is_counting, gpus = bool(history.head) and not is_over, sample.gpus or history.gpus
    if (is_counting, gpus) == (history.is_counting, history.gpus):
        return history
    held = history.gpu_seconds_at(sample.time)
    if history.gpus not in (0, gpus):
        sizes = (*history.earlier_sizes, (sample.time, history.gpus))
        history = _changed(history, earlier_sizes=sizes[-_MOST_SIZES:])
    return _changed(history, gpus=gpus, gpu_seconds=held, counted_at=sample.time, is_counting=is_counting)


def _with_settled(history: History, now: float) -> History:
    evidence = gather_evidence(history)
    due = [
        each
        for position, each in enumerate(evidence)
        if each.ended < now - (0 if position < len(evidence) - _MOST_UNSETTLED else SETTLE_SECONDS)
    ]
    if not due:
        return history
    incidents = [found for each in due if (found := incident_from(each, history, now))]
    until = max([history.settled_until, *(each.interruption.end or 0 for each in due if each.interruption)])
    used = {disruption for each in due for disruption in each.disruptions}

    def left(interruptions: Iterable[Interruption]) -> tuple[Interruption, ...]:
        return tuple(each for each in interruptions if each.end is None or each.end > until)

    report = history.progress
    return _changed(
        history,
        incidents=(*history.incidents, *incidents)[-MAX_INCIDENTS:],
        totals=add_to_totals(history.totals, incidents),
        settled_until=until,
        progress=report and report.model_copy(update={"interruptions": left(report.interruptions)}),
        earlier_interruptions=left(history.earlier_interruptions),
        disruptions=tuple(each for each in history.disruptions if each not in used),
    )


def _changed(history: History, **fields: Any) -> History:
    return history.model_copy(update=fields)
