"""Finding the stores that already hold a table's values."""

from collections.abc import Iterable

import numpy as np

from tabload.plan.concat import Concat
from tabload.plan.join import Join
from tabload.plan.step import Step
from tabload.store.concat import ConcatStore
from tabload.store.linked import LinkedStore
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
        whole = _concatenated(view.table, map(stored_as, view.table.inputs))
    elif isinstance(view.table, Join):
        left = stored_as(view.table.input)
        whole = None if left is None else _linked(view.table, left)
    else:
        whole = stored_as(view.table)
    return None if whole is None else whole.viewed(view, table)


def in_stores(table: Table) -> Table:
    """A table that is cheap to read at random. Only what no store holds yet is copied to memory."""
    if (stored := stored_as(table)) is not None:
        return stored
    if isinstance(table, Join) and isinstance(left := in_stores(table.input), Stored):
        return _linked(table, left)
    if table.cached and isinstance(table, Step) and _is_gathered(table):
        return table  # its later steps run on each batch
    view = table.view()
    if isinstance(table, Concat) and any(part.cached for part in table.inputs):
        parts = [in_stores(part) for part in table.inputs]
        whole = _concatenated(table, (part if isinstance(part, Stored) else None for part in parts))
        return Concat(parts) if whole is None else whole
    inputs = view.table.inputs if view is not None and isinstance(view.table, Concat) else []
    if inputs and all(isinstance(part, Stored) or part.view() for part in inputs):
        return table  # their layouts differ, so each is read by itself
    return materialise(table)


def _is_gathered(table: Table) -> bool:
    """Whether its rows share values, so that a copy would be larger than what it reads."""
    if isinstance(table, Step):
        steps = list(table.steps())
        return any(step.is_gathered for step in steps) or _is_gathered(steps[-1].input)
    if isinstance(table, Concat):
        return any(map(_is_gathered, table.inputs))
    return isinstance(table, Stored) and not table.store.has_records


def in_records(table: Table) -> Stored:
    """The table in a store of its own values. It is copied to memory unless it is in one."""
    stored = stored_as(table)
    return stored if stored is not None and stored.store.has_records else materialise(table)


def _linked(join: Join, left: Stored) -> Stored:
    store = LinkedStore(join, left, in_records(join.other.table))
    return Stored(store, join.metadata, join.identity, join.locate)


def _concatenated(concat: Concat, found: Iterable[Stored | None]) -> Stored | None:
    parts = [part for part in found if part is not None and part.store.has_records]
    if len(parts) < len(concat.inputs) or any(
        (part.store.layout.schema, part.columns) != (parts[0].store.layout.schema, parts[0].columns)
        for part in parts
    ):
        return None
    store, rows = ConcatStore([part.store for part in parts]), None
    if not all(part.has_every_row for part in parts):
        starts = np.cumsum([0, *(part.store.rows for part in parts[:-1])])
        rows = np.concatenate(
            [p.store_rows(np.arange(p.rows)) + at for p, at in zip(parts, starts, strict=True)]
        )
    return Stored(store, concat.metadata, concat.identity, concat.locate, parts[0].columns, rows)
