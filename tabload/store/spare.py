"""One more row at the end of a store, for keys that are absent and for padding."""

from collections.abc import Callable
from typing import Any

import polars as pl

from tabload.io import FrameSource
from tabload.store.concat import ConcatStore
from tabload.store.memory import materialise
from tabload.store.records import Store


def with_spare_row(store: Store, row: Callable[[pl.Schema], pl.DataFrame]) -> Store:
    return ConcatStore([store, materialise(FrameSource(row(store.layout.schema))).store])


def null_row(schema: pl.Schema) -> pl.DataFrame:
    return pl.DataFrame(schema=schema).clear(1)


def zero_row(schema: pl.Schema) -> pl.DataFrame:
    """Zeros, empty lists, and nulls for anything else."""
    return pl.DataFrame({name: _zero(dtype) for name, dtype in schema.items()})


def _zero(dtype: Any) -> pl.Series:
    if isinstance(dtype, pl.Struct):
        return zero_row(pl.Schema(dtype.to_schema())).to_struct()
    if isinstance(dtype, pl.Array):
        return _zero(dtype.inner).new_from_index(0, dtype.size).implode().cast(dtype)
    if isinstance(dtype, pl.List):
        return pl.Series([[]], dtype=dtype)
    if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean:
        return pl.Series([0]).cast(dtype)
    return pl.Series(dtype=dtype).clear(1)
