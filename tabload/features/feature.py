"""What every feature has in common: its inputs, and the expressions that apply it."""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, Self, TypeGuard, cast

import polars as pl
import polars.selectors as cs
import torch
from numpy.typing import ArrayLike

from tabload.batch.ragged import Ragged
from tabload.errors import StateError
from tabload.features.casts import Callback
from tabload.features.encoder import E, Encoder, Json, Learner
from tabload.features.fitted import Fitted
from tabload.features.inverse import Decoder, invert
from tabload.features.training import TrainingInputs
from tabload.internals.polars import pipe_one
from tabload.plan.expressions import column
from tabload.remedies import type_name

#: A column name, selector or expression, or a list of them.
Inputs = str | pl.Expr | Iterable[str | pl.Expr]


class Feature(ABC):
    """What every feature can do. Declare one of its subclasses, and fit it with `Features.fit`.

    Args:
        inputs: The column names, selectors and expressions that a subclass was given.
        shared: Whether all the columns have one encoding.

    Examples:
        >>> isinstance(tl.features.Standardize("distance"), tl.features.Feature)
        True
    """

    _reads_rows = True
    _takes_stacks = True

    def __init__(self, inputs: Sequence[Inputs], *, shared: bool = False) -> None:
        self._inputs: list[pl.Expr] | None = parse(inputs)
        if not self._inputs:
            raise TypeError(f"{type(self).__name__} needs a column name, selector or expression.")
        self._shared = shared
        self._fit: Fitted | None = None

    @abstractmethod
    def _options(self) -> Json:
        """The constructor's keyword arguments, as JSON."""

    @abstractmethod
    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        """A learner of one encoder for these columns, or an error if their types do not suit."""

    @abstractmethod
    def _restore(self, state: Json) -> Encoder:
        """The encoder whose `state()` this is. Raises `ValueError` if it makes no sense."""

    @abstractmethod
    def _decoder(self, name: str) -> Decoder:
        """What undoes the encoding of this column, or a `TypeError` if nothing can."""

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the inputs gave, in order.

        Examples:
            >>> frame = pl.DataFrame({"a": [1.0], "b": ["x"], "c": [2.0]})
            >>> floats = tl.features.Standardize(pl.col(pl.Float64))
            >>> tl.features.Features.fit(frame, f=floats)["f"].columns
            ['a', 'c']
        """
        return list(self._encoders(Encoder))  # type: ignore[type-abstract]

    def exprs(self, *inputs: Inputs) -> list[pl.Expr]:
        """Return row-wise expressions that apply this feature, each named as its input is.

        Args:
            *inputs: What to apply it to. By default, that is what it was fitted on, in that order.
                Other inputs are matched to what was learned by name, unless the feature is shared
                or has only one column. One that is computed in another way than in training gives
                a warning.

        Examples:
            >>> frame = pl.DataFrame({"low": [1, 3], "high": [4, 5]})
            >>> low = tl.features.Features.fit(frame, f=tl.features.Standardize("low"))["f"]
            >>> frame.select(low.exprs()).rows(), frame.select(low.exprs("high")).rows()
            ([(-1.0,), (1.0,)], [(2.0,), (3.0,)])
        """
        sources = parse(inputs) if inputs else self._inputs
        if sources is None:
            raise StateError(
                f"this {type(self).__name__} was fitted on expressions for "
                f"{self._fitted().training.computed}, and saved features hold no code. Pass the "
                "same inputs again: .exprs(*inputs)."
            )
        if self._fit is None and (encode := self._without_fit()):
            return [pipe_one(source, encode) for source in sources]
        return self._fitted().exprs(sources)

    def inverse(
        self, values: torch.Tensor | ArrayLike | Ragged | pl.DataFrame | Mapping[str, Any]
    ) -> pl.DataFrame:
        """Turn codes or scaled numbers, such as a model's predictions, back into values.

        `Labels` and `Vocabulary` give their column's type in training, and null for a vocabulary's
        reserved codes. `Standardize` and `QuantileNormal` give Float64. Only the feature is undone:
        one that was fitted on `pl.col("x").log1p()` gives logarithms.

        Args:
            values: A tensor, on any device, a NumPy array or a Series. Its shape is `[B, n]` for
                the feature's n `columns`, or `[B]` for one. A feature of one list or array column
                takes a `Ragged`, or any shape. So does each entry of a dict, `Batch` or polars
                DataFrame, of which the feature's columns are decoded and the rest left out.

        Raises:
            TypeError: Codes are not integers, or the feature is `QuantileBuckets` or
                `HashBuckets`, whose codes each stand for many values.
            ValueError: The shape does not suit the columns, or a code is out of range.

        Examples:
            >>> frame = pl.DataFrame({"pet": ["dog", "cat"]})
            >>> pet = tl.features.Features.fit(frame, f=tl.features.Labels("pet"))["f"]
            >>> logits = torch.tensor([[0.1, 2.0], [3.0, -1.0]])
            >>> pet.inverse(logits.argmax(dim=-1))["pet"].to_list()
            ['dog', 'cat']
        """
        decoders = {name: self._decoder(name) for name in self.columns}
        types = list(self._fit.training.types.values()) if self._fit else []
        return invert(values, decoders, of_lists=len(types) == 1 and types[0].is_nested())

    def __repr__(self) -> str:
        inputs = self._inputs if self._fit is None else self.columns
        options = [f"{name}={value!r}" for name, value in self._options().items()]
        return f"{type(self).__name__}({', '.join([*map(str, inputs or ()), *options])})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_fit": None} | state)
        if encoders := vars(self).pop("_transforms", None):  # pickled by the first release
            training = TrainingInputs.restore(None, list(encoders), state["_computed"])
            self._fit = Fitted(encoders, training, self._shared)

    def _without_fit(self) -> Callback | None:
        """What encodes a column before any fit, if there is nothing to learn."""
        return None

    def _warnings(self) -> list[str]:
        """What the user should know about the result of a fit."""
        return []

    def _encoders(self, kind: type[E]) -> dict[str, E]:
        return cast(dict[str, E], self._fitted().encoders)

    def _learners(self, columns: Mapping[str, pl.DataType]) -> dict[str, Learner]:
        return self._for_each(columns, self._learner)

    def _for_each(
        self,
        columns: Mapping[str, pl.DataType],
        learner: Callable[[Mapping[str, pl.DataType]], Learner],
    ) -> dict[str, Learner]:
        """A learner for each column. Those of a shared feature are one and the same."""
        if self._shared:
            return dict.fromkeys(columns, learner(columns))
        return {name: learner({name: dtype}) for name, dtype in columns.items()}

    def _state(self, name: str) -> Json:
        """What is saved about one column, for `_restore`."""
        return self._fitted().encoders[name].state()

    def _fitted(self) -> Fitted:
        if self._fit is None:
            raise StateError(
                f"this {type(self).__name__} is not fitted. Use the copy that fitting returns: "
                "Features.fit(dataset, name=feature)['name']."
            )
        return self._fit

    def _fitted_copy(
        self, encoders: dict[str, Encoder], training: TrainingInputs, inputs: list[pl.Expr] | None
    ) -> Self:
        fitted = copy.copy(self)
        fitted._fit, fitted._inputs = Fitted(encoders, training, self._shared), inputs
        return fitted


def at_least(least: int, name: str, value: int) -> int:
    """`value` as a plain int, once checked."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def parse(inputs: Sequence[Inputs]) -> list[pl.Expr]:
    items = [item for given in inputs for item in (given if _is_list(given) else [given])]
    return list(map(_expression, items))


def _is_list(given: object) -> TypeGuard[Iterable[object]]:
    """Whether it lists inputs in an order, as a tuple or pandas' `frame.columns` does too."""
    if isinstance(given, Set):
        return isinstance(given, KeysView)
    holds_data = type(given).__name__ in ("DataFrame", "Series")
    return isinstance(given, Iterable) and not (holds_data or isinstance(given, str | Mapping))


def _expression(item: object) -> pl.Expr:
    if isinstance(item, str):
        return column(str(item))
    if isinstance(item, pl.Expr):
        return item.as_expr() if cs.is_selector(item) else item
    remedy = "Give options by keyword, and the data to Features.fit."
    if isinstance(item, Set):
        remedy = "A set has no order: sort it."
    elif isinstance(item, Integral):  # pandas allows such names
        remedy = f"Give options by keyword, and a column's name as a string: '{item}'."
    raise TypeError(
        "inputs are column names, selectors or expressions, or lists of them, not "
        f"{type_name(item)}. {remedy}"
    )
