"""Draws a history as SVG: the job's whole time in one lane, and under it a lane for each cause."""

from collections.abc import Sequence
from datetime import datetime, timezone
from html import escape

from rlplacement.api.history import History, Incident
from rlplacement.api.incidents import incidents_of, totals_of
from rlplacement.api.progress import Cause
from rlplacement.api.spelling import counted, some
from rlplacement.cli.drawing.svg import BORDER, FAINT, LINE, MARGIN, PAGE, Canvas
from rlplacement.cli.messages import printable

_RUNNING = "#9fd3c3"
# Faults are warm, and planned moves cool.
_COLOURS: dict[Cause, str] = {
    "NodeLost": "#cf222e",
    "PodLost": "#e16f24",
    "HeadLost": "#82071e",
    "Stalled": "#bf8700",
    "Crashed": "#bf3989",
    "Evacuated": "#0969da",
    "Edited": "#8250df",
}
_LEFT, _RIGHT = MARGIN + 84, PAGE - MARGIN - 200
_LANE, _BAR, _TICKS = 26, 16, 4
# A short incident in a long job would otherwise not show.
_NARROWEST = 2


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def timeline_svg(title: str, history: History, now: float, remarks: Sequence[str]) -> str:
    incidents, totals = incidents_of(history, now), totals_of(history, now)
    has_all = len(incidents) == sum(each.incidents for each in totals.values())
    first = min([each.start for each in incidents] + [history.began] * has_all)
    last = max(
        now if history.is_counting else history.counted_at, first + 1, *(e.end or 0 for e in incidents)
    )
    canvas, scale = Canvas(), (_RIGHT - _LEFT) / (last - first)

    def bar(incident: Incident, y: float) -> None:
        seconds = (last if incident.end is None else incident.end) - incident.start
        canvas.parts.append(f"<g><title>{escape(_describe(incident, seconds))}</title>")
        x = _LEFT + (incident.start - first) * scale
        canvas.rect(x, y, max(_NARROWEST, seconds * scale), _BAR, _COLOURS[incident.cause])
        canvas.parts.append("</g>")

    canvas.text(MARGIN, MARGIN + 14, title, ' font-size="17" font-weight="600"', letter=9.5)
    causes, y = [cause for cause in _COLOURS if cause in totals], MARGIN + 36
    bottom = y + _LANE * (1 + len(causes))
    for tick in range(_TICKS + 1):
        x, at = _LEFT + (_RIGHT - _LEFT) * tick / _TICKS, first + (last - first) * tick / _TICKS
        canvas.rect(x, y - 4, 1, bottom - y, BORDER)
        label = datetime.fromtimestamp(at, timezone.utc).strftime(
            "%H:%M:%S" if last - first < 3600 else "%b %d %H:%M"
        )
        canvas.text(x, bottom + 12, label, f' fill="{FAINT}" font-size="12" text-anchor="middle"')
    canvas.text(_RIGHT + 56, bottom + 12, "UTC", f' fill="{FAINT}" font-size="12"')
    canvas.text(MARGIN, y + 13, "The job")
    canvas.rect(_LEFT, y, _RIGHT - _LEFT, _BAR, _RUNNING)
    for incident in incidents:
        bar(incident, y)
        bar(incident, y + _LANE * (1 + causes.index(incident.cause)))
    for cause in causes:
        y, total = y + _LANE, totals[cause]
        canvas.text(MARGIN, y + 13, cause)
        cost = f"{counted(total.incidents, 'time')}, {duration(total.gpu_seconds_lost)} of GPU time"
        canvas.text(_RIGHT + 14, y + 13, cost, f' fill="{FAINT}"')
    y = bottom + LINE
    for remark in remarks:
        canvas.text(MARGIN, y := y + LINE, remark)
    return canvas.document(title, y)


def _describe(incident: Incident, seconds: float) -> str:
    where = f" on {printable(some(incident.nodes))}" if incident.nodes else ""
    steps = "" if incident.steps_lost is None else f", {counted(incident.steps_lost, 'step')} lost"
    return f"{incident.cause}{where}: {duration(seconds)}{steps}"
