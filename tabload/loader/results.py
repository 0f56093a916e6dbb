"""What other people's datasets return, made into batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload import kernels
from tabload.batch import Batch, Ragged
from tabload.batch.canonical import canonical
from tabload.batch.columns import convert_table
from tabload.batch.group import BatchGroup
from tabload.batch.ragged import take
from tabload.errors import SchemaError
from tabload.indices import Rows
from tabload.io import frame_from_arrow

TABLES = (pa.Table, pa.RecordBatch, pl.DataFrame)


def as_batch(result: Any) -> Any:
    """Tables and dicts become a `Batch`, and arrays tensors."""
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, np.ndarray):
        if result.dtype.kind not in "biufc":
            return result
        native = result.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(result, native, ["C", "W", "A", "E"]))
    if isinstance(result, dict):
        return Batch({name: as_batch(column) for name, column in result.items()})
    if isinstance(result, TABLES):
        return next(iter(BatchGroup(convert_table(result), [len(result)])))
    if isinstance(result, tuple) or _holds_columns(result):
        return _like(result, [as_batch(item) for item in result])
    return result


def as_frame(result: Any) -> pl.DataFrame:
    """For expressions to work on."""
    if isinstance(result, pl.DataFrame):
        return result
    if isinstance(result, TABLES):
        return frame_from_arrow(result)
    if not isinstance(result, Mapping):
        raise TypeError(
            f"transform expressions need named columns, but the dataset gave a "
            f"{type(result).__name__}. Return a table or a dict, or use a function as transform."
        )
    return pl.DataFrame({name: _series(column) for name, column in result.items()})


def merge(batches: Sequence[Any], order: Rows) -> Any:
    """Batches of one structure as one, whose row `i` is row `order[i]` of them all."""
    first = batches[0]
    if isinstance(first, torch.Tensor):
        kinds = {(batch.dtype, batch.shape[1:]) for batch in batches}
        if len(kinds) > 1:
            raise SchemaError(
                f"the parts of a ConcatDataset or a mix give different tensors: {kinds}"
            )
        return select_rows(torch.cat(list(batches)), order)
    if isinstance(first, Ragged):
        lengths = torch.cat([batch.lengths for batch in batches]).numpy()
        offsets = np.append(0, lengths[order].cumsum())
        items = kernels.span_positions((lengths.cumsum() - lengths)[order], offsets)
        return Ragged(merge([batch.values for batch in batches], items), torch.from_numpy(offsets))
    if isinstance(first, pa.Array | pa.ChunkedArray):
        return pa.concat_arrays([canonical(batch) for batch in batches]).take(order)
    if isinstance(first, pl.DataFrame):
        return pl.concat(batches)[order]
    if isinstance(first, np.ndarray):
        return np.concatenate(batches)[order]
    if isinstance(first, Mapping):
        if any(batch.keys() != first.keys() for batch in batches):
            names = [list(batch) for batch in batches]
            raise SchemaError(
                f"the parts of a ConcatDataset or a mix give different columns: {names}"
            )
        return Batch({name: merge([batch[name] for batch in batches], order) for name in first})
    if _holds_columns(first):
        return _like(first, [merge(group, order) for group in zip(*batches, strict=True)])
    rows = [row for batch in batches for row in batch]
    return _like(first, [rows[i] for i in order])


def select_rows(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    return take(tensor, torch.from_numpy(rows).to(tensor.device))


def size_of(batch: Any) -> int:
    """Roughly the bytes that a batch holds."""
    if isinstance(batch, torch.Tensor):
        return batch.numel() * batch.element_size()
    if isinstance(batch, Mapping):
        return sum(map(size_of, batch.values()))
    if isinstance(batch, Ragged):
        return size_of(batch.values) + size_of(batch.offsets)
    if isinstance(batch, list | tuple):
        return sum(map(size_of, batch)) if len(batch) <= 16 else len(batch) * size_of(batch[0])
    if isinstance(batch, str | bytes):
        return len(batch)
    if isinstance(batch, np.ndarray | pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table):
        return int(batch.nbytes)
    if isinstance(batch, pl.DataFrame | pl.Series):
        return int(batch.estimated_size())
    # One level only: an object may lead back to its dataset, or to itself.
    fields = getattr(batch, "__dict__", {}).values()
    return 64 + sum(size_of(f) for f in fields if isinstance(f, torch.Tensor | np.ndarray))


def _holds_columns(value: Any) -> bool:
    """As opposed to one Python object for each row."""
    columns = (torch.Tensor, np.ndarray, dict, Ragged, pa.Array, *TABLES)
    if isinstance(value, tuple) or (isinstance(value, list) and len(value) <= 16):
        return any(isinstance(item, columns) or _holds_columns(item) for item in value)
    return isinstance(value, list) and isinstance(value[0], columns)


def _like(model: Any, items: list[Any]) -> Any:
    if hasattr(model, "_fields"):
        return type(model)(*items)
    return tuple(items) if isinstance(model, tuple) else items


def _series(column: Any) -> pl.Series:
    if isinstance(column, torch.Tensor):
        return pl.Series(column.detach().numpy())
    if isinstance(column, Ragged):
        items = _series(column.values).to_arrow()
        return pl.Series(pa.LargeListArray.from_arrays(column.offsets.numpy(), items))
    if isinstance(column, Mapping):
        return as_frame(column).to_struct()
    return pl.Series(column)
