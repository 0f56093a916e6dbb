"""A step that keeps the rows that a mask chooses: the base of filters, splits and subsets."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.errors import StepError
from tabload.hashing import derive_identity, hash_integers
from tabload.indices import Rows
from tabload.once import once
from tabload.plan.chunks import Chunk, Operator, chunks_of, run
from tabload.plan.scanner import Scanner, runs_of_groups
from tabload.plan.step import Step
from tabload.table import pick

Mask = NDArray[np.bool_]
_Bits = NDArray[np.uint8]

# Kept rows are counted for each granule, so that a range of them can be found again without a mask.
_GRANULE_ROWS = 1024


def rows_checksum(rows: Rows) -> int:
    """Those of several sets of rows add up to that of them all, modulo 2**64."""
    return int(hash_integers(rows, 0).sum())


def masked_identity(input_identity: str, checksum: int) -> str:
    return derive_identity(input_identity, "filter", checksum)


class Rule(NamedTuple):
    columns: Sequence[str]  # of the input
    keeps: Callable[[Chunk], Mask]


class _KeptRows:
    """How many rows are kept before each granule, gathered a few row groups at a time."""

    def __init__(self, keep_masks: bool) -> None:
        self._granules, self._kept = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        self.checksum = 0
        self.masks: list[tuple[int, _Bits]] | None = [] if keep_masks else None

    def add(self, offsets: Rows, masks: Sequence[tuple[int, _Bits]]) -> Rows:
        """Take in the groups with these input offsets, and return their offsets among kept rows."""
        at = int(offsets[0])
        granules = np.union1d(
            offsets, np.arange(at + -at % _GRANULE_ROWS, offsets[-1], _GRANULE_ROWS)
        )
        kept = np.full_like(granules, self._kept[-1][-1])
        for length, bits in masks:
            rows = at + np.flatnonzero(np.unpackbits(bits).view(bool))
            kept += rows.searchsorted(granules)
            self.checksum = (self.checksum + rows_checksum(rows)) % 2**64
            if self.masks is not None:
                self.masks.append((at, bits))
            at += length
        if len(granules) > 1:
            self._granules.append(granules[1:])
            self._kept.append(kept[1:])
        return kept[granules.searchsorted(offsets)]

    @once
    def granules(self) -> Rows:
        return np.concatenate(self._granules)

    @once
    def kept(self) -> Rows:
        return np.concatenate(self._kept)


@dataclass(eq=False, repr=False)
class Masked(Step):
    """It counts its rows in one scan, and works the mask out again whenever they are read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts: _KeptRows  # once it has counted
        self._counting = threading.Lock()
        self.keeps_mask = False  # even if its input is not cached

    @abstractmethod
    def rule(self) -> Rule: ...

    @property
    def is_counted(self) -> bool:
        return "_counts" in vars(self)

    def rule_needs(self) -> Sequence[str]:
        """The columns that `rule` reads, including those that it reads whole."""
        return self.rule().columns

    def possible_groups(self, count: int) -> Mask:
        """False for each row group that is known to have no row to keep."""
        return np.ones(count, bool)

    def own_offsets(self, later: Sequence[Step]) -> Rows:
        with self._counting:
            if not self.is_counted:
                _count([self, *takewhile(lambda step: step.is_row_wise, later)])
        return self._counts.kept[self._counts.granules.searchsorted(self.input.offsets())]

    def own_identity(self) -> str:
        return masked_identity(self.input.identity(), self._counts.checksum)

    def mask(self) -> _Bits:
        """A bit for each row of the input, most significant first. It needs `keeps_mask`."""
        self.offsets()
        whole = np.zeros(len(self.input) // 8 + 2, np.uint8)
        for at, bits in self._counts.masks or ():
            first, shifted = at // 8, bits.astype(np.uint16) << (8 - at % 8)
            whole[first : first + len(bits)] |= (shifted >> 8).astype(np.uint8)
            whole[first + 1 : first + 1 + len(bits)] |= shifted.astype(np.uint8)
        return whole[: -(-len(self.input) // 8)]

    def scan_operator(self, rows: slice, columns: Sequence[str]) -> tuple[slice, Operator]:
        granules, kept, rule = self._counts.granules, self._counts.kept, self.rule()
        next_row = at = -1  # where the next chunk should begin, in the input and here

        def apply(chunk: Chunk) -> Chunk:
            nonlocal next_row, at
            start, stop, mask = chunk.rows.start, chunk.rows.stop, rule.keeps(chunk)
            first = at if start == next_row else int(kept[granules.searchsorted(start)])
            last = granules.searchsorted(stop, "right") - 1
            whole = max(granules[last] - start, 0)
            if whole and first + np.count_nonzero(mask[:whole]) != kept[last]:
                raise StepError(
                    "a filter kept other rows than it did before. Steps must be deterministic: "
                    "move random ones to the loader's transform=."
                )
            frame = _filter(chunk.frame, mask, columns)
            next_row, at = stop, first + frame.height
            low, high = max(first, rows.start), min(at, rows.stop)
            return Chunk(
                frame.slice(low - first, max(high - low, 0)), slice(low, high), chunk.where
            )

        first, last = kept.searchsorted(rows.start, "right") - 1, kept.searchsorted(rows.stop)
        inputs = list(dict.fromkeys([*columns, *rule.columns]))
        return slice(int(granules[first]), int(granules[last])), Operator(inputs, apply)

    def needs(self, columns: Sequence[str]) -> Sequence[str]:
        return list(dict.fromkeys([*columns, *self.rule_needs()]))

    def input_rows(self, rows: Rows) -> Rows | None:
        return self._input_rows[rows] if self.cached else None

    def input_row_near(self, row: int) -> int:
        self.offsets()
        return int(self._counts.granules[self._counts.kept.searchsorted(row, "right") - 1])

    def drop(self) -> None:
        vars(self).pop("_input_rows", None)
        if self.keeps_mask and not self.cached and self.is_counted:
            self._counts.masks = None

    @once
    def _input_rows(self) -> Rows:
        """Eight bytes for each kept row, so built only for random access to a cache."""
        self.offsets()
        rows = [at + np.flatnonzero(np.unpackbits(bits)) for at, bits in self._counts.masks or ()]
        return np.concatenate([np.empty(0, np.int64), *rows])


def _count(steps: list[Step]) -> None:
    """Count the rows of all the masked steps among these in one scan, not in one each."""
    while not isinstance(steps[-1], Masked):
        steps.pop()
    masked, table = [step for step in steps if isinstance(step, Masked)], steps[0].input
    offsets = table.offsets()
    # A row group is read for as many of the masks as come before one that rules it out.
    possible = np.stack([step.possible_groups(len(offsets) - 1) for step in masked])
    depths = np.logical_and.accumulate(possible).sum(0)

    def read(number: int) -> list[list[tuple[int, _Bits]]]:
        (first, last), masks = runs[number], [list[tuple[int, _Bits]]() for _ in masked]
        with ahead.reading(number):
            if depth := depths[first]:
                columns, operators = _recording(steps[: steps.index(masked[depth - 1]) + 1], masks)
                chunks = chunks_of(table, int(offsets[first]), int(offsets[last]), columns)
                deque(run(chunks, operators), 0)
        return masks

    columns = _recording(steps, [[] for _ in masked])[0]
    table.prepare(columns)
    counts, runs = (
        [_KeptRows(step.cached or step.keeps_mask) for step in masked],
        runs_of_groups(table, columns, depths),
    )
    with Scanner.for_runs(len(runs)) as scanner:
        reads = ([(int(offsets[a]), int(offsets[b]))] if depths[a] else [] for a, b in runs)
        ahead = scanner.read_ahead(table, columns, reads)
        for (first, last), masks in zip(runs, scanner.map(read, range(len(runs))), strict=True):
            inside = offsets[first : last + 1]
            for count, own in zip(counts, masks, strict=True):
                inside = count.add(inside, own)
    for step, count in zip(masked, counts, strict=True):
        step._counts = count


def _recording(
    steps: Sequence[Step], masks: list[list[tuple[int, _Bits]]]
) -> tuple[Sequence[str], list[Operator]]:
    """The columns to read, and operators that run the steps and add to each one's `masks`."""

    def record(rule: Rule, own: list[tuple[int, _Bits]], columns: Sequence[str]) -> Operator:
        def apply(chunk: Chunk) -> Chunk:
            own.append((chunk.frame.height, np.packbits(mask := rule.keeps(chunk))))
            return chunk._replace(frame=_filter(chunk.frame, mask, columns))

        return Operator(list(dict.fromkeys([*columns, *rule.columns])), apply)

    operators, columns = [], list[str]()
    remaining = masks[: sum(isinstance(step, Masked) for step in steps)]
    for step in reversed(steps):
        if isinstance(step, Masked):
            operators.append(record(step.rule(), remaining.pop(), columns))
        else:
            operators.append(step.operator(columns))
        columns = list(operators[-1].columns)
    return columns, operators[::-1]


def _filter(frame: pl.DataFrame, mask: Mask, columns: Sequence[str]) -> pl.DataFrame:
    if not columns:
        return pl.DataFrame(height=int(np.count_nonzero(mask)))
    return pick(frame, columns).filter(pl.Series(mask))
