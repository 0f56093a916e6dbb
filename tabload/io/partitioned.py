"""Files in partitions. They are opened at first use, so that a filter can rule some out first."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.errors import SchemaError, TabloadError
from tabload.forking import require_polars
from tabload.indices import Rows
from tabload.io.files import FileSource
from tabload.io.listing import Listing
from tabload.io.partitions import is_null_text, partition_column
from tabload.once import once
from tabload.table import Bounds, ColumnMetadata, Held, Source, SourceFile, Table
from tabload.waiting import Waits

Mask = NDArray[np.bool_]
#: Given some keys' values for each file, the files that may have wanted rows. None if it fails.
Judge = Callable[[pl.DataFrame], Mask | None]

_DRAFT_TRIES = 3  # at each end


def open_listing(kind: type[FileSource[Any]], listing: Listing) -> Source:
    if not any(listing.texts):
        return kind(listing)
    source = Partitioned(kind, listing)
    source.keys  # noqa: B018 (checks them now)
    if listing.missing_columns == "insert":  # any file may add a column
        source.opened  # noqa: B018
    return source


class Partitioned(Source):
    def __init__(
        self, kind: type[FileSource[Any]], listing: Listing, whole: Partitioned | None = None
    ) -> None:
        self._kind, self._listing = kind, listing
        #: The table that a filter chose these files from.
        self.whole = whole

    @once
    def opened(self) -> FileSource[Any]:
        require_polars()
        opened = self._kind(self._listing)
        if self.whole is not None and any("Null" in str(t) for t in opened.schema.dtypes()):
            with contextlib.suppress(TabloadError):  # the other files may say what the type is
                return self._among(self.whole.opened)
        return opened

    @property
    def _is_open(self) -> bool:
        return "opened" in vars(self)

    def _among(self, whole: FileSource[Any]) -> FileSource[Any]:
        """These files, in the types of them all."""
        numbers = {file: number for number, file in enumerate(whole.listing.found)}
        return whole.chosen([numbers[file] for file in self._listing.found])

    def agrees_with_folders(self) -> bool:
        """Whether each key that files also store is known to have its folder's value throughout."""
        source = self.opened
        stored = [key for key in self.keys if key in source.schema and not source.is_partition(key)]
        with contextlib.suppress(SchemaError):
            return all(
                source.holds_only(key, partition_column(key, self._texts(key), source.schema[key]))
                for key in stored
                if _can_stand_in(source.schema[key])
            )
        return False

    @once
    def keys(self) -> dict[str, pl.Series]:
        """Each key's value for each file, as the folders give it."""
        listing = self._listing
        names = dict.fromkeys(key for texts in listing.texts for key in texts)
        return {name: listing.key_column(name) for name in names}

    def pruned(self, names: Collection[str], judge: Judge) -> tuple[Partitioned, bool]:
        """Without the files that `judge` rules out by these keys, and if it passed the rest."""
        keys = {name: self.keys[name] for name in names}
        known = np.array([texts.keys() >= keys.keys() for texts in self._listing.texts])
        # Files may store a key too, in a type of their own, so guess until one of them is open.
        guesses = keys, {name: pl.Series(name, self._texts(name), pl.String) for name in names}
        verdicts = (judge(pl.DataFrame(guess)) for guess in guesses)
        guessed = next((verdict for verdict in verdicts if verdict is not None), known) | ~known
        likely = self._chosen(guessed)
        sample = likely._first_file if guessed.any() else self._sample()
        if sample is None:
            return likely, False  # it fails when it is read, and says why
        for name in names:
            if name in sample.schema and not sample.is_partition(name):
                if (values := self._as_stored(name, sample)) is None:
                    return self, False
                keys[name] = values
                known &= [not is_null_text(text, False) for text in self._texts(name)]
        if (verdict := judge(pl.DataFrame(keys))) is None:
            return self, False
        wanted = verdict | ~known
        chosen = likely if np.array_equal(wanted, guessed) else self._chosen(wanted)
        return chosen, bool(known.all())

    def _texts(self, name: str) -> list[str | None]:
        return [texts.get(name) for texts in self._listing.texts]

    def _as_stored(self, name: str, sample: FileSource[Any]) -> pl.Series | None:
        """The folders' values in the type that `sample` stores, if they can stand for its own."""
        dtype = sample.schema[name]
        if not _can_stand_in(dtype):
            return None
        with contextlib.suppress(SchemaError):
            values = partition_column(name, self._texts(name), dtype)
            [own] = partition_column(name, [sample.listing.texts[0].get(name)], dtype)
            seen = [frame.to_series() for frame in sample.scan(0, 1, [name])]
            seen += [bounds.low, bounds.high] if (bounds := sample.bounds(name)) else []
            if own is None or all(value in (own, None) for part in seen for value in part):
                return values
        return None

    def _chosen(self, wanted: Mask) -> Partitioned:
        if wanted.all():
            return self
        numbers = np.flatnonzero(wanted).tolist()
        whole = self if self.whole is None else self.whole
        chosen = Partitioned(self._kind, self._typed().chosen(numbers), whole)
        # If the user has seen the types of all the files, those stay.
        if whole._is_open and (
            self._listing.missing_columns == "insert" or not whole.opened.has_conflicts
        ):
            vars(chosen)["opened"] = chosen._among(whole.opened)
        elif not numbers:  # one file must give the schema
            vars(chosen)["opened"] = self._sample().chosen([])
        return chosen

    def _typed(self) -> Listing:
        """Any part of this keeps the keys' types."""
        return replace(self._listing, key_types={name: v.dtype for name, v in self.keys.items()})

    def _sample(self) -> FileSource[Any]:
        return self.opened if self._first_file is None else self._first_file

    @once
    def _first_file(self) -> FileSource[Any] | None:
        """The first that has rows. One that cannot be opened may yet be ruled out."""
        require_polars()
        listing, empty, count = self._typed(), None, len(self._listing.found)
        for number in (n for n in range(count) if min(n, count - 1 - n) < _DRAFT_TRIES):
            with contextlib.suppress(TabloadError), warnings.catch_warnings(action="ignore"):
                if self._is_open:
                    file = self.opened.chosen([number])
                else:
                    file = self._kind(listing.chosen([number]))
                if len(file):
                    return file
                empty = file
        return empty

    @property
    def draft(self) -> Table | None:
        return None if self._is_open else self._first_file

    @property
    def stores(self) -> Collection[Waits]:
        return self.opened.stores

    @property
    def seekable(self) -> bool:  # type: ignore[override]
        return self.opened.seekable

    @property
    def schema(self) -> pl.Schema:
        return self.opened.schema

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self.opened.metadata

    def offsets(self) -> Rows:
        return self.opened.offsets()

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self.opened.scan(start, stop, columns)

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        return self.opened.hold_rows(start, stop, columns)

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self.opened.row_bytes(columns)

    def bounds(self, column: str) -> Bounds | None:
        return self.opened.bounds(column)

    def locate(self, row: int) -> str | None:
        return self.opened.locate(row)

    def identity(self) -> str:
        return self.opened.identity()

    def cache_key(self) -> str:
        return self.opened.cache_key()

    def address(self) -> str:
        return self.opened.address()

    def files(self) -> Sequence[SourceFile]:
        return self.opened.files()


def _can_stand_in(dtype: pl.DataType) -> bool:
    """Whether a folder's name holds a value of this type exactly."""
    return dtype.is_integer() or dtype in (pl.Date, pl.Datetime, pl.Boolean, pl.String, pl.Enum)
