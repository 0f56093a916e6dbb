"""The one schema that several tables have between them, and a step that puts one of them in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl
import pyarrow as pa

from tabload.batch.columns import export
from tabload.batch.shapes import shared_shape
from tabload.errors import SchemaError
from tabload.io.convert import convert_column, frame_from_normal, normal_type
from tabload.io.unify import ColumnType, unify
from tabload.plan.chunks import Chunk, Operator
from tabload.plan.stacking import tighten
from tabload.plan.step import Step
from tabload.table import ColumnMetadata, Table, by_name, frame_of, pick

Columns = tuple[pl.Schema, Mapping[str, ColumnMetadata]]


def unified(tables: Sequence[Table]) -> Columns:
    """Types widen as those of files do. The columns come in the first table's order."""
    first = tables[0]
    others = {
        number: table
        for number, table in enumerate(tables)
        if table.schema != first.schema or table.metadata != first.metadata
    }
    schema, metadata = dict(first.schema), dict(first.metadata)
    for number, table in others.items():
        _check_meanings(first, table, number)
        for name, theirs in table.metadata.items():
            ours = metadata.get(name, theirs)
            metadata[name] = replace(ours, shape=shared_shape([ours.shape, theirs.shape]))
    for name in schema if others else ():
        dtypes = {number: table.schema[name] for number, table in ({0: first} | others).items()}
        if any(dtype != schema[name] for dtype in dtypes.values()):
            found = [ColumnType(_kind(name, t), t, f"dataset {n}") for n, t in dtypes.items()]
            remedy = "Cast it to one type in each, or leave it out with select."
            schema[name] = unify(name, found, insert=False, remedy=remedy).dtype
    return pl.Schema(schema, check_dtypes=False), metadata


def _check_meanings(first: Table, other: Table, number: int) -> None:
    for name in (*first.schema, *other.schema):
        if (name in first.schema) != (name in other.schema):
            has, lacks = (0, number) if name in first.schema else (number, 0)
            raise SchemaError(
                f"column {name!r} is in dataset {has} but missing from dataset {lacks}. Select the "
                f"same columns from each, or add it: with_columns(pl.lit(None).alias({name!r}))."
            )
        ours, theirs = (table.metadata.get(name, ColumnMetadata()) for table in (first, other))
        if ours.stacked != theirs.stacked:
            raise SchemaError(
                f"column {name!r} stacks {list(ours.stacked) or 'nothing'} in dataset 0 but "
                f"{list(theirs.stacked) or 'nothing'} in dataset {number}. Stack the same columns "
                "in the same order, or stack them after combining the datasets."
            )
        if ours.arrow != theirs.arrow:
            raise SchemaError(
                f"column {name!r} is delivered as Arrow by only one of datasets 0 and {number}. "
                "Use tl.arrow in both, or after combining them."
            )
        if ours.tensor != theirs.tensor:
            raise SchemaError(
                f"column {name!r} is delivered as tensors by only one of datasets 0 and {number}. "
                "Use tl.tensor in both, or after combining them."
            )


def _kind(name: str, dtype: pl.DataType) -> pa.DataType:
    return normal_type(export(pl.DataFrame(schema={name: dtype})).schema.field(0))


@dataclass(eq=False, repr=False)
class Conform(Step):
    """Its parent's columns in the order and types that `unified` found."""

    columns: Columns

    tag = "conform"

    @property
    def is_row_wise(self) -> bool:
        return True

    def resolve(self) -> Columns:
        return self.columns

    def input_column(self, column: str) -> str | None:
        return column if self.parent.schema[column] == self.schema[column] else None

    def operator(self, columns: Sequence[str]) -> Operator:
        kinds = {n: _kind(n, self.schema[n]) for n in columns if self.input_column(n) is None}

        def widen(chunk: Chunk) -> Chunk:
            narrow = export(tighten(pick(chunk.frame, list(kinds)), self.parent.schema))
            arrays = map(convert_column, narrow.columns, kinds.values(), kinds)
            table = pa.Table.from_arrays(list(arrays), names=list(kinds))
            wide = by_name(frame_from_normal(table, [self.schema[name] for name in kinds]))
            return chunk._replace(frame=frame_of(by_name(chunk.frame) | wide, chunk.frame.height))

        return Operator(columns, widen if kinds else lambda chunk: chunk)


def conformed(table: Table, columns: Columns) -> Table:
    return table if (table.schema, table.metadata) == columns else Conform(table, columns)
