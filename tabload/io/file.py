"""One opened file: reads its bytes, notices if it changes, and names it in errors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from tabload.errors import SourceError, TabloadError
from tabload.io.limits import MAX_FOOTER_BYTES
from tabload.io.remote.faults import StoreUnavailableError
from tabload.table import Held

if TYPE_CHECKING:
    from tabload.io.storage import Storage

# Most footers fit, so that one request fetches the footer with its length.
TAIL_BYTES = 32 << 10

_OTHER_FORMATS = (
    (b"PAR1", "a Parquet file", "Use tl.scan_parquet."),
    (b"ARROW1", "an Arrow IPC file", "Use tl.scan_ipc."),
    (b"PARE", "an encrypted Parquet file", "Decrypt it with pyarrow and use tl.from_arrow."),
    (b"FEA1", "a Feather 1 file", "Use tl.from_arrow(pyarrow.feather.read_table(path))."),
    (b"\xff\xff\xff\xff", "an Arrow IPC stream", "Use tl.scan_ipc."),
    (b"ORC", "an ORC file", "Use tl.from_arrow(pyarrow.orc.read_table(path))."),
    (b"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`."),
)


class FileVersion(NamedTuple):
    """What tells one state of a file from another. `tag` is empty if the store has none."""

    size: int
    tag: str


class LocalFile(NamedTuple):
    path: str
    number: int = 0  # tells apart the files that have had this path


class HeldBytes(Held):
    def local_file(self) -> LocalFile | None:
        """Wait for the bytes, and give a file that has them and the footer, each in its place."""
        return None


class File:
    def __init__(self, storage: Storage, path: str, version: FileVersion) -> None:
        self.storage, self.path, self.version = storage, path, version

    @property
    def shown(self) -> str:
        return self.storage.show(self.path)

    def read(self, start: int, stop: int) -> bytes:
        start, stop = max(start, 0), min(stop, self.version.size)
        return self.storage.read(self.path, start, stop) if start < stop else b""

    def hold(self, ranges: Sequence[tuple[int, int]]) -> HeldBytes:
        """Start to download these bytes if they are remote. `read` then finds them at hand."""
        return HeldBytes()

    def as_arrow(self, fetched: Mapping[int, bytes] | None = None) -> pa.NativeFile:
        """The file for pyarrow's readers. `fetched` has ranges already in hand, by first byte."""
        return pa.PythonFile(_RangedFile(self, fetched or {}), mode="r")

    def footer(self, magic: bytes, kind: str) -> bytes:
        """The file's end: its footer, the footer's length and `magic`."""
        size, trailer = self.version.size, 4 + len(magic)
        tail = self._last_bytes()
        if len(tail) < trailer + len(magic) or not tail.endswith(magic):
            raise SourceError(f"{self.shown} {_diagnose(self.read(0, 512), magic, kind)}")
        length = int.from_bytes(tail[-trailer : -len(magic)], "little") + trailer
        if length > size - len(magic):
            raise self.corrupt(f"its footer claims {length:,} of the file's {size:,} bytes")
        if length > MAX_FOOTER_BYTES:
            raise SourceError(
                f"{self.shown} has a footer of {length:,} bytes, and the limit is "
                f"{MAX_FOOTER_BYTES:,}. Rewrite it with larger row groups, or as several files."
            )
        if length > len(tail):
            tail = self.read(size - length, size - len(tail)) + tail
        return tail[-length:]

    def _last_bytes(self) -> bytes:
        return self.read(self.version.size - TAIL_BYTES, self.version.size)

    def check_reads(self) -> None:
        """Raises unless all that has been read is from the file as it was opened."""
        self.check()

    def check(self) -> None:
        """Raises unless the file is as it was when it was opened."""
        try:
            if self.storage.version(self.path) == self.version:
                return
            what = "has changed"
        except FileNotFoundError:
            what = "has been removed"
        except OSError as error:
            raise SourceError(f"cannot reach {self.shown}: {error}") from error
        raise self.changed(what)

    def changed(self, what: str) -> SourceError:
        return SourceError(
            f"{self.shown} {what} since it was opened. Scan it again, and leave the files alone "
            "while they are in use, or train from a .cache()."
        )

    def corrupt(self, reason: object) -> SourceError:
        return SourceError(
            f"cannot read {self.shown}: {str(reason).strip().rstrip('.')}. "
            "If it is truncated or corrupt, fetch or write it again."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this file in any error. If the file has changed, report that as the cause."""
        try:
            yield
        except (Warning, CancelledError, StoreUnavailableError):
            raise  # the file is not at fault; a warning comes here if the user made them errors
        except Exception as error:
            self.check()
            if isinstance(error, pa.ArrowNotImplementedError):
                raise SourceError(
                    f"{self.shown} uses something that pyarrow cannot read: {error}. If polars "
                    "wrote it, scan it with polars, cast any Int128 column, and pass the result "
                    "to tl.from_polars."
                ) from error
            if isinstance(error, PermissionError | ConnectionError | TimeoutError | MemoryError):
                reason = str(error) or type(error).__name__
                raise SourceError(f"cannot read {self.shown}: {reason}") from error
            if not isinstance(error, TabloadError):
                raise self.corrupt(str(error) or type(error).__name__) from error
            if self.shown in str(error):
                raise
            raise type(error)(f"{self.shown}: {error}") from error


@dataclass
class _RangedFile:
    """A file object that fetches just the ranges that it is asked for."""

    file: File
    fetched: Mapping[int, bytes]
    position: int = 0
    closed: bool = False

    def read(self, count: int = -1) -> bytes:
        start, size = self.position, self.file.version.size
        stop = self.position = size if count < 0 else min(start + count, size)
        for first, data in self.fetched.items():
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return self.file.read(start, stop)

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.file.version.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def close(self) -> None:
        self.closed = True


def _diagnose(head: bytes, magic: bytes, kind: str) -> str:
    if not head:
        return (
            "is empty (0 bytes). If its writer had no rows, delete it. If it is truncated or "
            "still being written, fetch or write it again."
        )
    if head.startswith(magic):
        return "is truncated, or still being written: it has no footer. Fetch or write it again."
    for start, what, remedy in _OTHER_FORMATS:
        if head.startswith(start):
            return f"is {what}. {remedy}"
    if head.startswith(b"\x1f\x8b") or not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        scan = "scan_ndjson" if head.lstrip().startswith(b"{") else "scan_csv"
        return f"is text, not {kind}. Use tl.from_polars(pl.{scan}(...))."
    return f"is not {kind}, or is corrupt. If it is not data, name the files that are with a glob."
