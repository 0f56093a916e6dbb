"""Features that turn strings and ids into rows of an embedding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

import polars as pl

from tabload.errors import SchemaError
from tabload.features.casts import Callback
from tabload.features.codes import NULL, UNSEEN, Hash, Lookup, key_type
from tabload.features.counts import Counted, Counts
from tabload.features.encoder import E, Encoder, Json, Learner
from tabload.features.expressions import needs_schema
from tabload.features.feature import Feature, Inputs, at_least
from tabload.features.given import Given
from tabload.features.inverse import Codes, Decoder
from tabload.features.training import TrainingInputs


class Vocabulary(Feature):
    """Give each string or integer its own int64 code, for an embedding.

    0 is left for padding, 1 is null and 2 is unseen. Values get the codes from 3 up: the most
    frequent first, and ties in order of value. Integer width does not matter, nor String against
    Categorical or Enum. For a target, use `Labels`.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. A column of lists keeps
            its shape, and a null list stays null.
        min_count: Values that are seen fewer times count as unseen.
        max_size: The most values to keep. The rarer ones count as unseen.
        shared: Whether the columns have one vocabulary, as a history and its target should.
        values: The vocabulary, in order of code: a list, Series or array, or a dict with one for
            each column, such as another vocabulary's `values`. Duplicates, nulls, floats, sets and
            more than `max_size` values are errors. `exprs` then works without a fit, as do
            `values`, `cardinalities` and `inverse` unless an input is a selector. A fit only counts
            them, and `min_count` and `max_size` limit what `Features.extend` appends.

    Examples:
        >>> frame = pl.DataFrame({"city": ["Rome", "Oslo", "Rome", None]})
        >>> features = tl.features.Features.fit(frame, f=tl.features.Vocabulary("city"))
        >>> frame.select(features.exprs())["city"].to_list()
        [3, 4, 3, 1]
    """

    # Defaults, which objects pickled by the first release rely on.
    _given: Given | None = None
    _learned: Mapping[str, Counted] | None = None

    def __init__(
        self,
        *inputs: Inputs,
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
    def values(self) -> dict[str, pl.Series]:
        """For each column, the values in order of code: code `i` stands for `values[i - 3]`.

        Examples:
            >>> frame = pl.DataFrame({"city": ["Rome", "Oslo", "Rome"]})
            >>> city = tl.features.Features.fit(frame, f=tl.features.Vocabulary("city"))["f"]
            >>> city.values["city"].to_list()
            ['Rome', 'Oslo']
        """
        return {name: lookup.values.alias(name) for name, lookup in self._encoders(Lookup).items()}

    @property
    def counts(self) -> dict[str, pl.Series]:
        """For each column, how often each of its `values` was seen, by the fit and every extend.

        A shared vocabulary counts its columns together. A count is null if the value was loaded
        from a file without counts.

        Examples:
            >>> frame = pl.DataFrame({"city": ["Rome", "Oslo", "Rome"]})
            >>> city = tl.features.Features.fit(frame, f=tl.features.Vocabulary("city"))["f"]
            >>> city.counts["city"].to_list()
            [2, 1]
        """
        return {name: self._counted(name).counts.alias(name) for name in self._fitted().encoders}

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs: one a value, and three more.

        Examples:
            >>> tl.features.Vocabulary("size", values=["S", "M", "L"]).cardinalities
            {'size': 6}
        """
        return {name: len(values) + UNSEEN + 1 for name, values in self.values.items()}

    def _without_fit(self) -> Callback | None:
        return Callback(Given.expr, self._given) if self._given else None

    def _declared_columns(self) -> list[str]:
        """The names of the inputs, or none if it takes a table to know them."""
        inputs = self._inputs or ()
        return [] if any(map(needs_schema, inputs)) else [e.meta.output_name() for e in inputs]

    def _encoders(self, kind: type[E]) -> dict[str, E]:
        if self._fit is None and self._given and (names := self._declared_columns()):
            return {name: cast(E, self._given.lookup(name)) for name in names}
        return super()._encoders(kind)

    def _counted(self, name: str) -> Counted:
        if self._learned:
            return self._learned[name]
        return Counted.unknown(self._encoders(Lookup)[name])

    def _decoder(self, name: str) -> Decoder:
        trained = self._fit.training.types.get(name) if self._fit else None
        return Codes(self._encoders(Lookup)[name].values, UNSEEN + 1, trained)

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
    """Hash strings or integers to int64 codes, when there are too many for a `Vocabulary`.

    0 is left for padding, 1 is null, and hashes start at 2. A value's code does not depend on the
    column, the integer width, the machine or the version. There is nothing to learn, so `exprs`
    works without a fit.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. A column of lists keeps
            its shape.
        cardinality: The rows of the embedding. Every code is below it.
        seed: Picks the hash function. With another seed, other values collide.

    Examples:
        >>> users = tl.features.HashBuckets("user", cardinality=1000)
        >>> pl.DataFrame({"user": ["a", None]}).select(users.exprs())["user"].to_list()
        [74, 1]
    """

    _reads_rows = False

    def __init__(self, *inputs: Inputs, cardinality: int, seed: int = 0) -> None:
        super().__init__(inputs, shared=True)
        self._hash = Hash(at_least(NULL + 2, "cardinality", cardinality), at_least(0, "seed", seed))
        if cardinality > 2**63:
            raise ValueError(f"cardinality must be at most 2**63, not {cardinality}.")

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs.

        Examples:
            >>> users = tl.features.HashBuckets("user", cardinality=1000)
            >>> tl.features.Features.fit(pl.DataFrame({"user": ["a"]}), f=users)["f"].cardinalities
            {'user': 1000}
        """
        return dict.fromkeys(self.columns, self._hash.cardinality)

    def _without_fit(self) -> Callback:
        return Callback(Hash.expr, self._hash)

    def _decoder(self, name: str) -> Decoder:
        raise TypeError(
            "HashBuckets has no inverse, since many values share each code. Use a Vocabulary for "
            "values that you need back."
        )

    def _options(self) -> Json:
        return {"cardinality": self._hash.cardinality, "seed": self._hash.seed}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        for name, dtype in columns.items():
            key_type(name, dtype)
        return self._hash

    def _restore(self, state: Json) -> Encoder:
        return self._hash
