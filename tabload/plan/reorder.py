"""Steps that give their input's rows in another order: the base of `sort`, and `take`."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tabload.hashing import derive_identity
from tabload.indices import Rows, checked_rows, from_either_end, integer_rows
from tabload.io import LazySource
from tabload.once import once
from tabload.plan.masked import Masked
from tabload.plan.scanner import collect
from tabload.plan.step import Step
from tabload.plan.subset import Subset
from tabload.plan.tree import post_order
from tabload.table import CHUNK_BYTES, Table, by_name, frame_of, gather_frame

_GROUP_ROWS = 1 << 16


@dataclass(eq=False, repr=False)
class Reorder(Step):
    """Unless its input is cached, it holds the columns that are read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seekable = True
        self._held: dict[str, pl.Series] = {}
        self._holding = threading.Lock()

    @abstractmethod
    def find_order(self) -> Rows:
        """The input's row for each of its own."""

    def row_count(self) -> int:
        return len(self.input)

    def own_offsets(self, later: Sequence[Step]) -> Rows:
        rows = self.row_count()
        return np.append(np.arange(0, rows, _GROUP_ROWS), rows)

    def own_identity(self) -> str:
        order = self._order.astype("<i8", copy=False)
        return derive_identity(self.input.identity(), self.tag, order.tobytes())

    def scan_loose(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        step = max(int(CHUNK_BYTES / max(self.row_bytes(columns), 8)), 1)
        for at in range(start, stop, step):
            yield self.take(np.arange(at, min(at + step, stop)), columns)

    def input_rows(self, rows: Rows) -> Rows | None:
        return self._order[rows] if self.cached else None

    def take_unaided(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        self.hold(columns)
        held = frame_of({name: self._held[name] for name in columns}, len(self.input))
        return gather_frame(held, self._order[rows])

    def input_row_near(self, row: int) -> int:
        return int(self._order[row])

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        return [name for name in columns if name not in self._held]

    def hold(self, columns: Sequence[str]) -> None:
        self._order  # noqa: B018
        with self._holding:
            if not self.cached and (missing := [n for n in columns if n not in self._held]):
                self._held |= by_name(collect(self.input, missing, self.tag).rechunk())

    def drop(self) -> None:
        self._held = {}

    @once
    def _order(self) -> Rows:
        return self.find_order()


@dataclass(eq=False, repr=False)
class Take(Reorder):
    rows: Rows

    tag = "take"

    def find_order(self) -> Rows:
        return self.rows

    def row_count(self) -> int:
        return len(self.rows)


def taken(table: Table, indices: Any) -> Step:
    """These rows of a table. Ascending ones stream; of others, only those taken are held."""
    rows = (
        checked_rows(indices, len(table)) if isinstance(indices, slice) else integer_rows(indices)
    )
    if rows.min(initial=0) < 0 or not any(map(_reads_to_count, post_order(table))):
        rows = from_either_end(rows, len(table))
    if (np.diff(rows) > 0).all():
        return Subset(table, rows.copy())
    distinct, places = np.unique(rows, return_inverse=True)
    return Take(Subset(table, distinct), places)


def _reads_to_count(table: Table) -> bool:
    """If so, the rows that are taken from it are checked only at first use."""
    if isinstance(table, Step):
        return isinstance(table, Masked) or table.tag == "cache" or not table.has_static_schema
    return isinstance(table, LazySource)
