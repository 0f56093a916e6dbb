"""Check the `values=` of a `Vocabulary`, and match them to its columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, KeysView, Mapping, Set
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tabload.errors import SchemaError
from tabload.features.codes import NULL, Lookup, integer_type, joined
from tabload.features.dtypes import is_text

_EXPECTED = "a list, Series or array of strings or of integers"


class Given:
    """One vocabulary for every column, or one for each by name."""

    def __init__(self, values: object, *, shared: bool, max_size: int | None) -> None:
        self._shared = shared
        self._lookups: dict[str | None, Lookup]
        if not isinstance(values, Mapping):
            self._lookups = {None: Lookup(_checked("values", values, max_size))}
            return
        if not values or not all(isinstance(name, str) for name in values):
            raise TypeError(f"values must be {_EXPECTED}, or a dict of those by column name.")
        self._lookups = {
            name: Lookup(_checked(f"values[{name!r}]", listed, max_size))
            for name, listed in values.items()
        }
        first, *others = (lookup.values for lookup in self._lookups.values())
        if shared and not all(first.equals(other, check_dtypes=True) for other in others):
            raise ValueError(
                "a shared vocabulary has one list of values, but those of its columns differ. "
                "Pass one list, or leave out shared=True."
            )

    def check_columns(self, names: Collection[str]) -> None:
        if None not in self._lookups and self._lookups.keys() != set(names):
            raise ValueError(
                f"values has the keys {list(self._lookups)}, but the columns are {list(names)}. "
                "Give values for each column, and use another Vocabulary for those to be learned."
            )

    def lookup(self, name: str) -> Lookup:
        if name in self._lookups:
            return self._lookups[name]
        if len(self._lookups) > 1 and not self._shared:
            raise SchemaError(
                f"values has none for a column {name!r}, only for {list(self._lookups)}. Leave "
                "that column out, or give it one of these names with .alias()."
            )
        return next(iter(self._lookups.values()))

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        return self.lookup(source.meta.output_name()).expr(source, dtype)


def _checked(label: str, values: object, max_size: int | None) -> pl.Series:
    series = _series(label, values).alias("")
    if series.has_nulls():
        raise ValueError(f"{label} holds a null, which always has the code {NULL}. Leave it out.")
    if series.dtype == pl.Boolean:
        series = series.cast(pl.Int64)
    if len(series) and not (is_text(series.dtype) or series.dtype.is_integer()):
        raise TypeError(f"{label} must hold strings or integers, not {series.dtype}. Cast them.")
    series = joined(series)
    if series.n_unique() < len(series):
        twice = series.filter(series.is_duplicated()).unique(maintain_order=True).head(5).to_list()
        raise ValueError(
            f"{label} holds duplicates, such as {twice}, and a value has only one code. List each "
            "once."
        )
    if max_size is not None and len(series) > max_size:
        raise ValueError(
            f"{label} holds {len(series)} values, more than max_size={max_size}, and given values "
            "are never dropped. Raise max_size, or give fewer."
        )
    return series


def _series(label: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series | pa.Array | pa.ChunkedArray):
        return pl.Series(values)
    if isinstance(values, Set) and not isinstance(values, KeysView):
        raise TypeError(f"{label} is a set, which has no order to take codes from. Sort it.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"{label} must be {_EXPECTED}, in order of code, not {type(values).__name__}."
        )
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.ndim != 1:
            raise ValueError(f"{label} must have one dimension, not the shape {values.shape}.")
        if values.dtype.kind in "iub":
            # A copy, since polars would share memory that the caller may write to.
            return pl.Series(values.astype(values.dtype.newbyteorder("=")))
        values = values.tolist()
    return _from_list(label, list(values))


def _from_list(label: str, items: list[Any]) -> pl.Series:
    """polars would guess the type from the first item, and convert the others to it."""
    types = set(map(type, items))
    if type(None) in types:
        return pl.Series([None])  # for the same error as a Series with nulls
    if all(issubclass(kind, str) for kind in types):
        return pl.Series(items, dtype=pl.String)
    if not all(issubclass(kind, int | np.integer | np.bool_) for kind in types):
        found = " and ".join(sorted(kind.__name__ for kind in types))
        raise TypeError(f"{label} must hold only strings or only integers, not {found}. Cast them.")
    items = list(map(int, items))
    try:
        return pl.Series(items, dtype=integer_type(min(items), max(items)))
    except OverflowError as error:
        raise ValueError(f"in {label}, {error}") from None
