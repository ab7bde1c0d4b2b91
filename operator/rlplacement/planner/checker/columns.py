"""Reads a plan's workers and bundles as arrays, because whole columns compare quickly."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rlplacement.api.plan import Plan, PlannedComponent
from rlplacement.api.rows import Column
from rlplacement.api.spec import Component, PlacementSpec

# Ray counts resources in these steps, and whole numbers of them add up exactly.
STEPS = 10_000
Numbers = NDArray[np.int64]


class Columns:
    """One component's spec and plan. Under RayDefault, hosts, groups and bundle indices may be -1."""

    def __init__(self, spec: Component, planned: PlannedComponent) -> None:
        self.spec, self.planned, self.name = spec, planned, spec.name
        replicas, ranks, hosts, self.gpu_sets, groups, indices, self._peers = planned.rows.columns
        self.replicas, self.ranks, self.hosts, self.groups, self.bundle_indices = (
            np.asarray(each.numbers) for each in (replicas, ranks, hosts, groups, indices)
        )

    @cached_property
    def gpus(self) -> Numbers:
        """Has a row for each worker, and so needs a plan whose structure is sound."""
        return flattened(self.gpu_sets)[1].reshape(len(self), -1)

    @cached_property
    def peers(self) -> tuple[Numbers, Numbers]:
        return flattened(self._peers)

    def __len__(self) -> int:
        return len(self.ranks)

    def worker(self, position: int) -> str:
        return f"{self.name} replica {self.replicas[position]} rank {self.ranks[position]}"


def columns_of(spec: PlacementSpec, plan: Plan) -> dict[str, Columns]:
    """Returns the components that the spec and the plan both have, by name."""
    planned = {each.name: each for each in plan.components}
    return {each.name: Columns(each, planned[each.name]) for each in spec.components if each.name in planned}


def flattened(column: Column) -> tuple[Numbers, Numbers]:
    """Takes a column of tuples, and returns the row of each of their items, and the items."""
    values, numbers = column.values or (), np.asarray(column.numbers)
    lengths = np.fromiter(map(len, values), np.int64)
    rows = np.repeat(np.arange(len(numbers)), own := lengths[numbers])
    offsets = lengths.cumsum()[numbers] - own.cumsum()
    return rows, np.fromiter(chain.from_iterable(values), np.int64)[offsets[rows] + np.arange(len(rows))]


def numbered(values: Sequence[Hashable], known: dict[Hashable, int]) -> Numbers:
    """Gives equal values the same number, and adds new ones to `known`."""
    return np.array([known.setdefault(value, len(known)) for value in values], np.int64)


def where(test: NDArray[np.bool_]) -> list[int]:
    return np.flatnonzero(test).tolist()


def uneven_runs(column: Numbers, size: int) -> list[int]:
    """Cuts a column into runs of this size, and returns the start of each whose values differ."""
    runs = column[: len(column) // size * size].reshape(-1, size)
    return [run * size for run in where((runs != runs[:, :1]).any(axis=1))]


def repeated(values: Numbers) -> list[int]:
    ordered = np.sort(values, kind="stable")
    return sorted(set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()))
