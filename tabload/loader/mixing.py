"""`tl.mix`: checking its arguments, and choosing how its sources are read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tabload.batch_source import BatchSource
from tabload.dataset import TableDataset, concat
from tabload.indices import positive
from tabload.loader.adapters import direct_source
from tabload.loader.mixed import Mix, MixSource
from tabload.loader.wrappers import ConcatSource
from tabload.sampling.interleaving import Interleaving, apportion
from tabload.sampling.mixing import Mixture

_MOST_ROWS = 1 << 62


def mix(datasets: Iterable[Any], weights: Iterable[float], *, num_rows: int | None = None) -> Mix:
    """A dataset for `tl.DataLoader` that draws from each of these in proportion, in every batch.

    Each shuffled epoch draws a fresh sample, and repeats a row only once its source is used up.
    `tl.mix([pos, neg], [len(pos), len(neg) / 10])` is every positive and a tenth of the negatives.

    Args:
        datasets: tables, whose schemas unify as in `tl.concat`, or other datasets that are read by
            the batch. Their lengths are taken now.
        weights: each dataset's share of the rows, on any scale. One of 0 is never drawn from.
        num_rows: the rows in an epoch. By default, as many as there can be with no row twice.

    Examples:
        >>> rare, common = tl.from_dict({"y": [1] * 2}), tl.from_dict({"y": [0] * 100})
        >>> loader = tl.DataLoader(tl.mix([rare, common], [1, 3]), batch_size=8, shuffle=True)
        >>> [sorted(batch["y"].tolist()) for batch in loader]
        [[0, 0, 0, 0, 0, 0, 1, 1]]
    """
    is_one = any(hasattr(datasets, name) for name in ("__getbatch__", "__add__"))
    if not isinstance(datasets, list | tuple) and (is_one or not isinstance(datasets, Iterable)):
        raise TypeError("mix needs a list of datasets, as in tl.mix([a, b], [0.9, 0.1])")
    if not (given := list(datasets)):
        raise ValueError("mix needs at least one dataset")
    shares = _checked_weights(weights, len(given))
    total = None if num_rows is None else positive(num_rows, "num_rows")
    sources = [_source(dataset, number) for number, dataset in enumerate(given)]
    tables = all(isinstance(dataset, TableDataset) for dataset in given)
    whole = concat(given)._source if tables else ConcatSource(sources)
    lengths = [len(source) for source in sources]
    for number, (length, share) in enumerate(zip(lengths, shares, strict=True)):
        if share and not length:
            raise ValueError(
                f"datasets[{number}] has no rows to draw, but its weight is {share:g}. Leave it "
                "out, or give it a weight of 0."
            )
    if max(sum(lengths), total or 0) > _MOST_ROWS:
        raise ValueError("a mix holds at most 2**62 rows. Lower num_rows, or use smaller datasets.")
    mixture = Mixture(lengths, Interleaving(apportion(lengths, shares, total)))
    return Mix(given, MixSource(whole, sources, mixture))


def _checked_weights(weights: Any, count: int) -> list[float]:
    try:
        if isinstance(weights, str | bytes | Mapping | set):
            raise TypeError
        shares = [_as_written(weight) for weight in weights]
    except (TypeError, ValueError):
        raise TypeError(
            f"weights must be a list of numbers, one for each dataset, not {weights!r}"
        ) from None
    if len(shares) != count:
        raise ValueError(
            f"mix got {count} datasets and {len(shares)} weights. Give one for each dataset. To "
            "weight single rows, use tl.WeightedBatchSampler."
        )
    if not (all(0 <= share < math.inf for share in shares) and any(shares)):
        raise ValueError(
            f"weights must be finite and not negative, and one must be above 0, not {shares}"
        )
    return shares


def _as_written(weight: Any) -> float:
    """A float32's 0.9 is 0.89999998, which would cost a row."""
    is_single = str(getattr(weight, "dtype", "")).endswith("float32")
    return float(str(np.float32(float(weight)))) if is_single else float(weight)


def _source(dataset: Any, number: int) -> BatchSource:
    if isinstance(dataset, Mix):
        raise TypeError(
            f"datasets[{number}] is itself a mix. List its sources in this one, with their "
            "weights multiplied."
        )
    if (source := direct_source(dataset)) is None or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"datasets[{number}] ({type(dataset).__name__}) cannot be read by the batch. Pass a "
            "table, a TensorDataset, or an object with __len__ and __getbatch__."
        )
    return source
