"""Loading the windows of a shuffled epoch, each into a temporary store."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice
from math import inf
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tabload.batch.allocation import Allocate, BufferPool, fresh
from tabload.dataset.source import TableSource
from tabload.indices import Rows
from tabload.loader.stats import Meter, timed
from tabload.once import once
from tabload.plan.concat import Concat
from tabload.plan.scanner import Scanner
from tabload.sampling.windows import WINDOW_BYTES, Window
from tabload.store.layout import Layout
from tabload.store.memory import MemoryBuilder
from tabload.store.packing import arrow_batches
from tabload.store.table import Stored
from tabload.table import CHUNK_BYTES, Table
from tabload.waiting import raise_if_stopped

# Later windows, which take the rest of a row group so that it is decoded once, hold this at most.
_AHEAD_BYTES = 6 * CHUNK_BYTES
_AHEAD_WINDOWS = 16


class _TooLarge(Exception):
    """The rows that have been packed show that a window will not fit."""


class _Packed(NamedTuple):
    stored: Stored
    window: Window
    order: Rows | None  # if only some of the window's rows were kept: where each is in `stored`

    def rows(self, start: int, stop: int) -> Rows:
        return self.window.places(start, stop) if self.order is None else self.order[start:stop]


class _Filling:
    """A window whose rows are being packed. With `only_served`, the others are left out."""

    def __init__(
        self, window: Window, layout: Layout, allocate: Allocate, only_served: bool = False
    ) -> None:
        self.window, self._layout, self._allocate = window, layout, allocate
        places = accumulate((b - a for stream in window.streams for a, b in stream), initial=0)
        #: For each stream: ranges of the table's rows, each with its first row's place.
        self.unread = [deque((*span, next(places)) for span in own) for own in window.streams]
        self.packed: list[int] = []  # each chunk's row count
        self._kept = self._order = None
        if only_served:
            served = window.places(0, window.stop - window.start)
            self._kept, self._order = np.unique(served, return_inverse=True)
        self.count = window.size if self._kept is None else len(self._kept)

    @once
    def builder(self) -> MemoryBuilder:
        return MemoryBuilder(self._layout, self.count, self._allocate)

    def pack(self, place: int, rows: pa.RecordBatch) -> None:
        if (kept := self._kept) is not None:
            first, last = kept.searchsorted([place, place + len(rows)]).tolist()
            place, rows = first, rows.take(kept[first:last] - place)
        self.builder.pack_batch(place, rows)
        self.packed.append(len(rows))

    def row_bytes(self) -> float:
        return self._layout.strides[0] + self.builder.spare_bytes / max(sum(self.packed), 1)

    def finish(self, table: Table) -> _Packed:
        window, kept = self.window, self._kept

        def locate(row: int) -> str | None:
            place = row if kept is None else kept[row]
            return table.locate(int(window.rows_at(np.array([place]))[0]))

        stored = Stored(self.builder.finish(), table.metadata, table.identity, locate)
        return _Packed(stored, window, self._order)


#: One scan: adjoining ranges of rows, each with its place and the window that it belongs to.
_Read = list[tuple[int, int, int, _Filling]]


class PackedWindows:
    """`Loads` for a shuffle.

    A window's rows are fixed by the order, but its bytes are not known until it is read. One that
    turns out too large is read several times, keeping only the rows that are served next.
    """

    held = 2

    def __init__(
        self,
        table: Table,
        windows: Callable[[], Iterator[Window]],
        workers: int,
        sized_by_user: bool,
        meter: Meter,
    ) -> None:
        self._table, self._windows, self._meter = table, windows(), meter
        self._layout, self._columns = Layout(table.schema), table.schema.names()
        self._row_bytes: float = self._layout.strides[0]  # as seen
        self._scanner = Scanner(workers and workers + 1)
        self._max_bytes = self._scanner.window_bytes(inf if sized_by_user else 1.25 * WINDOW_BYTES)
        # With a function, decoding twice matters little, and a long read would stall training.
        fills_ahead = table.has_static_schema and not table.seekable
        self._ahead_bytes = fills_ahead * self._scanner.window_bytes(2 * _AHEAD_BYTES) / 2
        reads = (chain.from_iterable(window.streams) for window in windows())
        self._read_ahead = self._scanner.read_ahead(table, self._columns, reads)
        self._memory: Allocate = BufferPool(keep_bytes=int(self._ahead_bytes) or 1)

    def __iter__(self) -> Iterator[tuple[_Packed, int]]:
        ahead = deque[_Filling]()
        for number in itertools.count():
            if not (ahead := ahead or deque(map(self._filling, islice(self._windows, 1)))):
                return
            with self._read_ahead.reading(number):
                if not number:
                    self._keep_shared_groups(ahead[0].window)
                yield from self._next_window(ahead)

    def _keep_shared_groups(self, first: Window) -> None:
        """Where a stream begins inside a row group, the one before it ends there, much later."""
        starts = [stream[0][0] for stream in first.streams[1:] if stream]
        inside = np.setdiff1d(starts, self._table.offsets()).tolist()
        self._read_ahead.keep((row, row + 1) for row in inside)

    def _next_window(self, ahead: deque[_Filling]) -> Iterator[tuple[_Packed, int]]:
        """Load the first of these windows, in parts if need be, and leave the others there."""
        window, estimate = ahead[0].window, self._table.row_bytes(self._columns)
        while window.size * self._row_bytes <= self._max_bytes:
            window_bytes = window.size * max(self._row_bytes, estimate)
            count = 1 + int(min(self._ahead_bytes / window_bytes, _AHEAD_WINDOWS))
            ahead.extend(map(self._filling, islice(self._windows, max(count - len(ahead), 0))))
            try:
                later = list(islice(ahead, 1, count))
                yield self._load(ahead.popleft(), later), window.stop - window.start
                return
            except _TooLarge:
                self._ahead_bytes, windows = 0, [window, *(other.window for other in ahead)]
                ahead.clear()
                ahead.extend(map(self._filling, windows))
        ahead.popleft()
        yield from self._in_parts(window)

    def source(self, parts: Sequence[tuple[_Packed, int, int]]) -> tuple[TableSource, Rows]:
        stores = [packed.stored for packed, _, _ in parts]
        rows = [packed.rows(start, stop) for packed, start, stop in parts]
        if len(parts) == 1:
            return TableSource(stores[0]), rows[0]
        starts = np.cumsum([0, *(stored.rows for stored in stores[:-1])])
        return TableSource(Concat(stores)), np.concatenate([*map(np.add, rows, starts)])

    def close(self) -> None:
        self._scanner.close()
        self._memory = fresh  # gives the spare windows up

    def _filling(self, window: Window, only_served: bool = False) -> _Filling:
        return _Filling(window, self._layout, self._memory, only_served)

    def _in_parts(self, window: Window) -> Iterator[tuple[_Packed, int]]:
        start = window.start
        while start < window.stop:
            stop = min(start + int(self._max_bytes / 2 / self._row_bytes) + 1, window.stop)
            part = replace(window, start=start, stop=stop)
            try:
                yield self._load(self._filling(part, only_served=True), []), stop - start
            except _TooLarge:
                continue
            start = stop

    def _load(self, filling: _Filling, ahead: list[_Filling]) -> _Packed:
        streams = [self._reads(filling, ahead, stream) for stream in range(len(filling.unread))]
        # Where there are more threads than streams, a stream's row groups are read side by side.
        tasks = [[read] for reads in streams for read in reads]
        if self._scanner.threads <= len(streams):
            tasks = [reads for reads in streams if reads]
        seconds: dict[str, float] = {}
        with timed(seconds, "read"):
            deque(self._scanner.map(partial(self._scan, filling, len(ahead)), tasks), 0)
        self._meter.produced(seconds, 0)
        self._row_bytes = filling.row_bytes()
        return filling.finish(self._table)

    def _reads(self, filling: _Filling, ahead: list[_Filling], stream: int) -> list[_Read]:
        """A stream's part of a window. The last goes on to the end of its row group, if it can."""
        reads = [[(*span, filling)] for span in filling.unread[stream]]
        if reads:
            last, offsets = reads[-1], self._table.offsets()
            end = int(offsets[offsets.searchsorted(last[0][1])])
            # A longer read would be decoded in several chunks in any case.
            end = min(end, last[0][0] + int(1.25 * CHUNK_BYTES / max(self._row_bytes, 1)))
            for later in ahead:
                unread, at = later.unread[stream], last[-1][1]
                if at >= end or not unread or unread[0][0] != at:
                    break
                _, stop, place = unread.popleft()
                last.append((at, min(stop, end), place, later))
                if end < stop:
                    unread.appendleft((end, stop, place + end - at))
        return reads

    def _scan(self, next_up: _Filling, windows_ahead: int, reads: list[_Read]) -> None:
        for read in reads:
            row = read[0][0]
            frames = self._table.scan_loose(row, read[-1][1], self._columns)
            for batch in chain.from_iterable(map(arrow_batches, frames)):
                for first, last, place, filling in read:
                    start, stop = max(first, row), min(last, row + len(batch))
                    if start < stop:
                        filling.pack(place + start - first, batch.slice(start - row, stop - start))
                        self._check_size(filling, 0 if filling is next_up else windows_ahead)
                row += len(batch)
                del batch
                raise_if_stopped()

    def _check_size(self, filling: _Filling, windows_ahead: int) -> None:
        spare, row_bytes = filling.builder.spare_bytes, filling.row_bytes()
        grows_too_far = spare > self._max_bytes / 8 and filling.count * row_bytes > self._max_bytes
        if (grows_too_far and filling.count > 1) or spare * windows_ahead > 2 * _AHEAD_BYTES:
            self._row_bytes = max(self._row_bytes, row_bytes)
            raise _TooLarge
