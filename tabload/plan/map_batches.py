"""`map_batches`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

import polars as pl

from tabload.errors import StepError
from tabload.forking import require_polars
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator, RowLimit, run
from tabload.plan.stacking import tighten
from tabload.plan.step import Step
from tabload.plan.tensors import retyped
from tabload.remedies import library, type_name
from tabload.table import ColumnMetadata, frame_of, pick

_SAMPLE_ROWS = 1024
_CONVERSIONS = {
    "pandas": "Return pl.from_pandas(frame).",
    "pyarrow": "Return pl.from_arrow(table).",
    "polars": "Return query.collect() or series.to_frame().",
}


def function_name(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


@dataclass(eq=False, repr=False)
class MapBatches(Step):
    """The function's result on the first rows sets the schema."""

    function: Callable[[pl.DataFrame], pl.DataFrame]
    version: str | int | None = None  # stands in for the function in a cache's key
    batch_size: int | None = None

    tag = "map_batches"

    def __post_init__(self) -> None:
        self.has_static_schema = False
        self._name = f"the map_batches function {function_name(self.function)}"

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        before, after = self.parent.schema, self._sample.schema
        return after, {
            name: column if before[name] == after[name] else retyped(column, after[name])
            for name, column in self.parent.metadata.items()
            if name in after
        }

    def operator(self, columns: Sequence[str]) -> Operator:
        return Operator(self.parent.schema.names(), partial(self._apply, columns), self._limit)

    @once
    def _limit(self) -> RowLimit:
        limit = RowLimit(self.batch_size or sys.maxsize, self.batch_size or inf)
        limit.measure(self._sample)
        return limit

    def made_bytes(self, columns: Sequence[str]) -> float:
        return pick(self._sample, columns).estimated_size() / max(self._sample.height, 1)

    @once
    def _sample(self) -> pl.DataFrame:
        return self._first_result()

    def _first_result(self) -> pl.DataFrame:
        require_polars()
        rows = min(len(self.parent), _SAMPLE_ROWS, self.batch_size or _SAMPLE_ROWS)
        frames = self._first_input(rows) or [pl.DataFrame(schema=self.parent.schema)]
        where = partial(self.parent.locate, 0) if rows else lambda: None
        return self._call(Chunk(pl.concat(frames), slice(0, rows), where))

    def _first_input(self, rows: int) -> list[pl.DataFrame]:
        """From an earlier function's sample if possible, or a chain of them would be quadratic."""
        table, columns, operators = self.parent, self.parent.schema.names(), list[Operator]()
        while (
            isinstance(table, Step)
            and not isinstance(table, MapBatches)
            and table.keeps_rows
            and table.input is table.parent
        ):
            operators.insert(0, table.operator(columns))
            table, columns = table.parent, list(operators[0].columns)
        if not (isinstance(table, MapBatches) and 0 < rows <= table._sample.height):
            return list(self.parent.scan(0, rows, self.parent.schema.names()))
        first = Chunk(
            pick(table._sample, columns).head(rows), slice(0, rows), partial(table.locate, 0)
        )
        return [chunk.frame for chunk in run(iter([first]), operators)]

    def _apply(self, columns: Sequence[str], chunk: Chunk) -> Chunk:
        self._limit.measure(result := self._call(chunk))
        return chunk._replace(frame=self._conformed(result, columns, chunk))

    def _conformed(
        self, result: pl.DataFrame, columns: Sequence[str], chunk: Chunk
    ) -> pl.DataFrame:
        schema, expected, series = result.schema, self.schema, {}
        same_names = schema.keys() == expected.keys()
        for name in columns:
            if not same_names or schema[name] not in (expected[name], pl.Null):
                raise StepError(
                    f"{self._name} gave {dict(expected)} for the first rows but {dict(schema)}"
                    f"{_where(chunk) or ' for later rows'}. Make it give the same columns and "
                    "types for any rows, with an explicit cast if need be."
                )
            column = result.get_column(name)
            series[name] = column if schema[name] == expected[name] else column.cast(expected[name])
        return frame_of(series, result.height)

    def _call(self, chunk: Chunk) -> pl.DataFrame:
        try:
            # The clone keeps edits in place away from frames that a source holds on to.
            result = self.function(tighten(chunk.frame, self.parent.schema).clone())
        except Exception as error:
            error.add_note(f"Raised by {self._name}{_where(chunk)}.")
            raise
        if not isinstance(result, pl.DataFrame):
            remedy = _CONVERSIONS.get(library(result), "Wrap it in pl.DataFrame(...).")
            raise StepError(
                f"{self._name} must return a polars DataFrame, not {type_name(result)}. {remedy}"
            )
        if result.height != chunk.frame.height:
            raise StepError(
                f"{self._name} must keep the row count, but turned {chunk.frame.height:,} rows "
                f"into {result.height:,}. To drop rows, use filter."
            )
        return result


def _where(chunk: Chunk) -> str:
    return f" for rows from {file} on" if (file := chunk.where()) else ""
