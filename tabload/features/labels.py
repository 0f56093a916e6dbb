"""The classes of a target, numbered from 0 as a loss expects them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import polars as pl

from tabload.errors import NullValueError, SchemaError, StepError
from tabload.features.codes import Lookup, key_type
from tabload.features.counts import Counted, Counts
from tabload.features.elements import elements, holds_null, replace_elements, with_elements
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.feature import Feature, Inputs
from tabload.features.inverse import Codes, Decoder, original_type
from tabload.features.training import TrainingInputs
from tabload.plan.tensors import innermost


class Labels(Feature):
    """Number the k classes of a target from 0 to k - 1, in sorted order.

    The codes are int64, ready for `cross_entropy`, and are those of scikit-learn's `LabelEncoder`.
    No code is reserved, so a null, or a class that the fit did not see, is an error. An Enum is
    sorted by its text, like any other strings. `Features.extend` leaves the classes as they are.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. Each column has its own
            classes: strings, booleans or whole numbers. A column of lists keeps its shape.

    Examples:
        >>> frame = pl.DataFrame({"pet": ["dog", "cat", "dog"]})
        >>> pet = tl.features.Features.fit(frame, pet=tl.features.Labels("pet"))["pet"]
        >>> frame.select(pet.exprs())["pet"].to_list()
        [1, 0, 1]
    """

    _takes_stacks = False
    _learned: Mapping[str, Counted]

    def __init__(self, *inputs: Inputs) -> None:
        super().__init__(inputs)

    @property
    def values(self) -> dict[str, pl.Series]:
        """For each column, the classes in order of code, in the type that they had in training.

        Examples:
            >>> frame = pl.DataFrame({"late": [True, False, True]})
            >>> late = tl.features.Features.fit(frame, f=tl.features.Labels("late"))["f"]
            >>> late.values["late"].to_list()
            [False, True]
        """
        types = self._fitted().training.types
        classes = {name: counted.lookup.values for name, counted in self._learned.items()}
        return {n: c.cast(original_type(c, types.get(n))).alias(n) for n, c in classes.items()}

    @property
    def counts(self) -> dict[str, pl.Series]:
        """For each column, how often the fit saw each class, in order of code.

        Examples:
            >>> frame = pl.DataFrame({"late": [True, False, True]})
            >>> late = tl.features.Features.fit(frame, f=tl.features.Labels("late"))["f"]
            >>> late.counts["late"].to_list()
            [1, 2]
        """
        return {name: self._learned[name].counts.alias(name) for name in self.columns}

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the number of classes, and so of a model's outputs.

        Examples:
            >>> frame = pl.DataFrame({"late": [True, False, True]})
            >>> tl.features.Features.fit(frame, f=tl.features.Labels("late"))["f"].cardinalities
            {'late': 2}
        """
        return {name: len(counts) for name, counts in self.counts.items()}

    def _options(self) -> Json:
        return {}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        ((name, dtype),) = columns.items()
        return _ClassCounts(name, _key_type(name, dtype))

    def _decoder(self, name: str) -> Decoder:
        trained = self._fitted().training.types.get(name)
        return Codes(self._learned[name].lookup.values, 0, trained)

    def _state(self, name: str) -> Json:
        return self._learned[name].state()

    def _restore(self, state: Json) -> Encoder:
        counted = Counted.restore(state)
        if not counted.lookup.values.is_sorted():
            raise ValueError("classes must be sorted")
        return counted

    def _fitted_copy(
        self, encoders: dict[str, Encoder], training: TrainingInputs, inputs: list[pl.Expr] | None
    ) -> Self:
        # The counts stay out of the `Fitted`, which expressions hold and cache keys describe.
        learned = cast(dict[str, Counted], encoders)
        classes: dict[str, Encoder] = {name: _Classes(c.lookup) for name, c in learned.items()}
        fitted = super()._fitted_copy(classes, training, inputs)
        fitted._learned = learned
        return fitted


class _ClassCounts:
    """Counts a column's classes, and sorts them."""

    def __init__(self, name: str, dtype: type[pl.DataType]) -> None:
        self._name = name
        self._counts = Counts(name, dtype, Counted.unseen(None), min_count=1, room=None)

    def scan(self, values: pl.Series) -> None:
        _refuse_nulls(self._name, values)
        keys = _keys(flat := elements(values).alias(""))
        if keys.has_nulls():
            raise SchemaError(
                f"column {self._name!r} has the value {flat.filter(keys.is_null())[0]!r}, and "
                "classes are strings, booleans or whole numbers. For a regression target use "
                "Standardize. If these are classes, cast them to pl.String."
            )
        self._counts.scan(keys)

    def update(self, scanned: None) -> None: ...

    def finish(self) -> Counted:
        counted = self._counts.finish()
        order = counted.lookup.values.arg_sort()
        return Counted(Lookup(counted.lookup.values.gather(order)), counted.counts.gather(order))


@dataclass(frozen=True)
class _Classes(Encoder):
    lookup: Lookup

    refuses_values = True

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        name = source.meta.output_name()
        self.lookup.check(name, dtype, _key_type(name, dtype))
        encode = partial(self._encode, name)
        return source.map_batches(encode, with_elements(dtype, pl.Int64), is_elementwise=True)

    def _encode(self, name: str, values: pl.Series) -> pl.Series:
        _refuse_nulls(name, values)
        return replace_elements(partial(self._codes, name), values)

    def _codes(self, name: str, values: pl.Series) -> pl.Series:
        codes = self.lookup.positions(_keys(values))
        if codes.min(initial=0) < 0:
            classes = self.lookup.values
            listed = ", ".join(map(repr, classes.head(10))) + ", ..." * (len(classes) > 10)
            raise StepError(
                f"column {name!r} has the class {values[int(codes.argmin())]!r}, which the fit did "
                f"not see. The classes are [{listed}]. Fit Labels on rows that have every class, "
                "or filter these rows out."
            )
        return pl.Series(codes)


def _key_type(name: str, dtype: pl.DataType) -> type[pl.DataType]:
    if innermost(dtype).is_float():  # as pandas stores integers once it has seen a NaN
        return pl.Int64
    try:
        return pl.String if (found := key_type(name, dtype)) == pl.Null else found
    except SchemaError:
        raise SchemaError(
            f"column {name!r} ({dtype}) holds no classes, which are strings, booleans or whole "
            "numbers. Cast it to one of those."
        ) from None


def _keys(values: pl.Series) -> pl.Series:
    """Floats as integers, and as null where they are not whole."""
    if not values.dtype.is_float():
        return values
    values = values.cast(pl.Float64)
    return values.cast(pl.Int64, strict=False).set(values != values.floor(), None)


def _refuse_nulls(name: str, values: pl.Series) -> None:
    has_nan = innermost(values.dtype).is_float() and elements(values).alias("").is_nan().any()
    if has_nan or holds_null(values):
        missing, drop = ("NaN", "is_not_nan") if has_nan else ("a null", "is_not_null")
        raise NullValueError(
            f"column {name!r} has {missing}, which is not a class. Filter those rows out "
            f"(pl.col({name!r}).{drop}()), or fill them with a class of their own."
        )
