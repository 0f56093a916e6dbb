"""`cache`: a step whose rows come from a store, which is built or opened when first needed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import polars as pl

from tabload.cache.building import open_or_build
from tabload.cache.contents import Contents, Leaf
from tabload.cache.directory import candidates
from tabload.cache.entry import Entry
from tabload.cache.keys import source_key
from tabload.cache.probes import probes
from tabload.forking import require_polars
from tabload.once import once
from tabload.plan.step import Step, lineage
from tabload.plan.tree import post_order
from tabload.store.memory import materialise
from tabload.store.table import Stored
from tabload.table import ColumnMetadata, Source, SourceFile, Table


@dataclass(eq=False, repr=False)
class Cache(Step):
    directory: Path | None  # None for one in memory
    version: str | int | None

    tag = "cache"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cached = self.seekable = True
        self.hides_parent = self.directory is not None

    @property
    def input(self) -> Stored:
        return self._stored

    def resolve(self) -> tuple[pl.Schema, Mapping[str, ColumnMetadata]]:
        table = self.parent if self.has_static_schema else self._stored
        return table.schema, table.metadata

    def stand_in(self) -> Stored | None:
        return vars(self).get("_stored")

    def key(self) -> str:
        """A disk cache's key. Until it is open, what its functions give is not part of it."""
        # Once it is open its rows are settled, whatever has changed since.
        return self._unopened()[0][1].key if self.stand_in() is None else self._stored.cache_key()

    @once
    def _stored(self) -> Stored:
        require_polars()
        if self.directory is None:
            for earlier in reversed(self._unbuilt_in_memory()):
                earlier.offsets()  # builds it now, to keep the stack short
            return materialise(self.parent)
        if len(chain := self._unopened()) > 2:
            missing = takewhile(lambda link: not link[0]._may_exist(link[1]), chain)
            for earlier, _ in reversed([*missing][1:]):
                earlier.offsets()  # likewise
        for base in filter(_is_disk_cache, self._since_disk()):
            if any(probes(step) for step in post_order(base) if isinstance(step, Step)):
                base.offsets()  # builds it, so that what its functions give counts in this key too
                chain = []
        contents = (chain if len(chain) == 1 else self._unopened())[0][1]
        store = open_or_build(self.directory, contents)
        for message in contents.warnings:
            warnings.warn(message, stacklevel=2)
        return Entry(store, contents.locate)

    def files(self) -> Sequence[SourceFile]:
        return self._stored.files()

    def _unbuilt_in_memory(self) -> list[Cache]:
        found = []
        for cache in (step for step in _steps_of(self.parent) if isinstance(step, Cache)):
            if cache.directory is not None or cache.stand_in() is not None:
                break
            found.append(cache)
        return found

    def _since_disk(self) -> list[Table]:
        """The tables from the nearest sources and disk caches on, without any memory caches."""
        tables = post_order(self.parent, _is_disk_cache)
        return [table for table in tables if not isinstance(table, Cache) or table.directory]

    def _unopened(self) -> list[tuple[Cache, Contents]]:
        """This disk cache and the earlier ones that are not open yet, with what each is to hold."""
        links: list[tuple[Cache, list[Table]]] = []
        base: Table = self
        while isinstance(base, Cache) and (base is self or base.stand_in() is None):
            links.append((base, base._since_disk()))
            base = links[-1][1][0]
        chain: list[tuple[Cache, Contents]] = []
        for cache, tables in reversed(links):
            # The first parents' keys come from this loop, so that a long chain does not recurse.
            known = {id(earlier): contents.key for earlier, contents in chain[-1:]}
            nodes = [cache._node(table, known.get(id(table))) for table in tables]
            chain.append((cache, Contents(nodes, cache.version)))
        return chain[::-1]

    def _node(self, table: Table, key: str | None) -> Leaf | Table:
        if isinstance(table, Cache):
            return Leaf(table, key or table.key(), table.files)
        if isinstance(table, Source):
            return Leaf(table, source_key(table, self.version is not None), table.files)
        return table

    def _may_exist(self, contents: Contents) -> bool:
        return self.directory is not None and bool(candidates(self.directory, contents.key))


def _steps_of(table: Table) -> Iterator[Step]:
    return (step for step in lineage(table) if isinstance(step, Step))


def _is_disk_cache(table: Table) -> bool:
    return isinstance(table, Cache) and table.directory is not None
