"""The Parquet files of a Delta snapshot, read in the schema of its log."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from tabload.errors import SourceNotFoundError
from tabload.io.convert import normal_type, polars_dtype
from tabload.io.delta.listing import DeltaListing
from tabload.io.digest import json_digest
from tabload.io.file import File
from tabload.io.file_columns import FileColumns
from tabload.io.footer import Footer
from tabload.io.frame import describe_schema
from tabload.io.pandas_index import PandasIndex
from tabload.io.parquet import ParquetSource
from tabload.io.parquet_footer import ParquetFooter
from tabload.io.paths import Found
from tabload.io.unify import ColumnType


class DeltaSource(ParquetSource):
    listing: DeltaListing

    def _open(self, found: Found) -> ParquetFooter:
        try:
            return super()._open(found)
        except SourceNotFoundError:
            raise SourceNotFoundError(
                f"{found.storage.show(found.path)} is in this version of its Delta table, but does "
                "not exist. If VACUUM has removed it, scan a later version."
            ) from None

    def _read_footer(self, file: File) -> ParquetFooter:
        footer = super()._read_footer(file)
        footer.int96_unit = "us"  # Delta's unit, whoever wrote the file
        footer.pandas = PandasIndex()  # the log knows of no index
        return footer

    def _find_columns(self) -> FileColumns:
        return _LoggedColumns(self.listing, self.footers)

    def cache_key(self) -> str:
        # A commit can change the schema and no file.
        return json_digest(super().cache_key(), describe_schema(self.schema))

    def address(self) -> str:
        if self.listing.is_latest:
            return super().address()
        # Two versions that were asked for are two tables, even under one cache(version=).
        paths = [file.path for file in self.listing.found]
        return json_digest(super().address(), paths, describe_schema(self.schema))


class _LoggedColumns(FileColumns):
    """The log's columns, in its order and types. Where a file lacks one, it is null."""

    def __init__(self, listing: DeltaListing, footers: Sequence[Footer]) -> None:
        self.types = {field.name: _column_type(field) for field in listing.schema}
        self.partition_keys = list(listing.values)
        self.conflicts, self.metadata, self._overruled = {}, {}, set()
        # Spark ignores case, so such a file's values must not silently become nulls.
        by_lower = {name.lower(): name for name in self.types}
        for footer in {footer.schema: footer for footer in footers}.values():
            for stored in footer.columns:
                if (name := by_lower.get(stored.lower(), stored)) not in footer.columns:
                    self.conflicts[name] = (
                        f"column {name!r} is called {stored!r} in {footer.file.shown}. Leave it "
                        "out with select, or rewrite the file with Spark's OPTIMIZE."
                    )


def _column_type(field: pa.Field) -> ColumnType:
    return ColumnType(normal_type(field), polars_dtype(field), "the Delta log")
