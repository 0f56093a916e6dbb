"""Features on the real flights, against scikit-learn and plain counting."""

from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler

import tabload as tl
from tabload.features import Features, QuantileBuckets, Standardize, Vocabulary

FLIGHTS = Path(__file__).parents[2] / "data" / "flights"
PAST = pl.col("month") <= 10


def test_what_is_learned_on_the_past_is_applied_to_the_future():
    flights, numbers = tl.scan_parquet(FLIGHTS), ["dep_delay", "air_time", "year"]
    features = Features.fit(
        flights.filter(PAST),
        dense=Standardize(*numbers),
        miles=QuantileBuckets("distance", buckets=8),
        plane=Vocabulary("tailnum", min_count=5),
    )
    got = flights.filter(~PAST).select(features.exprs())[:]

    frame = pl.read_parquet(FLIGHTS)
    train, test = frame.filter(PAST), frame.filter(~PAST)
    scaled = StandardScaler().fit(train[numbers].to_numpy()).transform(test[numbers].to_numpy())
    np.testing.assert_allclose(np.stack([got[name] for name in numbers], 1), scaled, atol=1e-5)
    bins = KBinsDiscretizer(
        8, encode="ordinal", quantile_method="averaged_inverted_cdf", subsample=None
    ).fit(train[["distance"]].to_numpy())
    assert got["distance"].tolist() == bins.transform(test[["distance"]].to_numpy())[:, 0].tolist()
    counts = Counter(train["tailnum"].drop_nulls())
    kept = sorted((name for name in counts if counts[name] >= 5), key=lambda n: (-counts[n], n))
    codes = {None: 1} | {name: code for code, name in enumerate(kept, 3)}
    assert got["tailnum"].tolist() == [codes.get(name, 2) for name in test["tailnum"]]
    assert {1, 2} < set(got["tailnum"].tolist())


def test_slips_are_told_their_remedy():
    features = Features.fit(tl.scan_parquet(FLIGHTS).head(9), dense=Standardize("distance"))
    with pytest.raises(KeyError, match=r"'distance'.*\['dense'\]"):
        features["distance"]
    with pytest.raises(ValueError, match="0 is the mean"):
        Standardize("distance", fill="mean")
