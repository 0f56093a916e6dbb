"""`sliding`: a step whose rows are runs of its parent's, gathered from a store of those."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabload.errors import SchemaError
from tabload.forking import require_polars
from tabload.hashing import derive_identity
from tabload.indices import Rows
from tabload.once import once
from tabload.plan.expressions import column, missing_column
from tabload.plan.scanner import scan_in_order
from tabload.plan.sort import Sort
from tabload.plan.step import Step
from tabload.plan.tensors import array_element, holds_numbers
from tabload.store.layout import Layout
from tabload.store.memory import materialise
from tabload.store.sliding import MASK, Runs, SlidingStore
from tabload.store.table import Stored
from tabload.store.views import in_records
from tabload.table import ColumnMetadata, marks_of


@dataclass(eq=False, repr=False)
class Sliding(Step):
    length: int
    by: tuple[str, ...]
    order_by: tuple[str, ...]
    stride: int
    pad: bool
    static: tuple[str, ...]

    tag = "sliding"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cached = self.seekable = True

    @property
    def input(self) -> Stored:
        return self._stored

    def stand_in(self) -> Stored | None:
        return vars(self).get("_stored")

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        before, metadata = self.parent.schema, self.parent.metadata
        for name in (*self.by, *self.order_by, *self.static):
            if name not in before:
                raise missing_column(f"there is no column {name!r} for sliding", before)
        schema = dict(before)
        for name in (name for name in before if name not in (*self.by, *self.static)):
            if not holds_numbers(array_element(before[name])) or name in marks_of(metadata):
                raise SchemaError(
                    f"column {name!r} ({before[name]}) is not delivered as a tensor, so it cannot "
                    "slide. Encode it, list it in static= to keep the last row's value, or leave "
                    "it out with select."
                )
            schema[name] = pl.Array(before[name], self.length)
        if self.pad and MASK in before:
            raise SchemaError(f"pad=True adds a column {MASK!r}, but there is one. Rename it.")
        if self.pad:
            schema[MASK] = pl.Array(pl.Boolean, self.length)
        return pl.Schema(schema), metadata

    @once
    def _stored(self) -> Stored:
        require_polars()
        layout, keys = Layout(self.schema), list(dict.fromkeys([*self.by, *self.order_by]))
        base = in_records(self.parent)
        if (series := self._series(base, keys)) is None:
            ordered = Sort(base, tuple(map(column, keys)), (False,), (False,))
            # A window of scattered rows is slow to gather, but a cache on disk may not fit.
            base = in_records(ordered) if base.store.is_mapped else materialise(ordered)
            series = self._series(base, list(dict.fromkeys(self.by)))
            assert series is not None
        runs = Runs(series, self.length, self.stride, self.pad)
        arguments = "sliding", series.astype("<i8").tobytes(), self.length, self.stride, self.pad
        return Stored(
            SlidingStore(layout, base, runs, {*self.by, *self.static}),
            self.metadata,
            lambda: derive_identity(base.identity(), *arguments),
            lambda window: base.locate(int(runs.ends(np.array([window]))[0][0])),
        )

    def _series(self, table: Stored, keys: list[str]) -> Rows | None:
        """Each series' first row, then the row count. None unless the rows are sorted by `keys`."""
        names, by = [str(i) for i in range(len(keys))], len(set(self.by))
        starts, last, row = [np.zeros(1, np.int64)], None, 0
        for chunk in scan_in_order(table, keys) if keys else ():
            chunk.columns = names  # never taken for patterns
            # Each chunk is compared with the row before it too.
            frame = pl.concat([chunk.head(1) if last is None else last, chunk])
            order = frame.select(pl.arg_sort_by(names, maintain_order=True)).to_series()
            if not order.is_sorted():
                return None
            if by:
                differs = (pl.col(n).ne_missing(pl.col(n).shift()) for n in names[:by])
                changes = frame.select(pl.any_horizontal(differs)).to_series().to_numpy()[1:]
                starts.append(row + np.flatnonzero(changes))
            last, row = chunk.tail(1), row + chunk.height
        return np.concatenate([*starts, [len(table)]])
