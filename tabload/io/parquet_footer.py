"""What a Parquet footer says: schema, groups, sizes and statistics."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from tabload.errors import SourceError
from tabload.io.file import File
from tabload.io.footer import FileSchema, Footer, leaf_types
from tabload.io.limits import MAX_GROUP_BYTES, MAX_GROUP_ROWS
from tabload.io.pandas_index import read_index
from tabload.io.parquet_checksums import may_have_checksum, pages_are_sound
from tabload.io.remote.ranges import Range, joined
from tabload.io.spark_calendar import GREGORIAN_START, LegacyCalendar, read_calendar
from tabload.io.threads import LruCache

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


@dataclass
class ParquetFooter(Footer):
    metadata: pq.FileMetaData
    #: The flat columns that hold INT96 timestamps, and the unit that they are read in.
    int96: frozenset[int]
    int96_unit: str
    calendar: LegacyCalendar
    #: The readers of `_chunks`, kept because opening one visits every column. One cache per table.
    readers: LruCache[pq.ParquetReader]
    #: Whether pages carry checksums; None until a read has looked.
    checksums: bool | None = None
    #: The (group, flat column) pairs whose pages' checksums hold.
    verified: set[tuple[int, int]] = field(default_factory=set)
    #: The (group, flat column) pairs whose metadata pyarrow has accepted.
    sound: set[tuple[int, int]] = field(default_factory=set)
    #: The (group, column, unit) triples whose INT96 values are known to fit.
    sound_int96: set[tuple[int, str, str]] = field(default_factory=set)
    #: By flat columns, and then by group.
    known_ranges: dict[tuple[int, ...], dict[int, list[Range]]] = field(default_factory=dict)
    #: The columns that pyarrow has failed to decode, and whether polars has failed on any.
    beyond_arrow: set[str] = field(default_factory=set)
    beyond_polars: bool = False

    def leaves(self, names: Iterable[str]) -> list[int]:
        columns = self.columns
        return [leaf for name in names for leaf in columns[name].leaves]

    def varying_width(self, column: str) -> float:
        groups = range(0, self.groups, self.groups // 4 + 1)
        rows = sum(map(self.group_rows, groups))
        return sum(self.decoded_bytes(group, [column]) for group in groups) / max(rows, 1)

    def decoded_bytes(self, group: int, columns: Sequence[str]) -> int:
        """About how large some columns of a group are once decoded."""
        leaves = self.leaves(columns)
        size = 8 * len(columns) * self.group_rows(group)
        for leaf, chunk in zip(leaves, self._chunks([group], leaves), strict=False):
            width = _VALUE_BYTES.get(chunk.physical_type)
            size += chunk.num_values * width if width else self._text_bytes(leaf, chunk)
        return size

    def group_bytes(self, group: int, columns: Sequence[str]) -> float:
        """Like `decoded_bytes`, but without reading the metadata of fixed-width columns."""
        widths = [self.columns[name].width for name in columns]
        varying = [name for name, width in zip(columns, widths, strict=True) if width is None]
        fixed = sum(filter(None, widths)) * self.group_rows(group)
        return fixed + (self.decoded_bytes(group, varying) if varying else 0)

    def byte_ranges(self, groups: Sequence[int], leaves: Sequence[int]) -> list[tuple[int, int]]:
        ranges = []
        for chunk in self._chunks(groups, leaves):
            # Writers leave either offset at 0 when there is no such page.
            offsets = filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset))
            start = min(offsets, default=0)
            ranges.append((start, start + chunk.total_compressed_size))
        return ranges

    def joined_ranges(self, groups: range, leaves: Sequence[int]) -> list[tuple[int, int]]:
        """The same bytes in fewer ranges, which are remembered since each read asks again."""
        known = self.known_ranges.setdefault(tuple(leaves), {})
        for group in groups:
            if group not in known:
                known[group] = joined(self.byte_ranges([group], leaves))
        return [span for group in groups for span in known[group]]

    def passes_checksums(self, groups: range, leaves: Sequence[int]) -> bool:
        """False if pyarrow must read these chunks, to say what is wrong. Each is checked once."""
        if self.checksums is None:
            ((start, _),) = self.byte_ranges(groups[:1], leaves[:1])
            self.checksums = may_have_checksum(self.file.read(start, start + 32))
        for group in groups if self.checksums else ():
            unchecked = [leaf for leaf in leaves if (group, leaf) not in self.verified]
            spans = self.byte_ranges([group], unchecked)
            if not all(pages_are_sound(self.file.read(*span)) for span in spans):
                return False
            self.verified.update((group, leaf) for leaf in unchecked)
        return True

    def holds_only(self, column: str, value: object) -> bool:
        leaf = self.columns[column].leaves.start
        with contextlib.suppress(OSError, ValueError, OverflowError, pa.ArrowException):
            found = (self._statistics(leaf, c) for c in self._chunks(range(self.groups), [leaf]))
            return all(
                s is not None and not s.null_count and s.min == s.max == value for s in found
            )
        return False

    def extremes(self, name: str, kind: pa.DataType) -> pa.Array:
        """Each group's least value and then its greatest, as `kind`. Null where unknown."""
        unknown = pa.nulls(2 * self.groups, kind)
        column = self.columns[name]
        leaf, stored = column.leaves.start, column.stored
        is_legacy = leaf in self.calendar.leaves
        # A type that is not normal is stored in another unit than the one that it is read in.
        if not is_ordered(stored) or stored != column.kind:
            return unknown
        if is_legacy and not types.is_date32(stored):
            return unknown
        mask = (1 << stored.bit_width) - 1 if types.is_unsigned_integer(stored) else -1
        groups = np.flatnonzero(np.diff(self.offsets)).tolist()
        values: list[int | None] = [None] * len(unknown)
        for group, chunk in zip(groups, self._chunks(groups, [leaf]), strict=True):
            stats = self._statistics(leaf, chunk)
            if stats is not None and stats.physical_type in ("INT32", "INT64"):
                low, high = stats.min_raw & mask, stats.max_raw & mask
                if low <= high and not (is_legacy and low < GREGORIAN_START):
                    values[2 * group : 2 * group + 2] = low, high
        array = pa.array(values, stored)
        try:
            return array.cast(kind)
        except pa.ArrowInvalid:
            return unknown

    def _chunks(
        self, groups: Sequence[int], leaves: Sequence[int]
    ) -> Iterator[pq.ColumnChunkMetaData]:
        """The only safe way to a chunk's metadata. Empty groups are left out.

        On a damaged entry, pyarrow's accessor aborts the process where its reader raises. So the
        reader is first asked for no rows, which reads nothing from the file.
        """
        for group in filter(self.group_rows, groups):
            if not self.sound.issuperset((group, leaf) for leaf in leaves):
                reader = self.readers.take(self.file) or open_reader(
                    self.file.as_arrow(), self.metadata, buffer_size=64
                )
                next(reader.iter_batches(0, [group], leaves, use_threads=False), None)
                self.readers.put(self.file, reader)
                self.sound.update((group, leaf) for leaf in leaves)
            yield from map(self.metadata.row_group(group).column, leaves)

    def _statistics(self, leaf: int, chunk: pq.ColumnChunkMetaData) -> pq.Statistics | None:
        if chunk.physical_type != self.metadata.schema.column(leaf).physical_type:
            return None  # asking would abort the process
        stats = chunk.statistics
        return stats if stats is not None and stats.has_min_max else None

    def _text_bytes(self, leaf: int, chunk: pq.ColumnChunkMetaData) -> int:
        # A dictionary hides how long its strings are. The least and the greatest are a sample.
        stats = self._statistics(leaf, chunk) if chunk.has_dictionary_page else None
        typical = 0 if stats is None else (len(stats.min_raw) + len(stats.max_raw)) // 2
        count = chunk.num_values
        return int(max(chunk.total_uncompressed_size, count * typical) + 8 * count)


def is_ordered(kind: pa.DataType) -> bool:
    """Whether statistics bound it. Those of floats skip NaN, which polars orders last."""
    return bool(types.is_integer(kind) or types.is_date32(kind) or types.is_timestamp(kind))


def read_footer(
    file: File, share: Callable[[pa.Schema, File], FileSchema], readers: LruCache[pq.ParquetReader]
) -> ParquetFooter:
    data = file.footer(b"PAR1", "a Parquet file")
    reader = open_reader(pa.BufferReader(data))
    metadata, schema = reader.metadata, reader.schema_arrow
    shared = share(_with_durations(schema, metadata), file)
    int96 = frozenset(
        leaf
        for leaf in shared.nanosecond_leaves
        if metadata.schema.column(leaf).physical_type == "INT96"
    )
    unit = _int96_unit(metadata, int96) if int96 else "ns"
    if unit != "ns":
        reader = open_reader(pa.BufferReader(data), metadata, coerce_int96_timestamp_unit=unit)
        shared = share(_with_durations(reader.schema_arrow, metadata), file)

    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    rows = [group.num_rows for group in groups]
    # A few writers leave the file's own count at 0.
    if min(rows, default=0) < 0 or metadata.num_rows not in (0, sum(rows)):
        raise file.corrupt("its footer's row counts disagree")
    for count, group in zip(rows, groups, strict=True):
        if count > MAX_GROUP_ROWS or group.total_byte_size > MAX_GROUP_BYTES:
            raise SourceError(
                f"{file.shown} has a row group of {count:,} rows and {group.total_byte_size:,} "
                f"bytes, and the limits are {MAX_GROUP_ROWS:,} and {MAX_GROUP_BYTES:,}. "
                "Rewrite it with smaller row groups."
            )
    offsets = np.cumsum([0, *rows], dtype=np.int64)
    sha256 = hashlib.sha256(data).hexdigest()
    pandas = read_index(metadata.metadata or schema.metadata, shared.columns, sum(rows))
    calendar = read_calendar(metadata, shared, int96)
    return ParquetFooter(
        file, shared, offsets, len(data), sha256, pandas, metadata, int96, unit, calendar, readers
    )


def open_reader(
    source: pa.NativeFile, metadata: pq.FileMetaData | None = None, **options: Any
) -> pq.ParquetReader:
    """pyarrow's low-level reader, which takes columns by position where the others parse names."""
    reader = pq.ParquetReader()
    reader.open(
        source, metadata=metadata, pre_buffer=False, page_checksum_verification=True, **options
    )
    return reader


def _with_durations(schema: pa.Schema, metadata: pq.FileMetaData) -> pa.Schema:
    """fastparquet stores a timedelta as a time of day, and only its pandas metadata tells."""
    pandas = (metadata.metadata or {}).get(b"pandas", b"")
    for column in json.loads(pandas)["columns"] if b"timedelta" in pandas else []:
        i = schema.get_field_index(str(column.get("field_name") or column["name"]))
        kind = schema.field(i).type if i >= 0 else pa.null()
        if "timedelta" in str(column["pandas_type"]) and pa.types.is_time64(kind):
            schema = schema.set(i, schema.field(i).with_type(pa.duration(kind.unit)))
    return schema


def _int96_unit(metadata: pq.FileMetaData, leaves: frozenset[int]) -> str:
    """INT96 has nanoseconds over a range that 64 bits lack: the writer tells which one matters."""
    extra = metadata.metadata or {}
    if any(key.startswith(b"org.apache.spark") for key in extra):
        return "us"
    if b"ARROW:schema" in extra:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(extra[b"ARROW:schema"])))
        kinds = [leaf for kind in schema.types for leaf in leaf_types(kind)]
        if len(kinds) == metadata.num_columns:
            units = {getattr(kinds[leaf], "unit", "ns") for leaf in leaves}
            return next((unit for unit in ("ns", "us") if unit in units), "ms")
    return "ns"
