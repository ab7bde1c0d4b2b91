"""Everything that a decision about one placement rests on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.record import Record
from rlplacement.controller.health import Health
from rlplacement.controller.objects import Placement
from rlplacement.controller.targets import Target
from rlplacement.controller.verdict import Verdict
from rlplacement.controller.view import Outage, RayView, digest
from rlplacement.runtime.settings import Settings

# To plan the latest spec, or to mend the plan in force under its own spec.
Purpose = Literal["spec", "repair"]


@dataclass(frozen=True)
class Setback:
    """A refusal or a rollback. Planning again is pointless until something has changed."""

    verdict: Verdict
    circumstances: str
    # The ids of the groups and actors that held resources then.
    holders: frozenset[str]
    # Set where resources could come free without our seeing it.
    retry_at: float | None
    # How many in a row, under the same circumstances.
    count: int = 1


@dataclass(frozen=True)
class JobFailure:
    """A step that needed a job did not get done."""

    verdict: Verdict
    retry_at: float
    count: int = 1

    @property
    def lasting(self) -> bool:
        """A single failure is not worth a change of status."""
        return self.count > 1


@dataclass(frozen=True)
class Snapshot:
    now: float
    settings: Settings
    placement: Placement
    target: Target
    record: Record = field(default_factory=Record)
    unreadable: UnreadableFormat | None = None
    # None if there is no cluster, or no need to look at it.
    ray: RayView | Outage | None = None
    # Set if Ray answered and there is a reservation.
    health: Health | None = None
    setbacks: Mapping[Purpose, Setback] = field(default_factory=dict)
    failure: JobFailure | None = None
    # Why steering holds the cluster's pods back.
    steering_note: Verdict | None = None

    def circumstances(self) -> str:
        assert isinstance(self.ray, RayView)
        assert self.target.cluster is not None
        limits = [(group.min_replicas, group.max_replicas) for group in self.target.cluster.groups or ()]
        broken = sorted(self.health.broken) if self.health else []
        return digest([self.placement.generation, self.ray.hosts.planning_digest, limits, broken])

    def holders(self) -> frozenset[str]:
        assert isinstance(self.ray, RayView)
        return frozenset([*(group.id for group in self.ray.groups), *(actor.id for actor in self.ray.actors)])

    def standing_setback(self, purpose: Purpose) -> Setback | None:
        setback = self.setbacks.get(purpose)
        if setback is None or (setback.retry_at is not None and self.now >= setback.retry_at):
            return None
        return (
            setback
            if setback.circumstances == self.circumstances() and setback.holders <= self.holders()
            else None
        )
