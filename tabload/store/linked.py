"""A join as a store: each row's own record, and the number of a record in another store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from tabload import kernels
from tabload.batch.allocation import Allocate
from tabload.batch.columns import Locate, Marks
from tabload.batch.group import BatchGroup
from tabload.indices import Rows
from tabload.plan.join import Join
from tabload.plan.key_index import ABSENT
from tabload.plan.scanner import scan_all
from tabload.region import Region
from tabload.store.layout import Layout
from tabload.store.records import Store
from tabload.store.spare import null_row, with_spare_row
from tabload.store.table import Stored


class LinkedStore(Store):
    has_records = False

    def __init__(self, join: Join, left: Stored, right: Stored) -> None:
        super().__init__(Layout(join.schema), left.rows, {})
        spare, self._left, self._right = right.store.rows, left, right.store
        self._added = {name: right.columns[theirs] for name, theirs in join.added.items()}
        self._link_type = np.dtype(np.int32 if spare < 2**31 else np.int64)
        links = np.empty(left.rows, self._link_type)

        def link(row: int, frame: pl.DataFrame) -> None:
            found = join.other.find(frame, join.keys)
            own, matched = links[row : row + len(found)], found != ABSENT
            own[:] = spare
            own[matched] = right.store_rows(found[matched])

        join.other.index  # noqa: B018 (builds it here, and not on a scanning thread)
        scan_all(left, list(dict.fromkeys(join.keys)), link)
        if links.max(initial=-1) == spare:
            self._right = with_spare_row(right.store, null_row)
        self._links = Region(links.view(np.uint8))
        self.is_mapped = left.store.is_mapped
        self.sizes = {"left": left.store.nbytes, "right": right.store.nbytes, "links": links.nbytes}

    def column_bytes(self, name: str) -> int:
        if name in self._added:
            return (
                self._right.column_bytes(self._added[name]) * self.rows // max(self._right.rows, 1)
            )
        return int(self._left.row_bytes([name]) * self.rows)

    def forget(self, start: int, stop: int) -> None:
        self._left.store.forget(0, self._left.store.rows)

    def gather(
        self,
        rows: Rows,
        columns: Mapping[str, str],
        marks: Marks,
        sizes: Sequence[int],
        allocate: Allocate,
        locate: Locate,
    ) -> BatchGroup:
        groups = [
            store.gather(own_rows, names, marks, sizes, allocate, locate)
            for store, own_rows, names in self._sides(rows, columns)
        ]
        return BatchGroup.side_by_side(groups, list(columns), sizes)

    def arrays(self, rows: Rows, columns: Sequence[str]) -> list[pa.Array]:
        found: dict[str, pa.Array] = {}
        for store, own_rows, names in self._sides(rows, {name: name for name in columns}):
            found |= zip(names, store.arrays(own_rows, list(names.values())), strict=True)
        return [found[name] for name in columns]

    def _sides(
        self, rows: Rows, columns: Mapping[str, str]
    ) -> list[tuple[Store, Rows, dict[str, str]]]:
        """Each store that has some of the columns, with its rows and its names for them."""
        sides, left, added = [], self._left, self._added
        if names := {n: left.columns[ours] for n, ours in columns.items() if ours not in added}:
            sides.append((left.store, left.store_rows(rows), names))
        if names := {n: added[ours] for n, ours in columns.items() if ours in added}:
            links = np.empty(len(rows), self._link_type)
            kernels.gather(self._links.data, links.itemsize, rows, ((0, links.itemsize, links),))
            sides.append((self._right, links.astype(np.int64, copy=False), names))
        return sides
