"""The interface through which files, steps and caches all give up their rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from tabload.batch.columns import Marks
from tabload.batch.shapes import Shape
from tabload.indices import Rows
from tabload.waiting import Waits

# What `scan` aims to decode at a time. Every scanning thread holds one chunk.
CHUNK_BYTES = 48 << 20


@dataclass(frozen=True)
class Bounds:
    """The least and greatest value of a column in each row group; null where that is unknown."""

    low: pl.Series
    high: pl.Series
    constant: bool = False  # every row of a group equals `low`, null included: a partition key


@dataclass(frozen=True)
class ColumnMetadata:
    """What a column carries beyond its type."""

    arrow: bool = False  # delivered as Arrow, untouched
    stacked: tuple[str, ...] = ()  # the names of the columns that were stacked into it
    #: Set for a pandas index: whether pandas stored its values, or only their range.
    pandas_index: Literal["stored", "range"] | None = None
    tensor: bool = False  # its lists of arrays or structs are delivered as `Ragged`
    shape: Shape | None = None  # as its writer recorded it, for `tl.tensor`

    def __repr__(self) -> str:
        """Cache keys contain this, so the newer fields appear only where they are set."""
        values = [(field.name, getattr(self, field.name)) for field in fields(self)]
        shown = values[:3] + [pair for pair in values[3:] if pair[1] not in (None, False)]
        return f"ColumnMetadata({', '.join(f'{name}={value!r}' for name, value in shown)})"


@dataclass(frozen=True)
class View:
    """Some rows and columns of a stored table, which need no copying."""

    table: Table
    columns: Mapping[str, str]  # each name in the view, and its name in `table`
    rows: Rows | None = None  # None for all


class SourceFile(NamedTuple):
    """A run of a source's rows that changes apart from the others, so a cache can reuse it."""

    key: str  # changes whenever its rows, or the types that they are read in, may have
    folder: str
    rows: int
    nbytes: int


class Held:
    """Remote bytes that are downloaded and kept until `release`, or until this is dropped."""

    nbytes = 0  # of those that nothing else held already

    def release(self) -> None: ...


class Table(ABC):
    """Rows in a fixed order, in row groups that decode independently. Thread-safe."""

    #: Whether a range inside a row group is as cheap to read, per row, as the whole group.
    seekable: bool = False
    #: Whether the rows come from a cache, so that `take` is cheap.
    cached: bool = False
    #: Whether the schema can be had without running the user's code, which a cache hit spares.
    has_static_schema: bool = True

    @property
    @abstractmethod
    def schema(self) -> pl.Schema: ...

    @abstractmethod
    def offsets(self) -> Rows:
        """Each row group's first row, then the row count. Groups may be empty. Cheap to repeat."""

    @abstractmethod
    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Rows `start` to `stop` in order, as non-empty chunks of at most about `CHUNK_BYTES`.

        Chunks have exactly `columns`, in that order; with no columns they still have a height.
        Only the row groups in the range are decoded.
        """

    @abstractmethod
    def row_bytes(self, columns: Sequence[str]) -> float:
        """An estimate of one decoded row's size. It decides the default window, so it is frozen."""

    @abstractmethod
    def identity(self) -> str:
        """A digest of which rows these are, in which order.

        Loader state stores it, so it must not depend on paths, times, or library versions.
        """

    def __len__(self) -> int:
        return int(self.offsets()[-1])

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return {}

    @property
    def parents(self) -> Sequence[Table]:
        """The tables that it was made from."""
        return ()

    def with_parents(self, parents: Sequence[Table]) -> Table:
        """The same step over other tables, with nothing kept from earlier reads."""
        return self

    @property
    def draft(self) -> Table | None:
        """The same steps over one file, while a filter may yet spare opening the others."""
        return None

    @property
    def stores(self) -> Collection[Waits]:
        """For each remote store that its rows first come from, the time spent waiting for it."""
        return ()

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        """Start to download what a scan of these rows will read."""
        return []

    def prepare(self, columns: Sequence[str]) -> None:
        """Do any whole-table work for these columns now, on a thread that Ctrl-C can stop."""
        self.offsets()

    def scan_loose(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Like `scan`, but a stack may come as a Struct of its columns, for the packer."""
        return self.scan(start, stop, columns)

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        """One or more rows, in the order given, decoding only the row groups that they touch."""
        wanted, places = np.unique(rows, return_inverse=True)
        groups = np.searchsorted(self.offsets(), wanted, "right")
        chunks = []
        for run in np.split(wanted, np.flatnonzero(np.diff(groups)) + 1):
            at = int(run[0])
            for frame in self.scan(at, int(run[-1]) + 1, columns):
                first, last = np.searchsorted(run, [at, at + frame.height])
                chunks.append(gather_frame(frame, run[first:last] - at))
                at += frame.height
        return gather_frame(pl.concat(chunks), places)

    def view(self) -> View | None:
        """Where a store already holds these very values, if one does."""
        return None

    def release(self) -> None:  # noqa: B027
        """Drop results that were kept for speed; a cache now holds what came of them."""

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

    def files(self) -> Sequence[SourceFile]:
        """Its rows file by file, or nothing if it changes only as a whole."""
        return ()


def marks_of(metadata: Mapping[str, ColumnMetadata]) -> Marks:
    return {n: "arrow" if m.arrow else "tensor" for n, m in metadata.items() if m.arrow or m.tensor}


def gather_frame(frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    return frame[rows] if frame.width else pl.DataFrame(height=len(rows))


def frame_of(columns: Mapping[str, pl.Series], height: int) -> pl.DataFrame:
    """A frame that has its height even without columns."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=height)


def by_name(frame: pl.DataFrame) -> dict[str, pl.Series]:
    return dict(zip(frame.columns, frame.get_columns(), strict=True))


def pick(frame: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Columns by their exact names: `*` and `^...$` are not patterns here."""
    if frame.columns == list(columns):
        return frame
    return frame_of({name: frame.get_column(name) for name in columns}, frame.height)
