"""Reads a history: its incidents, the share of GPU time spent training, and the nodes that fail."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rlplacement.api.history import Disruption, History, Incident, Total
from rlplacement.api.progress import Cause, Interruption
from rlplacement.api.spec import Repair
from rlplacement.api.spelling import natural_order

PLANNED_CAUSES = ("Evacuated", "Edited")

LAST_CHOICE_SECONDS = 3600
# A node that is lost this often within this time is avoided, from its last loss on.
LOSSES_TO_AVOID, LOSSES_WITHIN_SECONDS, AVOIDED_SECONDS = 3, 24 * 3600, 6 * 3600

# The launcher's times and the controller's come from the clocks of different nodes.
_CLOCK_SKEW_SECONDS = 2


class Evidence(NamedTuple):
    """All that is known of one incident that has not settled."""

    interruption: Interruption | None
    disruptions: tuple[Disruption, ...]

    @property
    def ended(self) -> float:
        """When the last of its parts ended. It is infinite while any lasts."""
        return max(_end(each) for each in (self.interruption, *self.disruptions) if each)


class FailedNodes(NamedTuple):
    """Each node has the time until which it is treated so. An avoided node is also the last choice."""

    last_choice: Mapping[str, float]
    avoided: Mapping[str, float]


def incidents_of(history: History, now: float) -> list[Incident]:
    """Returns those that are stored and those that have not settled, oldest first."""
    return sorted([*history.incidents, *_unsettled(history, now)], key=lambda each: each.start)


def totals_of(history: History, now: float) -> dict[Cause, Total]:
    """Counts all incidents there have been, also those that were dropped and those that last."""
    return add_to_totals(history.totals, _unsettled(history, now))


def add_to_totals(totals: Mapping[Cause, Total], incidents: Iterable[Incident]) -> dict[Cause, Total]:
    added = dict(totals)
    for each in incidents:
        added[each.cause] = added.get(each.cause, Total()).plus(each)
    return added


def training_share(history: History, now: float) -> float | None:
    """Returns None if the job has held no GPU."""
    if not (held := history.gpu_seconds_at(now)):
        return None
    lost = sum(each.gpu_seconds_lost for each in totals_of(history, now).values())
    return max(0, 1 - (lost + history.startup_gpu_seconds) / held)


def is_stalled(history: History) -> bool:
    """A job stays stalled until it trains again, however soon it was restarted."""
    report = history.progress
    if report is None or not history.is_counting:
        return False
    lasting = [each.cause for each in report.interruptions if each.end is None]
    return report.state == "Stalled" or "Stalled" in lasting


def recurring_nodes(incidents: Iterable[Incident]) -> dict[str, int]:
    """The nodes that are in several incidents, each with their number, the worst first."""
    counts = Counter(node for each in incidents for node in each.nodes)
    ordered = sorted(counts, key=lambda node: (-counts[node], natural_order(node)))
    return {node: counts[node] for node in ordered if counts[node] > 1}


def with_notice_for(repair: Repair, history: History | None) -> Repair:
    """Lengthens the notice to what the job needs to finish its step and save, unless notices are off."""
    needed = history and history.is_counting and history.progress and history.progress.seconds_to_stop
    if not (needed and repair.notice_seconds):
        return repair
    # Half of the notice may go by while room is made. Whole minutes keep the deadline from changing often.
    seconds = 60 * math.ceil(needed / 60) + repair.notice_seconds // 2
    return repair.model_copy(update={"notice_seconds": max(repair.notice_seconds, seconds)})


def failed_nodes(history: History, now: float) -> FailedNodes:
    """Only the loss of a node counts against it. A pod can be deleted, or a node drained, for any reason."""
    losses = defaultdict(list)
    for each in incidents_of(history, now):
        for node in each.nodes if each.cause == "NodeLost" else ():
            losses[node].append(now if each.end is None else each.end)
    last_choice, avoided = {}, {}
    for node, times in losses.items():
        last = max(times)
        keeps_failing = sum(at > last - LOSSES_WITHIN_SECONDS for at in times) >= LOSSES_TO_AVOID
        if now < (until := last + (AVOIDED_SECONDS if keeps_failing else LAST_CHOICE_SECONDS)):
            last_choice[node] = until
            if keeps_failing:
                avoided[node] = until
    return FailedNodes(last_choice, avoided)


def gather_evidence(history: History) -> list[Evidence]:
    """Gives each disruption to the interruption that it overlaps most. The first to end comes first."""
    interruptions = _one_after_another(history)
    explained: list[list[Disruption]] = [[] for _ in interruptions]
    alone = []
    for disruption in history.disruptions:
        overlaps = [_overlap(disruption, each) for each in interruptions]
        if overlaps and max(overlaps) >= -_CLOCK_SKEW_SECONDS:
            explained[overlaps.index(max(overlaps))].append(disruption)
        else:
            alone.append(Evidence(None, (disruption,)))
    joined = [Evidence(each, tuple(seen)) for each, seen in zip(interruptions, explained, strict=True)]
    return sorted([*joined, *alone], key=lambda each: each.ended)


def incident_from(evidence: Evidence, history: History, now: float) -> Incident | None:
    """The launcher knows best what was lost, and the controller why. A spare's pod alone is no incident."""
    interruption, blamed = evidence.interruption, _disruption_to_blame(evidence)
    if (timed := interruption or blamed) is None:
        return None
    nodes = (blamed.dead_nodes or blamed.nodes) if blamed else ()
    start, end = timed.start, max(timed.start, now if timed.end is None else timed.end)
    lost = (
        timed.gpus * (end - start)
        if isinstance(timed, Disruption)
        else history.gpu_seconds_between(start, end)
    )
    return Incident(
        start=timed.start,
        end=timed.end,
        cause=(blamed or timed).cause,
        nodes=nodes or timed.nodes,
        steps_lost=interruption.steps_lost if interruption and history.knows_steps else None,
        gpu_seconds_lost=lost,
    )


def _unsettled(history: History, now: float) -> list[Incident]:
    return [found for each in gather_evidence(history) if (found := incident_from(each, history, now))]


def _disruption_to_blame(evidence: Evidence) -> Disruption | None:
    """A loss explains anything. A move explains a stop or a crash, and a spare only a loss or a crash."""
    reported = evidence.interruption.cause if evidence.interruption else None

    def explains(each: Disruption) -> bool:
        if each.only_spares:
            return reported in ("NodeLost", "PodLost", "Crashed") if reported else each.cause == "NodeLost"
        return each.cause not in PLANNED_CAUSES or reported in (None, "Crashed", *PLANNED_CAUSES)

    return min(
        filter(explains, evidence.disruptions),
        key=lambda each: (each.only_spares, each.cause in PLANNED_CAUSES, each.start),
        default=None,
    )


def _one_after_another(history: History) -> Sequence[Interruption]:
    """Two interruptions with no checkpoint between them both reach back to it, but no time is lost twice."""
    reported = history.progress.interruptions if history.progress else ()
    found, earliest = [], history.settled_until
    for each in sorted([*history.earlier_interruptions, *reported], key=_end):
        if _end(each) > earliest:
            found.append(each.model_copy(update={"start": min(max(each.start, earliest), _end(each))}))
            earliest = _end(each)
    return found


def _overlap(disruption: Disruption, interruption: Interruption) -> float:
    return min(_end(disruption), _end(interruption)) - max(disruption.start, interruption.start)


def _end(span: Disruption | Interruption) -> float:
    return math.inf if span.end is None else span.end
