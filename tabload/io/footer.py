"""What opening a file tells, whatever its format: its columns and its row groups."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl
import pyarrow as pa
from pyarrow import types

from tabload.batch.shapes import Shape, field_shape
from tabload.errors import SourceError
from tabload.indices import Rows
from tabload.io.convert import check_names, fixed_width, normal_type, polars_dtype
from tabload.io.file import File
from tabload.io.limits import MAX_COLUMNS
from tabload.io.pandas_index import PandasIndex
from tabload.io.sizes import may_expand


class FileColumn(NamedTuple):
    position: int
    #: Its type in the file, its normal Arrow type, and its type in polars.
    stored: pa.DataType
    kind: pa.DataType
    dtype: pl.DataType
    #: The bytes in each value, or None if that varies.
    width: float | None
    #: The flat columns in which Parquet stores it.
    leaves: range
    #: One row's shape, if its writer recorded it as a tensor.
    shape: Shape | None


class FileSchema:
    """A file's columns. Files of one schema share this, so that a column is examined once."""

    def __init__(self, schema: pa.Schema, path: str) -> None:
        if len(schema) > MAX_COLUMNS:
            raise SourceError(
                f"{path} has {len(schema):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Store runs of like columns as one fixed-size list."
            )
        check_names(schema.names, path)
        self.columns: dict[str, FileColumn] = {}
        #: The stored type of each flat column.
        self.leaf_types: list[pa.DataType] = []
        previous = None
        for i, (name, stored) in enumerate(zip(schema.names, schema.types, strict=True)):
            # Wide tables are runs of one type. Types that could hide an Enum are never skipped.
            if previous is None or stored != previous:
                field = schema.field(i)
                kind, shape = normal_type(field), field_shape(field)
                dtype, width, flat = polars_dtype(field), fixed_width(kind), [*leaf_types(stored)]
                previous = stored if types.is_primitive(stored) else None
            leaves = range(len(self.leaf_types), len(self.leaf_types) + len(flat))
            self.leaf_types += flat
            self.columns[name] = FileColumn(i, stored, kind, dtype, width, leaves, shape)

    @cached_property
    def may_expand(self) -> bool:
        return any(may_expand(column.stored) for column in self.columns.values())

    @cached_property
    def nanosecond_leaves(self) -> list[int]:
        """The flat columns that are nanosecond timestamps, as pyarrow first shows INT96."""
        kinds = enumerate(self.leaf_types)
        return [leaf for leaf, kind in kinds if types.is_timestamp(kind) and kind.unit == "ns"]


@dataclass
class Footer(ABC):
    file: File
    schema: FileSchema
    #: Each row group's first row, then the row count.
    offsets: Rows
    size: int
    sha256: str
    pandas: PandasIndex

    @abstractmethod
    def varying_width(self, column: str) -> float:
        """About how many bytes a decoded value of a variable-width column takes."""

    def holds_only(self, column: str, value: object) -> bool:
        """Whether every row is known to have this value."""
        return not self.rows

    @property
    def columns(self) -> dict[str, FileColumn]:
        return self.schema.columns

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    @property
    def groups(self) -> int:
        return len(self.offsets) - 1

    def group_of(self, row: int) -> int:
        return int(self.offsets.searchsorted(row, "right")) - 1

    def group_rows(self, group: int) -> int:
        return int(self.offsets[group + 1] - self.offsets[group])


def leaf_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaf_types(kind.storage_type)
    elif not kind.num_fields:
        yield kind
    else:
        for i in range(kind.num_fields):
            yield from leaf_types(kind.field(i).type)
