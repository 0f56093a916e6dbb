"""The threads that decode a table, and the ways to read a whole one."""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from math import inf
from typing import Any, TypeVar

import numpy as np
import polars as pl

from tabload.errors import TooLargeError
from tabload.forking import require_polars
from tabload.machine import (
    available_bytes,
    format_bytes,
    rank_bytes,
    rank_cores,
    usable_cores,
    warn_beyond_share,
)
from tabload.once import once
from tabload.plan.expressions import has_categories
from tabload.plan.read_ahead import Read, ReadAhead
from tabload.table import CHUNK_BYTES, Table
from tabload.waiting import raise_if_stopped, wait_or_stop
from tabload.workers.handoff import Handoff
from tabload.workers.pool import WorkerSetup
from tabload.workers.threads import ThreadPool

T = TypeVar("T")
OnChunk = Callable[[int, pl.DataFrame], None]  # gets a chunk and the number of its first row

# A thread holds a chunk, the pages that it came from, and what the steps make of it.
_THREAD_BYTES = 8 * CHUNK_BYTES
_WINDOW_SHARE = 0.4
_READ_AHEAD_BYTES = 512 << 20
_SMALLEST_RUN_BYTES = 8 << 20
# A whole-table step holds its inputs, its results, and polars' temporaries between them.
_WORKING_COPIES = 2.5


def scan_threads(alone: bool = False) -> int:
    """The most that this rank may start. One that works `alone` takes the whole machine."""
    cores, budget = (usable_cores(), available_bytes()) if alone else (rank_cores(), rank_bytes())
    # One more than the cores, since a thread idles while polars decodes for it.
    return max(min(cores + 1, budget // _THREAD_BYTES), 1)


class Scanner:
    """Runs scans within one budget: this rank's share of the cores and of the free memory.

    It starts up to `threads`. With none, scans run on the calling thread. A rank that works `alone`
    takes the whole machine.
    """

    def __init__(self, threads: int, *, alone: bool = False) -> None:
        require_polars()
        self._alone = alone
        self._pool: ThreadPool | None = None
        self._read_aheads: list[ReadAhead] = []
        self.threads = 0
        if threads:
            self.threads = count = min(threads, scan_threads(alone))
            self._pool = ThreadPool(WorkerSetup(operator.call), count, any_worker=True)

    @once
    def _budget(self) -> int:
        return available_bytes() if self._alone else rank_bytes()

    def window_bytes(self, wanted: float) -> float:
        """How much one window may hold, given that two are in memory beside the chunks."""
        return min(wanted, max(self._budget * _WINDOW_SHARE, _THREAD_BYTES))

    def read_ahead(self, table: Table, columns: Sequence[str], reads: Iterable[Read]) -> ReadAhead:
        """Download for these reads ahead of time, until the scanner closes."""
        budget = min(_READ_AHEAD_BYTES, self._budget / 8) if table.stores else 0
        self._read_aheads.append(ahead := ReadAhead(table, columns, reads, budget))
        return ahead

    @classmethod
    def for_runs(cls, count: int, *, alone: bool = False) -> Scanner:
        return cls(count if count > 1 else 0, alone=alone)

    def __enter__(self) -> Scanner:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:  # they may be writing to something that is about to be deleted
            self._pool.close(patience=threading.TIMEOUT_MAX)
        self.close()

    def close(self) -> None:
        """Stop without waiting long. A busy thread ends with the chunk that it is on."""
        if self._pool is not None:
            self._pool.close()
        for ahead in self._read_aheads:
            ahead.close()

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """`function` of each item, in order, with a few results for each thread waiting."""
        if self._pool is None:
            yield from map(function, items)
            return
        submitted = (self._pool.submit(partial(function, item), 0) for item in items)
        pending: deque[Future[T]] = deque(islice(submitted, 32 * self.threads))
        while pending:
            wait_or_stop([pending[0]])
            pending.extend(islice(submitted, 1))
            yield pending.popleft().result()

    def in_order(
        self,
        scans: Iterable[Iterator[pl.DataFrame]],
        function: Callable[[pl.DataFrame], T],
        ahead_bytes: float = inf,
    ) -> Iterator[T]:
        """`function` of every chunk, in order. Later scans run ahead by a chunk or two."""
        if (pool := self._pool) is None:
            for frames in scans:
                yield from map(function, frames)
            return

        def weighed(frame: pl.DataFrame) -> tuple[T, float]:
            return function(frame), frame.estimated_size()

        def start(frames: Iterator[pl.DataFrame]) -> Handoff[T]:
            handoff = Handoff[T](min(ahead_bytes, CHUNK_BYTES // 2), pool.stopped)
            pool.submit(partial(handoff.fill, map(weighed, frames)), 0)
            return handoff

        started = map(start, scans)
        running = deque(islice(started, 2 * self.threads))
        while running:
            yield from running.popleft()
            running.extend(islice(started, 1))


def runs_of_groups(
    table: Table, columns: Sequence[str], kinds: Any = None, max_rows: float = inf
) -> list[tuple[int, int]]:
    """Ranges of row groups. Small ones of one kind are merged, since a scan has a fixed cost."""
    offsets = table.offsets().tolist()
    breaks = {len(offsets) - 1, *(() if kinds is None else np.flatnonzero(np.diff(kinds)) + 1)}
    enough = min(_SMALLEST_RUN_BYTES / max(table.row_bytes(columns), 8), max_rows)
    runs, first = [], 0
    for last in range(1, len(offsets)):
        if last in breaks or offsets[last] - offsets[first] >= enough:
            runs.append((first, last))
            first = last
    return runs


def _rows_of_runs(table: Table, columns: Sequence[str]) -> list[tuple[int, int]]:
    offsets = table.offsets().tolist()
    return [(offsets[first], offsets[last]) for first, last in runs_of_groups(table, columns)]


def scan_all(
    table: Table,
    columns: Sequence[str],
    on_chunk: OnChunk,
    *,
    loose: bool = False,
    alone: bool = False,
    threads: int | None = None,
) -> None:
    """Pass on every chunk, from several threads and in any order. `loose` is for the packer."""
    require_polars()
    table.prepare(columns)
    spans, scan = _rows_of_runs(table, columns), table.scan_loose if loose else table.scan

    def read(number: int) -> None:
        row, stop = spans[number]
        with ahead.reading(number):
            for frame in scan(row, stop, columns):
                on_chunk(row, frame)
                row += frame.height
                del frame
                raise_if_stopped()

    with Scanner.for_runs(min(len(spans), threads or len(spans)), alone=alone) as scanner:
        ahead = scanner.read_ahead(table, columns, ([span] for span in spans))
        deque(scanner.map(read, range(len(spans))), 0)


def map_in_order(
    table: Table, columns: Sequence[str], function: Callable[[pl.DataFrame], T]
) -> Iterator[T]:
    """`function` of every chunk, in order. It runs on the threads that read."""
    require_polars()
    table.prepare(columns)
    spans, schema = _rows_of_runs(table, columns), table.schema

    def scan(number: int) -> Iterator[pl.DataFrame]:
        with ahead.reading(number):
            yield from table.scan(*spans[number], columns)

    # A Categorical's codes follow the order in which it is read, so one thread reads it.
    one_thread = any(has_categories(schema[name]) for name in columns)
    with Scanner.for_runs(1 if one_thread else len(spans)) as scanner:
        ahead = scanner.read_ahead(table, columns, ([span] for span in spans))
        yield from scanner.in_order(map(scan, range(len(spans))), function)


def scan_in_order(table: Table, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Every row in order."""
    return map_in_order(table, columns, lambda frame: frame)


def collect(table: Table, columns: Sequence[str], purpose: str) -> pl.DataFrame:
    """Whole columns in memory, or an early error if they will not fit."""
    needed, free = len(table) * table.row_bytes(columns) * _WORKING_COPIES, available_bytes()
    if needed > free:
        listed = ", ".join(map(repr, columns[:8])) + (", ..." if len(columns) > 8 else "")
        raise TooLargeError(
            f"{purpose} needs all of {listed} in memory, about {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free. Use row-wise steps (tl.features fits statistics in "
            "a streaming pass), or fewer rows or columns."
        )
    warn_beyond_share(needed, purpose, "With .cache(directory) after it, only one rank does.")
    chunks = list(scan_in_order(table, columns))
    return pl.concat(chunks or [pl.DataFrame(schema={n: table.schema[n] for n in columns})])
