"""Which columns a set of files has between them, and in which types."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import polars as pl
import pyarrow as pa

from tabload.batch.shapes import Shape, shared_shape
from tabload.errors import SchemaError
from tabload.io.footer import Footer
from tabload.io.partitions import Texts
from tabload.io.unify import ColumnType, unify
from tabload.table import ColumnMetadata

F = TypeVar("F", bound=Footer)


class FileColumns:
    def __init__(
        self,
        footers: Sequence[F],
        texts: Sequence[Texts],
        has_values: Callable[[F, str], bool],
        *,
        insert: bool,
    ) -> None:
        """`texts` has each file's partition keys. `has_values` is asked only where types clash."""
        self.types: dict[str, ColumnType] = {}
        #: The error for each column whose types clash. It is raised only if the column is read.
        self.conflicts: dict[str, str] = {}
        #: The types that a column has only in files where it is all null.
        self._overruled: set[tuple[str, pl.DataType]] = set()

        # One file stands for all those that have the same columns and keys.
        sample: dict[object, tuple[F, Texts]] = {}
        for footer, keys in zip(footers, texts, strict=True):
            sort = footer.schema, tuple(footer.pandas.ranges), tuple(keys), footer.rows > 0
            sample.setdefault(sort, (footer, keys))
        found: dict[str, list[ColumnType]] = {}
        for footer, _ in sample.values():
            for name in (*footer.columns, *footer.pandas.ranges):
                found.setdefault(name, []).append(_type_in(footer, name))
        every_key = dict.fromkeys(key for _, keys in sample.values() for key in keys)
        dropped = _check_missing([*(found | every_key)], [*sample.values()], insert)
        self.partition_keys = [key for key in every_key if key not in dropped]

        for name in (name for name in found if name not in dropped):
            try:
                self.types[name] = unify(name, found[name], insert=insert)
            except SchemaError:
                real = _types_with_values(name, footers, has_values)
                self._overruled |= {(name, t.dtype) for t in found[name] if t.dtype not in real}
                self.types[name], *_ = types = [*real.values()] or found[name][:1]
                try:
                    self.types[name] = unify(name, types, insert=insert)
                except SchemaError as error:
                    self.conflicts[name] = str(error)
        metadata = {**_shape_metadata(footers), **_index_metadata(footers)}
        self.metadata = {name: m for name, m in metadata.items() if name in self.types}

    def in_file(self, footer: Footer, name: str) -> bool:
        """Whether a column's values must be decoded from this file."""
        column = footer.columns.get(name)
        return column is not None and not (
            self._overruled and (name, column.dtype) in self._overruled
        )


def _type_in(footer: Footer, name: str) -> ColumnType:
    """The type of a column that a file stores, or else of its range index."""
    if column := footer.columns.get(name):
        return ColumnType(column.kind, column.dtype, footer.file.shown)
    return ColumnType(pa.int64(), pl.Int64(), footer.file.shown)


def _types_with_values(
    name: str, footers: Sequence[F], has_values: Callable[[F, str], bool]
) -> dict[pl.DataType, ColumnType]:
    """A column's types, ignoring files where it is all null: there the writer only guessed."""
    real: dict[pl.DataType, ColumnType] = {}
    for footer in footers:
        found = _type_in(footer, name)
        if found.dtype not in real and (
            has_values(footer, name) if name in footer.columns else footer.pandas.ranges.get(name)
        ):
            real[found.dtype] = found
    return real


def _check_missing(
    names: Sequence[str], files: Sequence[tuple[Footer, Texts]], insert: bool
) -> set[str]:
    """Raise for a column or key that a file with rows lacks. Return the names to leave out."""
    with_rows = [(footer, keys) for footer, keys in files if footer.rows] or files
    stored = {name for footer, keys in with_rows for name in (*footer.columns, *keys)}
    held = {f.file.shown: {*f.columns, *f.pandas.ranges, *keys} for f, keys in with_rows}
    dropped = set()
    for name in names:
        if name.startswith("__index_level_"):
            # pandas stores an unnamed index only when it is not a plain range.
            if not all(name in footer.columns for footer, _ in files):
                dropped.add(name)
        elif not insert and (lacking := [path for path in held if name not in held[path]]):
            if name in stored:
                holding = next(path for path in held if name in held[path])
                raise SchemaError(
                    f"column {name!r} is in {holding} but missing from {lacking[0]}. "
                    'Pass missing_columns="insert" to fill it with nulls there.'
                )
            dropped.add(name)  # it is only in empty files, or only in pandas' metadata
    return dropped


def _shape_metadata(footers: Sequence[Footer]) -> Mapping[str, ColumnMetadata]:
    shapes: dict[str, list[Shape]] = {}
    for schema in dict.fromkeys(f.schema for f in [f for f in footers if f.rows] or footers):
        for name, column in schema.columns.items():
            if column.shape is not None:
                shapes.setdefault(name, []).append(column.shape)
    return {name: ColumnMetadata(shape=shared_shape(found)) for name, found in shapes.items()}


def _index_metadata(footers: Sequence[Footer]) -> Mapping[str, ColumnMetadata]:
    for footer in footers:
        if footer.pandas.lost is not None:
            warnings.warn(
                f"{footer.file.shown} lacks its pandas index {footer.pandas.lost!r}: pandas kept "
                "only the range of a larger frame. If you need it, write the files again after "
                "reset_index().",
                stacklevel=2,
            )
            break
    ranges = {name for footer in footers for name in footer.pandas.ranges}
    stored = {name for footer in footers for name in footer.pandas.stored}
    stored |= {name for name in ranges if any(name in footer.columns for footer in footers)}
    metadata = dict.fromkeys(ranges, ColumnMetadata(pandas_index="range"))
    return metadata | dict.fromkeys(stored, ColumnMetadata(pandas_index="stored"))
