"""A hash table that lasts from one chunk to the next.

polars builds its own anew for every `group_by`, join or cast to an Enum, which costs far more than
counting or looking up one chunk of a table.
"""

import os
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tabload import kernels
from tabload.kernels.keys import VIEW_BYTES, key_chunks

Numbers = NDArray[np.int64]


class KeyTable:
    """A positive number for each string or integer. Threads may share it once it is complete."""

    def __init__(self, dtype: Any) -> None:
        """Keys are String, or integers of 64 or 128 bits. The latter are held as text."""
        self._dtype = dtype
        self._as_text = dtype not in (pl.Int64, pl.UInt64)
        self._table = kernels.table_new(VIEW_BYTES if self._as_text else 8, os.urandom(32))

    def add(self, values: pl.Series, amounts: Numbers | None = None) -> None:
        """Add its amount, or 1, to the number of each value but null."""
        for rows, keys in key_chunks(self._keys(values)):
            kernels.table_add(self._table, keys, None if amounts is None else amounts[rows])

    def find(self, values: pl.Series, out: Numbers, *, null: int, absent: int) -> None:
        converted = self._keys(values)
        for rows, keys in key_chunks(converted):
            kernels.table_find(self._table, keys, null, absent, out[rows])
        if converted is not values and converted.null_count() > values.null_count():
            # These are integers that the table's type cannot hold.
            lost = converted.alias("").is_null() & values.alias("").is_not_null()
            out[lost.to_numpy()] = absent

    def items(self) -> tuple[pl.Series, Numbers]:
        """The keys and their numbers, in an order that differs from run to run."""
        data, offsets, found = kernels.table_items(self._table)
        numbers = np.frombuffer(found, np.int64)
        if not self._as_text:
            integers = np.frombuffer(data, np.int64 if self._dtype == pl.Int64 else np.uint64)
            return pl.Series(integers), numbers
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        texts = pl.Series(pa.Array.from_buffers(pa.large_string(), len(numbers), buffers))
        return texts.cast(self._dtype), numbers

    def _keys(self, values: pl.Series) -> pl.Series:
        if values.dtype != self._dtype:
            values = values.cast(self._dtype, strict=False)
        return values.cast(pl.String) if self._as_text and self._dtype != pl.String else values
