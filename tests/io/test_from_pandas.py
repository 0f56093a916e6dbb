import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tabload as tl
from tabload.errors import SchemaError

DAY, NOON = dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 12)
INDEXES = [
    pd.RangeIndex(3),
    pd.RangeIndex(9, 0, -3, name="id"),
    pd.Index([7, 1, 1]),
    pd.Index(["x", "y", "z"], name="id"),
    pd.date_range("2020", periods=3, tz="Asia/Tokyo"),
    pd.MultiIndex.from_arrays([[1, 1, 2], ["x", "y", "x"]], names=[None, "k"]),
]


def objects(*values):
    return pd.Series(values, dtype=object)


@pytest.mark.parametrize("index", INDEXES)
def test_the_index_is_there_only_when_asked_for(index):
    frame = pd.DataFrame({"a": [5, 6, 7], "y": [0, 0, 1]}, index)
    assert tl.from_pandas(frame).select(x=tl.stack(pl.exclude("y"))).stacks == {"x": ["a"]}
    found = tl.from_pandas(frame, include_index=True).to_polars().to_dict(as_series=False)
    assert list(found.items()) == list(frame.reset_index().to_dict("list").items())


@pytest.mark.parametrize(
    ("column", "dtype", "values"),
    [
        (np.array([1.5, np.nan], "f2"), pl.Float16, [1.5, None]),
        (np.array([1.5, np.inf], ">f4"), pl.Float32, [1.5, np.inf]),
        (pd.array([2**60 + 1, None], "Int64"), pl.Int64, [2**60 + 1, None]),
        (pd.array([1.5, None], "Float32"), pl.Float32, [1.5, None]),
        (pd.array([True, None], "boolean"), pl.Boolean, [True, None]),
        (pd.array(["a", None], "string[python]"), pl.String, ["a", None]),
        (["a", np.nan], pl.String, ["a", None]),
        (pd.array([1, None], "uint8[pyarrow]"), pl.UInt8, [1, None]),
        (pd.array([[1], None], pd.ArrowDtype(pa.list_(pa.int8()))), pl.List(pl.Int8), [[1], None]),
        (objects("a", None, np.nan, pd.NA, pd.NaT), pl.String, ["a", None, None, None, None]),
        (objects(True, np.nan), pl.Boolean, [True, None]),
        (objects(1, 2.5, pd.NA), pl.Float64, [1, 2.5, None]),
        (objects(2**60 + 1, np.nan), pl.Int64, [2**60 + 1, None]),
        (objects(2**63, 1), pl.UInt64, [2**63, 1]),
        (objects(Decimal("1.5"), None), pl.Decimal(2, 1), [Decimal("1.5"), None]),
        (objects(DAY, pd.NaT), pl.Date, [DAY, None]),
        (objects(None, np.nan), pl.Null, [None, None]),
        (objects({"k": 1}, np.nan), pl.Struct({"k": pl.Int64}), [{"k": 1}, None]),
        (objects([1], (), np.nan), pl.List(pl.Int64), [[1], [], None]),
        (objects(np.ones(2, "f4"), None), pl.List(pl.Float32), [[1, 1], None]),
        (objects(np.array([3]), np.array([])), pl.List(pl.Int64), [[3], []]),
        (objects(np.array([NOON], "M8[ns]"), []), pl.List(pl.Datetime("ns")), [[NOON], []]),
        (objects(np.array([1, np.nan]), None), pl.List(pl.Float64), [[1, None], None]),
        (objects([1, np.nan], [pd.NA]), pl.List(pl.Int64), [[1, None], [None]]),
        (objects(*np.ones((2, 1, 2), "i1")), pl.Array(pl.Int8, (1, 2)), [[[1, 1]]] * 2),
        (pd.Categorical(["a", None], ["z", "a"]), pl.Enum(["z", "a"]), ["a", None]),
        (pd.Categorical([None]), pl.Enum([]), [None]),
        (pd.Categorical([30, None, 10]), pl.Int64, [30, None, 10]),
        (pd.cut([11, 99], [2, 10, 20]), pl.Enum(["(2, 10]", "(10, 20]"]), ["(10, 20]", None]),
        (pd.arrays.SparseArray([0, 3], fill_value=0), pl.Int64, [0, 3]),
        (pd.arrays.SparseArray([np.nan, 3]), pl.Float64, [None, 3]),
        (pd.array([np.nan, 3], pd.SparseDtype(int, np.nan)), pl.Int64, [None, 3]),
        (pd.PeriodIndex(["2020-03", None], freq="M"), pl.Datetime, [dt.datetime(2020, 3, 1), None]),
        (pd.to_datetime([NOON, None]).as_unit("s"), pl.Datetime("ms"), [NOON, None]),
        (pd.to_timedelta(["1D", None]), pl.Duration, [dt.timedelta(1), None]),
        (
            pd.to_datetime([NOON, None]).as_unit("us").tz_localize("Europe/Paris"),
            pl.Datetime("us", "Europe/Paris"),
            [dt.datetime(2020, 1, 2, 11, tzinfo=dt.UTC), None],
        ),
        (
            pd.interval_range(0, 1),
            pl.Struct({"left": pl.Int64, "right": pl.Int64}),
            [{"left": 0, "right": 1}],
        ),
    ],
)
def test_each_kind_of_column(column, dtype, values):
    frame = pd.DataFrame({"c": column})
    found = tl.from_pandas(frame).to_polars()["c"]
    assert (found.dtype, found.to_list()) == (dtype, values)
    assert tl.from_dict(dict(frame.items())).to_polars()["c"].equals(found, check_dtypes=True)
    assert tl.from_dict({"c": frame["c"].array}).to_polars()["c"].equals(found, check_dtypes=True)
    assert len(tl.from_pandas(frame[:0])) == 0


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (objects(1, "?"), "mixes .* int and str.*pd.to_numeric"),
        (objects("a", b"b"), "mixes .* bytes and str"),
        (objects(DAY, NOON), "mixes .* date and datetime"),
        (objects([DAY], [NOON]), "mixes .* date and datetime"),
        (objects({"k": DAY}, {"k": 5}), "mixes .* date and int"),
        (objects(NOON, 5), "mixes .* datetime and int"),
        (objects(["a"], "bc"), "mixes .* list and str"),
        (objects(NOON, NOON.replace(tzinfo=dt.UTC)), "mixes times .*utc=True"),
        (pd.Categorical([1, "a"]), "mixes .* int and str"),
        (objects(object()), "has values .*drop it"),
        (objects(2**70), "has values .*drop it"),
        (objects({1: 2}), "has values .*key 1.*drop it"),
        (objects("\ud800"), "has values .*drop it"),
        ([1j], "has complex numbers"),
    ],
)
def test_a_column_that_cannot_be_held_is_named(column, message):
    with pytest.raises(SchemaError, match=f"^column 'bad' {message}"):
        tl.from_pandas(pd.DataFrame({"fine": 1, "bad": column}))


def test_objects_keep_their_nanoseconds():
    frame = pd.DataFrame(
        {"at": objects(pd.Timestamp(1, tz="UTC"), None), "span": objects(pd.Timedelta(1), None)}
    )
    assert tl.from_pandas(frame).to_polars().cast(pl.Int64).rows() == [(1, 1), (None, None)]


def test_names():
    frame = pd.DataFrame([range(6)], columns=[0, ("a", 1), "", "*", "^a$", 1.5])
    assert tl.from_pandas(frame).schema.names() == ["0", "('a', 1)", "", "*", "^a$", "1.5"]
    assert tl.from_pandas(pd.Series([1], name="y")).schema.names() == ["y"]
    assert len(tl.from_pandas(frame[[]])) == 1
    assert len(tl.from_pandas(pd.DataFrame())) == 0
    for labels in ([1, "1"], ["1", "1"]):
        with pytest.raises(SchemaError, match="would both be named '1'"):
            tl.from_pandas(pd.DataFrame([[1, 2]], columns=labels))
    with pytest.raises(SchemaError, match=r"second column named 'a'.*rename_axis"):
        tl.from_pandas(pd.DataFrame({"a": [1]}).set_index("a", drop=False), include_index=True)


def test_later_edits_reach_neither_the_dataset_nor_its_cache(tmp_path):
    ints, floats, cell = np.arange(3), np.arange(3.0), np.zeros(2)
    times = pd.date_range("2020", periods=3, tz="UTC").array.copy()
    columns = {
        "ints": ints,
        "floats": floats,
        "masked": pd.arrays.IntegerArray(ints, np.zeros(3, bool)),
        "arrow": pd.arrays.ArrowExtensionArray(pa.array(ints)),
        "times": times,
        "codes": pd.Categorical.from_codes([0, 1, 2], pd.Index(ints, copy=False)),
        "cells": objects(cell, cell, cell),
    }
    frame = pd.DataFrame(columns, copy=False)
    dataset = tl.from_pandas(frame)
    before, cached = dataset.to_polars().rows(), dataset.cache(tmp_path)
    ints[0] = floats[0] = cell[0] = 99
    times[0] = times[1]
    assert frame["ints"][0] == frame["arrow"][0] == 99
    assert dataset.to_polars().rows() == cached.to_polars().rows() == before
