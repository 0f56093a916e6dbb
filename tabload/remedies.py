"""Which call makes a dataset of something that was passed in the place of one."""

import os

_CALLS = {
    ("pandas", "DataFrame"): "tl.from_pandas(frame)",
    ("pandas", "Series"): "tl.from_pandas(series.to_frame())",
    ("polars", "DataFrame"): "tl.from_polars(frame)",
    ("polars", "LazyFrame"): "tl.from_polars(frame)",
    ("pyarrow", "Table"): "tl.from_arrow(table)",
    ("pyarrow", "RecordBatch"): "tl.from_arrow(batch)",
    ("pyarrow", "RecordBatchReader"): "tl.from_arrow(reader)",
    ("datasets", "Dataset"): "tl.from_arrow(dataset)",
    ("builtins", "dict"): "tl.from_dict(columns)",
}
_CALLS_BY_SUFFIX = {
    (".csv",): "tl.from_polars(pl.scan_csv(path))",
    (".tsv",): 'tl.from_polars(pl.scan_csv(path, separator="\\t"))',
    (".jsonl", ".ndjson"): "tl.from_polars(pl.scan_ndjson(path))",
    (".json",): "tl.from_polars(pl.read_json(path))",
    (".arrow", ".feather", ".ipc"): "tl.scan_ipc(path)",
}


def how_to_open(thing: object) -> str | None:
    """Such as "tl.from_pandas(frame)". It goes by names, so that no library need be imported."""
    if isinstance(thing, str | os.PathLike):
        path = os.fsdecode(thing).lower().removesuffix(".gz").removesuffix(".zst")
        calls = (call for suffixes, call in _CALLS_BY_SUFFIX.items() if path.endswith(suffixes))
        return next(calls, "tl.scan_parquet(path)")
    known = (_CALLS.get((_library(cls), cls.__name__)) for cls in type(thing).__mro__)
    return next(filter(None, known), None)


def type_name(thing: object) -> str:
    """Its type, with the library where two have the same name: "a pandas DataFrame"."""
    name = type(thing).__name__
    return name if library(thing) == "builtins" else f"a {library(thing)} {name}"


def library(thing: object) -> str:
    return _library(type(thing))


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]
