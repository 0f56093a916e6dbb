"""Which files a path, folder, glob or list of these names."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tabload.errors import SourceError, SourceNotFoundError, TabloadError
from tabload.sources.storage import Storage
from tabload.sources.threads import parallel_map
from tabload.sources.urls import Resolver

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MAGIC = re.compile(r"[*?\[]")
# Any other file in a folder must be readable: skipping it could skip rows.
_NOT_DATA = re.compile(
    r"(readme|license|licence|notice)(\.\w+)?|thumbs\.db|.*_\$folder\$|manifest"
    r"|(records|nulls)-\d+\.bin|flushed"  # a cache that is kept beside its sources
    r"|.*\.(crc|md|txt|json|ya?ml|toml|log|py|ipynb|sh|sql|html|pdf|png|md5|sha256|lock)",
    re.IGNORECASE,
)
_MAX_DEPTH = 32


class Found(NamedTuple):
    storage: Storage
    path: str
    #: The folders in the path that may be partitions.
    folders: tuple[str, ...]

    @property
    def shown(self) -> str:
        return self.storage.show(self.path)


def find_files(
    source: Paths, filesystem: Any, options: Mapping[str, Any] | None
) -> tuple[list[Found], list[str]]:
    """The files in order, and what was asked for in a form that no working directory changes."""
    single = isinstance(source, str | os.PathLike)
    items = [source] if single or not isinstance(source, Iterable) else list(source)
    texts = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    if len(texts) < len(items):
        raise TypeError(
            f"source must be a path, URL or list of these, not {type(source).__name__}. "
            "For rows in memory use tl.from_arrow or tl.from_polars."
        )
    if not texts or not all(texts):
        raise SourceNotFoundError("the source is empty. Pass a file, folder, glob or URL.")
    resolver = Resolver(filesystem, options)
    places = [resolver.resolve(text) for text in texts]
    threads = 1 if places[0][0].local else places[0][0].threads
    groups = parallel_map(lambda place: _expand(*place), places, threads)
    files = [file for _, group in groups for file in group]
    if not single:
        # A list is usually a choice of partitions, so the ones that its items lie in count too.
        above = [_partition_tail(root) for root, group in groups for _ in group]
        whole = [(*tail, *file.folders) for tail, file in zip(above, files, strict=True)]
        if len({tuple(f.partition("=")[0] for f in row if "=" in f) for row in whole}) == 1:
            files = [file._replace(folders=row) for file, row in zip(files, whole, strict=True)]
    return files, [f"{storage.name} {storage.show(path)}" for storage, path in places]


def _expand(storage: Storage, path: str) -> tuple[str, list[Found]]:
    """The folder that the search started from, and the files."""
    try:
        kind = storage.kind(path)
        if kind == "file":
            return posixpath.dirname(path), [Found(storage, path, ())]
        root, pattern = (path, []) if kind else _split_glob(storage, path)
        _refuse_enclosing_table(storage, root)
        matches = sorted(_search(storage, root, pattern))
    except TabloadError:
        raise
    except Exception as error:
        raise SourceError(f"cannot list {storage.show(path)}: {error}") from error
    if not matches:
        raise SourceNotFoundError(
            f"{storage.show(path)} {'holds' if kind else 'matches'} no data files. Hidden files, "
            "names that start with '_', and text such as .json and .txt are passed over."
        )
    base = len(root.rstrip("/")) + bool(root)
    return root, [Found(storage, m, tuple(m[base:].split("/")[:-1])) for m in matches]


def _split_glob(storage: Storage, path: str) -> tuple[str, list[str]]:
    parts = path.split("/")
    for i, part in enumerate(parts):
        # A folder that is really called "run[1]" is not a pattern.
        if _MAGIC.search(part) and storage.kind("/".join(parts[: i + 1])) is None:
            root = "/".join(parts[:i]) or ("/" if i else "")
            if storage.kind(root) == "folder":
                return root, parts[i:]
            break
    raise SourceNotFoundError(f"{storage.show(path)} does not exist. Check the path.")


def _search(storage: Storage, root: str, pattern: list[str]) -> set[str]:
    """Walks a level at a time, so that a remote store's folders are listed in parallel."""
    files: set[str] = set()
    # Each folder, with how much of the pattern may have been matched on the way to it.
    level = {root: {0}}
    for _ in range(_MAX_DEPTH):
        listings = parallel_map(storage.children, list(level), 1 if storage.local else 16)
        below: dict[str, set[int]] = {}
        for (folder, states), names in zip(level.items(), listings, strict=True):
            _refuse_table(storage, folder, names)
            for name, is_folder in names.items():
                after = {n for state in states for n in _advance(pattern, state, name, is_folder)}
                if is_folder and after:
                    below[posixpath.join(folder, name)] = after
                elif len(pattern) in after:
                    files.add(posixpath.join(folder, name))
        if not below:
            return files
        level = below
    raise SourceError(
        f"{storage.show(root)} has folders more than {_MAX_DEPTH} deep. Do its links form a loop?"
    )


def _advance(pattern: list[str], state: int, name: str, is_folder: bool) -> list[int]:
    """The states after one name. Past the pattern's end, every data file matches."""
    part = pattern[state] if state < len(pattern) else "**"
    hidden = name.startswith(".") or (name.startswith("_") and not (is_folder and "=" in name))
    wanted = not hidden and (is_folder or not _NOT_DATA.fullmatch(name))
    if part != "**":
        spelled_out = part[0] == name[0] if hidden else not part.endswith("*")
        matches = name == part or (fnmatchcase(name, part) and (wanted or spelled_out))
        return [state + 1] if matches else []
    if state + 1 >= len(pattern):
        return [len(pattern)] if wanted else []
    return [state] * (wanted and is_folder) + _advance(pattern, state + 1, name, is_folder)


def _partition_tail(folder: str) -> tuple[str, ...]:
    parts = folder.split("/")
    first = len(parts)
    while first and "=" in parts[first - 1]:
        first -= 1
    return tuple(parts[first:])


def _refuse_enclosing_table(storage: Storage, root: str) -> None:
    """A partition of a Delta or Iceberg table has the same deleted rows as the whole."""
    folder = root
    for _ in _partition_tail(root):
        folder = posixpath.dirname(folder)
    if posixpath.basename(folder) == "data":
        candidates = [folder, posixpath.dirname(folder)]
    else:
        candidates = [folder]
    for candidate in candidates:
        if candidate and candidate != root:
            try:
                names = {
                    name: storage.kind(posixpath.join(candidate, name)) == "folder"
                    for name in ("_delta_log", "metadata", ".hoodie")
                }
                _refuse_table(storage, candidate, names)
            except OSError:
                pass  # the user may have no right to look above the folder that they named


def _refuse_table(storage: Storage, folder: str, names: Mapping[str, bool]) -> None:
    if names.get("_delta_log"):
        kind, remedy = "a Delta", "tl.from_polars(pl.scan_delta(...))"
    elif names.get(".hoodie"):
        kind, remedy = "a Hudi", "its own reader and tl.from_arrow"
    elif names.get("metadata") and any(
        ".metadata.json" in name for name in storage.children(posixpath.join(folder, "metadata"))
    ):
        kind, remedy = "an Iceberg", "tl.from_polars(pl.scan_iceberg(...))"
    else:
        return
    raise SourceError(
        f"{storage.show(folder)} is {kind} table, whose files include deleted and replaced rows. "
        f"Read it with {remedy}."
    )
