"""A snapshot's files, with the schema and the partition values that its log gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl
import pyarrow as pa

from tabload.io.convert import frame_from_arrow
from tabload.io.delta.location import Location
from tabload.io.delta.snapshot import Snapshot
from tabload.io.listing import Listing
from tabload.io.partitions import Texts


@dataclass(frozen=True, kw_only=True)
class DeltaListing(Listing):
    schema: pa.Schema
    #: Each key's value for each file. Hive's rules for text do not apply: `\N` is not a null here.
    values: Mapping[str, pl.Series]
    #: False if the user asked for a version.
    is_latest: bool

    def chosen(self, numbers: Sequence[int]) -> Self:
        values = {name: column[list(numbers)] for name, column in self.values.items()}
        return replace(super().chosen(numbers), values=values)

    def key_column(self, name: str) -> pl.Series:
        return self.values[name]


def list_snapshot(location: Location, snapshot: Snapshot, *, is_latest: bool) -> DeltaListing:
    values = frame_from_arrow(snapshot.partitions).to_dict()
    texts: list[Texts] = [{} for _ in snapshot.paths]
    for name, column in values.items():
        # These go into digests. As numbers, times do not depend on how a library prints them.
        for keys, value in zip(texts, column.to_physical().to_list(), strict=True):
            keys[name] = None if value is None else str(value)
    return DeltaListing(
        found=[location.find(path) for path in snapshot.paths],
        texts=texts,
        asked=[f"{location.storage.name} {location.shown}"],
        missing_columns="raise",  # "insert" would open every file to learn the schema
        hive_types={name: column.dtype for name, column in values.items()},
        schema=snapshot.schema,
        values=values,
        is_latest=is_latest,
    )
