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
from tabload.integrations.hugging_face import dataset_source
from tabload.io import FrameSource, IpcSource, LazySource, ParquetSource, Paths, arrow_source
from tabload.io.delta import open_delta
from tabload.io.dicts import frame_from_dict
from tabload.io.listing import list_files
from tabload.io.pandas_frame import frame_from_pandas, is_pandas
from tabload.io.partitioned import open_listing
from tabload.plan.concat import Concat
from tabload.plan.step import checked
from tabload.remedies import how_to_open, type_name


def scan_parquet(
    source: Paths,
    *,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    missing_columns: Literal["raise", "insert"] = "raise",
    hive_schema: Mapping[str, Any] | None = None,
) -> TableDataset:
    """A lazy dataset over Parquet files. Only their footers are read now.

    Folders named `key=value` become columns. The footers in such folders wait until they are
    needed, so that a `filter` on the keys can rule files out first.

    Args:
        source: A file, folder, glob or URL, or a list of them. Files come in sorted order, and a
            list keeps its own.
        filesystem: A pyarrow or fsspec file system in which to look for `source`.
        storage_options: Credentials, endpoints and retry settings for a URL, under polars' names.
        missing_columns: What to do about a column that some files lack: `"raise"` an error, or
            `"insert"` nulls.
        hive_schema: The type of every partition key, as in polars. Without it, types are inferred
            from the folders' names.

    Examples:
        >>> flights = tl.scan_parquet("data/flights")
        >>> len(flights.filter(pl.col("month") == 7))
        29425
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
    """A lazy dataset over Arrow IPC (Feather 2) files or streams.

    Local, uncompressed files are memory-mapped, except streams that have dictionaries.

    Args:
        source: A file, folder, glob or URL, or a list of them, as for `scan_parquet`.
        filesystem: A pyarrow or fsspec file system in which to look for `source`.
        storage_options: Credentials, endpoints and retry settings for a URL, under polars' names.
        missing_columns: What to do about a column that some files lack: `"raise"` an error, or
            `"insert"` nulls.
        hive_schema: The type of every partition key, as in polars.

    Examples:
        >>> pl.DataFrame({"a": [1, 2]}).write_ipc("small.arrow")
        >>> tl.scan_ipc("small.arrow")[:]["a"]
        tensor([1, 2])
    """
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
    """A lazy dataset over a snapshot of a Delta table. Later commits do not change it.

    Files come oldest first, and a `filter` on partition columns rules them out before they are
    opened. Deletion vectors and column mapping are refused. Needs `tabload[delta]`.

    Args:
        source: The table's folder, on a disk, S3, Google Cloud Storage or Azure.
        version: A commit's number, or a datetime, date or ISO 8601 string for the last commit at
            or before it. A date is its first instant, and a time without a zone is in UTC. A time
            before the oldest commit is an error. By default, the latest commit.
        storage_options: As for `scan_parquet`, except for options that only fsspec knows.
            deltalake's options for writing are ignored.

    Examples:
        >>> pl.DataFrame({"a": [1, 2]}).write_delta("events")
        >>> pl.DataFrame({"a": [3]}).write_delta("events", mode="append")
        >>> len(tl.scan_delta("events")), len(tl.scan_delta("events", version=0))
        (3, 2)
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
    """A dataset over Arrow data or a Hugging Face `Dataset`, sharing its memory.

    A memory-mapped table stays mapped. Only dictionaries, which are written out, and chunks of
    under about 512 bytes a column, which are merged, are copied. A stream is read to its end now
    and kept, so that every epoch has its rows.

    A Hugging Face `Dataset` gives the rows and columns that it shows, after any split, `select`,
    `shuffle` or `filter`. Values come as they are stored: a class label is its number, and an image
    is its bytes and path.

    For a pandas frame, use `from_pandas`. Here its index would become a column.

    Args:
        data: A pyarrow Table or RecordBatch, a `datasets.Dataset`, or anything with
            `__arrow_c_stream__`, such as a DuckDB result.

    Examples:
        >>> import pyarrow as pa
        >>> tl.from_arrow(pa.table({"a": [1, 2]}))[:]["a"]
        tensor([1, 2])
    """
    require_polars()
    source = dataset_source(data)
    return TableDataset(arrow_source(data) if source is None else source)


def from_polars(frame: pl.DataFrame | pl.LazyFrame) -> TableDataset:
    """A dataset over a polars DataFrame or LazyFrame. CSV and JSON come in this way.

    A LazyFrame runs when its rows are first needed. If it reads local CSV or NDJSON files and calls
    no Python function, a disk cache of it is rebuilt when they change. Any other needs
    `cache(..., version=)`.

    Args:
        frame: A DataFrame, whose memory is shared, or a LazyFrame.

    Examples:
        >>> pl.DataFrame({"a": [1, 2]}).write_csv("small.csv")
        >>> tl.from_polars(pl.scan_csv("small.csv")).cache("csv-cache")[:]["a"]
        tensor([1, 2])
    """
    if isinstance(frame, pl.LazyFrame):
        return TableDataset(LazySource(frame))
    if isinstance(frame, pl.DataFrame):
        return TableDataset(FrameSource(frame))
    need = "from_polars needs a polars DataFrame or LazyFrame"
    raise _wrong_call(need, frame, " Anything that exports Arrow can go to tl.from_arrow.")


def concat(datasets: Iterable[TableDataset]) -> TableDataset:
    """One dataset with the rows of several, in order. Parts that are cached are not copied.

    Args:
        datasets: Datasets with the same columns, in any order, and the same stacks. Types that
            differ are widened, as those of files are.

    Examples:
        >>> tl.concat([tl.from_dict({"a": [1, 2]}), tl.from_dict({"a": [3]})])[:]["a"]
        tensor([1, 2, 3])
    """
    need = "concat needs a list of TableDatasets, as in tl.concat([a, b])"
    if isinstance(datasets, TableDataset) or how_to_open(datasets):
        raise _wrong_call(need, datasets)
    given = list(datasets)
    for part in given:
        if not isinstance(part, TableDataset):
            raise _wrong_call(need, part)
    if not given:
        raise ValueError("concat needs at least one dataset")
    tables = (dataset._table for dataset in given)
    table = Concat([p for t in tables for p in (t.parents if isinstance(t, Concat) else [t])])
    if table.has_static_schema:
        checked(table)
    return TableDataset(table)


def open_cache(path: str | os.PathLike[str], *, verify: bool = False) -> TableDataset:
    """Open a built cache without its sources. It may be a copy, and read-only.

    Args:
        path: An entry (see `TableDataset.cache_path`), or a directory that has just one.
        verify: Whether to check every byte against its checksum first.

    Examples:
        >>> cached = tl.from_dict({"a": [1, 2]}).cache("small-cache")
        >>> tl.open_cache(cached.cache_path, verify=True)[:]["a"]
        tensor([1, 2])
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


def _wrong_call(need: str, given: object, otherwise: str = "") -> TypeError:
    call = how_to_open(given)
    remedy = f" Use {call}." if call else ""
    return TypeError(f"{need}, not {type_name(given)}.{remedy}{otherwise}")
