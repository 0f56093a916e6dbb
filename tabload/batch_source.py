"""All that the loader knows of a map-style dataset."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from tabload.batch.allocation import Allocate, fresh
from tabload.indices import Rows
from tabload.sampling.orders import Order, sequential, uniform
from tabload.sampling.windows import windowed
from tabload.table import ColumnMetadata, Table
from tabload.waiting import Waits

Shuffle = bool | Literal["window"] | None


class BatchSource(ABC):
    """Batches by their keys. It is cheap to make, thread-safe, and pickled for process workers.

    The defaults describe a user's dataset, of which nothing is known.
    """

    #: One call reads a whole batch, so workers default to threads.
    by_batch = False
    #: `take` accepts several batches at once. Such a source also gets workers by default.
    groups_batches = False
    #: Its rows never change, so process workers can be reused between epochs.
    is_immutable = False
    #: It holds a table, which would deadlock in a forked process.
    uses_polars = False
    #: Its keys run from 0 to its length, so a sampler can choose among them.
    takes_samplers = True
    #: What `stats` calls the time that `take` spends.
    stage = "read"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, keys: Any, sizes: Sequence[int], allocate: Allocate) -> Iterable[Any]:
        """Consecutive batches of these sizes, in a `BatchGroup` or a list."""

    @abstractmethod
    def frame(self, keys: Any) -> pl.DataFrame:
        """The rows as a DataFrame, with nulls and types intact, for expressions to work on."""

    @abstractmethod
    def identity(self) -> str:
        """A digest of its rows. Saved state stores it, so it must not change between releases."""

    def batch(self, keys: Any) -> Any:
        return next(iter(self.take(keys, [len(keys)], fresh)))

    def keys(self, rows: Rows) -> Any:
        """One batch's row numbers, in the form that `take` is fastest with."""
        return rows

    def order(self, shuffle: Shuffle, window_rows: int | None) -> Order:
        """The keys of an epoch, `len(self)` of them, unless a sampler chooses."""
        if shuffle == "window":
            return windowed(*self.row_groups(), window_rows)
        return uniform(len(self)) if shuffle else sequential(len(self))

    def open(self, randomly: bool) -> None:  # noqa: B027
        """Get ready for `take`, which may bring a table into memory."""

    def stream(self, window_rows: int | None) -> Table | None:
        """A table to stream, or None to use `take`. Without `window_rows`, it is read in order."""
        return None

    def uncached(self) -> list[Table]:
        """The tables that `open` would copy into memory."""
        return []

    def as_table(self) -> Table | None:
        """The same rows as a table that can be scanned, if there is one."""
        return None

    def row_groups(self) -> tuple[Rows, bool, float]:
        """What decides the window shuffle: offsets, whether they are seekable, and row bytes."""
        return np.array([0, len(self)]), True, 0

    def row_bytes(self) -> float:
        return math.inf

    def schema(self, *, running_code: bool) -> pl.Schema | None:
        """None if it is unknown, or would take running the user's code when that is not allowed."""
        return None

    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return {}

    def stores(self) -> Collection[Waits]:
        """For `stats`: the time spent waiting for each remote store that its rows come from."""
        return ()

    def remedy(self, streamed: bool) -> tuple[str, str]:
        """For `stats`: what the time of the read stage goes to, and what to change."""
        return "the dataset", "raise num_workers"
