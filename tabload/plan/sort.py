"""`sort`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from tabload.indices import Rows
from tabload.once import once
from tabload.plan.expressions import explained
from tabload.plan.reorder import Reorder
from tabload.plan.scanner import collect
from tabload.plan.select import Select, unused_name
from tabload.plan.terms import Term
from tabload.table import ColumnMetadata


@dataclass(eq=False, repr=False)
class Sort(Reorder):
    """Ties keep their order, so that every process gets the same table."""

    by: tuple[pl.Expr, ...]
    descending: tuple[bool, ...]  # one for all keys, or one for each
    nulls_last: tuple[bool, ...]

    tag = "sort"

    @property
    def expressions(self) -> Sequence[pl.Expr]:
        return self.by

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        count = len(self._keys[1])
        if not count or {len(self.descending), len(self.nulls_last)} - {1, count}:
            raise ValueError(
                f"sort has {count} keys. It needs at least one, and descending and nulls_last "
                "must each be one bool, or one for each key."
            )
        return super().resolve()

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        select, keys = self._keys
        sorted_by = [] if "_order" in vars(self) else select.needs(keys)
        return list(dict.fromkeys([*super().needs(columns), *sorted_by]))

    @once
    def _keys(self) -> tuple[Select, list[str]]:
        """The parent with a column added for each key, and their names."""
        prefix = unused_name(self.parent.schema)
        terms = tuple(Term((key.name.prefix(f"{prefix}{i}:"),)) for i, key in enumerate(self.by))
        select = Select(self.parent, terms, keep=True)
        return select, select.schema.names()[len(self.parent.schema) :]

    def find_order(self) -> Rows:
        select, names = self._keys
        keys = collect(select, names, "sort")
        keys.columns = [str(i) for i in range(len(names))]  # never taken for patterns
        descending, nulls_last = (
            flags * len(names) if len(flags) == 1 else flags
            for flags in (self.descending, self.nulls_last)
        )
        order = pl.arg_sort_by(
            keys.columns, descending=descending, nulls_last=nulls_last, maintain_order=True
        )
        select.drop()
        with explained(lambda: None):
            return keys.select(order).to_series().cast(pl.Int64).to_numpy()
