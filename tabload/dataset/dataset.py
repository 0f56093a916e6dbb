"""The table that users hold."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeGuard

import polars as pl
from torch.utils.data import Dataset

from tabload.batch import Batch
from tabload.batch.picking import only_row
from tabload.cache.step import Cache
from tabload.dataset.preview import preview_html
from tabload.dataset.range_index import warn_of_range_index
from tabload.dataset.sliding import Sliding
from tabload.dataset.source import TableSource
from tabload.indices import checked_rows, from_either_end, is_integer, positive
from tabload.integrations.readers import refuse_row_collator
from tabload.internals.cpython import calling_frame
from tabload.internals.torch import never_compiled
from tabload.plan.concat import Concat
from tabload.plan.expressions import selector
from tabload.plan.folds import ClassDeck, Deck, Fold, GroupDeck, Share
from tabload.plan.head import Head
from tabload.plan.join import Join, KeyedTable, Matched
from tabload.plan.map_batches import MapBatches
from tabload.plan.pushdown import filtered
from tabload.plan.rename import Rename
from tabload.plan.reorder import taken
from tabload.plan.row_index import RowIndex
from tabload.plan.scanner import scan_in_order
from tabload.plan.select import Select
from tabload.plan.sort import Sort
from tabload.plan.split import Split
from tabload.plan.step import Step, checked
from tabload.plan.terms import Expressions, flatten, parse
from tabload.remedies import how_to_open, type_name
from tabload.table import Table
from tabload.tracebacks import brief

_ANY_OPENER = "a tl.scan_ or tl.from_ function"


class TableDataset(Dataset[Batch]):
    """A lazy table. Each step returns a new one, and means what it means in polars.

    Make one with a `scan_` or `from_` function, `open_cache` or `concat`. `len(ds)` counts its
    rows, and `ds[i]` is one of them, as a dict. A slice, or a 1-D range, list, array or tensor of
    row numbers, gives a `Batch`. Only an integer and a slice may count from the end. Reading is
    thread-safe. In a notebook, a dataset shows its first rows.

    Examples:
        >>> ds = tl.from_dict({"age": [31, 58, 44], "city": ["Oslo", "Lima", "Pune"]})
        >>> ds[0]
        {'age': tensor(31), 'city': 'Oslo'}
        >>> ds[-2:]["age"], ds[[2, 2, 0]]["age"]
        (tensor([58, 44]), tensor([44, 44, 31]))
    """

    def __init__(self, table: Table) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"make a TableDataset with {how_to_open(table) or _ANY_OPENER}")
        self._source = TableSource(table)

    def __repr__(self) -> str:
        if not self._table.has_static_schema:
            return "TableDataset(columns decided by map_batches)"
        return f"TableDataset({', '.join(f'{n}: {dtype}' for n, dtype in self.schema.items())})"

    def _repr_html_(self) -> str:
        return preview_html(self._table, repr(self))

    def select(self, *exprs: Expressions, **named: Any) -> TableDataset:
        """Keep these columns. Only what they need is read.

        Args:
            *exprs: column names, polars expressions or selectors, or lists of them.
            **named: more of them, each under a new name.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.select("b", twice=pl.col("a") * 2).columns
            ['b', 'twice']
        """
        return self._select([*flatten(exprs)], named, keep=False)

    def with_columns(self, *exprs: Expressions, **named: Any) -> TableDataset:
        """Add or replace columns, and keep the others.

        Args:
            *exprs: polars expressions, or lists of them.
            **named: more of them, each under a new name.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.with_columns(pl.col("b").fill_null(0))[:]["b"].tolist()
            [4.0, 0.0, 6.0]
        """
        return self._select([*flatten(exprs)], named, keep=True)

    def drop(self, *columns: Expressions, strict: bool = True) -> TableDataset:
        """Leave these columns out.

        Args:
            *columns: names or selectors, or lists of them.
            strict: whether a name that is no column's is an error.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.drop("a").columns
            ['b']
        """
        return self._select([~selector(flatten(columns), strict)], {}, keep=False)

    def rename(
        self, mapping: Mapping[str, str] | Callable[[str], str], *, strict: bool = True
    ) -> TableDataset:
        """Give columns new names. They keep their places.

        Args:
            mapping: each old name with its new one, or a function from any name to its new one.
            strict: whether an old name that is no column's is an error.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.rename({"a": "id"}).columns
            ['id', 'b']
        """
        given = {name: mapping(name) for name in self.columns} if callable(mapping) else mapping
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str) for name in (*given, *given.values())
        ):
            raise TypeError(f'rename needs names as text, as in {{"old": "new"}}, not {given!r}')
        return self._then(Rename(self._table, tuple(given.items()), bool(strict)))

    def with_row_index(self, name: str = "index", offset: int = 0) -> TableDataset:
        """Number the rows, in a new first column that later steps and shuffles carry along.

        As in polars it is a `UInt32`, so call `.long()` on it before you index a tensor with it.

        Args:
            name: the new column's.
            offset: the first row's number.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.with_row_index().sort("a")[:]["index"].tolist()
            [1, 2, 0]
        """
        if not isinstance(name, str):
            raise TypeError(f"the index's name must be text, not {name!r}")
        if operator.index(offset) < 0:
            raise ValueError(f"offset must not be negative, but is {offset}")
        return self._then(RowIndex(self._table, name, operator.index(offset)))

    def filter(self, *predicates: Expressions, **equal_to: Any) -> TableDataset:
        """Keep the rows where every predicate is true. They are counted once, at first use.

        Args:
            *predicates: polars expressions that give a bool, or lists of bools.
            **equal_to: columns, each with the value that it must have.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> len(ds.filter(pl.col("a") > 1)), len(ds.filter(a=3))
            (2, 1)
        """
        masks: list[Any] = [pl.Series(p) if _is_mask(p) else p for p in predicates]
        exprs = [term.plain() for term in parse(masks)]
        exprs += [pl.col(name).eq(value) for name, value in equal_to.items()]
        if not exprs:
            raise TypeError("filter needs at least one predicate")
        return self._then(filtered(self._table, tuple(exprs)))

    def drop_nulls(self, subset: Expressions | None = None) -> TableDataset:
        """Leave out the rows that have a null. As in polars, NaN is not null.

        Args:
            subset: the columns to look at, as names or selectors. By default, all.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.drop_nulls()[:]["a"]
            tensor([1, 3])
        """
        chosen = pl.all() if subset is None else selector(flatten([subset]), True).as_expr()
        present = pl.all_horizontal(True, chosen.is_not_null())
        return self._then(filtered(self._table, (present,)), is_users=False)

    def sort(
        self,
        by: Expressions,
        *more_by: Expressions,
        descending: bool | Sequence[bool] = False,
        nulls_last: bool | Sequence[bool] = False,
        maintain_order: bool = True,
    ) -> TableDataset:
        """Order the rows. Unless it follows a cache, the columns that are read stay in memory.

        Args:
            by: a column's name or an expression, or a list of them.
            *more_by: further keys.
            descending: one bool, or one for each key.
            nulls_last: one bool, or one for each key.
            maintain_order: accepted as in polars. Ties always keep their order.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.sort("a")[:]["a"]
            tensor([1, 2, 3])
        """
        keys = tuple(term.plain() for term in parse([by, *more_by]))
        flags = (tuple(f) if isinstance(f, Iterable) else (f,) for f in (descending, nulls_last))
        return self._then(Sort(self._table, keys, *flags))

    def head(self, n: int = 5) -> TableDataset:
        """Keep the first rows.

        Args:
            n: how many. If negative, all but the last `-n`.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.head(2)[:]["a"]
            tensor([3, 1])
        """
        return self._then(Head(self._table, operator.index(n)))

    def take(self, indices: Any) -> TableDataset:
        """A lazy dataset of these rows, in this order.

        Ascending rows stream like a filter's. Others stay in memory, unless this follows a cache.

        Args:
            indices: row numbers, as a list, range, array, Series or tensor, or a slice. They may
                repeat, and negative ones count from the end.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.take([2, 0, -1])[:]["a"]
            tensor([2, 3, 2])
        """
        return self._then(taken(self._table, indices))

    def map_batches(
        self,
        fn: Callable[[pl.DataFrame], pl.DataFrame],
        *,
        batch_size: int | None = None,
        version: str | int | None = None,
    ) -> TableDataset:
        """Run a function on chunks of any size, possibly from several threads.

        Args:
            fn: from a polars DataFrame to another. It must be deterministic, keep the row count,
                and give the same columns and types for every chunk. Its result on the first rows
                (up to 1,024) sets the schema, so later steps are checked only at first use.
            batch_size: the most rows in one call. A call also gets fewer if its result would be
                larger than about 60 MB.
            version: a disk cache then knows the function by this alone, and neither fingerprints
                it nor tries it on a sample. Give each function its own, such as "tokenize-2", and
                change it whenever the function's results would change.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.map_batches(lambda frame: frame * 10)[:]["a"]
            tensor([30, 10, 20])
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
        """Add another table's columns by key, as polars does, in this dataset's row order.

        Only `other` is held in memory. After a cache its columns are gathered for each batch, and
        not stored for each row.

        Args:
            other: a dataset whose keys are unique.
            on: the key's column, or several, if they have the same names on both sides.
            how: `"inner"` drops the rows that have no match, and `"left"` gives them nulls.
            left_on: this dataset's key columns, in place of `on`.
            right_on: those of `other`.
            suffix: added to a name of `other` that this dataset has too.

        Examples:
            >>> items = tl.from_dict({"item": [7, 8], "price": [10, 20]})
            >>> tl.from_dict({"item": [8, 8, 7]}).join(items, on="item")[:]["price"]
            tensor([20, 20, 10])
        """
        if not isinstance(other, TableDataset):
            raise TypeError(
                f"join needs a TableDataset, not {type_name(other)}. Make one with "
                f"{how_to_open(other) or _ANY_OPENER}."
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
        """Get rows by key, as a `Batch`. It is thread-safe, for use in `transform=`.

        The first call builds an index, and brings the table into memory unless it is cached.

        Args:
            keys: integers or strings. Integer keys may have any shape, which then leads each
                tensor's. Other columns stay flat.
            on: the column that has the keys, each once.
            missing: an absent key raises a `KeyError`, or with `"zeros"` gives zeros, empty lists
                and null strings.

        Examples:
            >>> items = tl.from_dict({"item": [7, 8], "price": [10, 20]})
            >>> items.lookup(torch.tensor([[8, 7], [7, 7]]), on="item")["price"].tolist()
            [[20, 10], [10, 10]]
        """
        if missing not in ("raise", "zeros"):
            raise ValueError(f'missing must be "raise" or "zeros", not {missing!r}')
        if not isinstance(on, str):
            raise TypeError(f"on must be one column's name, not {on!r}. For several, use join.")
        with brief():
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
        """Make a row of each run of `length` rows in one series.

        Numeric and time columns become `[B, length, ...]`. Windows are gathered, never stored. They
        count rows, so one may span a gap in time. To filter by time, use `pl.col(...).arr.last()`.

        Args:
            length: the rows in a window.
            by: the columns that tell series apart. Series come in their order.
            order_by: the columns that order a series' rows. By default they keep their order.
            stride: the rows from one window's start to the next.
            pad: end the first window at a series' first row. Zeros fill the left, and a bool
                column `mask` marks the real rows.
            static: columns that keep only the last row's value, as those of `by` do.

        Examples:
            >>> tl.from_dict({"sales": [5, 6, 7, 8]}).sliding(3)[:]["sales"].tolist()
            [[5, 6, 7], [6, 7, 8]]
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
        self,
        fraction: float,
        *,
        by: str | Sequence[str] | None = None,
        stratify: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> tuple[TableDataset, TableDataset]:
        """Divide the rows at random into `(rest, held_out)`. Both keep their order.

        Args:
            fraction: the share that is held out, exact to a row.
            by: columns whose equal values stay together, such as a user's id. About `fraction` of
                the keys are then held out. A key's side depends only on its value and `seed`, so it
                stays there when data is added.
            stratify: columns whose values are classes, in place of `by`. Each class's share is
                then exact to a row. Null is a class too.
            seed: another gives another split.

        Examples:
            >>> ds = tl.from_dict({"label": [0] * 8 + [1] * 4})
            >>> train, test = ds.split(0.25, stratify="label")
            >>> test[:]["label"]
            tensor([0, 0, 1])
        """
        if isinstance(fraction, list | tuple):  # as for torch's random_split
            raise TypeError(
                f"split takes the one share that is held out, such as 0.2, not {fraction!r}. For "
                "three parts, split again."
            )
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction}")
        side: Callable[[bool], Step]
        if stratify is None:
            keys = () if by is None else _names(by, "by")
            side = partial(Split, self._table, float(fraction), keys, operator.index(seed))
        else:
            side = partial(Share, _deck(self._table, by, stratify, seed), float(fraction))
        return self._then(side(False)), self._then(side(True))

    def folds(
        self,
        k: int,
        *,
        by: str | Sequence[str] | None = None,
        stratify: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> list[tuple[TableDataset, TableDataset]]:
        """`(train, validation)` pairs for cross-validation. Each row is in one validation set.

        Args:
            k: how many pairs. The validation sets' sizes differ by one row at most.
            by: columns whose equal values stay together. It is then the keys that are divided
                evenly, so a key's fold may change when data is added.
            stratify: columns whose values are classes, in place of `by`. Each class is then divided
                evenly too. Null is a class as well.
            seed: another gives other folds.

        Examples:
            >>> ds = tl.from_dict({"label": [0] * 6 + [1] * 3})
            >>> [valid[:]["label"].tolist() for train, valid in ds.folds(3, stratify="label")]
            [[0, 0, 1], [0, 0, 1], [0, 0, 1]]
        """
        if (count := positive(k, "k")) < 2:
            raise ValueError("k must be at least 2, since one fold leaves nothing to train on")
        fold = partial(Fold, _deck(self._table, by, stratify, seed), count)
        return [(self._then(fold(i, False)), self._then(fold(i, True))) for i in range(count)]

    def cache(
        self, directory: str | os.PathLike[str] | None = None, *, version: str | int | None = None
    ) -> TableDataset:
        """Keep the result from its first use on, laid out for fast shuffled reads.

        Args:
            directory: a local folder, where the result outlasts this process and is rebuilt when
                its files, expressions or functions change. Without one it is kept in memory.
            version: needed if a source or step cannot be fingerprinted. Change it whenever that
                one changes. The other steps still count in full.

        Examples:
            >>> flights = tl.scan_parquet("data/flights/month=1").select("distance")
            >>> len(flights.cache("cache"))
            27004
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
        """The columns' names and polars types.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.schema["a"]
            Int64
        """
        with brief():
            return pl.Schema(self._table.schema)

    @property
    def columns(self) -> list[str]:
        """The columns' names, in order.

        Examples:
            >>> ds = tl.from_dict({"a": [1, 2, 3], "b": [4.0, None, 6.0]})
            >>> ds.columns
            ['a', 'b']
        """
        return self.schema.names()

    @property
    def stacks(self) -> dict[str, list[str]]:
        """For each `tl.stack` column, the names of its columns in order.

        Examples:
            >>> tl.from_dict({"a": [1], "b": [2]}).select(x=tl.stack("b", "a")).stacks
            {'x': ['b', 'a']}
        """
        return {name: list(n.stacked) for name, n in self._table.metadata.items() if n.stacked}

    @property
    def cache_path(self) -> Path | None:
        """The entry on disk that serves this dataset, built if need be. See `open_cache`.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.cache("cache").cache_path.parent.name, ds.cache_path
            ('cache', None)
        """
        return None if (stored := self._source.stored()) is None else stored.store.folder

    def to_polars(self) -> pl.DataFrame:
        """Read every row into a polars DataFrame.

        Examples:
            >>> ds = tl.from_dict({"a": [3, 1, 2]})
            >>> ds.to_polars()["a"].to_list()
            [3, 1, 2]
        """
        with brief():
            return pl.concat([*self._frames()] or [pl.DataFrame(schema=self.schema)])

    def __len__(self) -> int:
        with brief():
            if isinstance(self._table, Cache | Concat | Join | Sliding):
                self._source.stored()  # so that a worker forked after this needs nothing of polars
            return len(self._source)

    @never_compiled
    def __getbatch__(self, indices: Any) -> Batch:
        """These rows, in this order: a slice, or a 1-D integer range, list, array or tensor."""
        with brief():
            batch: Batch = self._source.batch(checked_rows(indices, len(self)))
        return batch

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, str):
            raise TypeError(f"a dataset is indexed by row. For a column, use select({indices!r}).")
        if is_integer(indices):
            return only_row(self.__getbatch__(from_either_end([int(indices)], len(self))))
        return self.__getbatch__(indices)

    def __getitems__(self, indices: Any) -> Batch:
        """For torch's own DataLoader, with a `collate_fn` that returns its argument."""
        refuse_row_collator(calling_frame())
        return self.__getbatch__(indices)

    @property
    def _table(self) -> Table:
        return self._source.table

    def _select(self, exprs: list[Any], named: dict[str, Any], keep: bool) -> TableDataset:
        step = Select(self._table, parse(exprs, named), keep)
        if step.has_static_schema and step.draft is None:
            with brief():
                step.reuse_plan([*enumerate(exprs), *named.items()])
        return self._then(step)

    def _then(self, step: Step, *, is_users: bool = True) -> TableDataset:
        """`is_users` says whether the user wrote the step's expressions."""
        if step.has_static_schema:
            with brief():
                parent = checked(step).parent
            warn_of_range_index(parent, step.expressions if is_users else ())
        return TableDataset(step)

    def _frames(self) -> Iterator[pl.DataFrame]:
        table = self._source.current()
        return scan_in_order(table, table.schema.names())


def _names(given: Any, what: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{what} must be a column name or a list of them, not {given!r}")
    return names


def _deck(table: Table, by: Any, stratify: Any, seed: int) -> Deck:
    if by is not None and stratify is not None:
        raise ValueError(
            "pass by= or stratify=, not both: keys that stay together cannot keep each class's "
            "share exact. Over many keys, by= alone keeps the shares close."
        )
    if stratify is not None:
        return ClassDeck(table, _names(stratify, "stratify"), operator.index(seed))
    if by is not None:
        return GroupDeck(table, _names(by, "by"), operator.index(seed))
    return Deck(table, (), operator.index(seed))


def _check_version(version: object) -> None:
    if not isinstance(version, str | int | None):
        raise TypeError(f"version must be a string or an integer, not {version!r}")


def _is_mask(predicate: object) -> TypeGuard[Sequence[bool]]:
    return isinstance(predicate, list | tuple) and all(type(item) is bool for item in predicate)
