"""Tables with one schema, end to end."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from tabload.hashing import digest
from tabload.indices import Rows
from tabload.once import once
from tabload.table import ColumnMetadata, Held, Table, gather_frame
from tabload.waiting import Waits


class Concat(Table):
    def __init__(self, parents: Sequence[Table]) -> None:
        self.parents = parents
        self.seekable = all(parent.seekable for parent in parents)

    @property
    def schema(self) -> pl.Schema:
        return self.parents[0].schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self.parents[0].metadata

    @once
    def _starts(self) -> Rows:
        return np.cumsum([0, *map(len, self.parents)])

    @once
    def _offsets(self) -> Rows:
        parts = zip(self.parents, self._starts, strict=False)
        return np.concatenate([[0], *(parent.offsets()[1:] + at for parent, at in parts)])

    def offsets(self) -> Rows:
        return self._offsets

    def prepare(self, columns: Sequence[str]) -> None:
        for parent in self.parents:
            parent.prepare(columns)

    def release(self) -> None:
        for parent in self.parents:
            parent.release()

    @property
    def stores(self) -> Collection[Waits]:
        return {waits for parent in self.parents for waits in parent.stores}

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for parent, first, last in self._parts(start, stop):
            yield from parent.scan(first, last, columns)

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        parts = self._parts(start, stop)
        return [held for parent, a, b in parts for held in parent.hold_rows(a, b, columns)]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Table, int, int]]:
        while start < stop:
            number = self._parent_of(start)
            at, end = int(self._starts[number]), min(stop, int(self._starts[number + 1]))
            yield self.parents[number], start - at, end - at
            start = end

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        owners = self._starts.searchsorted(rows, "right") - 1
        frame: pl.DataFrame = pl.concat(
            self.parents[number].take(rows[owners == number] - self._starts[number], columns)
            for number in np.unique(owners)
        )
        if (np.diff(owners) >= 0).all():
            return frame
        return gather_frame(frame, np.argsort(np.argsort(owners, kind="stable")))

    def row_bytes(self, columns: Sequence[str]) -> float:
        return max(parent.row_bytes(columns) for parent in self.parents)

    def identity(self) -> str:
        return digest("concat", *(parent.identity() for parent in self.parents)).hex()

    def locate(self, row: int) -> str | None:
        number = self._parent_of(row)
        return self.parents[number].locate(row - int(self._starts[number]))

    def _parent_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, "right")) - 1
