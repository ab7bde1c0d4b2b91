"""What sizing has to say about one placement, for its `Sized` condition."""

from dataclasses import dataclass
from typing import Literal

SizingReason = Literal[
    "Sized",
    "Sizing",
    "DoesNotFit",
    "AtMaxReplicas",
    "ManagedByKueue",
    "ChangedByOthers",
    "SizingDisabled",
    "CannotSize",
]


@dataclass(frozen=True)
class SizingReport:
    reason: SizingReason
    message: str = ""
    # Whether even the replicas that the job needs would not fit, so that there is no point in planning.
    refused: bool = False


NOT_JUDGED_YET = SizingReport("Sizing", "working out which pods the job needs")
DISABLED = SizingReport("SizingDisabled", "the operator was installed with sizing or steering turned off")
