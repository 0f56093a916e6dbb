"""The files of a table, and what their paths say, before any of them is opened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import polars as pl

from tabload.io.partitions import Texts, key_column, partition_texts, partition_types
from tabload.io.paths import Found, Paths, find_files


@dataclass(frozen=True)
class Listing:
    found: Sequence[Found]
    texts: Sequence[Texts]  # each file's partition keys
    asked: list[str]  # what the user named
    missing_columns: Literal["raise", "insert"]
    hive_types: Mapping[str, pl.DataType] | None
    #: The types that keys have in a larger listing, of which this is a part.
    key_types: Mapping[str, pl.DataType] = field(default_factory=dict)

    def chosen(self, numbers: Sequence[int]) -> Self:
        found, texts = [self.found[i] for i in numbers], [self.texts[i] for i in numbers]
        return replace(self, found=found, texts=texts)

    def key_column(self, name: str) -> pl.Series:
        """One partition key's value for each file."""
        return key_column(name, self.texts, self.hive_types, self.key_types)


def list_files(
    source: Paths,
    *,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    missing_columns: Literal["raise", "insert"] = "raise",
    hive_schema: Mapping[str, Any] | None = None,
) -> Listing:
    if missing_columns not in ("raise", "insert"):
        raise ValueError(f'missing_columns must be "raise" or "insert", not {missing_columns!r}')
    hive_types = None if hive_schema is None else partition_types(hive_schema)
    found, asked = find_files(source, filesystem, storage_options)
    for storage in {file.storage for file in found}:
        storage.end_search()
    return Listing(
        found, partition_texts(found, hive_types or {}), asked, missing_columns, hive_types
    )
