"""Passing a scan's chunks through the operators of a chain of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from typing import Any, NamedTuple

import polars as pl

from tabload.table import CHUNK_BYTES, Table
from tabload.waiting import raise_if_stopped

_BLANK_ROWS = 1 << 20  # in a chunk that has no columns


class Chunk(NamedTuple):
    frame: pl.DataFrame
    rows: Any  # their numbers in the frame's table: a slice in `scan`, an array in `take`
    where: Callable[[], str | None]  # the first row's file, for error messages


class Operator(NamedTuple):
    """The input columns that a step needs for one read, and its function for each chunk."""

    columns: Sequence[str]
    apply: Callable[[Chunk], Chunk]
    limit: RowLimit | None = None


@dataclass
class RowLimit:
    """How many rows one call of an operator may get. Threads share it without a lock."""

    rows: int
    most: float = inf

    def measure(self, result: pl.DataFrame) -> None:
        """Follow the size of the results. It grows in steps, since a few rows may be untypical."""
        fitting = 1.25 * CHUNK_BYTES * result.height / max(result.estimated_size(), 1)
        self.rows = max(int(min(fitting, max(self.rows, 32 * result.height), self.most)), 1)


def chunks_of(table: Table, start: int, stop: int, columns: Sequence[str]) -> Iterator[Chunk]:
    """A loose scan, with each frame's place. With no columns, nothing is read."""
    starts = range(start, stop, _BLANK_ROWS)
    blanks = (pl.DataFrame(height=min(_BLANK_ROWS, stop - at)) for at in starts)
    for frame in table.scan_loose(start, stop, columns) if columns else blanks:
        yield Chunk(frame, slice(start, start + frame.height), partial(table.locate, start))
        start += frame.height
        del frame


def run(chunks: Iterator[Chunk], operators: Sequence[Operator]) -> Iterator[Chunk]:
    """Pass scanned chunks through the operators, cut up where one asks for fewer rows."""
    pending: list[tuple[int, Chunk]] = []
    while pending or (pending := [(0, chunk) for chunk in islice(chunks, 1)]):
        first, chunk = pending.pop()
        for level in range(first, len(operators)):
            raise_if_stopped()
            _, apply, limit = operators[level]
            if limit is not None and chunk.frame.height > (max_rows := limit.rows):
                chunk, rest = _cut(chunk, max_rows)
                pending.append((level, rest))
                del rest
            if not (chunk := apply(chunk)).frame.height:
                break
        else:
            yield chunk
        del chunk


def _cut(chunk: Chunk, count: int) -> tuple[Chunk, Chunk]:
    frame, rows, where = chunk
    head = Chunk(frame.slice(0, count), slice(rows.start, rows.start + count), where)
    return head, Chunk(frame.slice(count), slice(rows.start + count, rows.stop), where)
