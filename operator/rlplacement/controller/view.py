"""One look at a Ray cluster, as plain values."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from rlplacement.api import names
from rlplacement.controller.verdict import Verdict
from rlplacement.reservation.hosts import LiveHost, published_nodes
from rlplacement.reservation.survey import RayActor, RayGroup


@dataclass(frozen=True)
class Hosts:
    """The same object is handed out for as long as nothing changes, so that its digests are made once."""

    all: tuple[LiveHost, ...]

    @cached_property
    def workers(self) -> int:
        """Those that are up. One on a cordoned node takes no work, but is not waited for either."""
        return sum(not host.ray.head and host.unusable_because in (None, "cordoned") for host in self.all)

    @cached_property
    def slots(self) -> frozenset[str]:
        return frozenset(slot for host in self.all if (slot := host.ray.labels.get(names.SLOT_ID)))

    @cached_property
    def published_digest(self) -> str:
        # Pins come and go with twins; that is not worth a job.
        return digest([node._replace(pin=("", "")) for node in published_nodes(self.all)])

    @cached_property
    def planning_digest(self) -> str:
        return digest([(h.ray.id, h.domains, h.unusable_because, dict(h.labels)) for h in self.all])


@dataclass(frozen=True)
class RayView:
    # Changes when the head restarts and forgets everything.
    session: str
    hosts: Hosts
    groups: tuple[RayGroup, ...]
    # When the number of workers last changed.
    settled_since: float
    # Only gathered while a placement is waiting for room.
    actors: tuple[RayActor, ...] = ()
    # False if Ray cut a list off, so that something may end without our seeing it.
    complete: bool = True


@dataclass(frozen=True)
class Outage:
    verdict: Verdict
    since: float


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
