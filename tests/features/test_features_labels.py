import datetime

import polars as pl
import pytest
import torch
from sklearn.preprocessing import LabelEncoder

import tabload as tl
from tabload.cache.fingerprint.walker import fingerprint
from tabload.errors import NullValueError, SchemaError, StepError
from tabload.features import Features, Labels, Vocabulary

WORDS = ["é", "b", "B", "", "b", "a long class, past sixteen bytes"]
TARGETS = [
    pl.Series(WORDS),
    pl.Series(WORDS, dtype=pl.Categorical),
    pl.Series(WORDS, dtype=pl.Categorical(pl.Categories("own", physical=pl.UInt8))),
    pl.Series(WORDS, dtype=pl.Enum([*dict.fromkeys(WORDS), "never seen"])),
    pl.Series([True, False, True]),
    pl.Series([True]),
    pl.Series([10, -1, 9, 10], dtype=pl.Int8),
    pl.Series([2**64 - 1, 2**63], dtype=pl.UInt64),
    pl.Series([2**100, -5, 20], dtype=pl.Int128),
    pl.Series([1.0, 0.0, -0.0, 5.0], dtype=pl.Float32),
]


def fit(data, *inputs):
    return Features.fit(data, y=Labels(*inputs))["y"]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.dtype.base_type()))
def test_codes_are_scikit_learns_and_decode_to_the_column(target):
    frame, theirs = pl.DataFrame({"^y$": target}), LabelEncoder().fit(target.to_list())
    features = Features.fit(frame, y=Labels("^y$"))
    for labels in (features["y"], Features.from_state_dict(features.state_dict())["y"]):
        codes = tl.from_polars(frame).select(labels.exprs())[:]["^y$"]
        assert codes.dtype == torch.int64
        assert codes.tolist() == theirs.transform(target.to_list()).tolist()
        assert labels.values["^y$"].to_list() == theirs.classes_.tolist()
        assert labels.cardinalities == {"^y$": len(theirs.classes_)}
        assert labels.counts["^y$"].to_list() == codes.bincount().tolist()
        decoded = labels.inverse(codes)
        assert (decoded.schema, decoded.rows()) == (frame.schema, frame.rows())


@pytest.mark.parametrize(
    ("train", "value", "error", "message"),
    [
        (["a", "b"], "c", StepError, r"column 'y' has the class 'c'.*\['a', 'b'\]"),
        ([0, 1], 2**63, StepError, f"column 'y' has the class {2**63}"),
        ([0, 1], 0.5, StepError, "column 'y' has the class 0.5"),
        ([[0, 1]], [1, 7], StepError, "column 'y' has the class 7"),
        (["a", "b"], None, NullValueError, "column 'y' has a null"),
        ([0.0, 1.0], float("nan"), NullValueError, "column 'y' has NaN"),
        ([[0, 1]], [1, None], NullValueError, "column 'y' has a null"),
        ([[0, 1]], None, NullValueError, "column 'y' has a null"),
        (["a", "b"], 1, SchemaError, "column 'y' is Int64"),
    ],
)
def test_what_is_not_a_class_is_named(train, value, error, message):
    exprs, request = fit(pl.DataFrame({"y": train}), "y").exprs(), pl.DataFrame({"y": [value]})
    for apply in (
        lambda: request.select(exprs),
        lambda: tl.from_polars(request).select(exprs).cache()[:],
        lambda: list(tl.DataLoader(tl.from_polars(request), transform=exprs)),
    ):
        with pytest.raises(error, match=message):
            apply()


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (["a", None], NullValueError, "'y' has a null"),
        ([None], NullValueError, "'y' has a null"),
        ([1.0, 2.5], SchemaError, "'y' has the value 2.5.*Standardize"),
        ([1.0, float("inf")], SchemaError, "'y' has the value inf"),
        ([datetime.date(2020, 1, 1)], SchemaError, r"'y' \(Date\) holds no classes"),
    ],
)
def test_a_fit_refuses_what_cannot_be_a_class(values, error, message):
    with pytest.raises(error, match=message):
        fit(pl.DataFrame({"y": values}), "y")


def test_rows_that_are_filtered_out_are_no_error(tmp_path):
    pl.DataFrame({"y": ["b", None, "a", "c"]}).write_parquet(tmp_path / "t.parquet")
    kept = tl.scan_parquet(tmp_path / "t.parquet").filter(pl.col("y") < "c")
    assert kept.select(fit(kept, "y").exprs()).cache(tmp_path / "cache")[:]["y"].tolist() == [1, 0]


def test_a_value_too_wide_for_the_training_type_still_gets_its_class():
    labels = fit(pl.DataFrame({"x": [1, 9]}, {"x": pl.Int8}), pl.col("x") > 5)
    assert pl.DataFrame({"x": [1000, 2]}).select(labels.exprs())["x"].to_list() == [1, 0]


def test_each_column_has_its_classes_and_lists_keep_their_shape():
    frame = pl.DataFrame({"tags": [["b", "a"], []], "y": [7, 3]})
    assert frame.select(fit(frame, "tags", "y").exprs()).rows() == [([1, 0], 1), ([], 0)]


def test_extend_leaves_classes_alone():
    before = Features.fit(pl.DataFrame({"y": ["b"]}), y=Labels("y"), v=Vocabulary("y"))
    after = before.extend(pl.DataFrame({"y": ["a"]}))
    assert [after[name].values["y"].to_list() for name in "yv"] == [["b"], ["b", "a"]]


@pytest.mark.parametrize("lenient", [False, True])
def test_a_cache_key_follows_the_classes_but_not_their_counts(lenient):
    first, recounted, other = (
        fingerprint(fit(pl.DataFrame({"y": values}), "y").exprs(), lenient=lenient)
        for values in ([1, 2], [2, 2, 1], [1, 3])
    )
    assert first == recounted != other


def test_a_selector_that_takes_the_target_for_an_input_is_warned_of():
    frame, text = pl.DataFrame({"city": ["a"], "pet": ["dog"]}), pl.selectors.string()
    with pytest.warns(UserWarning, match=r"in 'x'.*'pet'.*exclude\('pet'\)"):
        Features.fit(frame, x=tl.features.Vocabulary(text), y=Labels("pet"))
    for inputs in (text.exclude("pet"), ["city", "pet"]):
        fitted = Features.fit(frame, x=tl.features.Vocabulary(inputs), y=Labels("pet"))
        assert "city" in fitted["x"].columns
