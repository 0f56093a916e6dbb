"""What all remote stores share. A subclass makes single requests with one client."""

from __future__ import annotations

import posixpath
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tabload.io.file import TAIL_BYTES, File, FileVersion
from tabload.io.remote.faults import StoreError, StoreUnavailableError
from tabload.io.remote.file import RemoteFile
from tabload.io.remote.options import Limits
from tabload.io.remote.queue import DownloadQueue
from tabload.io.remote.retry import Retrier
from tabload.io.storage import PathType, Storage
from tabload.waiting import Waits

T = TypeVar("T")
#: Each name in a folder, with its version, or None for a folder.
Listing = dict[str, FileVersion | None]

_LONGEST_GUESSED_TAIL = 1 << 20
# A listing gives a thousand versions, but takes longer than asking for a few.
_LISTED_FROM_FILES = 4


class Answer(NamedTuple):
    """Some bytes of a file."""

    parts: Iterable[Any]  # buffers, which may still be arriving
    #: The state of the file that they are from, if the client tells. Its tag may be spelt otherwise
    #: than a listing's.
    version: FileVersion | None = None


class RemoteStorage(Storage):
    """It retries, and keeps what a search has learned of each file until the file is opened."""

    threads = 32

    def __init__(self, limits: Limits, secrets: Iterable[str] = ()) -> None:
        self.limits, self.waits, self.queue = limits, Waits(), DownloadQueue()
        self._retried = Retrier(limits, set(secrets))
        self._found: dict[str, tuple[FileVersion, Answer | None]] = {}
        self._listings: dict[str, Listing] = {}
        self._searched: set[str] = set()
        self._tail_bytes = TAIL_BYTES

    # Single requests. They raise the client's own errors.

    @abstractmethod
    def _list(self, folder: str) -> Listing:
        """Empty if there is no such folder."""

    @abstractmethod
    def _version(self, path: str) -> FileVersion:
        """Raises `FileNotFoundError` for a folder too."""

    @abstractmethod
    def _get(self, path: str, start: int, stop: int) -> Answer: ...

    @abstractmethod
    def _put(self, path: str, data: bytes) -> None: ...

    def _look_up(self, path: str, tail_bytes: int) -> tuple[FileVersion, Answer | None]:
        """A file's version, with its last bytes if the same request can bring them."""
        return self._version(path), None

    def _list_below(self, folder: str) -> dict[str, Listing]:
        """The listings of folders at any depth, if one request gives many of them."""
        return {}

    # The interface.

    def kind(self, path: str) -> PathType:
        if self._is_listed(path):
            folder, name = posixpath.split(path)
            siblings = self._listings[folder]
            return None if name not in siblings else "file" if siblings[name] else "folder"
        if path not in self._found and path not in self._listings:
            try:
                self._found[path] = self._find(path)
            except FileNotFoundError:
                self.children(path)
            except StoreError as error:  # a right to "table/*" is none to "table"
                if isinstance(error, StoreUnavailableError) or not self._has_children(path):
                    raise
        return "file" if path in self._found else "folder" if self._listings[path] else None

    def is_folder(self, path: str) -> bool:
        return self.kind(path) == "folder" if self._is_listed(path) else bool(self.children(path))

    def children(self, folder: str) -> dict[str, bool]:
        if folder not in self._listings:
            self._note(folder, self._listing(folder))
        return {name: version is None for name, version in self._listings[folder].items()}

    def expect_search(self, folder: str) -> None:
        request = partial(self._list_below, folder)
        for below, listing in self._retried(request, f"list {self.show(folder)}").items():
            self._note(below, listing)

    def end_search(self) -> None:
        self._searched.update(self._listings)
        self._listings = {}

    def open(self, path: str) -> File:
        return RemoteFile(self, path, *(self._found.pop(path, None) or self._find(path)))

    def version(self, path: str) -> FileVersion:
        return self._retried(partial(self._version, path), f"read {self.show(path)}", 0)

    def listed_versions(self, paths: Sequence[str]) -> dict[str, FileVersion | None]:
        by_folder, found = defaultdict(list), Listing()
        for path in paths:
            by_folder[posixpath.dirname(path)].append(path)
        for folder, files in by_folder.items():
            if self._is_worth_listing(folder, len(files)):
                listing = self._listing(folder)
                found |= {path: listing.get(posixpath.basename(path)) for path in files}
        return found

    def get(
        self, path: str, start: int, stop: int, take: Callable[[Answer], T]
    ) -> tuple[T, FileVersion | None]:
        """`take` reads the parts, again for each attempt. They are short only if the file is."""

        def request() -> tuple[T, FileVersion | None]:
            answer, count = self._get(path, start, stop), 0

            def counted() -> Iterator[Any]:
                nonlocal count
                for part in answer.parts:
                    count += len(part)
                    yield part

            taken = take(answer._replace(parts=counted()))
            if count == stop - start:
                return taken, answer.version
            if (version := answer.version or self._version(path)).size >= stop:
                raise ConnectionError(f"{count:,} of {stop - start:,} bytes arrived")
            return taken, version

        return self._retried(request, f"read {self.show(path)}", stop - start)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is None:
            version, last = self._found.get(path) or self._find(path)
            if last is not None and len(whole := b"".join(last.parts)) == version.size:
                return whole[start:]
            stop = version.size
        if start >= stop:
            return b""
        return self.get(path, start, stop, lambda answer: b"".join(answer.parts))[0]

    def write(self, path: str, data: bytes) -> None:
        self._retried(partial(self._put, path, data), f"write {self.show(path)}")

    def tail_bytes(self, footer_bytes: int = 0) -> int:
        """How much of a file's end to ask for, given that some footer had this size."""
        wanted = min(footer_bytes * 9 // 8, _LONGEST_GUESSED_TAIL)
        self._tail_bytes = max(self._tail_bytes, wanted)
        return self._tail_bytes

    def _is_listed(self, path: str) -> bool:
        return bool(self._listings.get(posixpath.dirname(path)))

    def _has_children(self, folder: str) -> bool:
        try:
            return bool(self.children(folder))
        except StoreError:
            return False

    def _is_worth_listing(self, folder: str, files: int) -> bool:
        return files >= _LISTED_FROM_FILES and folder in self._searched

    def _find(self, path: str) -> tuple[FileVersion, Answer | None]:
        request = partial(self._look_up, path, self._tail_bytes)
        return self._retried(request, f"read {self.show(path)}", self._tail_bytes)

    def _listing(self, folder: str) -> Listing:
        try:
            return self._retried(partial(self._list, folder), f"list {self.show(folder)}")
        except FileNotFoundError:
            return {}

    def _note(self, folder: str, listing: Listing) -> None:
        self._listings[folder] = listing
        for name, version in listing.items():
            if version is not None and version.tag:
                self._found.setdefault(posixpath.join(folder, name), (version, None))
