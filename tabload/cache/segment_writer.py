"""Building one segment: its branch's steps, over its own files alone."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tabload.cache.behaviour import BehaviourCheck, outputs_digest
from tabload.cache.contents import Contents, Leaf, rebuilt, steps_among
from tabload.cache.manifest import SEGMENT, mask_name
from tabload.cache.samples import write_samples
from tabload.cache.segments import Segment
from tabload.cache.writer import write_file, write_manifest, write_rows
from tabload.errors import SchemaError, StepError
from tabload.plan.concat import Concat
from tabload.plan.conform import conformed
from tabload.plan.map_batches import MapBatches
from tabload.plan.map_once import MapOnce, UntypedError
from tabload.plan.masked import Masked
from tabload.plan.row_range import RowRange
from tabload.plan.select import Select
from tabload.plan.step import Step
from tabload.table import Table


class OnePieceError(Exception):
    """The entry turns out not to be the sum of its segments."""


class Share(NamedTuple):
    """How much of the whole build one segment is."""

    segments: int
    of_bytes: float
    threads: int | None  # None for all, and a progress bar


class SegmentWriter:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._selects: dict[int, Select] = {}  # by node: one that is planned already
        #: For each segment that was written here, how to find a row's file.
        self.locators: dict[str, Callable[[int], str | None]] = {}

    def write(self, segment: Segment, share: Share, folder: Path) -> str:
        """Return the segment's name."""
        try:
            return self._write(segment, share, folder, own_types=True)
        except (UntypedError, StepError, SchemaError):
            if all(self._table(at).has_static_schema for at in segment.branch.path[-1:]):
                raise
        # A function's types are those that it gives for the table's first rows, not a segment's.
        for path in folder.iterdir():
            path.unlink()
        return self._write(segment, share, folder, own_types=False)

    def _write(self, segment: Segment, share: Share, folder: Path, own_types: bool) -> str:
        contents, branch = self._contents, segment.branch
        nodes = [contents.nodes[at] for at in branch.nodes]
        check = contents.check.of_part(steps_among(nodes), share.segments)
        base = table = rebuilt(nodes[: len(branch.base)], check)
        if segment.pieces:
            table = RowRange(base, segment.pieces[0].start, segment.pieces[-1].stop)
        steps, masked = len(steps_among(nodes[: len(branch.base)])), list[Masked]()
        for at in branch.path:
            node = self._table(at)
            if isinstance(node, Concat):
                table = conformed(table, node.columns)
                continue
            assert isinstance(node, Step)
            if isinstance(node, MapBatches) and not len(table):
                break  # a function need not work on no rows
            table = self._applied(at, check.watch(steps, node, table), branch.path, own_types)
            masked += [table] if isinstance(table, Masked) else []
            steps += 1
        extents = write_rows(folder, table, share.threads)
        for number, step in enumerate(masked):
            if len(step) < len(step.input):
                extents[mask_name(number)] = write_file(folder / mask_name(number), step.mask())
        name = f"{segment.key}-{len(segment.pieces)}{self._outputs(check, folder)}{SEGMENT}"
        identity = "" if segment.pieces else base.identity()
        mask_rows = [len(step.input) for step in masked]
        write_manifest(folder, name, table, identity, extents, mask_rows, share.of_bytes)
        table.release()
        self.locators[name] = table.locate
        return name

    def _applied(self, at: int, parent: Table, path: list[int], own_types: bool) -> Table:
        node = self._table(at)
        if isinstance(node, MapBatches):
            later = (self._table(other) for other in path if other > at)
            is_counted = any(isinstance(step, Masked) for step in later)
            return MapOnce.of(node, parent, is_counted, None if own_types else node)
        step = node.with_parents([parent])
        assert isinstance(step, Step)
        if isinstance(step, Select):
            step.plan_as(self._selects.setdefault(at, step))
        elif isinstance(step, Masked):
            step.keeps_mask = True
        if not step.is_row_wise:
            raise OnePieceError
        return step

    def _table(self, at: int) -> Table:
        node = self._contents.nodes[at]
        return node.table if isinstance(node, Leaf) else node

    @staticmethod
    def _outputs(check: BehaviourCheck, folder: Path) -> str:
        if not check.names:
            return ""
        write_samples(folder, record := check.record())
        return "-" + outputs_digest(record)[:16]
