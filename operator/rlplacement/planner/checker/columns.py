"""Transposes each component's planned workers into columns, because whole columns compare quickly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlplacement.api.plan import Plan, PlannedComponent, PlannedWorker
from rlplacement.api.spec import Component, PlacementSpec

# Ray counts resources in these steps, and whole numbers of them add up exactly.
STEPS = 10_000
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Columns:
    """One component's spec and plan, with a tuple for each field of `PlannedWorker`, in the same order."""

    spec: Component
    planned: PlannedComponent
    replicas: tuple[int, ...]
    ranks: tuple[int, ...]
    # Under RayDefault, `hosts`, `groups` and `bundle_indices` also hold None.
    hosts: tuple[int, ...]
    gpus: tuple[tuple[int, ...], ...]
    groups: tuple[int, ...]
    bundle_indices: tuple[int, ...]
    peers: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return self.spec.name

    def __len__(self) -> int:
        return len(self.ranks)

    def worker(self, position: int) -> str:
        return f"{self.name} replica {self.replicas[position]} rank {self.ranks[position]}"


def columns_of(spec: PlacementSpec, plan: Plan) -> dict[str, Columns]:
    """Returns the components that the spec and the plan both have, by name."""
    planned, found = {each.name: each for each in plan.components}, {}
    for each in spec.components:
        if own := planned.get(each.name):
            columns: list[Any] = list(zip(*own.workers, strict=True)) or [()] * len(PlannedWorker._fields)
            found[each.name] = Columns(each, own, *columns)
    return found


def chunks(column: Sequence[_T], size: int) -> Iterator[tuple[_T, ...]]:
    return zip(*[iter(column)] * size, strict=False)


def differences(found: Sequence[object], expected: Sequence[object]) -> list[int]:
    """Returns the positions at which two columns of one length differ."""
    if tuple(found) == tuple(expected):
        return []
    return [at for at, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other]
