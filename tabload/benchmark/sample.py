"""Preparing a table for the benchmark: cut it to fit in memory, fill its nulls, and stack it."""

from __future__ import annotations

import time
from collections import defaultdict

import polars as pl

from tabload.batch.columns import Marks, convert_table
from tabload.dataset import TableDataset
from tabload.errors import NullValueError, SchemaError
from tabload.machine import available_bytes
from tabload.plan.expressions import column
from tabload.plan.terms import arrow, stack
from tabload.table import marks_of

# Far beyond any processor's caches, so that more rows would not change the rates.
_MOST_BYTES = 1 << 30
# The per-item baseline holds three copies while it is set up.
_SHARE_OF_FREE = 1 / 8
_NAMES_SHOWN = 5


def sample(dataset: TableDataset, seconds: float) -> tuple[TableDataset, list[str]]:
    """The first rows that fit in memory and can be read in `seconds`, and what was changed."""
    total, schema = len(dataset), dataset.schema
    marks = marks_of(dataset._table.metadata)
    room = min(_MOST_BYTES, available_bytes() * _SHARE_OF_FREE)
    deadline = time.perf_counter() + seconds
    rows, reason, nulls = 0, "", set[str]()
    for frame in dataset._frames():
        width = max(frame.estimated_size() / frame.height, 1)
        fitting = frame.head(max(int(room / width), 1))
        rows, room = rows + fitting.height, room - fitting.height * width
        nulls |= blocking_nulls(fitting, nulls, marks)
        if room < width or time.perf_counter() > deadline:
            reason = "memory" if room < width else "time"
            break

    notes = []
    if rows < total:
        dataset = dataset.head(rows)
        notes.append(f"Used the first {rows:,} of {total:,} rows, to bound {reason}.")
    if flat := [name for name in schema if name in nulls and not schema[name].is_nested()]:
        dataset = dataset.with_columns(_zero_filled(name, schema[name]) for name in flat)
        notes.append(f"Filled nulls with 0, since their tensors cannot hold any: {_listed(flat)}.")
    if nested := [name for name in schema if name in nulls and schema[name].is_nested()]:
        dataset = dataset.with_columns(arrow(column(name)) for name in nested)
        notes.append(f"Kept as Arrow, since they have nulls inside: {_listed(nested)}.")
    return dataset, notes


def blocking_nulls(frame: pl.DataFrame, skipped: set[str], marks: Marks | None = None) -> set[str]:
    """The columns that have a null where their tensor cannot."""
    found = set()
    for series in frame:
        if series.name not in skipped and (series.dtype.is_nested() or series.has_nulls()):
            try:
                convert_table(series.to_frame(), marks)
            except NullValueError:
                found.add(series.name)
    return found


def stacked(dataset: TableDataset) -> tuple[TableDataset, list[str]]:
    """Numbers of one type become one tensor, as a model would take them."""
    schema, groups = dataset.schema, defaultdict[str, list[str]](list)
    for name, dtype in schema.items():
        if dtype.is_integer() or dtype.is_float():
            groups[f"{str(dtype).lower()} columns"].append(name)
    stacks = {key: names for key, names in groups.items() if len(names) > 1}
    if not stacks:
        return dataset, []
    if clashing := [key for key in stacks if key in schema]:
        raise SchemaError(f"a column is already named {clashing[0]!r}. Pass --no-stack.")
    taken = {name for names in stacks.values() for name in names}
    dataset = dataset.select(
        *(column(name) for name in schema if name not in taken),
        **{key: stack(*map(column, names)) for key, names in stacks.items()},
    )
    counts = ", ".join(f"{len(names)} {key}" for key, names in stacks.items())
    return dataset, [f"Stacked into one tensor for each type, for every loader: {counts}."]


def _zero_filled(name: str, dtype: pl.DataType) -> pl.Expr:
    return column(name).fill_null(pl.lit(0).cast(dtype))


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
