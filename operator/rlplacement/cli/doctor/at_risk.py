"""The check for nodes that may go soon."""

import time
from collections.abc import Iterator

from rlplacement.api import names
from rlplacement.api.spelling import counted, some
from rlplacement.api.status import condition_of
from rlplacement.cli.doctor.findings import ClusterObjects, Finding, name_of, or_empty, settings_of
from rlplacement.topology.risk import avoided_nodes, find_signals

_LONGEST_MESSAGE = 400


def check_at_risk(objects: ClusterObjects) -> Finding:
    """The controller's verdict is used where there is one, so a user needs no rights on nodes."""
    conditions = {
        name_of(each): condition_of(each.get("status") or {}, "AtRisk")
        for each in objects.placements.result()
    }
    if at_risk := {name: each for name, each in conditions.items() if each.get("status") == "True"}:
        return Finding(
            "warning",
            some([f"{name} ({_shortened(each['message'])})" for name, each in at_risk.items()]),
            "with spec.repair.evacuate, groups leave such nodes if there is room; else save your work",
        )
    if mistakes := list(_annotations_without_effect(objects)):
        remedy = f"kubectl annotate --overwrite rlplacement NAME {names.AVOID}=NODE,NODE"
        return Finding("warning", f"{names.AVOID} has no effect: {some(mistakes)}", remedy)
    settings = settings_of(objects)
    marked = [
        f"{name_of(node)} is {signal.cause}"
        for node in or_empty(objects.nodes)
        if (
            signal := next(
                find_signals(node, settings.risk_signals, settings.gpu_resources, time.time()), None
            )
        )
    ]
    others = f"; {counted(len(marked), 'node')} may go: {some(marked)}" if marked else ""
    return Finding("ok", f"no placement is at risk{others}")


def _annotations_without_effect(objects: ClusterObjects) -> Iterator[str]:
    for pod in or_empty(objects.pods):
        if names.AVOID in (pod["metadata"].get("annotations") or {}):
            yield f"it is on the pod {name_of(pod)}, and belongs on a placement"
    if known := {name_of(node) for node in or_empty(objects.nodes)}:
        for placement in objects.placements.result():
            for name in sorted(avoided_nodes(placement["metadata"]) - known):
                yield f"{name_of(placement)} names {name[:253]!r}, which is no node"


def _shortened(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
