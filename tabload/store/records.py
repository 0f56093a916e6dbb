"""Gathering rows from records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tabload import kernels
from tabload.batch.allocation import Allocate
from tabload.batch.canonical import assemble, assemble_list
from tabload.batch.columns import (
    Array,
    Blank,
    Column,
    Lists,
    Locate,
    Marks,
    convert_arrays,
    element,
)
from tabload.batch.group import BatchGroup
from tabload.indices import Rows
from tabload.once import once
from tabload.region import Bytes, Region
from tabload.store.layout import LENGTH, START, Layout, Part, nulls_name, records_name

_Tensor = tuple[
    int, tuple[int, ...], np.dtype[np.generic]
]  # its offset, and a row's shape and type


class Store:
    """A table laid out for gathering. Nothing is lost: nulls and decimals are still there."""

    #: Whether it is mapped from disk, and the entry of a cache that it is the whole of.
    is_mapped = False
    folder: Path | None = None
    #: False for one that only points into others, and so cannot be concatenated.
    has_records = True

    def __init__(self, layout: Layout, rows: int, regions: Mapping[str, Region]) -> None:
        self.layout = layout
        self.rows = rows
        self.regions = regions
        self.sizes = {name: len(region.data) for name, region in regions.items()}

    @once
    def _tensors(self) -> dict[str, _Tensor]:
        """Most columns can go straight into their tensors, without passing through Arrow."""
        return {
            name: (leaf.offset, element(part.type)[1], leaf.dtype)
            for name, part in self.layout.columns.items()
            if (leaf := self._ready_leaf(part)) and leaf.dtype is not None
        }

    @once
    def _ragged(self) -> dict[str, Part]:
        return {
            name: part
            for name, part in self.layout.columns.items()
            if part.kind == "list" and self._ready_leaf(part.children[0]) is part.children[0]
        }

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @once
    def gathered_bytes(self) -> int:
        """The size of all its rows, were they gathered."""
        return self.nbytes if self.has_records else sum(map(self.column_bytes, self.layout.columns))

    def column_bytes(self, name: str) -> int:
        total, pending = 0, [self.layout.columns[name]]
        while pending:
            part = pending.pop()
            if part.kind in ("list", "bytes"):
                total += self.rows * part.count * 8 if part.level == 0 else 0
                total += self.sizes[records_name(part.children[0].level)]
            elif part.dtype is not None and part.level == 0:
                total += self.rows * part.count * part.dtype.itemsize
            pending += part.children
        return total

    def forget(self, start: int, stop: int) -> None:
        """Release the pages that were read for these rows, if the store is a mapped file."""

    def gather(
        self,
        rows: Rows,
        columns: Mapping[str, str],
        marks: Marks,
        sizes: Sequence[int],
        allocate: Allocate,
        locate: Locate,
    ) -> BatchGroup:
        """Gather `rows` into batches. `columns` maps each name in a batch to its stored name."""
        direct = {name: ours for name, ours in columns.items() if name not in marks}
        tensors = {n: self._tensors[ours] for n, ours in direct.items() if ours in self._tensors}
        ragged = {n: self._ragged[ours] for n, ours in direct.items() if ours in self._ragged}
        others = {n: ours for n, ours in columns.items() if n not in tensors and n not in ragged}

        made: dict[str, Column] = dict.fromkeys(columns)
        for name, (_, shape, dtype) in tensors.items():
            made[name] = Blank((len(rows), *shape), dtype)
        spans = self._gather(list(ragged.values()), self._records(0), rows, lambda: rows)
        for name, part in ragged.items():
            offsets, item = _offsets(spans[part.number][1]), part.children[0].dtype
            assert item is not None
            made[name] = Lists(Blank((int(offsets[-1]),), item), offsets)
        if others:
            arrays = dict(zip(others, self.arrays(rows, list(others.values())), strict=True))
            made |= convert_arrays(arrays, marks, locate)

        group = BatchGroup(made, sizes, allocate)
        if fields := _fields(tensors, group):
            kernels.gather(self._records(0), self.layout.strides[0], rows, fields)
        for name, part in ragged.items():
            starts, out = spans[part.number][0], group.columns[name].values
            self._gather_items(part, starts, made[name].offsets, out)
        return group

    def has_tensor(self, name: str) -> bool:
        """Whether a column is stored just as its tensor holds it."""
        return name in self._tensors

    def gather_runs(
        self,
        starts: Rows,
        counts: Rows,
        length: int,
        columns: Mapping[str, str],
        sizes: Sequence[int],
        allocate: Allocate,
    ) -> BatchGroup:
        """Runs of rows, each padded on the left to `length`, of columns that `has_tensor`."""
        tensors = {name: self._tensors[ours] for name, ours in columns.items()}
        blanks = {
            n: Blank((len(starts), length, *s), dtype) for n, (_, s, dtype) in tensors.items()
        }
        group = BatchGroup(blanks, sizes, allocate)
        stride, fields = self.layout.strides[0], _fields(tensors, group)
        kernels.gather_runs(self._records(0), stride, starts, counts, length, fields)
        return group

    def arrays(self, rows: Rows, columns: Sequence[str]) -> list[pa.Array]:
        parts = [self.layout.columns[name] for name in columns]
        fields = self._gather(parts, self._records(0), rows, lambda: rows)
        return [self._assemble(part, len(rows), fields, lambda: rows) for part in parts]

    def _records(self, level: int) -> Bytes:
        return self.regions[records_name(level)].data

    def _move_starts(self, part: Part, starts: Rows, records: Callable[[], Rows]) -> None:
        """Make the starts that these records hold count among all of `_records`."""

    def _null_bytes(self, part: Part, places: Rows, records: Rows) -> tuple[Bytes, Rows]:
        """The byte that says whether each value is null, and a number whose last bits pick one."""
        return self.regions[nulls_name(part)].data.take(places >> 3), places

    def _ready_leaf(self, part: Part) -> Part | None:
        """The numbers under `part`, unless they have nulls that take more than a NaN."""
        if (leaf := part.numbers()) is None or leaf.dtype is None:
            return None
        return leaf if leaf.dtype.kind == "f" or nulls_name(leaf) not in self.sizes else None

    def _gather(
        self, parts: Sequence[Part], records: Bytes, rows: Rows, numbers: Callable[[], Rows]
    ) -> dict[int, list[Array]]:
        """Every field of these parts, by part number, in one pass over the records.

        `records` may be a copy of some. `numbers` gives the store's own for the chosen ones.
        """
        found: dict[int, list[Array]] = {}
        fields = []
        distinct = {part.number: part for part in _with_fields(parts)}.values()
        for part in distinct:
            places: list[tuple[int, Any]] = [(part.offset, START), (part.lengths_offset, LENGTH)]
            for offset, dtype in places if part.dtype is None else [(part.offset, part.dtype)]:
                column = np.empty(len(rows) * part.count, dtype)
                found.setdefault(part.number, []).append(column)
                fields.append((offset, part.count * column.itemsize, column))
        if fields:
            kernels.gather(records, self.layout.strides[parts[0].level], rows, tuple(fields))
        for part in (part for part in distinct if part.dtype is None):
            self._move_starts(part, found[part.number][0], numbers)
        return found

    def _gather_items(self, part: Part, starts: Rows, offsets: Rows, out: Array) -> None:
        level = part.children[0].level
        kernels.gather_spans(self._records(level), self.layout.strides[level], starts, offsets, out)

    def _assemble(
        self, part: Part, count: int, fields: dict[int, list[Array]], records: Callable[[], Rows]
    ) -> pa.Array:
        """`part` of `count` gathered records, whose numbers `records` gives when asked."""
        length = count * part.count
        if part.kind == "null":
            return pa.nulls(length)
        nulls = self._nulls(part, records)
        if part.dtype is not None:
            [values] = fields[part.number]
            data = np.packbits(values, bitorder="little") if part.dtype.kind == "b" else values
            return assemble(part.type, length, nulls, [data])
        if part.kind in ("array", "struct"):
            children = [self._assemble(child, count, fields, records) for child in part.children]
            return assemble(part.type, length, nulls, [], children)

        starts, lengths = fields[part.number]
        offsets, [child] = _offsets(lengths), part.children
        total = int(offsets[-1])
        items = np.empty(total * self.layout.strides[child.level], np.uint8)
        self._gather_items(part, starts, offsets, items)
        if part.kind == "bytes":
            return assemble(part.type, length, nulls, [offsets, items])
        positions = cache(lambda: kernels.span_positions(starts, offsets))
        if child.dtype is not None:
            below = {child.number: [items.view(child.dtype)]}
        else:
            below = self._gather([child], items, np.arange(total), positions)
        values = self._assemble(child, total, below, positions)
        return assemble_list(part.type, nulls, offsets, values)

    def _nulls(self, part: Part, records: Callable[[], Rows]) -> Array | None:
        if nulls_name(part) not in self.sizes:
            return None
        places = records()
        if part.count != 1:
            places = (places[:, None] * part.count + np.arange(part.count)).ravel()
        found, places = self._null_bytes(part, places, records())
        bits: Array = (found >> (places.astype(np.uint8) & 7)) & 1
        return bits.view(bool)


def _fields(tensors: Mapping[str, _Tensor], group: BatchGroup) -> kernels.Fields:
    return tuple(
        (offset, math.prod(shape) * dtype.itemsize, group.columns[name])
        for name, (offset, shape, dtype) in tensors.items()
    )


def _with_fields(parts: Sequence[Part]) -> Iterator[Part]:
    for part in parts:
        if part.kind in ("array", "struct"):
            yield from _with_fields(part.children)
        elif part.kind != "null":
            yield part


def _offsets(lengths: Array) -> Rows:
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0], offsets[1:] = 0, lengths
    return offsets.cumsum(out=offsets)
