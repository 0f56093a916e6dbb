from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabload.errors import SchemaError
from tabload.features import Features, HashBuckets, Vocabulary


def fit(frame, feature):
    return Features.fit(frame, f=feature)["f"]


def codes(feature, values, dtype=None):
    frame = pl.Series("x", values, dtype).to_frame()
    return frame.select(feature.exprs("x"))["x"].to_list()


def by_hand(train, test, min_count=1, max_size=None):
    counts = Counter(value for value in train if value is not None)
    kept = sorted((v for v in counts if counts[v] >= min_count), key=lambda v: (-counts[v], v))
    table = {None: 1} | {value: code for code, value in enumerate(kept[:max_size], 3)}
    return [table.get(value, 2) for value in test]


KINDS = [
    (st.text("abé", max_size=2) | st.text(), [pl.String, pl.Categorical]),
    (st.integers(0, 9), [pl.Int8, pl.UInt16, pl.Int64, pl.UInt64, pl.Int128]),
    (st.integers(2**64 - 9, 2**64 - 1), [pl.UInt64, pl.Int128]),
    (st.integers(-(2**63), 2**63 - 1), [pl.Int64]),
]


@given(st.data(), st.sampled_from(KINDS), st.integers(1, 3), st.none() | st.integers(1, 5))
def test_codes_follow_count_then_value(data, kind, min_count, max_size):
    values, dtypes = st.lists(st.none() | kind[0], max_size=30), st.sampled_from(kind[1])
    train, test = data.draw(values), data.draw(values)
    frame = pl.Series("a", train, data.draw(dtypes)).to_frame()
    feature = fit(frame, Vocabulary("a", min_count=min_count, max_size=max_size))
    expected = by_hand(train, train + test, min_count, max_size)
    assert codes(feature, train + test, data.draw(dtypes)) == expected
    assert feature.cardinalities == {"a": max([2, *expected]) + 1}


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_many_values_over_several_merges(dtype):
    values = pl.Series("a", np.random.default_rng(0).zipf(1.3, 600_000) << 20).cast(dtype)
    feature = fit(values.to_frame(), Vocabulary("a", min_count=2))
    assert codes(feature, values) == by_hand(values.to_list(), values.to_list(), min_count=2)


def test_a_list_shares_codes_with_its_target():
    frame = pl.DataFrame(
        {
            "seen": pl.Series([[9], [7, 5], [], None, [None, 7]], dtype=pl.List(pl.Int32))[1:],
            "next": pl.Series([2**64 - 1, 7, None, 5], dtype=pl.UInt64),
            "pair": pl.Series([[7, -1], None, [7, 5], [None, 7]], dtype=pl.Array(pl.Int8, 2)),
        }
    )
    feature = fit(frame, Vocabulary(pl.all(), shared=True))
    got = frame.select(feature.exprs())
    assert got.dtypes == [pl.List(pl.Int64), pl.Int64, pl.Array(pl.Int64, 2)]
    assert got.to_dict(as_series=False) == {
        "seen": [[3, 4], [], None, [1, 3]],
        "next": [6, 3, 1, 4],
        "pair": [[3, 5], None, [3, 4], [1, 3]],
    }
    assert feature.values["next"].to_list() == [7, 5, -1, 2**64 - 1]
    assert feature.cardinalities == {"seen": 7, "next": 7, "pair": 7}
    assert frame.clear().select(feature.exprs()).schema == got.schema


def test_null_lists_that_hide_values():
    lists = pl.DataFrame({"a": [[1], [2, 2], [3]]}).select(
        pl.when(pl.int_range(3) != 1).then("a").alias("a")
    )
    assert lists.select(fit(lists, Vocabulary("a")).exprs())["a"].to_list() == [[3], None, [4]]


def test_values_count_and_not_their_representation():
    frame = pl.DataFrame({"a": pl.Series(["b", "a"], dtype=pl.Enum(["b", "z", "a"])), "n": [-1, 0]})
    assert codes(fit(frame, Vocabulary("a")), ["a", "b", "z"]) == [3, 4, 2]
    numbers = fit(frame, Vocabulary("n"))
    assert codes(numbers, [2**64 - 1, 0], pl.UInt64) == [2, 4]
    assert codes(numbers, [0, 0]) == [4, 4]
    assert codes(numbers, [None]) == [1]


def test_one_expression_serves_frames_of_different_types():
    exprs = fit(pl.DataFrame({"a": [5]}), Vocabulary("a")).exprs()
    for values in (pl.Series([5], dtype=pl.Int8), [5], [[5]]):
        assert pl.DataFrame({"a": values}).select(exprs).to_numpy().ravel()[0] == 3


def test_mismatched_types_are_errors():
    frame = pl.DataFrame({"a": ["1"], "n": [1], "x": [1.0]})
    with pytest.raises(SchemaError, match="mix strings and integers"):
        fit(frame, Vocabulary("a", "n", shared=True))
    with pytest.raises(SchemaError, match=r"'x' \(Float64\)"):
        fit(frame, Vocabulary("x"))
    with pytest.raises(SchemaError, match="is Int64, but its vocabulary holds strings"):
        codes(fit(frame, Vocabulary("a")), [1])
    with pytest.raises(SchemaError, match="neither strings nor integers"):
        codes(HashBuckets("x", cardinality=9), [1.0])


def test_hash_buckets_never_change():
    feature = HashBuckets("x", cardinality=1000)
    for dtype in (pl.String, pl.Categorical, pl.Enum(["été", "a", ""])):
        assert codes(feature, ["", "a", "été", None], dtype) == [572, 74, 757, 1]
    for dtype in (pl.Int8, pl.UInt32, pl.Int64, pl.UInt64):
        assert codes(feature, [[0, 1], [100, None]], pl.List(dtype)) == [[572, 260], [896, 1]]
    assert codes(HashBuckets("x", cardinality=1000, seed=1), [0, -1]) == [140, 565]


def test_hash_buckets_fill_their_range_evenly():
    counts = np.bincount(codes(HashBuckets("x", cardinality=12), range(0, 1_000_000, 100)))
    assert counts[:2].tolist() == [0, 0]
    np.testing.assert_allclose(counts[2:], np.full(10, 1000), atol=120)
