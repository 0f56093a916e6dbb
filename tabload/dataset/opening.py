"""The functions that make a dataset."""

import os
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal

import polars as pl

from tabload.cache import checking
from tabload.cache.directory import is_entry
from tabload.cache.entry import Entry, open_store
from tabload.cache.manifest import MANIFEST, SEGMENT, DamagedError
from tabload.cache.unfinished import UNFINISHED
from tabload.dataset.dataset import TableDataset
from tabload.errors import CacheError
from tabload.forking import require_polars
from tabload.io import FrameSource, IpcSource, LazySource, ParquetSource, Paths, arrow_source
from tabload.io.delta import open_delta
from tabload.io.listing import list_files
from tabload.io.partitioned import open_listing
from tabload.plan.concat import Concat
from tabload.plan.step import checked


def scan_parquet(
    source: Paths,
    *,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    missing_columns: Literal["raise", "insert"] = "raise",
    hive_schema: Mapping[str, Any] | None = None,
) -> TableDataset:
    """A lazy table over a Parquet file, folder, glob or URL, or a list of them.

    Only footers are read now. Those of Hive partitions wait until they are needed, so that a
    `filter` can rule them out. Files come in sorted order, and a list keeps its own. Partitions
    become columns, of the types in `hive_schema` if it is given. `filesystem` is pyarrow's or
    fsspec's. A column that some files lack is an error, or null there with
    `missing_columns="insert"`.
    """
    require_polars()
    files = list_files(
        source,
        filesystem=filesystem,
        storage_options=storage_options,
        missing_columns=missing_columns,
        hive_schema=hive_schema,
    )
    return TableDataset(open_listing(ParquetSource, files))


def scan_ipc(
    source: Paths,
    *,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    missing_columns: Literal["raise", "insert"] = "raise",
    hive_schema: Mapping[str, Any] | None = None,
) -> TableDataset:
    """Like `scan_parquet`, for Arrow IPC (Feather) files and streams."""
    require_polars()
    files = list_files(
        source,
        filesystem=filesystem,
        storage_options=storage_options,
        missing_columns=missing_columns,
        hive_schema=hive_schema,
    )
    return TableDataset(open_listing(IpcSource, files))


def scan_delta(
    source: str | os.PathLike[str],
    *,
    version: int | datetime | date | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TableDataset:
    """A snapshot of a Delta table, pinned at the call, and read like Parquet files.

    `version` is a commit's number, or a time: a datetime, a date or ISO 8601 text, in UTC unless it
    has a zone. Files come oldest first, and a `filter` on partition columns rules them out before
    they are opened. Deletion vectors and column mapping are refused. Needs `tabload[delta]`.
    """
    require_polars()
    return TableDataset(open_delta(source, version, storage_options))


def from_arrow(data: Any) -> TableDataset:
    """From a Table, a RecordBatch, or anything with `__arrow_c_stream__` (pandas, DuckDB).

    A one-shot stream is read to its end now and kept in memory, so every epoch has its rows.
    """
    require_polars()
    return TableDataset(arrow_source(data))


def from_polars(frame: pl.DataFrame | pl.LazyFrame) -> TableDataset:
    """From a DataFrame, or from a LazyFrame, which is run once, at first use."""
    if isinstance(frame, pl.LazyFrame):
        return TableDataset(LazySource(frame))
    if isinstance(frame, pl.DataFrame):
        return TableDataset(FrameSource(frame))
    raise TypeError(
        f"from_polars needs a polars DataFrame or LazyFrame, not {type(frame).__name__}. For "
        "pandas, Arrow or DuckDB, use tl.from_arrow."
    )


def concat(datasets: Iterable[TableDataset]) -> TableDataset:
    """One table with the rows of all these, in order. Parts that are cached are not copied.

    Each must have the same columns, in any order, and the same stacks. Types widen as those of
    files do.
    """
    given = [] if isinstance(datasets, TableDataset) else list(datasets)
    if isinstance(datasets, TableDataset) or not all(isinstance(d, TableDataset) for d in given):
        raise TypeError(
            "concat needs a list of TableDatasets, as in tl.concat([a, b]). Make them with "
            "tl.scan_parquet, from_arrow or from_polars."
        )
    if not given:
        raise ValueError("concat needs at least one dataset")
    tables = (dataset._table for dataset in given)
    table = Concat([p for t in tables for p in (t.parents if isinstance(t, Concat) else [t])])
    if table.has_static_schema:
        checked(table)
    return TableDataset(table)


def open_cache(path: str | os.PathLike[str], *, verify: bool = False) -> TableDataset:
    """Open a built cache without its sources. It may be a copy, and read-only.

    `path` is an entry (see `TableDataset.cache_path`), or a directory with just one. `verify`
    checks every byte against its checksum first.
    """
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir():
        raise CacheError(f"there is no cache at {folder}")
    if folder.suffix == SEGMENT and is_entry(folder):
        raise CacheError(f"{folder} is only a segment of an entry. Open the entry's own folder.")
    inside = (one for one in folder.iterdir() if one.suffix not in (UNFINISHED, SEGMENT))
    found = sorted(filter(is_entry, inside))
    if found and not (folder / MANIFEST).exists():
        if len(found) > 1:
            names = ", ".join(entry.name for entry in found)
            raise CacheError(f"{folder} holds {len(found)} entries. Open one of them: {names}")
        [folder] = found
    try:
        if verify:
            checking.verify(folder)
        return TableDataset(Entry(open_store(folder)))
    except DamagedError as damage:
        raise CacheError(f"{damage}. Copy the cache again, or rebuild it.") from None
