"""What an Arrow column becomes. Every route to a batch follows these rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from tabload.batch.canonical import (
    canonical,
    check_whole_numbers,
    decimal_to_float,
    fixed_items,
    list_parts,
    null_mask,
)
from tabload.errors import NullValueError, SchemaError

Array = NDArray[Any]
Locate = Callable[[int], str | None]  # a row's file, for error messages
#: The columns that `tl.arrow` or `tl.tensor` has taken out of the usual rules.
Marks = Mapping[str, Literal["arrow", "tensor"]]

OLDEST = pl.CompatLevel.oldest()
_NOT_IN_ARROW = (pl.Object, pl.Int128, pl.UInt128)
SPARK_VECTOR = ["type", "size", "indices", "values"]


@dataclass(frozen=True)
class Blank:
    """Asks a `BatchGroup` to allocate an array, which the caller then fills."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Lists:
    """A list column that is not yet cut into one `Ragged` for each batch."""

    values: Array | Blank
    offsets: NDArray[np.int64]


Column = Any  # an array, Blank, Lists, pyarrow.Array, or dict of these


def nowhere(row: int) -> None:
    return None


def is_number(kind: pa.DataType) -> bool:
    """Whether values of this type become tensor elements."""
    if types.is_temporal(kind):
        return not types.is_interval(kind)
    return any(
        test(kind)
        for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)
    )


def element(kind: pa.DataType) -> tuple[pa.DataType, tuple[int, ...]]:
    """What nested fixed-size lists hold, and their sizes."""
    shape: tuple[int, ...] = ()
    while types.is_fixed_size_list(kind):
        shape, kind = (*shape, kind.list_size), kind.value_type
    return kind, shape


def storage_dtype(kind: pa.DataType) -> np.dtype[Any]:
    """The NumPy type that holds a fixed-width value unchanged."""
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_decimal(kind) or types.is_interval(kind):
        return np.dtype(f"V{kind.byte_width}")
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}")


def stored_values(array: pa.Array, dtype: np.dtype[Any], nulls: Array | None) -> Array:
    """A fixed-width array's values, not copied where possible. Null floats are NaN."""
    if not len(array):
        return np.empty(0, dtype)
    data = array.buffers()[1]
    if dtype.kind == "b":
        bits = np.frombuffer(data, np.uint8)[array.offset // 8 :]
        skip = array.offset % 8
        return np.unpackbits(bits, count=skip + len(array), bitorder="little")[skip:].view(bool)
    values = np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    if nulls is not None and dtype.kind == "f":
        return np.where(nulls, dtype.type("nan"), values)
    return values


def inherit_nulls(array: pa.Array, parents: Array | None) -> Array | None:
    """A value inside a null is null, whatever its own slot holds."""
    own = null_mask(array)
    return own if parents is None else parents if own is None else own | parents


def export(frame: pl.DataFrame) -> pa.Table:
    """A polars frame as Arrow, in the layouts that every Arrow version knows."""
    for name, dtype in frame.schema.items():
        check_name(name, dtype)
        if any(isinstance(inner, _NOT_IN_ARROW) for _, inner in _fields(name, dtype)):
            raise SchemaError(
                f"column {name!r} is {dtype}, which neither Arrow nor torch can hold. Cast it, "
                "or leave it out with select."
            )
    return frame.to_arrow(compat_level=OLDEST)


def check_name(name: str, dtype: pl.DataType) -> None:
    if has_nul(name, dtype):
        raise SchemaError(
            f"column {name!r} has a NUL character in its name or in a field's, which cannot pass "
            "through Arrow's C interface. Rename it, or leave it out with select."
        )


def has_nul(name: str, dtype: Any) -> bool:
    """Whether a column's name, or that of a field in it, has a character that ends a C string."""
    return any("\0" in inner for inner, _ in _fields(name, dtype))


def _fields(name: str, dtype: Any) -> Iterator[tuple[str, Any]]:
    """The name and type of a column, then of everything that is nested in it."""
    yield name, dtype
    if isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield from _fields(field.name, field.dtype)
    elif isinstance(dtype, pl.List | pl.Array):
        yield from _fields("", dtype.inner)


def convert_table(
    table: pl.DataFrame | pa.Table | pa.RecordBatch,
    marks: Marks | None = None,
    locate: Locate = nowhere,
) -> dict[str, Column]:
    if isinstance(table, pl.DataFrame):
        table = export(table)
    arrays = dict(zip(table.column_names, map(canonical, table.columns), strict=True))
    if len(arrays) < table.num_columns:
        raise SchemaError(f"columns share a name: {table.column_names}. Rename them.")
    return convert_arrays(arrays, marks or {}, locate)


def convert_arrays(
    arrays: Mapping[str, pa.Array], marks: Marks, locate: Locate
) -> dict[str, Column]:
    """Convert canonical arrays. The results may be read-only views of them."""
    return {
        name: array if marks.get(name) == "arrow" else _convert(name, array, locate, name in marks)
        for name, array in arrays.items()
    }


def _convert(name: str, array: pa.Array, locate: Locate, nested_lists: bool) -> Column:
    """With `nested_lists`, lists of arrays and of structs become tensors too."""
    kind = array.type
    if is_number(element(kind)[0]):
        return _numbers(name, array, None, locate)
    if types.is_large_list(kind) and (nested_lists or is_number(kind.value_type)):
        offsets, items = list_parts(array)

        def locate_item(item: int) -> str | None:
            return locate(int(np.searchsorted(offsets, item, "right")) - 1)

        return _listed(_convert(name, items, locate_item, False), offsets)
    if types.is_struct(kind) and kind.num_fields:
        if kind.names == SPARK_VECTOR and array.flatten()[1].null_count:
            raise NullValueError(
                f"column {name!r} is a Spark ML vector, whose dense rows have a null size and "
                "whose sparse rows leave out their zeros. Make it dense with "
                f"tl.tensor({name!r}), as Spark's vector_to_array would."
            )
        return {
            field.name: _convert(f"{name}.{field.name}", child, locate, nested_lists)
            for field, child in zip(kind, array.flatten(), strict=True)
        }
    return array


def _listed(items: Column, offsets: NDArray[np.int64]) -> Column:
    """A list of structs becomes a dict of lists."""
    if isinstance(items, dict):
        return {name: _listed(child, offsets) for name, child in items.items()}
    return Lists(items, offsets)


def _numbers(
    name: str, array: pa.Array, parent_nulls: Array | None, locate: Locate, width: int = 1
) -> Array:
    nulls = inherit_nulls(array, parent_nulls)
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        inherited = None if nulls is None else nulls.repeat(size)
        items = _numbers(
            name, fixed_items(array), inherited, lambda item: locate(item // size), size
        )
        return items.reshape(len(array), size, *items.shape[1:])
    if types.is_decimal(array.type):
        decimals, array = array, decimal_to_float(array)
        check_whole_numbers(name, decimals, array)
    dtype = storage_dtype(array.type)
    if nulls is not None and dtype.kind != "f" and nulls.any():
        first = int(nulls.argmax())
        where = f" at index {first % width} of its rows" if width > 1 else ""
        where += f", one of them in {file}" if (file := locate(first)) else ""
        tensor = "a bool tensor" if dtype.kind == "b" else "an integer tensor"
        raise NullValueError(
            f"column {name!r} ({array.type}) has nulls{where}, and {tensor} cannot hold them. "
            "Fill them with fill_null (is_null can keep the fact), cast to a float, filter those "
            "rows out, or take the column as it is with tl.arrow."
        )
    return stored_values(array, dtype, nulls)
