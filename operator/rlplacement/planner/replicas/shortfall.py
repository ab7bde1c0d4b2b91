"""What a plan lacks of all that its spec wants: surplus replicas and spare hosts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rlplacement.api.plan import Plan, PlannedHost
from rlplacement.api.record import Reservation
from rlplacement.api.replicas import ReplicaCount, count_replicas
from rlplacement.api.spec import PlacementSpec
from rlplacement.api.spelling import counted, some
from rlplacement.planner.replicas.spares import missing_spares
from rlplacement.topology.levels import Domains


@dataclass(frozen=True)
class Shortfall:
    # The components that have fewer replicas than are wanted, whether or not those are broken.
    replicas: tuple[ReplicaCount, ...]
    # How many spares each domain lacks.
    spares: Mapping[Domains, int]

    def __bool__(self) -> bool:
        return bool(self.replicas or self.spares)

    def __str__(self) -> str:
        spares = [
            f"{domain[-1] or 'a domain with no label'} lacks {counted(count, 'spare host')}"
            for domain, count in self.spares.items()
        ]
        return some([*map(str, self.replicas), *spares], separator="; ")

    @property
    def size(self) -> tuple[int, int]:
        """Of two plans for one spec, the one with the lower value is the more complete."""
        return sum(each.wanted - each.placed for each in self.replicas), sum(self.spares.values())


def shortfall(spec: PlacementSpec, plan: Plan, spares: Iterable[PlannedHost]) -> Shortfall:
    lacking = (each for each in count_replicas(spec, plan) if each.placed < each.wanted)
    return Shortfall(tuple(lacking), missing_spares(spec, plan, spares))


def shortfall_of(reservation: Reservation) -> Shortfall:
    return shortfall(reservation.spec, reservation.plan, (each.host for each in reservation.spares))
