import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from sklearn.preprocessing import StandardScaler

import tabload as tl
from tabload.errors import StateError
from tabload.features import (
    Features,
    HashBuckets,
    Labels,
    QuantileBuckets,
    QuantileNormal,
    Standardize,
    Vocabulary,
)

FRAME = pl.DataFrame(
    {"x": [1.0, 5.0, 9.0], "*": [10, 30, 20], "y": ["b", "a", "b"], "items": [[7, 8], [], [8]]}
)


def fit(feature, frame=FRAME):
    return Features.fit(frame, f=feature)["f"]


@pytest.mark.parametrize(
    "feature",
    [Standardize("x", "*"), QuantileNormal("*", "x"), Vocabulary("y", "*"), Labels("*", "y")],
    ids=lambda feature: type(feature).__name__,
)
def test_a_stack_a_batch_and_a_frame_decode_to_the_table(feature):
    feature, table = fit(feature), tl.from_polars(FRAME)
    expected = pl.DataFrame([FRAME.get_column(name) for name in feature.columns])
    stack = table.select(s=tl.stack(feature.exprs()))[:]["s"]
    batch, frame = table.with_columns(feature.exprs())[:], FRAME.select(feature.exprs())
    for values in (stack, stack.numpy(), np.asfortranarray(stack), stack.tolist(), batch, frame):
        decoded = feature.inverse(values)
        assert decoded.columns == expected.columns
        assert decoded.rows() == [pytest.approx(row) for row in expected.rows()]
    assert feature.inverse(stack[:0]).schema == decoded.schema


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
def test_predictions_are_unscaled_as_by_scikit_learn(dtype):
    scaled = torch.tensor([[-1], [2]], dtype=dtype, requires_grad=dtype.is_floating_point)
    expected = StandardScaler().fit(FRAME["x"].to_numpy()[:, None]).inverse_transform([[-1], [2]])
    for values in (scaled, scaled[:, 0]):
        np.testing.assert_allclose(fit(Standardize("x")).inverse(values), expected)


@pytest.mark.parametrize("kind", [Standardize, QuantileNormal])
def test_nan_and_null_stay_as_they_are(kind):
    decoded = fit(kind("x")).inverse(pl.Series([0.0, float("nan"), None]))
    assert str(decoded["x"].to_list()) == "[5.0, nan, None]"


def test_reserved_codes_give_null():
    sizes = Vocabulary("size", values=["S", "M"])
    codes = np.arange(5, dtype=np.uint8)
    assert sizes.inverse(codes)["size"].to_list() == [None, None, None, "S", "M"]
    assert fit(Vocabulary("y", min_count=9)).inverse(codes[:3])["y"].to_list() == [None] * 3


@pytest.mark.parametrize(
    ("first", "later", "dtype"),
    [
        (pl.Series([1], dtype=pl.Int8), [2], pl.Int8),
        (pl.Series([1], dtype=pl.Int8), [1000], pl.Int64),
        (pl.Series([True]), [2], pl.Int64),
        (pl.Series(["a"], dtype=pl.Enum(["a"])), ["b"], pl.String),
    ],
)
def test_a_vocabulary_keeps_its_type_until_it_outgrows_it(first, later, dtype):
    features = Features.fit(pl.DataFrame({"v": first}), f=Vocabulary("v"))
    assert features["f"].inverse([3])["v"].dtype == first.dtype
    decoded = features.extend(pl.DataFrame({"v": later}))["f"].inverse([3, 4])["v"]
    assert (decoded.dtype, decoded.to_list()) == (dtype, [first[0], *later])


def test_lists_and_other_shapes():
    items = fit(Vocabulary("items"))
    ragged = tl.from_polars(FRAME).select(items.exprs())[:]["items"]
    assert_frame_equal(items.inverse(ragged), FRAME.select("items"))
    assert items.inverse(ragged.to_padded(2))["items"].to_list() == [[7, 8], [None] * 2, [8, None]]
    top = fit(Labels("*", "y")).inverse({"*": torch.tensor([[2, 0]])})
    assert top.to_dict(as_series=False) == {"*": [[30, 10]]}


def test_a_column_of_saved_predictions_decodes():
    for codes in (pd.Series([1, 0], index=[7, 3]), pl.Series([1, 0]).to_arrow()):
        assert fit(Labels("y")).inverse(codes)["y"].to_list() == ["b", "a"]


def test_a_threshold_picks_one_of_two_classes():
    assert fit(Labels("y")).inverse(torch.tensor([0.3, -2]) > 0)["y"].to_list() == ["b", "a"]


@pytest.mark.parametrize(
    ("feature", "values", "error", "message"),
    [
        (Labels("y"), torch.zeros(3, 2), TypeError, "argmax"),
        (Labels("y"), np.zeros(3), TypeError, "argmax"),
        (Labels("y"), torch.tensor(1), ValueError, "dim=-1"),
        (Labels("y"), [0, 2], ValueError, "2 is not a code of column 'y'"),
        (Labels("y"), [-100], ValueError, "-100 is not a code of column 'y'"),
        (Labels("y"), np.array([2**64 - 1], np.uint64), ValueError, "is not a code"),
        (Labels("y"), [[0, 1]], ValueError, r"\[B\] or \[B, 1\].*not \[1, 2\]"),
        (Labels("y"), ["a"], TypeError, "codes or scaled numbers"),
        (Labels("y"), None, TypeError, "takes a tensor"),
        (Labels("y"), pd.DataFrame({"y": [0]}), TypeError, "not a pandas DataFrame"),
        (Labels("y"), {"z": [0]}, ValueError, r"one of the keys \['y'\]"),
        (Labels("y", "*"), {"y": [0], "*": [0, 1]}, ValueError, "as many rows"),
        (Vocabulary("y"), [5], ValueError, "5 is not a code"),
        (Vocabulary("y"), [True], TypeError, "integer codes"),
        (Standardize("x", "*"), torch.zeros(2), ValueError, r"\[B, 2\].*not \[2\]"),
        (Standardize("x", "*"), torch.zeros(1, 2, 2), ValueError, r"not \[1, 2, 2\]"),
        (Standardize("x"), [True], TypeError, "scaled numbers"),
        (QuantileBuckets("x", buckets=2), [0], TypeError, "no inverse.*edges"),
        (HashBuckets("y", cardinality=9), [0], TypeError, "no inverse.*Vocabulary"),
    ],
)
def test_mistakes(feature, values, error, message):
    with pytest.raises(error, match=message):
        fit(feature).inverse(values)


def test_it_needs_a_fit():
    with pytest.raises(StateError, match="not fitted"):
        Labels("y").inverse([0])
