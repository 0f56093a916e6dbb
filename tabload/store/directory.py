"""The life cycle of the entries in a cache directory: build once, publish whole, clean up."""

from __future__ import annotations

import contextlib
import errno
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tabload.errors import CacheError, TabloadError
from tabload.sources.table import Table
from tabload.store.entry import FLUSHED, DiskStore
from tabload.store.manifest import DATA_FILE, FORMAT, MANIFEST, DamagedError
from tabload.store.writing import write_entry

_ENTRY = re.compile(r"[0-9a-f]{32}")
UNFINISHED = ".building"


def open_or_build(directory: Path, key: str, table: Callable[[], Table]) -> DiskStore:
    folder = directory / key
    with contextlib.suppress(DamagedError):
        return _open(folder)  # takes no lock, so a read-only directory works
    with _explained(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock = _lock(directory, key)
        lock.acquire()
    try:
        try:
            return _open(folder)
        except DamagedError as damage:
            if folder.is_dir() and any(own_files(folder)):
                warnings.warn(f"rebuilding a damaged cache: {damage}", stacklevel=2)
        _build(folder, table())
        return DiskStore(folder)
    finally:
        _release(lock)


def _open(folder: Path) -> DiskStore:
    store = DiskStore(folder)
    if store.manifest.key != folder.name:
        raise DamagedError(f"{folder} holds the files of entry {store.manifest.key}")
    return store


def is_entry(folder: Path) -> bool:
    """Whole or not. Other tools also name folders by a digest, or write a manifest.json."""
    try:
        if _ENTRY.fullmatch(folder.name.removesuffix(UNFINISHED)):
            names = [path.name for path in folder.iterdir()]
            if any(map(DATA_FILE.fullmatch, names)):
                return True
            if folder.suffix == UNFINISHED and not names:
                return True
        with (folder / MANIFEST).open("rb") as manifest:
            return f'"{FORMAT}"'.encode() in manifest.read(64)
    except PermissionError:  # worth reporting if its name is an entry's; it is never deleted
        return bool(_ENTRY.fullmatch(folder.name))
    except OSError:
        return False


def is_locked(folder: Path) -> bool:
    lock = _lock(folder.parent, folder.stem)
    if not Path(lock.lock_file).exists():
        return False
    with contextlib.suppress(Timeout), lock.acquire(blocking=False):
        return False
    return True


def remove_entry(folder: Path) -> bool:
    """Delete an entry, unless it is being built. Processes that have it mapped carry on."""
    lock = _lock(folder.parent, folder.name.removesuffix(UNFINISHED))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    try:
        _remove(folder)
    finally:
        _release(lock)
    return True


def remove_unfinished(directory: Path) -> list[Path]:
    """Delete what killed builders left. A live builder holds its lock."""
    found = [path for path in directory.glob(f"*{UNFINISHED}") if _ENTRY.fullmatch(path.stem)]
    return [path for path in found if remove_entry(path)]


def _build(folder: Path, table: Table) -> None:
    unfinished = folder.with_suffix(UNFINISHED)
    try:
        with _explained(folder.parent):
            _remove(folder)
            _remove(unfinished)
            with contextlib.suppress(OSError):  # another user's leftovers
                remove_unfinished(folder.parent)
            unfinished.mkdir(exist_ok=True)
            write_entry(unfinished, folder.name, table)
            if not folder.exists():
                unfinished.rename(folder)
                return
            # Someone keeps files of their own there. The manifest goes last: it makes the entry.
            for path in sorted(own_files(unfinished), key=lambda path: path.name == MANIFEST):
                path.replace(folder / path.name)
    finally:
        with contextlib.suppress(OSError):
            _remove(unfinished)


def _lock(directory: Path, key: str) -> FileLock:
    return FileLock(directory / f"{key}.lock")


def _release(lock: FileLock) -> None:
    """Deleted while held: filelock makes a waiter that gets a deleted file try again."""
    with contextlib.suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()


def own_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in (MANIFEST, FLUSHED) or DATA_FILE.fullmatch(path.name):
            yield path


def _remove(folder: Path) -> None:
    """Only files that tabload writes, and the folder if that empties it."""
    if folder.is_dir():
        for path in sorted(own_files(folder), key=lambda path: path.name != MANIFEST):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def _explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, TabloadError) or getattr(error, "__notes__", None):
            raise  # from a source or the user's function, not from the cache
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space, or use" if full else "Use"
        raise CacheError(
            f"cannot write a cache in {directory}: {error.strerror or error}. {remedy} another "
            "directory."
        ) from error
