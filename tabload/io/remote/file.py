"""A file in a store. Each answer says which version it is from, so reads need no separate check."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tabload.io.file import File, FileVersion, HeldBytes
from tabload.io.remote.copy import PartialCopy
from tabload.io.remote.spill import DiskFullError, SpillFile

if TYPE_CHECKING:
    from tabload.io.remote.storage import Answer, RemoteStorage


class RemoteFile(File):
    storage: RemoteStorage

    def __init__(
        self, storage: RemoteStorage, path: str, version: FileVersion, last: Answer | None
    ) -> None:
        """`last` has the file's last bytes, if they came with its version."""
        super().__init__(storage, path, version)
        #: The footer, once it has been read.
        self.tail = b"" if last is None else b"".join(last.parts)
        self._copy = PartialCopy()
        # How answers spell this version. The first follows the listing at once, and is trusted.
        self._answered = set[FileVersion]() if last is None else {version}
        self._unchecked = self._checked = 0  # counts of the answers that did not say

    def footer(self, magic: bytes, kind: str) -> bytes:
        self.tail = super().footer(magic, kind)
        self.storage.tail_bytes(len(self.tail))
        self._checked = self._unchecked  # the check after the next read covers these too
        return self.tail

    def _last_bytes(self) -> bytes:
        size = self.version.size
        self.tail = self.tail or self.read(size - self.storage.tail_bytes(), size)
        return self.tail

    def read(self, start: int, stop: int) -> bytes:
        start, stop = max(start, 0), min(stop, self.version.size)
        edge = self.version.size - len(self.tail)
        if start >= stop:
            return b""
        if stop > edge:
            return self.read(start, edge) + self.tail[max(start - edge, 0) : stop - edge]
        if (data := self._copy.read(self, start, stop)) is None:
            with self.storage.waits:
                data = self.fetch(start, stop)
        assert data is not None
        return data

    def hold(self, ranges: Sequence[tuple[int, int]]) -> HeldBytes:
        edge = self.version.size - len(self.tail)
        inside = [(max(start, 0), min(stop, edge)) for start, stop in ranges]
        return self._copy.hold(self, [(start, stop) for start, stop in inside if start < stop])

    def fetch(self, start: int, stop: int, spill: SpillFile | None = None) -> bytes | None:
        """One request. It returns None if the bytes went into `spill` as they came."""

        def take(answer: Answer) -> bytes | None:
            # An attempt may outlive this call, so only bytes that are known to be right may land.
            if spill is None or spill.is_full or answer.version not in self._answered:
                return b"".join(answer.parts)
            try:
                spill.write(start, answer.parts)
            except DiskFullError:
                deque(answer.parts, 0)
                return b""
            return None

        data, seen = self.storage.get(self.path, start, stop, take)
        if seen is None:
            self._unchecked += 1
        elif seen.size != self.version.size:
            raise self.changed("has changed")
        elif seen not in self._answered:
            if self._answered:
                self.check()
            self._answered.add(seen)
        return self.fetch(start, stop) if data == b"" else data

    def check_reads(self) -> None:
        if (count := self._unchecked) > self._checked:
            with self.storage.waits:
                self.check()
            self._checked = max(self._checked, count)
