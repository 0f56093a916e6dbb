"""`with_row_index`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from tabload.errors import SchemaError, StepError
from tabload.indices import as_rows
from tabload.plan.chunks import Chunk, Operator
from tabload.plan.step import Step
from tabload.table import ColumnMetadata, by_name, frame_of


@dataclass(eq=False, repr=False)
class RowIndex(Step):
    """Unlike `pl.int_range(pl.len())`, it holds nothing."""

    name: str
    offset: int

    tag = "row index"

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        if self.name in (schema := self.parent.schema):
            raise SchemaError(
                f"there is already a column {self.name!r}. Pass with_row_index another name."
            )
        index = {self.name: pl.get_index_type()}
        return pl.Schema(index | dict(schema), check_dtypes=False), self.parent.metadata

    def operator(self, columns: Sequence[str]) -> Operator:
        def apply(chunk: Chunk) -> Chunk:
            given = by_name(chunk.frame)
            values = {n: self._numbers(chunk) if n == self.name else given[n] for n in columns}
            return chunk._replace(frame=frame_of(values, chunk.frame.height))

        return Operator([name for name in columns if name != self.name], apply)

    def input_column(self, column: str) -> str | None:
        return None if column == self.name else column

    def _numbers(self, chunk: Chunk) -> pl.Series:
        numbers, dtype = as_rows(chunk.rows) + self.offset, self.schema[self.name]
        if (fitted := pl.Series(numbers).cast(dtype, strict=False)).has_nulls():
            raise StepError(
                f"row index {numbers.max():,} does not fit polars' index type, {dtype}. Install "
                "polars[rt64], or use with_columns(index=pl.int_range(pl.len()))."
            )
        return fitted
