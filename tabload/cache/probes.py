"""The user's own code in a step, in a form that can be run on a sample of the step's input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import polars as pl

from tabload.internals.polars import extract_functions, unwrapped
from tabload.plan.expressions import Evaluator
from tabload.plan.map_batches import MapBatches, function_name
from tabload.plan.step import Step
from tabload.table import frame_of

_MOST_NODES = 64  # looking into a node serialises all that lies below it


class ProbeInput(NamedTuple):
    """A sample, as all the probes of a step share it."""

    frame: pl.DataFrame
    schema: pl.Schema
    present: set[str]  # the other columns are null


class Probe(Protocol):
    @property
    def name(self) -> str:
        """What a warning calls it."""

    def inputs(self, schema: pl.Schema) -> list[str]:
        """The columns that it reads."""

    def run(self, sample: ProbeInput) -> list[pl.Series]:
        """The outputs that need only the columns that are present in the sample."""


def probes(step: Step) -> list[Probe]:
    """One for each function, and each expression that calls Python, unless it has a version."""
    if isinstance(step, MapBatches) and step.version is None:
        return [_Function(step.function, step.batch_size)]
    return [_Expression(expr) for expr in step.expressions if _count_functions(expr)]


def runs_python(step: object) -> bool:
    return isinstance(step, MapBatches) or (isinstance(step, Step) and bool(probes(step)))


def _count_functions(expr: pl.Expr) -> int:
    return sum(map(_is_users, map(unwrapped, extract_functions(expr)[1] or ())))


def _is_users(function: Any) -> bool:
    """Fitted features are Python too, but their fingerprint misses only the user's own code."""
    if type(function).__module__.startswith("tabload.") and hasattr(function, "expressions"):
        return any(map(_count_functions, function.expressions()))
    return True


@dataclass(frozen=True, eq=False)
class _Function:
    function: Callable[[pl.DataFrame], pl.DataFrame]
    batch_size: int | None

    @property
    def name(self) -> str:
        return f"the map_batches function {function_name(self.function)}"

    def inputs(self, schema: pl.Schema) -> list[str]:
        return schema.names()

    def run(self, sample: ProbeInput) -> list[pl.Series]:
        parts = sample.frame.clone().iter_slices(self.batch_size or sample.frame.height)
        return pl.concat(map(self.function, parts), how="vertical_relaxed").get_columns()


@dataclass(frozen=True, eq=False)
class _Expression:
    expr: pl.Expr

    @property
    def name(self) -> str:
        return f"the Python function in {str(self.expr)[:200]}"

    def inputs(self, schema: pl.Schema) -> list[str]:
        evaluator = Evaluator(schema, [self.expr])
        return evaluator.inputs(evaluator.outputs.names())

    def run(self, sample: ProbeInput) -> list[pl.Series]:
        # The calls alone tell more: `f(x) > 0` can stay true for a whole sample while f changes.
        try:
            return [out for call in _calls(self.expr) for out in _evaluate(call, sample)]
        except (Exception, pl.exceptions.PanicException):  # one needs its context, as in list.eval
            return _evaluate(self.expr, sample)


def _calls(expr: pl.Expr) -> list[pl.Expr]:
    """The outermost parts of `expr` that are calls of Python functions."""
    calls, pending = [], [expr]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node = pending.pop()
        inputs = [(part, _count_functions(part)) for part in node.meta.pop()]
        if _count_functions(node) > sum(count for _, count in inputs):
            calls.append(node)
        else:
            pending += [part for part, count in inputs if count]
    return calls + pending


def _evaluate(expr: pl.Expr, sample: ProbeInput) -> list[pl.Series]:
    evaluator = Evaluator(sample.schema, [expr])
    # A later step may have dropped some outputs, and so their inputs.
    outputs = [n for n in evaluator.outputs if sample.present.issuperset(evaluator.inputs([n]))]
    inputs = [sample.frame.get_column(name) for name in evaluator.inputs(outputs)]
    frame = frame_of({column.name: column for column in inputs}, sample.frame.height)
    return evaluator.evaluate(frame, outputs).get_columns() if outputs else []
