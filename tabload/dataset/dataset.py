"""The table that users hold."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeGuard

import polars as pl
from torch.utils.data import Dataset

from tabload.batch import Batch
from tabload.cache.step import Cache
from tabload.dataset.range_index import warn_of_range_index
from tabload.dataset.sliding import Sliding
from tabload.dataset.source import TableSource
from tabload.indices import checked_rows, positive
from tabload.internals.torch import never_compiled
from tabload.plan.concat import Concat
from tabload.plan.head import Head
from tabload.plan.join import Join, KeyedTable, Matched
from tabload.plan.map_batches import MapBatches
from tabload.plan.pushdown import filtered
from tabload.plan.scanner import scan_in_order
from tabload.plan.select import Select
from tabload.plan.sort import Sort
from tabload.plan.split import Split
from tabload.plan.step import Step, checked
from tabload.plan.terms import Expressions, flatten, parse
from tabload.table import Table


class TableDataset(Dataset[Batch]):
    """A lazy table. Each step returns a new one, and means what it means in polars.

    Make one with a `scan_` or `from_` function, `open_cache` or `concat`.
    """

    def __init__(self, table: Table) -> None:
        if not isinstance(table, Table):
            raise TypeError("make a TableDataset with tl.scan_parquet, from_arrow or from_polars")
        self._source = TableSource(table)

    def __repr__(self) -> str:
        if not self._table.has_static_schema:
            return "TableDataset(columns decided by map_batches)"
        return f"TableDataset({', '.join(f'{n}: {dtype}' for n, dtype in self.schema.items())})"

    def select(self, *exprs: Expressions, **named: Any) -> TableDataset:
        """Keep these columns. Only what they need is read."""
        return self._select([*flatten(exprs)], named, keep=False)

    def with_columns(self, *exprs: Expressions, **named: Any) -> TableDataset:
        """Add or replace columns."""
        return self._select([*flatten(exprs)], named, keep=True)

    def filter(self, *predicates: Expressions, **equal_to: Any) -> TableDataset:
        """Keep the rows where every predicate is true."""
        masks: list[Any] = [pl.Series(p) if _is_mask(p) else p for p in predicates]
        exprs = [term.plain() for term in parse(masks)]
        exprs += [pl.col(name).eq(value) for name, value in equal_to.items()]
        if not exprs:
            raise TypeError("filter needs at least one predicate")
        return self._then(filtered(self._table, tuple(exprs)))

    def sort(
        self,
        by: Expressions,
        *more_by: Expressions,
        descending: bool | Sequence[bool] = False,
        nulls_last: bool | Sequence[bool] = False,
        maintain_order: bool = True,
    ) -> TableDataset:
        """Order the rows. Ties keep their order, whatever polars' `maintain_order` says."""
        keys = tuple(term.plain() for term in parse([by, *more_by]))
        flags = (tuple(f) if isinstance(f, Iterable) else (f,) for f in (descending, nulls_last))
        return self._then(Sort(self._table, keys, *flags))

    def head(self, n: int = 5) -> TableDataset:
        """The first `n` rows, or all but the last `-n`."""
        return self._then(Head(self._table, operator.index(n)))

    def map_batches(
        self,
        fn: Callable[[pl.DataFrame], pl.DataFrame],
        *,
        batch_size: int | None = None,
        version: str | int | None = None,
    ) -> TableDataset:
        """Run a deterministic function on chunks of any size, possibly from several threads.

        It must keep the row count, and give the same columns and types for every chunk. A call
        gets at most `batch_size` rows, and fewer if its result would be larger than about 60 MB.

        With `version`, a disk cache knows the function by that alone, and neither fingerprints it
        nor tries it on a sample. Give each function its own, such as "tokenize-2", and change it
        whenever the function's results would change.
        """
        if not callable(fn):
            raise TypeError(f"map_batches needs a function, not {type(fn).__name__}")
        _check_version(version)
        size = None if batch_size is None else positive(batch_size, "batch_size")
        return self._then(MapBatches(self._table, fn, version, size))

    def join(
        self,
        other: TableDataset,
        on: str | Sequence[str] | None = None,
        how: Literal["inner", "left"] = "inner",
        *,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
        suffix: str = "_right",
    ) -> TableDataset:
        """polars' join, in this dataset's row order. The keys of `other` must be unique.

        Only `other` is held in memory. After a cache its columns are gathered for each batch, and
        not stored for each row.
        """
        if not isinstance(other, TableDataset):
            raise TypeError(
                f"join needs a TableDataset, not {type(other).__name__}. Make one with "
                "tl.from_polars or tl.from_arrow."
            )
        if how not in ("inner", "left"):
            raise ValueError(f'how must be "inner" or "left", not {how!r}')
        if (on is None) == (left_on is None) or (left_on is None) != (right_on is None):
            raise ValueError("join needs either on=, or both left_on= and right_on=")
        keys = _names(left_on if on is None else on, "the key")
        theirs = _names(right_on if on is None else on, "the key")
        if len(keys) != len(theirs):
            raise ValueError(f"left_on has {len(keys)} columns, but right_on has {len(theirs)}")
        held = other._table if other._table.cached else Cache(other._table, None, None)
        keyed, left = KeyedTable(held, theirs), self
        if how == "inner":
            left = self._then(Matched(self._table, keyed, keys))
        return left._then(Join(left._table, keyed, keys, suffix))

    @never_compiled
    def lookup(self, keys: Any, *, on: str, missing: Literal["raise", "zeros"] = "raise") -> Batch:
        """The rows whose column `on` has these keys. Thread-safe, for use in `transform=`.

        Integer keys may have any shape, which then leads each tensor's. Other columns stay flat. An
        absent key is a `KeyError`, or with `missing="zeros"` gives zeros, empty lists and null
        strings. The first call builds an index, and brings the table into memory unless cached.
        """
        if missing not in ("raise", "zeros"):
            raise ValueError(f'missing must be "raise" or "zeros", not {missing!r}')
        if not isinstance(on, str):
            raise TypeError(f"on must be one column's name, not {on!r}. For several, use join.")
        return self._source.lookup(on).batch(keys, with_zeros=missing == "zeros")

    def sliding(
        self,
        length: int,
        *,
        by: str | Sequence[str] | None = None,
        order_by: str | Sequence[str] | None = None,
        stride: int = 1,
        pad: bool = False,
        static: str | Sequence[str] = (),
    ) -> TableDataset:
        """A row for each run of `length` rows in one series. Series come in order of `by`.

        Numeric and time columns become `[B, length, ...]`, while `by` and `static` columns keep the
        last row's value. With `pad`, the first window ends at a series' first row, zeros fill the
        left, and a bool column `mask` marks real rows. Windows are gathered, never stored. They
        count rows, so one may span a gap in time. To filter by time, use `pl.col(...).arr.last()`.
        """
        series, order, kept = (
            ()
            if given is None or (isinstance(given, list | tuple) and not given)
            else _names(given, what)
            for what, given in (("by", by), ("order_by", order_by), ("static", static))
        )
        length, stride = positive(length, "length"), positive(stride, "stride")
        return self._then(Sliding(self._table, length, series, order, stride, bool(pad), kept))

    def split(
        self, fraction: float, *, by: str | Sequence[str] | None = None, seed: int = 0
    ) -> tuple[TableDataset, TableDataset]:
        """`(rest, held_out)`, where `held_out` has `fraction` of the rows, in their order.

        With `by`, it has about that fraction of the keys. A key's side depends only on its
        value and `seed`, so it stays there when data is added.
        """
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction}")
        keys = () if by is None else _names(by, "by")
        side = partial(Split, self._table, float(fraction), keys, operator.index(seed))
        return self._then(side(False)), self._then(side(True))

    def cache(
        self, directory: str | os.PathLike[str] | None = None, *, version: str | int | None = None
    ) -> TableDataset:
        """Keep the result from its first use on: in `directory`, or in memory without one.

        A disk cache is rebuilt when its files, expressions or functions change. If a source or
        step cannot be fingerprinted, pass `version`, and change it whenever that one changes. The
        other steps still count in full.
        """
        if version is not None and directory is None:
            raise ValueError("version names an entry on disk, so it needs a directory")
        _check_version(version)
        if directory is None:
            return self._then(Cache(self._table, None, None))
        if "://" in os.fspath(directory):
            raise ValueError(f"a cache is memory-mapped, so it must be local, not at {directory}")
        cache = Cache(self._table, Path(directory).expanduser().absolute(), version)
        cache.key()  # fails now for what cannot be fingerprinted
        return self._then(cache)

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema(self._table.schema)

    @property
    def stacks(self) -> dict[str, list[str]]:
        """For each `tl.stack` column, the names of its columns in order."""
        return {name: list(n.stacked) for name, n in self._table.metadata.items() if n.stacked}

    @property
    def cache_path(self) -> Path | None:
        """The entry on disk that serves this dataset, built if need be. See `open_cache`."""
        return None if (stored := self._source.stored()) is None else stored.store.folder

    def to_polars(self) -> pl.DataFrame:
        return pl.concat([*self._frames()] or [pl.DataFrame(schema=self.schema)])

    def __len__(self) -> int:
        if isinstance(self._table, Cache | Concat | Join | Sliding):
            self._source.stored()  # so that a worker forked after this needs nothing of polars
        return len(self._source)

    @never_compiled
    def __getbatch__(self, indices: Any) -> Batch:
        """These rows, in this order: a slice, or a 1-D integer range, list, array or tensor."""
        batch: Batch = self._source.batch(checked_rows(indices, len(self)))
        return batch

    def __getitem__(self, indices: Any) -> Batch:
        return self.__getbatch__(indices)

    def __getitems__(self, indices: Any) -> Batch:
        """For torch's own DataLoader, with a `collate_fn` that returns its argument."""
        return self.__getbatch__(indices)

    @property
    def _table(self) -> Table:
        return self._source.table

    def _select(self, exprs: list[Any], named: dict[str, Any], keep: bool) -> TableDataset:
        step = Select(self._table, parse(exprs, named), keep)
        if step.has_static_schema and step.draft is None:
            step.reuse_plan([*enumerate(exprs), *named.items()])
        return self._then(step)

    def _then(self, step: Step) -> TableDataset:
        if step.has_static_schema:
            warn_of_range_index(checked(step).parent, step.expressions)
        return TableDataset(step)

    def _frames(self) -> Iterator[pl.DataFrame]:
        table = self._source.current()
        return scan_in_order(table, table.schema.names())


def _names(given: Any, what: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{what} must be a column name or a list of them, not {given!r}")
    return names


def _check_version(version: object) -> None:
    if not isinstance(version, str | int | None):
        raise TypeError(f"version must be a string or an integer, not {version!r}")


def _is_mask(predicate: object) -> TypeGuard[Sequence[bool]]:
    return isinstance(predicate, list | tuple) and all(type(item) is bool for item in predicate)
