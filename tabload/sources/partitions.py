"""Columns from Hive's `key=value` folder names."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import polars as pl

from tabload.sources.paths import Found
from tabload.sources.unify import missing_column

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_texts(files: Sequence[Found]) -> list[dict[str, str | None]]:
    """Each file's keys and values, decoded."""
    parsed = {folders: _parse(folders) for folders in {file.folders for file in files}}
    return [parsed[file.folders] for file in files]


def partition_column(
    name: str, files: Sequence[Found], texts: Sequence[dict[str, str | None]], *, insert: bool
) -> pl.Series:
    """One key's value for each file, in the first type that holds them all."""
    holds = [name in keys for keys in texts]
    if not insert and not all(holds):
        raise missing_column(name, files[holds.index(False)].shown, files[holds.index(True)].shown)
    column = pl.Series(name, [keys.get(name) for keys in texts], pl.String)
    distinct: list[str] = column.drop_nulls().unique().to_list()

    def every(pattern: str) -> bool:
        return bool(distinct) and all(re.fullmatch(pattern, text) for text in distinct)

    if every(r"-?[0-9]+"):
        typed = column.cast(pl.Int64, strict=False)
    elif every(r"\d{4}-\d\d-\d\d"):
        typed = column.str.to_date("%Y-%m-%d", strict=False)
    elif every(r"(?i)true|false"):
        typed = column.str.to_lowercase() == "true"
    elif every(r"-?[0-9]{1,9}(\.([0-9]{0,5}[1-9]|0))?"):  # "1.10" is a version, not 1.1
        typed = column.cast(pl.Float64)
    else:
        return column
    return typed if typed.null_count() == column.null_count() else column


def _parse(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in folders)
    return {
        unquote(key): None if value in (_NULL, "") else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
