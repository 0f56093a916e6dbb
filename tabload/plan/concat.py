"""Tables end to end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from tabload.hashing import digest
from tabload.indices import Rows
from tabload.once import once
from tabload.plan.conform import Columns, conformed, unified
from tabload.table import Bounds, ColumnMetadata, Held, Table, View, gather_frame
from tabload.waiting import Waits


def concat_identity(identities: Sequence[str]) -> str:
    return digest("concat", *identities).hex()


class Concat(Table):
    def __init__(self, parents: Sequence[Table]) -> None:
        self._parents = tuple(parents)
        self.has_static_schema = all(parent.has_static_schema for parent in parents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Concat, (self._parents,)

    @property
    def parents(self) -> Sequence[Table]:
        return self._parents

    def with_parents(self, parents: Sequence[Table]) -> Concat:
        return Concat(parents)

    @once
    def draft(self) -> Table | None:
        drafts = [(parent, parent.draft) for parent in self._parents]
        if all(draft is None for _, draft in drafts):
            return None
        return Concat([parent if draft is None else draft for parent, draft in drafts])

    @once
    def columns(self) -> Columns:
        return unified(self._parents)

    @once
    def inputs(self) -> list[Table]:
        """The parents, each in this table's schema."""
        return [conformed(parent, self.columns) for parent in self._parents]

    @once
    def seekable(self) -> bool:
        return all(parent.seekable for parent in self._parents)

    @once
    def cached(self) -> bool:
        return all(parent.cached for parent in self._parents)

    @property
    def schema(self) -> pl.Schema:
        return self.columns[0]

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self.columns[1]

    @once
    def _starts(self) -> Rows:
        return np.cumsum([0, *map(len, self._parents)])

    @once
    def _offsets(self) -> Rows:
        parts = zip(self._parents, self._starts, strict=False)
        return np.concatenate([[0], *(parent.offsets()[1:] + at for parent, at in parts)])

    def offsets(self) -> Rows:
        return self._offsets

    def prepare(self, columns: Sequence[str]) -> None:
        for part in self.inputs:
            part.prepare(columns)

    def release(self) -> None:
        for parent in self._parents:
            parent.release()

    def view(self) -> View | None:
        return View(self, {name: name for name in self.schema}) if self.cached else None

    @property
    def stores(self) -> Collection[Waits]:
        return {waits for parent in self._parents for waits in parent.stores}

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for part, first, last in self._parts(start, stop):
            yield from part.scan(first, last, columns)

    def scan_loose(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for part, first, last in self._parts(start, stop):
            yield from part.scan_loose(first, last, columns)

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        parts = (part for part in self._parts(start, stop) if not part[0].cached)
        return [held for part, a, b in parts for held in part.hold_rows(a, b, columns)]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Table, int, int]]:
        while start < stop:
            number = self._parent_of(start)
            at, end = int(self._starts[number]), min(stop, int(self._starts[number + 1]))
            yield self.inputs[number], start - at, end - at
            start = end

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        if not columns:
            return pl.DataFrame(height=len(rows))
        owners = self._starts.searchsorted(rows, "right") - 1
        frame: pl.DataFrame = pl.concat(
            self.inputs[number].take(rows[owners == number] - self._starts[number], columns)
            for number in np.unique(owners)
        )
        if (np.diff(owners) >= 0).all():
            return frame
        return gather_frame(frame, np.argsort(np.argsort(owners, kind="stable")))

    def row_bytes(self, columns: Sequence[str]) -> float:
        total = sum(len(part) * part.row_bytes(columns) for part in self.inputs)
        return total / len(self) if len(self) else self.inputs[0].row_bytes(columns)

    def identity(self) -> str:
        return concat_identity([parent.identity() for parent in self._parents])

    def bounds(self, column: str) -> Bounds | None:
        found = [part.bounds(column) for part in self.inputs]

        def joined(end: Callable[[Bounds], pl.Series]) -> pl.Series:
            unknown = pl.Series(dtype=self.schema[column])
            return pl.concat(
                end(known) if known else unknown.clear(len(part.offsets()) - 1)
                for part, known in zip(self.inputs, found, strict=True)
            )

        if not any(found):
            return None
        constant = all(known and known.constant for known in found)
        return Bounds(joined(lambda known: known.low), joined(lambda known: known.high), constant)

    def locate(self, row: int) -> str | None:
        if not 0 <= row < len(self):
            return None
        number = self._parent_of(row)
        return self._parents[number].locate(row - int(self._starts[number]))

    def _parent_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, "right")) - 1
