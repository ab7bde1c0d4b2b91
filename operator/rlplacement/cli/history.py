"""`rlplacement history`, and the job's progress as `rlplacement status` shows it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

import click
from rich.text import Text

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.history import History, Incident, decode_history
from rlplacement.api.incidents import failed_nodes, incidents_of, recurring_nodes, totals_of, training_share
from rlplacement.api.progress import Progress
from rlplacement.api.spelling import counted, some, suggestion
from rlplacement.cli.drawing.terminal import print_lines, table_lines
from rlplacement.cli.drawing.timeline import duration, timeline_svg
from rlplacement.cli.files.placements import is_object_name
from rlplacement.cli.kubectl import PLACEMENTS, PLANS, Kubectl
from rlplacement.cli.messages import BadInput, printable
from rlplacement.cli.output import write_data


def run(kubectl: Kubectl, name: str, output: str) -> None:
    placement, now = get_placement(kubectl, name), time.time()
    metadata, history = placement["metadata"], get_history(kubectl, placement)
    title = f"{names.KIND} {metadata.get('namespace')}/{metadata['name']}"
    if output in ("json", "yaml"):
        identity = {"name": metadata["name"], "namespace": metadata.get("namespace")}
        write_data(identity | _as_data(history, now), output)
    elif history is None:
        problem = f"{title} has no history, which begins when it is first Ready."
        if output == "svg":
            raise BadInput(problem)
        click.echo(problem)
    elif output == "svg":
        remarks = [_summary(history, now), *_node_remarks(history, now)]
        click.echo(timeline_svg(title, history, now, remarks))
    else:
        print_lines([Text(title, "bold"), *_lines(history, now)])


def get_placement(kubectl: Kubectl, name: str) -> dict[str, Any]:
    """The name may have its kind in front, as `kubectl get -o name` prints it."""
    name = name.rpartition("/")[2]
    if placement := is_object_name(name) and kubectl.get(PLACEMENTS, name):
        return placement
    known = [each["metadata"]["name"] for each in kubectl.items(PLACEMENTS)]
    place = f"the namespace {kubectl.current_namespace()}"
    raise BadInput(f"no {names.KIND} is named {name!r} in {place}; {suggestion(name, known)}")


def get_history(kubectl: Kubectl, placement: Mapping[str, Any]) -> History | None:
    stored = kubectl.get(PLANS, names.history_name(placement["metadata"]["uid"]))
    try:
        return decode_history(stored["spec"]) if stored else None
    except UnreadableFormat as error:
        raise BadInput(str(error)) from None


def progress_data(progress: Progress) -> dict[str, Any]:
    return {
        "state": progress.state,
        "step": progress.step,
        "stepAt": _timestamp(progress.step_at),
        "checkpoint": progress.checkpoint,
        "checkpointAt": _timestamp(progress.checkpoint_at),
    }


def progress_line(progress: Progress) -> Text:
    def reached(what: str, step: int | None, at: float | None) -> str:
        return (
            f"no {what} yet"
            if step is None
            else f"last {what} {step}" + (f" at {_timestamp(at)}" if at else "")
        )

    step = reached("step", progress.step, progress.step_at)
    checkpoint = reached("checkpoint", progress.checkpoint, progress.checkpoint_at)
    style = "bold red" if progress.state in ("Stalled", "Failed") else "bold"
    return Text.assemble((progress.state, style), f": {step}, {checkpoint}")


def _as_data(history: History | None, now: float) -> dict[str, Any]:
    share = training_share(history, now) if history else None
    incidents = incidents_of(history, now) if history else []
    failed = failed_nodes(history, now) if history else None
    return {
        "since": _timestamp(history.began if history else None),
        "trainingShare": None if share is None else round(share, 4),
        "gpuSeconds": round(history.gpu_seconds_at(now), 1) if history else 0,
        "progress": progress_data(history.progress) if history and history.progress else None,
        "totals": [
            {
                "cause": cause,
                "incidents": total.incidents,
                "stepsLost": total.steps_lost,
                "gpuSecondsLost": round(total.gpu_seconds_lost, 1),
            }
            for cause, total in (totals_of(history, now) if history else {}).items()
        ],
        "recurringNodes": [{"node": node, "incidents": n} for node, n in recurring_nodes(incidents).items()],
        "failedNodes": [
            {"node": node, "avoided": node in failed.avoided, "until": _timestamp(until)}
            for node, until in failed.last_choice.items()
        ]
        if failed
        else [],
        "incidents": [
            {
                "start": _timestamp(each.start),
                "end": _timestamp(each.end),
                "cause": each.cause,
                "nodes": list(each.nodes),
                "stepsLost": each.steps_lost,
                "gpuSecondsLost": round(each.gpu_seconds_lost, 1),
            }
            for each in incidents
        ],
    }


def _lines(history: History, now: float) -> Iterator[Text]:
    yield Text(_summary(history, now))
    if history.progress:
        yield progress_line(history.progress)
    if not (incidents := incidents_of(history, now)):
        return
    totals = sorted(totals_of(history, now).items(), key=lambda each: -each[1].gpu_seconds_lost)
    yield Text()
    if dropped := sum(total.incidents for _, total in totals) - len(incidents):
        yield Text(f"Only the totals are kept of {counted(dropped, 'earlier incident')}.", "dim")
    yield from table_lines(_incident_table(incidents, now), range(2, 5))
    yield Text()
    by_cause = [
        (cause, f"{each.incidents:,}", f"{each.steps_lost:,}", duration(each.gpu_seconds_lost))
        for cause, each in totals
    ]
    yield from table_lines([("CAUSE", "INCIDENTS", "STEPS LOST", "GPU TIME LOST"), *by_cause], range(1, 4))
    if remarks := list(_node_remarks(history, now)):
        yield from (Text(), *map(Text, remarks))


def _incident_table(incidents: Sequence[Incident], now: float) -> list[Sequence[str]]:
    rows = (
        (
            _timestamp(each.start) or "",
            each.cause,
            f"{duration(now - each.start)} so far" if each.end is None else duration(each.end - each.start),
            "-" if each.steps_lost is None else f"{each.steps_lost:,}",
            duration(each.gpu_seconds_lost),
            printable(some(each.nodes, 3)),
        )
        for each in incidents
    )
    return [("START", "CAUSE", "LASTED", "STEPS LOST", "GPU TIME LOST", "NODES"), *rows]


def _summary(history: History, now: float) -> str:
    count = sum(each.incidents for each in totals_of(history, now).values())
    since = f"{counted(count, 'incident')} since {_timestamp(history.began)}"
    if (share := training_share(history, now)) is None:
        return f"{since}."
    # Without steps, the time that a job takes to start and the work that it repeats look like training.
    bound = "" if history.knows_steps else "at most "
    return (
        f"{since}; {bound}{share:.1%} of {duration(history.gpu_seconds_at(now))} of GPU time spent training."
    )


def _node_remarks(history: History, now: float) -> Iterator[str]:
    if recurring := recurring_nodes(incidents_of(history, now)):
        listed = some([f"{node} ({count} incidents)" for node, count in recurring.items()])
        yield printable(f"Nodes that recur: {listed}")
    failed = failed_nodes(history, now)
    last = {node: until for node, until in failed.last_choice.items() if node not in failed.avoided}
    for what, nodes in (("Avoided", failed.avoided), ("Last choice", last)):
        if nodes:
            yield printable(
                f"{what}: " + some([f"{node} until {_timestamp(at)}" for node, at in nodes.items()], 3)
            )


def _timestamp(seconds: float | None) -> str | None:
    return (
        None
        if seconds is None
        else datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    )
