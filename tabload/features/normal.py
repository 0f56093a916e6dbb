"""Map numbers to a normal distribution by their rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import torch

from tabload.errors import SchemaError
from tabload.features.elements import map_elements
from tabload.features.encoder import Encoder, Json, Learner
from tabload.features.feature import Feature, Inputs
from tabload.features.inverse import Decoder, Numbers, with_nulls_of
from tabload.features.numeric import check_numeric, checked_fill
from tabload.features.summaries import Floats, Sketch

# These three are scikit-learn's.
_QUANTILES = 1000
_NEAR = 1e-7  # a value this near to the minimum or maximum counts as it
_LIMIT = 5.199337582605575  # the score of a rank that near to 1
_SERIAL_VALUES = 1 << 15  # for more, torch would start threads from each thread that reads


class QuantileNormal(Feature):
    """Replace each number by the normal score of its rank, which tames skew and outliers.

    The result is float32, and agrees with scikit-learn's
    `QuantileTransformer(output_distribution="normal", subsample=None)` on float64. The training
    minimum and all below it give -5.2, and the maximum and all above it 5.2, infinities included.
    Other tied values get the middle of their ranks. Nulls, NaN and infinities take no part in the
    fit, and a column with nothing else gives NaN.

    It keeps 1,000 quantiles for each column. They are exact up to 524,288 finite values, and past
    that each is within 0.1% of its rank.

    Args:
        *inputs: Column names, selectors or expressions, or lists of them. A column of lists or
            arrays has one distribution, over all its items, and keeps its shape.
        fill: The result for a null or NaN, where 0 is the median. By default they pass through.

    Examples:
        >>> frame = pl.DataFrame({"income": [1, 2, 3, 40, 5000, None]})
        >>> feature = tl.features.QuantileNormal("income", fill=0)
        >>> features = tl.features.Features.fit(frame, f=feature)
        >>> [round(x, 1) for x in frame.select(features.exprs())["income"]]
        [-5.2, -0.7, -0.2, 0.3, 5.2, 0.0]
    """

    _takes_stacks = False

    def __init__(self, *inputs: Inputs, fill: float | None = None) -> None:
        super().__init__(inputs)
        self._fill = checked_fill(fill, "median")

    @property
    def quantiles(self) -> dict[str, list[float]]:
        """For each column, its values at evenly spaced ranks, from the minimum to the maximum.

        Examples:
            >>> frame = pl.DataFrame({"x": [10, 1, 2]})
            >>> tl.features.Features.fit(frame, f=tl.features.QuantileNormal("x"))["f"].quantiles
            {'x': [1.0, 2.0, 10.0]}
        """
        return {name: e.quantiles.tolist() for name, e in self._encoders(_Scores).items()}

    def _options(self) -> Json:
        return {"fill": self._fill}

    def _learner(self, columns: Mapping[str, pl.DataType]) -> Learner:
        ((name, dtype),) = columns.items()
        check_numeric(name, dtype)
        return Sketch(partial(self._conclude, name))

    def _conclude(self, name: str, sketch: Sketch) -> Encoder:
        # scikit-learn counts missing values here too.
        quantiles = sketch.quantiles(min(sketch.seen, _QUANTILES)).tolist()
        if quantiles and not math.isfinite(quantiles[-1] - quantiles[0]):
            raise SchemaError(f"the range of column {name!r} overflows a float64. Clip the column.")
        return self._restore({"quantiles": quantiles})

    def _decoder(self, name: str) -> Decoder:
        return Numbers(self._encoders(_Scores)[name].undo)

    def _restore(self, state: Json) -> Encoder:
        quantiles = state["quantiles"]
        if not all(map(math.isfinite, quantiles)) or quantiles != sorted(quantiles):
            raise ValueError("quantiles must be finite and in order")
        return _Scores(np.array(quantiles, np.float64) + 0.0, self._fill)


@dataclass(frozen=True, eq=False)
class _Scores(Encoder):
    quantiles: Floats
    fill: float | None

    def expr(self, source: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        check_numeric(source.meta.output_name(), dtype)
        fills = self.fill is not None
        return map_elements(source, dtype, self._encode, pl.Float32, fill_arrays=fills)

    def state(self) -> Json:
        return {"quantiles": self.quantiles.tolist()}

    def undo(self, scores: Floats) -> Floats:
        if not len(self.quantiles):
            return np.full(len(scores), np.nan)
        ranks = _through_torch(torch.special.ndtr, scores)
        # The limit as a float32 is a little short of it, and must still give the very ends.
        at_limit = np.abs(scores) >= float(np.float32(_LIMIT))
        ranks[at_limit] = scores[at_limit] > 0
        numbers = np.interp(ranks, np.linspace(0, 1, len(self.quantiles)), self.quantiles)
        return np.where(np.isnan(scores), np.nan, numbers)

    def _encode(self, values: pl.Series) -> pl.Series:
        ranks = self._ranks(values.cast(pl.Float64).to_numpy())
        scores = _through_torch(torch.special.ndtri, ranks).clip(-_LIMIT, _LIMIT)
        if self.fill is None:
            return with_nulls_of(values, scores).cast(pl.Float32)
        scores[np.isnan(scores)] = self.fill
        return pl.Series(scores).cast(pl.Float32)

    def _ranks(self, numbers: Floats) -> Floats:
        """From 0 to 1, or NaN."""
        quantiles, levels = self.quantiles, np.linspace(0, 1, len(self.quantiles))
        if not len(quantiles):
            return np.full(len(numbers), np.nan)
        ranks: Floats = np.interp(numbers, quantiles, levels)
        if (quantiles[1:] == quantiles[:-1]).any():  # that gave the last rank of a run of ties
            ranks = (ranks + np.interp(-numbers, -quantiles[::-1], levels[::-1])) / 2
        ranks[numbers + _NEAR > quantiles[-1]] = 1
        ranks[numbers - _NEAR < quantiles[0]] = 0
        ranks[np.isnan(numbers)] = np.nan
        return ranks


def _through_torch(function: Callable[..., object], numbers: Floats) -> Floats:
    """NumPy lacks the normal distribution's functions."""
    result = numbers.copy()
    for part in torch.split(torch.from_numpy(result), _SERIAL_VALUES):
        function(part, out=part)
    return result
