"""Show a table to the learners of several features, in one pass."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from tabload.dataset import TableDataset
from tabload.errors import SchemaError
from tabload.features.encoder import Encoder, Learner
from tabload.io import FrameSource
from tabload.io.threads import parallel_map
from tabload.machine import rank_cores
from tabload.plan.expressions import missing_column
from tabload.plan.scanner import map_in_order
from tabload.progress import progress


class Reading(NamedTuple):
    """What one feature reads, and a learner for each column that this gives."""

    exprs: Sequence[pl.Expr]
    learners: Mapping[str, Learner]

    def finish(self) -> dict[str, Encoder]:
        # The columns of a shared feature have one learner, which must finish only once.
        distinct = list(dict.fromkeys(self.learners.values()))
        finished = parallel_map(lambda learner: learner.finish(), distinct, rank_cores())
        done = dict(zip(distinct, finished, strict=True))
        return {name: done[learner] for name, learner in self.learners.items()}


def learn(data: TableDataset | pl.DataFrame, readings: Sequence[Reading], activity: str) -> None:
    """`activity` labels the progress bar."""
    # Features may read the same column, so each one's columns get its number as a prefix.
    wanted = [e.name.prefix(f"{i}:") for i, reading in enumerate(readings) for e in reading.exprs]
    if not wanted:
        return
    data = data.select(*wanted)
    table = FrameSource(data) if isinstance(data, pl.DataFrame) else data._table
    columns = table.schema.names()
    learners = [readings[int(n)].learners[name] for n, name in (c.split(":", 1) for c in columns)]
    turns = itertools.count()

    def scan(frame: pl.DataFrame) -> tuple[int, list[tuple[Learner, Any]]]:
        # Threads begin at different columns, so that they seldom want the same learner.
        work = deque(zip(learners, frame.get_columns(), strict=True))
        work.rotate(int(next(turns) * 0.618 * len(work)))
        return frame.height, [(learner, learner.scan(values)) for learner, values in work]

    # The scan needs the table's offsets anyway, so its length costs nothing more.
    with progress(activity, len(table), " rows") as advance:
        for rows, scanned in map_in_order(table, columns, scan):
            for learner, result in scanned:
                learner.update(result)
            advance(rows)


def unsuitable(name: str, error: Exception, schema: pl.Schema) -> SchemaError:
    """The error for an input of the feature `name` that polars refused."""
    problem = f"in {name!r}, an input does not suit the table: {str(error).splitlines()[0]}"
    return missing_column(problem.split("; valid")[0], schema)
