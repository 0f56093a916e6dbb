"""Reading a table in order: batches are cut from decoded chunks, with no packing."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import polars as pl
import pyarrow as pa

from tabload import kernels
from tabload.batch.allocation import Allocate
from tabload.batch.canonical import null_mask
from tabload.batch.columns import Array, Blank, Column, convert_table, element, stored_values
from tabload.batch.group import BatchGroup
from tabload.loader.stats import Meter, timed
from tabload.plan.scanner import Scanner, runs_of_groups
from tabload.plan.stacking import tighten
from tabload.sampling.shards import Span, Spans
from tabload.store.layout import Layout, Part
from tabload.store.packing import arrow_batches
from tabload.table import Table, marks_of, pick

# A long first scan begins with this much, and doubles, so that the first batch comes early.
_FIRST_BYTES = 2 << 20


class _Chunk:
    """Decoded rows, with views of the columns that a plain copy turns into tensors."""

    def __init__(self, frame: pl.DataFrame, views: dict[str, list[Array] | None]) -> None:
        self.frame = frame
        #: One array for each column of a loose stack, or else just one.
        self.views = {name: arrays for name, arrays in views.items() if arrays}
        self.position = 0  # of its first row, among those served


class SlicedChunks:
    """`Loads` for the rows at these `spans` of a table. It holds about twice `max_rows`."""

    def __init__(
        self, table: Table, spans: list[Span], max_rows: int | None, workers: int, meter: Meter
    ) -> None:
        self.table, self._spans, self._meter = table, spans, meter
        self.columns, self.marks = table.schema.names(), marks_of(table.metadata)
        self._row_bytes = max(table.row_bytes(self.columns), 1)
        #: The columns that may have views, each with the part that holds its numbers.
        self.leaves = {
            name: (part, leaf)
            for name, part in Layout(table.schema).columns.items()
            if name not in self.marks and (leaf := part.numbers()) is not None
        }
        self._scanner = Scanner(workers and workers + 1)  # last, since it starts threads
        self._max_rows = -(-(max_rows or sys.maxsize) // (self._scanner.threads + 1))  # in a scan
        self.held = max(self._scanner.threads, 2)

    def __iter__(self) -> Iterator[tuple[_Chunk, int]]:
        position, seconds = 0, dict[str, float]()
        ahead = self._max_rows * self._row_bytes / 2
        results = self._scanner.in_order(self._scans(), self._chunks, ahead)
        while True:
            with timed(seconds, "read"):
                chunks = next(results, None)
            self._meter.produced({"read": seconds.pop("read")}, 0)
            if chunks is None:
                return
            while chunks:
                rows, chunks[0].position = chunks[0].frame.height, position
                yield chunks.pop(0), rows
                position += rows

    def source(self, parts: Sequence[tuple[_Chunk, int, int]]) -> tuple[_Slices, range]:
        (first, start, _), (last, _, stop) = parts[0], parts[-1]
        positions = range(first.position + start, last.position + stop)
        return _Slices(self, [chunk for chunk, _, _ in parts]), positions

    def close(self) -> None:
        self._scanner.close()

    def locate(self, position: int) -> str | None:
        return self.table.locate(next(Spans(self._spans).between(position, position + 1))[0])

    def _scans(self) -> Iterator[Iterator[pl.DataFrame]]:
        spans, later = self._runs(), self._runs()
        ahead = self._scanner.read_ahead(self.table, self.columns, ([span] for span in later))
        # Without a function, a whole group takes little longer than its first rows.
        rows = _FIRST_BYTES / max(self._row_bytes, 8)
        step = self._max_rows if self.table.has_static_schema else int(rows) + 1
        for number, (start, stop) in enumerate(spans):
            yield self._scan(ahead.reading(number), start, stop, step)
            step = self._max_rows

    def _runs(self) -> Iterator[Span]:
        """The spans, cut at the ends of runs of row groups, and after the very first group."""
        offsets = self.table.offsets()
        runs = runs_of_groups(self.table, self.columns, max_rows=self._max_rows)
        first = offsets.searchsorted(self._spans[0][0], "right") if self._spans else 0
        ends = offsets[sorted({min(first, len(offsets) - 1), *(last for _, last in runs)})]
        for start, stop in self._spans:
            while start < stop:
                yield start, (start := min(int(ends[ends.searchsorted(start, "right")]), stop))

    def _scan(
        self, reading: AbstractContextManager[None], start: int, stop: int, step: int
    ) -> Iterator[pl.DataFrame]:
        with reading:
            while start < stop:
                end = min(start + min(step, self._max_rows), stop)
                yield from self.table.scan_loose(start, end, self.columns)
                start, step = end, 2 * step

    def _chunks(self, frame: pl.DataFrame) -> list[_Chunk]:
        if not self.leaves:
            return [_Chunk(frame, {})]
        chunks, at = [], 0
        for batch in arrow_batches(pick(frame, list(self.leaves))):
            arrays = zip(self.leaves.items(), batch.columns, strict=True)
            views = {name: _views(array, *parts) for (name, parts), array in arrays}
            chunks.append(_Chunk(frame.slice(at, len(batch)), views))
            at += len(batch)
        return [chunk for chunk in chunks if chunk.frame.height]


def _views(array: pa.Array, part: Part, leaf: Part) -> list[Array] | None:
    """None if it has nulls that take more than a NaN."""
    assert leaf.dtype is not None
    columns = array.flatten() if pa.types.is_struct(array.type) else [array]
    while pa.types.is_fixed_size_list(columns[0].type) and not columns[0].null_count:
        columns = [columns[0].flatten()]
    views = []
    for column in columns:
        nulls = null_mask(column)
        if column.type != leaf.type or (nulls is not None and leaf.dtype.kind != "f"):
            return None
        views.append(stored_values(column, leaf.dtype, nulls))
    return views if len(views) > 1 else [views[0].reshape(len(array), *element(part.type)[1])]


class _Slices:
    """The chunks that one fetch reads. Its keys are a range of positions."""

    stage = "gather"

    def __init__(self, loads: SlicedChunks, chunks: list[_Chunk]) -> None:
        self._loads, self._chunks = loads, chunks

    def frame(self, keys: range) -> pl.DataFrame:
        return self._frame(keys, self._loads.columns)

    def take(self, keys: range, sizes: Sequence[int], allocate: Allocate) -> BatchGroup:
        loads, made = self._loads, dict[str, Any].fromkeys(self._loads.columns)
        viewed = [name for name in loads.leaves if all(name in c.views for c in self._chunks)]
        for name in viewed:
            part, leaf = loads.leaves[name]
            assert leaf.dtype is not None
            made[name] = Blank((len(keys), *element(part.type)[1]), leaf.dtype)
        if others := [name for name, column in made.items() if column is None]:
            frame = self._frame(keys, others)
            columns = convert_table(frame, loads.marks, lambda i: loads.locate(keys[i]))
            made |= _unshared(columns)
        group = BatchGroup(made, sizes, allocate)
        for chunk, start, stop in self._parts(keys):
            at = chunk.position - keys.start
            for name in viewed:
                out, views = group.columns[name][at + start : at + stop], chunk.views[name]
                if len(views) == 1:
                    out[...] = views[0][start:stop]
                else:
                    size = out.itemsize
                    fields = [(i * size, size, view[start:stop]) for i, view in enumerate(views)]
                    kernels.interleave(out, size * len(views), tuple(fields))
        return group

    def _parts(self, keys: range) -> Iterator[tuple[_Chunk, int, int]]:
        for chunk in self._chunks:
            start = max(keys.start - chunk.position, 0)
            if start < (stop := min(keys.stop - chunk.position, chunk.frame.height)):
                yield chunk, start, stop

    def _frame(self, keys: range, columns: list[str]) -> pl.DataFrame:
        schema = self._loads.table.schema
        return pl.concat(
            tighten(pick(chunk.frame, columns).slice(start, stop - start), schema)
            for chunk, start, stop in self._parts(keys)
        )


def _unshared(column: Column) -> Column:
    """Copy Arrow columns, or a batch would keep its whole chunk alive."""
    if isinstance(column, dict):
        return {name: _unshared(child) for name, child in column.items()}
    return pa.concat_arrays([column]) if isinstance(column, pa.Array) else column
