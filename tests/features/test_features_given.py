"""A vocabulary that is given, with `values=`."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pytest
import torch

import tabload as tl
from tabload.errors import SchemaError, StateError
from tabload.features import Features, Vocabulary

FRAME = pl.DataFrame({"a": ["x", "z", "new", None, "new"], "n": [[1], [9, 1], [4], [None], None]})


def lists(by_column):
    return {name: series.to_list() for name, series in by_column.items()}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("a", make(["z", "y", "x"])) for make in (list, tuple, iter, np.array, pa.array)),
        ("a", np.array(["z", "y", "x"], object)),
        ("a", list(np.array(["z", "y", "x"]))),
        ("a", dict.fromkeys("zyx").keys()),
        ("a", pl.Series("*", ["z", "y", "x"], pl.Categorical)),
        ("a", pl.Series(["z", "y", "x"], dtype=pl.Categorical("own"))),
        ("a", pl.Series(["z", "y", "x"], dtype=pl.Enum(["w", "x", "y", "z"]))),
        ("n", range(9, 0, -4)),
        ("n", [np.uint8(9), 2**64 - 1, 1]),
        ("n", np.array([9, 5, 1], np.uint8)),
        ("n", torch.tensor([9, 5, 1])),
        ("n", {"n": [9, 5, 1]}),
    ],
)
def test_codes_follow_the_given_order_with_or_without_a_fit(name, values):
    expected = {"a": [5, 3, 2, 1, 2], "n": [[5], [3, 5], [2], [1], None]}[name]
    declared = Vocabulary(name, values=values, min_count=2)
    fitted = Features.fit(FRAME, f=declared)["f"]
    for feature in (declared, fitted):
        assert FRAME.select(feature.exprs())[name].to_list() == expected
        assert (feature.columns, feature.cardinalities) == ([name], {name: 6})
    assert lists(fitted.counts) == {name: [1, 0, 1 if name == "a" else 2]}


def test_values_by_column():
    learned = Features.fit(FRAME, f=Vocabulary(pl.all()))["f"]
    declared = Vocabulary(pl.all(), values=learned.values)
    for feature in (declared, Features.fit(FRAME, f=declared)["f"]):
        assert FRAME.select(feature.exprs()).equals(FRAME.select(learned.exprs()))
        with pytest.raises(SchemaError, match="column 'b'"):
            FRAME.select(b="a").select(feature.exprs("b"))


@pytest.mark.parametrize("values", [["q", "p"], {"a": ["q", "p"], "b": ["q", "p"]}])
@pytest.mark.parametrize(("shared", "counts"), [(False, [0, 1]), (True, [1, 1])])
def test_columns_count_apart_unless_shared(values, shared, counts):
    declared = Vocabulary("a", "b", values=values, shared=shared)
    feature = Features.fit(pl.DataFrame({"a": ["p"], "b": ["q"]}), f=declared)["f"]
    assert lists(feature.counts) == {"a": counts, "b": counts[::-1]}


@pytest.mark.parametrize("values", [[], ["z"]])
def test_only_extend_appends_and_another_fit_starts_over(values, tmp_path):
    features = Features.fit(FRAME, f=Vocabulary("a", values=values, min_count=2))
    assert lists(features["f"].values) == {"a": values}
    features.extend(FRAME).save(tmp_path / "f.json")
    for extended in (features.extend(FRAME), Features.load(tmp_path / "f.json")):
        assert lists(extended["f"].values) == {"a": [*values, "new"]}
        assert lists(Features.fit(FRAME, **extended)["f"].values) == {"a": values}


def test_the_callers_array_is_copied():
    feature = Vocabulary("n", values=(values := np.array([9, 1])))
    values[0] = 4
    assert lists(feature.values) == {"n": [9, 1]}


def test_a_cache_follows_the_values(tmp_path):
    for values in (["x", "z"], ["z", "x"]):
        exprs = Vocabulary("a", values=values).exprs()
        cached = tl.from_polars(FRAME).select(exprs).cache(tmp_path, version=1)
        assert cached.to_polars()["a"][0] == 3 + values.index("x")


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (["x", "y", "x"], ValueError, r"duplicates, such as \['x'\]"),
        (["x", None], ValueError, "holds a null"),
        (pl.Series([1, None]), ValueError, "holds a null"),
        (["x", 1], TypeError, "not int and str"),
        ([1, 2.5], TypeError, "not float and int"),
        (pl.Series([1.0]), TypeError, "not Float64"),
        ([["x"]], TypeError, "not list"),
        (np.zeros((2, 2), int), ValueError, "one dimension"),
        ([-1, 2**127], ValueError, "no integer type"),
        ("xyz", TypeError, "not str"),
        ({"x", "y"}, TypeError, "no order"),
        ({"x": 0, "y": 1}, TypeError, "in order of code, not int"),
        ({"a": ["x"]}, ValueError, r"the columns are \['a', 'b'\]"),
        ({"a": ["x"], "b": ["y"]}, ValueError, "shared vocabulary has one list"),
        (range(4), ValueError, "more than max_size=3"),
    ],
)
def test_bad_values(values, error, message):
    with pytest.raises(error, match=message):
        Vocabulary("a", "b", values=values, shared=True, max_size=3)


def test_mistakes_that_need_a_table():
    with pytest.raises(SchemaError, match="is String, but its vocabulary holds integers"):
        Features.fit(FRAME, f=Vocabulary("a", values=[1]))
    with pytest.raises(ValueError, match=r"the columns are \['a', 'n'\]"):
        Features.fit(FRAME, f=Vocabulary(cs.all(), values={"a": ["x"]}))
    with pytest.raises(StateError, match="not fitted"):
        _ = Vocabulary("a", values=["x"]).counts
