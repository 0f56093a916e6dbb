"""Rows that are already in memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.batch.columns import check_name, has_nul
from tabload.batch.shapes import field_shape
from tabload.errors import SchemaError, SourceError, TabloadError
from tabload.indices import Rows
from tabload.internals.polars import to_newest_arrow
from tabload.io.convert import (
    check_columns,
    check_field_names,
    frame_from_normal,
    import_table,
    is_fragmented,
    normal_table,
    polars_dtype,
    validate,
)
from tabload.io.digest import column_digest, json_digest
from tabload.io.pandas_index import read_index
from tabload.io.sizes import combined_bytes, split_frame
from tabload.io.threads import parallel_map
from tabload.machine import rank_cores
from tabload.once import once
from tabload.remedies import how_to_open, library
from tabload.table import ColumnMetadata, Source, gather_frame, pick

GROUP_BYTES = 16 << 20
# Keeping track of a smaller chunk of a column takes about as much memory as copying it.
_TINY_CHUNK_BYTES = 512


class FrameSource(Source):
    """A polars DataFrame, as it was when it was given."""

    seekable = True

    def __init__(
        self,
        frame: pl.DataFrame,
        metadata: Mapping[str, ColumnMetadata] | None = None,
        unreadable: Mapping[str, TabloadError] | None = None,
        sizes: Mapping[str, float] | None = None,
    ) -> None:
        """`unreadable` has the error to give those who read a column. `sizes` overrides polars'
        estimate of a column's bytes.
        """
        self._schema, self._metadata = frame.schema, dict(metadata or {})
        self._unreadable = dict(unreadable or {})
        held = [name for name, dtype in self._schema.items() if dtype != pl.Object]
        for name in self._schema.keys() - held:
            self._unreadable[name] = SchemaError(
                f"column {name!r} holds Python objects, which have no columnar form. "
                "Convert it to numbers or strings, or select the other columns."
            )
        self._frame = pick(frame.clone(), held)
        # An index that is only a range plays no part in the groups or identity that states record.
        self._ranges = [name for name, m in self._metadata.items() if m.pandas_index == "range"]
        self._widths = {s.name: _value_bytes(s, sizes or {}) for s in self._frame.get_columns()}
        row_bytes = sum(width for name, width in self._widths.items() if name not in self._ranges)
        step = max(int(GROUP_BYTES / max(row_bytes, 1)), 1)
        self._offsets = np.append(np.arange(0, frame.height, step, dtype=np.int64), frame.height)

    @property
    def schema(self) -> pl.Schema:
        return self._schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._metadata

    def offsets(self) -> Rows:
        return self._offsets

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        frame, stop = self._columns(columns), min(stop, len(self))
        if start < stop:
            for chunk in split_frame(frame.slice(start, stop - start)):
                scattered = chunk.width and is_fragmented(chunk.height, chunk.n_chunks())
                yield chunk.rechunk() if scattered else chunk

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        frame = self._columns(columns)
        # A gather may first join a column's chunks, whose cost follows the whole table.
        is_small = frame.height <= max(len(rows), 1024)
        return gather_frame(frame, rows) if is_small else super().take(rows, columns)

    def _columns(self, names: Sequence[str]) -> pl.DataFrame:
        check_columns(self._schema, names)
        for name in filter(self._unreadable.__contains__, names):
            raise copy.copy(self._unreadable[name])  # a fresh error, with no old traceback
        return pick(self._frame, names)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return sum(self._widths.get(name, 8) for name in columns)

    def identity(self) -> str:
        return self._identity

    @once
    def _identity(self) -> str:
        return self._content()

    def cache_key(self) -> str:
        # Hashed afresh: the frame may share memory with a NumPy array that has been written to.
        ranges = [column_digest(self._frame.get_column(name)) for name in self._ranges]
        return json_digest(self.address(), self._content(), *ranges, *shapes_in(self._metadata))

    def address(self) -> str:
        return json_digest("frame", describe_schema(self._schema))

    def _content(self) -> str:
        threads = rank_cores() if self._frame.estimated_size() > GROUP_BYTES else 1
        columns = [column for column in self._frame if column.name not in self._ranges]
        digests = parallel_map(column_digest, columns, threads)
        return json_digest(len(self), [column.name for column in columns], digests)

    def __getstate__(self) -> dict[str, Any]:
        # Arrow's buffers travel out of band under protocol 5; polars' own pickle is a copy.
        return {**self.__dict__, "_frame": export_table(self._frame) or self._frame}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_frame"], pa.Table):
            self._frame = import_table(state["_frame"])


def arrow_source(data: object) -> Source:
    """The rows of an Arrow table, batch or stream. A stream is read to its end now, and kept."""
    if isinstance(data, pl.DataFrame):
        return FrameSource(data)
    table = data if isinstance(data, pa.Table | pa.RecordBatch) else _read_stream(data)
    unreadable: dict[str, TabloadError] = {}
    for i, field in enumerate(table.schema):
        try:
            check_field_names(field.name, field.type)
            validate(table.select([i]))
        except TabloadError as error:
            unreadable[field.name] = copy.copy(error)  # its traceback would keep the table alive
            table = table.set_column(i, field.name, pa.nulls(table.num_rows, pa.large_string()))
        except pa.ArrowInvalid:
            pass  # polars does not mind the other flaws, such as a decimal beyond its precision
    index = read_index(table.schema.metadata, table.schema.names, table.num_rows)
    metadata = shape_metadata(table.schema)
    metadata |= dict.fromkeys(index.stored, ColumnMetadata(pandas_index="stored"))
    for name in index.ranges:
        table = table.append_column(name, index.values(name, 0, table.num_rows))
        metadata[name] = ColumnMetadata(pandas_index="range")
    frame, sizes = _share_memory(table)
    return FrameSource(frame, metadata, unreadable, sizes)


def shape_metadata(schema: pa.Schema) -> dict[str, ColumnMetadata]:
    """For each column that its writer recorded as tensors."""
    return {f.name: ColumnMetadata(shape=shape) for f in schema if (shape := field_shape(f))}


def shapes_in(metadata: Mapping[str, ColumnMetadata]) -> list[object]:
    """For a cache key, since the same numbers in another shape make other tensors."""
    return [(name, column.shape) for name, column in metadata.items() if column.shape]


def _share_memory(table: pa.Table | pa.RecordBatch) -> tuple[pl.DataFrame, dict[str, float]]:
    """The table as a frame, without merging its chunks, and the size of each column if they were.

    Those sizes decide the row groups, which saved loader states depend on.
    """
    normal, dtypes = normal_table(table), [polars_dtype(field) for field in table.schema]
    chunks = normal.column(0).num_chunks if dtypes else 0
    tiny = normal.get_total_buffer_size() < _TINY_CHUNK_BYTES * chunks * len(dtypes)
    if tiny or not is_fragmented(len(normal), chunks):
        return frame_from_normal(normal, dtypes), {}
    sizes = {}
    for i, (field, dtype) in enumerate(zip(normal.schema, dtypes, strict=True)):
        size = combined_bytes(normal.column(i))
        if math.isnan(size) or dtype != polars_dtype(field):  # null structs, or an Enum
            size = frame_from_normal(normal.select([i]).combine_chunks(), [dtype]).estimated_size()
        sizes[field.name] = size
    return frame_from_normal(normal, dtypes, combine=False), sizes


def _read_stream(data: object) -> pa.Table:
    name = type(data).__name__
    if not hasattr(data, "__arrow_c_stream__"):
        call = how_to_open(data) or 'tl.from_dict({"x": values}) for lists and arrays'
        raise TypeError(
            "from_arrow takes a pyarrow Table or RecordBatch, a Hugging Face Dataset, or an object "
            f"with __arrow_c_stream__, not {name}. Use {call}."
        )
    columns = getattr(data, "columns", None)
    for column in columns if isinstance(columns, Iterable) else ():
        if isinstance(column, str):
            check_name(column, pl.Null())  # the stream would cut the name short
    try:
        if isinstance(data, pa.RecordBatchReader):
            return data.read_all()
        with pa.RecordBatchReader.from_stream(data) as reader:
            return reader.read_all()
    except (pa.ArrowException, OSError) as error:
        hint = f". Use {how_to_open(data)}." if library(data) == "pandas" else ""
        if "non-struct type" in str(error):
            message = f"from_arrow takes a table, but this {name} is one column{hint}"
            raise TypeError(message) from error
        raise SourceError(f"cannot read this {name} as an Arrow table: {error}{hint}") from error


def export_table(frame: pl.DataFrame) -> pa.Table | None:
    """The frame's own buffers as Arrow, or None if it has none or Arrow lacks one of its types."""
    if any(has_nul(name, dtype) for name, dtype in frame.schema.items()):
        return None
    try:
        # Exporting rechunks in place, so it gets a frame that no other thread is reading.
        table = to_newest_arrow(frame.clone())
    except pa.ArrowException:
        return None
    return table if table.num_columns and table.num_rows else None


def describe_schema(schema: pl.Schema) -> list[tuple[str, str]]:
    return [(name, repr(dtype)) for name, dtype in schema.items()]


def _value_bytes(column: pl.Series, sizes: Mapping[str, float]) -> float:
    # polars leaves a string's 16-byte view out of its estimate.
    view = 16 if column.dtype in (pl.String, pl.Binary) else 0
    return view + sizes.get(column.name, column.estimated_size()) / max(len(column), 1)
