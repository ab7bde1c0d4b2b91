"""Transposes a plan's workers and bundles into columns, because whole columns compare quickly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from rlplacement.api.plan import Bundle, Plan, PlannedComponent, PlannedWorker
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
            found[each.name] = Columns(each, own, *_transposed(own.workers, len(PlannedWorker._fields)))
    return found


class BundleColumns(NamedTuple):
    """The bundles of one group after another, with a tuple for each field of `Bundle`, in the same order."""

    hosts: tuple[int, ...]
    gpus: tuple[tuple[int, ...], ...]
    cpus: tuple[float, ...]
    memories: tuple[int, ...]
    customs: tuple[tuple[tuple[str, float], ...], ...]


def bundle_columns_of(plan: Plan) -> BundleColumns:
    bundles = chain.from_iterable(group.bundles for group in plan.groups)
    return BundleColumns(*_transposed(bundles, len(Bundle._fields)))


def _transposed(rows: Iterable[tuple[Any, ...]], width: int) -> list[tuple[Any, ...]]:
    # `zip(*rows)` would keep an iterator alive for each row, and takes three times as long.
    cells = tuple(chain.from_iterable(rows))
    return [cells[column::width] for column in range(width)]


def chunks(column: Sequence[_T], size: int) -> Iterator[tuple[_T, ...]]:
    return zip(*[iter(column)] * size, strict=False)


def differences(found: Sequence[object], expected: Sequence[object]) -> list[int]:
    """Returns the positions at which two columns of one length differ."""
    if tuple(found) == tuple(expected):
        return []
    return [at for at, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other]
