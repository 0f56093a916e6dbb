"""A table made of files, whatever their format."""

from __future__ import annotations

import contextlib
import copy
import itertools
import posixpath
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.batch.canonical import is_permuted
from tabload.errors import CacheError, SchemaError, SourceError, SourceNotFoundError, TabloadError
from tabload.indices import Rows
from tabload.io.convert import check_columns, convert_column, frame_from_normal
from tabload.io.digest import json_digest
from tabload.io.file import File
from tabload.io.file_columns import FileColumns
from tabload.io.file_versions import check_unchanged, sample_digest
from tabload.io.footer import FileSchema, Footer
from tabload.io.frame import describe_schema
from tabload.io.listing import Listing, list_files
from tabload.io.partitions import is_null_text, warn_of_null_words
from tabload.io.paths import Found, Paths
from tabload.io.sizes import split_frame, split_table
from tabload.io.threads import parallel_map
from tabload.once import once
from tabload.table import CHUNK_BYTES, Bounds, ColumnMetadata, Held, Source, SourceFile, pick
from tabload.waiting import Waits

_SAMPLED_FILES = 16
_GUESSED_WIDTH = 32
_PROBE_ROWS = 256


F = TypeVar("F", bound=Footer)
#: Decoded rows of one file: Arrow that needs converting, or a frame in the table's own types.
Decoded: TypeAlias = pa.Table | pl.DataFrame


class FileSource(Source, Generic[F]):
    """Finds the files, unifies their schemas, and joins what a format's reader decodes."""

    def __init__(self, source: Paths | Listing, **options: Any) -> None:
        """`options` are those of `list_files`."""
        listing = source if isinstance(source, Listing) else list_files(source, **options)
        self.listing, found, hive_types = listing, listing.found, listing.hive_types
        #: Added to the cache key where tabload once read such files wrongly, so that only those
        #: caches are rebuilt.
        self._corrections = [] if hive_types is None else [f"hive_schema {hive_types}"]
        self._address = json_digest(
            type(self).__name__, listing.asked, listing.missing_columns, *self._corrections
        )
        self._threads = max(file.storage.threads for file in found)
        self._file_schemas: dict[bytes, FileSchema] = {}
        #: What is known of each file, in the table's order.
        self.footers = parallel_map(self._open, found, self._threads)
        storages = {file.storage for file in found}
        self._waits = {storage.waits for storage in storages if not storage.local}
        self._texts = listing.texts

        self._columns = self._find_columns()
        self._partitions = {
            key: self._partition(key)
            for key in self._columns.partition_keys
            if key not in self._columns.types or hive_types is not None
        }
        types = self._columns.types
        #: The normal Arrow type of each column that is read from the files.
        self._kinds = {name: types[name].kind for name in types if name not in self._partitions}
        dtypes = {name: column.dtype for name, column in (types | self._partitions).items()}
        self._schema = pl.Schema(dtypes, check_dtypes=False)
        if any(footer.pandas.ranges for footer in self.footers):
            self._corrections.append("range index")
        if any(
            is_permuted(c.stored) for s in self._file_schemas.values() for c in s.columns.values()
        ):
            self._corrections.append("permuted tensors")
        self._count_rows()

    def _find_columns(self) -> FileColumns:
        insert = self.listing.missing_columns == "insert"
        return FileColumns(self.footers, self._texts, self._has_values, insert=insert)

    def _count_rows(self) -> None:
        self._starts = np.cumsum([0, *(footer.rows for footer in self.footers)])
        firsts = [f.offsets[:-1] + at for f, at in zip(self.footers, self._starts, strict=False)]
        self._offsets = np.concatenate([*firsts, self._starts[-1:]])
        self._widths: dict[str, float] = {}

    def chosen(self, numbers: list[int]) -> Self:
        """Some of the files, in the schema of them all."""
        other = copy.copy(self)
        for computed in ("_sample", "_identity"):
            vars(other).pop(computed, None)
        other.listing = self.listing.chosen(numbers)
        other.footers, other._texts = [self.footers[i] for i in numbers], other.listing.texts
        other._partitions = {key: known[numbers] for key, known in self._partitions.items()}
        other._count_rows()
        return other

    @property
    def has_conflicts(self) -> bool:
        return bool(self._columns.conflicts)

    def holds_only(self, column: str, values: pl.Series) -> bool:
        """Whether each file is known to have its one value of these in every row."""
        return all(
            column not in footer.columns or footer.holds_only(column, value)
            for footer, value in zip(self.footers, values, strict=True)
        )

    def is_partition(self, column: str) -> bool:
        """Whether its values come from the folders' names alone."""
        return column in self._partitions

    @abstractmethod
    def _read_footer(self, file: File) -> F: ...

    @abstractmethod
    def _decode(
        self, footer: F, start: int, stop: int, columns: list[str], whole: bool
    ) -> Iterator[Decoded]:
        """Decode rows of one file, as Arrow in the types that it stores. It has all `columns`.

        If `whole`, no other columns will be added, so the rows may come as a finished frame.
        """

    @abstractmethod
    def _byte_ranges(
        self, footer: F, start: int, stop: int, columns: list[str]
    ) -> list[tuple[int, int]]:
        """What to download ahead of decoding these rows."""

    def _open(self, found: Found) -> F:
        shown = found.storage.show(found.path)
        try:
            file = found.storage.open(found.path)
        except FileNotFoundError as error:
            raise SourceNotFoundError(f"{shown} does not exist. Check the path.") from error
        except (OSError, ValueError) as error:
            raise SourceError(f"cannot open {shown}: {error}") from error
        with file.blamed():
            return self._read_footer(file)

    def _shared_schema(self, schema: pa.Schema, file: File) -> FileSchema:
        key, known = schema.remove_metadata().serialize().to_pybytes(), self._file_schemas
        return known.get(key) or known.setdefault(key, FileSchema(schema, file.shown))

    def _has_values(self, footer: F, name: str) -> bool:
        first = min(footer.rows, _PROBE_ROWS)
        try:
            with footer.file.blamed():
                return any(
                    part[name].null_count != len(part)
                    for start, stop in ((0, first), (first, footer.rows))
                    for part in self._decode(footer, start, stop, [name], False)
                )
        except TabloadError:
            return True  # the error comes again if the column is read

    def _partition(self, key: str) -> pl.Series:
        column = self.listing.key_column(key)
        if self.listing.hive_types is None:
            warn_of_null_words(column)
        return column

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._columns.metadata

    @property
    def schema(self) -> pl.Schema:
        return self._schema

    def offsets(self) -> Rows:
        return self._offsets

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        check_columns(self._schema, columns)
        stored = [name for name in columns if name not in self._partitions]
        for name in filter(self._columns.conflicts.__contains__, stored):
            raise SchemaError(self._columns.conflicts[name])
        stop = min(stop, len(self))
        if not stored:
            for rows in self._steps(start, stop, columns):
                yield self._finish(pl.DataFrame(height=len(rows)), rows.start, columns)
            return
        parts: list[Decoded] = []
        size = 0.0
        for part in self._parts(start, stop, stored):
            parts.append(part)
            size += part.estimated_size() if isinstance(part, pl.DataFrame) else part.nbytes
            del part
            # Small parts are joined. A large one is yielded at once, so that two are never held.
            if size >= CHUNK_BYTES / 4:
                first, start, size = start, start + sum(map(len, parts)), 0
                yield from split_frame(self._finish(self._join(parts, stored), first, columns))
        if parts:
            yield self._finish(self._join(parts, stored), start, columns)

    @property
    def stores(self) -> Collection[Waits]:
        return self._waits

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        holds: list[Held] = []
        stored = [name for name in columns if name not in self._partitions]
        while start < min(stop, len(self)):
            index = self._file_of(start)
            footer, base = self.footers[index], int(self._starts[index])
            end = min(stop, int(self._starts[index + 1]))
            if not footer.file.storage.local:
                names = [name for name in stored if self._columns.in_file(footer, name)]
                # If the footer is damaged, the scan says so in its turn.
                with contextlib.suppress(OSError, pa.ArrowException):
                    ranges = self._byte_ranges(footer, start - base, end - base, names)
                    holds.append(footer.file.hold(ranges))
            start = end
        return holds

    def _steps(self, start: int, stop: int, columns: Sequence[str]) -> list[range]:
        """A range of rows in chunks, for columns that need no decoding."""
        step = max(int(CHUNK_BYTES / max(self.row_bytes(columns), 1)), 1)
        return [range(at, min(at + step, stop)) for at in range(start, stop, step)]

    def _parts(self, start: int, stop: int, columns: list[str]) -> Iterator[Decoded]:
        while start < stop:
            index = self._file_of(start)
            footer, base = self.footers[index], int(self._starts[index])
            end = min(stop, int(self._starts[index + 1]))
            held = [name for name in columns if self._columns.in_file(footer, name)]
            with footer.file.blamed():
                if footer.file.storage.local:
                    footer.file.check()  # mapping a file that has shrunk would kill the process
                if held:
                    parts = self._decode(footer, start - base, end - base, held, held == columns)
                else:
                    steps = self._steps(start, end, columns)
                    parts = (pa.table({"": pa.nulls(len(rows))}).select([]) for rows in steps)
                for part in parts:
                    footer.file.check_reads()
                    start += len(part)
                    if isinstance(part, pl.DataFrame):
                        yield part
                    elif len(part):
                        yield from self._conform(part, index, start - len(part) - base, columns)
                    del part
                if start != end:
                    raise footer.file.corrupt("it holds other rows than its footer counts")

    def _conform(
        self, table: pa.Table, index: int, row: int, columns: list[str]
    ) -> Iterator[pa.Table]:
        """A file's rows from `row` on, in the table's types and with all of `columns`."""
        pandas, schema = self.footers[index].pandas, self.footers[index].schema
        # Converting writes out every use of a dictionary's values, so split before that.
        for part in split_table(table) if schema.may_expand else [table]:
            held, arrays = dict(zip(part.schema.names, part.columns, strict=True)), []
            for name in columns:
                kind, text = self._kinds[name], self._texts[index].get(name)
                if name in held:
                    values = held[name]
                elif name in pandas.ranges:
                    values = pandas.values(name, row, row + len(part))
                elif is_null_text(text, in_text_column=kind == pa.large_string()):
                    values = pa.nulls(len(part))
                else:  # a partition key that other files also store
                    values = pa.repeat(text, len(part))
                arrays.append(convert_column(values, kind, name))
            row += len(part)
            yield pa.Table.from_arrays(arrays, names=columns)

    def _join(self, parts: list[Decoded], columns: list[str]) -> pl.DataFrame:
        """Empties `parts` into one frame."""
        frames: list[pl.DataFrame] = []
        for finished, run in itertools.groupby(parts, lambda p: isinstance(p, pl.DataFrame)):
            if finished:
                frames.extend(run)
            else:
                dtypes = [self._schema[name] for name in columns]
                frames.append(frame_from_normal(pa.concat_tables(run), dtypes))
        parts.clear()
        return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=False)

    def _finish(self, frame: pl.DataFrame, start: int, columns: Sequence[str]) -> pl.DataFrame:
        """Adds the partition columns to the rows from `start`."""
        keys = [self._partitions[name] for name in columns if name in self._partitions]
        if not keys:
            return frame
        stop = start + frame.height
        first, last = self._file_of(start), self._file_of(stop - 1)
        if first == last:
            added = [key.new_from_index(first, frame.height) for key in keys]
        else:
            counts = np.diff(self._starts[first : last + 2].clip(start, stop))
            files = np.repeat(np.arange(first, last + 1, dtype=np.uint32), counts)
            added = [key.gather(files) for key in keys]
        return pick(frame.hstack(added) if frame.width else pl.DataFrame(added), columns)

    def _file_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, "right")) - 1

    def row_bytes(self, columns: Sequence[str]) -> float:
        for name in columns:
            if name not in self._widths:
                self._widths[name] = self._width(name)
        return sum(map(self._widths.__getitem__, columns))

    def _width(self, column: str) -> float:
        if column in self._partitions:
            return 16 if self._schema[column] == pl.String else 8
        if self.metadata.get(column) == ColumnMetadata(pandas_index="range"):
            return 8
        widths = []
        for footer in self._sample:
            if stored := footer.columns.get(column):
                width = stored.width
                if width is not None and len(self._file_schemas) == 1:
                    return width
                with footer.file.blamed():
                    widths.append(footer.varying_width(column) if width is None else width)
        return sum(widths) / len(widths) if widths else _GUESSED_WIDTH

    @once
    def _sample(self) -> list[F]:
        """A few files that have rows, from all over the table."""
        filled = np.flatnonzero(np.diff(self._starts)) if len(self.footers) != 1 else [0]
        return [self.footers[i] for i in filled[:: len(filled) // _SAMPLED_FILES + 1]]

    def bounds(self, column: str) -> Bounds | None:
        if column not in self._partitions or not self.footers:
            return None
        groups = [footer.groups for footer in self.footers]
        values = self._partitions[column].gather(np.repeat(np.arange(len(groups)), groups))
        return Bounds(values, values, constant=True)

    def locate(self, row: int) -> str | None:
        return self.footers[self._file_of(row)].file.shown if 0 <= row < len(self) else None

    def identity(self) -> str:
        return self._identity

    @once
    def _identity(self) -> str:
        # Rows can be reordered under an identical footer, so a little of the data counts too.
        samples = parallel_map(sample_digest, self._sample, self._threads)
        footers = [(footer.file.version.size, footer.sha256) for footer in self.footers]
        return json_digest(footers, self._texts, samples)

    def cache_key(self) -> str:
        files = [footer.file for footer in self.footers]
        for file in files:
            if not file.version.tag:
                raise CacheError(
                    f"{file.shown} has no ETag or modification time, so a change to it would go "
                    "unnoticed. Pass cache(..., version=) and change the version with the data."
                )
        # The key of what was opened must not fetch old rows for files that have changed since.
        check_unchanged(files)
        states = list(map(_state, self.footers))
        # Files that a filter has ruled out may have decided a type.
        types = [describe_schema(self._schema)] if self._columns.partition_keys else []
        return json_digest(type(self).__name__, states, self._texts, *self._corrections, *types)

    def address(self) -> str:
        # A filter's choice of partitions counts here, and not in the filter's own key.
        partitions = sorted({json_digest(texts) for texts in self._texts if texts})
        return json_digest(self._address, partitions) if partitions else self._address

    def files(self) -> Sequence[SourceFile]:
        if not all(footer.file.version.tag for footer in self.footers):
            return ()
        types = json_digest(type(self).__name__, describe_schema(self._schema), repr(self.metadata))
        return [
            SourceFile(
                json_digest(types, _state(footer), texts),
                posixpath.dirname(footer.file.shown),
                footer.rows,
                footer.file.version.size,
            )
            for footer, texts in zip(self.footers, self._texts, strict=True)
        ]


def _state(footer: Footer) -> tuple[Any, ...]:
    return footer.file.shown + footer.file.storage.variant, footer.file.version, footer.sha256
