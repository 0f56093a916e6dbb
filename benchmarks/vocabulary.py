"""Fit and apply a vocabulary, against the same work written directly in polars.

Usage: python benchmarks/vocabulary.py [--rows N] [--values N] [--repeats N]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import polars as pl

import tabload as tl
from tabload.features import Features, Vocabulary

TARGET = 1.5


def race(title: str, ways: dict[str, Callable[[], pl.Series]], repeats: int) -> pl.Series:
    """Time the ways in turn, check that they agree, and compare tabload with the best other."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    answer = None
    for _ in range(repeats):
        for name, way in ways.items():
            start = time.perf_counter()
            result = way()
            times[name].append(time.perf_counter() - start)
            answer = result if answer is None else answer
            assert result.equals(answer), f"{name} disagrees"
    medians = {name: statistics.median(spent) for name, spent in times.items()}
    ratio = medians["tabload"] / min(t for name, t in medians.items() if name != "tabload")
    print(f"{title}: {ratio:.2f}x the best of polars (target: at most {TARGET}x)")
    for name, spent in times.items():
        print(f"  {name:<22}{medians[name]:6.2f} s  ({min(spent):.2f} to {max(spent):.2f})")
    assert answer is not None
    return answer


def measure(frame: pl.DataFrame, repeats: int) -> None:
    dataset, fitted = tl.from_polars(frame), []
    counted = frame.lazy().group_by("key").len().sort("len", "key", descending=[True, False])

    def fit() -> pl.Series:
        fitted.append(Features.fit(dataset, key=Vocabulary("key")))
        return fitted[-1]["key"].values["key"]

    values = race(
        f"fit, {frame['key'].dtype}",
        {
            "group_by, in memory": lambda: counted.collect(engine="in-memory")["key"],
            "group_by, streaming": lambda: counted.collect(engine="streaming")["key"],
            "tabload": fit,
        },
        repeats,
    )
    codes = pl.int_range(3, len(values) + 3, eager=True)
    table = pl.LazyFrame({"key": values, "code": codes})
    joined = frame.lazy().join(table, on="key", how="left", maintain_order="left")
    joined = joined.select(pl.col("code").fill_null(2))
    replaced = pl.col("key").replace_strict(values, codes, default=2)
    race(
        f"apply, {frame['key'].dtype}",
        {
            "replace_strict": lambda: frame.select(replaced)["key"],
            "join, streaming": lambda: joined.collect(engine="streaming")["code"],
            # A fresh fit each time, so that building its index is counted.
            "tabload": lambda: dataset.select(fitted.pop().exprs()).to_polars()["key"],
        },
        repeats,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--values", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 2**40, options.values)[rng.integers(0, options.values, options.rows)]
    frame = pl.DataFrame({"key": ids})
    measure(frame, options.repeats)
    measure(frame.cast(pl.String), options.repeats)


if __name__ == "__main__":
    main()
