"""`join`: a left join, which for an inner one follows a step that keeps the rows with a match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tabload.errors import SchemaError
from tabload.indices import Rows
from tabload.io.digest import column_digest, json_digest
from tabload.io.frame import describe_schema
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator, RowLimit
from tabload.plan.expressions import missing_column
from tabload.plan.key_index import ABSENT, KeyIndex, key_kind
from tabload.plan.masked import Masked, Rule
from tabload.plan.scanner import collect
from tabload.plan.step import Step
from tabload.table import CHUNK_BYTES, ColumnMetadata, Table, by_name, frame_of


class KeyedTable:
    """A table that is cheap to read at random, and an index of its keys, built at first use."""

    def __init__(self, table: Table, keys: tuple[str, ...]) -> None:
        self.table, self.keys = table, keys

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedTable, (self.table, self.keys)

    def kinds(self) -> list[str]:
        return _kinds(self.table.schema, self.keys)

    @once
    def index(self) -> KeyIndex:
        return KeyIndex(collect(self.table, self.keys, "an index of keys"))

    @once
    def cache_key(self) -> str:
        """By its values, which have to be at hand in any case."""
        table, purpose = self.table, "the key of a cached join"
        digests = [column_digest(collect(table, [n], purpose).to_series()) for n in table.schema]
        return json_digest(describe_schema(table.schema), repr(table.metadata), self.keys, digests)

    def find(self, frame: pl.DataFrame, keys: Sequence[str]) -> Rows:
        return self.index.find([frame.get_column(name) for name in keys])


def _kinds(schema: pl.Schema, keys: Sequence[str]) -> list[str]:
    for name in keys:
        if name not in schema:
            raise missing_column(f"there is no column {name!r} to match on", schema)
    return [key_kind(name, schema[name]) for name in keys]


def _check_keys(schema: pl.Schema, keys: Sequence[str], other: KeyedTable) -> None:
    pairs = zip(keys, _kinds(schema, keys), other.keys, other.kinds(), strict=True)
    for ours, kind, theirs, other_kind in pairs:
        if kind != other_kind:
            raise SchemaError(
                f"the key {ours!r} is {schema[ours]}, but the other table's {theirs!r} is "
                f"{other.table.schema[theirs]}. Cast one of them."
            )


@dataclass(eq=False, repr=False)
class _ByKey(Step):
    """A step that finds each row's keys in another table."""

    other: KeyedTable
    keys: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_static_schema &= self.other.table.has_static_schema

    @property
    def is_row_wise(self) -> bool:
        return True


@dataclass(eq=False, repr=False)
class Matched(_ByKey, Masked):
    tag = "matched"

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        _check_keys(self.parent.schema, self.keys, self.other)
        return super().resolve()

    def rule(self) -> Rule:
        self.other.index  # noqa: B018 (builds it here, and not on a scanning thread)
        columns = list(dict.fromkeys(self.keys))
        return Rule(columns, lambda chunk: self.other.find(chunk.frame, self.keys) != ABSENT)


@dataclass(eq=False, repr=False)
class Join(_ByKey):
    suffix: str

    tag = "join"
    is_gathered = True

    @once
    def added(self) -> dict[str, str]:
        """Each column that it adds, and that column's name in the other table."""
        added, taken = {}, set(self.parent.schema)
        for theirs in (name for name in self.other.table.schema if name not in self.other.keys):
            name = theirs + self.suffix if theirs in self.parent.schema else theirs
            if name in taken:
                raise SchemaError(
                    f"the join would have two columns named {name!r}. Pass another suffix=, or "
                    "leave one out with select."
                )
            added[name] = theirs
            taken.add(name)
        return added

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        _check_keys(self.parent.schema, self.keys, self.other)
        ours, theirs, added = self.parent, self.other.table, self.added.items()
        schema = dict(ours.schema) | {name: theirs.schema[old] for name, old in added}
        metadata = {name: theirs.metadata[old] for name, old in added if old in theirs.metadata}
        return pl.Schema(schema, check_dtypes=False), dict(ours.metadata) | metadata

    def input_column(self, column: str) -> str | None:
        return None if column in self.added else column

    def made_bytes(self, columns: Sequence[str]) -> float:
        return self.other.table.row_bytes([self.added[name] for name in columns]) if columns else 0

    def operator(self, columns: Sequence[str]) -> Operator:
        wanted = {name: self.added[name] for name in columns if name in self.added}
        if not wanted:
            return Operator(columns, lambda chunk: chunk)
        self.other.index  # noqa: B018 (builds it here, and not on a scanning thread)

        def apply(chunk: Chunk) -> Chunk:
            found = self._rows_of(self.other.find(chunk.frame, self.keys), list(wanted.values()))
            values = by_name(chunk.frame) | dict(zip(wanted, found, strict=True))
            frame = frame_of({name: values[name] for name in columns}, chunk.frame.height)
            return chunk._replace(frame=frame)

        inputs = dict.fromkeys([*(name for name in columns if name not in wanted), *self.keys])
        limit = RowLimit(int(CHUNK_BYTES / max(self.made_bytes(list(wanted)), 1)) + 1)
        return Operator(list(inputs), apply, limit)

    def _rows_of(self, rows: Rows, columns: Sequence[str]) -> list[pl.Series]:
        table, matched = self.other.table, rows != ABSENT
        if not matched.any():
            return [pl.Series(dtype=table.schema[name]).clear(len(rows)) for name in columns]
        found = table.take(rows[matched], columns).get_columns()
        if matched.all():
            return found
        places = pl.Series(matched.cumsum() - 1).scatter(np.flatnonzero(~matched), None)
        return [column.alias("").gather(places) for column in found]
