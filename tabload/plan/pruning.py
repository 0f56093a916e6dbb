"""Ruling out groups of rows from their statistics and partition keys alone."""

import contextlib
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.internals.polars import is_scalar
from tabload.plan.expressions import Evaluator, is_row_wise
from tabload.table import Table


def possible_groups(table: Table, predicates: Sequence[pl.Expr], count: int) -> NDArray[np.bool_]:
    """False for each of the `count` row groups in which no row can satisfy every predicate."""
    possible = np.ones(count, bool)
    for condition in _implied(predicates):
        # The scan will report a failure, and name the file.
        with contextlib.suppress(pl.exceptions.PolarsError):
            for verdict in _verdicts(table, condition):
                possible &= np.broadcast_to(verdict.to_numpy(), possible.shape)
    return possible


def conjuncts(predicates: Sequence[pl.Expr]) -> Iterator[pl.Expr]:
    """Conditions that a row meets just if it satisfies every predicate."""
    pending = list(predicates)
    while pending:
        predicate = pending.pop()
        inputs = predicate.meta.pop()[::-1]
        if len(inputs) == 2 and predicate.meta.eq(inputs[0] & inputs[1]):
            pending += inputs
        else:
            yield predicate


def _implied(predicates: Sequence[pl.Expr]) -> Iterator[pl.Expr]:
    """The conjuncts, and each end of an `is_between`."""
    for predicate in conjuncts(predicates):
        inputs = predicate.meta.pop()[::-1]
        if len(inputs) == 3 and any(
            predicate.meta.eq(inputs[0].is_between(inputs[1], inputs[2], closed))
            for closed in ("both", "left", "right", "none")
        ):
            yield from (inputs[0] >= inputs[1], inputs[0] <= inputs[2])
        yield predicate


def _verdicts(table: Table, condition: pl.Expr) -> Iterator[pl.Series]:
    """Masks with one value for each group. False means that no row of it meets `condition`."""
    if not is_row_wise(condition, table.schema):
        return
    evaluator = Evaluator(table.schema, [condition])
    outputs = evaluator.outputs.names()
    bounds = {name: table.bounds(name) for name in evaluator.inputs(outputs)}
    keys = [known.low.alias(name) for name, known in bounds.items() if known and known.constant]
    if keys and len(keys) == len(bounds):
        verdict = evaluator.evaluate(pl.DataFrame(keys), outputs).to_series()
        yield verdict.alias("").fill_null(False)
        return
    if len(bounds) != 1 or (known := next(iter(bounds.values()))) is None:
        return
    low, high = (end.alias(*bounds).to_frame() for end in (known.low, known.high))
    operands = condition.meta.pop()[::-1]
    if len(operands) != 2:
        return
    left, right = operands
    column, value = (left, right) if left.meta.is_column() else (right, left)
    if not column.meta.is_column() or not is_scalar(value):
        return
    if condition.meta.eq(left == right):
        checks = [(low, column <= value), (high, column >= value)]
    elif any(condition.meta.eq(compare(left, right)) for compare in (operator.lt, operator.le)):
        checks = [(low if column is left else high, condition)]
    elif any(condition.meta.eq(compare(left, right)) for compare in (operator.gt, operator.ge)):
        checks = [(high if column is left else low, condition)]
    elif condition.meta.eq(left.is_in(right)):
        # Such as a partition key that the files also store.
        checks = [(low, condition | pl.lit(known.low != known.high))]
    else:
        return
    for ends, check in checks:
        yield ends.select(check).to_series().fill_null(True)
