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
from tabload.io.dicts import frame_from_dict
from tabload.io.listing import list_files
from tabload.io.pandas_frame import frame_from_pandas, is_pandas
from tabload.io.partitioned import open_listing
from tabload.plan.concat import Concat
from tabload.plan.step import checked
from tabload.remedies import describe, how_to_open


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


def from_pandas(frame: Any, *, include_index: bool = False) -> TableDataset:
    """A dataset with a copy of a pandas frame's columns, and without its index.

    NaN, None, `pd.NA` and `NaT` all become null. Categoricals of strings, and the bins of `pd.cut`,
    become `Enum`, in their order. Column names become strings, as `str` writes them.

    Args:
        frame: A pandas DataFrame, or a Series, which becomes one column.
        include_index: Whether to put the index first, as ordinary columns with the names that
            `frame.reset_index()` gives them.

    Raises:
        SchemaError: A column mixes types, or two columns would have the same name.

    Examples:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"age": [31, None], "size": pd.Categorical(["S", "M"])}, [7, 3])
        >>> tl.from_pandas(frame).schema
        Schema([('age', Float64), ('size', Enum(categories=['M', 'S']))])
        >>> tl.from_pandas(frame, include_index=True)[:]["index"]
        tensor([7, 3])
    """
    if not is_pandas(frame, "DataFrame", "Series"):
        raise _wrong_call("from_pandas needs a pandas DataFrame", frame)
    require_polars()
    return TableDataset(FrameSource(frame_from_pandas(frame, include_index)))


def from_dict(columns: Mapping[Any, Any]) -> TableDataset:
    """A dataset with a copy of some lists, NumPy arrays or tensors, one for each column.

    An array or tensor of `[N, ...]` gives batches of `[B, ...]` in the same dtype, except that
    bfloat16 and float8, which Arrow lacks, become float32. Tensors are detached and brought to the
    CPU. A list of lists gives a `Ragged`, even if they all have one length.

    Args:
        columns: Each column's name and values, all of one length. A pandas or polars Series, or an
            Arrow array, will also do.

    Examples:
        >>> dataset = tl.from_dict({"x": np.zeros((5, 3), "float32"), "y": [0, 1, 1, 0, 1]})
        >>> dataset[:2]["x"].shape
        torch.Size([2, 3])
    """
    if not isinstance(columns, Mapping):
        raise _wrong_call('from_dict needs a dict of columns, such as {"x": x, "y": y}', columns)
    require_polars()
    return TableDataset(FrameSource(frame_from_dict(columns)))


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
    raise _wrong_call("from_polars needs a polars DataFrame or LazyFrame", frame)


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


def _wrong_call(need: str, given: object) -> TypeError:
    call = how_to_open(given)
    return TypeError(f"{need}, not {describe(given)}." + (f" Use {call}." if call else ""))
