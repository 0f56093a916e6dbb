"""The interface through which files, steps and caches all give up their rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Rows = NDArray[np.int64]

# What `scan` aims to decode at a time. Every worker holds one piece.
PIECE_BYTES = 48 << 20


@dataclass(frozen=True)
class Bounds:
    """The least and greatest value of a column in each group; null where that is unknown."""

    low: pl.Series
    high: pl.Series
    constant: bool = False  # every row of a group equals `low`, null included: a partition key


class Table(ABC):
    """Rows in a fixed order, divided into groups that decode independently. Thread-safe."""

    #: Whether a range inside a group is as cheap to read, per row, as the whole group.
    seekable: bool = False

    @property
    @abstractmethod
    def schema(self) -> pl.Schema: ...

    @abstractmethod
    def edges(self) -> Rows:
        """Each group's first row, then the row count. Groups may be empty. Cheap to call again."""

    @abstractmethod
    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Rows `start` to `stop` in order, as non-empty frames of at most about `PIECE_BYTES`.

        Frames have exactly `columns`, in that order; with no columns they still have a height.
        Only the groups in the range are decoded.
        """

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """An estimate of one decoded row's size, made without a scan."""

    @abstractmethod
    def identity(self) -> str:
        """A digest of which rows these are, in which order.

        Loader state stores it, so it must not depend on paths, times, or library versions.
        """

    def __len__(self) -> int:
        return int(self.edges()[-1])

    def bounds(self, column: str) -> Bounds | None:
        """What is known about a column's values without reading them."""
        return None

    def locate(self, row: int) -> str | None:
        """The file that a row came from, for error messages."""
        return None

    def narrowed(self, columns: Sequence[str]) -> Table:
        """This table, for a reader that will never ask for other columns. The schema stays."""
        return self


class Source(Table):
    """A table that steps start from. It pickles without its open files and locks."""

    @abstractmethod
    def cache_key(self) -> str:
        """A digest that changes whenever the rows may have.

        Raises `CacheError` where nothing short of the user's word can promise that.
        """

    @abstractmethod
    def address(self) -> str:
        """What the source is, whatever its state: the key when the user gives a `version`."""
