import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler

import tabload as tl
from tabload.errors import SchemaError
from tabload.features import Features, QuantileBuckets, Standardize

INF, NAN = float("inf"), float("nan")


def fit(frame, feature):
    return Features.fit(frame, f=feature)["f"]


@pytest.mark.parametrize("computed", [False, True])
def test_standardize_agrees_with_scikit_learn(computed):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "far": 1e6 + rng.normal(size=50_000),
            "ints": pl.Series(rng.integers(0, 99, 50_000)).scatter([3, 7], None),
            "flag": rng.random(50_000) < 0.1,
            "constant": 0.1,
        }
    )
    inputs = pl.all().cast(pl.Float64).sqrt() if computed else cs.all()
    feature = fit(frame, Standardize(inputs, dtype=pl.Float64))
    expected = StandardScaler().fit_transform(frame.select(inputs).to_numpy())
    got = frame.reverse()[:, ::-1].select(feature.exprs()).select(frame.columns).reverse()
    np.testing.assert_allclose(got.to_numpy(), expected, atol=1e-7)
    assert feature.scales["constant"] == 1


def test_standardize_leaves_out_what_is_not_finite():
    frame = pl.DataFrame({"a": [1.0, 3.0, None, NAN, -INF], "none": None})
    got = frame.select(fit(frame, Standardize("a", "none")).exprs())
    assert got.schema == {"a": pl.Float32, "none": pl.Float32}
    assert got["a"].equals(pl.Series([-1, 1, None, NAN, -INF], dtype=pl.Float32))
    filled = frame.select(fit(frame, Standardize("a", "none", fill=0)).exprs())
    assert filled.schema == got.schema
    assert filled.to_dict(as_series=False) == {"a": [-1, 1, 0, 0, 0], "none": [0] * 5}


def test_a_column_whose_name_reads_as_a_pattern_is_filled():
    frame = pl.DataFrame({"^x$": [1.0, None, 3.0]})
    got = frame.select(fit(frame, Standardize("^x$", fill=0)).exprs())
    assert got.to_dict(as_series=False) == {"^x$": [-1, 0, 1]}


@pytest.mark.parametrize(("rows", "buckets"), [(10, 3), (1000, 10), (1003, 7), (1 << 19, 16)])
def test_quantile_buckets_agree_with_scikit_learn(rows, buckets):
    rng = np.random.default_rng(rows)
    frame = pl.DataFrame({"a": rng.lognormal(size=rows), "b": rng.integers(0, 5000, rows)})
    feature = fit(frame, QuantileBuckets(pl.all(), buckets=buckets))
    theirs = KBinsDiscretizer(
        buckets, encode="ordinal", quantile_method="averaged_inverted_cdf", subsample=None
    )
    expected = theirs.fit_transform(frame.to_numpy())
    np.testing.assert_array_equal(frame.select(feature.exprs()).to_numpy(), expected)
    np.testing.assert_allclose(feature.edges["a"], theirs.bin_edges_[0][1:-1])


def test_quantile_buckets_of_awkward_columns():
    frame = pl.DataFrame(
        {
            "gaps": [1.0, 2.0, None, NAN, INF, -INF],
            "flag": [0, 0, 0, 0, 1, 1],
            "constant": 7,
            "none": None,
        }
    )
    with pytest.warns(UserWarning, match="'(constant|none)' has only one bucket"):
        feature = fit(frame, QuantileBuckets(pl.all(), buckets=4))
    assert frame.select(feature.exprs()).to_dict(as_series=False) == {
        "gaps": [0, 2, 3, 3, 2, 0],
        "flag": [0, 0, 0, 0, 1, 1],
        "constant": [0] * 6,
        "none": [1] * 6,
    }
    assert feature.cardinalities == {"gaps": 4, "flag": 3, "constant": 2, "none": 2}


def test_a_column_that_collapses_to_one_bucket_warns_with_remedies_that_work():
    frame = pl.DataFrame({"gain": [0] * 18 + [5, 900], "age": range(20)})
    with pytest.warns(UserWarning, match="in 'f', column 'gain' has only one bucket") as caught:
        fit(frame, QuantileBuckets("age", "gain", buckets=4))
    assert [warning.filename for warning in caught] == [__file__]
    assert fit(frame, QuantileBuckets("gain", buckets=20)).edges["gain"]
    assert fit(frame, QuantileBuckets(pl.col("gain").replace(0, None), buckets=4)).edges["gain"]


@pytest.mark.parametrize("shuffled", [False, True])
def test_long_columns_keep_the_error_bound_whatever_the_chunks(shuffled, tmp_path):
    rows = 2_700_000
    values = pl.Series(np.random.default_rng(0).permutation(rows) if shuffled else np.arange(rows))
    frame = values.to_frame("a")
    frame.write_parquet(tmp_path / "t.parquet", row_group_size=77_777, compression="uncompressed")

    def learn(data):
        fitted = Features.fit(data, q=QuantileBuckets("a", buckets=100), s=Standardize("a"))
        return fitted["q"].edges["a"], fitted["s"].means, fitted["s"].scales

    learned = learn(frame)
    assert learned == learn(tl.scan_parquet(tmp_path))
    np.testing.assert_allclose(np.array(learned[0]) / rows, np.arange(1, 100) / 100, atol=2e-4)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
def test_a_lone_row_is_standardised_to_the_same_bits(dtype):
    frame = pl.select(x=pl.int_range(50).pow(2).cast(dtype))
    exprs = fit(frame, Standardize("x", dtype=pl.Float64)).exprs()
    alone = [row.select(exprs).item() for row in frame.iter_slices(1)]
    assert alone == frame.select(exprs)["x"].to_list()


def test_unsuitable_columns_are_named():
    frame = pl.DataFrame({"a": [1.0, 2.0], "text": "x"})
    with pytest.raises(SchemaError, match=r"'text' \(String\)"):
        fit(frame, Standardize("text"))
    with pytest.raises(SchemaError, match=r"'text' \(String\)"):
        frame.select(fit(frame, QuantileBuckets("a", buckets=2)).exprs("text"))
    with pytest.raises(SchemaError, match="'huge' overflows"):
        fit(pl.DataFrame({"huge": [1e300, -1e300]}), Standardize("huge"))


@pytest.mark.parametrize(
    ("options", "value", "expected"),
    [
        ({}, 1e300, np.finfo("f4").max),
        ({"dtype": pl.Float64}, -1e308, np.finfo("f8").min),
        ({"fill": 0}, 1e300, 0),
    ],
)
def test_a_finite_value_never_overflows_in_silence(options, value, expected):
    feature = fit(pl.DataFrame({"x": [0.0, 0.5]}), Standardize("x", **options))
    with pytest.warns(UserWarning, match="'x' has values that overflow"):
        got = pl.DataFrame({"x": [value, NAN, 0.5, INF]}).select(feature.exprs())["x"]
    assert (got[0], got[2], got[3]) == (expected, 1, options.get("fill", INF))
