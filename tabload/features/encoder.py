"""The two things that each kind of feature provides: a learner, and the encoder that it learns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Protocol, TypeVar

import polars as pl

Json = dict[str, Any]
E = TypeVar("E", bound="Encoder")


class Encoder(ABC):
    """What was learned about one column. It is immutable, since cache keys are made from it."""

    #: Whether some values are an error, so that it must see none but those that it is to encode.
    refuses_values = False

    @abstractmethod
    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """The expression for one column of this type, or an error if the type does not suit."""

    def state(self) -> Json:
        """What it learned, as plain data."""
        return {}


class Learner(Protocol):
    """Sees the values of a column, chunk by chunk."""

    def scan(self, values: pl.Series) -> Any:
        """The work that needs no order. Several threads call it at once."""

    def update(self, scanned: Any) -> None:
        """Take what `scan` returned, on one thread and in the table's order."""

    def finish(self) -> Encoder: ...
