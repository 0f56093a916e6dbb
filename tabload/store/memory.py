"""Building a store in memory."""

from __future__ import annotations

import mmap
import threading

import numpy as np
import polars as pl

from tabload import kernels
from tabload.batch.allocation import Allocate
from tabload.errors import TooLargeError
from tabload.forking import require_polars
from tabload.io.files import FileSource
from tabload.io.partitioned import Partitioned
from tabload.machine import available_bytes, format_bytes, warn_beyond_share
from tabload.plan.scanner import scan_all
from tabload.plan.tree import post_order
from tabload.progress import progress
from tabload.region import Bytes, Region, private_map
from tabload.store.layout import Layout, records_name
from tabload.store.packing import Packer
from tabload.store.records import Store
from tabload.store.table import Stored
from tabload.table import Table

_USABLE_SHARE = 0.9
_RECHECK_BYTES = 128 << 20


class MemoryBuilder:
    """A store being filled. Rows' records have a known size; the other arrays grow."""

    def __init__(self, layout: Layout, rows: int, allocate: Allocate | None = None) -> None:
        size = rows * layout.strides[0]
        self._layout, self._rows = layout, rows
        self._sink = _MemorySink(
            allocate(size) if allocate else np.frombuffer(private_map(size), np.uint8, size)
        )
        self._packer = Packer(layout, rows, self._sink)
        self.pack, self.pack_batch = self._packer.pack, self._packer.pack_batch

    @property
    def spare_bytes(self) -> int:
        """What the strings and lists packed so far take, beyond the rows' records."""
        return self._sink.grown_bytes

    def finish(self) -> Store:
        sizes = self._packer.sizes()
        regions = {name: Region(self._sink.array(name, size)) for name, size in sizes.items()}
        return Store(self._layout, self._rows, regions)


def materialise(table: Table) -> Stored:
    """A copy of the table in memory."""
    require_polars()
    columns, layout = table.schema.names(), Layout(table.schema)
    needed = len(table) * max(layout.strides[0], table.row_bytes(columns))
    _require_room(needed)
    warn_beyond_share(needed, "holding this table in memory", "Ranks share a .cache(directory).")
    table.prepare(columns)
    _require_room(needed)  # whole-table steps have taken their share by now
    builder = MemoryBuilder(layout, len(table))
    with progress("Loading into memory", len(table), " rows") as advance:

        def pack(row: int, frame: pl.DataFrame) -> None:
            builder.pack(row, frame)
            advance(frame.height)

        scan_all(table, columns, pack, loose=True)
    stored = Stored(builder.finish(), table.metadata, table.identity, table.locate)
    if reads_files(table):
        stored.identity()  # while the files are still there; frames take longer and can wait
    table.release()
    return stored


def reads_files(table: Table) -> bool:
    return any(isinstance(one, FileSource | Partitioned) for one in post_order(table))


def _require_room(needed: float) -> None:
    if needed > _USABLE_SHARE * (free := available_bytes()):
        raise TooLargeError(
            f"holding this table in memory needs about {format_bytes(needed)} more, and "
            f"{format_bytes(free)} is free. Keep it on disk with .cache(directory), or stream it "
            'with shuffle="window".'
        )


class _MemorySink:
    def __init__(self, records: Bytes) -> None:
        self._records = records
        self._growing: dict[str, mmap.mmap] = {}
        self._unchecked = self.grown_bytes = 0
        self._writing = dict[str, int]()  # how many threads hold a view of each array
        self._changed = threading.Condition()

    def write(self, name: str, stride: int, first: int, count: int, fields: kernels.Fields) -> None:
        start, stop = first * stride, (first + count) * stride
        if name == records_name(0):
            kernels.interleave(self._records[start:stop], stride, fields)
            return
        with self._changed:
            # Footers can understate strings by far, so watch the real growth too.
            self._unchecked += stop - start
            self.grown_bytes += stop - start
            if self._unchecked > _RECHECK_BYTES:
                self._unchecked = 0
                _require_room(2 * _RECHECK_BYTES)
            # Threads copy side by side. Only growing, which may move the array, excludes them.
            while self._writing.setdefault(name, 0) and len(self._growing[name]) < stop:
                self._changed.wait()
            out = self.array(name, stop)[start:]
            self._writing[name] += 1
        try:
            if len(fields) == 1 and fields[0][1] == stride:
                out[:] = fields[0][2].view(np.uint8)
            else:
                kernels.interleave(out, stride, fields)
        finally:
            del out
            with self._changed:
                self._writing[name] -= 1
                self._changed.notify_all()

    def set_bits(self, name: str, at: int, bits: Bytes) -> None:
        with self._changed:
            self.array(name, at + len(bits))[at:] |= bits

    def array(self, name: str, size: int) -> Bytes:
        """The first `size` bytes. A view must be dropped before the array can grow again."""
        if name == records_name(0):
            return self._records
        if name not in self._growing:
            self._growing[name] = private_map(size)
        mapping = self._growing[name]
        if len(mapping) < size:
            try:
                mapping.resize(2 * size)  # moves page tables, not bytes
            except (SystemError, OSError):  # no mremap here
                self._growing[name] = private_map(2 * size)
                self._growing[name][: len(mapping)] = mapping
        return np.frombuffer(self._growing[name], np.uint8, size)
