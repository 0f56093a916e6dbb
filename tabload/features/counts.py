"""Count a column's values, and append the frequent ones to a vocabulary."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np
import polars as pl

from tabload.errors import SchemaError
from tabload.features.codes import Lookup, integer_type, joined
from tabload.features.elements import elements
from tabload.features.encoder import Encoder, Json
from tabload.kernels.key_table import KeyTable

_PATIENCE_SECONDS = 0.003  # for another thread that is counting the same column


@dataclass(frozen=True, eq=False)
class Counted(Encoder):
    """A vocabulary and its counts. Only `lookup` goes into expressions, and so into cache keys."""

    lookup: Lookup
    counts: pl.Series  # in order of code, and null where unknown
    given: int | None = None  # how many of the first values came from `values=`

    @classmethod
    def unseen(cls, values: pl.Series | None) -> Counted:
        """Where a fit starts: from the given values, or from none."""
        if values is None:
            return cls(Lookup(joined()), pl.Series(dtype=pl.Int64))
        return cls(Lookup(values), pl.Series(np.zeros(len(values), np.int64)), len(values))

    @classmethod
    def unknown(cls, lookup: Lookup) -> Counted:
        return cls(lookup, pl.Series(dtype=pl.Int64).clear(len(lookup.values)))

    @classmethod
    def restore(cls, state: Json) -> Counted:
        values = state["values"]
        types = set(map(type, values))
        if not isinstance(values, list) or not (types <= {str} or types == {int}):
            raise ValueError("a vocabulary must be a list of strings, or of integers")
        dtype = integer_type(min(values), max(values)) if int in types else pl.String
        series = pl.Series(values, dtype=dtype)
        if series.n_unique() < len(series):
            raise ValueError("a vocabulary holds a value twice")
        if "counts" not in state:
            return cls.unknown(Lookup(series))
        counts, given = state["counts"], state.get("given")
        if not isinstance(counts, list) or not set(map(type, counts)) <= {int, type(None)}:
            raise ValueError("counts must be a list of integers")
        counts = pl.Series(counts, dtype=pl.Int64)
        if len(counts) != len(series) or (counts < 0).any():
            raise ValueError("each value must have one count, which is not negative")
        if given is not None and not (type(given) is int and 0 <= given <= len(series)):
            raise ValueError("the number of given values must be within the vocabulary")
        return cls(Lookup(series), counts, given)

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        return self.lookup.expr(source, dtype)

    def state(self) -> Json:
        # Readers from before these keys ignore them and give the same codes, so the format's
        # version is the same.
        state = self.lookup.state()
        if self.given is not None or self.counts.null_count() < len(self.counts):
            state["counts"] = self.counts.to_list()
        return state if self.given is None else state | {"given": self.given}


class Counts:
    """Counts values in memory that follows the number of distinct ones.

    The result is `before` with those counts added, and then up to `room` new values.
    """

    def __init__(
        self, name: str, dtype: type[pl.DataType], before: Counted, min_count: int, room: int | None
    ) -> None:
        self._name, self._dtype, self._before = name, dtype, before
        self._min_count, self._room = min_count, room
        self._counts = KeyTable(dtype)
        self._counting = threading.Lock()

    def scan(self, values: pl.Series) -> None:
        values, amounts = elements(values).alias("value").cast(self._dtype), None
        if not self._counting.acquire(timeout=_PATIENCE_SECONDS):
            # Count meanwhile, so that only the distinct values wait for their turn.
            own = KeyTable(self._dtype)
            own.add(values)
            values, amounts = own.items()
            self._counting.acquire()
        try:
            self._counts.add(values, amounts)
        finally:
            self._counting.release()

    def update(self, scanned: None) -> None: ...

    def finish(self) -> Counted:
        values, counts = self._counts.items()
        self._counts = KeyTable(self._dtype)
        lookup, wanted = self._before.lookup, counts >= self._min_count
        seen_again = np.zeros(len(lookup.values), np.int64)
        if len(lookup.values):
            positions = lookup.positions(values)
            known = positions >= 0
            seen_again[positions[known]] = counts[known]
            wanted &= ~known
        new = np.flatnonzero(wanted & (self._room != 0))
        new = new[values.gather(new).arg_sort().to_numpy()]
        new = new[np.argsort(-counts[new], kind="stable")][: self._room]
        if len(new):
            try:
                lookup = Lookup(joined(lookup.values, values.gather(new)))
            except OverflowError as error:
                raise SchemaError(f"in the vocabulary of column {self._name!r}, {error}") from None
        # An unknown count stays null: a part of it would pass for the whole.
        totals = [self._before.counts + pl.Series(seen_again), pl.Series(counts[new])]
        return Counted(lookup, pl.concat(totals, rechunk=True), self._before.given)
