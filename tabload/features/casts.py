"""Encoding a column whose type is not the one that it had in training.

Types are known only when polars plans a query, so these are callbacks for `pipe_with_dtype`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import polars as pl

from tabload.features.dtypes import family, holds, typed_nulls
from tabload.features.elements import map_elements, with_elements
from tabload.features.encoder import Encoder
from tabload.features.expressions import with_casts
from tabload.internals.polars import pipe_one
from tabload.plan.tensors import innermost

#: What `pl.pipe_with_dtype` passes to its callback.
Typed = Sequence[tuple[pl.Expr, pl.DataType]]

_UNKNOWN = (pl.Null, pl.Object)


class Callback:
    """Like `functools.partial`, but its arguments count in every cache key.

    With `cache(version=...)`, a partial or a bound method counts only by its code, so a cache
    would outlive a new fit.
    """

    def __init__(self, function: Callable[..., pl.Expr], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, *piped: object) -> pl.Expr:
        return self._function(*self._arguments, *piped)

    def expressions(self) -> list[pl.Expr]:
        """Those among its arguments. A disk cache looks in them for the user's functions."""
        found: list[object] = []
        for argument in self._arguments:
            found += argument.values() if isinstance(argument, dict) else [argument]
        return [item for item in found if isinstance(item, pl.Expr)]


def cast_and_encode(
    encoder: Encoder, trained: pl.DataType | None, source: pl.Expr, dtype: pl.DataType
) -> pl.Expr:
    """Encode `source`. `trained` is its type in training, if that is known."""
    if trained is None or dtype == trained or innermost(trained) in _UNKNOWN:
        return encoder.expr(source, dtype)
    name, dtype = source.meta.output_name(), typed_nulls(dtype, trained)
    source = source.cast(dtype)
    stored, given = innermost(trained), innermost(dtype)
    if stored.is_float() and given.is_numeric() and stored != pl.Float64:
        # 0.1 is below a bucket's edge at the float32 nearest to it, unless it is rounded too.
        if dtype.is_nested():
            source = map_elements(source, dtype, partial(_round, stored), pl.Float64)
        else:
            rounded = source.cast(stored)
            source = pl.when(rounded.is_finite()).then(rounded.cast(pl.Float64)).otherwise(source)
    encoded = encoder.expr(source, dtype)
    if given != pl.Null and family(given) != family(stored):
        _warn_of_type(name, dtype, trained)
    return encoded


def compute_and_encode(
    expr: pl.Expr, trained_types: Sequence[pl.DataType], encode: Callback, columns: Typed
) -> pl.Expr:
    """Cast the `columns` that `expr` reads to their training types, compute it, and encode it.

    The type matters to the result: Int8 overflows, a time's number depends on its unit, and a
    bare null has no `.str`. polars may refuse `expr` before the casts, so it is not piped in.
    """
    return _as_in_training(expr, trained_types, columns, lambda way: pipe_one(way, encode))


def compute_and_encode_once(
    expr: pl.Expr, trained_types: Sequence[pl.DataType], encode: Callback, columns: Typed
) -> pl.Expr:
    """The same, for an encoder that might refuse a value of the branch that is not taken."""
    return pipe_one(_as_in_training(expr, trained_types, columns, lambda way: way), encode)


def _as_in_training(
    expr: pl.Expr,
    trained_types: Sequence[pl.DataType],
    columns: Typed,
    finish: Callable[[pl.Expr], pl.Expr],
) -> pl.Expr:
    wider: dict[str, pl.DataType] = {}
    narrower: dict[str, pl.DataType] = {}
    fits = []
    for (source, given), trained in zip(columns, trained_types, strict=True):
        if given == trained or innermost(trained) in _UNKNOWN:
            continue
        name, typed = source.meta.output_name(), typed_nulls(given, trained)
        if family(typed) != family(trained):
            _warn_of_type(name, given, trained)
            wider[name] = typed
        elif holds(trained, typed):
            wider[name] = trained
        else:
            narrower[name] = trained
            fits.append(_fits(source.cast(typed), typed, trained))
    widened = with_casts(expr, wider, strict=True)
    if not narrower:
        return finish(widened)
    # A value that the training type cannot hold was never seen, and is computed as it is.
    exact = with_casts(widened, narrower, strict=False)
    return pl.when(*fits).then(finish(exact)).otherwise(finish(widened))


def _round(stored: pl.DataType, numbers: pl.Series) -> pl.Series:
    rounded = numbers.cast(stored).cast(pl.Float64)
    return rounded.zip_with(rounded.is_finite(), numbers.cast(pl.Float64))


def _fits(source: pl.Expr, given: pl.DataType, trained: pl.DataType) -> pl.Expr:
    stored = source.cast(trained, strict=False)
    if trained.is_float():
        return stored.is_finite().eq_missing(source.is_finite())
    if innermost(trained).is_float():
        after = map_elements(stored, trained, pl.Series.is_finite, pl.Boolean)
        before = map_elements(source, given, pl.Series.is_finite, pl.Boolean)
        return after.cast(with_elements(given, pl.Boolean), strict=False).eq_missing(before)
    return stored.cast(given, strict=False).eq_missing(source)


def _warn_of_type(name: str, given: pl.DataType, trained: pl.DataType) -> None:
    warnings.warn(
        f"column {name!r} is {given}, but the feature was fitted on {trained}, so the same value "
        "may be encoded differently. Cast the column before applying the feature.",
        stacklevel=2,
    )
