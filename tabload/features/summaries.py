"""Moments and quantiles of a column, in memory that does not grow with its rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tabload.features.elements import elements
from tabload.features.encoder import Encoder

Floats = NDArray[np.float64]


class _Blocks(ABC):
    """A learner that regroups finite values into blocks, so that chunking changes no bit of a fit.

    `conclude` makes the encoder from the finished summary.
    """

    _SIZE: int

    def __init__(self, conclude: Callable[[Self], Encoder]) -> None:
        self._conclude: Callable[[Any], Encoder] = conclude
        self._block = np.empty(self._SIZE)
        self._filled = 0
        self.seen = 0  # with those that are null or not finite

    @abstractmethod
    def _add(self, block: Floats) -> None: ...

    def scan(self, values: pl.Series) -> tuple[Floats, int]:
        numbers = elements(values).cast(pl.Float64).to_numpy()
        return numbers if (finite := np.isfinite(numbers)).all() else numbers[finite], len(numbers)

    def update(self, scanned: tuple[Floats, int]) -> None:
        numbers, seen = scanned
        self.seen += seen
        while len(numbers):
            if self._filled == len(self._block):
                self._add(self._block)
                self._filled = 0
            room = len(self._block) - self._filled
            taken, numbers = numbers[:room], numbers[room:]
            self._block[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)

    def finish(self) -> Encoder:
        return self._conclude(self)


class Moments(_Blocks):
    _SIZE = 1 << 14
    _count, _origin, _mean, _squares = 0, 0.0, 0.0, 0.0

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

    def mean_and_variance(self) -> tuple[float, float]:
        if self._filled:
            self._add(self._block[: self._filled])
            self._filled = 0
        return self._origin + self._mean, self._squares / max(self._count, 1)


class Sketch(_Blocks):
    """Munro and Paterson's summary: sorted samples, halved each time that two of a weight meet.

    One block is exact. Each doubling after that adds at most 1 / 2**15 to the error in rank, and
    128 KiB.
    """

    _SIZE = 1 << 19
    _STRIDE = 1 << 5

    def __init__(self, conclude: Callable[[Self], Encoder]) -> None:
        super().__init__(conclude)
        self._samples: dict[int, Floats] = {}  # by the number of values that each stands for
        self._lowest, self._highest = math.inf, -math.inf

    def _add(self, block: Floats) -> None:
        block.sort()
        self._lowest, self._highest = min(self._lowest, block[0]), max(self._highest, block[-1])
        weight, sample = self._STRIDE, block[self._STRIDE // 2 :: self._STRIDE].copy()
        while weight in self._samples:
            merged = np.sort(np.concatenate([self._samples.pop(weight), sample]))
            weight, sample = 2 * weight, merged[weight.bit_length() % 2 :: 2].copy()
        self._samples[weight] = sample

    def edges(self, buckets: int) -> Floats:
        """The lowest value of every bucket but the first, without repeats."""
        values, ranks = self._ranked()
        if not len(values):
            return values
        # The "averaged inverted CDF", which is the rule of scikit-learn's KBinsDiscretizer.
        wanted = np.arange(1, buckets) * ranks[-1] / buckets
        below, above = (values[np.searchsorted(ranks, wanted, side)] for side in ("left", "right"))
        edges: Floats = np.unique(np.where(below == above, below, below / 2 + above / 2)) + 0.0
        return edges[edges > min(self._lowest, values[0])]

    def quantiles(self, count: int) -> Floats:
        """At evenly spaced ranks, from the exact minimum to the exact maximum."""
        values, ranks = self._ranked()
        if not len(values):
            return values
        levels = np.linspace(0, 1, count)
        if not self._samples:
            # Through percentages, as scikit-learn goes: rounding decides where a run of ties ends.
            with np.errstate(over="ignore", invalid="ignore"):
                return np.percentile(values, levels * 100)
        found: Floats = values[np.searchsorted(ranks, levels * (ranks[-1] - 1), "right")]
        found[0], found[-1] = min(self._lowest, values[0]), max(self._highest, values[-1])
        return found

    def _ranked(self) -> tuple[Floats, NDArray[np.int64]]:
        """The values that are kept, in order, and how many of the column's each brings it to."""
        parts = {1: self._block[: self._filled], **self._samples}
        values = np.concatenate(list(parts.values()))
        order = np.argsort(values)
        weights = np.repeat(list(parts), [len(part) for part in parts.values()])
        return values[order], weights[order].cumsum()
