"""A sparse file on the local disk that holds parts of a remote one, each at its own offset."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from tabload.machine import descriptor_share

_DESCRIPTORS = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
_open: set[int] = set()
_numbers = itertools.count(1)


class DiskFullError(OSError):
    """A write to a spill file failed."""


class SpillFile:
    """It has no name, so even SIGKILL leaves nothing behind. It closes with its last reference."""

    def __init__(self, size: int, tail: bytes) -> None:
        self.is_full = False
        self.dead_bytes = 0  # that nothing holds any more
        self.number = next(_numbers)  # its path will be another file's one day
        with tempfile.TemporaryFile(prefix="tabload-") as file:
            self._descriptor = os.dup(file.fileno())
        _open.add(self.number)
        weakref.finalize(self, _close, self._descriptor, self.number).atexit = False
        self.path = f"{_DESCRIPTORS}/{self._descriptor}"
        os.ftruncate(self._descriptor, size)
        self.write(size - len(tail), [tail])

    @classmethod
    def if_possible(cls, size: int, tail: bytes) -> SpillFile | None:
        try:
            return cls(size, tail) if len(_open) < descriptor_share() else None
        except OSError:
            return None

    def write(self, start: int, parts: Iterable[Any]) -> None:
        for part in parts:
            rest = memoryview(part)
            while rest:
                try:
                    written = os.pwrite(self._descriptor, rest, start)
                except OSError as error:
                    self.is_full = True
                    reason = f"{error.strerror} in {tempfile.gettempdir()}; set TMPDIR"
                    raise DiskFullError(errno.ENOSPC, reason) from None
                rest, start = rest[written:], start + written

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._descriptor, stop - start, start)


def free_disk_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0


def _close(descriptor: int, number: int) -> None:
    _open.discard(number)
    os.close(descriptor)
