"""What `rlplacement run` tells the controller about its job.

It is a tenant's input, so every field is bounded, and the controller uses it for this job alone. Times are
in seconds since the epoch. A launcher may be older or newer than the operator, so fields are only ever
added, and readers ignore those that they don't know.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

FORMAT = 1
MAX_INTERRUPTIONS = 20
MAX_NODES = 16
# A report is stored as the record of a Ray job, under this key of its metadata.
METADATA_KEY = "rlplacement.io/progress"

Cause = Literal["NodeLost", "PodLost", "HeadLost", "Evacuated", "Edited", "Stalled", "Crashed"]
State = Literal["Waiting", "Starting", "Training", "Stopping", "Stalled", "Finished", "Failed"]
Seconds = Annotated[float, Field(ge=0, le=1e11, allow_inf_nan=False)]
Step = Annotated[int, Field(ge=0, le=2**53)]
Name = Annotated[str, Field(max_length=253)]


def report_id(placement_name: str) -> str:
    """The id of the Ray job whose record holds the placement's report."""
    return f"rlplacement-progress-{placement_name}"


class Interruption(BaseModel, frozen=True):
    """A time in which the command made no progress that it kept."""

    # When the last step that was kept ended, so that work which is done again counts as lost.
    start: Seconds
    # When the command was training again. It is None until then.
    end: Seconds | None = None
    cause: Cause
    nodes: Annotated[tuple[Name, ...], Field(max_length=MAX_NODES)] = ()
    steps_lost: Step = 0


class Progress(BaseModel, frozen=True):
    format: int = FORMAT
    # When this launcher began. After a lost head, a new launcher knows nothing of the one before it.
    launched_at: Seconds
    state: State
    # The first step that this launcher was told of, and when that step began.
    first_step: Step | None = None
    training_since: Seconds | None = None
    step: Step | None = None
    step_at: Seconds | None = None
    checkpoint: Step | None = None
    checkpoint_at: Seconds | None = None
    # How long the job may need from being asked to stop until it has saved: a step and a save.
    seconds_to_stop: Seconds | None = None
    # The latest ones, oldest first.
    interruptions: Annotated[tuple[Interruption, ...], Field(max_length=MAX_INTERRUPTIONS)] = ()
