"""The arguments of `select` and `with_columns`, with `tl.stack`, `tl.arrow` and `tl.tensor`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch

from tabload.indices import positive
from tabload.internals.polars import as_subclass, pipe_one
from tabload.plan.stacking import tight_stack
from tabload.plan.tensors import conversion, innermost, unknown_size

Expressions = str | pl.Expr | Iterable[str | pl.Expr]

_TORCH_TYPES: dict[object, type[pl.DataType]] = {
    torch.bool: pl.Boolean,
    **{getattr(torch, f"float{bits}"): getattr(pl, f"Float{bits}") for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): getattr(pl, f"Int{bits}") for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): getattr(pl, f"UInt{bits}") for bits in (8, 16, 32, 64)},
}


class AsTensor(NamedTuple):
    """What `tl.tensor` asked of an expression."""

    shape: tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Term:
    """One argument: an expression, or the several of a stack. Its fields go into cache keys."""

    exprs: tuple[pl.Expr, ...]
    stacked: bool = False
    name: str | None = None  # a stack's; other terms are named by their expression
    dtype: pl.DataType | None = None
    arrow: bool = False

    def named(self, name: str) -> Term:
        if self.stacked:
            return replace(self, name=name)
        return replace(self, exprs=(self.exprs[0].alias(name),))

    def parts(self) -> list[tuple[pl.Expr, AsTensor | None]]:
        return [(expr, None) for expr in self.exprs]

    def plain(self) -> pl.Expr:
        """The same values, for polars alone to compute."""
        if not self.stacked:
            [(expr, asked)] = self.parts()
            return expr if asked is None else pipe_one(expr, partial(_plain_tensor, asked.shape))
        stacked = pl.concat_arr([_plain_part(*part, self.dtype) for part in self.parts()])
        return stacked if self.name is None else stacked.alias(self.name)


@dataclass(frozen=True, eq=False)
class _TensorTerm(Term):
    """A term with `tl.tensor` in it."""

    #: For each expression: the shape, None for its own, or False without `tl.tensor`.
    shapes: tuple[Any, ...] = ()

    def parts(self) -> list[tuple[pl.Expr, AsTensor | None]]:
        asked = (None if shape is False else AsTensor(shape) for shape in self.shapes)
        return list(zip(self.exprs, asked, strict=True))


def _term_of(parts: Sequence[tuple[pl.Expr, AsTensor | None]], **options: Any) -> Term:
    exprs = tuple(expr for expr, _ in parts)
    if all(asked is None for _, asked in parts):
        return Term(exprs, **options)
    shapes = tuple(False if asked is None else asked.shape for _, asked in parts)
    return _TensorTerm(exprs, shapes=shapes, **options)


def _plain_part(expr: pl.Expr, asked: AsTensor | None, element: pl.DataType | None) -> pl.Expr:
    if asked is None:
        return expr if element is None else expr.cast(element)
    shaped = pipe_one(expr, partial(_plain_tensor, asked.shape))
    return pipe_one(shaped, partial(_flat, element))


def _plain_tensor(shape: tuple[int, ...] | None, expr: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    name = expr.meta.output_name()
    if (convert := conversion(name, dtype, shape, None)) is None:
        return expr
    if convert.shape is None:
        raise unknown_size(name)
    return expr.map_batches(convert, convert.dtype, is_elementwise=True)


def _flat(element: pl.DataType | None, expr: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """An Array as a stack of its own, since a null one would null all of a `concat_arr` row."""
    if not isinstance(dtype, pl.Array):
        return _plain_part(expr, None, element)
    element = innermost(dtype) if element is None else element
    flat = pl.Array(element, math.prod(dtype.shape))
    return expr.map_batches(partial(_stacked_alone, element), flat, is_elementwise=True)


def _stacked_alone(element: pl.DataType, column: pl.Series) -> pl.Series:
    return tight_stack(column.name, [column], [column.name], element)


class _Marked(pl.Expr):
    """An ordinary expression to polars, from which tabload can take the `Term` back."""

    term: Term

    def alias(self, name: str) -> pl.Expr:
        return _mark(self.term.named(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _mark, (self.term,)


def _mark(term: Term) -> pl.Expr:
    marked = as_subclass(term.plain(), _Marked)
    marked.term = term
    return marked


def stack(
    *exprs: Expressions, dtype: pl.DataType | type[pl.DataType] | torch.dtype | None = None
) -> pl.Expr:
    """Join columns into one, which arrives as a row-major `[B, k]` tensor.

    A column of numbers takes one position. An `Array` column, such as an embedding, takes one
    for each of its numbers, and so does `tl.tensor(column, n)`. `dataset.stacks` names them all.

    Args:
        *exprs: Column names, expressions or selectors, or lists of them, in the order wanted.
        dtype: A polars or torch type to cast every column to. Overflow is an error, also from
            float64 to float32. Without it the columns must have one type, so no value changes.

    Returns:
        An expression for `select`, `with_columns` or `transform=`, to name by keyword or `.alias`.

    Examples:
        >>> table = tl.from_polars(pl.DataFrame({"age": [30], "taste": [[0.5, 0.25]]}))
        >>> table = table.select(x=tl.stack("age", tl.tensor("taste", 2), dtype=pl.Float32))
        >>> table[:]["x"]
        tensor([[30.0000,  0.5000,  0.2500]])
        >>> table.stacks
        {'x': ['age', 'taste[0]', 'taste[1]']}
    """
    terms = parse(exprs)
    if not terms:
        raise ValueError("tl.stack needs at least one column")
    target = None
    if dtype is not None:
        chosen: Any = _TORCH_TYPES.get(dtype, dtype)
        if not any(chosen == known for known in _TORCH_TYPES.values()):
            raise TypeError(
                f"dtype must be a number or bool type, such as pl.Float32 or torch.int64, "
                f"not {dtype!r}. Cast to others, such as bfloat16, in the loader's transform."
            )
        target = chosen.base_type()()
    parts: list[tuple[pl.Expr, AsTensor | None]] = []
    for term in terms:
        # A stack in a stack gives its own columns, which it may cast to another type first.
        parts += term.parts() if term.dtype in (None, target) else _cast_parts(term)
    return _mark(_term_of(parts, stacked=True, dtype=target))


def arrow(expr: str | pl.Expr) -> pl.Expr:
    """Deliver a column as a `pyarrow.Array` instead of as a tensor.

    The array keeps its nulls, decimals and time zone, so it suits ids and other values that are
    written back beside predictions.

    Args:
        expr: A column's name, or one expression. That may be a selector for several columns.

    Returns:
        An expression for `select`, `with_columns` or `transform=`, to name by keyword or `.alias`.

    Examples:
        >>> table = tl.from_polars(pl.DataFrame({"id": [7, None]}))
        >>> table.select(tl.arrow("id"))[:]["id"].to_pylist()
        [7, None]
    """
    return _mark(replace(_only(parse([expr]), "arrow"), arrow=True))


def tensor(expr: str | pl.Expr, shape: int | Sequence[int] | None = None) -> pl.Expr:
    """Deliver a column as tensors. It is the opposite of `tl.arrow`.

    With a `shape`, lists of that many numbers become one `[B, *shape]` tensor. Without one,
    Arrow, Ray and Hugging Face tensor columns take their own shape, Spark ML vectors become
    dense, a list of arrays becomes a `Ragged` with `[n, d]` values, and a list of numeric structs
    becomes a dict of `Ragged`. A column that already arrives as tensors stays as it is.

    Args:
        expr: A column's name, or one expression. That may be a selector for several columns.
        shape: The shape of one row, as a number or a tuple. Reading a row of another length is
            an error. Lists that are nested as deep as the shape must match it at each depth.

    Returns:
        An expression for `select`, `with_columns` or `transform=`, to name by keyword or `.alias`.

    Examples:
        >>> table = tl.from_polars(pl.DataFrame({"pixels": [[1, 2, 3, 4], [5, 6, 7, 8]]}))
        >>> table.select(tl.tensor("pixels", (2, 2)))[:]["pixels"].shape
        torch.Size([2, 2, 2])
    """
    term, asked = _only(parse([expr]), "tensor"), AsTensor(_shape(shape))
    if shape is None and (term.stacked or isinstance(term, _TensorTerm)):
        return _mark(replace(term, arrow=False))
    if term.stacked:
        term = _term_of(_cast_parts(term), stacked=True, name=term.name)
    return _mark(_term_of([(term.plain(), asked)]))


def _cast_parts(stack: Term) -> list[tuple[pl.Expr, AsTensor | None]]:
    """A stack's parts in its type. They go through `tl.tensor`, since `cast` refuses an Array."""
    return [(_plain_part(e, how or AsTensor(None), stack.dtype), None) for e, how in stack.parts()]


def _only(terms: Sequence[Term], function: str) -> Term:
    if len(terms) != 1:
        raise TypeError(
            f"tl.{function} takes one expression. For several columns, use pl.col(a, b)."
        )
    return terms[0]


def _shape(shape: Any) -> tuple[int, ...] | None:
    if shape is None:
        return None
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    if not sizes:
        raise ValueError("shape needs at least one size. Leave it out for a column's own shape.")
    return tuple(positive(size, "each size in shape") for size in sizes)


def parse(exprs: Iterable[Any], named: Mapping[str, Any] | None = None) -> tuple[Term, ...]:
    """Read arguments as polars does: text names columns, and other values are literals."""
    positional = list(flatten(exprs))
    for expr in positional:
        if isinstance(expr, int | np.integer) and not isinstance(expr, bool):
            warnings.warn(
                f"{expr} is taken for a constant, not a column. Column names are text, pandas' "
                f"integer ones too: write '{expr}' for the column, or pl.lit({expr}) for the "
                "constant.",
                stacklevel=4,
            )
            break
    return (
        *map(_term, positional),
        *(_term(expr).named(name) for name, expr in (named or {}).items()),
    )


def flatten(exprs: Iterable[Any]) -> Iterator[Any]:
    for expr in exprs:
        if isinstance(expr, Mapping):
            raise TypeError("pass a dict of expressions as keywords: select(**columns)")
        if isinstance(expr, Iterable) and not isinstance(
            expr, str | bytes | pl.Series | np.ndarray
        ):
            yield from expr
        else:
            yield expr


def _term(expr: Any) -> Term:
    if isinstance(expr, _Marked):
        return expr.term
    if isinstance(expr, pl.Expr):
        return Term((expr,))
    if callable(getattr(expr, "exprs", None)):
        raise TypeError(f"pass this {type(expr).__name__}'s expressions: call .exprs() on it")
    if isinstance(expr, list | tuple) and any(isinstance(item, pl.Expr) for item in expr):
        raise TypeError(
            "one column takes one expression, not a list of them. Join them with tl.stack(exprs), "
            "or pick one, as in exprs[0]."
        )
    if callable(expr):
        raise TypeError(f"expected a polars expression, not {expr!r}. Use map_batches for that.")
    return Term((pl.col(expr) if isinstance(expr, str) else pl.lit(expr),))
