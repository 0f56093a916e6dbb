import numpy as np
import polars as pl
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import QuantileTransformer

import tabload as tl
from tabload.errors import SchemaError
from tabload.features import Features, QuantileNormal

INF, NAN, LIMIT = float("inf"), float("nan"), float(np.float32(5.1993376))


def fit(data, *inputs, **options):
    return Features.fit(data, f=QuantileNormal(*inputs, **options))["f"]


def assert_agrees(train, test):
    ours, test = fit(train, pl.all()), pl.concat([train, test], how="vertical_relaxed")
    theirs = QuantileTransformer(
        n_quantiles=min(len(train), 1000), output_distribution="normal", subsample=None
    ).fit(train.to_numpy())
    scores = test.select(ours.exprs())
    assert set(scores.dtypes) == {pl.Float32}
    np.testing.assert_allclose(scores.to_numpy(), theirs.transform(test.to_numpy()), atol=1e-6)
    guesses = np.linspace(-7, 7, 29)[:, None].repeat(train.width, 1)
    np.testing.assert_allclose(ours.inverse(guesses), theirs.inverse_transform(guesses), atol=1e-9)


@pytest.mark.parametrize("rows", [100, 1000, 20_011])
def test_it_agrees_with_scikit_learn(rows):
    rng = np.random.default_rng(rows)
    train = pl.DataFrame(
        {
            "skewed": rng.lognormal(0, 3, rows),
            "ties": rng.integers(0, 9, rows),
            "sparse": rng.exponential(size=rows) * (rng.random(rows) < 0.1),
            "gaps": pl.Series(rng.normal(size=rows)).scatter([1, 5], None).scatter(7, NAN),
            "times": 1.7e12 + rng.integers(0, 4, rows),
            "constant": 3.0,
        }
    )
    assert_agrees(train, train.select(pl.all() * 3 - 4.5))


@examples(15)
@given(st.integers(-3, 3), st.lists(st.none() | st.integers(-3, 3), max_size=12))
def test_it_agrees_on_a_few_rows(first, rest):
    test = pl.DataFrame({"x": [None, *np.arange(-4, 4.5, 0.5)]})
    assert_agrees(pl.DataFrame({"x": [first, *rest]}, {"x": pl.Float64}), test)


def test_missing_values_pass_through_or_are_filled():
    frame = pl.DataFrame({"*": [1.0, 2.0, None, NAN, INF, -INF], "none": None})
    plain = frame.select(fit(frame, "*").exprs()).to_series().to_list()
    assert str(plain) == str([-LIMIT, LIMIT, None, NAN, LIMIT, -LIMIT])
    filled = fit(frame, "*", "none", fill=0.5)
    assert frame.with_columns(none=1).select(filled.exprs())["none"].to_list() == [0.5] * 6
    assert frame.select(filled.exprs()).to_series().to_list()[2:4] == [0.5, 0.5]


def test_the_ends_decode_exactly_from_float32():
    frame = pl.DataFrame({"x": [-1e12, 0.0, 1e12]})
    feature = fit(frame, "x")
    assert feature.inverse(frame.select(feature.exprs()).to_numpy()).equals(frame)


def test_a_long_column_is_close_whatever_the_chunks(tmp_path):
    rows = 1_200_000
    frame = pl.DataFrame({"x": np.random.default_rng(0).permutation(rows).astype(np.int32)})
    frame.write_parquet(tmp_path / "t.parquet", row_group_size=77_777, compression="uncompressed")
    quantiles = fit(frame, "x").quantiles["x"]
    assert quantiles == fit(tl.scan_parquet(tmp_path), "x").quantiles["x"]
    assert (quantiles[0], quantiles[-1]) == (0, rows - 1)
    np.testing.assert_allclose(np.array(quantiles) / rows, np.linspace(0, 1, 1000), atol=1e-4)


def test_mistakes():
    with pytest.raises(ValueError, match="0 is the median"):
        QuantileNormal("x", fill=NAN)
    with pytest.raises(SchemaError, match=r"'x' \(String\)"):
        fit(pl.DataFrame({"x": ["a"]}), "x")
    with pytest.raises(SchemaError, match="'x' overflows"):
        fit(pl.DataFrame({"x": [-1e308, 1e308]}), "x")
