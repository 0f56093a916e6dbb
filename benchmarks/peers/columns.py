"""Reading, gathering and converting columns by hand, as cheaply as a peer's user could."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.tables import Table

Columns = dict[str, Any]
Epochs = Callable[[int], Iterable[Columns]]  # from a batch size to one epoch


@dataclass(frozen=True)
class Case:
    table: Table
    rows: int
    scratch: Path  # an empty folder, for a peer's own files
    cleanup: ExitStack


class UnsupportedError(Exception):
    """The peer has no way to hold this table."""


def read_columns(case: Case) -> Columns:
    """Stacked tensors. Lists stay in Arrow, whose `take` beats any gather written in torch."""
    return {
        name: pa.LargeListArray.from_arrays(column[1].numpy(), column[0].numpy())
        if isinstance(column, tuple)
        else column
        for name, column in case.table.tensors(case.rows).items()
    }


def read_arrow(case: Case) -> pa.Table:
    """One chunk, with each stack as a fixed-size list."""
    arrays = {}
    for name, column in read_columns(case).items():
        if isinstance(column, torch.Tensor):
            flat = pa.array(column.numpy().ravel())
            wide = column.ndim > 1
            column = pa.FixedSizeListArray.from_arrays(flat, column.shape[1]) if wide else flat
        arrays[name] = column
    return pa.table(arrays)


def shuffled(rows: int, batch_size: int) -> Iterator[torch.Tensor]:
    order = torch.randperm(rows)
    return (order[start : start + batch_size] for start in range(0, rows, batch_size))


def gather(columns: Columns, index: torch.Tensor) -> Columns:
    return {
        name: column.index_select(0, index)
        if isinstance(column, torch.Tensor)
        else to_tensors(column.take(index.numpy()))
        for name, column in columns.items()
    }


def cut(columns: Columns, batch_size: int) -> Iterator[Columns]:
    """Batches that are views of a larger one."""
    pieces = [_cut(column, batch_size) for column in columns.values()]
    return (dict(zip(columns, piece, strict=True)) for piece in zip(*pieces, strict=True))


def _cut(column: Any, batch_size: int) -> Iterable[Any]:
    if isinstance(column, torch.Tensor):
        return column.split(batch_size)
    values, offsets = column[0].numpy(), column[1].numpy()
    spans = (offsets[at : at + batch_size + 1] for at in range(0, len(offsets) - 1, batch_size))
    return (
        (torch.from_numpy(values[span[0] : span[-1]]), torch.from_numpy(span - span[0]))
        for span in spans
    )


def from_arrow(rows: pa.Table | pa.RecordBatch) -> Columns:
    return dict(zip(rows.schema.names, map(to_tensors, rows.columns), strict=True))


def to_tensors(array: pa.Array | pa.ChunkedArray) -> Any:
    """Without a copy, though that leaves a peer's tensors unsafe to write to."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.FixedSizeListArray):
        return torch.from_numpy(array.flatten().to_numpy().reshape(len(array), -1))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy()
        offsets = np.subtract(offsets, offsets[0], dtype=np.int64)
        return torch.from_numpy(array.flatten().to_numpy()), torch.from_numpy(offsets)
    return torch.from_numpy(array.to_numpy())
