"""Comparing a column's type with the one that it had in training, and saving types as text."""

from __future__ import annotations

import ast
from typing import Any, cast

import polars as pl

from tabload.plan.tensors import innermost

_BITS: dict[object, int] = {
    pl.Boolean: 1,
    **{getattr(pl, f"Int{bits}"): bits - 1 for bits in (8, 16, 32, 64, 128)},
    **{getattr(pl, f"UInt{bits}"): bits for bits in (8, 16, 32, 64, 128)},
}
_FLOATS = [pl.Float16, pl.Float32, pl.Float64]


def is_text(dtype: Any) -> bool:
    # A Categorical with categories of its own does not equal `pl.Categorical`.
    return dtype.base_type() in (pl.String, pl.Categorical, pl.Enum)


def typed_nulls(given: Any, trained: Any) -> pl.DataType:
    """Replace each Null in `given` (the type of a bare null, or inside `[]`) from `trained`."""
    if given == pl.Null:
        given = trained
    elif isinstance(given, pl.List | pl.Array) and isinstance(trained, pl.List | pl.Array):
        inner = typed_nulls(given.inner, trained.inner)
        given = pl.Array(inner, given.size) if isinstance(given, pl.Array) else pl.List(inner)
    elif isinstance(given, pl.Struct) and isinstance(trained, pl.Struct):
        known = trained.to_schema()
        given = pl.Struct(
            {f.name: typed_nulls(f.dtype, known.get(f.name, f.dtype)) for f in given.fields}
        )
    return cast(pl.DataType, given)


def family(dtype: Any) -> str:
    """Types of one family are ways of storing the same values."""
    if isinstance(dtype, pl.List | pl.Array):
        return f"lists of {family(dtype.inner)}"
    if isinstance(dtype, pl.Struct):
        return str({field.name: family(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.Datetime):
        return "instants" if dtype.time_zone else "local times"
    if is_text(dtype):
        return "text"
    return "numbers" if dtype.is_numeric() or dtype == pl.Boolean else str(dtype.base_type())


def holds(trained: Any, given: Any) -> bool:
    """Whether any value of `given` could have been stored as `trained`, a type of its family."""
    trained, given = innermost(trained), innermost(given)
    if trained == given:
        return True
    if isinstance(trained, pl.Struct):
        pairs = zip(trained.fields, given.fields, strict=True)
        return all(holds(ours.dtype, theirs.dtype) for ours, theirs in pairs)
    if trained.is_float():
        return not given.is_float() or _FLOATS.index(given) < _FLOATS.index(trained)
    if trained.base_type() in _BITS and given.base_type() in _BITS:
        keeps_sign = trained.is_signed_integer() or not given.is_signed_integer()
        return keeps_sign and _BITS[given.base_type()] <= _BITS[trained.base_type()]
    return family(trained) != "numbers" and trained != pl.Enum


def from_text(text: str) -> pl.DataType:
    """The type that prints as `text`, or Object if it is not one of polars'. Nothing is run."""

    def build(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):  # categories print their width as `pl.UInt8`
            node = ast.Name(node.attr)
        if isinstance(node, ast.Name):
            found = getattr(pl, node.id)
            if found is not pl.Categories and not issubclass(found, pl.DataType):
                raise TypeError(node.id)
            return found
        if isinstance(node, ast.Call):
            options = {str(option.arg): build(option.value) for option in node.keywords}
            return build(node.func)(*map(build, node.args), **options)
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {build(key): build(value) for key, value in pairs if key}
        return ast.literal_eval(node)

    try:
        found = build(ast.parse(text, mode="eval").body)
        return pl.Schema({"": found() if isinstance(found, type) else found})[""]
    except (AttributeError, SyntaxError, TypeError, ValueError, pl.exceptions.PolarsError):
        return pl.Object()
