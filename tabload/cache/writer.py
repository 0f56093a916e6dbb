"""Writing the files of a cache entry, in memory that does not grow with the table."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from tabload import kernels
from tabload.cache.checking import boot_id, checksum, flush
from tabload.cache.manifest import MANIFEST, Extent, Manifest
from tabload.plan.scanner import scan_all
from tabload.progress import progress
from tabload.region import Bytes
from tabload.store.layout import Layout
from tabload.store.packing import Packer
from tabload.table import Table

# Whole, aligned writes of this size let the kernel cache the file in huge pages.
_WRITE_BYTES = 2 << 20
# Flushing a smaller entry would double its build time, and checking it after a reboot is quick.
_FLUSHED_FROM_BYTES = 2 << 30


def write_rows(folder: Path, table: Table, threads: int | None = None) -> dict[str, list[Extent]]:
    """Write the data files, and return the extents of each.

    Without `threads`, other ranks are waiting, so it takes the whole machine and shows progress.
    """
    layout, sink, alone = Layout(table.schema), _FileSink(folder), threads is None
    packer = Packer(layout, len(table), sink)
    with progress("Building the cache", len(table), " rows", shown=alone, delay=0) as advance:

        def pack(row: int, frame: pl.DataFrame) -> None:
            packer.pack(row, frame)
            advance(frame.height)

        scan_all(table, table.schema.names(), pack, loose=True, alone=alone, threads=threads)
    return {name: sink.finish(name, size) for name, size in packer.sizes().items()}


def write_file(path: Path, data: Bytes) -> list[Extent]:
    path.write_bytes(data.data)
    return [(0, len(data), zlib.crc32(data.data))]


def write_manifest(
    folder: Path,
    key: str,
    table: Table,
    identity: str,
    extents: dict[str, list[Extent]],
    mask_rows: Sequence[int] = (),
    share: float = 1,
) -> None:
    """Write the last file, and flush them all if they are this `share` of a large entry."""
    size = sum(length for file in extents.values() for _, length, _ in file)
    boot = boot_id() if size < _FLUSHED_FROM_BYTES * share else None
    rows, metadata = len(table), dict(table.metadata)
    manifest = Manifest(key, rows, table.schema, metadata, identity, extents, boot, (), mask_rows)
    (folder / MANIFEST).write_text(manifest.to_json())
    if boot is None:
        for path in folder.iterdir():
            flush(path)


class _FileSink:
    """Plain writes, since a full disk kills a process that writes through a mapping."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._extents: dict[str, list[Extent]] = {}
        self._created: set[str] = set()

    def write(self, name: str, stride: int, first: int, count: int, fields: kernels.Fields) -> None:
        start, stop = first * stride, (first + count) * stride
        scratch = np.zeros(min(_WRITE_BYTES, stop - start) + 2 * stride, np.uint8)
        columns = [(at, width, column.view(np.uint8)) for at, width, column in fields]
        at, crc = start, 0
        with self._open(name) as descriptor:
            while at < stop:
                end = min((at // _WRITE_BYTES + 1) * _WRITE_BYTES, stop)
                low, high = (at - start) // stride, -(-(end - start) // stride)
                cut = tuple((o, w, column[low * w : high * w]) for o, w, column in columns)
                kernels.interleave(scratch[: (high - low) * stride], stride, cut)
                data = scratch[(at - start) % stride :][: end - at]
                crc = zlib.crc32(data.data, crc)
                _write_all(descriptor, data, at)
                at = end
        self._extents.setdefault(name, []).append((start, stop - start, crc))

    def set_bits(self, name: str, at: int, bits: Bytes) -> None:
        with self._open(name) as descriptor:
            old = np.frombuffer(os.pread(descriptor, len(bits), at), np.uint8)
            bits[: len(old)] |= old
            _write_all(descriptor, bits, at)

    def finish(self, name: str, size: int) -> list[Extent]:
        with self._open(name) as descriptor:
            os.ftruncate(descriptor, size)
        if name in self._extents:
            return sorted(self._extents[name])
        return [(0, size, checksum(self._folder / name, 0, size))]

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[int]:
        # Created only once: a file that someone deleted would come back with zeros for its rows.
        create = 0 if name in self._created else os.O_CREAT
        descriptor = os.open(self._folder / name, os.O_RDWR | create, 0o666)
        self._created.add(name)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _write_all(descriptor: int, data: Bytes, at: int) -> None:
    while len(data):
        written = os.pwrite(descriptor, data.data, at)
        data, at = data[written:], at + written
