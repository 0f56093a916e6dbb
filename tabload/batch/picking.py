"""Count a batch's rows, and pick the same ones from each of its columns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload.batch.choice import choose
from tabload.batch.ragged import Ragged, take

_ARROW = (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)


def count_rows(column: Any) -> int | None:
    """The length of the first column, or None for a value that has no rows, such as a number."""
    if isinstance(column, Mapping):
        column = tuple(column.values())
    if isinstance(column, tuple):
        return next((rows for rows in map(count_rows, column) if rows is not None), None)
    if isinstance(column, str | bytes) or getattr(column, "ndim", 1) == 0:
        return None
    return len(column) if hasattr(column, "__len__") else None


def pick_rows(columns: Mapping[str, Any], key: Any) -> dict[str, Any]:
    picker = _Picker(key, count_rows(columns) or 0)
    return {name: picker.pick(column, str(name)) for name, column in columns.items()}


def only_row(column: Any) -> Any:
    """A batch of one row, or one of its columns, without the batch's dimension."""
    if isinstance(column, Mapping):
        return {name: only_row(child) for name, child in column.items()}
    return column[0].as_py() if isinstance(column, pa.Array) else column[0]


class _Picker:
    """Checks the key once, and copies its rows once to each device that has a column."""

    def __init__(self, key: Any, length: int) -> None:
        self._length = length
        self._rows = choose(key, length)
        self._copies: dict[torch.device, torch.Tensor] = {}

    def pick(self, column: Any, name: str) -> Any:
        if isinstance(column, Mapping):
            picked = {key: self.pick(child, f"{name}.{key}") for key, child in column.items()}
            return type(column)(picked) if isinstance(column, OrderedDict) else picked
        length = count_rows(column)
        if isinstance(column, tuple) and column:
            if length is not None:
                parts = [self.pick(child, f"{name}.{i}") for i, child in enumerate(column)]
                return type(column)(*parts) if hasattr(column, "_fields") else tuple(parts)
            length = len(column)  # a value for each row, as torch collates strings
        if length is None:
            return column
        if length != self._length:
            raise ValueError(
                f"column {name!r} has {length:,} rows, but the batch has {self._length:,}. Take "
                "it out of the batch before picking rows."
            )
        return self._pick_flat(column, name)

    def _pick_flat(self, column: Any, name: str) -> Any:
        if isinstance(column, torch.Tensor):
            return take(column, self._on(column.device))
        if isinstance(column, Ragged):
            return column._take(self._on(column.offsets.device))
        if not isinstance(column, (*_ARROW, np.ndarray, pl.Series, pl.DataFrame, list, tuple)):
            raise TypeError(
                f"rows cannot be picked from column {name!r}, a {type(column).__name__}. Make it "
                "a tensor, an array or a list, or take it out of the batch."
            )
        rows = self._on(torch.device("cpu"))
        if isinstance(rows, slice):
            return column[rows]
        if isinstance(column, list | tuple):
            picked = list(map(column.__getitem__, rows.tolist()))
            return picked if isinstance(column, list) else tuple(picked)
        return column.take(rows.numpy()) if isinstance(column, _ARROW) else column[rows.numpy()]

    def _on(self, device: torch.device) -> slice | torch.Tensor:
        if isinstance(self._rows, slice):
            return self._rows
        if device not in self._copies:
            self._copies[device] = self._rows.to(device)
        return self._copies[device]
