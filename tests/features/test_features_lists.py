"""Numeric features of lists give what they give for a plain column of the items."""

import polars as pl
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import without_nan

import tabload as tl
from tabload.errors import SchemaError
from tabload.features import Features, QuantileBuckets, QuantileNormal, Standardize

ITEMS = st.none() | st.integers(-9, 9)
PAIRS = st.none() | st.lists(ITEMS, min_size=2, max_size=2)
LISTS = st.none() | st.lists(ITEMS, max_size=3)
SHAPES = [
    (pl.List(pl.Int16), LISTS),
    (pl.List(pl.Float32), st.none() | st.lists(ITEMS | st.just(float("nan")), max_size=3)),
    (pl.Array(pl.Float64, 2), PAIRS),
    (pl.List(pl.Array(pl.Int64, 2)), st.none() | st.lists(PAIRS, max_size=2)),
    (pl.List(pl.List(pl.Decimal(9, 2))), st.none() | st.lists(LISTS, max_size=2)),
]
FEATURES = [
    Standardize("x"),
    Standardize("x", fill=7),
    QuantileBuckets("x", buckets=3),
    QuantileNormal("x", fill=7),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*only one bucket")


def fit(frame, feature):
    return Features.fit(frame, f=feature)["f"]


def mapped(function, value, dtype, fill_arrays=False):
    if not dtype.is_nested():
        return function(value)
    if value is None and fill_arrays and dtype == pl.Array:
        value = [None] * dtype.size
    return value and [mapped(function, item, dtype.inner, fill_arrays) for item in value]


@pytest.mark.parametrize(("dtype", "rows"), SHAPES, ids=range(len(SHAPES)))
@examples(12)
@given(data=st.data())
def test_lists_are_fitted_and_encoded_as_their_items(dtype, rows, data):
    lists, items = data.draw(st.lists(rows, max_size=5)), []
    mapped(items.append, lists, pl.List(dtype))
    # Sliced, and in two chunks.
    parts = [pl.Series("x", part[:1] + part, dtype)[1:] for part in (lists[:2], lists[2:])]
    frame = pl.concat(parts, rechunk=False).to_frame()
    flat = pl.DataFrame({"x": pl.Series([None, *items], dtype=pl.Float64)})
    for feature in FEATURES:
        codes = flat.select(fit(flat[1:], feature).exprs())["x"]
        code = dict(zip(map(str, [None, *items]), codes, strict=True))
        fills = feature is not FEATURES[0]
        expected = mapped(lambda item, code=code: code[str(item)], lists, pl.List(dtype), fills)
        got = frame.select(fit(frame, feature).exprs())["x"]
        assert without_nan(got.to_list()) == without_nan(expected)
        assert got.dtype.base_type() == dtype.base_type()


def test_lists_are_saved_cached_and_keyed_by_their_fit(tmp_path):
    table = tl.from_polars(pl.DataFrame({"^x$": [[1.0, None], None, [3.0]]}))

    def cached(features):
        exprs = {name: feature.exprs()[0] for name, feature in features.items()}
        return table.select(**exprs).cache(tmp_path / "cache", version="1")

    declared = {"s": Standardize("^x$", fill=0), "q": QuantileBuckets("^x$", buckets=2)}
    features = Features.fit(table, **declared)
    features.save(tmp_path / "f.json")
    loaded = cached(Features.load(tmp_path / "f.json"))
    assert loaded[:]["s"].tolist() == [[-1, 0], [], [1]]
    assert loaded[:]["q"].tolist() == [[0, 2], [], [1]]
    assert loaded.cache_path == cached(features).cache_path
    assert cached(Features.fit(table.head(1), **declared))[:]["s"].tolist() == [[0, 0], [], [2]]


@pytest.mark.parametrize("source", [pl.col("x"), pl.col("x") * 3])
def test_a_request_is_encoded_as_in_training(source):
    lists = [[0.0, 0.7], [0.7, 0.7, 2.0]]
    train = pl.DataFrame({"x": lists}, {"x": pl.List(pl.Float32)})
    exprs = fit(train, QuantileBuckets(source, buckets=2)).exprs()
    for request, expected in [
        (lists, [[0, 1], [1, 1, 1]]),
        ([[-1e300, 1]], [[0, 1]]),
        ([None], [None]),
        ([[]], [[]]),
        ([[None]], [[2]]),
    ]:
        assert pl.DataFrame({"x": request}, strict=False).select(exprs)["x"].to_list() == expected


def test_what_does_not_suit_is_named():
    frame = pl.DataFrame({"a": [[0.0, 0.5]], "b": 1.0, "text": [["x"]]})
    with pytest.raises(SchemaError, match=r"'text' \(List\(String\)\)"):
        fit(frame, Standardize("text"))
    with pytest.raises(SchemaError, match=r"'s' is a stack.*\['b'\]"):
        fit(tl.from_polars(frame).select(s=tl.stack("b")), Standardize("s"))
    with pytest.warns(UserWarning, match="'a' has values that overflow"):
        pl.DataFrame({"a": [[1e300]]}).select(fit(frame, Standardize("a")).exprs())
