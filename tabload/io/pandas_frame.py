"""A pandas frame as a polars one. It is copied, so later edits do not reach it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tabload.errors import SchemaError
from tabload.io.arrays import as_series, column_of, copy_arrow, from_numpy
from tabload.table import frame_of


def is_pandas(thing: object, *classes: str) -> bool:
    """Whether it is of one of pandas' classes. Whoever has such a thing has imported pandas."""
    pd = sys.modules.get("pandas")
    return pd is not None and isinstance(thing, tuple(attrgetter(name)(pd) for name in classes))


def frame_from_pandas(frame: Any, include_index: bool) -> pl.DataFrame:
    if is_pandas(frame, "Series"):
        frame = frame.to_frame()
    names = column_names(list(frame.columns))
    columns = dict(zip(names, (column for _, column in frame.items()), strict=True))
    if include_index:
        columns = _index_columns(frame.index, names) | columns
    converted = {name: column_of(name, from_series, column) for name, column in columns.items()}
    return frame_of(converted, len(frame))


def column_names(labels: Sequence[object]) -> list[str]:
    seen: dict[str, object] = {}
    for label in labels:
        name = str(label)
        if name in seen:
            raise SchemaError(
                f"the columns {seen[name]!r} and {label!r} would both be named {name!r}. Rename "
                "or drop one of them."
            )
        seen[name] = label
    return list(seen)


def _index_columns(index: Any, taken: Sequence[str]) -> dict[str, Any]:
    """Each level, under the name that `reset_index` gives it."""
    columns = {}
    for level, label in enumerate(index.names):
        unnamed = "index" if index.nlevels == 1 and "index" not in taken else f"level_{level}"
        name = unnamed if label is None else str(label)
        if name in taken or name in columns:
            raise SchemaError(
                f"the index would become a second column named {name!r}. Give it another name "
                "with frame.rename_axis(...), or leave out include_index=True."
            )
        columns[name] = index.get_level_values(level)
    return columns


def from_series(column: Any) -> pa.Array | pl.Series:
    """A Series, an Index or the array in one. Whatever pandas calls missing is null."""
    pd = sys.modules["pandas"]
    dtype = column.dtype
    values = getattr(column, "array", column)
    if isinstance(dtype, pd.CategoricalDtype):
        return _from_categorical(values)
    if isinstance(dtype, pd.SparseDtype):
        return _from_sparse(values)
    if isinstance(dtype, pd.PeriodDtype):  # Arrow would keep only pandas' count of periods
        return from_series(values.to_timestamp())
    if isinstance(dtype, pd.StringDtype):  # text is never written in place
        return pa.array(values)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pa.array(values.copy())
    if not isinstance(dtype, np.dtype) and not is_pandas(values, "arrays.NumpyExtensionArray"):
        return copy_arrow(pa.array(values, from_pandas=True))
    return from_numpy(np.asarray(values), nan_is_null=True)


def _from_sparse(values: Any) -> pl.Series:
    """`to_dense` would cast a missing fill value to an integer or a bool."""
    pd = sys.modules["pandas"]
    if not pd.isna(values.fill_value):
        return as_series(from_series(pd.Series(values.to_dense())))
    places = np.full(len(values), -1)
    places[values.sp_index.indices] = np.arange(values.npoints)
    return _gather(as_series(from_series(pd.Series(values.sp_values))), places)


def _from_categorical(values: Any) -> pl.Series:
    categories = values.categories
    if is_pandas(categories, "IntervalIndex"):  # the bins of pd.cut, which are labels
        known = pl.Series(list(map(str, categories)), dtype=pl.String)
    elif len(categories):
        known = as_series(from_series(categories))
    else:
        known = pl.Series([], dtype=pl.String)
    if known.dtype == pl.String:
        known = known.cast(pl.Enum(known))
    return _gather(known, values.codes)


def _gather(values: pl.Series, places: NDArray[Any]) -> pl.Series:
    """A negative place gives a null."""
    return values.gather(pl.Series(pa.array(places.astype(np.uint32), mask=places < 0)))
