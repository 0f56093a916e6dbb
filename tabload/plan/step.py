"""A table that is made from another, and the loops that run a chain of them.

A step says only what it does itself. Nothing here recurses, so a chain may be of any length.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import polars as pl

from tabload.errors import TabloadError
from tabload.indices import Rows
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator, chunks_of, run
from tabload.plan.stacking import tighten
from tabload.plan.widths import typical_bytes
from tabload.table import Bounds, ColumnMetadata, Held, Table, View
from tabload.waiting import Waits

T = TypeVar("T")
AnyTable = TypeVar("AnyTable", bound=Table)


class bottom_up(once[T]):
    """A cached property that is computed for earlier steps first, so that nothing recurses."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        earlier, step = [], instance
        while instance is not None and not step.hides_parent:
            step = step.parent
            if not isinstance(step, Step) or self.name in vars(step):
                break
            earlier.append(step)
        for step in reversed(earlier):
            getattr(step, self.name)
        return super().__get__(instance, owner)


@dataclass(eq=False, repr=False)
class Step(Table):
    """Its fields are its arguments, and never change. Only they are pickled, or go into a key.

    By default a step passes its input on. A subclass overrides the methods of the first section.
    """

    parent: Table

    #: Names the step in cache keys.
    tag: ClassVar[str]
    #: True for a disk cache, since a hit must not evaluate earlier steps.
    hides_parent = False
    #: True if, after a cache, its own columns are gathered from a store and so never copied.
    is_gathered = False
    # These follow from which methods a subclass overrides, so that none can be forgotten.
    keeps_rows: ClassVar[bool]  # its row i is its input's row i
    keeps_values: ClassVar[bool]
    streams: ClassVar[bool]  # it works on its input's chunks, in order

    def __init_subclass__(cls) -> None:
        cls.keeps_rows = cls.own_offsets is Step.own_offsets and cls.input_rows is Step.input_rows
        cls.keeps_values = cls.operator is Step.operator
        cls.streams = cls.scan_loose is Step.scan_loose

    def __post_init__(self) -> None:
        self.has_static_schema = self.parent.has_static_schema
        self._offsets: Rows  # once they are known

    # What a step decides for itself.

    @property
    def input(self) -> Table:
        """The table that it reads. Usually that is `parent`; for a cache, the stored copy."""
        return self.parent

    @property
    def is_row_wise(self) -> bool:
        """Whether a row's result depends on that row's values alone."""
        return False

    @property
    def expressions(self) -> Sequence[pl.Expr]:
        """The polars expressions that the user passed."""
        return ()

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        """Check the step against its parent's schema, and give its own with the metadata."""
        return self.parent.schema, self.parent.metadata

    def operator(self, columns: Sequence[str]) -> Operator:
        """How to make `columns` from the input's rows."""
        return Operator(columns, lambda chunk: chunk)

    def scan_operator(self, rows: slice, columns: Sequence[str]) -> tuple[slice, Operator]:
        """The input's rows that a scan of these needs, and what to do with them."""
        return rows, self.operator(columns)

    def input_rows(self, rows: Rows) -> Rows | None:
        """Map these row numbers to the input's. Return None if that is not cheap."""
        return rows

    def take_unaided(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        """Read rows for which `input_rows` returned None."""
        return Table.take(self, rows, columns)

    def input_row_near(self, row: int) -> int | None:
        """A row of the input that is from the same file, if there is one."""
        return row

    def input_column(self, column: str) -> str | None:
        """The input's column that this one passes on unchanged, if there is one."""
        return column if self.keeps_values else None

    def made_bytes(self, columns: Sequence[str]) -> float:
        """An estimate of a row's size in these columns, none of which is passed on."""
        return sum(typical_bytes(self.schema[name]) for name in columns)

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        """The input's columns that `hold` and a scan will read."""
        return self.operator(columns).columns

    def hold(self, columns: Sequence[str]) -> None:
        """Compute what these columns need of the whole table, and keep it until `drop`."""

    def drop(self) -> None: ...

    def own_offsets(self, later: Sequence[Step]) -> Rows:
        """This step's row groups. `later` has the next steps, so that filters count together."""
        return self.input.offsets()

    def own_identity(self) -> str:
        """Override it if rows are dropped or reordered, or state for other rows would load."""
        return self.input.identity()

    # What follows from that, for the whole chain.

    @bottom_up
    def _resolved(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        return self.resolve()

    @bottom_up
    def _identity(self) -> str:
        return self.own_identity()

    @bottom_up
    def cached(self) -> bool:
        return self.input.cached

    @bottom_up
    def seekable(self) -> bool:
        return self.input.seekable

    @bottom_up
    def draft(self) -> Table | None:
        draft = None if self.hides_parent else self.parent.draft
        return None if draft is None else self.with_parents([draft])

    @property
    def parents(self) -> Sequence[Table]:
        return (self.parent,)

    def with_parents(self, parents: Sequence[Table]) -> Self:
        return replace(self, parent=parents[0])

    @property
    def schema(self) -> pl.Schema:
        return self._resolved[0]

    @property
    def metadata(self) -> Mapping[str, ColumnMetadata]:
        return self._resolved[1]

    def identity(self) -> str:
        self.offsets()  # so that filters count together, and not one by one
        return self._identity

    def offsets(self) -> Rows:
        if "_offsets" not in vars(self):
            pending = list(self.steps(until=lambda step: "_offsets" in vars(step)))[::-1]
            for at, step in enumerate(pending, 1):
                step._offsets = step.own_offsets(pending[at:])
        return self._offsets

    def steps(self, until: Callable[[Step], bool] = lambda step: False) -> Iterator[Step]:
        """This step, its input, and so on, for as long as they are steps."""
        table: Table = self
        while isinstance(table, Step) and not until(table):
            yield table
            table = table.input

    def prepare(self, columns: Sequence[str]) -> None:
        self.offsets()
        asked = []
        for step in self.steps():
            asked.append((step, columns))
            if not (columns := step.needs(columns)):
                break
        else:
            step.input.prepare(columns)
        for step, columns in reversed(asked):
            step.hold(columns)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return (tighten(frame, self.schema) for frame in self.scan_loose(start, stop, columns))

    def scan_loose(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        table, ranges, columns, operators = self._scanned(start, stop, columns)
        for first, last in ranges:
            for chunk in run(chunks_of(table, first, last, columns), operators):
                yield chunk.frame
                del chunk  # before the next is decoded

    @property
    def stores(self) -> Collection[Waits]:
        *_, source = lineage(self)
        return source.stores

    def hold_rows(self, start: int, stop: int, columns: Sequence[str]) -> list[Held]:
        table, ranges, columns, _ = self._scanned(start, stop, columns)
        if isinstance(table, Step):  # it needs none of its input, or has it all already
            return []
        return [held for first, last in ranges for held in table.hold_rows(first, last, columns)]

    def _scanned(
        self, start: int, stop: int, columns: Sequence[str]
    ) -> tuple[Table, Iterator[tuple[int, int]], Sequence[str], list[Operator]]:
        """The table, rows and columns that a scan reads, and the operators that it then runs."""
        offsets, rows, operators = self.offsets(), slice(start, stop), list[Operator]()
        table: Table = self
        while isinstance(table, Step) and table.streams and columns and start < stop:
            rows, operator = table.scan_operator(rows, columns)
            operators.append(operator)
            table, columns = table.input, operator.columns
        return table, _ranges_with_rows(table.offsets(), offsets, rows), columns, operators[::-1]

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        self.offsets()
        operators: list[tuple[Operator, Rows]] = []
        table: Table = self
        while isinstance(table, Step) and (below := table.input_rows(rows)) is not None:
            operators.append((operator := table.operator(columns), rows))
            table, rows, columns = table.input, below, operator.columns
        frame = (table.take_unaided if isinstance(table, Step) else table.take)(rows, columns)
        where = partial(table.locate, int(rows[0]))
        for operator, rows in reversed(operators):
            size = operator.limit.rows if operator.limit else len(rows)
            frame = pl.concat(
                operator.apply(Chunk(frame.slice(at, size), rows[at : at + size], where)).frame
                for at in range(0, len(rows), size)
            )
        return tighten(frame, self.schema)

    def view(self) -> View | None:
        names: dict[str, Any] = {name: name for name in self.schema}
        steps, rows = list(self.steps(until=lambda step: step.is_gathered)), None
        for step in steps:
            names = {name: step.input_column(column) for name, column in names.items()}
            if None in names.values():
                return None
        if not self.cached:
            return None
        for step in steps:
            if not step.keeps_rows and not (step.streams and len(step) == len(step.input)):
                rows = step.input_rows(np.arange(len(step)) if rows is None else rows)
                step.drop()  # the view has the rows' numbers now
        return View(steps[-1].input if steps else self, names, rows)

    def row_bytes(self, columns: Sequence[str]) -> float:
        made = 0.0
        for step in self.steps():
            inputs = [step.input_column(name) for name in columns]
            made += step.made_bytes([n for n, i in zip(columns, inputs, strict=True) if i is None])
            if not (columns := [name for name in inputs if name is not None]):
                return made
        return step.input.row_bytes(columns) + made

    def bounds(self, column: str) -> Bounds | None:
        for step in self.steps():
            if (passed_on := step.input_column(column)) is None or not step.streams:
                return None
            column = passed_on
        return step.input.bounds(column)

    def locate(self, row: int) -> str | None:
        for step in self.steps():
            if (near := step.input_row_near(row)) is None:
                return None
            row = near
        return step.input.locate(row)

    def release(self) -> None:
        for step in self.steps():
            step.drop()
        step.input.release()

    def arguments(self) -> list[Any]:
        """The fields after `parent`."""
        return [getattr(self, field.name) for field in fields(self)[1:]]

    def stand_in(self) -> Table | None:
        """A table that is already built, to pickle in place of this step and those before it."""
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        flat = []
        table: Table = self
        while isinstance(table, Step) and (stand_in := table.stand_in()) is None:
            flat.append((type(table), table.arguments()))
            table = table.parent
        return _chain, (table if stand_in is None else stand_in, flat[::-1])


def _chain(table: Table, steps: list[tuple[type[Step], list[Any]]]) -> Table:
    for step, arguments in steps:
        table = step(table, *arguments)
    return table


def checked(table: AnyTable) -> AnyTable:
    """Check a table's steps. Return its draft if that is sound, or else the table itself."""
    if (draft := table.draft) is not None:
        with contextlib.suppress(TabloadError):  # other files may have the column, or widen it
            draft.schema  # noqa: B018
            return cast(AnyTable, draft)
    table.schema  # noqa: B018
    return table


def lineage(table: Table) -> Iterator[Table]:
    """A table, its parent, and so on, down to the source."""
    yield table
    while isinstance(table, Step):
        yield (table := table.parent)


def _ranges_with_rows(offsets: Rows, kept: Rows, rows: slice) -> Iterator[tuple[int, int]]:
    """`rows` of a table with these `offsets`, without the groups that are empty in `kept`."""
    start, first = rows.start, int(offsets.searchsorted(rows.start, "right"))
    if kept is not offsets:
        inside = kept[first : offsets.searchsorted(rows.stop)]
        for group in (first + np.flatnonzero(np.diff(inside) == 0)).tolist():
            if start < offsets[group]:
                yield start, int(offsets[group])
            start = int(offsets[group + 1])
    if start < rows.stop:
        yield start, rows.stop
