"""A dict of columns as a polars frame. It is copied, so later edits do not reach it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload.errors import SchemaError
from tabload.io.arrays import column_of, copy_arrow, from_numpy, from_objects, tensor_to_numpy
from tabload.io.pandas_frame import column_names, from_series, is_pandas
from tabload.remedies import type_name
from tabload.table import frame_of


def frame_from_dict(columns: Mapping[Any, Any]) -> pl.DataFrame:
    given = zip(column_names(list(columns)), columns.values(), strict=True)
    converted = {name: column_of(name, _convert, values) for name, values in given}
    examples = {len(column): name for name, column in reversed(converted.items())}
    if len(examples) > 1:
        lengths = ", ".join(f"{name!r} has {rows:,}" for rows, name in sorted(examples.items()))
        raise ValueError(
            f"the columns must have the same length, but {lengths} rows. An array's first "
            "dimension counts its rows."
        )
    return frame_of(converted, 0)


def _convert(values: Any) -> pa.Array | pl.Series:
    if isinstance(values, pl.Series):
        return values.gather(np.arange(len(values)))  # it may lie in a NumPy array
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return copy_arrow(values)
    if is_pandas(values, "Series", "Index", "api.extensions.ExtensionArray"):
        return from_series(values)
    if hasattr(values, "column_names"):  # as in a Hugging Face DatasetDict
        raise SchemaError(f"is {type_name(values)}, a whole table. Open it with tl.from_arrow.")
    if isinstance(values, range):
        return pa.array(np.arange(values.start, values.stop, values.step, dtype=np.int64))
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return from_objects(list(values))  # a lazy one is then read only once
    array = np.asanyarray(tensor_to_numpy(values) if isinstance(values, torch.Tensor) else values)
    if array.ndim == 0:
        remedy = "Make it dense with .toarray()" if hasattr(values, "toarray") else "Give a list"
        raise SchemaError(f"is {type_name(values)}, which is not a sequence of rows. {remedy}.")
    return from_numpy(array)
