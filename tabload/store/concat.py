"""Stores of one layout that are gathered from as one, without a copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabload import kernels
from tabload.indices import Rows
from tabload.once import once
from tabload.region import Bytes, private_map
from tabload.store.layout import Part, nulls_name, records_name
from tabload.store.records import Store


class ConcatStore(Store):
    """Each level's records are numbered end to end, so a list's start moves with its store."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._given = stores
        self._stores: list[Store] = [
            one
            for store in stores
            for one in (store._stores if isinstance(store, ConcatStore) else [store])
        ]
        super().__init__(stores[0].layout, sum(store.rows for store in stores), {})
        self.is_mapped = any(store.is_mapped for store in stores)
        self.sizes = Counter[str]()
        for store in stores:
            self.sizes.update(store.sizes)
        self._levels: dict[int, tuple[Any, Rows]] = {}
        self._bitmaps: dict[int, tuple[Any, Rows]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcatStore, (self._given,)

    @once
    def starts(self) -> Rows:
        """Each store's first row, then the row count."""
        return np.cumsum([0, *(store.rows for store in self._stores)])

    def forget(self, start: int, stop: int) -> None:
        first, last = self.starts.searchsorted([start, stop - 1], "right") - 1
        for store in self._stores[first : last + 1]:
            store.forget(0, store.rows)

    def _records(self, level: int) -> Any:
        return self._level(level)[0]

    def _move_starts(self, part: Part, starts: Rows, records: Callable[[], Rows]) -> None:
        if len(self._stores) > 1:
            self._shift(part, starts, records(), self._level(part.children[0].level)[1])

    def _null_bytes(self, part: Part, places: Rows, records: Rows) -> tuple[Bytes, Rows]:
        if part.number not in self._bitmaps:
            self._bitmaps[part.number] = self._concat_bitmaps(part)
        bitmaps, shifts = self._bitmaps[part.number]
        places, found = places.copy(), np.empty(len(places), np.uint8)
        self._shift(part, places, records, shifts)
        kernels.gather(bitmaps, 1, places >> 3, ((0, 1, found),))
        return found, places

    def _shift(self, part: Part, values: Rows, records: Rows, shifts: Rows) -> None:
        owners = records.repeat(part.count) if part.count != 1 else records
        kernels.shift(self._records(part.level), owners, shifts[:-1], values)

    def _level(self, level: int) -> tuple[Any, Rows]:
        """A level's records, and the number of each store's first."""
        if level not in self._levels:
            buffers = tuple(store.regions[records_name(level)].data for store in self._stores)
            stride = self.layout.strides[level]
            starts = np.cumsum([0, *(len(buffer) // stride for buffer in buffers)])
            self._levels[level] = kernels.concat(buffers, stride), starts
        return self._levels[level]

    def _concat_bitmaps(self, part: Part) -> tuple[Any, Rows]:
        """Each begins on a byte, so its bits lie further on than the values that they describe."""
        values = self._level(part.level)[1] * part.count
        sizes = -(-np.diff(values) // 8)
        zeros = np.frombuffer(private_map(int(sizes.max())), np.uint8)
        regions = (store.regions.get(nulls_name(part)) for store in self._stores)
        bitmaps = (r.data if r else zeros[:size] for r, size in zip(regions, sizes, strict=True))
        return kernels.concat(tuple(bitmaps), 1), 8 * np.cumsum([0, *sizes]) - values
