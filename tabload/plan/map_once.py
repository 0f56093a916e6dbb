"""`map_batches` for a table that is read just once, so that no row goes to the function twice."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from tabload.once import once
from tabload.plan.chunks import Chunk
from tabload.plan.map_batches import MapBatches
from tabload.table import Table

_KEPT_BYTES = 256 << 20


class UntypedError(Exception):
    """The first rows leave a column's type open."""


@dataclass(eq=False, repr=False)
class MapOnce(MapBatches):
    """It keeps the result that gave its schema, and those that a later filter counts."""

    is_counted: bool = False
    typed_by: MapBatches | None = None  # the same function, over other rows

    @classmethod
    def of(
        cls, step: MapBatches, parent: Table, is_counted: bool, typed_by: MapBatches | None
    ) -> MapOnce:
        return cls(parent, step.function, step.version, step.batch_size, is_counted, typed_by)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._starts: list[int] = []
        self._results: list[pl.DataFrame] = []
        self._room = _KEPT_BYTES if self.is_counted else 0
        self._keeping = threading.Lock()

    def drop(self) -> None:
        self._starts, self._results, self._room = [], [], 0

    @once
    def _sample(self) -> pl.DataFrame:
        if self.typed_by is not None:
            return self.typed_by._sample
        sample, before = self._first_result(), self.parent.schema
        if any("Null" in str(t) and before.get(name) != t for name, t in sample.schema.items()):
            raise UntypedError
        self._starts, self._results = [0], [sample]
        return sample

    def _apply(self, columns: Sequence[str], chunk: Chunk) -> Chunk:
        if not isinstance(chunk.rows, slice):
            return super()._apply(columns, chunk)
        frames = [self._conformed(result, columns, chunk) for result in self._parts(chunk)]
        frame = pl.concat(frames) if columns else pl.DataFrame(height=chunk.frame.height)
        return chunk._replace(frame=frame)

    def _parts(self, chunk: Chunk) -> Iterator[pl.DataFrame]:
        at, stop = chunk.rows.start, chunk.rows.stop
        while at < stop:
            with self._keeping:
                i = bisect_right(self._starts, at)
                kept = self._results[i - 1][at - self._starts[i - 1] :] if i else pl.DataFrame()
                end = min([stop, *self._starts[i : i + 1]])
            if not (result := kept.head(stop - at)).height:
                frame = chunk.frame.slice(at - chunk.rows.start, end - at)
                self._limit.measure(result := self._call(Chunk(frame, slice(at, end), chunk.where)))
                self._keep(at, result)
            at += result.height
            yield result

    def _keep(self, start: int, result: pl.DataFrame) -> None:
        with self._keeping:
            if self._room > 0:
                self._room -= int(result.estimated_size())
                self._starts.insert(i := bisect_right(self._starts, start), start)
                self._results.insert(i, result)
