"""A table as a source of batches."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from math import inf
from typing import Any

import polars as pl

from tabload.batch.allocation import Allocate
from tabload.batch.columns import convert_table
from tabload.batch.group import BatchGroup
from tabload.batch_source import BatchSource
from tabload.dataset.lookup import Lookup
from tabload.dataset.range_index import range_indexes
from tabload.errors import TooLargeError
from tabload.forking import require_polars
from tabload.hashing import derive_identity
from tabload.indices import Rows, checked_rows
from tabload.machine import available_bytes, format_bytes
from tabload.plan.pushdown import unpruned
from tabload.store.table import Stored
from tabload.store.views import in_records, in_stores, stored_as
from tabload.table import ColumnMetadata, Table, marks_of
from tabload.waiting import Waits

_MAPPED_BYTES = 128 << 20
_counting_every_file = ContextVar("counting_every_file", default=False)


class TableSource(BatchSource):
    """It gathers from a store that holds the rows, or else runs the steps on those asked for."""

    by_batch = groups_batches = is_immutable = uses_polars = True
    stage = "gather"

    def __init__(self, table: Table) -> None:
        self.table = table
        self._stored = table if isinstance(table, Stored) else None
        self._current = table  # while no one store has the rows
        self._looked = self._opened = False
        self._storing = threading.RLock()
        # An epoch that passes through mapped rows once lets their pages go, as a scan does.
        self._forget_every, self._unforgotten = inf, 0  # in rows
        self._lookups: dict[str, Lookup] = {}
        #: The table whose row groups decide a window's order, which loaded state may have fixed.
        self.grouped = table

    def __reduce__(self) -> tuple[Any, ...]:
        stored = self._stored
        return TableSource, (self.table if stored is None else stored.standing_in_for(self.table),)

    def __len__(self) -> int:
        if self._stored is not None:
            return self._stored.rows
        require_polars()
        return len(self.table)

    def stored(self) -> Stored | None:
        """The store that already holds these very values, if there is one."""
        if self._stored is None and not self._looked and self.table.cached:
            require_polars()
            with self._storing:
                if self._stored is None and not self._looked:
                    self._stored, self._looked = stored_as(self.table), True
        return self._stored

    def open(self, randomly: bool) -> None:
        with self._storing:
            try:
                if self.stored() is None and not self._opened:
                    self._current, self._opened = in_stores(self.table), True
                    self._stored = self._current if isinstance(self._current, Stored) else None
            except TooLargeError:
                if not self.table.cached:
                    raise
                _warn_of_paging(len(self) * self.row_bytes())
        if randomly:
            self._forget_every = inf
        if randomly and self._stored is not None and self._stored.store.is_mapped:
            _warn_of_paging(self._stored.store.nbytes)

    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> BatchGroup:
        stored, rows = self.stored(), checked_rows(keys, len(self))
        if stored is not None:
            group = stored.gather(rows, sizes, allocate)
            self._unforgotten += len(rows)
            if self._unforgotten >= self._forget_every:
                self._unforgotten = 0
                stored.store.forget(0, stored.store.rows)
            return group
        table, marks = self.table, marks_of(self.table.metadata)
        columns = convert_table(self.frame(rows), marks, lambda i: table.locate(int(rows[i])))
        return BatchGroup(columns, sizes, allocate)

    def frame(self, keys: Any) -> pl.DataFrame:
        require_polars()
        table, rows = self.current(), checked_rows(keys, len(self))
        if not len(rows):
            return pl.DataFrame(schema=table.schema)
        return table.take(rows, table.schema.names())

    def lookup(self, on: str) -> Lookup:
        if on not in self._lookups:
            require_polars()
            with self._storing:
                if on not in self._lookups:
                    self.open(randomly=False)
                    self._lookups[on] = Lookup(in_records(self.current()), on)
        return self._lookups[on]

    def current(self) -> Table:
        """The cheapest table that has these rows now."""
        return self._current if self._stored is None else self._stored

    def identity(self) -> str:
        table = self.as_released() if _counting_every_file.get() else self.table
        return derive_identity(table.identity(), len(self), *_counted_columns(table))

    def stream(self, window_rows: int | None) -> Table | None:
        if (stored := self.stored()) is not None and not stored.store.has_records:
            store = stored.store
            if store.is_mapped:
                self._forget_every = min(
                    window_rows or inf, _MAPPED_BYTES * store.rows / max(store.nbytes, 1)
                )
            return None  # a window would hold copies of what it only points to
        return self.table if window_rows or self.uncached() else None

    def uncached(self) -> list[Table]:
        return [self.table] if self.stored() is None else []

    def as_table(self) -> Table:
        return self.table

    def row_groups(self) -> tuple[Rows, bool, float]:
        require_polars()
        table = self.grouped
        return table.offsets(), table.seekable, table.row_bytes(_counted_columns(table))

    def row_bytes(self) -> float:
        table = self.current()
        return table.row_bytes(table.schema.names())

    def schema(self, *, running_code: bool) -> pl.Schema | None:
        return self.current().schema if running_code or self.table.has_static_schema else None

    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self.current().metadata

    def stores(self) -> Collection[Waits]:
        return self.table.stores

    def remedy(self, streamed: bool) -> tuple[str, str]:
        if not self.table.cached:
            return "decoding the source and running its steps", "add .cache(directory)"
        if streamed:
            return "reading the cache", "move steps before .cache(), or raise num_workers"
        return "building the cache", "nothing to change, since later epochs reuse it"

    def as_released(self) -> Table:
        """Its rows as the first release saw them: in every file, even those that are ruled out."""
        return self.table if (table := unpruned(self.table)) is None else table


@contextlib.contextmanager
def counting_every_file() -> Iterator[None]:
    """Within this, every table has the identity that state from the first release knows it by."""
    token = _counting_every_file.set(True)
    try:
        yield
    finally:
        _counting_every_file.reset(token)


def _counted_columns(table: Table) -> list[str]:
    """Those that decide orders and saved state. Older states know of no pandas range index."""
    ranges = range_indexes(table)
    return [name for name in table.schema if name not in ranges]


def _warn_of_paging(size: float) -> None:
    if size > (free := available_bytes()):
        warnings.warn(
            f"this cache ({format_bytes(size)}) is larger than free memory ({format_bytes(free)}), "
            'so random reads will wait on the disk. shuffle="window" reads it in long runs.',
            stacklevel=2,
        )
