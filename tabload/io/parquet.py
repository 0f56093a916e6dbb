"""Parquet files: polars decodes the plain cases, which it does faster, and pyarrow the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any, NamedTuple, Self

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from tabload.batch.columns import OLDEST
from tabload.errors import SourceError
from tabload.io.convert import frame_from_normal, map_types, polars_dtype
from tabload.io.file import File, HeldBytes
from tabload.io.files import Decoded, FileSource
from tabload.io.footer import FileSchema, leaf_types
from tabload.io.limits import MAX_ROW_BYTES
from tabload.io.listing import Listing
from tabload.io.parquet_cursor import Cursor
from tabload.io.parquet_download import downloaded, is_peek, wanted_ranges
from tabload.io.parquet_footer import ParquetFooter, is_ordered, read_footer
from tabload.io.parquet_int96 import check_int96, has_far_dates, in_microseconds
from tabload.io.parquet_polars import POLARS_GROUP_BYTES, polars_can_open, read_with_polars
from tabload.io.paths import Paths
from tabload.io.threads import LruCache
from tabload.table import CHUNK_BYTES, Bounds, pick

# For smaller reads, polars' cost per call outweighs its speed.
_POLARS_MIN_BYTES = 256 << 10
# polars reads whole column chunks for any slice of a group, so finer slices need a cursor.
_POLARS_MOST_SLICES = 24


class _Read(NamedTuple):
    """Some rows and columns within a run of row groups."""

    footer: ParquetFooter
    groups: range
    start: int
    stop: int
    columns: list[str]
    row_bytes: float


class ParquetSource(FileSource[ParquetFooter]):
    """The rows of Parquet files, in groups that are their row groups."""

    def __init__(self, source: Paths | Listing, **options: Any) -> None:
        self._cursors: LruCache[Cursor] = LruCache()
        self._scans: LruCache[pl.LazyFrame] = LruCache()
        self._readers: LruCache[pq.ParquetReader] = LruCache()
        self._downloads: LruCache[HeldBytes] = LruCache(1)
        self._bounds: dict[str, Bounds | None] = {}
        #: INT96 columns with dates that nanoseconds cannot hold.
        self._far: set[str] = set()
        super().__init__(source, **options)
        with_int96 = [footer for footer in self.footers if footer.int96]
        for name, kind in self._kinds.items() if with_int96 else ():
            coarser = map_types(kind, in_microseconds)
            if coarser != kind and has_far_dates(with_int96, name):
                self._kinds[name] = coarser
                self._schema[name] = polars_dtype(pa.field(name, coarser))
                self._far.add(name)
                self._corrections.append(f"far dates in {name}")
        if any(footer.calendar.leaves for footer in self.footers):
            self._corrections.append("legacy calendar")

    def chosen(self, numbers: list[int]) -> Self:
        other = super().chosen(numbers)
        other._bounds = {}
        return other

    def _read_footer(self, file: File) -> ParquetFooter:
        return read_footer(file, self._shared_schema, self._readers)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """A column that needs pyarrow does not keep the others from polars."""
        others = [name for name in columns if name not in self._always_plain]
        if len(others) == len(columns) or all(name in self._partitions for name in others):
            return super().scan(start, stop, columns)
        plain = [name for name in columns if name in self._always_plain]
        scans = super().scan(start, stop, plain), super().scan(start, stop, others)
        return _side_by_side(*scans, columns)

    def _decode(
        self, footer: ParquetFooter, start: int, stop: int, columns: list[str], whole: bool
    ) -> Iterator[Decoded]:
        widths = {name: footer.columns[name].width for name in columns}
        fixed = sum(filter(None, widths.values()))
        varying = [name for name in columns if widths[name] is None]
        plain = whole and polars_can_open(footer.file) and self._is_plain(footer, columns)
        while start < stop:
            groups, size = self._next_groups(footer, start, stop, fixed, varying)
            first, last = int(footer.offsets[groups.start]), int(footer.offsets[groups.stop])
            end, row_bytes = min(stop, last), max(size / (last - first), 1)
            if row_bytes > MAX_ROW_BYTES:
                raise SourceError(
                    f"a row of {footer.file.shown} would decode to {row_bytes:,.0f} bytes, and the "
                    f"limit is {MAX_ROW_BYTES:,}. Select fewer columns, or split the values."
                )
            read = _Read(footer, groups, start, end, columns, row_bytes)
            with downloaded(footer, start, end, columns, self._downloads):
                if plain and (frame := self._read_plain(read, size)) is not None:
                    start += frame.height
                    yield frame
                    del frame
                    continue
                for table in self._read_with_fallback(read):
                    yield _in_gregorian(footer, table)
                    del table
            start = end

    def _byte_ranges(
        self, footer: ParquetFooter, start: int, stop: int, columns: list[str]
    ) -> list[tuple[int, int]]:
        return wanted_ranges(footer, start, stop, columns)

    def _read_plain(self, read: _Read, size: float) -> pl.DataFrame | None:
        """A first chunk of these rows from polars, or None to leave them all to pyarrow."""
        footer, groups, start, end, columns, row_bytes = read
        first, last = int(footer.offsets[groups.start]), int(footer.offsets[groups.stop])
        # A few rows at a group's edge are the tail of a longer read, not worth a cursor.
        inside = first < start and end < last
        sliver = inside and (end - start) * _POLARS_MOST_SLICES < last - first
        if sliver or is_peek(footer, end, columns):
            return None
        if not self._suits_polars(footer, groups, size, columns):
            return None
        # Equal steps, so that a group just over CHUNK_BYTES leaves no tiny remainder.
        steps = max(round((end - start) * row_bytes / CHUNK_BYTES + 0.25), 1)
        frame = read_with_polars(
            footer, start, start - (start - end) // steps, columns, self._scans
        )
        dtypes = [self._schema[name] for name in columns]
        if frame is not None and frame.columns == columns and frame.dtypes == dtypes:
            return frame
        footer.beyond_polars = True  # if the file is damaged, pyarrow will say how
        return None

    def _next_groups(
        self, footer: ParquetFooter, start: int, stop: int, fixed: float, varying: list[str]
    ) -> tuple[range, float]:
        """The group at `start` and as many more as fit in a chunk, with their decoded size."""
        first = last = footer.group_of(start)
        total = 0.0
        while footer.offsets[last] < stop:
            size = fixed * footer.group_rows(last)
            size += footer.decoded_bytes(last, varying) if varying else 0
            if last > first and total + size > CHUNK_BYTES:
                break
            total, last = total + size, last + 1
        return range(first, last), total

    @cached_property
    def _plain(self) -> dict[FileSchema, set[str]]:
        """The columns that polars reads just as pyarrow does, and that need no widening."""
        return {
            schema: {
                name
                for name, column in schema.columns.items()
                if _is_plain_type(column.stored) and column.dtype == self._schema.get(name)
            }
            for schema in self._file_schemas.values()
        }

    @cached_property
    def _always_plain(self) -> set[str]:
        """The columns that polars can read from every file."""
        files = [footer for footer in self.footers if footer.rows]
        if not files or not all(polars_can_open(footer.file) for footer in files):
            return set()
        names = set(self._kinds)
        for footer in {(f.schema, f.int96, f.calendar.leaves): f for f in files}.values():
            names = {name for name in names if self._is_plain(footer, [name])}
        return names

    def _is_plain(self, footer: ParquetFooter, columns: list[str]) -> bool:
        special = footer.int96 | footer.calendar.leaves
        return self._plain[footer.schema].issuperset(columns) and not (
            special and special.intersection(footer.leaves(columns))
        )

    def _suits_polars(
        self, footer: ParquetFooter, groups: range, size: float, columns: list[str]
    ) -> bool:
        return (
            max(_POLARS_MIN_BYTES, footer.size) <= size <= POLARS_GROUP_BYTES
            and not footer.beyond_polars
            and footer.passes_checksums(groups, footer.leaves(columns))
        )

    def _read_with_fallback(self, read: _Read) -> Iterator[pa.Table]:
        """Read with pyarrow, and hand polars each column that pyarrow turns out not to decode."""
        footer = read.footer
        while read.start < read.stop:
            for_polars = footer.beyond_arrow.intersection(read.columns)
            try:
                for table in self._read_split(read, for_polars):
                    read = read._replace(start=read.start + len(table))
                    yield table
                    del table
            except (OSError, pa.ArrowException) as error:
                if not _is_decoding_error(error):
                    raise
                others = (name for name in read.columns if name not in for_polars)
                culprit = next((name for name in others if self._defeats_arrow(read, name)), None)
                if culprit is None:
                    raise
                row = read.start
                if read_with_polars(footer, row, row + 1, [culprit], self._scans) is None:
                    raise footer.file.corrupt(f"in column {culprit!r}: {error}") from error
                footer.beyond_arrow.add(culprit)

    def _defeats_arrow(self, read: _Read, column: str) -> bool:
        try:
            for _ in self._read_split(read._replace(columns=[column]), set()):
                pass
        except (OSError, pa.ArrowException) as error:
            if _is_decoding_error(error):
                return True
            raise
        return False

    def _read_split(self, read: _Read, for_polars: set[str]) -> Iterator[pa.Table]:
        """Read columns that need different decoders, or different INT96 units, side by side."""
        footer = read.footer
        far = self._far if footer.int96 and footer.int96_unit == "ns" else set()
        by_unit: dict[str, list[str]] = {}
        for name in read.columns:
            if name not in for_polars:
                by_unit.setdefault("us" if name in far else footer.int96_unit, []).append(name)
        if len(by_unit) == 1 and not for_polars:
            yield from self._read_arrow(read, *by_unit)
            return
        step = max(int(CHUNK_BYTES / read.row_bytes), 1)
        for start in range(read.start, read.stop, step):
            stop = min(start + step, read.stop)
            columns: dict[str, pa.Array] = {}
            for unit, names in by_unit.items():
                tables = self._read_arrow(
                    read._replace(start=start, stop=stop, columns=names), unit
                )
                table = pa.concat_tables(tables)
                columns.update(zip(table.schema.names, table.columns, strict=True))
            for name in for_polars:
                if (frame := read_with_polars(footer, start, stop, [name], self._scans)) is None:
                    raise footer.file.corrupt(f"neither pyarrow nor polars can decode {name!r}")
                columns[name] = frame.to_series().alias("").to_arrow(compat_level=OLDEST)
            yield pa.table(columns)

    def _read_arrow(self, read: _Read, int96_unit: str) -> Iterator[pa.Table]:
        footer, groups, start, stop, columns, row_bytes = read
        for group, name in itertools.product(groups, columns) if footer.int96 else ():
            check_int96(footer, group, name, int96_unit)
        key = footer.file, tuple(columns), int96_unit
        # Older pyarrow cannot join two groups' dictionaries inside a list or struct.
        kinds = (footer.columns[name].stored for name in columns)
        nested = (leaf for kind in kinds if kind.num_fields for leaf in leaf_types(kind))
        one_by_one = any(map(types.is_dictionary, nested))
        while start < stop:
            group = footer.group_of(start)
            cursor = self._cursors.take(key, methodcaller("distance", start))
            if cursor is None:
                rest = range(group, group + 1 if one_by_one else groups.stop)
                cursor = Cursor(footer, rest, columns, row_bytes, stop, int96_unit)
            end = min(stop, cursor.end)
            while start < end:
                table = cursor.read(start, end)
                start += len(table)
                if start == end < cursor.end and not is_peek(footer, end, columns):
                    # Before yielding, since the caller need not come back after its last row.
                    self._cursors.put(key, cursor)
                yield table
                del table

    def bounds(self, column: str) -> Bounds | None:
        if column not in self._bounds:
            self._bounds[column] = super().bounds(column) or self._statistics(column)
        return self._bounds[column]

    def _statistics(self, column: str) -> Bounds | None:
        kind = self._kinds.get(column)
        if (
            kind is None
            or not (self.footers and is_ordered(kind))
            or column in self._columns.conflicts
        ):
            return None
        chunks = []
        for footer in self.footers:
            with footer.file.blamed():
                if self._columns.in_file(footer, column):
                    chunks.append(footer.extremes(column, kind))
                else:
                    chunks.append(pa.nulls(2 * footer.groups, kind))
        table = pa.table({column: pa.concat_arrays(chunks)})
        both = frame_from_normal(table, [self._schema[column]]).to_series().alias("")
        return Bounds(both.gather_every(2), both.gather_every(2, offset=1))


def _side_by_side(
    left: Iterator[pl.DataFrame], right: Iterator[pl.DataFrame], columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """The chunks of two scans of the same rows, cut to the same heights and joined."""
    rest = None
    for frame in right:
        while frame.height:
            rest = next(left) if rest is None else rest
            rows = min(frame.height, rest.height)
            yield pick(rest.head(rows).hstack(frame.head(rows)), columns)
            frame, rest = frame.slice(rows), rest.slice(rows) if rows < rest.height else None


def _in_gregorian(footer: ParquetFooter, table: pa.Table) -> pa.Table:
    if not footer.calendar.leaves:
        return table
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    for name, column in columns.items():
        if footer.calendar.leaves.intersection(leaves := footer.columns[name].leaves):
            columns[name] = footer.calendar.to_gregorian(column, leaves, name)
    return pa.table(columns)


def _is_decoding_error(error: Exception) -> bool:
    """Whether pyarrow failed to decode a page, rather than to fetch it or to verify it."""
    is_pyarrows = isinstance(error, pa.ArrowInvalid | pa.ArrowNotImplementedError) or (
        type(error) is OSError and error.errno is None
    )
    return is_pyarrows and "checksum" not in str(error)


def _is_plain_type(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.StructType):
        fields = [kind.field(i) for i in range(kind.num_fields)]
        is_map = types.is_map(kind)  # which pyarrow counts among the lists
        return not is_map and all(_is_plain_type(f.type) and "\0" not in f.name for f in fields)
    return bool(
        types.is_floating(kind)
        or is_ordered(kind)
        or types.is_boolean(kind)
        or types.is_string(kind)
        or types.is_large_string(kind)
        or types.is_binary(kind)
        or types.is_large_binary(kind)
    )
