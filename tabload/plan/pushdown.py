"""Taking a filter down to the list of files, so that those it rules out count for nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from tabload.errors import TabloadError
from tabload.io.partitioned import Mask, Partitioned
from tabload.plan.concat import Concat
from tabload.plan.expressions import Evaluator, is_row_wise
from tabload.plan.filter import Filter
from tabload.plan.operations import NEEDS_SCHEMA, operations
from tabload.plan.pruning import conjuncts
from tabload.plan.step import Step, checked, lineage
from tabload.plan.tree import pop_parents, post_order
from tabload.table import Table

# A selector reads columns that it does not name, and a Python function waits for the first read.
_NOT_BY_KEYS_ALONE = {*NEEDS_SCHEMA, "AnonymousFunction"}


@dataclass(eq=False, repr=False)
class PrunedFilter(Filter):
    """Every file that is left meets some of its conditions, so those are no part of a cache's key.

    That lets a window of days slide without a rebuild of the days that stay in it.
    """

    open_conditions: tuple[pl.Expr, ...]


def filtered(table: Table, predicates: tuple[pl.Expr, ...]) -> Filter:
    """`table.filter(predicates)`, over only the files whose partitions may have such rows."""
    if table.has_static_schema and any(isinstance(t, Partitioned) for t in post_order(table)):
        every = list(conjuncts(predicates))
        conditions = [c for c in every if not operations(c).may_include(_NOT_BY_KEYS_ALONE)]
        names = {name: name for condition in conditions for name in condition.meta.root_names()}
        pruned, met = _pruned(table, conditions, names)
        if met or pruned is not table:
            step = PrunedFilter(pruned, predicates, tuple(c for c in every if id(c) not in met))
            # A predicate such as `x > x.mean()` must see the other files too.
            if checked(step).is_row_wise:
                return step
    return Filter(table, predicates)


def _pruned(
    table: Table, conditions: Sequence[pl.Expr], names: Mapping[str, str]
) -> tuple[Table, set[int]]:
    """The table with fewer files, and the ids of the conditions that all of its rows then meet.

    `names` has each column that the conditions read, and what `table` calls it.
    """
    steps: list[Step] = []
    for bottom in lineage(table):
        if not isinstance(bottom, Step):
            break
        step = checked(bottom)
        inputs = {n: step.input_column(ours) for n, ours in names.items() if ours in step.schema}
        names = {name: ours for name, ours in inputs.items() if ours is not None}
        if not (names and step.is_row_wise):
            return table, set()
        steps.append(bottom)
    pruned, met = bottom, set[int]()
    if isinstance(bottom, Concat):
        parents, meets = zip(*(_pruned(p, conditions, names) for p in bottom.parents), strict=True)
        if _agree_in_types(parents, names.values()):
            pruned = bottom if parents == bottom.parents else Concat(parents)
            met = set.intersection(*meets)
    elif isinstance(bottom, Partitioned):
        pruned, met = _pruned_files(bottom, conditions, names)
    if pruned is bottom:
        return table, met
    for step in reversed(steps):
        pruned = step.with_parents([pruned])
    return pruned, met


def _agree_in_types(tables: Sequence[Table], columns: Collection[str]) -> bool:
    """A condition may say something else of a value once that has been widened."""
    schemas = [checked(table).schema for table in tables]
    return all(schema.get(name) == schemas[0].get(name) for schema in schemas for name in columns)


def _pruned_files(
    source: Partitioned, conditions: Sequence[pl.Expr], names: Mapping[str, str]
) -> tuple[Partitioned, set[int]]:
    keys = {name: key for name, key in names.items() if key in source.keys}
    usable = [c for c in conditions if keys.keys() >= set(c.meta.root_names()) != set()]
    keys = {name: keys[name] for condition in usable for name in condition.meta.root_names()}
    if not keys:
        return source, set()
    pruned, all_pass = source.pruned(set(keys.values()), partial(_judge, usable, keys))
    return pruned, set(map(id, usable if all_pass else ()))


def _judge(
    conditions: Sequence[pl.Expr], keys: Mapping[str, str], by_key: pl.DataFrame
) -> Mask | None:
    frame = pl.DataFrame({name: by_key.get_column(key) for name, key in keys.items()})
    with contextlib.suppress(TabloadError, pl.exceptions.PolarsError):
        verdict = pl.all_horizontal(conditions).fill_null(False)
        if Evaluator(frame.schema, [verdict]).outputs and is_row_wise(verdict, frame.schema):
            return frame.select(verdict).to_series().to_numpy()
    return None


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
                parents[0] if getattr(one, "tag", "") == "cache" else one.with_parents(parents)
            )
    return made[0]
