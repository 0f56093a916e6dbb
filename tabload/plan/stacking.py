"""Makes the columns of a stack into one.

A *loose* stack is a Struct of its columns, which needs no copy. `tighten` transposes it.
A stack with arrays in it is never loose.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from tabload import kernels
from tabload.batch.canonical import assemble, null_mask
from tabload.batch.columns import export, storage_dtype, stored_values
from tabload.errors import SchemaError
from tabload.plan.reshaping import as_arrow, padded_items
from tabload.plan.spark_vectors import is_vector
from tabload.plan.tensors import array_element, holds_numbers


def element_type(
    name: str, parts: Sequence[tuple[str, pl.DataType]], asked: pl.DataType | None
) -> pl.DataType:
    if not parts:
        raise SchemaError(f"the stack {name!r} matches no column. Check its names or selector.")
    # A column of nothing but nulls has no type of its own, and takes the others'.
    items = [(part, array_element(dtype)) for part, dtype in parts]
    typed = [part for part in items if part[1].base_type() is not pl.Null]
    first, shared = typed[0] if typed else (name, pl.Float64())
    examples = {dtype: part for part, dtype in reversed(typed)}
    for dtype, part in examples.items():
        if not holds_numbers(dtype):
            remedy = "Turn it into numbers first"
            if is_vector(dtype) or isinstance(dtype, pl.BaseExtension):
                remedy = f"Write tl.tensor({part!r})"
            elif isinstance(dtype, pl.List):
                remedy = f"If every row has n numbers, write tl.tensor({part!r}, n)"
            raise SchemaError(
                f"the stack {name!r} cannot hold {part!r} ({dict(parts)[part]}). {remedy}, or "
                "select it as a column of its own."
            )
    for dtype, part in examples.items():
        if asked is None and dtype != shared:
            raise SchemaError(
                f"the stack {name!r} mixes {first!r} ({shared}) with {part!r} ({dtype}). Pass "
                "dtype= to cast them, or make one stack for each type."
            )
    return shared if asked is None else asked


def position_names(name: str, dtype: pl.DataType, stacked: Sequence[str]) -> Sequence[str]:
    """A name for each of a part's numbers. A part that is itself a stack has them already."""
    if not isinstance(dtype, pl.Array):
        return [name]
    if dtype.shape == (len(stacked),):
        return stacked
    return [f"{name}{list(place)}" for place in itertools.product(*map(range, dtype.shape))]


def tight_stack(
    name: str, parts: Sequence[pl.Series], names: Sequence[str], dtype: pl.DataType
) -> pl.Series:
    """The parts as one Array. Each has a number or an array in each row."""
    numbers, widths = [], []
    for part, label in zip(parts, names, strict=True):
        array, width = as_arrow(part), 1
        while pa.types.is_fixed_size_list(array.type):
            array, width = padded_items(array), width * array.type.list_size
        if array_element(part.dtype) != dtype:
            array = as_arrow(_cast(pl.Series(label, array), dtype))
        numbers.append(array)
        widths.append(width)
    return pl.Series(name, _interleaved(numbers, widths, len(parts[0])))


def loose_stack(
    name: str, parts: Sequence[pl.Series], names: Sequence[str], dtype: pl.DataType
) -> pl.Series:
    """The parts as one Struct, without copying those that already have the type."""
    fields = [
        (part if part.dtype == dtype else _cast(part.alias(label), dtype)).alias(str(i))
        for i, (part, label) in enumerate(zip(parts, names, strict=True))
    ]
    return pl.DataFrame(fields).to_struct(name)


def tighten(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Turn loose stacks into the Arrays that the schema promises."""
    loose = [
        i
        for i, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True))
        if isinstance(dtype, pl.Struct) and isinstance(schema[name], pl.Array)
    ]
    if not loose:
        return frame
    columns = frame.get_columns()
    for i in loose:
        columns[i] = _transpose(columns[i])
    return pl.DataFrame(dict(zip(frame.columns, columns, strict=True)))


def _cast(part: pl.Series, dtype: pl.DataType) -> pl.Series:
    try:
        cast = part.cast(dtype, strict=True)
    except pl.exceptions.InvalidOperationError as error:
        raise OverflowError(f"column {part.name!r} does not fit {dtype}: {error}") from error
    # polars lets a float overflow to infinity.
    if dtype.is_float() and (infinite := cast.is_infinite()).any():
        before = part.filter(infinite).cast(pl.Float64)
        if len(lost := before.filter(before.is_finite())):
            raise OverflowError(
                f"column {part.name!r} holds {lost[0]}, which overflows {dtype}. Clip it, or "
                "stack with a wider dtype."
            )
    return cast


def _transpose(loose: pl.Series) -> pl.Series:
    parts = export(loose.rechunk().to_frame("stack")).column(0).combine_chunks().flatten()
    return pl.Series(loose.name, _interleaved(parts, [1] * len(parts), len(loose)))


def _interleaved(parts: Sequence[pa.Array], widths: Sequence[int], rows: int) -> pa.Array:
    """Fixed-size lists, each with the next `widths[i]` numbers of every `parts[i]`."""
    kind, (*starts, total) = parts[0].type, itertools.accumulate(widths, initial=0)
    dtype, nulls = storage_dtype(kind), None
    values, fields = np.empty(rows * total, dtype), []
    for part, start, width in zip(parts, starts, widths, strict=True):
        if width:
            numbers = stored_values(part, dtype, None)
            fields.append((start * dtype.itemsize, width * dtype.itemsize, numbers))
        if (mask := null_mask(part)) is not None:
            nulls = np.zeros((rows, total), bool) if nulls is None else nulls
            nulls[:, start : start + width] = mask.reshape(rows, width)
    kernels.interleave(values, total * dtype.itemsize, tuple(fields))
    data = np.packbits(values, bitorder="little") if dtype.kind == "b" else values
    items = assemble(kind, len(values), None if nulls is None else nulls.ravel(), [data])
    return assemble(pa.list_(kind, total), rows, None, [], [items])
