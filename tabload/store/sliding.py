"""Sliding windows as a store: each of its rows is a run of another store's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabload.batch.allocation import Allocate
from tabload.batch.columns import Locate, Marks
from tabload.batch.group import BatchGroup
from tabload.indices import Rows
from tabload.store.layout import Layout
from tabload.store.records import Store
from tabload.store.spare import with_spare_row, zero_row
from tabload.store.table import Stored

MASK = "mask"


@dataclass
class Runs:
    """Where each window lies, in memory that follows the number of series."""

    series: Rows  # each one's first row, then the row count
    length: int
    stride: int
    pad: bool

    def __post_init__(self) -> None:
        self._first_end = 0 if self.pad else self.length - 1
        counts = np.maximum(np.diff(self.series) - self._first_end + self.stride - 1, 0)
        self._firsts = np.append(0, np.cumsum(counts // self.stride))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def ends(self, windows: Rows) -> tuple[Rows, Rows]:
        """Each window's last row, and the first row of its series."""
        series = self._firsts.searchsorted(windows, "right") - 1
        starts = self.series[series]
        return starts + self._first_end + (windows - self._firsts[series]) * self.stride, starts


class SlidingStore(Store):
    has_records = False

    def __init__(self, layout: Layout, base: Stored, runs: Runs, static: Collection[str]) -> None:
        super().__init__(layout, len(runs), {})
        self._base, self._runs, self._static = base, runs, static
        self._padded = with_spare_row(base.store, zero_row) if runs.pad else base.store
        self.is_mapped, self.sizes = base.store.is_mapped, base.store.sizes

    def column_bytes(self, name: str) -> int:
        if name not in self._base.columns:
            return self._runs.length * self.rows
        count = 1 if name in self._static else self._runs.length
        return int(self._base.row_bytes([name]) * count * self.rows)

    def forget(self, start: int, stop: int) -> None:
        self._base.store.forget(0, self._base.store.rows)

    def gather(
        self,
        rows: Rows,
        columns: Mapping[str, str],
        marks: Marks,
        sizes: Sequence[int],
        allocate: Allocate,
        locate: Locate,
    ) -> BatchGroup:
        (ends, starts), length = self._runs.ends(rows), self._runs.length
        static, sliding, masks = self._divided(columns)
        store, groups = self._base.store, []
        if static:
            last = self._base.store_rows(ends)
            groups.append(store.gather(last, static, marks, sizes, allocate, locate))
        if masks:
            mask = self._mask(ends, starts)
            groups.append(BatchGroup(dict.fromkeys(masks, mask), sizes, allocate))
        if sliding and self._base.has_every_row and all(map(store.has_tensor, sliding.values())):
            counts = np.minimum(ends - starts + 1, length)
            groups.append(
                store.gather_runs(ends + 1 - counts, counts, length, sliding, sizes, allocate)
            )
        elif sliding:
            flat, longer = self._every_row(ends, starts), [size * length for size in sizes]
            group = self._padded.gather(
                flat, sliding, {}, longer, allocate, lambda row: locate(row // length)
            )
            for name, array in group.columns.items():
                group.columns[name] = array.reshape(len(rows), length, *array.shape[1:])
            groups.append(group)
        return BatchGroup.side_by_side(groups, list(columns), sizes)

    def arrays(self, rows: Rows, columns: Sequence[str]) -> list[pa.Array]:
        (ends, starts), length = self._runs.ends(rows), self._runs.length
        static, sliding, masks = self._divided({name: name for name in columns})
        flat = {name: pa.array(self._mask(ends, starts).ravel()) for name in masks}
        if sliding:
            arrays = self._padded.arrays(self._every_row(ends, starts), list(sliding.values()))
            flat |= zip(sliding, arrays, strict=True)
        found = {n: pa.FixedSizeListArray.from_arrays(items, length) for n, items in flat.items()}
        arrays = self._base.store.arrays(self._base.store_rows(ends), list(static.values()))
        found |= zip(static, arrays, strict=True)
        return [found[name] for name in columns]

    def _divided(
        self, columns: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str], list[str]]:
        """Static and sliding columns, with the base store's names for them, and the masks."""
        names = self._base.columns
        static = {n: names[ours] for n, ours in columns.items() if ours in self._static}
        sliding = {
            n: names[ours] for n, ours in columns.items() if ours in names and n not in static
        }
        return static, sliding, [n for n, ours in columns.items() if ours not in names]

    def _mask(self, ends: Rows, starts: Rows) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = np.arange(self._runs.length)[::-1] <= (ends - starts)[:, None]
        return mask

    def _every_row(self, ends: Rows, starts: Rows) -> Rows:
        rows = ends[:, None] + np.arange(1 - self._runs.length, 1)
        if not self._runs.pad:
            return self._base.store_rows(rows.ravel())
        real = self._base.store_rows(np.maximum(rows, 0).ravel())
        return np.where(self._mask(ends, starts).ravel(), real, self._base.store.rows)
