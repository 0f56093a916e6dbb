"""Finds the one type that holds a column's values from every file, without loss."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import types

from tabload.errors import SchemaError
from tabload.io.convert import polars_dtype

_UNITS = ["ms", "us", "ns"]
_REMEDY = (
    "Leave it out with select, rewrite one of them, or scan and cast each and pass them to "
    "tl.concat."
)


class ColumnType(NamedTuple):
    kind: pa.DataType
    dtype: pl.DataType
    #: A file that has this type, for error messages.
    path: str


def unify(
    name: str, found: Iterable[ColumnType], *, insert: bool, remedy: str = _REMEDY
) -> ColumnType:
    """The type that holds a column's values from every file, or a `SchemaError`."""
    unified, *others = found
    for other in others:
        if unified.dtype == pl.Null:
            unified = other
        elif other.dtype != unified.dtype and other.dtype != pl.Null:
            wider = widen(unified.kind, other.kind, insert)
            if wider is None:
                raise SchemaError(
                    f"column {name!r} is {other.dtype} in {other.path} but {unified.dtype} in "
                    f"{unified.path}, and no type holds both exactly. {remedy}"
                )
            path = unified.path if wider == unified.kind else other.path
            unified = ColumnType(wider, polars_dtype(pa.field(name, wider)), path)
    return unified


def widen(a: pa.DataType, b: pa.DataType, insert: bool = False) -> pa.DataType | None:
    """A normal type that holds every value of two others, or None."""
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in (a, b)):
        return _widen_numbers(a, b)
    if a.id != b.id:
        return None
    if types.is_duration(a) or (types.is_timestamp(a) and a.tz == b.tz):
        return max(a, b, key=lambda kind: _UNITS.index(kind.unit))
    if types.is_decimal(a):
        scale = max(a.scale, b.scale)
        precision = max(a.precision - a.scale, b.precision - b.scale) + scale
        return pa.decimal128(precision, scale) if precision <= 38 else None
    if types.is_struct(a):
        return _widen_structs({f.name: f.type for f in a}, {f.name: f.type for f in b}, insert)
    if types.is_map(a):
        key, item = widen(a.key_type, b.key_type), widen(a.item_type, b.item_type, insert)
        return None if key is None or item is None else pa.map_(key, item)
    if types.is_large_list(a) or (types.is_fixed_size_list(a) and a.list_size == b.list_size):
        item = widen(a.value_type, b.value_type, insert)
        if item is not None:
            return pa.large_list(item) if types.is_large_list(a) else pa.list_(item, a.list_size)
    return None


def _widen_numbers(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    wider = pa.from_numpy_dtype(np.promote_types(a.to_pandas_dtype(), b.to_pandas_dtype()))
    # NumPy's promotion is exact, except where it puts 64-bit integers in a float.
    has_long = any(types.is_integer(kind) and kind.bit_width == 64 for kind in (a, b))
    return None if has_long and types.is_floating(wider) else wider


def _widen_structs(
    a: Mapping[str, pa.DataType], b: Mapping[str, pa.DataType], insert: bool
) -> pa.DataType | None:
    if a.keys() != b.keys() and not insert:
        return None
    fields = {
        name: widen(a.get(name, pa.null()), b.get(name, pa.null()), insert) for name in {**a, **b}
    }
    return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
