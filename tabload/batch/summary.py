"""A batch's columns by dtype and shape, for printing."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import torch

from tabload.batch.picking import count_rows
from tabload.batch.ragged import Ragged


def summary(batch: Mapping[Any, Any]) -> str:
    """It reads no value, so it never waits for a GPU."""
    rows, lines = count_rows(batch) or 0, list(_lines(batch, ""))
    width = max((len(name) for name, _ in lines), default=0)
    title = f"Batch of {rows:,} row{'' if rows == 1 else 's'}"
    return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in lines)])


def _lines(columns: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, column in columns.items():
        name = prefix + (key if isinstance(key, str) and key.isprintable() else repr(key))
        if isinstance(column, Mapping) and column:
            yield from _lines(column, f"{name}.")
        else:
            yield name, _describe(column)


def _describe(column: Any) -> str:
    if isinstance(column, Ragged):
        return f"Ragged of {len(column)} lists, values {_describe(column.values)}"
    if isinstance(column, torch.Tensor):
        shape = "nested" if column.is_nested else list(column.shape)
        place = "" if column.device.type == "cpu" else f" on {column.device}"
        return f"{str(column.dtype).removeprefix('torch.')} {shape}{place}"
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return f"Arrow {column.type} [{len(column)}]"
    if (rows := count_rows(column)) is None:
        return repr(column)
    return f"{type(column).__name__} {list(getattr(column, 'shape', [rows]))}"
