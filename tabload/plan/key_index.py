"""Finding the rows of a table by their keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from tabload.errors import SchemaError
from tabload.forking import require_polars
from tabload.indices import Rows
from tabload.kernels.key_table import KeyTable

ABSENT = -1
# Integers that are this far apart on average, or closer, are looked up in an array and not hashed.
_SPARSEST = 8


def key_kind(name: str, dtype: pl.DataType) -> str:
    """Columns of one kind can be matched with each other."""
    if dtype.base_type() in (pl.String, pl.Categorical, pl.Enum):
        return "strings"
    if dtype.is_integer():
        return "integers"
    if dtype.is_temporal() or dtype == pl.Boolean:
        return str(dtype)
    raise SchemaError(
        f"column {name!r} ({dtype}) cannot be a key. Use integers, strings or times. After "
        "sliding, only a by= or static= column is one."
    )


class KeyIndex:
    """A null matches nothing, as in polars. Threads may share it."""

    def __init__(self, keys: pl.DataFrame) -> None:
        """Raises `SchemaError` if a key is repeated."""
        columns = [_comparable(column) for column in keys]
        # Each further column is paired with the code of those before it, so no number overflows.
        self._pairings: list[tuple[_Positions, _Positions]] = []
        combined = columns[0]
        for column in columns[1:]:
            pairing = _Positions(combined.unique()), _Positions(column.unique())
            self._pairings.append(pairing)
            combined = _paired(*pairing, combined, column)
        self._rows = _Positions(combined)
        repeated = self._rows.find(combined) != np.arange(len(combined))
        if (repeated := repeated & combined.is_not_null().to_numpy()).any():
            key = keys.row(int(repeated.argmax()), named=True)
            raise SchemaError(
                f"the key {', '.join(f'{name}={value!r}' for name, value in key.items())} is "
                "repeated, and a table that is joined or looked up needs one row for each. Drop "
                "or aggregate the repeats first, as with polars' unique or group_by."
            )

    def find(self, keys: Sequence[pl.Series]) -> Rows:
        """Each key's row, or `ABSENT`."""
        combined, *others = map(_comparable, keys)
        for pairing, column in zip(self._pairings, others, strict=True):
            combined = _paired(*pairing, combined, column)
        return self._rows.find(combined)

    def find_integers(self, keys: np.ndarray[Any, Any]) -> Rows:
        """For an index of one column. Dense keys then need nothing of polars."""
        if self._rows.is_dense and keys.dtype != np.uint64:
            return self._rows.find_dense(keys)
        require_polars()
        return self.find([pl.Series(keys)])


class _Positions:
    """Where each value of one column is. For a repeated one, some other number."""

    def __init__(self, values: pl.Series) -> None:
        self.count = len(values)
        valid = np.flatnonzero(values.is_not_null().to_numpy())
        low, high = (values.min(), values.max()) if values.dtype == pl.Int64 else (None, None)
        self.is_dense = False
        if isinstance(low, int) and isinstance(high, int) and high - low <= _SPARSEST * len(valid):
            self.is_dense = True
            # The last place stands for every key outside the range.
            self._low, self._dense = low, np.full(high - low + 2, ABSENT, _narrowest(len(values)))
            self._dense[values.drop_nulls().to_numpy() - low] = valid
        else:
            self._table = KeyTable(values.dtype)
            self._table.add(values, np.arange(len(values)) + 2)  # its numbers must be positive

    def find(self, values: pl.Series) -> Rows:
        if self.is_dense:
            values = values.cast(pl.Int64, strict=False)
            found = self.find_dense(values.fill_null(0).to_numpy())
            if values.has_nulls():
                found[values.is_null().to_numpy()] = ABSENT
            return found
        self._table.find(values, found := np.empty(len(values), np.int64), null=1, absent=1)
        return found - 2

    def find_dense(self, values: np.ndarray[Any, Any]) -> Rows:
        places = np.subtract(values, self._low, dtype=np.int64).view(np.uint64)
        np.minimum(places, len(self._dense) - 1, out=places)
        found: Rows = self._dense.take(places.view(np.int64)).astype(np.int64, copy=False)
        return found


def _narrowest(rows: int) -> type[np.integer[Any]]:
    return np.int32 if rows < 2**31 else np.int64


def _comparable(column: pl.Series) -> pl.Series:
    column = column.alias("")  # polars takes "^a$" for a pattern
    if column.dtype in (pl.String, pl.UInt64, pl.Int128, pl.UInt128):
        return column
    if isinstance(column.dtype, pl.Categorical | pl.Enum):
        return column.cast(pl.String)
    return column.to_physical().cast(pl.Int64)


def _paired(first: _Positions, second: _Positions, left: pl.Series, right: pl.Series) -> pl.Series:
    one, other = first.find(left), second.find(right)
    pairs = pl.Series(one * second.count + other)
    return pairs.scatter(np.flatnonzero((one == ABSENT) | (other == ABSENT)), None)
