"""Opening one entry of a disk cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tabload.batch.columns import Locate, nowhere
from tabload.cache.checking import check, opened, read_parts
from tabload.cache.identity import identity_of_segments
from tabload.cache.manifest import MANIFEST, DamagedError, Manifest
from tabload.cache.mapping import MappedFile
from tabload.io.digest import json_digest
from tabload.region import Bytes, Region
from tabload.store.concat import ConcatStore
from tabload.store.layout import Layout
from tabload.store.records import Store
from tabload.store.table import Stored
from tabload.table import SourceFile

# Linux allows a process about 65,000. An entry with more files reads its smallest into memory.
_MOST_MAPPINGS = 8192


class DiskStore(Store):
    """The files of one folder. Every process that opens them shares the same pages."""

    is_mapped = True
    folder: Path

    def __init__(self, folder: Path, manifest: Manifest, layout: Layout, least_mapped: int) -> None:
        self.folder, self.manifest = folder, manifest
        self._mappings: list[MappedFile] = []
        sizes = manifest.sizes.items()
        regions = {name: Region(self._read(name, size, least_mapped)) for name, size in sizes}
        super().__init__(layout, manifest.rows, regions)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.folder,)

    def forget(self, start: int, stop: int) -> None:
        for mapping in self._mappings:
            mapping.forget()

    def _read(self, name: str, size: int, least_mapped: int) -> Bytes:
        with opened(self.folder / name, size) as file:
            if size < least_mapped:
                return np.frombuffer(file.read(), np.uint8)
            self._mappings.append(MappedFile(file.fileno(), size))
            return self._mappings[-1].array()


class SegmentedStore(ConcatStore):
    folder: Path

    def __init__(self, folder: Path, manifest: Manifest, segments: Sequence[DiskStore]) -> None:
        super().__init__([segment for segment in segments if segment.rows])
        self.folder, self.manifest, self.segments = folder, manifest, segments

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.folder,)

    def identity(self) -> str:
        masks = [(segment.manifest.mask_rows, segment.regions) for segment in self.segments]
        return identity_of_segments(self.manifest.identity, masks)


EntryStore = DiskStore | SegmentedStore


def open_store(folder: Path) -> EntryStore:
    """Raises `DamagedError` unless the entry is whole."""
    before = _file_version(folder / MANIFEST)
    manifest = Manifest.read(folder)
    parts, layout = read_parts(folder, manifest), Layout(manifest.schema)
    sizes = sorted((size for part in parts.values() for size in part.sizes.values()), reverse=True)
    least_mapped = 1 + (sizes[_MOST_MAPPINGS] if len(sizes) > _MOST_MAPPINGS else 0)
    stores = []
    for place in [folder / name for name in manifest.segments] or [folder]:
        check(place, parts[place], layout)
        stores.append(DiskStore(place, parts[place], layout, least_mapped))
    # Two builds of one entry order their items differently, so their files must not be mixed.
    if _file_version(folder / MANIFEST) != before:
        raise DamagedError(f"{folder} was replaced while it was being opened")
    return SegmentedStore(folder, manifest, stores) if manifest.segments else stores[0]


def _file_version(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_mtime_ns
    return None


class Entry(Stored):
    """A whole entry, as a table."""

    store: EntryStore

    def __init__(self, store: EntryStore, locate: Locate = nowhere) -> None:
        manifest = store.manifest
        # Over segments it takes a pass through the filters' masks, so it waits until it is needed.
        identity = store.identity if isinstance(store, SegmentedStore) else str(manifest.identity)
        super().__init__(store, manifest.metadata, identity, locate)

    def cache_key(self) -> str:
        return self.store.manifest.key

    def files(self) -> Sequence[SourceFile]:
        segments = self.store.segments if isinstance(self.store, SegmentedStore) else ()
        # A segment that is built again keeps its name, even if a function has changed its rows.
        keys = (json_digest(one.manifest.key, one.manifest.extents) for one in segments)
        return [SourceFile(k, "", s.rows, s.nbytes) for k, s in zip(keys, segments, strict=True)]
