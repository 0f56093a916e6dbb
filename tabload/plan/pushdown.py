"""Taking a filter down to the list of files, so that those it rules out count for nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from tabload.errors import SchemaError, TabloadError
from tabload.io.partitioned import Mask, Partitioned
from tabload.plan.chunks import Chunk, Operator
from tabload.plan.concat import Concat
from tabload.plan.expressions import Evaluator, is_row_wise
from tabload.plan.filter import Filter
from tabload.plan.operations import NEEDS_SCHEMA, operations
from tabload.plan.pruning import conjuncts
from tabload.plan.step import Step, checked, lineage
from tabload.plan.tree import pop_parents, post_order
from tabload.table import Table, pick

# A Python function waits for the first read, so nothing that calls one is judged by keys.
_FUNCTION = "AnonymousFunction"


@dataclass(eq=False, repr=False)
class PrunedFilter(Filter):
    """Every file that is left meets some of its conditions, so those are no part of a cache's key.

    That lets a window of days slide without a rebuild of the days that stay in it.
    """

    others: tuple[pl.Expr, ...]

    def open_conditions(self) -> tuple[pl.Expr, ...]:
        sources = (table for table in post_order(self) if isinstance(table, Partitioned))
        return self.others if all(s.agrees_with_folders() for s in sources) else self.predicates


class _Condition(NamedTuple):
    """One of a filter's conditions, as seen from a table below it."""

    number: int
    expr: pl.Expr
    columns: Sequence[str]  # of that table
    operators: tuple[Operator, ...] = ()  # from those columns to the ones that `expr` reads


def filtered(table: Table, predicates: tuple[pl.Expr, ...]) -> Filter:
    """`table.filter(predicates)`, over only the files whose partitions may have such rows."""
    if table.has_static_schema and any(isinstance(t, Partitioned) for t in post_order(table)):
        every = tuple(map(_with_scalar_list, conjuncts(predicates)))[::-1]
        conditions = [
            _Condition(number, expr, list(dict.fromkeys(expr.meta.root_names())))
            for number, expr in enumerate(every)
            if not operations(expr).may_include({*NEEDS_SCHEMA, _FUNCTION})
        ]
        pruned, met = _pruned(table, [condition for condition in conditions if condition.columns])
        if met or pruned is not table:
            step = PrunedFilter(
                pruned, every, tuple(e for n, e in enumerate(every) if n not in met)
            )
            # A predicate such as `x > x.mean()` must see the other files too.
            with contextlib.suppress(SchemaError):
                if checked(step).is_row_wise:
                    return step
    return Filter(table, predicates)


def _with_scalar_list(expr: pl.Expr) -> pl.Expr:
    """polars takes `is_in(series.implode())` for a column of one row, which is not row-wise."""
    inputs = expr.meta.pop()[::-1]
    if (
        len(inputs) == 2
        and inputs[1].meta.is_literal()
        and expr.meta.eq(inputs[0].is_in(inputs[1]))
    ):
        values = pl.select(inputs[1]).to_series()
        if len(values) == 1 and values.dtype == pl.List and not values.has_nulls():
            return inputs[0].is_in(pl.lit(values[0]).implode())
    return expr


def _pruned(table: Table, conditions: Sequence[_Condition]) -> tuple[Table, set[int]]:
    """The table with fewer files, and the numbers of the conditions that all its rows then meet."""
    steps: list[Step] = []
    for bottom in lineage(table):
        if not isinstance(bottom, Step):
            break
        if not (conditions := _below(checked(bottom), conditions)):
            return table, set()
        steps.append(bottom)
    pruned, met = bottom, set[int]()
    if isinstance(bottom, Concat):
        parents, meets = zip(*(_pruned(p, conditions) for p in bottom.parents), strict=True)
        if _agree_in_types(parents, {name for one in conditions for name in one.columns}):
            pruned = bottom if parents == bottom.parents else Concat(parents)
            met = set.intersection(*meets)
    elif isinstance(bottom, Partitioned):
        usable = [one for one in conditions if bottom.keys.keys() >= set(one.columns)]
        if keys := {name for one in usable for name in one.columns}:
            pruned, all_pass = bottom.pruned(keys, partial(_judge, usable))
            met = {one.number for one in usable if all_pass}
    if pruned is bottom:
        return table, met
    for step in reversed(steps):
        pruned = step.with_parents([pruned])
    return pruned, met


def _below(step: Step, conditions: Sequence[_Condition]) -> list[_Condition]:
    """Those that can be judged on the step's input."""
    if not step.is_row_wise:
        return []
    if step.keeps_values:
        return list(conditions)
    found = []
    for one in (one for one in conditions if all(name in step.schema for name in one.columns)):
        if all(step.input_column(name) is not None for name in one.columns) or (
            step.expressions
            and not any(operations(expr).may_include({_FUNCTION}) for expr in step.expressions)
        ):
            operator = step.operator(one.columns)
            found.append(
                one._replace(columns=operator.columns, operators=(operator, *one.operators))
            )
    return [one for one in found if one.columns]


def _agree_in_types(tables: Sequence[Table], columns: Collection[str]) -> bool:
    """A condition may say something else of a value once that has been widened."""
    schemas = [checked(table).schema for table in tables]
    return all(schema.get(name) == schemas[0].get(name) for schema in schemas for name in columns)


def _judge(conditions: Sequence[_Condition], keys: pl.DataFrame) -> Mask | None:
    passed = np.ones(keys.height, bool)
    try:
        for _, expr, columns, operators in conditions:
            chunk = Chunk(pick(keys, columns), slice(0, keys.height), lambda: None)
            for operator in operators:
                chunk = operator.apply(chunk)
            kinds = Evaluator(chunk.frame.schema, [expr]).outputs.dtypes()
            if kinds != [pl.Boolean()] or not is_row_wise(expr, chunk.frame.schema):
                return None
            passed &= chunk.frame.select(expr.fill_null(False)).to_series().to_numpy()
    except (TabloadError, pl.exceptions.PolarsError):
        return None
    return passed


def unpruned(table: Table) -> Table | None:
    """The same rows, from every file, as releases saw them that pruned none. None if it is that."""
    tables = post_order(table)
    if not any(isinstance(one, Partitioned) and one.whole is not None for one in tables):
        return None
    made: list[Table] = []
    for one in tables:
        parents = pop_parents(made, one)
        if isinstance(one, Partitioned):
            made.append(one if one.whole is None else one.whole)
        else:  # a cache changes no row, and must not be built again
            made.append(
                parents[0]
                if isinstance(one, Step) and one.tag == "cache"
                else one.with_parents(parents)
            )
    return made[0]
