"""`rename`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from tabload.errors import SchemaError
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator
from tabload.plan.expressions import missing_column
from tabload.plan.step import Step
from tabload.table import ColumnMetadata, by_name, frame_of


@dataclass(eq=False, repr=False)
class Rename(Step):
    names: tuple[tuple[str, str], ...]  # old and new
    strict: bool

    tag = "rename"

    @property
    def is_row_wise(self) -> bool:
        return True

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        schema, metadata = self.parent.schema, self.parent.metadata
        # As in a select, a pandas index that is asked for by name becomes an ordinary column.
        kept = {
            new: metadata[old] if new == old else replace(metadata[old], pandas_index=None)
            for new, old in self._old_names.items()
            if old in metadata
        }
        return (
            pl.Schema({n: schema[old] for n, old in self._old_names.items()}, check_dtypes=False),
            {name: column for name, column in kept.items() if column != ColumnMetadata()},
        )

    def operator(self, columns: Sequence[str]) -> Operator:
        def apply(chunk: Chunk) -> Chunk:
            given = by_name(chunk.frame)
            renamed = {name: given[self._old_names[name]] for name in columns}
            return chunk._replace(frame=frame_of(renamed, chunk.frame.height))

        return Operator([self._old_names[name] for name in columns], apply)

    def input_column(self, column: str) -> str:
        return self._old_names[column]

    @once
    def _old_names(self) -> dict[str, str]:
        """By new name, in the columns' order."""
        schema, given = self.parent.schema, dict(self.names)
        for name in (name for name in given if self.strict and name not in schema):
            raise missing_column(f"there is no column {name!r} to rename", schema)
        new_names = [given.get(name, name) for name in schema]
        for name in (name for name, count in Counter(new_names).items() if count > 1):
            raise SchemaError(f"two columns would be named {name!r}. Rename or drop the other too.")
        return dict(zip(new_names, schema, strict=True))
