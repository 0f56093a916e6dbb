"""Columns from Hive's `key=value` folder names."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import polars as pl

from tabload.errors import SchemaError
from tabload.io.paths import Found

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Hive's (escaped), Flink's and BigQuery's. No one would use these as values.
_NULL_MARKERS = (_HIVE_NULL, "__DEFAULT_PARTITION__", "__NULL__", "\\N")
# How DuckDB, Iceberg, pandas and Dask have spelled a null. Among text, each may be a value.
_NULL_WORDS = ("NULL", "null", "None", "nan", "NaN", "NaT", "<NA>")

Texts = dict[str, str | None]


def partition_texts(files: Sequence[Found], named_keys: Mapping[str, object]) -> list[Texts]:
    """Each file's keys and values, decoded. `named_keys` count anywhere in a path."""
    parsed = {folders: _parse(folders) for folders in {file.folders for file in files}}
    if not named_keys:
        return [parsed[file.folders] for file in files]
    return [
        {k: v for k, v in _parse(file.path.split("/")[:-1]).items() if k in named_keys}
        | parsed[file.folders]
        for file in files
    ]


def partition_types(hive_schema: Mapping[str, Any]) -> dict[str, pl.DataType]:
    try:
        return {name: pl.Series(dtype=dtype).dtype for name, dtype in hive_schema.items()}
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"hive_schema must map partition keys to polars types, not {hive_schema!r}"
        ) from error


def is_null_text(text: str | None, in_text_column: bool) -> bool:
    return text is None or text in _NULL_MARKERS or (not in_text_column and text in _NULL_WORDS)


def key_column(
    name: str,
    texts: Sequence[Texts],
    hive_types: Mapping[str, pl.DataType] | None,
    known_types: Mapping[str, pl.DataType],
) -> pl.Series:
    """One key's value for each file, in the user's type, or else in one that is already known."""
    if hive_types is not None and name not in hive_types:
        raise SchemaError(
            f"the folders have the partition key {name!r}, but hive_schema lists only "
            f"{list(hive_types)}. Give a type for every key."
        )
    dtype = (known_types if hive_types is None else hive_types).get(name)
    return partition_column(name, [keys.get(name) for keys in texts], dtype)


def partition_column(
    name: str, texts: Sequence[str | None], dtype: pl.DataType | None = None
) -> pl.Series:
    """One key's value for each file, as `dtype` or else in the first type that holds them all."""
    as_text = pl.Series(name, [None if is_null_text(t, True) else t for t in texts], pl.String)
    bare = pl.Series(name, [None if is_null_text(t, False) else t for t in texts], pl.String)
    if dtype is not None:
        is_text = dtype.base_type() in (pl.String, pl.Categorical, pl.Enum)
        return _cast(as_text if is_text else bare, dtype)
    return as_text if (typed := _infer(bare)) is None else typed


def warn_of_null_words(column: pl.Series) -> None:
    """For a key whose type was inferred."""
    name, texts = column.name, column.to_list() if column.dtype == pl.String else []
    if words := sorted(set(texts).intersection(_NULL_WORDS)):
        warnings.warn(
            f"the partition {name}={words[0]} is read as text, but some writers spell a null that "
            f"way. Pass hive_schema={{{name!r}: pl.String, ...}} to silence this, and if it is a "
            f"null, use pl.col({name!r}).replace({words[0]!r}, None).",
            stacklevel=2,
        )


def _infer(column: pl.Series) -> pl.Series | None:
    distinct: list[str] = column.drop_nulls().unique().to_list()

    def every(pattern: str) -> bool:
        return bool(distinct) and all(re.fullmatch(pattern, text) for text in distinct)

    if _differ_in_zeros(distinct):
        return None
    if every(r"-?[0-9]+"):
        typed = column.cast(pl.Int64, strict=False)
    elif every(r"\d{4}-\d\d-\d\d"):
        typed = column.str.to_date("%Y-%m-%d", strict=False)
    elif every(r"(?i)true|false"):
        typed = column.str.to_lowercase() == "true"
    elif every(r"-?[0-9]{1,9}(\.([0-9]{0,5}[1-9]|0))?"):  # "1.10" is a version, not 1.1
        typed = column.cast(pl.Float64)
    else:
        return None
    return typed if typed.null_count() == column.null_count() else None


def _differ_in_zeros(distinct: Sequence[str]) -> bool:
    """Whether two values, such as 007 and 7, would become one number."""
    return len({re.sub(r"^(-?)0+(?=[0-9])", r"\1", text) for text in distinct}) < len(distinct)


def _cast(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    try:
        if column.null_count() == len(column):
            return column.cast(pl.Null).cast(dtype)
        if isinstance(dtype, pl.Datetime):
            return column.str.to_datetime(time_unit=dtype.time_unit).cast(dtype)
        if dtype == pl.Date:
            return column.str.to_date()
        if dtype == pl.Time:
            return column.str.to_time()
        if dtype == pl.Boolean:
            return column.str.to_lowercase().replace_strict({"true": True, "false": False})
        return column.cast(dtype)
    except pl.exceptions.PolarsError as error:
        raise SchemaError(
            f"hive_schema says that {column.name!r} is {dtype}, but not all of its folders' values "
            f"are: {str(error).splitlines()[0]}. Give it another type."
        ) from error


def _parse(folders: Sequence[str]) -> Texts:
    pairs = (folder.partition("=") for folder in folders)
    return {
        _decode(key): None if value in (_HIVE_NULL, "") else _decode(value)
        for key, equals, value in pairs
        if key and equals
    }


def _decode(text: str) -> str:
    """URL-decode. Bytes that are not UTF-8 stay escaped, so that values do not merge."""
    decoded = unquote(text, errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", decoded)
