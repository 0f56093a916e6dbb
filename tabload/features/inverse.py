"""Turn tensors of codes or scaled numbers back into columns of the original values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from tabload.batch.ragged import Ragged
from tabload.features.elements import replace_elements
from tabload.features.summaries import Floats
from tabload.plan.tensors import innermost
from tabload.remedies import type_name
from tabload.table import by_name


class Decoder(Protocol):
    """Undoes the encoding of one column."""

    def check(self, dtype: pl.DataType) -> None:
        """Raise unless the encoded values can be of this type."""

    def decode(self, name: str, encoded: pl.Series) -> pl.Series:
        """The original of each value in a flat column."""


@dataclass(frozen=True)
class Numbers:
    """Decodes scaled numbers, as Float64. NaN stays NaN, and null stays null."""

    function: Callable[[Floats], Floats]

    def check(self, dtype: pl.DataType) -> None:
        if not dtype.is_numeric():
            raise TypeError(f"inverse takes scaled numbers, not {dtype}.")

    def decode(self, name: str, encoded: pl.Series) -> pl.Series:
        with np.errstate(over="ignore"):
            numbers = self.function(encoded.cast(pl.Float64).to_numpy())
        return with_nulls_of(encoded, numbers)


@dataclass(frozen=True)
class Codes:
    """Decodes positions in `values`, counted from `first`. The codes before that give null."""

    values: pl.Series
    first: int
    trained: pl.DataType | None  # the column's type in training, if that is known

    def check(self, dtype: pl.DataType) -> None:
        # `logits > 0` picks one of two classes, but in a vocabulary it would pick reserved codes.
        if not (dtype.is_integer() or (dtype == pl.Boolean and not self.first)):
            raise TypeError(
                f"inverse takes integer codes, not {dtype}. From logits or probabilities, take "
                ".argmax(dim=-1), or compare a single score with its threshold. If these are "
                "codes already, call .long()."
            )

    def decode(self, name: str, encoded: pl.Series) -> pl.Series:
        count = self.first + len(self.values)
        for code in cast(list[int | None], [encoded.min(), encoded.max()]):
            if code is not None and not 0 <= code < count:
                raise ValueError(
                    f"{code} is not a code of column {name!r}, which has {count}, from 0. Use the "
                    "features that the model was trained with, and drop ignored positions first."
                )
        places = encoded.cast(pl.Int64).fill_null(-1).to_numpy() - self.first
        found = self.values.gather(pl.Series(pa.array(places, mask=places < 0)))
        return found.cast(original_type(self.values, self.trained))


def original_type(values: pl.Series, trained: pl.DataType | None) -> pl.DataType:
    """The type that `values` had in training, unless some were added that it cannot hold."""
    if trained is None or (dtype := innermost(trained)) in (pl.Null, pl.Object):
        return values.dtype
    if dtype == values.dtype or isinstance(dtype, pl.Categorical) or not len(values):
        return dtype
    if values.dtype.is_integer():
        values = pl.Series([values.min(), values.max()], dtype=values.dtype)
    kept = values.cast(dtype, strict=False).cast(values.dtype, strict=False).equals(values)
    return dtype if kept else values.dtype


def with_nulls_of(source: pl.Series, numbers: Floats) -> pl.Series:
    nulls = source.is_null().to_numpy() if source.has_nulls() else None
    return pl.Series(pa.array(numbers, mask=nulls))


def invert(values: object, decoders: Mapping[str, Decoder], *, of_lists: bool) -> pl.DataFrame:
    """`of_lists` says that there is one column, and that it held lists or arrays in training."""
    names = list(decoders)
    if isinstance(values, pl.DataFrame):
        values = by_name(values)
    if isinstance(values, Mapping):
        columns = {name: _series(values[name], decoders[name]) for name in names if name in values}
        if not columns:
            raise ValueError(f"inverse needs one of the keys {names}, but got {list(values)}.")
        lengths = {name: len(series) for name, series in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns must have as many rows each, but have {lengths}.")
    else:
        series = _series(values, decoders[names[0]])
        columns = {names[0]: series} if of_lists else _split(series, names)
    return pl.DataFrame(
        {n: replace_elements(partial(decoders[n].decode, n), c) for n, c in columns.items()}
    )


def _split(series: pl.Series, names: list[str]) -> dict[str, pl.Series]:
    dtype = series.dtype
    if isinstance(dtype, pl.Array) and dtype.size == len(names) and not dtype.inner.is_nested():
        return {name: series.arr.get(place) for place, name in enumerate(names)}
    if len(names) == 1 and not isinstance(dtype, pl.Array):
        return {names[0]: series}
    shape = [len(series), *(dtype.shape if isinstance(dtype, pl.Array) else ())]
    raise ValueError(
        f"inverse takes the shape {'[B] or ' * (len(names) == 1)}[B, {len(names)}], for the "
        f"columns {names}, not {'lists' if dtype == pl.List else shape}. To decode any shape as "
        f"one column, pass {{{names[0]!r}: values}}."
    )


def _series(values: Any, decoder: Decoder) -> pl.Series:
    """One row for each of the first dimension. The others become arrays, and a `Ragged` lists."""
    if isinstance(values, Ragged):
        items = _series(values.values, decoder).rechunk().to_arrow()
        return pl.Series(pa.LargeListArray.from_arrays(values.offsets.cpu().numpy(), items))
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    if _is_array(values):
        array = np.asarray(values, None if np.size(values) else np.int64)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"inverse takes codes or scaled numbers, not {array.dtype}.")
        if not array.ndim:
            raise ValueError(
                "inverse takes a row for each example, not a single number. Give argmax its "
                "dim=-1, and for one example call .reshape(1)."
            )
        values = pl.Series(array.astype(array.dtype.newbyteorder("="), order="C"))
    if not isinstance(values, pl.Series):
        raise TypeError(
            "inverse takes a tensor, a NumPy array, a Ragged, or a dict of those by column, not "
            f"{type_name(values)}."
        )
    if len(values):
        decoder.check(innermost(values.dtype))
    return values.alias("")


def _is_array(values: object) -> bool:
    """Not a pandas DataFrame, whose columns NumPy would take by position and not by name."""
    if isinstance(values, pl.Series) or hasattr(values, "columns"):
        return False
    return isinstance(values, list | tuple) or hasattr(values, "__array__")
