"""Lists, NumPy arrays and tensors as columns. Each is copied, so later edits do not reach it."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tabload.batch.canonical import assemble, assemble_list
from tabload.batch.shapes import field_shape
from tabload.errors import SchemaError
from tabload.io.convert import frame_from_arrow

Objects: TypeAlias = Sequence[Any] | NDArray[Any]

_FLOATS = (float, np.floating)
_LISTS = (list, tuple, np.ndarray, torch.Tensor)
# A column of objects holds one of these kinds. Each comes before those that it subclasses.
_KINDS: list[Any] = [
    (bool, np.bool_),
    (datetime.timedelta, np.timedelta64),
    numbers.Number,
    str,
    bytes,
    (datetime.datetime, np.datetime64),
    _LISTS,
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
    except (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise SchemaError(
            f"column {name!r} has values that no column type can hold ({error}). Convert it to "
            "numbers or strings, or drop it."
        ) from None


def as_series(array: pa.Array | pl.Series) -> pl.Series:
    if isinstance(array, pl.Series):
        return array
    table = pa.table([array], [""])
    series, shape = frame_from_arrow(table).to_series(), field_shape(table.field(0))
    if shape and isinstance(array.type, pa.FixedShapeTensorType):
        return series.reshape((len(series), *filter(None, shape)))
    return series


def from_numpy(values: NDArray[Any], *, nan_is_null: bool = False) -> pa.Array:
    """An array of `[N, ...]` as N fixed-size lists. Masked values are null."""
    array = _from_flat(np.ma.getdata(values), nan_is_null)
    if np.ma.is_masked(values):
        masked = np.ma.getmaskarray(values).ravel()
        array = array.take(pa.array(np.arange(len(array)), mask=masked))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = assemble(kind, int(np.prod(values.shape[:axis])), None, [], [array])
    return array


def _from_flat(values: NDArray[Any], nan_is_null: bool) -> pa.Array:
    dtype = values.dtype
    if dtype.kind == "c":
        raise SchemaError(
            "has complex numbers, which Arrow cannot hold. Give the real and imaginary parts as "
            "two columns."
        )
    if dtype.kind in "OSTU":  # Arrow would end NumPy's own strings at their first zero
        return from_objects(np.asarray(values, object).ravel(), nan_is_null=nan_is_null)
    if dtype.names:
        return pa.StructArray.from_arrays(
            [from_numpy(values.ravel()[n]) for n in dtype.names], dtype.names
        )
    if dtype.kind in "Mm":
        units = _DATETIME_UNITS if dtype.kind == "M" else _DURATION_UNITS
        unit = np.datetime_data(dtype)[0]
        dtype = np.dtype(f"{dtype.kind}8[{units.get(unit, unit)}]")
    flat = np.array(values, dtype.newbyteorder("="), order="C").ravel()
    return pa.array(flat, from_pandas=nan_is_null)


def tensor_to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SchemaError(
            "is a sparse or nested tensor. Make it dense with .to_dense(), or give a list of rows."
        )
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.detach().float()  # Arrow has no bfloat16 or float8, and float32 is exact
    return tensor.numpy(force=True)


def from_objects(values: Objects, *, nan_is_null: bool = False) -> pa.Array:
    """Python objects of one kind, with None for a null. Lists and dicts are checked throughout."""
    classes = _classes(values)
    if markers := _null_markers(classes, nan_is_null):
        values = _with_none(values, markers)
        classes = _classes(values)
    kind = _one_kind(classes)
    if kind is not dict and kind is not _LISTS:
        return _from_scalars(values, classes, nan_is_null)
    is_present = np.fromiter(map(is_not, values, repeat(None)), bool, len(values))
    convert = _from_dicts if kind is dict else _from_lists
    array = convert(list(compress(values, is_present)), nan_is_null)
    if is_present.all():
        return array
    return array.take(pa.array(is_present.cumsum() - 1, mask=~is_present))


def _classes(values: Objects) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _null_markers(classes: set[type], nan_is_null: bool) -> set[type]:
    """The classes whose values may mean "missing". Among text or times, a NaN always does."""
    markers = {cls for cls in classes if cls.__name__ in ("NAType", "NaTType")}
    has_only_numbers = all(_kind(cls) is numbers.Number for cls in classes - markers)
    if classes == {float} or (has_only_numbers and not nan_is_null):
        return markers  # with floats alone, Arrow finds the NaNs
    return markers | {cls for cls in classes if issubclass(cls, _FLOATS)}


def _with_none(values: Objects, markers: set[type]) -> Objects:
    objects = np.fromiter(values, object, len(values))
    for marker in markers:
        is_null = np.fromiter(map(is_, map(type, objects), repeat(marker)), bool, len(objects))
        if issubclass(marker, _FLOATS):
            is_null[is_null] = np.isnan(objects[is_null].astype(float))
        objects[is_null] = None
    return objects


def _kind(cls: type) -> Any:
    return next((kind for kind in _KINDS if issubclass(cls, kind)), cls)


def _one_kind(classes: set[type]) -> Any:
    """Arrow would take some mixes and change their values: a time among dates loses its hour."""
    if len(kinds := set(map(_kind, classes))) > 1:
        names = " and ".join(sorted(cls.__name__ for cls in classes))
        raise SchemaError(
            f"mixes values of the types {names}. Give it one type (in pandas, with "
            "pd.to_numeric(column, errors='coerce'), pd.to_datetime(column) or "
            "column.astype('string')), or drop it."
        )
    return next(iter(kinds), None)


def _from_scalars(values: Objects, classes: set[type], nan_is_null: bool) -> pa.Array:
    if classes in ({np.datetime64}, {np.timedelta64}):  # Arrow takes only some of their units
        return from_numpy(np.array(values, "M8" if np.datetime64 in classes else "m8"))
    if classes and all(issubclass(cls, datetime.datetime) for cls in classes):
        zones = list(map(attrgetter("tzinfo"), filter(None, values)))
        if 0 < zones.count(None) < len(zones):
            raise SchemaError(
                "mixes times that have a time zone with times that have none. Give all of them "
                "one (in pandas, with pd.to_datetime(column, utc=True))."
            )
    if sum(issubclass(cls, np.number) for cls in classes) > 1:  # Arrow refuses most such mixes
        values = [value.item() if isinstance(value, np.number) else value for value in values]
    # With 32-bit offsets, over 2 GiB would come as several arrays.
    large = {str: pa.large_string(), bytes: pa.large_binary()}.get(_one_kind(classes))
    try:
        array = pa.array(values, large, from_pandas=nan_is_null)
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


def _from_dicts(rows: list[Any], nan_is_null: bool) -> pa.Array:
    fields = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        if not isinstance(name, str):
            raise TypeError(f"the key {name!r} of a dict is not a string")
        values = list(map(dict.get, rows, repeat(name)))
        fields[name] = from_objects(values, nan_is_null=nan_is_null)
    kind = pa.struct({name: field.type for name, field in fields.items()})
    return assemble(kind, len(rows), None, [], list(fields.values()))


def _from_lists(rows: list[Any], nan_is_null: bool) -> pa.Array:
    """A list, array or tensor for each row. Those of one dimension are lists of any length."""
    if any(issubclass(cls, torch.Tensor) for cls in _classes(rows)):
        rows = [tensor_to_numpy(row) if isinstance(row, torch.Tensor) else row for row in rows]
    join: Any = np.ma if np.ma.MaskedArray in _classes(rows) else np
    if _are_alike(rows, 0) and rows[0].ndim != 1:
        return from_numpy(join.stack(rows), nan_is_null=nan_is_null)
    filled = list(filter(len, rows)) or rows  # an empty row's dtype says nothing
    if _are_alike(filled, 1):
        items = from_numpy(join.concatenate(filled), nan_is_null=nan_is_null)
    else:
        items = from_objects(list(chain.from_iterable(filled)), nan_is_null=nan_is_null)
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return assemble_list(pa.large_list(items.type), None, offsets, items)


def _are_alike(rows: list[Any], axis: int) -> bool:
    """Whether they are all arrays of one dtype, with one shape from `axis` on."""
    if not all(issubclass(cls, np.ndarray) for cls in _classes(rows)):
        return False
    forms = set(map(attrgetter("dtype", "shape"), rows))
    return len({(dtype, shape[axis:]) for dtype, shape in forms}) == 1


def copy_arrow(array: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow never writes to an array, but its numbers may lie in a NumPy array of the user's."""
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in chunks], array.type)
