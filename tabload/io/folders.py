"""Lists a store's folders while a table is being opened, and remembers the answers."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tabload.io.storage import Storage
from tabload.io.threads import parallel_map

# Of remote folders whose names differ only in digits or partition values, this many are probed.
_SAMPLED_FOLDERS = 2


class Folders:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.threads = 1 if storage.local else storage.threads
        #: The folders listed so far: each name in them, and whether it is a folder.
        self.listed: dict[str, dict[str, bool]] = {}
        self._probed: dict[str, bool] = {}

    def children(self, folder: str) -> dict[str, bool]:
        if folder not in self.listed:
            self.listed[folder] = self.storage.children(folder)
        return self.listed[folder]

    def try_listing(self, folders: Sequence[str]) -> None:
        """Add these to `listed`, except those that the user has no right to list."""

        def attempt(folder: str) -> None:
            with contextlib.suppress(Exception):
                self.children(folder)

        parallel_map(attempt, [f for f in folders if f not in self.listed], self.threads)

    def has_folder(self, parent: str, name: str) -> bool:
        """False too where the user has no right to look."""
        if parent in self.listed:
            return self.listed[parent].get(name, False)
        path = posixpath.join(parent, name)
        if path not in self._probed:
            try:
                self._probed[path] = self.storage.is_folder(path)
            except Exception:
                self._probed[path] = False
        return self._probed[path]

    def read(self, folder: str, names: Sequence[str]) -> list[bytes]:
        paths = [posixpath.join(folder, name) for name in names]
        return parallel_map(self.storage.read, paths, self.threads)

    def tables(
        self, paths: Sequence[str], marker: str, roots: Callable[[str], list[str]]
    ) -> dict[str, list[str]]:
        """Group files under the first of their folder's `roots` that has a `marker` folder."""
        groups = by_folder(paths)
        candidates = {folder: roots(folder) for folder in groups}
        marked = self._marked({root for some in candidates.values() for root in some}, marker)
        tables: dict[str, list[str]] = defaultdict(list)
        for folder, files in groups.items():
            root = next((root for root in candidates[folder] if root in marked), None)
            if root is not None:
                tables[root] += files
        return tables

    def _marked(self, folders: Iterable[str], marker: str) -> set[str]:
        """Those with a `marker` folder. A thousand remote partitions cost a few requests."""
        alike = defaultdict(list)
        for folder in sorted(folders):
            is_free = self.storage.local or folder in self.listed
            alike[is_free, re.sub(r"=[^/]*|\d+", "", folder)].append(folder)

        def probe(some: list[str]) -> set[str]:
            found = parallel_map(lambda f: self.has_folder(f, marker), some, self.threads)
            return {folder for folder, has_it in zip(some, found, strict=True) if has_it}

        marked = probe([folder for group in alike.values() for folder in group[:_SAMPLED_FOLDERS]])
        for (is_free, _), group in alike.items():
            if is_free or marked.intersection(group):
                marked |= probe(group[_SAMPLED_FOLDERS:])
        return marked


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[posixpath.dirname(path)].append(path)
    return groups


def partition_parents(folder: str) -> list[str]:
    """The folder, and those above it up to the first that is not named `key=value`."""
    parents = [folder]
    while "=" in posixpath.basename(parents[-1]):
        parents.append(posixpath.dirname(parents[-1]))
    return parents
