"""Finds the files that a path, folder, glob or list of these stands for."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tabload.errors import SourceError, SourceNotFoundError, TabloadError
from tabload.io.commits import check_commits
from tabload.io.folders import Folders, partition_parents
from tabload.io.passed_over import is_document, is_hidden, may_hold_data, recover_data
from tabload.io.remote.faults import StoreError
from tabload.io.storage import Storage
from tabload.io.threads import parallel_map
from tabload.io.urls import Resolver
from tabload.remedies import how_to_open, type_name

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MAGIC = re.compile(r"[*?\[]")
_MAX_DEPTH = 32
_FEW_FOLDERS = 2


class Found(NamedTuple):
    storage: Storage
    path: str
    #: The folders in the path that may be partitions.
    folders: tuple[str, ...]
    #: Whether the user named this very file, rather than a folder or glob.
    named: bool = False


def find_files(
    source: Paths, filesystem: Any, options: Mapping[str, Any] | None
) -> tuple[list[Found], list[str]]:
    """The files in order, and what was asked for in a form that no working directory changes."""
    single = isinstance(source, str | os.PathLike)
    is_one = single or _is_table(source)
    items = [source] if is_one or not isinstance(source, Iterable) else list(source)
    texts = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    if len(texts) < len(items):
        wrong = next(item for item in items if not isinstance(item, str | os.PathLike))
        raise TypeError(
            f"source must be a path, URL or list of these, not {type_name(wrong)}. For rows in "
            f"memory use {how_to_open(wrong) or 'tl.from_arrow, tl.from_polars or tl.from_dict'}."
        )
    if not texts or not all(texts):
        raise SourceNotFoundError("the source is empty. Pass a file, folder, glob or URL.")
    resolver = Resolver(filesystem, options)
    places = [resolver.resolve(text) for text in texts]
    threads = 1 if places[0][0].local else places[0][0].threads
    stores = {storage: Folders(storage) for storage, _ in places}

    def expand(i: int) -> tuple[str, list[Found]]:
        return _expand(stores[places[i][0]], places[i][1], texts[i].endswith("/"))

    groups = parallel_map(expand, range(len(places)), threads)
    by_storage: dict[Storage, list[Found]] = defaultdict(list)
    for (storage, _), (_, group) in zip(places, groups, strict=True):
        by_storage[storage] += group
    for storage, here in by_storage.items():
        folders = stores[storage]
        named = {file.path for file in here if file.named}
        if left_out := check_commits(folders, [file.path for file in here], named):
            groups = [
                (root, [f for f in group if f.storage is not storage or f.path not in left_out])
                for root, group in groups
            ]
    files = [file for _, group in groups for file in group]
    if not single:
        # A list usually chooses partitions, so the key=value folders above its items count too.
        above = [_partition_tail(root) for root, group in groups for _ in group]
        whole = [(*tail, *file.folders) for tail, file in zip(above, files, strict=True)]
        if len({tuple(f.partition("=")[0] for f in row if "=" in f) for row in whole}) == 1:
            files = [file._replace(folders=row) for file, row in zip(files, whole, strict=True)]
    return files, [f"{storage.name} {storage.show(path)}" for storage, path in places]


def _expand(folders: Folders, path: str, ends_in_slash: bool) -> tuple[str, list[Found]]:
    """The folder that the search started from, and the files."""
    storage = folders.storage
    try:
        # The slash saves asking a store for a file of that name.
        is_folder = ends_in_slash and storage.is_folder(path)
        kind = "folder" if is_folder else storage.kind(path)
        if kind == "file":
            return posixpath.dirname(path), [Found(storage, path, (), named=True)]
        root, pattern = (path, []) if kind else _split_glob(storage, path)
        _refuse_enclosing_table(folders, root)
        matches, passed = _search(folders, root, pattern)
    except TabloadError:
        raise
    except Exception as error:
        raise SourceError(f"cannot list {storage.show(path)}: {error}") from error
    matches = sorted([*matches, *recover_data(folders, passed)])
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


def _search(
    folders: Folders, root: str, pattern: list[str]
) -> tuple[list[str], list[tuple[str, bool]]]:
    """The matching files, and the files and folders that were passed over only for their names.

    Walks a level at a time, so that a remote store's folders are listed in parallel.
    """
    files: list[str] = []
    passed: list[tuple[str, bool]] = []
    # Each folder, with how much of the pattern may have been matched on the way to it.
    level = {root: {0}}
    for _ in range(_MAX_DEPTH):
        listings = parallel_map(folders.children, list(level), folders.threads)
        below: dict[str, set[int]] = {}
        for (folder, states), names in zip(level.items(), listings, strict=True):
            _refuse_table(folders, folder)
            for name, is_folder in names.items():
                path = posixpath.join(folder, name)
                wanted = not is_hidden(name, is_folder) and (is_folder or not is_document(name))
                if after := _match(pattern, states, name, is_folder, wanted):
                    if is_folder:
                        below[path] = after
                    else:
                        files.append(path)
                elif (
                    not wanted
                    and may_hold_data(name, is_folder)
                    and _match(pattern, states, name, is_folder, wanted=True)
                ):
                    passed.append((path, is_folder))
        if not below:
            return files, passed
        if root in level and len(below) > _FEW_FOLDERS and set(pattern[:-1]) <= {"*", "**"}:
            folders.storage.expect_search(root)
        level = below
    raise SourceError(
        f"{folders.storage.show(root)} has folders more than {_MAX_DEPTH} deep. "
        "Do its links form a loop?"
    )


def _match(
    pattern: list[str], states: set[int], name: str, is_folder: bool, wanted: bool
) -> set[int]:
    """The states after one name, if it matches. A file must complete the pattern."""
    after = {n for state in states for n in _advance(pattern, state, name, is_folder, wanted)}
    return after if is_folder else after & {len(pattern)}


def _advance(pattern: list[str], state: int, name: str, is_folder: bool, wanted: bool) -> list[int]:
    """The states after one name. Past the pattern's end, every `wanted` name matches."""
    part = pattern[state] if state < len(pattern) else "**"
    if part != "**":
        spelled_out = part[0] == name[0] if is_hidden(name, is_folder) else not part.endswith("*")
        matches = name == part or (fnmatchcase(name, part) and (wanted or spelled_out))
        return [state + 1] if matches else []
    if state + 1 >= len(pattern):
        return [len(pattern)] if wanted else []
    return [state] * (wanted and is_folder) + _advance(pattern, state + 1, name, is_folder, wanted)


def _partition_tail(folder: str) -> list[str]:
    """The `key=value` folders at the end of a path."""
    return [posixpath.basename(parent) for parent in reversed(partition_parents(folder)[:-1])]


def _refuse_enclosing_table(folders: Folders, root: str) -> None:
    """A partition of a Delta or Iceberg table has the same deleted rows as the whole."""
    top = partition_parents(root)[-1]
    candidates = [top, posixpath.dirname(top)] if posixpath.basename(top) == "data" else [top]
    for candidate in candidates:
        if candidate and candidate != root:
            # The user may have no right to look above the folder that they named.
            with contextlib.suppress(OSError, StoreError):
                _refuse_table(folders, candidate)


def _refuse_table(folders: Folders, folder: str) -> None:
    if folders.has_folder(folder, "_delta_log"):
        kind, remedy = "a Delta", "tl.scan_delta"
    elif folders.has_folder(folder, ".hoodie"):
        kind, remedy = "a Hudi", "its own reader and tl.from_arrow"
    elif folders.has_folder(folder, "metadata") and any(
        ".metadata.json" in name for name in folders.children(posixpath.join(folder, "metadata"))
    ):
        kind, remedy = "an Iceberg", "tl.from_polars(pl.scan_iceberg(...))"
    else:
        return
    raise SourceError(
        f"{folders.storage.show(folder)} is {kind} table, whose files include deleted and "
        f"replaced rows. Read it with {remedy}."
    )


def _is_table(source: object) -> bool:
    """Iterating over a frame or a dict of columns gives names, which would be taken for paths."""
    if isinstance(source, Mapping):
        return any(hasattr(v, "shape") or isinstance(v, list) for v in source.values())
    return hasattr(type(source), "columns") or hasattr(type(source), "column_names")
