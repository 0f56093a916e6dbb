"""What every feature has in common: inputs, one transform per column, and expressions."""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import polars as pl
import polars.selectors as cs

from tabload.errors import SchemaError, StateError

Json = dict[str, Any]


class Transform(ABC):
    """What was learned about one column. It is immutable, and its pickle is its fingerprint."""

    @abstractmethod
    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """The expression for one column of this type, or an error if the type does not suit."""

    @abstractmethod
    def state(self) -> Json: ...


class Learner(Protocol):
    """Sees the values of a column, piece by piece."""

    def update(self, values: pl.Series) -> None: ...

    def finish(self) -> Transform: ...


class Feature(ABC):
    """The interface of every feature. `Features.fit` returns fitted copies."""

    _reads_rows = True

    def __init__(self, inputs: Sequence[str | pl.Expr], *, shared: bool = False) -> None:
        if not inputs:
            raise TypeError(f"{type(self).__name__} needs a column name, selector or expression.")
        self._inputs: list[pl.Expr] | None = parse(inputs)
        self._shared = shared
        self._transforms: dict[str, Transform] | None = None
        self._computed: list[str] = []

    @abstractmethod
    def _options(self) -> Json:
        """The constructor's keyword arguments, as JSON."""

    @abstractmethod
    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        """A learner of one transform for these columns, or an error if their types do not suit."""

    @abstractmethod
    def _restore(self, state: Json) -> Transform: ...

    @property
    def columns(self) -> list[str]:
        """The names that the inputs resolved to, in order."""
        return list(self._fitted())

    def exprs(self, *inputs: str | pl.Expr) -> list[pl.Expr]:
        """Row-wise expressions that apply this feature, each keeping the name of its input.

        Without arguments, they read what the feature was fitted on. Other `inputs` are matched to
        what was learned by name, unless the feature is shared or has only one column.
        """
        transforms = self._fitted()
        sources = parse(inputs) or self._inputs
        if sources is None:
            raise StateError(
                f"this {type(self).__name__} was fitted on expressions for {self._computed}, and "
                "a saved file holds no code. Pass the same inputs again: .exprs(*inputs)."
            )
        only = next(iter(transforms.values())) if self._shared or len(transforms) == 1 else None
        return [applied(source, only or _relevant(source, transforms)) for source in sources]

    def __repr__(self) -> str:
        inputs = self._inputs if self._transforms is None else self.columns
        options = [f"{name}={value!r}" for name, value in self._options().items()]
        return f"{type(self).__name__}({', '.join([*map(str, inputs or ()), *options])})"

    def _fitted(self) -> dict[str, Transform]:
        if self._transforms is None:
            raise StateError(
                f"this {type(self).__name__} is not fitted. Use the copy that fitting returns: "
                "Features.fit(dataset, name=feature)['name']."
            )
        return self._transforms

    def _with(
        self, transforms: dict[str, Transform], inputs: list[pl.Expr] | None, computed: list[str]
    ) -> Self:
        fitted = copy.copy(self)
        fitted._transforms, fitted._inputs, fitted._computed = transforms, inputs, computed
        return fitted


def applied(source: pl.Expr, transform: Transform | dict[str, Transform]) -> pl.Expr:
    """Apply one transform to every column of `source`, or to each the one of its name."""
    # Only when polars plans a query are the names and types of these columns known.
    return source.pipe_with_dtype(_Apply(transform))


@dataclass(frozen=True)
class _Apply:
    transform: Transform | dict[str, Transform]

    def __call__(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if isinstance(self.transform, Transform):
            return self.transform.expr(source, dtype)
        name = source.meta.output_name()
        if name not in self.transform:
            raise SchemaError(
                f"the feature was not fitted on a column {name!r}, but on {list(self.transform)}. "
                "Leave that column out, or give it one of these names with .alias()."
            )
        return self.transform[name].expr(source, dtype)


def _relevant(
    source: pl.Expr, transforms: dict[str, Transform]
) -> Transform | dict[str, Transform]:
    """As few as can be told now, so that an expression carries no other column's vocabulary."""
    if source.meta.has_multiple_outputs():
        name = next((name for name in transforms if source.meta.eq(column(name))), None)
    else:
        name = source.meta.output_name(raise_if_undetermined=False)
    return transforms if name is None else transforms.get(name, transforms)


def column(name: str) -> pl.Expr:
    """The column of exactly this name, even one that polars would take for a pattern."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return cs.by_name(name).as_expr() if is_pattern else pl.col(name)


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
