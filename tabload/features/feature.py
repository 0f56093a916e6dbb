"""What every feature has in common: its inputs, and the expressions that apply it."""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import polars as pl
import polars.selectors as cs

from tabload.errors import StateError
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.fitted import Fitted
from tabload.features.training import TrainingInputs
from tabload.plan.expressions import column


class Feature(ABC):
    """The interface of every feature. `Features.fit` returns fitted copies."""

    _reads_rows = True
    _takes_stacks = True

    def __init__(self, inputs: Sequence[str | pl.Expr], *, shared: bool = False) -> None:
        if not inputs:
            raise TypeError(f"{type(self).__name__} needs a column name, selector or expression.")
        self._inputs: list[pl.Expr] | None = parse(inputs)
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

    @property
    def columns(self) -> list[str]:
        """The names that the inputs resolved to, in order."""
        return list(self._fitted().encoders)

    def exprs(self, *inputs: str | pl.Expr) -> list[pl.Expr]:
        """Row-wise expressions that apply this feature, each keeping the name of its input.

        Without arguments, they read the columns that the feature was fitted on, in that order.
        Other `inputs` are matched to what was learned by name, unless the feature is shared or has
        only one column. One that is computed in another way than in training gives a warning.
        """
        fitted = self._fitted()
        sources = parse(inputs) or self._inputs
        if sources is None:
            raise StateError(
                f"this {type(self).__name__} was fitted on expressions for "
                f"{fitted.training.computed}, and a saved file holds no code. Pass the same inputs "
                "again: .exprs(*inputs)."
            )
        return fitted.exprs(sources)

    def __repr__(self) -> str:
        inputs = self._inputs if self._fit is None else self.columns
        options = [f"{name}={value!r}" for name, value in self._options().items()]
        return f"{type(self).__name__}({', '.join([*map(str, inputs or ()), *options])})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_fit": None} | state)
        if encoders := vars(self).pop("_transforms", None):  # pickled by the first release
            training = TrainingInputs.restore(None, list(encoders), state["_computed"])
            self._fit = Fitted(encoders, training, self._shared)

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


def parse(inputs: Sequence[str | pl.Expr]) -> list[pl.Expr]:
    for item in inputs:
        if not isinstance(item, str | pl.Expr):
            raise TypeError(
                "inputs are column names, selectors or expressions, not a "
                f"{type(item).__name__}. Unpack a list with *, and give options by keyword."
            )
    exprs = [column(item) if isinstance(item, str) else item for item in inputs]
    return [expr.as_expr() if cs.is_selector(expr) else expr for expr in exprs]
