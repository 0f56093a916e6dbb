"""A source and the steps after it, which become tables when first needed."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import polars as pl

from tabload.batch.columns import Locate, nowhere
from tabload.errors import CacheError
from tabload.forking import require_polars
from tabload.hashing import digest
from tabload.plan.fingerprint import fingerprint, fingerprint_query
from tabload.plan.steps import MapBatches, Select, Step
from tabload.sources import LazySource
from tabload.sources.files import FileSource
from tabload.sources.table import Note, Origin, Rows, Source, Table
from tabload.store.directory import open_or_build
from tabload.store.entry import DiskStore
from tabload.store.manifest import VERSION
from tabload.store.memory import materialise
from tabload.store.stored import Stored


@dataclass(frozen=True)
class Cache:
    directory: Path | None
    version: str | int | None


class Recipe:
    def __init__(self, step: Source | Step | Cache, parent: Recipe | None = None) -> None:
        self.step = step
        self.parent = parent
        #: Whether the schema can be had without calling the user's code, which a cache hit spares.
        self.transparent: bool = not isinstance(step, MapBatches) and (
            parent is None or parent.transparent
        )
        self._reads_files: bool = parent._reads_files if parent else isinstance(step, FileSource)
        self._table: Table | None = step if isinstance(step, Source) else None
        self._applying = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._table, Cached) and self._table.built is not None:
            return Recipe, (self._table.built,)
        return Recipe, (self.step, self.parent)

    @property
    def table(self) -> Table:
        if self._table is None:
            with self._applying:
                self._table = self._apply() if self._table is None else self._table
        return self._table

    def afresh(self) -> Recipe:
        """The same steps with nothing kept from earlier runs, when functions may have differed."""
        if self.parent is None or (isinstance(self.step, Cache) and self.step.directory):
            return self
        parent = self.parent.afresh()
        return parent if isinstance(self.step, Cache) else Recipe(self.step, parent)

    def in_memory(self) -> Stored:
        table = self.table
        stored = Stored(materialise(table), table.notes, table.identity, table.locate)
        if self._reads_files:
            stored.identity()  # while the files are still there; frames take longer and can wait
        table.release()
        return stored

    def key(self, trusting: bool = False) -> str:
        """A digest of all that decides the rows. `trusting`: the user gave a `version`."""
        step = self.step
        if isinstance(step, Source):
            try:
                return step.cache_key()
            except CacheError:
                if not trusting:
                    raise
            query = step.query if isinstance(step, LazySource) else None
            return digest(step.address(), "" if query is None else fingerprint_query(query)).hex()
        assert self.parent is not None
        if isinstance(step, Cache):
            if step.directory is None:
                return self.parent.key(trusting)
            if isinstance(self._table, Cached) and self._table.built is not None:
                return self._table.built.cache_key()  # its rows are settled, whatever changed since
            inner = self.parent.key(step.version is not None)
            return digest(VERSION, pl.__version__, repr(step.version), inner).hex()
        return digest(self.parent.key(trusting), fingerprint(_plain(step), lenient=trusting)).hex()

    def _apply(self) -> Table:
        assert self.parent is not None
        assert not isinstance(self.step, Source)
        if isinstance(self.step, Cache):
            return Cached(self.parent, self.step)
        return self.step.apply(self.parent.table)


class Entry(Stored):
    """A whole entry of a disk cache."""

    store: DiskStore

    def __init__(self, store: DiskStore, locate: Locate = nowhere) -> None:
        super().__init__(store, store.manifest.notes, store.manifest.identity, locate)

    def cache_key(self) -> str:
        return self.store.manifest.key


class Cached(Table):
    """A cache that is built, or opened, when its rows are first needed."""

    seekable = True

    def __init__(self, source: Recipe, cache: Cache) -> None:
        self._source = source
        self._cache = cache
        self.built: Stored | None = None
        self._building = threading.RLock()

    @property
    def schema(self) -> pl.Schema:
        return self._described().schema

    @property
    def notes(self) -> Mapping[str, Note]:
        return self._described().notes

    @property
    def cached(self) -> bool:
        return True

    def edges(self) -> Rows:
        return self.stored().edges()

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self.stored().scan(start, stop, columns)

    def take(self, rows: Rows, columns: Sequence[str]) -> pl.DataFrame:
        return self.stored().take(rows, columns)

    def origin(self) -> Origin:
        return self.stored().origin()

    def row_bytes(self, columns: Sequence[str]) -> float:
        return self.stored().row_bytes(columns)

    def identity(self) -> str:
        return self.stored().identity()

    def locate(self, row: int) -> str | None:
        return self.stored().locate(row)

    def stored(self) -> Stored:
        if self.built is None:
            require_polars()
            with self._building:
                self.built = self._build() if self.built is None else self.built
        return self.built

    def _described(self) -> Table:
        unbuilt = self.built is None and self._source.transparent
        return self._source.table if unbuilt else self.stored()

    def _build(self) -> Stored:
        source, directory = self._source, self._cache.directory
        if directory is None:
            return source.in_memory()
        used: list[Table] = []

        def table() -> Table:
            used.append(source.afresh().table)
            return used[0]

        store = open_or_build(directory, Recipe(self._cache, source).key(), table)
        if not used:
            return Entry(store)  # finding a row's file could mean running every step
        used[0].release()
        return Entry(store, used[0].locate)


def _plain(step: Any) -> tuple[Any, ...]:
    """A step as bare values, so that tabload's own code and version are no part of a key."""
    values = [getattr(step, field.name) for field in fields(step)]
    if isinstance(step, Select):
        values[0] = [_plain(term) for term in step.terms]
    return type(step).__name__, *values
