"""The signs that a node may go soon or has gone bad.

A node is searched for them once, when it is read. `with_signals` keeps what it finds in the node's body, so
that the controller, steering and the command line all judge the same list. The one signal that can begin
while the node stays unchanged is a scheduled maintenance, and `maintenance_signal_begins` says when.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import translate
from functools import cache
from typing import Any, NamedTuple

from rlplacement.api import names
from rlplacement.api.quantity import parse_quantity
from rlplacement.topology.nodes import CORDONED, is_gpu_resource

# The causes are worded so that they can follow a count of nodes, or a node's name and "is".
AVOIDED_BY_PLACEMENT = f"named in the placement's {names.AVOID} or failing too often"

_SIGNALS = "signals"
# GKE sets this label up to 90 days ahead. Its value is the date, in seconds since the epoch.
_MAINTENANCE_LABEL = "cloud.google.com/scheduled-maintenance-time"


@dataclass(frozen=True)
class SignalPatterns:
    """The marks that put a node at risk. `*` matches any text. The chart's `atRisk` has the same defaults."""

    # These two match a key, or `key=value`.
    taints: tuple[str, ...] = (
        "karpenter.sh/disrupted",
        "ToBeDeletedByClusterAutoscaler",
        "cloud.google.com/impending-node-termination",
        "aws-node-termination-handler/*",
    )
    labels: tuple[str, ...] = (
        _MAINTENANCE_LABEL,
        "cloud.google.com/active-node-maintenance=ONGOING",
    )
    # These match a condition's `type=status`. A bare type stands for the status True.
    conditions: tuple[str, ...] = (
        "Gpu*Watch",
        "SysLogsXIDError",
        "SysLogsGPUFallenOff",
        "CSPMaintenance",
        "KernelDeadlock",
        "ReadonlyFilesystem",
        "XfsShutdown",
        "VMEventScheduled",
        "AcceleratedHardwareReady=False",
        "ContainerRuntimeReady=False",
        "KernelReady=False",
        "NetworkingReady=False",
        "StorageReady=False",
    )
    # How long before its date a scheduled maintenance begins to count.
    maintenance_lead_seconds: float = 3600


DEFAULT_PATTERNS = SignalPatterns()


# How many seconds these signals leave at most, less a margin for the time that it took to see them.
_SECONDS_LEFT = {
    "tainted aws-node-termination-handler/spot-itn": 100,
    # After two minutes it gives up, and would find a new notice each time that it tried again.
    "tainted ToBeDeletedByClusterAutoscaler": 100,
    # EKS then replaces the node, and asks nobody.
    "reporting AcceleratedHardwareReady=False": 570,
}


class Strength(IntEnum):
    """How sure it is that a node is about to go. The numbers are stored."""

    NONE = 0
    WARNING = 1
    # The node is cordoned or tainted.
    CLOSED = 2
    # The time that is left is known, and short.
    COUNTDOWN = 3


class Signal(NamedTuple):
    cause: str
    # This is set if the signal is a taint, which is no risk to a pod that was meant to tolerate it.
    taint: Mapping[str, Any] | None = None
    # Missing GPUs may be a blip, so they move nothing until they have lasted.
    missing_gpus: bool = False
    # Each restart of a device plugin takes all of a node's GPUs away, while its pods work on as before.
    like_plugin_restart: bool = False

    @property
    def strength(self) -> Strength:
        if self.cause in _SECONDS_LEFT:
            return Strength.COUNTDOWN
        if self.taint or self.cause == CORDONED:
            return Strength.CLOSED
        return Strength.NONE if self.missing_gpus else Strength.WARNING


MAINTENANCE_SIGNAL = Signal(f"labelled {_MAINTENANCE_LABEL}")


def with_signals(
    node: Mapping[str, Any], patterns: SignalPatterns, gpu_resources: Sequence[str], now: float
) -> dict[str, Any]:
    """Returns the node with the signals that it shows, for `signals_of`."""
    return add_signals(node, find_signals(node, patterns, gpu_resources, now))


def add_signals(node: Mapping[str, Any], signals: Iterable[Signal]) -> dict[str, Any]:
    found = (*signals_of(node), *signals)
    return {**node, _SIGNALS: found} if found else dict(node)


def signals_of(node: Mapping[str, Any]) -> tuple[Signal, ...]:
    return node.get(_SIGNALS, ())  # type: ignore[no-any-return]


def find_signals(
    node: Mapping[str, Any], patterns: SignalPatterns, gpu_resources: Sequence[str], now: float
) -> Iterator[Signal]:
    """A cordon usually follows from one of the other signals, which then says more, so it comes late."""
    metadata, spec, status = (node.get(part) or {} for part in ("metadata", "spec", "status"))
    for condition in status.get("conditions") or ():
        kind, state = condition.get("type") or "", condition.get("status")
        if _condition_expression(patterns.conditions).match(f"{kind}={state}"):
            yield Signal(f"reporting {kind}" if state == "True" else f"reporting {kind}={state}")
    for taint in spec.get("taints") or ():
        if _matches(patterns.taints, taint.get("key") or "", taint.get("value")):
            yield Signal(f"tainted {taint['key']}", taint)
    labels = metadata.get("labels") or {}
    for key, value in labels.items():
        if key != _MAINTENANCE_LABEL and _matches(patterns.labels, key, value):
            yield Signal(f"labelled {key}")
    if maintenance_signal_begins(labels, patterns) <= now:
        yield MAINTENANCE_SIGNAL
    if (metadata.get("annotations") or {}).get(names.AVOID, "false").lower() != "false":
        yield Signal(f"annotated {names.AVOID}")
    if spec.get("unschedulable"):
        yield Signal(CORDONED)
    yield from _missing_gpus(status, gpu_resources)


def maintenance_signal_begins(labels: Mapping[str, str], patterns: SignalPatterns) -> float:
    """This is infinite if no maintenance is scheduled."""
    label = labels.get(_MAINTENANCE_LABEL)
    if label is None or not _matches(patterns.labels, _MAINTENANCE_LABEL, label):
        return math.inf
    return _maintenance_date(labels) - patterns.maintenance_lead_seconds


def _maintenance_date(labels: Mapping[str, str]) -> float:
    """A date that cannot be read is taken as long past, so that it counts at once."""
    return int(date) if re.fullmatch("[0-9]{1,11}", date := labels[_MAINTENANCE_LABEL]) else 0


def strength_of(signals: Iterable[Signal]) -> Strength:
    return max((each.strength for each in signals), default=Strength.NONE)


def end_of_node(signals: Iterable[Signal], labels: Mapping[str, str], now: float) -> float:
    """When a node that has shown these signals from `now` on goes at the latest. It may be infinite."""
    ends = (
        _maintenance_date(labels)
        if each == MAINTENANCE_SIGNAL
        else now + _SECONDS_LEFT.get(each.cause, math.inf)
        for each in signals
    )
    return min((end for end in ends if end > now), default=math.inf)


def avoided_nodes(placement_metadata: Mapping[str, Any]) -> frozenset[str]:
    """The nodes that a placement's annotation names, with commas or spaces between them."""
    text = (placement_metadata.get("annotations") or {}).get(names.AVOID) or ""
    return frozenset(text.replace(",", " ").split())


def _missing_gpus(status: Mapping[str, Any], gpu_resources: Sequence[str]) -> Iterator[Signal]:
    """The kubelet takes an unhealthy device out of `allocatable`, and leaves it in `capacity`."""
    allocatable = status.get("allocatable") or {}
    for name, amount in (status.get("capacity") or {}).items():
        if name in allocatable and is_gpu_resource(name, gpu_resources):
            total, healthy = parse_quantity(amount), parse_quantity(allocatable[name])
            if healthy < total:
                cause = f"missing {total - healthy} of {total} GPUs"
                yield Signal(cause, missing_gpus=True, like_plugin_restart=not healthy)


def _matches(patterns: tuple[str, ...], key: str, value: str | None) -> bool:
    expression = _expression(patterns)
    return bool(expression.match(key) or expression.match(f"{key}={value or ''}"))


@cache
def _condition_expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return _expression(tuple(each if "=" in each else f"{each}=True" for each in patterns))


@cache
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """With no patterns, it matches nothing."""
    return re.compile("|".join(map(translate, patterns)) or "(?!)")
