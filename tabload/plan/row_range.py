"""A run of a source's rows, as a table of its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from tabload.hashing import derive_identity
from tabload.indices import Rows
from tabload.table import Bounds, ColumnMetadata, Held, Table
from tabload.waiting import Waits


class RowRange(Table):
    def __init__(self, source: Table, start: int, stop: int) -> None:
        self._source, self._start, self.seekable = source, start, source.seekable
        offsets = source.offsets()
        first, last = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        self._groups = slice(first, last)
        self._offsets: Rows = np.clip(offsets[first : last + 1], start, stop) - start

    @property
    def schema(self) -> pl.Schema:
        return self._source.schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._source.metadata

    @property
    def stores(self) -> Collection[Waits]:
        return self._source.stores

    def offsets(self) -> Rows:
        return self._offsets

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self._source.scan(self._start + start, self._start + stop, columns)

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        return self._source.hold_rows(self._start + start, self._start + stop, columns)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self._source.row_bytes(columns)

    def identity(self) -> str:
        return derive_identity(self._source.identity(), "range", self._start, len(self))

    def bounds(self, column: str) -> Bounds | None:
        if (whole := self._source.bounds(column)) is None:
            return None
        return Bounds(whole.low[self._groups], whole.high[self._groups], whole.constant)

    def locate(self, row: int) -> str | None:
        return self._source.locate(self._start + row)
