"""What a Parquet footer says: schema, groups, sizes and statistics."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from tabload.errors import SourceError
from tabload.sources.file import File
from tabload.sources.files import Footer
from tabload.sources.limits import MAX_GROUP_BYTES, MAX_GROUP_ROWS
from tabload.sources.unify import Layout, leaf_types

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


@dataclass
class ParquetFooter(Footer):
    metadata: pq.FileMetaData
    #: The flat columns that hold INT96 timestamps, and the unit that they are read in.
    int96: frozenset[int]
    int96_unit: str
    #: Whether pages carry checksums; None until a read has looked.
    checksums: bool | None = None

    def leaves(self, columns: Iterable[str]) -> list[int]:
        ranges, index = self.layout.leaves, self.layout.index
        return [leaf for name in columns for leaf in ranges[index[name]]]

    def group_of(self, row: int) -> int:
        return int(self.edges.searchsorted(row, "right")) - 1

    def group_rows(self, group: int) -> int:
        return int(self.edges[group + 1] - self.edges[group])

    def decoded_bytes(self, group: int, column: str) -> int:
        """About how large one column of a group is once decoded."""
        chunks = map(self.metadata.row_group(group).column, self.leaves([column]))
        return 8 * self.group_rows(group) + sum(map(_decoded_bytes, chunks))

    def byte_range(self, group: int, leaf: int) -> tuple[int, int]:
        chunk = self.metadata.row_group(group).column(leaf)
        # Writers leave either offset at 0 when there is no such page.
        start = min(filter(None, (chunk.data_page_offset, chunk.dictionary_page_offset)), default=0)
        return start, start + chunk.total_compressed_size

    def has_checksums(self, group: int, leaf: int) -> bool:
        if self.checksums is None:
            start, _ = self.byte_range(group, leaf)
            self.checksums = _header_has_checksum(self.file.read(start, start + 32))
        return self.checksums

    def extremes(self, column: str) -> list[tuple[int | None, int | None]]:
        """Each group's least and greatest value as stored, for a flat integer-backed column."""
        (leaf,) = self.leaves([column])
        stored = self.layout.stored[self.layout.index[column]]
        mask = (1 << stored.bit_width) - 1 if types.is_unsigned_integer(stored) else -1
        found: list[tuple[int | None, int | None]] = []
        for group in range(len(self.edges) - 1):
            stats = self.metadata.row_group(group).column(leaf).statistics
            known = stats is not None and stats.has_min_max
            if known and stats.physical_type in ("INT32", "INT64"):
                low, high = stats.min_raw & mask, stats.max_raw & mask
                found.append((low, high) if low <= high else (None, None))
            else:
                found.append((None, None))
        return found


def read_footer(file: File, layout_of: Callable[[pa.Schema, File], Layout]) -> ParquetFooter:
    data = file.footer(b"PAR1", "a Parquet file")
    reader = open_reader(pa.BufferReader(data))
    metadata, schema = reader.metadata, reader.schema_arrow
    layout = layout_of(schema, file)
    int96 = frozenset(
        leaf for leaf in layout.nano_leaves if metadata.schema.column(leaf).physical_type == "INT96"
    )
    unit = _int96_unit(metadata, int96) if int96 else "ns"
    if unit != "ns":
        reader = open_reader(pa.BufferReader(data), metadata, coerce_int96_timestamp_unit=unit)
        layout = layout_of(reader.schema_arrow, file)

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
    edges = np.cumsum([0, *rows], dtype=np.int64)
    digest = hashlib.sha256(data).hexdigest()
    return ParquetFooter(file, layout, edges, len(data), digest, metadata, int96, unit)


def open_reader(
    source: pa.NativeFile, metadata: pq.FileMetaData | None = None, **options: Any
) -> pq.ParquetReader:
    """pyarrow's low-level reader, which takes columns by position where the others parse names."""
    reader = pq.ParquetReader()
    reader.open(
        source, metadata=metadata, pre_buffer=False, page_checksum_verification=True, **options
    )
    return reader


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


def _decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    width = _VALUE_BYTES.get(chunk.physical_type)
    if width is not None:
        return int(chunk.num_values * width)
    # A dictionary hides how long its strings are. The least and the greatest are a sample.
    stats = chunk.statistics if chunk.has_dictionary_page else None
    typical = (len(stats.min_raw) + len(stats.max_raw)) // 2 if stats and stats.has_min_max else 0
    return int(
        max(chunk.total_uncompressed_size, chunk.num_values * typical) + 8 * chunk.num_values
    )


def _header_has_checksum(header: bytes) -> bool:
    """A page header is Thrift: three 32-bit fields, then the checksum as a fourth if it has one."""
    at = 0
    for _ in range(3):
        if header[at : at + 1] != b"\x15":
            return True  # not what was expected, so the careful reader should see it
        at += 1
        while at < len(header) and header[at] & 0x80:
            at += 1
        at += 1
    return header[at : at + 1] == b"\x15"
