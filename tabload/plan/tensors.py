"""What `tl.tensor` does to a column of each type."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, cast

import polars as pl

from tabload.batch.shapes import CONFLICTING, Shape, extension_shape
from tabload.errors import SchemaError
from tabload.plan import spark_vectors
from tabload.plan.reshaping import as_arrow, reshaped
from tabload.table import ColumnMetadata

_MOST_NUMBERS = 2**31 - 1  # in one of Arrow's fixed-size lists


@dataclass(frozen=True)
class Conversion:
    """Gives a column of lists or Spark ML vectors a shape."""

    name: str  # for errors
    #: None for vectors whose size nobody has looked up. Each chunk's first row then gives it.
    shape: Shape | None
    element: pl.DataType

    @property
    def dtype(self) -> pl.DataType:
        dtype = self.element
        for size in reversed(self.shape or (1,)):
            dtype = pl.List(dtype) if size is None else pl.Array(dtype, size)
        return dtype

    def __call__(self, column: pl.Series) -> pl.Series:
        array, shape = as_arrow(column), self.shape
        if shape is None:
            if not (size := spark_vectors.first_size([column])):
                raise unknown_size(self.name)
            shape = (size,)
        if spark_vectors.is_vector(column.dtype):
            array = spark_vectors.dense(self.name, array, math.prod(filter(None, shape)))
        result = pl.Series(column.name, reshaped(self.name, array, shape))
        # Only numbers that were all null, and so had no type, need the cast.
        return result.cast(Conversion(self.name, shape, self.element).dtype)


def conversion(
    name: str, dtype: pl.DataType, asked: Shape | None, recorded: Shape | None
) -> Conversion | None:
    """None if the values stay as they are. `recorded` is the shape that a source gave them."""
    stored = dtype
    if isinstance(dtype, pl.BaseExtension):
        stored = dtype.ext_storage()  # type: ignore[assignment]
        recorded = extension_shape(dtype.ext_name(), (dtype.ext_metadata() or "").encode())
    if spark_vectors.is_vector(stored):
        assert isinstance(stored, pl.Struct)
        return Conversion(name, asked or recorded or None, innermost(stored.fields[-1].dtype))
    if asked is None and recorded == CONFLICTING:
        raise SchemaError(
            f"column {name!r} has tensors of one shape in some files or datasets, and of another "
            "in others. Read them apart, or pass tl.tensor the shape to give them all."
        )
    if asked is None and recorded is not None and isinstance(stored, pl.Array):
        recorded = (*stored.shape[:-1], *recorded)  # `sliding` puts a dimension in front
    if (shape := asked or recorded) is None:
        _check_tensors(name, dtype, stored, in_list=False)
        return None
    element = innermost(stored)
    if not (holds_numbers(element) or element == pl.Null):
        raise SchemaError(
            f"column {name!r} is {dtype}, but tl.tensor gives a shape only to lists or arrays of "
            "numbers. Turn it into those first."
        )
    made = Conversion(name, shape, pl.Float64() if element == pl.Null else element)
    if math.prod(filter(None, shape)) > _MOST_NUMBERS:
        raise SchemaError(f"the shape {shape} for column {name!r} is too large. Correct it.")
    size, needed = _fixed_size(stored), _fixed_size(made.dtype)
    if size and needed and size != needed and stored != pl.Null:
        raise SchemaError(
            f"column {name!r} ({dtype}) has {size} numbers in a row, but the shape {shape} needs "
            f"{needed}. Correct the shape."
        )
    return None if made.dtype == dtype else made


def unknown_size(name: str) -> SchemaError:
    return SchemaError(
        f"the size of the Spark ML vectors in column {name!r} is not known, since the column is "
        "computed in this step or has only nulls. Pass the size to tl.tensor as shape=."
    )


def holds_numbers(dtype: Any) -> bool:
    """Whether values of this type become a tensor's elements."""
    return bool(dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean)


def has_nested_items(dtype: Any) -> bool:
    """Whether it has a list of arrays or structs, which stays Arrow without `tl.tensor`."""
    if isinstance(dtype, pl.BaseExtension):
        return has_nested_items(dtype.ext_storage())
    if isinstance(dtype, pl.Struct):
        return any(has_nested_items(field.dtype) for field in dtype.fields)
    return isinstance(dtype, pl.List) and not holds_numbers(dtype.inner)


def retyped(column: ColumnMetadata, dtype: pl.DataType) -> ColumnMetadata:
    """What still holds of a column once a function has changed its type."""
    try:
        _check_tensors("", dtype, dtype, in_list=False)
    except SchemaError:
        return ColumnMetadata(column.arrow)
    return ColumnMetadata(column.arrow, tensor=column.tensor and has_nested_items(dtype))


def _check_tensors(name: str, whole: pl.DataType, dtype: Any, in_list: bool) -> None:
    """Raise unless all of `dtype`, which is a part of `whole`, can be delivered as tensors."""
    if isinstance(dtype, pl.Struct) and dtype.fields:
        for field in dtype.fields:
            _check_tensors(name, whole, field.dtype, in_list)
        return
    if isinstance(dtype, pl.List) and not in_list:
        _check_tensors(name, whole, dtype.inner, True)
        return
    if _fixed_size(dtype) is not None and holds_numbers(innermost(dtype)):
        return
    remedy = "Encode what is not a number, or pick the numeric fields"
    if _fixed_size(dtype) is None and holds_numbers(element := innermost(dtype)):
        remedy = (
            "Pass shape= if all rows have one. If only the inner lists have one length d, cast "
            f"it to pl.List(pl.Array(pl.{element.base_type()}, d)) first"
        )
    raise SchemaError(f"tl.tensor cannot make tensors of column {name!r} ({whole}). {remedy}.")


def array_element(dtype: Any) -> pl.DataType:
    """What an Array of any depth holds. Another type is its own element."""
    return array_element(dtype.inner) if isinstance(dtype, pl.Array) else cast(pl.DataType, dtype)


def innermost(dtype: Any) -> pl.DataType:
    while isinstance(dtype, pl.List | pl.Array):
        dtype = dtype.inner
    item: pl.DataType = dtype
    return item


def _fixed_size(dtype: Any) -> int | None:
    """How many values each row has, if the type says."""
    size = 1
    while isinstance(dtype, pl.Array):
        size, dtype = size * dtype.size, dtype.inner
    return None if isinstance(dtype, pl.List) else size
