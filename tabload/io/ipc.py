"""Arrow IPC files and streams: mapped where they are local, and decoded only if compressed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tabload.errors import SourceError
from tabload.io import ipc_messages as messages
from tabload.io.convert import validate
from tabload.io.file import File
from tabload.io.files import FileSource
from tabload.io.footer import Footer
from tabload.io.ipc_messages import Block
from tabload.io.ipc_stream import index_stream
from tabload.io.limits import MAX_BATCH_BYTES, MAX_GROUP_ROWS
from tabload.io.listing import Listing
from tabload.io.pandas_index import read_index
from tabload.io.paths import Paths
from tabload.io.threads import LruCache, parallel_map
from tabload.table import CHUNK_BYTES


@dataclass
class IpcFooter(Footer):
    batches: list[Block]
    compressed: list[bool]
    #: The dictionaries that each batch of a stream needs. None for the file format.
    dictionaries: list[list[Block]] | None

    @cached_property
    def mapped(self) -> bool:
        return self.file.storage.local and not (
            any(self.compressed) or any(self.dictionaries or ())
        )

    def varying_width(self, column: str) -> float:
        return self._spare_width

    @cached_property
    def _spare_width(self) -> float:
        """The bytes that the fixed-width columns leave of a row, shared among the other columns."""
        widths = [column.width for column in self.columns.values()]
        bodies = zip(self.batches, self.compressed, strict=True)
        size = sum(batch.body * (3 if compressed else 1) for batch, compressed in bodies)
        spare = size / max(self.rows, 1) - sum(filter(None, widths))
        return 16 + max(spare, 0) / widths.count(None)


class IpcSource(FileSource[IpcFooter]):
    """The rows of Arrow IPC files, in groups that are their record batches."""

    def __init__(self, source: Paths | Listing, **options: Any) -> None:
        # Decoded batches that a scan left unfinished.
        self._small: LruCache[pa.RecordBatch] = LruCache()
        self._large: LruCache[pa.RecordBatch] = LruCache(2)
        super().__init__(source, **options)
        self.seekable = all(footer.mapped for footer in self.footers)

    def _read_footer(self, file: File) -> IpcFooter:
        dictionaries = None
        try:
            data = file.footer(b"ARROW1", "an Arrow IPC file")
        except SourceError:
            if file.read(0, len(messages.CONTINUATION)) != messages.CONTINUATION:
                raise
            data, found, dictionaries = index_stream(file)
            blocks, heads = list(found), list(found.values())
            schema = pa.ipc.read_schema(pa.py_buffer(data))
        else:
            blocks = messages.batch_blocks(data)
            if any(min(block) < 0 or sum(block) > file.version.size for block in blocks):
                raise file.corrupt("its footer points outside the file")
            # The footer says where each batch is, but only the batch's own header counts its rows.
            threads = 1 if file.storage.local else 8
            heads = parallel_map(lambda b: file.read(b.start, b.start + b.head), blocks, threads)
            schema = pa.ipc.open_file(_source(file, data)).schema
        batches = [messages.read_message(head) for head in heads]
        if any(batch.kind != messages.RECORD_BATCH for batch in batches):
            raise file.corrupt("its footer lists a batch where there is none")
        if not all(0 <= batch.rows <= MAX_GROUP_ROWS for batch in batches):
            raise file.corrupt(f"a batch's row count is not between 0 and {MAX_GROUP_ROWS:,}")
        shared = self._shared_schema(schema, file)
        offsets = np.cumsum([0, *(batch.rows for batch in batches)], dtype=np.int64)
        sha256 = hashlib.sha256(b"".join([data, *heads])).hexdigest()
        pandas = read_index(schema.metadata, shared.columns, int(offsets[-1]))
        compressed = [batch.compressed for batch in batches]
        return IpcFooter(
            file, shared, offsets, len(data), sha256, pandas, blocks, compressed, dictionaries
        )

    def _byte_ranges(
        self, footer: IpcFooter, start: int, stop: int, columns: list[str]
    ) -> list[tuple[int, int]]:
        if footer.dictionaries is None and len(columns) < len(footer.columns):
            return []  # pyarrow asks for just their buffers
        groups = range(footer.group_of(start), footer.group_of(stop - 1) + 1)
        blocks = [footer.batches[group] for group in groups]
        if footer.dictionaries is not None:
            needed = {block for group in groups for block in footer.dictionaries[group]}
            blocks += [Block(0, footer.size, 0), *needed]
        return [(block.start, sum(block)) for block in blocks]

    def _decode(
        self, footer: IpcFooter, start: int, stop: int, columns: list[str], whole: bool
    ) -> Iterator[pa.Table]:
        fields = sorted(footer.columns[name].position for name in columns)
        mapped, get_batch = footer.mapped, None
        while start < stop:
            group = footer.group_of(start)
            first, last = int(footer.offsets[group]), int(footer.offsets[group + 1])
            key = footer.file, group, tuple(fields)
            batch = None if mapped else self._small.take(key) or self._large.take(key)
            if batch is None:
                # Asking a mapped file for some of its fields would copy them.
                options = pa.ipc.IpcReadOptions(
                    included_fields=None if mapped else fields, use_threads=False
                )
                get_batch = get_batch or _open(footer, options)
                _check_size(footer.file, footer.batches[group], footer.compressed[group])
                batch = get_batch(group)
                batch = batch.select(fields) if mapped else batch
                batch.validate()
            end = min(stop, last)
            size = batch.get_total_buffer_size()
            if not mapped and end < last:
                (self._small if size <= CHUNK_BYTES else self._large).put(key, batch)
            step = max(int(CHUNK_BYTES * len(batch) / max(size, 1)), 1)
            for at in range(start, end, step):
                part = batch.slice(at - first, min(step, end - at))
                validate(part)  # offsets come straight from the file
                yield pa.Table.from_batches([part])
            start = end


def _open(footer: IpcFooter, options: pa.ipc.IpcReadOptions) -> Callable[[int], pa.RecordBatch]:
    """A function that reads a batch by its number."""
    file, batches, dictionaries = footer.file, footer.batches, footer.dictionaries
    if dictionaries is None:
        reader = pa.ipc.open_file(_source(file), options=options)
        return lambda group: reader.get_batch(group)
    if footer.mapped:
        data = _source(file)
        schema = pa.ipc.read_schema(data)
        return lambda group: pa.ipc.read_record_batch(data[batches[group].start :], schema)

    def read(group: int) -> pa.RecordBatch:
        # A short stream, with just the schema and the messages that this batch needs.
        blocks = [Block(0, footer.size, 0), *dictionaries[group], batches[group]]
        short = b"".join(file.read(block.start, sum(block)) for block in blocks)
        return pa.ipc.open_stream(short, options=options).read_next_batch()

    return read


def _source(file: File, footer: bytes = b"") -> pa.Buffer | pa.NativeFile:
    if file.storage.local:
        with pa.memory_map(os.fsencode(file.path)) as mapped:
            return mapped.read_buffer()  # the mapping outlives the descriptor
    return file.as_arrow({file.version.size - len(footer): footer})


def _check_size(file: File, batch: Block, compressed: bool) -> None:
    """A compressed buffer starts with its decoded size, which pyarrow allocates unasked."""
    size, body = batch.body, batch.start + batch.head
    if compressed and file.storage.local:
        data = np.frombuffer(_source(file), np.uint8)
        starts = body + messages.buffer_offsets(data[batch.start : body].tobytes())
        sizes = data[starts[:, None] + np.arange(8)].view("<i8")
        size = int(sizes.clip(0).sum(dtype=np.float64))
    if size > MAX_BATCH_BYTES and (compressed or not file.storage.local):
        raise SourceError(
            f"a batch of {file.shown} would decode to {size:,} bytes, and the limit is "
            f"{MAX_BATCH_BYTES:,}. Write it again in smaller batches, or uncompressed."
        )
