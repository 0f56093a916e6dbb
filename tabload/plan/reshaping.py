"""Turns lists of numbers into arrays of one shape. A null stays a null at every depth."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from tabload.batch.canonical import (
    assemble,
    assemble_list,
    canonical,
    fixed_items,
    list_parts,
    null_mask,
)
from tabload.batch.columns import export
from tabload.batch.shapes import Shape


def as_arrow(column: pl.Series) -> pa.Array:
    return canonical(export(column.to_frame("values")).column(0))


def reshaped(name: str, array: pa.Array, shape: Shape) -> pa.Array:
    """Lists nested as deep as `shape` must match it at each depth, and others only in all."""
    depth, kind = 0, array.type
    while types.is_nested(kind):
        depth, kind = depth + 1, kind.value_type
    wanted = _Wanted(name, shape)
    if depth == len(shape):
        return wanted.level_by_level(array, 0)
    if shape[0] is None:
        raise wanted.failure(f"lists that are nested {depth} deep")
    sizes = [size for size in shape if size is not None]
    offsets, numbers = _flattened(array)
    nulls = null_mask(array)
    lengths = np.diff(offsets) if nulls is None else np.diff(offsets)[~nulls]
    wanted.check(lengths, math.prod(sizes), "a row of {} numbers")
    for size in reversed(sizes):
        numbers = _cut(numbers, size)
    return with_null_rows(numbers, nulls)


def _flattened(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The offset of each row's first number, and the numbers. Null rows have none."""
    if not types.is_nested(array.type):
        return np.append(0, np.cumsum(array.is_valid().to_numpy(False))), array.drop_null()
    offsets, items = list_parts(array)
    while types.is_nested(items.type):
        if types.is_fixed_size_list(items.type):
            offsets, items = offsets * items.type.list_size, padded_items(items)
        else:
            inner, items = list_parts(items)
            offsets = inner[offsets]
    return offsets, items


def padded_items(array: pa.Array) -> pa.Array:
    """A fixed-size list's items. Those of a null row are null, whatever their own slots hold."""
    if (nulls := null_mask(array)) is None:
        return fixed_items(array)
    return with_null_rows(array.flatten(), nulls.repeat(array.type.list_size))


def with_null_rows(present: pa.Array, nulls: NDArray[np.bool_] | None) -> pa.Array:
    """The inverse of `drop_null`."""
    if nulls is None:
        return present
    return present.take(pa.array(np.maximum(np.cumsum(~nulls) - 1, 0), mask=nulls))


def _cut(items: pa.Array, size: int) -> pa.Array:
    return assemble(pa.list_(items.type, size), len(items) // size, None, [], [items])


class _Wanted(NamedTuple):
    name: str
    shape: Shape

    def level_by_level(self, array: pa.Array, depth: int) -> pa.Array:
        if depth == len(self.shape):
            return array
        (offsets, items), nulls, size = list_parts(array), null_mask(array), self.shape[depth]
        if size is not None:
            lengths = np.diff(offsets) if nulls is None else np.diff(offsets)[~nulls]
            self.check(lengths, size, f"{'an inner list' if depth else 'a row'} of length {{}}")
        items = self.level_by_level(items, depth + 1)
        if size is None:
            return assemble_list(pa.large_list(items.type), nulls, offsets, items)
        return with_null_rows(_cut(items, size), nulls)

    def check(self, lengths: NDArray[np.int64], size: int, found: str) -> None:
        if len(wrong := lengths[lengths != size]):
            raise self.failure(found.format(wrong[0]), f" needs {size}")

    def failure(self, found: str, need: str = " does not fit them") -> Exception:
        # A step reports polars' errors with the file that it was reading.
        return pl.exceptions.ShapeError(
            f"column {self.name!r} has {found}, but the shape {self.shape}{need}. Correct the "
            "shape, filter such rows out before tl.tensor, or leave lists of several lengths as "
            "a Ragged."
        )
