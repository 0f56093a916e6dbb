"""The rows of a polars query, which runs once."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from tabload.errors import CacheError, SourceError
from tabload.indices import Rows
from tabload.internals.polars import collect_batches
from tabload.io.convert import check_columns, import_table
from tabload.io.digest import json_digest
from tabload.io.frame import FrameSource, describe_schema, export_table
from tabload.io.lazy_files import files_digest
from tabload.machine import rank_bytes
from tabload.once import once
from tabload.table import Source, pick

# A larger result goes to a temporary file.
SPILL_BYTES = 128 << 20

# The lines of a plan that keep their input's rows in order, whichever columns are asked for.
_ORDERED_STEP = re.compile(
    r"\s*(\[|SELECT \[|WITH_COLUMNS:|FROM$|FILTER |SLICE\[|ROW INDEX |EXPLODE \["
    r"|DF \[|(Parquet|Ipc|Csv|NDJson) SCAN |PROJECT |ESTIMATED ROWS|PLAN \d+:|simple π"
    r"|(END )?UNION\[maintain_order: true|SORT BY \[maintain_order: true)"
)
_UNORDERED_FUNCTION = re.compile(
    r"python_udf|\.(shuffle|sample|rank|unique|value_counts|mode|top_k|bottom_k|sort_by|arg_sort)"
)


class LazySource(Source):
    """Some or all columns of a LazyFrame's result. `narrowed` copies all see the same rows."""

    seekable = True

    def __init__(self, frame: pl.LazyFrame) -> None:
        self.query: pl.LazyFrame | None = frame.clone()
        try:
            self._schema = frame.collect_schema()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise SourceError(f"polars cannot plan the LazyFrame: {error}") from error
        self._columns = frozenset(self._schema)
        self._shared: _SharedResult | None = _SharedResult(self.query, self._schema)
        self._narrowings: dict[frozenset[str], LazySource] = {}

    @property
    def schema(self) -> pl.Schema:
        return self._schema

    def offsets(self) -> Rows:
        return self._result.offsets()

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self._result.scan(start, stop, columns)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self._result.row_bytes(columns)

    def identity(self) -> str:
        return self._result.identity()

    def cache_key(self) -> str:
        if self.query is None:  # it was pickled, and is only its rows
            return self._result.cache_key()
        raise CacheError(
            "tabload cannot tell when a LazyFrame's own sources change, unless they are local CSV "
            "or NDJSON files and it calls no Python function. Pass cache(..., version=) and change "
            "the version whenever they do, or collect the LazyFrame first, so that its rows can "
            "be hashed."
        )

    def files_key(self) -> str | None:
        """A digest of the files that its rows come from, if they are known. It omits the plan."""
        return None if self._shared is None else self._shared.files_key()

    def address(self) -> str:
        return self._address

    @once
    def _address(self) -> str:
        assert self.query is not None
        # Estimates follow the files' sizes, and ids and addresses differ between processes.
        plan = self.query.explain(optimized=False)
        plan = re.sub(r"ESTIMATED ROWS: \d+|\bid: [\w-]+|\b0x[0-9a-f]{8,}", "", plan)
        return json_digest("lazy", describe_schema(self._schema), plan)

    def beginning(self, rows: int) -> FrameSource | None:
        """At least the first `rows`, or None if that would take running the whole query."""
        if self.query is None or "_result" in vars(self):
            return self._result
        return FrameSource(self.query.head(rows).collect()) if _is_repeatable(self.query) else None

    def narrowed(self, columns: Sequence[str]) -> LazySource:
        check_columns(self._schema, columns)
        wanted = frozenset(columns)
        for other in (self, *self._narrowings.values()):
            if wanted == other._columns or ("_result" in vars(other) and wanted < other._columns):
                return other
        # Not `copy.copy`, which would go through pickling and so run the query.
        narrow = object.__new__(LazySource)
        narrow.query, narrow._schema, narrow._shared = self.query, self._schema, self._shared
        narrow._columns, narrow._narrowings = wanted, self._narrowings
        return self._narrowings.setdefault(wanted, narrow)

    @once
    def _result(self) -> FrameSource:
        assert self._shared is not None
        try:
            return FrameSource(self._shared.columns(self._columns))
        except (pl.exceptions.PolarsError, OSError) as error:
            raise SourceError(f"the LazyFrame failed to run: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        # Another process gets the rows, since running the query there might give others.
        kept = {
            name: getattr(self, name) for name in ("_schema", "_columns", "_address", "_result")
        }
        return kept | {"query": None, "_shared": None, "_narrowings": {}}


class _SharedResult:
    """The columns of a query that have been computed so far.

    A join, a grouping or a function may give other rows on each run, so such a query runs once,
    for all its columns. A plain one runs for just those needed, and again if more are.
    """

    def __init__(self, query: pl.LazyFrame, schema: pl.Schema) -> None:
        self._query = query
        self._names = schema.names()
        self._frame: pl.DataFrame | None = None
        self._lock = threading.Lock()
        # What the files were when a cache was keyed by them, and before and after each run.
        self._keyed_files: str | None = None
        self._read_files: set[str | None] = set()

    def files_key(self) -> str | None:
        with self._lock:
            self._keyed_files = files_digest(self._query)
            self._require_keyed_files(self._read_files)
            return self._keyed_files

    def _require_keyed_files(self, read: set[str | None]) -> None:
        """Otherwise a cache would keep one version's rows under the key of another."""
        if self._keyed_files is not None and read - {self._keyed_files}:
            raise SourceError(
                "the LazyFrame's files have changed since this dataset first used them. Make the "
                "dataset again with tl.from_polars."
            )

    def columns(self, wanted: frozenset[str]) -> pl.DataFrame:
        with self._lock:
            before = self._frame
            if before is None:
                if len(wanted) < len(self._names) and not _is_repeatable(self._query):
                    with contextlib.suppress(Exception):  # perhaps in a column that nobody reads
                        self._frame = self._run(self._names)
                self._frame = self._run(wanted) if self._frame is None else self._frame
            elif not wanted <= set(before.columns):
                after = self._run(wanted.union(before.columns))
                _require_same_rows(before, after)
                self._frame = after
            assert self._frame is not None
            return pick(self._frame, [name for name in self._names if name in wanted])

    def _run(self, columns: Iterable[str]) -> pl.DataFrame:
        before = files_digest(self._query)
        frame = self._collect_columns(columns)
        read = self._read_files | {before, before and files_digest(self._query)}
        self._require_keyed_files(read)
        self._read_files = read
        return frame

    def _collect_columns(self, columns: Iterable[str]) -> pl.DataFrame:
        wanted = set(columns)
        indices = [i for i, name in enumerate(self._names) if name in wanted]
        if not indices:
            return pl.DataFrame(height=self._query.select(pl.len()).collect().item())
        frame = _collect(self._query.select(pl.nth(indices)))
        frame.columns = [self._names[i] for i in indices]  # polars renames a column named ""
        return frame


def _is_repeatable(query: pl.LazyFrame) -> bool:
    """Whether every run gives the same rows in the same order. False where that is unknown."""
    plan = query.explain(optimized=False)
    return all(map(_ORDERED_STEP.match, plan.splitlines())) and not _UNORDERED_FUNCTION.search(plan)


def _require_same_rows(before: pl.DataFrame, after: pl.DataFrame) -> None:
    changed = (
        column.dtype != pl.Object and not column.equals(after.get_column(column.name))
        for column in before.get_columns()
    )
    if before.height != after.height or any(changed):
        raise SourceError(
            "the LazyFrame ran again for more of its columns and gave other rows, so its files "
            "have changed or it calls a random function. Collect it first, or call .cache() on "
            "the dataset before selecting from it."
        )


def _collect(query: pl.LazyFrame) -> pl.DataFrame:
    empty = pl.DataFrame(schema=query.collect_schema())
    if pl.Object in empty.dtypes:
        return query.collect()
    batches = collect_batches(query)
    room = min(SPILL_BYTES, rank_bytes() // 4)
    held = []
    for batch in batches:
        held.append(batch)
        room -= int(batch.estimated_size())
        if room < 0:
            if export_table(batch) is None:
                held.extend(batches)
            else:
                held = _spill(itertools.chain(_drain(held), batches))
            break
    return pl.concat(held or [empty], rechunk=False)


def _drain(frames: list[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    frames.reverse()
    while frames:
        yield frames.pop()


def _spill(frames: Iterable[pl.DataFrame]) -> list[pl.DataFrame]:
    """The same frames over a mapped file that has no name, so that nothing can leave it behind."""
    offsets = []
    with tempfile.TemporaryFile(prefix="tabload-") as file:
        for table in filter(None, map(export_table, frames)):
            # A stream each, since Categoricals bring a new dictionary with every frame.
            offsets.append(file.tell())
            try:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                file.flush()
            except OSError as error:
                raise SourceError(
                    f"cannot keep the LazyFrame's rows in {tempfile.gettempdir()}: {error}. Point "
                    "TMPDIR at a larger disk, or sink it to Parquet and use tl.scan_parquet."
                ) from error
        mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return [import_table(pa.ipc.open_stream(mapped.slice(at)).read_all()) for at in offsets]
