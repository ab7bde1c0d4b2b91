"""Each component's workers as columns, beside what the spec asks for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.spec import Component, PlacementSpec

# Ray counts resources in these steps, and whole numbers of them add up exactly.
STEPS = 10_000
_T = TypeVar("_T")


def steps(amount: float) -> int:
    return round(amount * STEPS)


@dataclass(frozen=True, eq=False)
class Part:
    asked: Component
    planned: PlannedComponent
    replicas: tuple[int, ...]
    ranks: tuple[int, ...]
    # Under RayDefault these three also hold None.
    hosts: tuple[int, ...]
    groups: tuple[int, ...]
    bundle_indices: tuple[int, ...]
    gpus: tuple[tuple[int, ...], ...]
    peers: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.asked.name

    def __len__(self) -> int:
        return len(self.ranks)

    def worker(self, position: int) -> str:
        return f"{self.name} replica {self.replicas[position]} rank {self.ranks[position]}"


def parts_of(spec: PlacementSpec, plan: Plan) -> dict[str, Part]:
    """The components that the spec and the plan both have, by name."""
    planned = {component.name: component for component in plan.components}
    return {each.name: _part(each, planned[each.name]) for each in spec.components if each.name in planned}


def runs(column: Sequence[_T], size: int) -> Iterator[tuple[_T, ...]]:
    return zip(*[iter(column)] * size, strict=False)


def differences(found: Sequence[object], expected: Sequence[object]) -> list[int]:
    """The positions at which two columns of one length differ."""
    if tuple(found) == tuple(expected):
        return []
    return [at for at, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other]


def _part(asked: Component, planned: PlannedComponent) -> Part:
    columns: list[Any] = list(zip(*planned.workers, strict=True)) or [()] * 7
    replicas, ranks, hosts, gpus, groups, bundle_indices, peers = columns
    return Part(asked, planned, replicas, ranks, hosts, groups, bundle_indices, gpus, peers)
