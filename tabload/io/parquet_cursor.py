"""Decoding Parquet with pyarrow, a little at a time."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from tabload.io.convert import validate
from tabload.io.parquet_footer import ParquetFooter, open_reader
from tabload.table import CHUNK_BYTES

# After a filter, a scan starts up to this many rows before the end of the last one.
_REWIND_ROWS = 1024
# Dictionaries hide the size of strings, so a first few rows are decoded to learn it.
_PROBE_ROWS = 256


class Cursor:
    """An open reader over consecutive row groups, which a later scan can continue from."""

    def __init__(
        self,
        footer: ParquetFooter,
        groups: range,
        columns: Sequence[str],
        row_bytes: float,
        stop: int,
        int96_unit: str,
    ) -> None:
        self._footer = footer
        self._next = int(footer.offsets[groups.start])
        self.end = int(footer.offsets[groups.stop])
        leaves = footer.leaves(columns)
        whole = stop >= self.end and (self.end - self._next) * row_bytes <= CHUNK_BYTES
        self._reader = open_pages(footer, int96_unit, whole=whole)
        self._batches = self._reader.iter_batches(1, list(groups), leaves, use_threads=False)
        self._tail: pa.Table | None = None
        self._varies = any(footer.columns[name].width is None for name in columns)
        self._step = _rows_in_step(row_bytes)
        if self._varies:
            self._step = min(self._step, _PROBE_ROWS)

    def distance(self, row: int) -> int:
        """How many rows must be skipped to reach `row`; negative if a new cursor does better."""
        first = self._next - (0 if self._tail is None else len(self._tail))
        group_start = self._footer.offsets[self._footer.group_of(row)]
        usable = first <= row < self.end and self._next >= group_start
        return max(row - self._next, 0) if usable else -1

    def read(self, start: int, stop: int) -> pa.Table:
        """At least one row from `start`, and none from `stop` on."""
        if start < self._next:
            assert self._tail is not None
            return self._tail.slice(len(self._tail) - (self._next - start), stop - start)
        while self._next < start:
            self._tail = None
            self._advance(start - self._next)
        table = self._advance(stop - start)
        near_stop = stop < self.end and stop - self._next < _REWIND_ROWS
        self._tail = _last_rows(self._tail, table) if near_stop else None
        return table

    def _advance(self, rows: int) -> pa.Table:
        self._reader.set_batch_size(min(rows, self._step))
        batch = next(self._batches, None)
        if batch is None or not 0 < len(batch) <= rows:
            raise self._footer.file.corrupt("it holds other rows than its footer counts")
        if self._varies:
            validate(batch)
            self._step = _rows_in_step(batch.nbytes / len(batch))
        self._next += len(batch)
        return pa.Table.from_batches([batch])


def _last_rows(earlier: pa.Table | None, table: pa.Table) -> pa.Table:
    """A copy, since a slice would keep a whole batch alive while its cursor is parked."""
    rows = min(_REWIND_ROWS, _rows_in_step(table.nbytes / len(table)))
    both = table if earlier is None else pa.concat_tables([earlier, table])
    batches = both.slice(max(len(both) - rows, 0)).to_batches()
    return pa.Table.from_batches([pa.concat_batches(batches)])


def _rows_in_step(row_bytes: float) -> int:
    return max(int(CHUNK_BYTES / 4 / max(row_bytes, 1)), 1)


def open_pages(footer: ParquetFooter, unit: str, *, whole: bool) -> pq.ParquetReader:
    """A reader that takes each column chunk `whole`, or else through a small buffer."""
    file = footer.file
    if file.storage.local:
        source, buffer_size = pa.OSFile(os.fsencode(file.path)), 64 << 10
    else:
        source, buffer_size = file.as_arrow(), 256 << 10
    return open_reader(
        source,
        footer.metadata,
        buffer_size=0 if whole else buffer_size,
        coerce_int96_timestamp_unit=unit,
    )
