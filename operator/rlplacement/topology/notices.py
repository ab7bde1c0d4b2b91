"""Since when each of a RayCluster's nodes has been at risk.

A label or a lost GPU carries no date, so the date is stored, in an RLPlan that the RayCluster owns. There it
outlives the controller, the webhook can read it, and no tenant can set it back.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack

FORMAT = 1
EVICTION_REQUESTED = "losing a pod to an eviction"

_NOTICES = "notices"


@dataclass(frozen=True)
class Risk:
    cause: str
    # When the notice began, in seconds since the epoch.
    since: float
    # When the host goes, however long the placement would like its notice to be.
    ends_at: float = math.inf


class Notice(NamedTuple):
    node: str
    cause: str
    since: float
    # The name of the only placement, or of the only pod, that the notice is about. Most are about all.
    placement: str = ""
    pod: str = ""
    # The resource version at which the webhook saw the node. An older view of it cannot end the notice.
    node_version: int = 0
    # The `risk.Strength` of the node's signals, and the time that they leave.
    strength: int = 0
    ends_at: float = math.inf

    def concerns(self, pod: str | None, placement: str | None) -> bool:
        return self.pod in ("", pod) and self.placement in ("", placement)


@dataclass(frozen=True)
class NoticeTable:
    notices: tuple[Notice, ...] = ()
    # By node, since when GPUs have been missing, for as long as that may still be a blip.
    gpus_missing_since: Mapping[str, float] = field(default_factory=dict)


def with_notices(node: Mapping[str, Any], notices: Iterable[Notice]) -> dict[str, Any]:
    """Returns the node as one RayCluster sees it, for `notices_of` and `risk_of`."""
    return {**node, _NOTICES: (*notices_of(node), *notices)}


def notices_of(node: Mapping[str, Any]) -> tuple[Notice, ...]:
    return node.get(_NOTICES, ())  # type: ignore[no-any-return]


def risk_of(node: Mapping[str, Any], *, pod: str | None, placement: str | None) -> Risk | None:
    """The verdict on a node of steering's snapshot, for the pod and the placement that have these names."""
    return risk_in(notices_of(node), pod=pod, placement=placement)


def risk_in(notices: Iterable[Notice], *, pod: str | None, placement: str | None) -> Risk | None:
    """A pod's eviction counts before its node's signals, and those before the placement's own annotation."""
    if not (found := [each for each in notices if each.concerns(pod, placement)]):
        return None
    found.sort(key=lambda each: (not each.pod, bool(each.placement)))
    # A node that has outlived the end that was expected may last for any time.
    ends = (each.ends_at for each in found if each.ends_at > found[0].since)
    return Risk(found[0].cause, found[0].since, min(ends, default=math.inf))


def encode_notices(table: NoticeTable) -> dict[str, Any]:
    """The `spec` of an RLPlan. The rows keep the length that every reader of this format expects."""
    data = {
        "notices": [each[:-2] for each in table.notices],
        "limits": [
            [each.strength, each.ends_at if each.ends_at < math.inf else None] for each in table.notices
        ],
        "gpusMissingSince": dict(table.gpus_missing_since),
    }
    return {"format": FORMAT, "data": pack(data)}


def decode_notices(spec: Mapping[str, Any]) -> NoticeTable:
    if spec.get("format") != FORMAT:
        raise UnreadableFormat(f"the notices are stored in format {spec.get('format')}; upgrade rlplacement")
    try:
        data = unpack(spec["data"])
        limits = data.get("limits") or [[0, None]] * len(data["notices"])
        notices = (
            Notice(*row)._replace(strength=strength, ends_at=ends_at or math.inf)
            for row, (strength, ends_at) in zip(data["notices"], limits, strict=True)
        )
        return NoticeTable(tuple(notices), dict(data["gpusMissingSince"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableFormat(f"the stored notices are damaged: {error}") from None
