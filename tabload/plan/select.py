"""`select` and `with_columns`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tabload.errors import StepError
from tabload.forking import require_polars
from tabload.hashing import with_reordering
from tabload.indices import Rows
from tabload.io import FrameSource
from tabload.io.digest import column_digest
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator, RowLimit
from tabload.plan.expressions import Evaluator, explained, may_reorder
from tabload.plan.outputs import Outputs
from tabload.plan.planning import SelectPlan, plan_select, remembered
from tabload.plan.scanner import collect
from tabload.plan.spark_vectors import first_size
from tabload.plan.stacking import tighten
from tabload.plan.step import Step
from tabload.plan.tensors import unknown_size
from tabload.plan.terms import Term
from tabload.plan.widths import typical_bytes, varies_in_size
from tabload.table import CHUNK_BYTES, ColumnMetadata, Table, by_name, pick

_ACROSS_ROWS = "a step that looks across rows"
_SAMPLED_FLOATS = 4096
_FIRST_ROWS = 1024  # for expressions whose results' size is known only once they are made


class _Plan(NamedTuple):
    input: Table
    outputs: Outputs
    by_chunk: Evaluator
    by_table: Evaluator

    def keys(self, columns: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
        """What `columns` are made of: input columns, and the results of each evaluator."""
        keys = self.outputs.keys(columns)
        schemas = self.input.schema, self.by_chunk.outputs, self.by_table.outputs
        picked, by_chunk, by_table = ([key for key in keys if key in s] for s in schemas)
        return picked, by_chunk, by_table


@dataclass(eq=False, repr=False)
class Select(Step):
    """Row-wise expressions run on each chunk. The others run once, and their results are kept."""

    terms: tuple[Term, ...]
    keep: bool  # the other columns too, as `with_columns` does

    tag = "select"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._held: dict[str, pl.Series] = {}
        self._holding = threading.Lock()
        self._limits: dict[tuple[str, ...], RowLimit] = {}

    def reuse_plan(self, arguments: Sequence[tuple[Any, Any]]) -> None:
        """`arguments` are the user's own objects that the terms came from, by name or position."""
        schema, metadata = self.parent.schema, self.parent.metadata
        context = self.keep, tuple(schema.items()), tuple(metadata.items())
        vars(self)["_from_schema"] = remembered(arguments, context, lambda: self._from_schema)

    def plan_as(self, other: Select) -> None:
        """Take the plan of the same terms over other rows, if those have the same columns."""
        ours, theirs = self.parent, other.parent
        if (ours.schema, ours.metadata) == (theirs.schema, theirs.metadata):
            vars(self)["_planned"] = other._planned

    @once
    def _from_schema(self) -> SelectPlan:
        return plan_select(self.parent.schema, self.parent.metadata, self.terms, self.keep)

    @once
    def _planned(self) -> SelectPlan:
        if not (unsized := self._from_schema.outputs.unsized()):
            return self._from_schema
        metadata = dict(self.parent.metadata)
        for key, name in unsized.items():
            if key not in self.parent.schema or not (size := first_size(_values(self.parent, key))):
                raise unknown_size(name)
            metadata[key] = replace(metadata.get(key, ColumnMetadata()), shape=(size,))
        return plan_select(self.parent.schema, metadata, self.terms, self.keep)

    @once
    def _plan(self) -> _Plan:
        planned, outputs = self._planned, self._planned.outputs
        table = _Reshaped(self.parent, outputs.evaluator) if planned.reshapes else self.parent
        plan = _Plan(table, outputs, planned.by_chunk, planned.by_table)
        if self.keep:
            return plan
        picked, by_chunk, by_table = plan.keys(list(outputs.columns))
        read = {*picked, *plan.by_chunk.inputs(by_chunk), *plan.by_table.inputs(by_table)}
        return plan._replace(input=table.narrowed([name for name in table.schema if name in read]))

    @property
    def input(self) -> Table:
        return self._plan.input

    @property
    def is_row_wise(self) -> bool:
        return self.input is self.parent and not self._plan.by_table.outputs

    @property
    def expressions(self) -> Sequence[pl.Expr]:
        return [expr for term in self.terms for expr in term.exprs]

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        return self._plan.outputs.schema, self._plan.outputs.metadata

    def operator(self, columns: Sequence[str]) -> Operator:
        plan = self._plan
        picked, by_chunk, by_table = plan.keys(columns)
        held, read = self._whole(by_table), plan.by_chunk.inputs(by_chunk)

        dtypes = [plan.by_chunk.outputs[key] for key in by_chunk]
        made = sum(map(typical_bytes, [*dtypes, *(plan.by_table.outputs[k] for k in by_table)]))
        outputs = map(plan.outputs.columns.__getitem__, columns)
        made += sum(typical_bytes(output.dtype) for output in outputs if output.parts)
        limit = RowLimit(int(4 * CHUNK_BYTES / max(made, 1)) + 1)
        if varies := any(map(varies_in_size, dtypes)):
            first = RowLimit(min(limit.rows, _FIRST_ROWS), limit.rows)
            limit = self._limits.setdefault(tuple(by_chunk), first)

        def apply(chunk: Chunk) -> Chunk:
            with explained(chunk.where):
                values = {
                    k: all_ if len(all_) == 1 else all_[chunk.rows] for k, all_ in held.items()
                }
                if by_chunk:
                    inputs = tighten(pick(chunk.frame, read), plan.input.schema)
                    values |= by_name(results := plan.by_chunk.evaluate(inputs, by_chunk))
                    if varies:
                        limit.measure(results)
                return chunk._replace(frame=plan.outputs.assemble(chunk.frame, values, columns))

        return Operator(list(dict.fromkeys([*picked, *read])), apply, limit)

    def input_column(self, column: str) -> str | None:
        output = self._plan.outputs.columns[column]
        passed_on = output.passes_values_on and output.keys[0] in self.input.schema
        return output.keys[0] if passed_on else None

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        plan = self._plan
        picked, by_chunk, by_table = plan.keys(columns)
        whole = plan.by_table.inputs([key for key in by_table if key not in self._held])
        return list(dict.fromkeys([*picked, *plan.by_chunk.inputs(by_chunk), *whole]))

    def hold(self, columns: Sequence[str]) -> None:
        self._whole(self._plan.keys(columns)[2])

    def drop(self) -> None:
        if self._held:
            self._reordered  # noqa: B018 (while the values are at hand)
        self._held = {}

    def own_identity(self) -> str:
        return with_reordering(self.input.identity(), self._reordered)

    @once
    def _reordered(self) -> list[str]:
        """Digests of the results of expressions such as `sort_by`, which move rows' values."""
        outputs = self._plan.outputs
        keys = self._plan.by_table.outputs
        moved = [key for key in keys if may_reorder(outputs.computed[outputs.number(key)])]
        return [_order_digest(values) for values in self._whole(moved).values()]

    def _whole(self, keys: list[str]) -> dict[str, pl.Series]:
        """The results of expressions that look across rows."""
        with self._holding:
            held, evaluator = self._held, self._plan.by_table
            if missing := [key for key in keys if key not in held]:
                results = _evaluate_whole(self.input, evaluator, missing)
                if results.height not in (1, len(self)):
                    raise StepError(
                        f"{missing[0].split(':', 1)[1]!r} has {results.height:,} values, but the "
                        f"table has {len(self):,} rows. To drop rows, use filter."
                    )
                held |= by_name(results)
            return {key: held[key] for key in keys}


@dataclass(eq=False, repr=False)
class _Reshaped(Step):
    """The result of a `select` that decides its own row count, as `unique` or `sum` does."""

    evaluator: Evaluator

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seekable, self.cached = True, False

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        return self.evaluator.outputs, {}

    def own_offsets(self, later: Sequence[Step]) -> Rows:
        return self._result.offsets() if self.schema else np.zeros(1, np.int64)

    def own_identity(self) -> str:
        return self._result.identity()

    def scan_loose(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self._result.scan(start, stop, columns)

    def made_bytes(self, columns: Sequence[str]) -> float:
        self.offsets()  # computes earlier results in a loop
        return self._result.row_bytes(columns)

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        return ()

    # No row or column of it is one of its input's.

    def input_rows(self, rows: Rows) -> None: ...

    def input_row_near(self, row: int) -> None: ...

    def input_column(self, column: str) -> None: ...

    @once
    def _result(self) -> FrameSource:
        return FrameSource(_evaluate_whole(self.parent, self.evaluator, self.schema.names()))


def _evaluate_whole(table: Table, evaluator: Evaluator, keys: list[str]) -> pl.DataFrame:
    inputs = collect(table, evaluator.inputs(keys), _ACROSS_ROWS)
    with explained(lambda: None):
        return evaluator.evaluate(inputs, keys)


def _values(table: Table, name: str) -> Iterator[pl.Series]:
    """A column in growing runs. Then the same in earlier tables, since a filter may keep none."""
    require_polars()
    while True:
        start, rows = 0, len(table)
        while start < rows:
            stop = min(2 * start + _FIRST_ROWS, rows)
            yield from (frame.to_series() for frame in table.scan(start, stop, [name]))
            start = stop
        if not isinstance(table, Step) or (earlier := table.input_column(name)) is None:
            return
        table, name = table.parent, earlier
        if name not in table.schema:
            return


def _order_digest(values: pl.Series) -> str:
    if values.dtype.is_float():
        # The last bits of a computed float vary between machines, so take few, and round them.
        values = values.gather_every(len(values) // _SAMPLED_FLOATS + 1).cast(pl.Float32)
    return column_digest(values)


def unused_name(schema: pl.Schema) -> str:
    """A prefix with which no column's name begins."""
    name = "~"
    while any(column.startswith(name) for column in schema):
        name += "~"
    return name
