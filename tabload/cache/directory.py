"""Finds, builds, publishes and deletes the entries of a cache directory.

A lock keeps two processes from building the same entry, but correctness does not depend on it. Each
builder writes to a folder of its own, and a folder appears or disappears in one rename.
"""

from __future__ import annotations

import contextlib
import errno
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tabload.cache.checking import check_whole
from tabload.cache.contents import SHARED_DIGITS, Contents
from tabload.cache.entry import EntryStore, open_store
from tabload.cache.manifest import (
    DATA_FILE,
    FORMAT,
    MANIFEST,
    SEGMENT_NAME,
    DamagedError,
    Manifest,
    is_own_file,
)
from tabload.cache.samples import read_samples
from tabload.cache.unfinished import NAME, UNFINISHED, has_live_owner, heartbeat, private_path
from tabload.errors import CacheError, TabloadError

#: Writes the files into a folder, and returns the name to publish it under.
Write = Callable[[Path], str]


def find_or_build(directory: Path, contents: Contents, write: Write) -> EntryStore:
    damaged: dict[Path, DamagedError] = {}

    def write_and_replace(folder: Path) -> str:
        name = write(folder)  # first, since it may link a damaged entry's sound segments
        for old, damage in damaged.items():
            _discard_damaged(old, damage)
        return name

    with contextlib.ExitStack() as stack:
        with explained(directory):
            stack.enter_context(locked(directory, contents.key))
        if (store := find(directory, contents, damaged.__setitem__)) is not None:
            return store
        return _open(build(directory, contents.key, write_and_replace))


def candidates(directory: Path, key: str) -> list[Path]:
    """The entries that have this key, apart from what their functions gave."""
    with explained(directory):
        return sorted(directory.glob(key[:SHARED_DIGITS] + "[0-9a-f]" * (len(key) - SHARED_DIGITS)))


def is_entry(folder: Path) -> bool:
    """Whether tabload wrote this folder, even if it is damaged or unfinished.

    Its name alone does not tell: other tools also name folders by a digest.
    """
    try:
        if NAME.fullmatch(folder.name) or SEGMENT_NAME.fullmatch(folder.name):
            names = [path.name for path in folder.iterdir()]
            if any(DATA_FILE.fullmatch(n) or SEGMENT_NAME.fullmatch(n) for n in names):
                return True
            if folder.suffix == UNFINISHED and not names:
                return True
        with (folder / MANIFEST).open("rb") as manifest:
            return f'"{FORMAT}"'.encode() in manifest.read(64)
    except PermissionError:  # worth reporting if its name is an entry's; it is never deleted
        return bool(NAME.fullmatch(folder.name)) and folder.suffix != UNFINISHED
    except OSError:
        return False


def is_being_built(folder: Path) -> bool:
    if has_live_owner(folder):
        return True
    lock = _lock(folder.parent, _key_of(folder))
    if not Path(lock.lock_file).exists():
        return False
    with contextlib.suppress(Timeout), lock.acquire(blocking=False):
        return False
    return True


def remove_entry(folder: Path) -> bool:
    """Delete an entry, unless it is being built. Processes that have it mapped carry on."""
    if has_live_owner(folder):
        return False
    with contextlib.suppress(Timeout), locked(folder.parent, _key_of(folder), blocking=False):
        discard(folder)
        return True
    return False


def own_files(folder: Path) -> Iterator[Path]:
    """The files that tabload wrote, in a folder and in its segments. The manifest comes first."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name != MANIFEST):
        if is_own_file(path.name):
            yield path
        elif _is_own_folder(path):
            yield from own_files(path)


def _is_own_folder(path: Path) -> bool:
    return bool(SEGMENT_NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()


def find(
    directory: Path,
    contents: Contents,
    on_damage: Callable[[Path, DamagedError], None] = lambda folder, damage: None,
) -> EntryStore | None:
    key, variants = contents.key, {}
    for folder in candidates(directory, key):
        try:
            if folder.name == key:
                return _open(folder)
            variants[folder] = read_samples(folder)
        except DamagedError as damage:
            on_damage(folder, damage)
    if variants and (index := contents.check.choose(list(variants.values()))) is not None:
        folder = list(variants)[index]
        try:
            return _open(folder)
        except DamagedError as damage:
            on_damage(folder, damage)
    return None


def _open(folder: Path) -> EntryStore:
    store = open_store(folder)
    if store.manifest.key != folder.name:
        raise DamagedError(f"{folder} holds the files of entry {store.manifest.key}")
    return store


def _discard_damaged(folder: Path, damage: DamagedError) -> None:
    with explained(folder.parent), contextlib.suppress(FileNotFoundError):
        if folder.is_dir() and any(own_files(folder)):
            warnings.warn(f"rebuilding a damaged cache: {damage}", stacklevel=2)
            discard(folder)


def build(directory: Path, key: str, write: Write) -> Path:
    """Write and publish an entry or a segment. The caller holds the key's lock."""
    unfinished = private_path(directory, key)
    try:
        with explained(directory):
            _remove_leftovers(directory, key)
            unfinished.mkdir()
            with heartbeat(unfinished):
                folder = directory / write(unfinished)
            check_whole(unfinished, Manifest.read(unfinished))  # someone may have deleted a file
            _publish(unfinished, folder)
            return folder
    finally:
        with contextlib.suppress(OSError):
            _delete_own_files(unfinished)


def _publish(unfinished: Path, folder: Path) -> None:
    """If another builder was first, keep its folder."""
    if not _rename_if_free(unfinished, folder):
        with contextlib.suppress(DamagedError):
            _open(folder)
            return
        with _set_aside(folder):
            _rename_if_free(unfinished, folder)


def _rename_if_free(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        return False
    return True


def _remove_leftovers(directory: Path, locked_key: str) -> None:
    """Delete what killed builders left."""
    for folder in directory.glob(f"*{UNFINISHED}"):
        if not NAME.fullmatch(folder.name):
            continue
        with contextlib.suppress(OSError):  # another user's
            if _key_of(folder) != locked_key:
                remove_entry(folder)
            elif not has_live_owner(folder):
                discard(folder)


def discard(folder: Path) -> None:
    with _set_aside(folder):
        pass


@contextlib.contextmanager
def _set_aside(folder: Path) -> Iterator[None]:
    """Rename the folder, and after the block delete tabload's files. Any others are put back.

    A builder that was wrongly taken for dead finds its folder gone, and cannot publish a part.
    """
    aside = private_path(folder.parent, _key_of(folder))
    with contextlib.suppress(FileNotFoundError):
        folder.rename(aside)
    try:
        yield
        _delete_own_files(aside)
    finally:
        if aside.exists() and not _rename_if_free(aside, folder):
            for path in aside.iterdir():
                if not (folder / path.name).exists():
                    path.rename(folder / path.name)
            _delete_own_files(aside)


def _delete_own_files(folder: Path) -> None:
    """Only files that tabload writes, and the folder if that empties it."""
    if folder.is_symlink():  # its target belongs to some other directory
        folder.unlink()
    elif folder.is_dir():
        for path in list(own_files(folder)):
            path.unlink(missing_ok=True)
        for emptied in (*filter(_is_own_folder, folder.iterdir()), folder):
            with contextlib.suppress(OSError):
                emptied.rmdir()


def _key_of(folder: Path) -> str:
    name = NAME.fullmatch(folder.name) or SEGMENT_NAME.fullmatch(folder.name)
    return name["key"] if name else "0" * 32  # an entry that the user has renamed


def _lock(directory: Path, key: str) -> FileLock:
    return FileLock(directory / f"{key}.lock")


@contextlib.contextmanager
def locked(directory: Path, key: str, *, blocking: bool = True) -> Iterator[None]:
    with _lock(directory, key).acquire(blocking=blocking) as lock:
        try:
            yield
        finally:
            # Deleted while held: filelock makes a waiter that gets a deleted file try again.
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()


@contextlib.contextmanager
def explained(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, TabloadError) or getattr(error, "__notes__", None):
            raise  # from a source or the user's function, not from the cache
        remedy = "Use"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some disk space, or use"
        elif error.errno == errno.ENOENT:
            remedy = "If another process deleted its files, try again. Otherwise use"
        raise CacheError(
            f"cannot write a cache in {directory}: {error.strerror or error}. {remedy} another "
            "directory."
        ) from error
