"""Read and replace the elements of a column's lists and arrays, at any depth."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

#: Gives one value for each of a flat column's.
Flat = Callable[[pl.Series], pl.Series]


def with_elements(dtype: Any, inner: type[pl.DataType]) -> pl.DataType:
    """`inner`, in the same lists as `dtype`."""
    if isinstance(dtype, pl.Array):
        return pl.Array(with_elements(dtype.inner, inner), dtype.size)
    return pl.List(with_elements(dtype.inner, inner)) if isinstance(dtype, pl.List) else inner()


def elements(values: pl.Series) -> pl.Series:
    """A flat column of all that the lists hold. A null list holds nothing."""
    while isinstance(values.dtype, pl.List | pl.Array):
        values = _explode(values)
    return values


def holds_null(values: pl.Series) -> bool:
    """Whether any value, list or item is null."""
    while not values.has_nulls() and isinstance(values.dtype, pl.List | pl.Array):
        values = _explode(values)
    return values.has_nulls()


def map_elements(
    source: pl.Expr,
    dtype: pl.DataType,
    function: Flat,
    result: type[pl.DataType],
    *,
    fill_arrays: bool = False,
) -> pl.Expr:
    """`source`, of type `dtype`, with `function` applied to all of a chunk's elements at once."""
    replace = partial(replace_elements, function, fill_arrays=fill_arrays)
    return source.map_batches(replace, with_elements(dtype, result), is_elementwise=True)


def replace_elements(function: Flat, values: pl.Series, *, fill_arrays: bool = False) -> pl.Series:
    """Null lists stay null. With `fill_arrays`, a null array counts as an array of nulls."""
    # Unnamed, since a Series looks itself up by name, and that may read as a pattern.
    name, dtype, values = values.name, values.dtype, values.alias("")
    if not isinstance(dtype, pl.List | pl.Array):
        return function(values).alias(name)
    if isinstance(dtype, pl.Array):
        lists = values.arr.to_list()
        if fill_arrays and lists.has_nulls():
            blank = pl.Series("", [[None] * dtype.size]).cast(lists.dtype)
            lists = lists.zip_with(lists.is_not_null(), blank)
        lists = replace_elements(function, lists, fill_arrays=fill_arrays)
        return lists.list.to_array(dtype.size).alias(name)
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values.list.len().fill_null(0).to_numpy(), out=offsets[1:], dtype=np.int64)
    nulls = values.is_null().rechunk().to_arrow() if values.has_nulls() else None
    inner = replace_elements(function, _explode(values), fill_arrays=fill_arrays)
    replaced = pa.LargeListArray.from_arrays(offsets, inner.rechunk().to_arrow(), mask=nulls)
    return pl.Series(name, replaced)


def _explode(lists: pl.Series) -> pl.Series:
    return lists.alias("").explode(empty_as_null=False, keep_nulls=False)
