"""Features of numbers: standardising, and buckets of equal population."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
import polars as pl

from tabload.errors import SchemaError
from tabload.features.elements import map_elements
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.feature import Feature, Inputs, at_least
from tabload.features.inverse import Decoder, Numbers
from tabload.features.summaries import Moments, Sketch
from tabload.plan.tensors import innermost

_LARGEST = {"Float32": float(np.finfo(np.float32).max), "Float64": float(np.finfo(np.float64).max)}


class Standardize(Feature):
    """Scale each column to `(x - mean) / std`, as scikit-learn's `StandardScaler` does.

    Nulls, NaN and infinities take no part in the fit. A constant column is only centred, and one
    without values is left as it is. A finite value whose result overflows `dtype` becomes the
    largest finite number, or `fill`, with a warning.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. A column of lists or
            arrays has one mean and scale, over all its items, and keeps its shape.
        fill: The result for a null, NaN or infinity, where 0 is the mean. By default they pass
            through.
        dtype: The result's type, `pl.Float32` or `pl.Float64`. The arithmetic is in float64.

    Examples:
        >>> frame = pl.DataFrame({"x": [1, 5, None]})
        >>> features = tl.features.Features.fit(frame, f=tl.features.Standardize("x", fill=0))
        >>> frame.select(features.exprs())["x"].to_list()
        [-1.0, 1.0, 0.0]
    """

    _takes_stacks = False

    def __init__(
        self,
        *inputs: Inputs,
        fill: float | None = None,
        dtype: type[pl.Float32 | pl.Float64] | pl.Float32 | pl.Float64 = pl.Float32,
    ) -> None:
        super().__init__(inputs)
        if dtype not in (pl.Float32, pl.Float64):
            raise ValueError(f"dtype must be pl.Float32 or pl.Float64, not {dtype!r}.")
        self._fill = checked_fill(fill, "mean")
        self._dtype = "Float32" if dtype == pl.Float32 else "Float64"

    @property
    def means(self) -> dict[str, float]:
        """For each column, what is subtracted from it.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> tl.features.Features.fit(frame, f=tl.features.Standardize("x"))["f"].means
            {'x': 3.0}
        """
        return {name: encoder.mean for name, encoder in self._encoders(_Scale).items()}

    @property
    def scales(self) -> dict[str, float]:
        """For each column, what it is divided by.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 5]})
            >>> tl.features.Features.fit(frame, f=tl.features.Standardize("x"))["f"].scales
            {'x': 2.0}
        """
        return {name: encoder.scale for name, encoder in self._encoders(_Scale).items()}

    def _options(self) -> Json:
        return {"fill": self._fill, "dtype": self._dtype}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        ((name, dtype),) = columns.items()
        check_numeric(name, dtype)
        return Moments(partial(self._conclude, name))

    def _conclude(self, name: str, moments: Moments) -> Encoder:
        mean, variance = moments.mean_and_variance()
        if not math.isfinite(variance):
            raise SchemaError(
                f"the variance of column {name!r} overflows a float64. Clip the column, or take "
                "its logarithm."
            )
        # A spread that is only rounding error must not be blown up into a signal.
        spread = math.sqrt(variance)
        return self._restore({"mean": mean, "scale": spread if spread > math.ulp(mean) else 1.0})

    def _decoder(self, name: str) -> Decoder:
        encoder = self._encoders(_Scale)[name]
        return Numbers(lambda scaled: scaled * encoder.scale + encoder.mean)

    def _restore(self, state: Json) -> Encoder:
        mean, scale = state["mean"], state["scale"]
        if not (math.isfinite(mean) and 0 < scale < math.inf):
            raise ValueError("a mean must be finite, and a scale positive")
        return _Scale(float(mean), float(scale), self._fill, self._dtype)


class QuantileBuckets(Feature):
    """Give each number the int64 code, from 0, of its bucket among some of equal population.

    Nulls and NaN get the code after the last bucket. The codes agree with scikit-learn's ordinal
    `KBinsDiscretizer`, except that a maximum frequent enough to be an edge keeps its own bucket.
    The edges are exact up to 524,288 finite values in a column, and past that each is within 0.1%
    of its rank.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. A column of lists or
            arrays has one set of edges, over all its items, and keeps its shape.
        buckets: How many to make. Tied values make for fewer, and the fit warns if a column is
            left with only one.

    Examples:
        >>> frame = pl.DataFrame({"x": [1, 2, 30, 400, None]})
        >>> halves = tl.features.QuantileBuckets("x", buckets=2)
        >>> frame.select(tl.features.Features.fit(frame, f=halves).exprs())["x"].to_list()
        [0, 0, 1, 1, 2]
    """

    _takes_stacks = False

    def __init__(self, *inputs: Inputs, buckets: int) -> None:
        super().__init__(inputs)
        self._buckets = at_least(2, "buckets", buckets)

    @property
    def edges(self) -> dict[str, list[float]]:
        """For each column, the lowest value of every bucket but the first.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 2, 30, 400]})
            >>> halves = tl.features.QuantileBuckets("x", buckets=2)
            >>> tl.features.Features.fit(frame, f=halves)["f"].edges
            {'x': [16.0]}
        """
        return {name: list(encoder.edges) for name, encoder in self._encoders(_Edges).items()}

    @property
    def cardinalities(self) -> dict[str, int]:
        """For each column, the rows that its embedding needs: one a bucket, and one for null.

        Examples:
            >>> frame = pl.DataFrame({"x": [1, 2, 30, 400]})
            >>> halves = tl.features.QuantileBuckets("x", buckets=2)
            >>> tl.features.Features.fit(frame, f=halves)["f"].cardinalities
            {'x': 3}
        """
        return {name: len(edges) + 2 for name, edges in self.edges.items()}

    def _options(self) -> Json:
        return {"buckets": self._buckets}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        for name, dtype in columns.items():
            check_numeric(name, dtype)
        return Sketch(lambda sketch: _Edges(tuple(sketch.edges(self._buckets).tolist())))

    def _warnings(self) -> list[str]:
        return [
            f"column {name!r} has only one bucket, so all its numbers get the same code: too few "
            f"of them are above its minimum for buckets={self._buckets}. Raise buckets, or give "
            "the minimum a code of its own by making it null, as "
            f"pl.col({name!r}).replace(0, None) does for zeros. If it is constant, leave it out."
            for name, edges in self.edges.items()
            if not edges
        ]

    def _decoder(self, name: str) -> Decoder:
        raise TypeError(
            "QuantileBuckets has no inverse, since a bucket stands for a range of values. Its "
            ".edges say where each begins. QuantileNormal can be inverted."
        )

    def _restore(self, state: Json) -> Encoder:
        edges = state["edges"]
        if not all(map(math.isfinite, edges)) or edges != sorted(set(edges)):
            raise ValueError("edges must be finite and rising")
        return _Edges(tuple(map(float, edges)))


def checked_fill(fill: float | None, zero: str) -> float | None:
    """`zero` is what a result of 0 stands for."""
    if fill is not None and not (isinstance(fill, Real) and math.isfinite(fill)):
        raise ValueError(f"fill must be a finite number (0 is the {zero}) or None, not {fill!r}.")
    return None if fill is None else float(fill)


def check_numeric(name: str, dtype: pl.DataType) -> None:
    inner = innermost(dtype)
    if not (inner.is_numeric() or inner in (pl.Boolean, pl.Null)):
        raise SchemaError(
            f"column {name!r} ({dtype}) holds neither numbers nor lists of them. Give an "
            "expression that makes some (a cast, .dt.epoch()), or use a Vocabulary for categories."
        )


# Pickled features name these two classes, so they stay in this module.
@dataclass(frozen=True)
class _Scale(Encoder):
    mean: float
    scale: float
    fill: float | None
    dtype: str

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        check_numeric(name := source.meta.output_name(), dtype)
        result = getattr(pl, self.dtype)
        # Integers and decimals are below 2**128, and most stop at 2**64.
        wide = dtype in (pl.Int128, pl.UInt128, pl.Decimal)
        largest = 2.0 ** (128 if wide else 64)
        may_overflow = (largest + abs(self.mean)) / self.scale > _LARGEST[self.dtype]
        if dtype.is_nested() or dtype.is_float() or may_overflow:
            scale = partial(self._checked, name)
            return map_elements(source, dtype, scale, result, fill_arrays=self.fill is not None)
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
        check_numeric(source.meta.output_name(), dtype)
        return map_elements(source, dtype, self._codes, pl.Int64, fill_arrays=True)

    def _codes(self, values: pl.Series) -> pl.Series:
        numbers = values.cast(pl.Float64).to_numpy()
        codes = np.searchsorted(self.edges, numbers, side="right")
        codes[np.isnan(numbers)] = len(self.edges) + 1
        return pl.Series(codes, dtype=pl.Int64)

    def state(self) -> Json:
        return {"edges": list(self.edges)}
