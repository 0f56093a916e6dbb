"""`lookup`: a table's rows by their keys, as a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload.batch import Batch
from tabload.batch.allocation import fresh
from tabload.errors import SchemaError
from tabload.forking import require_polars
from tabload.indices import Rows
from tabload.once import once
from tabload.plan.join import KeyedTable
from tabload.plan.key_index import ABSENT, key_kind
from tabload.store.spare import with_spare_row, zero_row
from tabload.store.table import Stored


class Lookup:
    def __init__(self, stored: Stored, on: str) -> None:
        self._stored, self._on = stored, on
        keyed = KeyedTable(stored, (on,))
        [self._kind], self._index = keyed.kinds(), keyed.index

    def batch(self, keys: Any, with_zeros: bool) -> Batch:
        keys, shape = _flattened(keys)
        rows, stored = self._find(keys), self._stored
        if (absent := rows == ABSENT).any():
            if not with_zeros:
                [key] = pa.array(keys[int(absent.argmax()) :][:1]).to_pylist()
                raise KeyError(
                    f"there is no row with {self._on}={key!r}. "
                    "Pass missing='zeros' to get zeros for such keys."
                )
            rows[~absent], rows[absent] = stored.store_rows(rows[~absent]), stored.store.rows
            stored = self._with_zeros
        batch = next(iter(stored.gather(rows, [len(rows)], fresh)))
        return batch if len(shape) == 1 else Batch(_reshaped(batch, shape))

    def _find(self, keys: np.ndarray[Any, Any] | pl.Series) -> Rows:
        if not len(keys) or (isinstance(keys, pl.Series) and keys.dtype == pl.Null):
            return np.full(len(keys), ABSENT)
        kind = "integers" if isinstance(keys, np.ndarray) else key_kind("keys", keys.dtype)
        # A batch delivers times as integers.
        is_physical = kind == "integers" and self._stored.schema[self._on].is_temporal()
        if kind != self._kind and not is_physical:
            raise SchemaError(
                f"the keys are {kind}, but column {self._on!r} is "
                f"{self._stored.schema[self._on]}. Cast one of them."
            )
        if isinstance(keys, np.ndarray):
            return self._index.find_integers(keys)
        return self._index.find([keys])

    @once
    def _with_zeros(self) -> Stored:
        require_polars()
        stored = self._stored
        store = with_spare_row(stored.store, zero_row)
        return Stored(store, stored.metadata, "", columns=stored.columns)


def _flattened(keys: Any) -> tuple[np.ndarray[Any, Any] | pl.Series, tuple[int, ...]]:
    if not isinstance(keys, pl.Series | pa.Array | pa.ChunkedArray):
        array = np.asarray(keys.cpu() if isinstance(keys, torch.Tensor) else keys)
        if array.dtype.kind in "iu":
            return array.ravel(), array.shape
        if array.ndim > 1 or array.dtype.kind == "S":
            raise TypeError(f"keys of the shape {array.shape} must be integers, not {array.dtype}")
        if not isinstance(keys, list | tuple):
            keys = array.ravel() if array.dtype.kind in "mM" else array.ravel().tolist()
    require_polars()
    series = pl.Series(keys)
    return series, (len(series),)


def _reshaped(column: Any, shape: tuple[int, ...]) -> Any:
    """`Ragged` and Arrow columns stay flat, with a row for each key."""
    if isinstance(column, dict):
        return {name: _reshaped(child, shape) for name, child in column.items()}
    return column.view(shape + column.shape[1:]) if isinstance(column, torch.Tensor) else column
