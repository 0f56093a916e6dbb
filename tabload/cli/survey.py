"""Finding the entries of a cache directory, and the state that each is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tabload.cache import directory
from tabload.cache.checking import check_whole, verify
from tabload.cache.manifest import MANIFEST, SEGMENT, DamagedError, Manifest
from tabload.cache.unfinished import UNFINISHED
from tabload.errors import CacheError

State = Literal["ok", "damaged", "unfinished", "building", "unreadable"]


@dataclass
class EntryStatus:
    path: Path
    state: State
    bytes: int = 0
    written: float = 0
    rows: int | None = None
    columns: list[str] | None = None
    problem: str | None = None
    segments: int | None = None
    shared_bytes: int = 0  # of `bytes`, those that other entries here hold too
    files: dict[tuple[int, int], int] = field(default_factory=dict)  # sizes, by device and inode


def disk_bytes(entries: Iterable[EntryStatus]) -> int:
    """With each shared file counted once."""
    return sum({file: size for entry in entries for file, size in entry.files.items()}.values())


def survey(path: Path, *, every_byte: bool) -> list[EntryStatus]:
    """The entries in `path`, or the one that it is, oldest first."""
    if not path.is_dir():
        raise CacheError(f"there is no cache directory at {path}")
    folders = (
        [path.resolve()]
        if directory.is_entry(path)
        else sorted(filter(directory.is_entry, path.iterdir()))
    )
    verified: set[tuple[int, int]] = set()
    entries = [_examine(folder, every_byte, verified) for folder in folders]
    users = Counter(file for entry in entries for file in entry.files)
    is_building = any(entry.state == "building" for entry in entries)
    for entry in entries:
        entry.shared_bytes = sum(size for file, size in entry.files.items() if users[file] > 1)
        # Which entry a finished segment is waiting for is not known, so any build may need it.
        if entry.path.suffix == SEGMENT and entry.state == "ok":
            entry.state = "building" if is_building else "unfinished"
    return sorted(entries, key=lambda entry: entry.written)


def _examine(folder: Path, every_byte: bool, verified: set[tuple[int, int]]) -> EntryStatus:
    entry = EntryStatus(folder, "ok")
    try:
        files = [path.stat() for path in directory.own_files(folder)]
        entry.files = {(stat.st_dev, stat.st_ino): stat.st_size for stat in files}
        entry.bytes = sum(entry.files.values())
        entry.written = max(stat.st_mtime for stat in files or [folder.stat()])
        if folder.suffix == UNFINISHED:
            entry.state = "building" if directory.is_being_built(folder) else "unfinished"
            return entry
        manifest = Manifest.read(folder)
        entry.rows, entry.columns = manifest.rows, manifest.schema.names()
        entry.segments = len(manifest.segments) or None
        entry.written = (folder / MANIFEST).stat().st_mtime  # its segments may be older
        if every_byte:
            verify(folder, verified)
        else:
            check_whole(folder, manifest)
    except DamagedError as damage:
        entry.state, entry.problem = "damaged", str(damage)
    except (CacheError, OSError) as error:  # a newer format, or another user's
        entry.state, entry.problem = "unreadable", str(error)
    return entry
