"""The baseline: datasets that torch's DataLoader reads a row at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from tabload.batch import Ragged


class TableItems(Dataset[list[Any]]):
    """Columns already converted and in memory: per-item loading at its fastest."""

    def __init__(self, columns: Mapping[str, Any], rows: int) -> None:
        self._columns = _flattened(columns)
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> list[Any]:
        return [column[row] for column in self._columns]

    def collate(self, rows: list[list[Any]]) -> list[Any]:
        return [
            torch.from_numpy(np.array(cells))
            if isinstance(column, np.ndarray)
            else column.join(cells)
            for column, cells in zip(self._columns, zip(*rows, strict=True), strict=True)
        ]


class SingleRows(Dataset[Any]):
    """For a dataset that has only `__getbatch__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Any:
        return self._dataset.__getbatch__(np.array([row], np.int64))


class _Lists:
    def __init__(self, lists: Ragged) -> None:
        self._values, self._offsets = lists.values.numpy(), lists.offsets.numpy()

    def __getitem__(self, row: int) -> Any:
        return self._values[self._offsets[row] : self._offsets[row + 1]]

    def join(self, cells: tuple[Any, ...]) -> Ragged:
        offsets = np.cumsum([0, *map(len, cells)])
        return Ragged(torch.from_numpy(np.concatenate(cells)), torch.from_numpy(offsets))


class _Arrow:
    def __init__(self, array: pa.Array) -> None:
        self._array = array

    def __getitem__(self, row: int) -> pa.Array:
        return self._array.slice(row, 1)

    def join(self, cells: tuple[Any, ...]) -> pa.Array:
        return pa.concat_arrays(cells)


def _flattened(column: Any) -> list[Any]:
    if isinstance(column, Mapping):
        return [leaf for child in column.values() for leaf in _flattened(child)]
    if isinstance(column, torch.Tensor):
        return [column.numpy()]  # indexing NumPy is several times cheaper
    return [_Lists(column) if isinstance(column, Ragged) else _Arrow(column)]
