"""Keeps a plan's workers and bundles as columns of numbers, and makes an object of each only when asked.

Planning, checking and storing a plan all work on whole columns, so a large job costs them no such objects.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, TypeVar, overload

_Row = TypeVar("_Row", bound=tuple[Any, ...])

NONE = -1


class Column(NamedTuple):
    """Each number is a position in `values`. With no `values` it stands for itself, and NONE for None."""

    numbers: "array[int]"
    values: Sequence[Any] | None = None

    @staticmethod
    def of(cells: Iterable[Hashable]) -> "Column":
        """Lists each different value once, in the order in which they appear."""
        seen: dict[Hashable, int] = {}
        return Column(array("q", [seen.setdefault(cell, len(seen)) for cell in cells]), list(seen))

    def cells(self) -> Iterable[Any]:
        if self.values is not None:
            return map(self.values.__getitem__, self.numbers)
        # The rows of a run share one object for their number, which saves a third of their memory.
        shared: dict[int, int | None] = {NONE: None}
        return map(shared.setdefault, self.numbers, self.numbers)


class _LikeTuple(Sequence[_Row]):
    @property
    def _rows(self) -> tuple[_Row, ...]:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> _Row: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[_Row, ...]: ...
    def __getitem__(self, index: int | slice) -> _Row | tuple[_Row, ...]:
        return self._rows[index]

    def __iter__(self) -> Iterator[_Row]:
        return iter(self._rows)

    def __eq__(self, other: object) -> bool:
        return self is other or self._rows == (other._rows if isinstance(other, _LikeTuple) else other)

    def __hash__(self) -> int:
        return hash(self._rows)

    def __repr__(self) -> str:
        return repr(self._rows)


class Rows(_LikeTuple[_Row]):
    """Named tuples of one `kind`, with a column for each of its fields."""

    def __init__(self, kind: type[_Row], columns: Sequence[Column]) -> None:
        if len({len(each.numbers) for each in columns}) != 1:
            raise ValueError("a column has the wrong length")
        self._kind, self.columns = kind, columns

    @staticmethod
    def of(kind: type[_Row], rows: Iterable[_Row], numeric: Iterable[bool]) -> "Rows[_Row]":
        """`numeric` says for each field whether it holds only positions and None."""
        listed = list(rows)
        columns = [
            Column(array("q", [NONE if row[at] is None else row[at] for row in listed]))
            if is_numeric
            else Column.of(row[at] for row in listed)
            for at, is_numeric in enumerate(numeric)
        ]
        return Rows(kind, columns)

    def column(self, field: str) -> Column:
        position: int = self._kind._fields.index(field)  # type: ignore[attr-defined]
        return self.columns[position]

    @cached_property
    def _rows(self) -> tuple[_Row, ...]:
        cells = zip(*(each.cells() for each in self.columns), strict=True)
        # This takes a third of the time that calling the class does.
        return tuple(map(tuple.__new__, repeat(self._kind), cells))

    def __len__(self) -> int:
        return len(self.columns[0].numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the columns travel to and from the planning processes."""
        return Rows, (self._kind, self.columns)


class RowRange(_LikeTuple[_Row]):
    """Some consecutive rows, such as one group's among all the bundles of a plan."""

    def __init__(self, whole: Rows[_Row], start: int, stop: int) -> None:
        self.whole, self.start, self.stop = whole, start, stop

    @cached_property
    def _rows(self) -> tuple[_Row, ...]:
        return self.whole[self.start : self.stop]

    def __len__(self) -> int:
        return self.stop - self.start

    def __reduce__(self) -> tuple[Any, ...]:
        return RowRange, (self.whole, self.start, self.stop)
