"""Extending a vocabulary keeps its codes, and appends new values."""

import pickle
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tabload as tl
from tabload.cache.fingerprint.walker import fingerprint
from tabload.errors import SchemaError, StateError
from tabload.features import Features, HashBuckets, Standardize, Vocabulary

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = pl.col("x")


@pytest.fixture(scope="module")
def reload(tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "f.json"

    def save_and_load(features):
        features.save(path)
        return Features.load(path)

    return save_and_load


def frame_of(values, dtype=None):
    return pl.Series("x", values, dtype).to_frame()


def items(feature, name="x"):
    return list(zip(feature.values[name], feature.counts[name], strict=True))


def by_polars(known, seen, min_count=1, max_size=None):
    """`known`, a frame of values and counts, after seeing a Series."""
    today = seen.alias("value").drop_nulls().value_counts(name="today")
    old = known.join(today, on="value", how="left", maintain_order="left")
    old = old.select("value", pl.col("count") + pl.col("today").fill_null(0))
    new = today.join(known, on="value", how="anti").filter(pl.col("today") >= min_count)
    new = new.sort("today", "value", descending=[True, False]).rename({"today": "count"})
    return pl.concat([old, new], how="vertical_relaxed")[:max_size]


TEXT = st.sampled_from(["", "a", "b", "é", "c", "a string too long for a view"])
TEXT_TYPES = [(TEXT, pl.String), (TEXT, pl.Categorical)]
INTEGER_TYPES = [
    (st.integers(-3, 3), pl.Int8),
    (st.integers(0, 5) | st.just(2**40), pl.Int64),
    (st.integers(0, 2) | st.just(2**64 - 1), pl.UInt64),
    (st.sampled_from([0, -1, 2**64 - 1, -(2**100)]), pl.Int128),
]


@given(st.data(), st.booleans(), st.booleans(), st.integers(1, 3), st.none() | st.integers(1, 6))
def test_days_agree_with_polars(reload, data, text, shared, min_count, max_size):
    common = pl.String if text else pl.Int128
    empty = pl.DataFrame(schema={"value": common, "count": pl.Int64})
    known, features = {"x": empty, "list": empty}, None
    for _ in range(3):
        keys, dtype = data.draw(st.sampled_from(TEXT_TYPES if text else INTEGER_TYPES))
        key = st.none() | keys
        rows = data.draw(st.lists(st.tuples(key, st.none() | st.lists(key, max_size=3))))
        schema = {"x": common, "list": pl.List(common)}
        plain = pl.DataFrame(rows, schema, orient="row")
        day = plain.cast({"x": dtype, "list": pl.List(dtype)})
        if features is None:
            limits = {"min_count": min_count, "max_size": max_size}
            features = Features.fit(day, f=Vocabulary("x", "list", shared=shared, **limits))
        else:
            features = (reload(features) if data.draw(st.booleans()) else features).extend(day)
        seen = {"x": plain["x"], "list": plain["list"].explode(empty_as_null=False)}
        coded = day.select(features.exprs())
        for name in known:
            pooled = pl.concat(seen.values()) if shared else seen[name]
            known[name] = by_polars(known[name], pooled, min_count, max_size)
            assert items(features["f"], name) == known[name].rows()
            assert features["f"].cardinalities[name] == len(known[name]) + 3
        codes = {None: 1} | {value: code for code, value in enumerate(known["x"]["value"], 3)}
        assert coded["x"].to_list() == [codes.get(value, 2) for value in plain["x"]]


def test_threads_and_row_groups_do_not_count(tmp_path):
    numbers = pl.Series("x", np.random.default_rng(0).zipf(1.3, 300_000)).cast(pl.String)
    numbers[1000:].to_frame().write_parquet(tmp_path / "t.parquet", row_group_size=20_000)
    first = Features.fit(numbers[:1000].to_frame(), f=Vocabulary("x", min_count=2))
    known = pl.DataFrame({"value": first["f"].values["x"], "count": first["f"].counts["x"]})
    extended = first.extend(tl.scan_parquet(tmp_path))
    assert items(extended["f"]) == by_polars(known, numbers[1000:], 2).rows()


def test_the_original_and_the_other_features_stay(reload):
    train = pl.DataFrame({"x": ["a"], "n": [1], "h": [1]})
    others = {"n": Standardize(pl.col("n") * 2), "h": HashBuckets("h", cardinality=9)}
    features = reload(Features.fit(train, **others, f=Vocabulary("x")))
    extended = features.extend(frame_of(["b", "a"], pl.Enum(["z", "b", "a"])))
    assert list(extended) == ["n", "h", "f"]
    assert (extended["n"].means, extended["h"].cardinalities) == ({"n": 2}, {"h": 9})
    assert items(features["f"]) == [("a", 1)]
    assert items(extended["f"]) == [("a", 2), ("b", 1)]
    assert items(pickle.loads(pickle.dumps(extended))["f"]) == [("a", 2), ("b", 1)]
    assert list(Features.fit(train, **others).extend(frame_of([]))) == ["n", "h"]


@pytest.mark.parametrize("wrap", [lambda frame: frame, tl.from_polars])
def test_no_rows_and_no_types(wrap):
    features = Features.fit(frame_of([None]), f=Vocabulary("x")).extend(wrap(frame_of([7])))
    for nothing in (frame_of([], pl.Int8), frame_of([]), frame_of([None]), frame_of([[]])):
        assert items(features.extend(wrap(nothing))["f"]) == [(7, 1)]


@pytest.mark.parametrize("shared", [False, True])
def test_keys_follow_codes_and_not_counts(shared, reload, tmp_path):
    def keys(features):
        # Plain columns, and a selector that is resolved later, put different things in a plan.
        exprs = [features.exprs(), features["f"].exprs(cs.numeric())]
        entry = tl.from_polars(train).select(exprs[0]).cache(tmp_path).cache_path
        return [entry, *(fingerprint(e, lenient=flag) for e in exprs for flag in (False, True))]

    train = pl.DataFrame({"x": [1, 1, 2, 2], "y": [1, 1, 1, 3]}).cast(pl.Int8)
    features = Features.fit(train, f=Vocabulary("x", "y", min_count=2, shared=shared))
    same = features.extend(pl.DataFrame({"y": [1, 1, 1], "x": [2, 2, 2**40], "other": 0}))
    assert items(same["f"]) != items(features["f"])
    before = keys(features)
    assert keys(same) == keys(reload(same)) == before
    grown = features.extend(pl.DataFrame({"x": [1, 1], "y": [3, 3]}))
    assert set(keys(grown)).isdisjoint(before)
    assert keys(reload(grown)) == keys(grown)


@pytest.mark.parametrize("wrap", [lambda frame: frame, tl.from_polars])
@pytest.mark.parametrize(
    ("source", "train", "later", "expected"),
    [
        (X * 100, frame_of([1]), frame_of([50], pl.Int8), [100, 5000]),  # Int8 would overflow
        (X + 1, frame_of([1], pl.Int8), frame_of([2, 2**40]), [2, 3, 2**40 + 1]),
        (X + 1, frame_of([1]), frame_of([2, 2**63 + 2], pl.UInt64), [2, 3, 2**63 + 3]),
        (X.cast(pl.String), frame_of([1]), frame_of([2.0]), ["1", "2"]),
        (X.drop_nulls(), frame_of(["a"], pl.Enum(["a"])), frame_of(["a", "b"]), ["a", "b"]),
        (X.str.split(" "), frame_of(["a"]), frame_of(["b a"], pl.Categorical), ["a", "b"]),
    ],
)
def test_new_data_is_read_as_it_will_be_encoded(source, train, later, expected, wrap):
    features = Features.fit(train, f=Vocabulary(source)).extend(wrap(later))
    assert features["f"].values["x"].to_list() == expected
    assert 2 not in np.hstack(later.select(features.exprs())["x"].to_list())


@pytest.mark.parametrize("wrap", [lambda frame: frame, tl.from_polars])
def test_loaded_expressions_are_given_again_and_checked(wrap, reload):
    lower = cs.string().str.to_lowercase().name.suffix("!")
    features = reload(Features.fit(pl.DataFrame({"a": ["A"], "b": ["B"]}), f=Vocabulary(lower)))
    later = wrap(pl.DataFrame({"more": ["M"], "b": ["C"], "a": ["a"]}))
    with pytest.raises(StateError, match=r"extend\(dataset, inputs=\{'f'"):
        features.extend(later)
    feature = reload(features.extend(later, inputs={"f": lower}))["f"]
    assert (items(feature, "a!"), items(feature, "b!")) == ([("a", 2)], [("b", 1), ("c", 1)])
    plain = pl.col("a", "b").name.suffix("!")
    with pytest.warns(UserWarning, match="other values than in training"):
        features.extend(later, inputs={"f": [plain]})
    with pytest.warns(UserWarning, match="other values than in training"):
        feature.exprs(plain)


def test_counts_that_a_file_lacks_stay_unknown(reload):
    features = Features.load(FIXTURES / "features-v1" / "features.json")
    assert items(features["words"], "*") == [("é", None), ("a", None)]
    later = pl.DataFrame({"*": ["a", "new"], "^ids$": [[0, 7], [7]], "id": [-1, 7]})
    extended = reload(features.extend(later))
    stored = Features.load(FIXTURES / "features-v1-counts" / "features.json")
    expected = [(0, None), (2**53 + 1, None), (2**64 - 1, None), (7, 3), (-1, 1)]
    assert items(extended["ids"], "id") == items(stored["ids"], "id") == expected
    assert items(extended["words"], "*") == [("é", None), ("a", None)]  # it is full
    assert items(stored["size"], "size") == [("S", 0), ("L", 3), ("XL", 1)]


@pytest.mark.parametrize("wrap", [lambda frame: frame, tl.from_polars])
@pytest.mark.parametrize(
    ("later", "inputs", "error", "message"),
    [
        (frame_of(["1"]), None, SchemaError, "is String, but its vocabulary holds integers"),
        (frame_of([1.5]), None, SchemaError, "neither strings nor integers"),
        (frame_of([2**127], pl.UInt128), None, SchemaError, "'x', no integer type holds"),
        (pl.DataFrame({"y": [1]}), None, SchemaError, "x.*The columns are 'y'"),
        (pl.DataFrame({"y": [1]}), {"f": "y"}, SchemaError, r"fitted on \['x'\].*alias"),
        (frame_of([1]), {"g": X}, ValueError, r"the vocabularies are \['f'\]"),
        (frame_of([1]), X, TypeError, "must be a dict"),
    ],
)
def test_data_that_does_not_suit(later, inputs, error, message, wrap):
    with pytest.raises(error, match=message):
        Features.fit(frame_of([-1]), f=Vocabulary("x")).extend(wrap(later), inputs=inputs)


def test_mistakes():
    with pytest.raises(StateError, match=r"not fitted.*Features\.fit"):
        Features({"f": Vocabulary("x")}).extend(frame_of([1]))
    with pytest.raises(TypeError, match="from_polars"):
        Features.fit(frame_of([1]), f=Vocabulary("x")).extend(frame_of([1]).lazy())
