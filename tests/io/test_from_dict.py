import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tabload as tl
from tabload.errors import SchemaError

NUMBERS = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
)


@examples(40)
@given(arrays.arrays(NUMBERS, arrays.array_shapes(max_dims=4, max_side=3)), st.booleans())
def test_an_array_comes_back_as_it_went_in(array, transposed):
    array = array.T[::-1] if transposed else array
    dataset = tl.from_dict({"x": array})
    for one in (dataset, dataset.cache()):
        np.testing.assert_array_equal(
            one[:]["x"].numpy(), array.astype(array.dtype.newbyteorder("=")), strict=True
        )


def test_tensors():
    x = torch.arange(12.0).reshape(4, 3).requires_grad_()
    given = {"grad": x.T, "half": x.T.half(), "brain": x.T.bfloat16(), "rows": list(x.T[:, 0])}
    batch = tl.from_dict(given)[:]
    torch.testing.assert_close(
        dict(batch), {"grad": x.T, "half": x.T.half(), "brain": x.T, "rows": x[0]}, rtol=0, atol=0
    )
    assert not batch["grad"].requires_grad


@pytest.mark.parametrize(
    ("column", "dtype", "values"),
    [
        ([1, None], pl.Int64, [1, None]),
        ((1, 2.5), pl.Float64, [1, 2.5]),
        (range(5, 0, -3), pl.Int64, [5, 2]),
        ([[1, 2], [3, 4]], pl.List(pl.Int64), [[1, 2], [3, 4]]),
        ([torch.ones(2), torch.ones(0)], pl.List(pl.Float32), [[1, 1], []]),
        ([torch.ones(1, 2), [], None], pl.List(pl.Array(pl.Float32, 2)), [[[1, 1]], [], None]),
        ([{"k": torch.ones(1)}], pl.Struct({"k": pl.List(pl.Float32)}), [{"k": [1]}]),
        ([np.ma.array([1, 2], mask=[0, 1])], pl.List(pl.Int64), [[1, None]]),
        ([np.array([1], "u1"), np.array([-1], "i1")], pl.List(pl.Int64), [[1], [-1]]),
        ([np.datetime64("2020-03-01"), None], pl.Date, [dt.date(2020, 3, 1), None]),
        (np.array(["é", "a\0b"]), pl.String, ["é", "a\0b"]),
        (np.array([["a", "b"]]), pl.Array(pl.String, 2), [["a", "b"]]),
        (np.array([b"a\0b"]), pl.Binary, [b"a\0b"]),
        (np.array(["2020-03", "NaT"], "M8[M]"), pl.Date, [dt.date(2020, 3, 1), None]),
        (np.array([1, "NaT"], "M8[h]"), pl.Datetime("ms"), [dt.datetime(1970, 1, 1, 1), None]),
        (np.array([1], "m8[2D]"), pl.Duration("ms"), [dt.timedelta(2)]),
        (np.ma.array([[1, 2]], mask=[[0, 1]]), pl.Array(pl.Int64, 2), [[1, None]]),
        (np.zeros((0, 2)), pl.Array(pl.Float64, 2), []),
        (np.zeros((2, 0)), pl.Array(pl.Float64, 0), [[], []]),
        (np.array([(1,)], [("k", "i1")]), pl.Struct({"k": pl.Int8}), [{"k": 1}]),
        (pd.DataFrame({"a": [1], "b": [2]}), pl.Array(pl.Int64, 2), [[1, 2]]),
        (pl.Series(["a"], dtype=pl.Enum(["b", "a"])), pl.Enum(["b", "a"]), ["a"]),
        (pa.chunked_array([[1], [2]]), pl.Int64, [1, 2]),
    ],
)
def test_each_kind_of_column(column, dtype, values):
    found = tl.from_dict({"c": column}).to_polars()["c"]
    assert (found.dtype, found.to_list()) == (dtype, values)


@pytest.mark.parametrize(
    "column",
    [3, "abc", {1}, iter([1]), torch.tensor(1), torch.eye(2).to_sparse(), torch.ones(1) * 1j],
)
def test_what_is_no_column_is_named(column):
    with pytest.raises(SchemaError, match=r"^column 'bad' "):
        tl.from_dict({"bad": column})


def test_lists_from_pandas_keep_their_missing_values():
    frame = pd.DataFrame(
        {"text": ["a", None], "at": pd.to_datetime(["2020", None]), "n": pd.array([1, None])}
    )
    found = tl.from_dict({name: column.tolist() for name, column in frame.items()})
    assert found.to_polars().rows() == [("a", dt.datetime(2020, 1, 1), 1), (None, None, None)]
    assert tl.from_dict({"x": [1, np.nan]}).to_polars()["x"].is_nan().to_list() == [False, True]


def test_errors_say_what_to_do():
    with pytest.raises(SchemaError, match="toarray"):
        tl.from_dict({"x": scipy.sparse.eye(2).tocsr()})
    with pytest.raises(ValueError, match="'y' has 1, 'x' has 2 rows"):
        tl.from_dict({"x": np.zeros((2, 1)), "y": [1], "z": [1, 2]})


def test_later_edits_reach_neither_the_dataset_nor_its_cache(tmp_path):
    array = np.arange(3)
    views = [array, array[:, None], torch.from_numpy(array), pl.Series(array), pa.array(array)]
    dataset = tl.from_dict(dict(enumerate(views)))
    before, cached = dataset.to_polars().rows(), dataset.cache(tmp_path)
    array[0] = 99
    assert dataset.to_polars().rows() == cached.to_polars().rows() == before
