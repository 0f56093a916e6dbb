"""Features that turn strings and ids into rows of an embedding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

import polars as pl

from tabload.errors import SchemaError
from tabload.features.casts import Callback
from tabload.features.codes import NULL, UNSEEN, Hash, Lookup, key_type
from tabload.features.counts import Counted, Counts
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.expressions import needs_schema
from tabload.features.feature import Feature, at_least, parse
from tabload.features.given import Given
from tabload.features.training import TrainingInputs
from tabload.internals.polars import pipe_one


class Vocabulary(Feature):
    """int64 codes for strings or integers, or lists of them: 0 pads, 1 is null, 2 is unseen.

    Values get the codes from 3 up: the most frequent first, and ties in order of value. Those seen
    fewer than `min_count` times, or past the first `max_size`, count as unseen. Each column has its
    own vocabulary unless it is `shared`.

    `values` gives the vocabulary, in order of code: a list, Series or array, or a dict of those by
    column. `exprs` then works without a fit. A fit only counts them, and `min_count` and `max_size`
    limit what `Features.extend` appends.
    """

    # Defaults, which objects pickled by the first release rely on.
    _given: Given | None = None
    _learned: Mapping[str, Counted] | None = None

    def __init__(
        self,
        *inputs: str | pl.Expr,
        min_count: int = 1,
        max_size: int | None = None,
        shared: bool = False,
        values: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    ) -> None:
        super().__init__(inputs, shared=bool(shared))
        self._min_count = at_least(1, "min_count", min_count)
        self._max_size = None if max_size is None else at_least(1, "max_size", max_size)
        if values is not None:
            self._given = Given(values, shared=self._shared, max_size=self._max_size)
            if names := self._declared_columns():
                self._given.check_columns(names)

    @property
    def columns(self) -> list[str]:
        """The names that the inputs resolved to, in order."""
        return list(self._lookups())

    @property
    def values(self) -> dict[str, pl.Series]:
        """For each column, the values in order of code: code `i` stands for `values[i - 3]`."""
        return {name: lookup.values.alias(name) for name, lookup in self._lookups().items()}

    @property
    def counts(self) -> dict[str, pl.Series]:
        """For each column, how often each of its `values` was seen, by the fit and every extend.

        A shared vocabulary counts its columns together. A count is null if the value was loaded
        from a file without counts.
        """
        return {name: self._counted(name).counts.alias(name) for name in self._fitted().encoders}

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs."""
        return {name: len(values) + UNSEEN + 1 for name, values in self.values.items()}

    def exprs(self, *inputs: str | pl.Expr) -> list[pl.Expr]:
        if self._fit is not None or self._given is None:
            return super().exprs(*inputs)
        sources = parse(inputs) or self._inputs or ()
        return [pipe_one(source, Callback(Given.expr, self._given)) for source in sources]

    def _declared_columns(self) -> list[str]:
        """The names of the inputs, or none if it takes a table to know them."""
        inputs = self._inputs or ()
        return [] if any(map(needs_schema, inputs)) else [e.meta.output_name() for e in inputs]

    def _lookups(self) -> dict[str, Lookup]:
        if self._fit is None and self._given and (names := self._declared_columns()):
            return {name: self._given.lookup(name) for name in names}
        return cast(dict[str, Lookup], self._fitted().encoders)

    def _counted(self, name: str) -> Counted:
        return self._learned[name] if self._learned else Counted.unknown(self._lookups()[name])

    def _options(self) -> Json:
        return {"min_count": self._min_count, "max_size": self._max_size, "shared": self._shared}

    def _learners(self, columns: Mapping[str, pl.DataType]) -> dict[str, Learner]:
        if self._given:
            self._given.check_columns(columns)
        return super()._learners(columns)

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        if self._given is None:
            return self._counter(columns, Counted.unseen(None), self._max_size)
        values = self._given.lookup(next(iter(columns))).values
        return self._counter(columns, Counted.unseen(values), room=0)

    def _extender(self, columns: Mapping[str, pl.DataType]) -> Learner:
        """Like `_learner`, but it goes on from what these columns have learned."""
        before = self._counted(next(iter(columns)))
        room = None if self._max_size is None else max(self._max_size - len(before.counts), 0)
        return self._counter(columns, before, room)

    def _counter(
        self, columns: Mapping[str, pl.DataType], before: Counted, room: int | None
    ) -> Learner:
        for name, dtype in columns.items():
            before.lookup.check(name, dtype)
        types = {key_type(name, dtype) for name, dtype in columns.items()} - {pl.Null}
        if pl.String in types and len(types) > 1:
            raise SchemaError(
                f"the columns of a shared vocabulary mix strings and integers: {dict(columns)}. "
                "Cast them to one or the other."
            )
        common = pl.Int128 if len(types) > 1 else next(iter(types), pl.String)
        return Counts(next(iter(columns)), common, before, self._min_count, room)

    def _state(self, name: str) -> Json:
        return self._counted(name).state()

    def _restore(self, state: Json) -> Encoder:
        return Counted.restore(state)

    def _fitted_copy(
        self, encoders: dict[str, Encoder], training: TrainingInputs, inputs: list[pl.Expr] | None
    ) -> Self:
        # The counts stay out of the `Fitted`, which expressions hold and cache keys describe.
        learned = cast(dict[str, Counted], encoders)
        fitted = super()._fitted_copy({n: c.lookup for n, c in learned.items()}, training, inputs)
        fitted._learned = learned
        given = {n: c.lookup.values[: c.given] for n, c in learned.items() if c.given is not None}
        if given and self._given is None:  # loaded, and another fit must keep these values too
            fitted._given = Given(given, shared=self._shared, max_size=None)
        return fitted


class HashBuckets(Feature):
    """int64 codes below `cardinality` for strings or integers, or lists of them, by hashing.

    0 pads and 1 is null. A value's code depends on `seed` alone: not on the column, the integer
    width, the machine or the version. There is nothing to learn, so `exprs` works without a fit.
    """

    _reads_rows = False

    def __init__(self, *inputs: str | pl.Expr, cardinality: int, seed: int = 0) -> None:
        super().__init__(inputs, shared=True)
        self._hash = Hash(at_least(NULL + 2, "cardinality", cardinality), at_least(0, "seed", seed))
        if cardinality > 2**63:
            raise ValueError(f"cardinality must be at most 2**63, not {cardinality}.")

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs."""
        return dict.fromkeys(self.columns, self._hash.cardinality)

    def exprs(self, *inputs: str | pl.Expr) -> list[pl.Expr]:
        if self._fit is not None:
            return super().exprs(*inputs)
        sources = parse(inputs) or self._inputs or ()
        return [pipe_one(source, Callback(Hash.expr, self._hash)) for source in sources]

    def _options(self) -> Json:
        return {"cardinality": self._hash.cardinality, "seed": self._hash.seed}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        for name, dtype in columns.items():
            key_type(name, dtype)
        return self._hash

    def _restore(self, state: Json) -> Encoder:
        return self._hash
