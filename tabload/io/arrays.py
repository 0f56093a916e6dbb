"""Lists, NumPy arrays and tensors as columns. Each is copied, so later edits do not reach it."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tabload.batch.canonical import assemble
from tabload.errors import SchemaError
from tabload.io.convert import frame_from_arrow

_ARRAYS = (np.ndarray, torch.Tensor)
# A column of objects holds one of these kinds. Each comes before those that it subclasses.
_KINDS: list[Any] = [
    (bool, np.bool_),
    (datetime.timedelta, np.timedelta64),
    numbers.Number,
    str,
    (datetime.datetime, np.datetime64),
    (list, tuple, *_ARRAYS),
    dict,
]
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
# Arrow counts in no longer units than these.
_DATETIME_UNITS = {"Y": "D", "M": "D", "W": "D", "h": "s", "m": "s"}
_DURATION_UNITS = dict.fromkeys("WDhm", "s")


def column_of(name: str, convert: Callable[[Any], pa.Array | pl.Series], values: Any) -> pl.Series:
    """`convert(values)` in polars, with the column's name put in front of any error."""
    try:
        return as_series(convert(values))
    except SchemaError as error:
        reason = str(error).removeprefix("column '' ")
        raise SchemaError(f"column {name!r} {reason}") from None
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise SchemaError(
            f"column {name!r} has values that no column type can hold ({error}). Convert it to "
            "numbers or strings, or drop it."
        ) from None


def as_series(array: pa.Array | pl.Series) -> pl.Series:
    if isinstance(array, pl.Series):
        return array
    return frame_from_arrow(pa.table([array], [""])).to_series()


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """An array of `[N, ...]` as N fixed-size lists. Masked values are null."""
    array = _from_flat(np.ma.getdata(values))
    if np.ma.is_masked(values):
        masked = np.ma.getmaskarray(values).ravel()
        array = array.take(pa.array(np.arange(len(array)), mask=masked))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = assemble(kind, int(np.prod(values.shape[:axis])), None, [], [array])
    return array


def _from_flat(values: NDArray[Any]) -> pa.Array:
    dtype = values.dtype
    if dtype.kind == "c":
        raise SchemaError(
            "has complex numbers, which Arrow cannot hold. Give the real and imaginary parts as "
            "two columns."
        )
    if dtype.kind in "OSTU":  # Arrow would end NumPy's own strings at their first zero
        return from_objects(np.asarray(values, object).ravel())
    if dtype.names:
        return pa.StructArray.from_arrays(
            [from_numpy(values.ravel()[n]) for n in dtype.names], dtype.names
        )
    if dtype.kind in "Mm":
        units = _DATETIME_UNITS if dtype.kind == "M" else _DURATION_UNITS
        unit = np.datetime_data(dtype)[0]
        dtype = np.dtype(f"{dtype.kind}8[{units.get(unit, unit)}]")
    return pa.array(np.array(values, dtype.newbyteorder("="), order="C").ravel())


def tensor_to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SchemaError(
            "is a sparse or nested tensor. Make it dense with .to_dense(), or give a list of rows."
        )
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.detach().float()  # Arrow has no bfloat16 or float8, and float32 is exact
    return tensor.numpy(force=True)


def from_objects(values: Sequence[Any] | NDArray[Any], *, nan_is_null: bool = False) -> pa.Array:
    """Python objects of one kind, with None for a null."""
    classes = set(map(type, values)) - {type(None)}
    _require_one_kind(values, classes)
    if any(issubclass(cls, _ARRAYS) for cls in classes):
        return _from_rows(values, classes, nan_is_null)
    try:
        array = pa.array(values, from_pandas=nan_is_null)
    except OverflowError:
        if classes != {int}:
            raise
        return pa.array(values, pa.uint64())
    # Arrow reads pandas' Timestamp and Timedelta as Python's, which end at microseconds.
    for part in ("nanosecond", "nanoseconds"):
        if any(hasattr(cls, part) for cls in classes) and any(
            map(getattr, values, repeat(part), repeat(0))
        ):
            is_instant = pa.types.is_timestamp(array.type)
            kind = pa.timestamp("ns", array.type.tz) if is_instant else pa.duration("ns")
            return pa.array(values, kind)
    return array


def _require_one_kind(values: Sequence[Any] | NDArray[Any], classes: set[type]) -> None:
    """Arrow would take some mixes and change their values: a time among dates loses its hour."""
    kinds = {next((kind for kind in _KINDS if issubclass(cls, kind)), cls) for cls in classes}
    if len(kinds) > 1:
        names = " and ".join(sorted(cls.__name__ for cls in classes))
        raise SchemaError(
            f"mixes values of the types {names}. Give it one type (in pandas, with "
            "pd.to_numeric(column, errors='coerce'), pd.to_datetime(column) or "
            "column.astype('string')), or drop it."
        )
    if classes and all(issubclass(cls, datetime.datetime) for cls in classes):
        zones = list(map(attrgetter("tzinfo"), filter(None, values)))
        if 0 < zones.count(None) < len(zones):
            raise SchemaError(
                "mixes times that have a time zone with times that have none. Give all of them "
                "one (in pandas, with pd.to_datetime(column, utc=True))."
            )


def _from_rows(rows: Any, classes: set[type], nan_is_null: bool) -> pa.Array:
    """An array or tensor for each row. Those of one dimension are lists, whatever their lengths."""
    if any(issubclass(cls, torch.Tensor) for cls in classes):
        rows = [tensor_to_numpy(row) if isinstance(row, torch.Tensor) else row for row in rows]
    if set(map(type, rows)) <= {np.ndarray, type(None)}:
        present = list(filter(partial(is_not, None), rows))
        shapes = set(map(attrgetter("shape"), present))
        if set(map(len, shapes)) == {1} and len(set(map(attrgetter("dtype"), present))) == 1:
            return pa.array(rows, from_pandas=nan_is_null)
        if set(map(len, shapes)) != {1} and len(shapes) == 1 and len(present) == len(rows):
            return from_numpy(np.stack(present))
    # Arrow takes only arrays of one dimension, and an empty one would turn integers into floats.
    lists = [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
    return from_objects(lists, nan_is_null=nan_is_null)


def copy_arrow(array: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow never writes to an array, but its numbers may lie in a NumPy array of the user's."""
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in chunks], array.type)
