"""Some rows and columns of a store, as a table for further steps and as a source of batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.batch.allocation import Allocate
from tabload.batch.canonical import in_stored_order
from tabload.batch.columns import Locate, export, nowhere
from tabload.batch.group import BatchGroup
from tabload.errors import CacheError
from tabload.indices import Rows
from tabload.internals.polars import to_extension
from tabload.io.digest import json_digest
from tabload.io.frame import describe_schema
from tabload.region import Region
from tabload.store.records import Store
from tabload.table import CHUNK_BYTES, ColumnMetadata, Source, Table, View, frame_of, marks_of

_GROUP_BYTES = CHUNK_BYTES // 4


class Stored(Source):
    seekable = cached = True

    def __init__(
        self,
        store: Store,
        metadata: Mapping[str, ColumnMetadata],
        identity: str | Callable[[], str],
        locate: Locate = nowhere,
        columns: Mapping[str, str] | None = None,
        rows: Rows | None = None,
    ) -> None:
        """`identity` may be a function, since working it out can take a read of the source.

        `columns` and `rows` choose from the store's, as a `View` does.
        """
        self.store, self.rows = store, store.rows if rows is None else len(rows)
        self._metadata, self._identity, self._locate = metadata, identity, locate
        whole = store.layout.schema
        self.columns = {name: name for name in whole} if columns is None else dict(columns)
        self._schema = pl.Schema({name: whole[ours] for name, ours in self.columns.items()})
        self._marks = marks_of(metadata)
        self._chosen = None if rows is None else Region(rows.view(np.uint8))
        self._scan_rows = max(_GROUP_BYTES * store.rows // max(store.gathered_bytes, 1), 1)
        self._offsets = np.append(np.arange(0, self.rows, self._scan_rows), self.rows)
        self._widths: dict[str, float] | None = None  # another table's estimates, by column

    def __copy__(self) -> Self:
        """Not through `__getstate__`, which works the identity out."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_identity": self.identity(), "_locate": nowhere}

    @property
    def schema(self) -> pl.Schema:
        return self._schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._metadata

    @property
    def has_every_row(self) -> bool:
        return self._chosen is None

    def offsets(self) -> Rows:
        return self._offsets

    def viewed(self, view: View, table: Table) -> Stored:
        """The rows and columns of `table`, which `view` finds in this one, without copying."""
        columns = {name: self.columns[ours] for name, ours in view.columns.items()}
        same_columns = [*columns.items()] == [*self.columns.items()]
        if view.rows is None and same_columns and table.metadata == self.metadata:
            same = copy.copy(self)
            same._identity = table.identity  # a filter counts even if it keeps every row
            return same
        rows = view.rows
        if self._chosen is not None:
            rows = self.store_rows(np.arange(self.rows) if rows is None else rows)
        return Stored(self.store, table.metadata, table.identity, table.locate, columns, rows)

    def standing_in_for(self, table: Table) -> Stored:
        """A copy that reports the groups and row sizes of `table`, which has the same rows.

        They decide the order of a window shuffle, which must survive pickling.
        """
        if table is self:
            return self
        other = copy.copy(self)
        other.seekable, other._offsets = table.seekable, table.offsets()
        other._widths = {name: table.row_bytes([name]) for name in self._schema}
        return other

    def gather(self, rows: Rows, sizes: Sequence[int], allocate: Allocate) -> BatchGroup:
        return self.store.gather(
            self.store_rows(rows),
            self.columns,
            self._marks,
            sizes,
            allocate,
            lambda i: self.locate(int(rows[i])),
        )

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        arrays = self.store.arrays(self.store_rows(rows), [self.columns[n] for n in columns])
        series = {n: _series(n, a, self._schema[n]) for n, a in zip(columns, arrays, strict=True)}
        return frame_of(series, len(rows))

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for at in range(start, stop, self._scan_rows):
            frame = self.take(rows := np.arange(at, min(at + self._scan_rows, stop)), columns)
            rows = self.store_rows(rows)
            self.store.forget(int(rows.min()), int(rows.max()) + 1)
            yield frame

    def row_bytes(self, columns: Sequence[str]) -> float:
        if self._widths is not None:
            return sum(self._widths[name] for name in columns)
        total = sum(self.store.column_bytes(self.columns[name]) for name in columns)
        return total / max(self.store.rows, 1)

    def identity(self) -> str:
        if not isinstance(self._identity, str):
            self._identity = self._identity()
        return self._identity

    def locate(self, row: int) -> str | None:
        return self._locate(row)

    def cache_key(self) -> str:
        raise CacheError(
            "this dataset is a copy of rows from another process, which cannot be fingerprinted. "
            "Pass cache(directory, version=...) and change the version whenever the rows change."
        )

    def address(self) -> str:
        return json_digest(self.identity(), describe_schema(self._schema))

    def store_rows(self, rows: Rows) -> Rows:
        return rows if self._chosen is None else self._chosen.data.view(np.int64).take(rows)


def _series(name: str, array: pa.Array, dtype: pl.DataType) -> pl.Series:
    if isinstance(dtype, pl.BaseExtension):
        array = in_stored_order(array, export(pl.DataFrame(schema={"a": dtype})).field(0).type)
    series = pl.Series(name, array)
    if isinstance(dtype, pl.BaseExtension) and series.dtype != dtype:
        return to_extension(series, dtype)
    return series if series.dtype == dtype else series.cast(dtype)  # categories are kept as text
