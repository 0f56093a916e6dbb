"""Finding the stores that already hold a table's values."""

from collections.abc import Iterable

import numpy as np

from tabload.plan.concat import Concat
from tabload.store.joined import JoinedStore
from tabload.store.memory import materialise
from tabload.store.table import Stored
from tabload.table import Table


def stored_as(table: Table) -> Stored | None:
    """The table as a view of stores, if that takes no copy of its values."""
    if isinstance(table, Stored):
        return table
    if (view := table.view()) is None:
        return None
    if isinstance(view.table, Concat):
        whole = _joined(view.table, map(stored_as, view.table.inputs))
    else:
        whole = stored_as(view.table)
    return None if whole is None else whole.viewed(view, table)


def in_stores(table: Table) -> Table:
    """A table that is cheap to read at random. Only what no store holds yet is copied to memory."""
    view = table.view()
    if isinstance(table, Concat) and any(part.cached for part in table.inputs):
        parts = [materialise(p) if (s := stored_as(p)) is None else s for p in table.inputs]
        return Concat(parts) if (joined := _joined(table, parts)) is None else joined
    inputs = view.table.inputs if view is not None and isinstance(view.table, Concat) else []
    if inputs and all(isinstance(part, Stored) or part.view() for part in inputs):
        return table  # their layouts differ, so each is read by itself
    return materialise(table)


def _joined(concat: Concat, found: Iterable[Stored | None]) -> Stored | None:
    parts = [part for part in found if part is not None]
    if len(parts) < len(concat.inputs) or any(
        (part.store.layout.schema, part.columns) != (parts[0].store.layout.schema, parts[0].columns)
        for part in parts
    ):
        return None
    store, rows = JoinedStore([part.store for part in parts]), None
    if not all(part.has_every_row for part in parts):
        starts = np.cumsum([0, *(part.store.rows for part in parts[:-1])])
        rows = np.concatenate(
            [p.store_rows(np.arange(p.rows)) + at for p, at in zip(parts, starts, strict=True)]
        )
    return Stored(store, concat.metadata, concat.identity, concat.locate, parts[0].columns, rows)
