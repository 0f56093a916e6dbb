"""Checking that the files of an entry, or of one of its segments, are whole."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tabload.cache.manifest import FLUSHED, SAMPLES, DamagedError, Extent, Manifest
from tabload.cache.samples import read_samples
from tabload.errors import CacheError
from tabload.machine import usable_cores
from tabload.store.layout import Layout, records_name

_READ_BYTES = 1 << 20


def read_parts(folder: Path, whole: Manifest) -> dict[Path, Manifest]:
    """The manifest of each folder that has an entry's data: its own, or its segments'."""
    if not whole.segments:
        return {folder: whole}
    parts = {folder / name: Manifest.read(folder / name) for name in whole.segments}
    for place, part in parts.items():
        if part.key != place.name or (part.rows and part.schema != whole.schema):
            raise DamagedError(f"{place} holds the files of {part.key}")
    if sum(parts[folder / name].rows for name in whole.segments) != whole.rows:
        raise DamagedError(f"the segments in {folder} do not have the rows that it should")
    return parts


def check(folder: Path, manifest: Manifest, layout: Layout) -> None:
    """What is checked before every use, apart from the files' sizes."""
    sizes, levels = manifest.sizes, range(len(layout.strides) if manifest.rows else 0)
    if any(records_name(level) not in sizes for level in levels) or (
        sizes.get(records_name(0)) != manifest.rows * layout.strides[0]
    ):
        raise DamagedError(f"the manifest in {folder} does not match its schema")
    check_if_unflushed(folder, manifest)


def check_whole(folder: Path, whole: Manifest) -> dict[Path, Manifest]:
    """Like `read_parts`, but raises `DamagedError` if a file is missing or has the wrong size."""
    parts = read_parts(folder, whole)
    for place, part in parts.items():
        for name, size in part.sizes.items():
            with opened(place / name, size):
                pass
    return parts


@contextlib.contextmanager
def opened(path: Path, size: int) -> Iterator[BinaryIO]:
    """The size is checked first: reading a mapping past the end of its file is fatal."""
    try:
        with path.open("rb") as file:
            if (found := os.fstat(file.fileno()).st_size) != size:
                raise DamagedError(f"{path} has {found:,} bytes instead of {size:,}")
            yield file
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing") from None
    except OSError as error:
        raise CacheError(f"cannot open {path}: {error.strerror}") from error


def verify(folder: Path, verified: set[tuple[int, int]] | None = None) -> None:
    """Read every byte of an entry, and raise `DamagedError` unless all checksums hold.

    `verified` collects the files that are sound, so that a shared segment is read once.
    """
    parts = check_whole(folder, Manifest.read(folder))
    for place in {folder, *parts}:
        if (place / SAMPLES).exists():  # a copy opens without them
            read_samples(place)

    def check_extent(item: tuple[Path, Extent]) -> None:
        path, (offset, length, expected) = item
        if checksum(path, offset, length) != expected:
            raise DamagedError(
                f"{path} is corrupt between bytes {offset:,} and {offset + length:,}"
            )

    files = {
        place / name: own for place, part in parts.items() for name, own in part.extents.items()
    }
    inodes = {} if verified is None else {path: _inode(path) for path in files}
    unread = [path for path in files if not verified or inodes[path] not in verified]
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(check_extent, [(path, one) for path in unread for one in files[path]]))
    if verified is not None:
        verified.update(inodes.values())


def _inode(path: Path) -> tuple[int, int]:
    return (found := path.stat()).st_dev, found.st_ino


def check_if_unflushed(folder: Path, manifest: Manifest) -> None:
    """Verify files that were not flushed before a reboot: a power cut can leave holes in them."""
    if manifest.unflushed_boot in (None, boot_id()) or (folder / FLUSHED).exists():
        return
    verify(folder)
    with contextlib.suppress(OSError):  # read-only, so it is checked each time
        for name in manifest.extents:
            flush(folder / name)
        (folder / FLUSHED).touch()


def checksum(path: Path, offset: int, length: int) -> int:
    crc = 0
    try:
        with path.open("rb", buffering=0) as file:
            for at in range(offset, offset + length, _READ_BYTES):
                size = min(_READ_BYTES, offset + length - at)
                crc = zlib.crc32(os.pread(file.fileno(), size, at), crc)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing") from None
    return crc


def boot_id() -> str | None:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
