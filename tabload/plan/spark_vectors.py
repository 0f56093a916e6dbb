"""Spark ML vectors: structs in which each row is dense (type 1) or sparse (type 0)."""

from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabload.batch.canonical import assemble, list_parts, null_mask
from tabload.batch.columns import SPARK_VECTOR, storage_dtype, stored_values
from tabload.plan.reshaping import with_null_rows


def is_vector(dtype: object) -> bool:
    if not isinstance(dtype, pl.Struct) or [f.name for f in dtype.fields] != SPARK_VECTOR:
        return False
    values = dtype.fields[-1].dtype
    return isinstance(values, pl.List) and values.inner.is_numeric()


def first_size(columns: Iterable[pl.Series]) -> int | None:
    """The size of the first vector that is not null. No schema records it."""
    for column in columns:
        if len(present := column.drop_nulls()):
            row = present[0]
            return int((row["size"] or 0) if row["type"] == 0 else len(row["values"] or ()))
    return None


def dense(name: str, vectors: pa.Array, size: int) -> pa.Array:
    """A fixed-size list with each row's `size` numbers."""
    kinds, sizes, indices, values = vectors.drop_null().flatten()
    kinds = _integers(kinds)
    sparse, (offsets, numbers) = kinds == 0, list_parts(values)
    counts = np.diff(offsets)
    lengths = np.where(sparse, _integers(sizes), counts)
    if len(wrong := lengths[lengths != size]):
        raise pl.exceptions.ShapeError(
            f"column {name!r} has a vector of length {wrong[0]}, but {size} is expected. Correct "
            "the shape, or filter such rows out before tl.tensor."
        )
    index_offsets, given = list_parts(indices.cast(pa.large_list(pa.int64())).filter(sparse))
    slots = _integers(given)
    if (
        (kinds[~sparse] != 1).any()
        or (np.diff(index_offsets) != counts[sparse]).any()
        or ((slots < 0) | (slots >= size)).any()
    ):
        raise pl.exceptions.ShapeError(
            f"column {name!r} has a row that is not a Spark ML vector of size {size}: its type "
            "must be 0 or 1, and a sparse row needs an index below its size for each value. "
            "Filter such rows out before tl.tensor."
        )
    if sparse.any():
        places = np.arange(len(numbers)) - offsets[:-1].repeat(counts)
        places[sparse.repeat(counts)] = slots
        places += np.arange(len(counts)).repeat(counts) * size
        numbers = _scattered(numbers, places, len(counts) * size)
    rows = assemble(pa.list_(numbers.type, size), len(counts), None, [], [numbers])
    return with_null_rows(rows, null_mask(vectors))


def _integers(array: pa.Array) -> NDArray[np.int64]:
    values: NDArray[np.int64] = pc.fill_null(array.cast(pa.int64()), -1).to_numpy()
    return values


def _scattered(numbers: pa.Array, places: NDArray[np.int64], count: int) -> pa.Array:
    """Zeros, with `numbers` at `places`."""
    dtype, nulls = storage_dtype(numbers.type), None
    values = np.zeros(count, dtype)
    values[places] = stored_values(numbers, dtype, None)
    if (mask := null_mask(numbers)) is not None:
        nulls = np.zeros(count, bool)
        nulls[places] = mask
    return assemble(numbers.type, count, nulls, [values])
