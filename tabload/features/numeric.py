"""Features of numbers: standardising, and buckets of equal population."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.errors import SchemaError
from tabload.features.dtypes import innermost
from tabload.features.elements import elements, map_elements
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.feature import Feature, at_least

Floats = NDArray[np.float64]

_LARGEST = {"Float32": float(np.finfo(np.float32).max), "Float64": float(np.finfo(np.float64).max)}


class Standardize(Feature):
    """`(x - mean) / std` for each column, as scikit-learn's `StandardScaler`.

    Nulls, NaN and infinities take no part in the fit, and pass through unless `fill` replaces them
    (0 is the mean). A constant column is only centred. The arithmetic is in float64, and the result
    is of `dtype`: `pl.Float32` or `pl.Float64`.

    A column of lists or arrays has one mean and scale, over all its items, and keeps its shape.
    """

    _takes_stacks = False

    def __init__(
        self,
        *inputs: str | pl.Expr,
        fill: float | None = None,
        dtype: type[pl.Float32 | pl.Float64] | pl.Float32 | pl.Float64 = pl.Float32,
    ) -> None:
        super().__init__(inputs)
        if dtype not in (pl.Float32, pl.Float64):
            raise ValueError(f"dtype must be pl.Float32 or pl.Float64, not {dtype!r}.")
        if fill is not None and not (isinstance(fill, Real) and math.isfinite(fill)):
            raise ValueError(f"fill must be a finite number (0 is the mean) or None, not {fill!r}.")
        self._fill = None if fill is None else float(fill)
        self._dtype = "Float32" if dtype == pl.Float32 else "Float64"

    @property
    def means(self) -> dict[str, float]:
        """What is subtracted from each column."""
        return {name: cast(_Scale, e).mean for name, e in self._fitted().encoders.items()}

    @property
    def scales(self) -> dict[str, float]:
        """What each column is divided by."""
        return {name: cast(_Scale, e).scale for name, e in self._fitted().encoders.items()}

    def _options(self) -> Json:
        return {"fill": self._fill, "dtype": self._dtype}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        ((name, dtype),) = columns.items()
        _check_numeric(name, dtype)
        return _Moments(name, self)

    def _restore(self, state: Json) -> Encoder:
        mean, scale = state["mean"], state["scale"]
        if not (math.isfinite(mean) and 0 < scale < math.inf):
            raise ValueError("a mean must be finite, and a scale positive")
        return _Scale(float(mean), float(scale), self._fill, self._dtype)


class QuantileBuckets(Feature):
    """The int64 number, from 0, of a value's bucket among `buckets` of equal population.

    Tied values make for fewer buckets. Nulls and NaN get the code after the last bucket. The edges
    are exact up to 524,288 finite values in a column; past that, each is within 0.1% of its rank.

    A column of lists or arrays has one set of edges, over all its items, and keeps its shape.
    """

    _takes_stacks = False

    def __init__(self, *inputs: str | pl.Expr, buckets: int) -> None:
        super().__init__(inputs)
        self._buckets = at_least(2, "buckets", buckets)

    @property
    def edges(self) -> dict[str, list[float]]:
        """For each column, the lowest value of every bucket but the first."""
        return {name: list(cast(_Edges, e).edges) for name, e in self._fitted().encoders.items()}

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs."""
        return {name: len(edges) + 2 for name, edges in self.edges.items()}

    def _options(self) -> Json:
        return {"buckets": self._buckets}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        for name, dtype in columns.items():
            _check_numeric(name, dtype)
        return _Sketch(self._buckets)

    def _restore(self, state: Json) -> Encoder:
        edges = state["edges"]
        if not all(map(math.isfinite, edges)) or edges != sorted(set(edges)):
            raise ValueError("edges must be finite and rising")
        return _Edges(tuple(map(float, edges)))


def _check_numeric(name: str, dtype: pl.DataType) -> None:
    inner = innermost(dtype)
    if not (inner.is_numeric() or inner in (pl.Boolean, pl.Null)):
        raise SchemaError(
            f"column {name!r} ({dtype}) holds neither numbers nor lists of them. Give an "
            "expression that makes some (a cast, .dt.epoch()), or use a Vocabulary for categories."
        )


@dataclass(frozen=True)
class _Scale(Encoder):
    mean: float
    scale: float
    fill: float | None
    dtype: str

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        _check_numeric(name := source.meta.output_name(), dtype)
        result = getattr(pl, self.dtype)
        if dtype.is_nested():
            scale = partial(self._checked, name)
            return map_elements(source, dtype, scale, result, fill_arrays=self.fill is not None)
        # Integers and decimals are below 2**128, and most stop at 2**64.
        wide = dtype in (pl.Int128, pl.UInt128, pl.Decimal)
        largest = 2.0 ** (128 if wide else 64)
        if dtype.is_float() or (largest + abs(self.mean)) / self.scale > _LARGEST[self.dtype]:
            return source.map_batches(partial(self._checked, name), result, is_elementwise=True)
        # polars divides a lone row exactly, but multiplies longer columns by the reciprocal.
        scaled = ((source.cast(pl.Float64) - self.mean) * (1 / self.scale)).cast(result)
        if self.fill is None:
            return scaled
        return pl.when(scaled.is_finite()).then(scaled).otherwise(self.fill)

    def _checked(self, name: str, values: pl.Series) -> pl.Series:
        """The scaled values, with a warning if a finite one overflows."""
        numbers = values.cast(pl.Float64)
        scaled = ((numbers - self.mean) / self.scale).cast(getattr(pl, self.dtype))
        # The cheapest way to see that every value is finite.
        if math.isfinite(scaled.sum()) and (self.fill is None or not scaled.has_nulls()):
            return scaled
        finite = scaled.is_finite()
        if (overflowed := scaled.is_infinite() & numbers.is_finite()).any():
            result = "the largest finite number" if self.fill is None else f"fill={self.fill}"
            warnings.warn(
                f"column {name!r} has values that overflow {self.dtype} once standardised, and "
                f"become {result}. Clip the column, or replace those values with null.",
                stacklevel=2,
            )
            largest = _LARGEST[self.dtype]
            scaled = scaled.clip(-largest, largest).zip_with(overflowed, scaled)
        if self.fill is None:
            return scaled
        return scaled.zip_with(finite, pl.Series([self.fill], dtype=scaled.dtype))

    def state(self) -> Json:
        return {"mean": self.mean, "scale": self.scale}


@dataclass(frozen=True)
class _Edges(Encoder):
    edges: tuple[float, ...]

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        _check_numeric(source.meta.output_name(), dtype)
        if dtype.is_nested():
            return map_elements(source, dtype, self._codes, pl.Int64, fill_arrays=True)
        return source.map_batches(self._codes, pl.Int64, is_elementwise=True)

    def _codes(self, values: pl.Series) -> pl.Series:
        numbers = values.cast(pl.Float64).to_numpy()
        codes = np.searchsorted(self.edges, numbers, side="right")
        codes[np.isnan(numbers)] = len(self.edges) + 1
        return pl.Series(values.name, codes, pl.Int64)

    def state(self) -> Json:
        return {"edges": list(self.edges)}


class _Blocks(ABC):
    """Regroups finite values into blocks of one size, so that chunking changes no bit of a fit."""

    def __init__(self, size: int) -> None:
        self._block = np.empty(size)
        self._filled = 0

    @abstractmethod
    def _add(self, block: Floats) -> None: ...

    def scan(self, values: pl.Series) -> Floats:
        numbers = elements(values).cast(pl.Float64).to_numpy()
        return numbers if (finite := np.isfinite(numbers)).all() else numbers[finite]

    def update(self, numbers: Floats) -> None:
        while len(numbers):
            if self._filled == len(self._block):
                self._add(self._block)
                self._filled = 0
            room = len(self._block) - self._filled
            taken, numbers = numbers[:room], numbers[room:]
            self._block[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)


class _Moments(_Blocks):
    def __init__(self, name: str, feature: Standardize) -> None:
        super().__init__(1 << 14)
        self._name, self._feature = name, feature
        self._count, self._origin, self._mean, self._squares = 0, 0.0, 0.0, 0.0

    def _add(self, block: Floats) -> None:
        """Chan's update, measured from the first value: a constant column then has no variance."""
        if not self._count:
            self._origin = float(block[0])
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = block - self._origin
            mean = float(shifted.mean())
            squares = float(np.square(shifted - mean).sum())
        gap, share = mean - self._mean, len(block) / (self._count + len(block))
        self._squares += squares + gap * gap * self._count * share
        self._mean += gap * share
        self._count += len(block)

    def finish(self) -> Encoder:
        if self._filled:
            self._add(self._block[: self._filled])
        mean, variance = self._origin + self._mean, self._squares / max(self._count, 1)
        if not math.isfinite(variance):
            raise SchemaError(
                f"the variance of column {self._name!r} overflows a float64. Clip the column, or "
                "take its logarithm."
            )
        # A spread that is only rounding error must not be blown up into a signal.
        spread = math.sqrt(variance)
        return self._feature._restore(
            {"mean": mean, "scale": spread if spread > math.ulp(mean) else 1.0}
        )


class _Sketch(_Blocks):
    """Munro and Paterson's summary: sorted samples, halved each time that two of a weight meet.

    Each doubling of the table adds at most 1 / 2**15 to the error in rank, and 128 KiB.
    """

    _EXACT = 1 << 19
    _STRIDE = 1 << 5

    def __init__(self, buckets: int) -> None:
        super().__init__(self._EXACT)
        self._buckets = buckets
        self._samples: dict[int, Floats] = {}  # by the number of values that each stands for
        self._lowest = math.inf

    def _add(self, block: Floats) -> None:
        block.sort()
        self._lowest = min(self._lowest, block[0])
        weight, sample = self._STRIDE, block[self._STRIDE // 2 :: self._STRIDE].copy()
        while weight in self._samples:
            merged = np.sort(np.concatenate([self._samples.pop(weight), sample]))
            weight, sample = 2 * weight, merged[weight.bit_length() % 2 :: 2].copy()
        self._samples[weight] = sample

    def finish(self) -> Encoder:
        parts = {1: self._block[: self._filled], **self._samples}
        values = np.concatenate(list(parts.values()))
        if not len(values):
            return _Edges(())
        order = np.argsort(values)
        values = values[order]
        ranks = np.repeat(list(parts), [len(part) for part in parts.values()])[order].cumsum()
        # The "averaged inverted CDF", which is scikit-learn's rule.
        wanted = np.arange(1, self._buckets) * ranks[-1] / self._buckets
        below, above = (values[np.searchsorted(ranks, wanted, side)] for side in ("left", "right"))
        edges = np.unique(np.where(below == above, below, below / 2 + above / 2)) + 0.0
        return _Edges(tuple(edges[edges > min(self._lowest, values[0])].tolist()))
