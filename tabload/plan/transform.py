"""The expressions in a loader's `transform`: `with_columns` on one batch."""

from collections.abc import Callable, Iterable, Mapping

import polars as pl

from tabload.batch.columns import Marks
from tabload.forking import require_polars
from tabload.plan.expressions import explained, is_row_wise, is_unseeded
from tabload.plan.outputs import Outputs
from tabload.plan.stacking import tighten
from tabload.plan.terms import parse
from tabload.table import ColumnMetadata, by_name, marks_of


class BatchExpressions:
    def __init__(
        self, exprs: Iterable[pl.Expr], metadata: Callable[[], Mapping[str, ColumnMetadata]]
    ) -> None:
        """`metadata` is asked at first use, since the answer may take building a cache."""
        self._exprs = tuple(exprs)
        self._terms = parse(self._exprs)
        self._metadata = metadata
        self._resolved: tuple[pl.Schema, Outputs] | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_resolved": None}

    def __eq__(self, other: object) -> bool:
        """Compares expressions by identity, since their own `==` builds a new expression."""
        theirs = other._exprs if isinstance(other, BatchExpressions) else ()
        return [*map(id, self._exprs)] == [*map(id, theirs)]

    def are_row_wise(self, schema: pl.Schema) -> bool:
        """Whether several batches at once give the same values as each on its own."""
        exprs = self.outputs(schema).computed.values()
        return all(is_row_wise(expr, schema) and not is_unseeded(expr) for expr in exprs)

    def outputs(self, schema: pl.Schema) -> Outputs:
        resolved = self._resolved
        if resolved is None or resolved[0] != schema:
            outputs = Outputs(schema, self._metadata(), self._terms, keep=True)
            resolved = self._resolved = schema, outputs
        return resolved[1]

    def apply(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Marks]:
        require_polars()
        outputs = self.outputs(frame.schema)
        with explained(lambda: None):
            keys = outputs.evaluator.outputs.names()
            computed = by_name(outputs.evaluator.evaluate(frame, keys)) if keys else {}
            result = outputs.assemble(frame, computed, outputs.schema.names())
        return tighten(result, outputs.schema), marks_of(outputs.metadata)
