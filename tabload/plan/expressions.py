"""Asking polars about expressions: what they read, what they give, and how far they look."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl
import polars.selectors as cs

from tabload.errors import SchemaError, StepError
from tabload.internals import polars as internals
from tabload.internals.polars import Schema
from tabload.plan.operations import EXPLODED_WINDOW, NEEDS_SCHEMA, UNSEEDED, operations

# polars calls these row-separable, but a row's value depends on the rows before it.
_DEPENDS_ON_EARLIER_ROWS = {"Sample", "Random", "Categorical"}
_MOVES_VALUES = {
    *("Sort", "SortBy", "Reverse", "Gather", "Random", "Append"),
    *("TopK", "TopKBy", "Shift", "ShiftAndFill", EXPLODED_WINDOW),
}
_REVEALS_CODES = {"ToPhysical", "Cast", "Hash"}
# With fewer rows, polars' threads spend longer on waking, and on the GIL, than on the work.
_PARALLEL_ROWS = 1 << 14
# Handing polars a schema takes time for each column, so a step's expressions share one frame.
_RECENT_FRAMES: collections.deque[tuple[Schema, pl.LazyFrame]] = collections.deque(maxlen=4)


class Expanded(NamedTuple):
    """One output of an expression, with no selector left in it."""

    expr: pl.Expr
    dtype: pl.DataType


def column(name: str) -> pl.Expr:
    """The column of exactly this name, even one that polars would take for a pattern."""
    return cs.by_name(name).as_expr() if _is_pattern(name) else pl.col(name)


def selector(columns: Iterable[Any], strict: bool) -> cs.Selector:
    """Names, patterns and selectors as one selector, as polars reads the arguments of `drop`."""
    chosen: cs.Selector = cs.by_name()
    for one in columns:
        if isinstance(one, str) and _is_pattern(one):
            chosen |= pl.col(one).meta.as_selector()
        elif isinstance(one, str):
            chosen |= cs.by_name(one, require_all=strict)
        elif isinstance(one, pl.Expr) and one.meta.is_column_selection():
            chosen |= one.meta.as_selector()
        else:
            raise TypeError(f"expected a column's name or a selector, not {one!r}")
    return chosen


def _is_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def expand(expr: pl.Expr, schema: Schema) -> dict[str, Expanded]:
    """The outputs of `expr` by name. It raises polars' own errors."""
    frame = next((frame for known, frame in _RECENT_FRAMES.copy() if known is schema), None)
    if frame is None:
        frame = internals.planning_frame(schema)
        _RECENT_FRAMES.append((schema, frame))
    parts: list[pl.Expr] = []

    def keep(inputs: Sequence[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
        parts.append(inputs[0][0])
        return inputs[0][0]

    outputs = frame.select(internals.pipe_with_dtype([expr], keep)).collect_schema()
    return {name: Expanded(part, outputs[name]) for name, part in zip(outputs, parts, strict=True)}


def resolve(expr: pl.Expr, schema: Schema) -> dict[str, Expanded]:
    """Like `expand`, but it raises `SchemaError`."""
    try:
        return expand(expr, schema)
    except pl.exceptions.ColumnNotFoundError as error:
        raise missing_column(str(error).splitlines()[0].split("; valid")[0], schema) from None
    except (pl.exceptions.PolarsError, SchemaError) as error:  # ours, from a feature's callback
        raise SchemaError(_reason(error)) from None


def is_unseeded(expr: pl.Expr) -> bool:
    return UNSEEDED in operations(expr).names


def may_reorder(expr: pl.Expr) -> bool:
    """Whether an expression that looks across rows may move values from one row to another."""
    return operations(expr).may_include(_MOVES_VALUES)


def is_length_preserving(expr: pl.Expr, schema: pl.Schema) -> bool:
    """Whether `expr` gives one value for each row."""
    parts = expand(expr, schema).values()
    return all(_ask(internals.is_length_preserving, part.expr, schema) for part in parts)


def is_row_wise(expr: pl.Expr, schema: pl.Schema) -> bool:
    """Whether running `expr` chunk by chunk gives the whole table's answer."""
    found, parts = operations(expr), [expr]
    if found.may_include(_DEPENDS_ON_EARLIER_ROWS):
        return False
    # polars keeps the return type that it first finds for a function, so that must be the real one.
    if found.may_include(NEEDS_SCHEMA) or found.hidden_types:
        parts = [part.expr for part in expand(expr, schema).values()]
    if not all(_ask(_splits_into_chunks, part, schema) for part in parts):
        return False
    # A Categorical's codes follow the order in which its values were first seen.
    dtypes = [*_columns_read(parts, schema).values()] if found.may_include(_REVEALS_CODES) else []
    for node in found.hidden_types:
        try:
            dtypes += (part.dtype for part in resolve(node, schema).values())
        except SchemaError:  # it needs its context, as in list.eval
            if found.may_include(_REVEALS_CODES - {"Cast"}):
                return False
    return not any(map(has_categories, dtypes))


def _splits_into_chunks(expr: pl.Expr, schema: Schema) -> bool:
    return internals.is_row_separable(expr, schema) and (
        internals.is_length_preserving(expr, schema) or internals.is_scalar(expr, schema)
    )


def _ask(question: Callable[[pl.Expr, Schema], bool], expr: pl.Expr, schema: Schema) -> bool:
    """Ask about an expanded expression, at a cost that does not grow with the table's width."""
    try:
        return question(expr, _columns_read([expr], schema))
    except pl.exceptions.PolarsError:  # it may take the type of a column that it does not read
        return question(expr, schema)


def _columns_read(expanded: Iterable[pl.Expr], schema: Schema) -> dict[str, pl.DataType]:
    return {n: schema[n] for expr in expanded for n in expr.meta.root_names() if n in schema}


def has_categories(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(has_categories(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List | pl.Array):
        return has_categories(dtype.inner)
    return isinstance(dtype, pl.Categorical)


class Evaluator:
    """Expressions over one schema, of which any outputs can be computed from just their inputs."""

    def __init__(self, schema: pl.Schema, exprs: Sequence[pl.Expr]) -> None:
        self._schema = schema
        self._parts: dict[str, Expanded] = {}
        for expr in exprs:
            parts = resolve(expr, schema)
            for name in filter(self._parts.__contains__, parts):
                raise duplicate_output(_untagged(name))
            self._parts |= parts
        self.outputs = pl.Schema({n: p.dtype for n, p in self._parts.items()}, check_dtypes=False)
        self._inputs: dict[tuple[str, ...], list[str]] = {}
        self._self_contained: dict[tuple[str, ...], bool] = {}

    def inputs(self, outputs: Sequence[str]) -> list[str]:
        """The columns that these outputs read, in the table's order."""
        if (key := tuple(outputs)) not in self._inputs:
            read = _columns_read(self._exprs(outputs), self._schema)
            self._inputs[key] = [n for n in self._schema if n in read] if len(read) > 1 else [*read]
        return self._inputs[key]

    def evaluate(self, frame: pl.DataFrame, outputs: Sequence[str]) -> pl.DataFrame:
        """`frame` holds `inputs(outputs)`. If every output is a scalar, the result has one row."""
        query, names = frame.lazy(), frame.columns
        is_whole = len(names) == len(self._schema) and names == self._schema.names()
        if not (is_whole or self._is_self_contained(query, outputs)):
            # polars gets the whole schema, but it never builds the stand-ins.
            places = {name: i for i, name in enumerate(names)}
            absent = {name: dtype for name, dtype in self._schema.items() if name not in places}
            places.update((name, i) for i, name in enumerate(absent, frame.width))
            query = query.with_columns(pl.lit(None, dtype).alias(n) for n, dtype in absent.items())
            query = query.select(pl.nth([places[name] for name in self._schema]))
        select = query.select_seq if frame.height < _PARALLEL_ROWS else query.select
        result = select(self._exprs(outputs)).collect(engine="in-memory")
        for key, dtype in zip(outputs, result.dtypes, strict=True):
            if dtype != self.outputs[key]:  # a store would read its bits as the promised type
                raise StepError(
                    f"polars said that {_untagged(key)!r} would be {self.outputs[key]}, but "
                    f"computed {dtype}. Cast that expression's inputs to one type."
                )
        return result

    def _exprs(self, outputs: Sequence[str]) -> list[pl.Expr]:
        return [self._parts[name].expr for name in outputs]

    def _is_self_contained(self, inputs: pl.LazyFrame, outputs: Sequence[str]) -> bool:
        """False if an output may take its type from another column, through `pl.dtype_of`."""
        if (key := tuple(outputs)) not in self._self_contained:
            exprs, dtypes = self._exprs(outputs), None
            # polars prints every use of it but the return type of a Python function.
            if not any("dtype_of(" in str(expr) for expr in exprs):
                with contextlib.suppress(pl.exceptions.PolarsError):
                    dtypes = inputs.select(exprs).collect_schema().dtypes()
            self._self_contained[key] = dtypes == [self.outputs[name] for name in outputs]
        return self._self_contained[key]


def outputs_without(column: str, expr: pl.Expr, schema: pl.Schema) -> list[str] | None:
    """If a selector in `expr` takes in `column`, the outputs that there would be without it."""
    if operations(expr).may_include(NEEDS_SCHEMA):
        with contextlib.suppress(SchemaError):  # then the expression asks for it by name
            if column in _columns_read((p.expr for p in resolve(expr, schema).values()), schema):
                return list(resolve(expr, {n: dtype for n, dtype in schema.items() if n != column}))
    return None


def duplicate_output(name: str) -> SchemaError:
    return SchemaError(f"two outputs are named {name!r}. Rename one with .alias().")


def missing_column(problem: str, schema: Schema) -> SchemaError:
    names = [repr(name) for name in schema]
    more = f" and {len(names) - 200} more" if len(names) > 200 else ""
    return SchemaError(f"{problem}. The columns are {', '.join(names[:200])}{more}.")


@contextlib.contextmanager
def explained(locate: Callable[[], str | None]) -> Iterator[None]:
    """Report a failure of polars as tabload's, with the file that was being read."""
    try:
        yield
    except (pl.exceptions.PolarsError, OverflowError) as error:
        file = locate()
        where = f" in rows from {file} on" if file else ""
        raise StepError(f"an expression failed{where}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    return _untagged(str(error).split("Resolved plan until failure")[0].strip())


def _untagged(text: str) -> str:
    """Without the prefixes that keep the results of one step apart."""
    return re.sub(r"[#~]+\d+:", "", text)
