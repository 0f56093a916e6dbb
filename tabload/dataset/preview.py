"""A table's first rows, for a notebook, without a pass over the table."""

from __future__ import annotations

import html

import polars as pl

from tabload.cache.probes import runs_python
from tabload.cache.step import Cache
from tabload.errors import TabloadError
from tabload.io import FrameSource, LazySource
from tabload.plan.folds import Deck, Fold, Share
from tabload.plan.head import Head
from tabload.plan.map_batches import MapBatches
from tabload.plan.masked import Masked
from tabload.plan.row_index import RowIndex
from tabload.plan.scanner import scan_in_order
from tabload.plan.split import Split
from tabload.plan.step import Step, lineage
from tabload.plan.subset import Subset
from tabload.plan.tree import pop_parents, post_order
from tabload.store.table import Stored
from tabload.table import Table

_SHOWN_ROWS = 5
# How far into its input to look for rows that the filters keep.
_SEARCHED_ROWS = (1 << 10, 1 << 15, 1 << 20)
# Any step is quick on so few rows that are in memory, and so is numbering them.
_FEW_ROWS, _FEW_TO_NUMBER = 1 << 21, 1 << 26


def preview_html(table: Table, fallback: str) -> str:
    try:
        frame, note = _first_rows(_without_unbuilt_caches(table))
    except TabloadError as error:
        frame, note = None, f"{type(error).__name__}: {error}"
    if frame is None:
        return f"<pre>{html.escape(fallback)}</pre><small>{html.escape(note)}</small>"
    with pl.Config(tbl_hide_dataframe_shape=True):
        return f"<small>{note}</small>{frame._repr_html_()}"


def _first_rows(table: Table) -> tuple[pl.DataFrame | None, str]:
    """The rows if they are cheap to find, and a line about them."""
    base, *later = reversed([*lineage(table)])
    if is_quick := all(map(_is_quick, post_order(base))):
        while later and _is_quick(later[0]):
            base = later.pop(0)
    if is_quick and not later:
        return _head(base), f"TableDataset of {len(base):,} rows"
    for rows in _SEARCHED_ROWS:
        start = Head(base, rows) if is_quick else _start_of_query(base, rows)
        if start is None or (prefix := _applied(later, start)) is None:
            return None, "Its first rows depend on all the others. To see them: .head().to_polars()"
        if (frame := _head(prefix)).height or len(start) < rows:
            return frame, "TableDataset, first rows"
    return frame, f"TableDataset, with none of its source's first {rows:,} rows"


def _head(table: Table) -> pl.DataFrame:
    frames = scan_in_order(Head(table, _SHOWN_ROWS), table.schema.names())
    return pl.concat([*frames] or [pl.DataFrame(schema=table.schema)])


def _without_unbuilt_caches(table: Table) -> Table:
    made: list[Table] = []
    for one in post_order(table, _is_built):
        if _is_built(one):
            made.append(one.input if isinstance(one, Cache) else one)
        elif isinstance(one, Cache):
            made.append(pop_parents(made, one)[0])
        else:
            parents = pop_parents(made, one)
            made.append(one if [*parents] == [*one.parents] else one.with_parents(parents))
    return made[0]


def _is_built(table: Table) -> bool:
    return isinstance(table, Cache) and table.stand_in() is not None


def _is_quick(table: Table) -> bool:
    """Whether it counts its rows and gives the first at little cost, given that its parents do."""
    if not isinstance(table, Step):
        return not isinstance(table, LazySource)
    return _reads_little(table) or _is_small(table)


def _reads_little(step: Step) -> bool:
    if not isinstance(step, Masked):
        return isinstance(step, Head | Deck) or _keeps_prefix(step)
    by_position = (
        isinstance(step, Subset)
        or (isinstance(step, Split) and not step.by)
        or (isinstance(step, Fold | Share) and not step.parent.keys)
    )
    if by_position:
        return len(step.parent) <= _FEW_TO_NUMBER
    return step.is_row_wise and step.is_counted


def _is_small(table: Table) -> bool:
    tables = post_order(table)
    sources = [one for one in tables if not one.parents]
    in_memory = all(isinstance(one, FrameSource | Stored) for one in sources)
    return in_memory and sum(map(len, sources)) <= _FEW_ROWS and not any(map(runs_python, tables))


def _keeps_prefix(step: Step) -> bool:
    """Whether its result on its input's first rows is the start of its result on them all."""
    if isinstance(step, Head):
        return step.count >= 0
    return isinstance(step, MapBatches | RowIndex | Subset) or step.is_row_wise


def _start_of_query(table: Table, rows: int) -> Table | None:
    start = table.beginning(rows) if isinstance(table, LazySource) else None
    return None if start is None else Head(start, rows)


def _applied(steps: list[Table], table: Table) -> Table | None:
    for step in steps:
        table = step.with_parents([table])
        if not (isinstance(table, Step) and _keeps_prefix(table)):
            return None
    return table
