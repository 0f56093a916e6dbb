"""A table that keeps a small sample of the rows that are read through it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabload.indices import Rows, as_rows
from tabload.plan.chunks import Chunk, Operator
from tabload.plan.stacking import tighten
from tabload.plan.step import Step
from tabload.table import Bounds, Table, pick

_MOST_ROWS = 512
_FEWEST_ROWS = 8
_SAMPLE_BYTES = 1 << 20
# Multiples of the golden ratio spread evenly, so the lowest of them pick rows from all over.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Sample:
    rows: bytes  # an Arrow IPC stream with the table's schema
    columns: Sequence[str]  # those that were read; the others are null

    def frame(self) -> pl.DataFrame:
        return pl.read_ipc_stream(self.rows)


@dataclass(eq=False, repr=False)
class Sampled(Step):
    """Keeps rows from all over the table, and those with a column's extremes or first null.

    It reads nothing itself, and the sample does not depend on chunks or threads.
    """

    columns: Sequence[str]
    on_first: Callable[[Sample], None]  # gets a few rows before any are passed on
    #: For a filter: rows that its function rules out by partition must reach the sample too.
    hides_bounds: bool
    parts: int = 1  # of an entry, each with a sample of its own

    def __post_init__(self) -> None:
        super().__post_init__()
        # For each set of columns that was read: the rows' numbers, and their values.
        self._kept: dict[tuple[str, ...], tuple[Rows, pl.DataFrame]] = {}
        self._keeping = threading.Lock()

    def operator(self, columns: Sequence[str]) -> Operator:
        def apply(chunk: Chunk) -> Chunk:
            if isinstance(chunk.rows, slice):
                self._keep(as_rows(chunk.rows), chunk.frame)
            elif chunk.frame.width:
                numbers, places = np.unique(chunk.rows, return_index=True)
                self._keep(numbers, chunk.frame[places])
            return chunk

        return Operator(columns, apply)

    def input_column(self, column: str) -> str:
        return column

    def bounds(self, column: str) -> Bounds | None:
        return None if self.hides_bounds and column in self.columns else self.parent.bounds(column)

    def narrowed(self, columns: Sequence[str]) -> Table:
        self.parent = self.parent.narrowed(columns)
        return self

    def samples(self) -> list[Sample]:
        """One for each set of columns that was read together, unless a larger set holds it."""
        sets = sorted(self._kept)
        widest = [one for one in sets if not any(set(one) < set(other) for other in sets)]
        return [self._sample(self._kept[columns][1], columns) for columns in widest]

    def _keep(self, numbers: Rows, frame: pl.DataFrame) -> None:
        read = set(frame.columns)
        columns = tuple(name for name in self.columns if name in read)
        if self.columns and not columns:
            return
        count = int(_SAMPLE_BYTES / max(self.row_bytes(columns), 1))
        count = min(max(count, _FEWEST_ROWS), _MOST_ROWS)
        count = max(count // self.parts, min(count, 4 * _FEWEST_ROWS))
        # A function that reads no column still needs rows to be called on.
        frame = pick(frame, columns) if columns else pl.select(pl.repeat(None, frame.height))
        numbers, frame = self._choose(numbers, frame, count)
        with self._keeping:
            if not self._kept:
                few = frame.gather_every(-(-frame.height // (4 * _FEWEST_ROWS)))
                self.on_first(self._sample(few, columns))
            if columns in self._kept:
                old_numbers, old = self._kept[columns]
                numbers, places = np.unique(np.append(old_numbers, numbers), return_index=True)
                numbers, frame = self._choose(numbers, pl.concat([old, frame])[places], count)
            self._kept[columns] = numbers, frame

    def _choose(self, numbers: Rows, frame: pl.DataFrame, count: int) -> tuple[Rows, pl.DataFrame]:
        """Choosing among the chosen rows of parts gives the same as choosing among all."""
        if len(numbers) > count:
            spread = np.argpartition(numbers.astype(np.uint64) * _GOLDEN, count)[:count]
            unusual = _unusual_rows(frame, count // 8)
            places = np.unique([0, len(numbers) - 1, *spread.tolist(), *unusual])
            numbers, frame = numbers[places], frame[places]
        # Through IPC, since gathered strings would keep their whole chunk in memory.
        return numbers, pl.read_ipc_stream(_to_ipc(tighten(frame, self.schema)))

    def _sample(self, frame: pl.DataFrame, columns: Sequence[str]) -> Sample:
        whole = {
            name: frame.get_column(name) if name in columns else _nulls(dtype, frame.height)
            for name, dtype in self.schema.items()
        }
        return Sample(_to_ipc(pl.DataFrame(whole)), columns)


def _unusual_rows(frame: pl.DataFrame, most: int) -> list[int]:
    """Where each of the first `most` simple columns is first null, NaN, lowest and highest."""
    sizes = [size for i, dtype in enumerate(frame.dtypes) if (size := _size(i, dtype)) is not None]
    tests = [
        test
        for size in sizes[:most]
        for test in (size.is_null(), size.is_nan(), size == size.min(), size == size.max())
    ]
    firsts = [test.arg_true().first().alias(str(i)) for i, test in enumerate(tests)]
    return [row for row in frame.select(firsts).row(0) if row is not None] if firsts else []


def _size(position: int, dtype: pl.DataType) -> pl.Expr | None:
    """A column's values as numbers. Strings and lists go by their length."""
    column = pl.nth(position)
    if dtype.is_numeric():
        return column.to_physical()
    if dtype.is_temporal() or dtype in (pl.Boolean, pl.Enum):
        return column.to_physical().cast(pl.Int64)
    if isinstance(dtype, pl.String | pl.Categorical):
        return column.cast(pl.String).str.len_bytes()
    if dtype == pl.Binary:
        return column.bin.size()
    return column.list.len() if dtype == pl.List else None


def _nulls(dtype: pl.DataType, count: int) -> pl.Series:
    return pl.Series(dtype=pl.Null if dtype == pl.Object else dtype).clear(count)


def _to_ipc(frame: pl.DataFrame) -> bytes:
    return frame.rechunk().write_ipc_stream(None, compression="lz4").getvalue()
