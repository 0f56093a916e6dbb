"""Chosen rows of an Arrow table that may be far larger than memory."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.indices import Rows
from tabload.io.convert import check_columns, frame_from_arrow, polars_dtype, validate
from tabload.io.digest import column_digest, json_digest
from tabload.io.frame import GROUP_BYTES, FrameSource, describe_schema, shape_metadata, shapes_in
from tabload.io.sizes import split_frame
from tabload.io.threads import parallel_map
from tabload.machine import rank_cores
from tabload.once import once
from tabload.table import ColumnMetadata, Source

# Saved loader states depend on both.
_SAMPLE_ROWS = 128
_SAMPLED_FROM_BYTES = 64 << 20


class Holder(Protocol):
    """It has a table, and pickles without the table's bytes if they are mapped from files."""

    @property
    def table(self) -> pa.Table: ...


class ArrowRowsSource(Source):
    """Unlike a `FrameSource`, it converts rows only as they are read, and keeps none."""

    seekable = True

    def __init__(
        self, holder: Holder, columns: Sequence[str], rows: Rows | None, *, is_mapped: bool
    ) -> None:
        """`rows` has the table's row for each of its own, or is None for all in order."""
        self._holder, self._rows, self._is_mapped = holder, rows, is_mapped
        fields = holder.table.select(columns).schema
        self._schema = pl.Schema({field.name: polars_dtype(field) for field in fields})
        self._metadata = shape_metadata(fields)
        height = holder.table.num_rows if rows is None else len(rows)
        spread = np.linspace(0, height - 1, min(height, _SAMPLE_ROWS)).astype(np.int64)
        sample = FrameSource(self.take(spread, columns))
        self._widths = {name: sample.row_bytes([name]) for name in columns}
        self._sample_digest = sample.identity()
        self._group_rows = max(int(GROUP_BYTES / max(self.row_bytes(columns), 1)), 1)
        self._offsets = np.append(np.arange(0, height, self._group_rows, dtype=np.int64), height)

    @property
    def schema(self) -> pl.Schema:
        return self._schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._metadata

    def offsets(self) -> Rows:
        return self._offsets

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(self._widths.get(name, 8) for name in columns)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        check_columns(self._schema, columns)
        stop = min(stop, len(self))
        for first in range(start, stop, self._group_rows):
            last = min(first + self._group_rows, stop)
            if self._rows is None and columns:
                yield from split_frame(self._slice(first, last, columns))
            else:
                yield from split_frame(self.take(np.arange(first, last), columns))

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        check_columns(self._schema, columns)
        if not columns:
            return pl.DataFrame(height=len(rows))
        if not len(rows):
            return self._slice(0, 0, columns)
        # Batch by batch, since Arrow's own `take` would first join each column's chunks.
        wanted, places = np.unique(
            rows if self._rows is None else self._rows[rows], return_inverse=True
        )
        batches, starts = self._batches
        numbers = np.searchsorted(starts, wanted, "right") - 1
        within, names = pa.array(wanted - starts[numbers]), list(columns)
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(wanted)]
        parts = [
            _take(batches[numbers[first]].select(names), within.slice(first, last - first))
            for first, last in pairwise(cuts)
        ]
        return _converted(pa.Table.from_batches(parts))[places]

    def identity(self) -> str:
        return self._identity

    @once
    def _identity(self) -> str:
        if self._holder.table.num_rows * sum(self._widths.values()) < _SAMPLED_FROM_BYTES:
            return self._content()
        return json_digest(len(self), self._sample_digest, self._rows_digest())

    def cache_key(self) -> str:
        # A table in memory is hashed afresh: it may lie in a NumPy array that has been written to.
        content = self._kept_content if self._is_mapped else self._content()
        return json_digest(self.address(), content, *shapes_in(self._metadata))

    def address(self) -> str:
        return json_digest("arrow rows", describe_schema(self._schema))

    @once
    def _kept_content(self) -> str:
        return self._content()

    def _content(self) -> str:
        """The table is hashed in its own order, in which its files are quickest to read."""
        names, height = self._schema.names(), self._holder.table.num_rows

        def group_digest(first: int) -> list[str]:
            group = self._slice(first, min(first + self._group_rows, height), names)
            return [column_digest(column) for column in group]

        groups = parallel_map(group_digest, range(0, height, self._group_rows), rank_cores())
        return json_digest(len(self), names, groups, self._rows_digest())

    def _rows_digest(self) -> str:
        if self._rows is None:
            return ""
        return hashlib.sha256(np.ascontiguousarray(self._rows, "<i8").data).hexdigest()

    def _slice(self, first: int, last: int, columns: Sequence[str]) -> pl.DataFrame:
        return _converted(self._holder.table.select(columns).slice(first, last - first))

    @once
    def _batches(self) -> tuple[list[pa.RecordBatch], Rows]:
        """The table's batches, and the first row of each."""
        batches = self._holder.table.to_batches()
        return batches, np.cumsum([0, *map(len, batches)])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if "_batches" not in name}


def _take(batch: pa.RecordBatch, rows: pa.Array) -> pa.RecordBatch:
    def take(column: pa.Array) -> pa.Array:
        try:
            return column.take(rows)
        except pa.ArrowNotImplementedError:  # string views, which polars takes without a copy
            return pl.Series(column).gather(pl.Series(rows)).to_arrow()

    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        return pa.record_batch(list(map(take, batch.columns)), batch.schema.names)


def _converted(table: pa.Table) -> pl.DataFrame:
    validate(table)
    return frame_from_arrow(table)
