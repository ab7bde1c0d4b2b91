"""A job's stored history. It is the spec of the RLPlan `history-<placement UID>`, which the placement owns.

The launcher and the controller each see a part of an incident, and either may learn more for a while. So what
they saw is stored as it is, and becomes an `Incident` only once it has settled. `api/incidents.py` joins the
two. Times are in seconds since the epoch.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.packing import pack, unpack
from rlplacement.api.progress import Cause, Interruption, Progress

FORMAT = 1
MAX_INCIDENTS = 100


class Incident(BaseModel, frozen=True):
    start: float
    # It is None while the incident lasts.
    end: float | None
    cause: Cause
    nodes: tuple[str, ...] = ()
    # It is None if the job reports no steps, or ran on through the incident.
    steps_lost: int | None = None
    gpu_seconds_lost: float = 0


class Total(BaseModel, frozen=True):
    incidents: int = 0
    steps_lost: int = 0
    gpu_seconds_lost: float = 0

    def plus(self, incident: Incident) -> "Total":
        return Total(
            incidents=self.incidents + 1,
            steps_lost=self.steps_lost + (incident.steps_lost or 0),
            gpu_seconds_lost=self.gpu_seconds_lost + incident.gpu_seconds_lost,
        )


class Disruption(BaseModel, frozen=True):
    """A time in which the controller saw that groups were lost or being moved."""

    start: float
    end: float | None = None
    cause: Cause
    # The GPUs of those groups.
    gpus: float = 0
    nodes: tuple[str, ...] = ()
    # Those of the nodes that Kubernetes has since given up on, or that were silent for a while.
    dead_nodes: tuple[str, ...] = ()
    # The pods that Ray lost although nobody had deleted them.
    silent_pods: tuple[str, ...] = ()
    # A spare holds no worker, but a framework may have put actors of its own there.
    only_spares: bool = False
    # If it is the head that was lost, this is its `History.head`.
    head: str = ""


class History(BaseModel, frozen=True):
    # When the placement first had all of its groups.
    began: float
    # Identifies the head that the job runs under. It is empty while the job is suspended or over.
    head: str = ""

    # The job held `gpu_seconds` up to `counted_at`. While `is_counting`, it has held `gpus` since then.
    gpus: int = 0
    gpu_seconds: float = 0
    counted_at: float
    is_counting: bool = True
    # The job's last few sizes before the present one, oldest first: until when it had them, and the GPUs.
    earlier_sizes: tuple[tuple[float, int], ...] = ()
    # The part of the GPU time that passed before a first step, with no incident to blame.
    startup_gpu_seconds: float = 0

    # The latest of those that have settled, oldest first. The totals include the ones that were dropped.
    incidents: tuple[Incident, ...] = ()
    totals: dict[Cause, Total] = {}
    # A launcher keeps reporting its interruptions. Those that ended by this time are in the totals already.
    settled_until: float

    # The rest has not settled. A report's `step` and `checkpoint` are the last known, of whichever launcher.
    progress: Progress | None = None
    # Those of earlier launchers. The last one lasts until the present launcher trains.
    earlier_interruptions: tuple[Interruption, ...] = ()
    disruptions: tuple[Disruption, ...] = ()

    @property
    def is_unsettled(self) -> bool:
        return bool(
            self.disruptions or self.earlier_interruptions or (self.progress and self.progress.interruptions)
        )

    @property
    def knows_steps(self) -> bool:
        return self.progress is not None and self.progress.step is not None

    @property
    def has_finished(self) -> bool:
        return self.progress is not None and self.progress.state == "Finished"

    def gpu_seconds_at(self, now: float) -> float:
        return self.gpu_seconds + self.is_counting * self.gpus * max(0, now - self.counted_at)

    def gpu_seconds_between(self, start: float, end: float) -> float:
        """The job's GPUs over that time, at the sizes that it had then."""
        total = 0.0
        for until, gpus in (*self.earlier_sizes, (end, self.gpus)):
            seconds = max(0, min(until, end) - start)
            total, start = total + gpus * seconds, start + seconds
        return total


def encode_history(history: History) -> dict[str, Any]:
    return {"format": FORMAT, "data": pack(history.model_dump(mode="json"))}


def decode_history(spec: Mapping[str, Any]) -> History:
    """Reads the `spec` of an RLPlan."""
    if spec.get("format") != FORMAT:
        raise UnreadableFormat(f"the history is stored in format {spec.get('format')}; upgrade rlplacement")
    try:
        return History.model_validate(unpack(spec["data"]))
    except (KeyError, TypeError, ValidationError):
        raise UnreadableFormat("the stored history is damaged") from None
