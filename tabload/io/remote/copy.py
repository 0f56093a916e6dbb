"""The parts of a remote file that are here, or on their way.

A block stays for as long as anything holds it. So read-ahead and scans share bytes without knowing
of each other, and a scan is right whether or not anything was read ahead.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tabload.io.file import HeldBytes, LocalFile
from tabload.io.remote.ranges import Range, joined, requests_for, without
from tabload.io.remote.spill import DiskFullError, SpillFile, free_disk_bytes
from tabload.table import CHUNK_BYTES
from tabload.waiting import stop_when, wait_or_stop

if TYPE_CHECKING:
    from tabload.io.remote.file import RemoteFile

_SPILLED_FROM_BYTES = 256 << 10  # a smaller file is not worth a descriptor
_DEAD_BYTES = 4 << 20
# A failure this long before anyone needed the bytes says nothing about the store now.
_STALE_FAILURE_SECONDS = 10


@dataclass(eq=False)
class _Block:
    start: int
    stop: int
    spill: SpillFile | None
    data: bytes | None = None  # if it is not in `spill`
    users: int = 0
    arrived: Future[None] = field(default_factory=Future)
    failed_at: float | None = None
    dropped: threading.Event = field(default_factory=threading.Event)

    def read(self, start: int, stop: int) -> bytes:
        start, stop = max(start, self.start), min(stop, self.stop)
        if self.data is not None:
            return self.data[start - self.start : stop - self.start]
        assert self.spill is not None
        return self.spill.read(start, stop)


class PartialCopy:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # in order, without overlaps
        self._released: deque[Sequence[_Block]] = deque()
        self._newest: Callable[[], SpillFile | None] = lambda: None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PartialCopy, ()

    def hold(self, file: RemoteFile, ranges: Sequence[Range]) -> HeldBytes:
        """Start to download what is missing. It holds nothing if there is no room for that."""
        with self._locked():
            requests = requests_for(ranges, [(block.start, block.stop) for block in self._blocks])
            size, spill = sum(stop - start for start, stop in requests), self._spill(file)
            if size > CHUNK_BYTES and (spill is None or 2 * size > free_disk_bytes()):
                return HeldBytes()
            added = [_Block(*request, spill) for request in requests]
            self._blocks = sorted([*self._blocks, *added], key=lambda block: block.start)
            held = _HeldBlocks(self, file, self._use(joined(ranges)), size)
        self._download(file, added)
        return held

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes | None:
        """None unless all of the range is held."""
        with self._locked():
            blocks = self._use([(start, stop)])
        try:
            if any(without([(start, stop)], [(block.start, block.stop) for block in blocks])):
                return None
            self.wait(file, blocks)
            return b"".join(block.read(start, stop) for block in blocks)
        finally:
            self.release(blocks)

    def wait(self, file: RemoteFile, blocks: Sequence[_Block]) -> None:
        with self._locked():
            long_ago = time.monotonic() - _STALE_FAILURE_SECONDS
            again = [block for block in blocks if (block.failed_at or long_ago) < long_ago]
            for block in again:
                block.arrived, block.failed_at = Future(), None
        self._download(file, again)
        for arrived in [block.arrived for block in blocks]:
            if not arrived.done():
                with file.storage.waits:
                    wait_or_stop([arrived])
            arrived.result()

    def release(self, blocks: Sequence[_Block]) -> None:
        """The garbage collector may call this while the lock is held, so it never waits for it."""
        self._released.append(blocks)
        self._drop_released()

    def _use(self, ranges: Sequence[Range]) -> list[_Block]:
        found: dict[_Block, None] = {}
        for start, stop in ranges:
            at = bisect_right(self._blocks, start, key=lambda block: block.stop)
            while at < len(self._blocks) and self._blocks[at].start < stop:
                found[self._blocks[at]] = None
                at += 1
        for block in found:
            block.users += 1
        return list(found)

    def _spill(self, file: RemoteFile) -> SpillFile | None:
        """A file that has served for a while is left to close with its last block.

        Punching holes in it would hold the GIL, and not every file system can.
        """
        spill = self._newest()
        if spill is not None and spill.dead_bytes < _DEAD_BYTES + 32 * len(file.tail):
            return spill
        if file.version.size < _SPILLED_FROM_BYTES:
            return None
        if (fresh := SpillFile.if_possible(file.version.size, file.tail)) is not None:
            self._newest = weakref.ref(fresh)
        return fresh or spill

    def _download(self, file: RemoteFile, blocks: Sequence[_Block]) -> None:
        fill = partial(partial, self._fill, file)
        file.storage.queue.extend((block.stop - block.start, fill(block)) for block in blocks)

    def _fill(self, file: RemoteFile, block: _Block) -> None:
        stop_when(block.dropped)
        try:
            if not block.dropped.is_set():
                if (data := file.fetch(block.start, block.stop, block.spill)) is not None:
                    self._keep(block, data)
                if all(b is block or b.arrived.done() for b in self._blocks):
                    file.check_reads()  # here, so that a decoding thread need not wait for it
            block.arrived.set_result(None)
        except BaseException as error:
            block.arrived.set_exception(error)
            block.failed_at = time.monotonic()

    def _keep(self, block: _Block, data: bytes) -> None:
        with self._locked():
            if block.dropped.is_set():
                return None
            block.users += 1  # so that no other block takes its place during the write
        try:
            if block.spill is not None:
                with contextlib.suppress(DiskFullError):
                    return block.spill.write(block.start, [data])
            block.data = data
        finally:
            self.release([block])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._drop_released()

    def _drop_released(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                blocks = self._released.popleft() if self._released else ()
                for block in blocks:
                    block.users -= 1
                if unused := [block for block in blocks if not block.users]:
                    self._blocks = [block for block in self._blocks if block.users]
                for block in unused:
                    block.dropped.set()
                    if block.spill is not None:
                        block.spill.dead_bytes += block.stop - block.start
                    block.spill = block.data = None
            finally:
                self._lock.release()


class _HeldBlocks(HeldBytes):
    def __init__(
        self, copy: PartialCopy, file: RemoteFile, blocks: list[_Block], nbytes: int
    ) -> None:
        self._copy, self._file, self._blocks, self.nbytes = copy, file, blocks, nbytes
        self._release = weakref.finalize(self, copy.release, blocks)
        self._release.atexit = False

    def release(self) -> None:
        self._release()

    def local_file(self) -> LocalFile | None:
        self._copy.wait(self._file, self._blocks)
        spills = {block.spill if block.data is None else None for block in self._blocks}
        spill = spills.pop() if len(spills) == 1 else None
        return None if spill is None else LocalFile(spill.path, spill.number)
