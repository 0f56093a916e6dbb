"""Bytes, listings and versions of files: the interface, and the local disk."""

from __future__ import annotations

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from tabload.io.file import File, FileVersion
from tabload.machine import rank_cores
from tabload.waiting import Waits

PathType = Literal["file", "folder"] | None

_WEB = ("http://", "https://")


class Storage(ABC):
    local = False
    threads: int
    #: The time that readers have spent waiting for it.
    waits: Waits
    #: Put before a path to show it to the user.
    prefix = ""
    #: Which store this is, without its secrets.
    name = ""
    #: A digest of what else tells its files from others that are shown alike.
    variant = ""

    @abstractmethod
    def kind(self, path: str) -> PathType: ...

    @abstractmethod
    def children(self, folder: str) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder."""

    @abstractmethod
    def version(self, path: str) -> FileVersion: ...

    @abstractmethod
    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """A whole file, or a range of it that is not empty."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replace a file. A reader sees the old one or the new one, never a part."""

    @abstractmethod
    def open(self, path: str) -> File: ...

    def is_folder(self, path: str) -> bool:
        return self.kind(path) == "folder"

    def show(self, path: str) -> str:
        return self.prefix + (public_part(path) if path.startswith(_WEB) else path)

    def listed_versions(self, paths: Sequence[str]) -> dict[str, FileVersion | None]:
        """The versions of those files for which a listing is quicker than `version`."""
        return {}

    def expect_search(self, folder: str) -> None:  # noqa: B027
        """A hint that most folders below this one are about to be listed."""

    def end_search(self) -> None:  # noqa: B027
        """The files have been found, so the listings that were remembered for that can go."""


class LocalStorage(Storage):
    local = True

    def __init__(self) -> None:
        # Parsing is bound by the cores; a few more threads hide a network disk's latency.
        self.threads = 2 * rank_cores()

    def kind(self, path: str) -> PathType:
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def children(self, folder: str) -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries}

    def version(self, path: str) -> FileVersion:
        # A writer can restore the modification time, but not the change time.
        stat = os.stat(path)
        return FileVersion(stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall() if stop is None else os.pread(file.fileno(), stop - start, start)

    def write(self, path: str, data: bytes) -> None:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def open(self, path: str) -> File:
        return File(self, path, self.version(path))


def public_part(url: str) -> str:
    """A web address without its password or query, where a presigned one has its secret."""
    parts = urlsplit(url)
    return f"{parts.scheme.lower()}://{parts.netloc.rpartition('@')[2]}{parts.path}"
