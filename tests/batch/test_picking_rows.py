"""Rows of a `Ragged` or a `Batch`, against the same rows of Python lists."""

from collections import namedtuple
from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import values
from torch.utils.data import default_collate, default_convert

import tabload as tl

LISTS = st.lists(st.lists(st.integers(0, 99), max_size=4), max_size=6)
DTYPES = [torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64, torch.bfloat16]
Pair = namedtuple("Pair", ["left", "right"])


def ragged(lists, dtype=torch.int64):
    items = torch.tensor([item for row in lists for item in row], dtype=torch.int64)
    return tl.Ragged(items.to(dtype), torch.tensor([0, *map(len, lists)]).cumsum(0))


@st.composite
def keys(draw, length):
    """A key, and the rows that it means."""
    rows, kind = range(length), draw(st.sampled_from([slice, bool, np.int32, np.int64]))
    if kind is slice:
        ends = st.none() | st.integers(-8, 8)
        key = slice(draw(ends), draw(ends), draw(st.sampled_from([None, 1, 2, -1, -3])))
        return key, rows[key]
    if kind is bool:
        key = draw(st.lists(st.booleans(), min_size=length, max_size=length))
        chosen = [row for row in rows if key[row]]
    else:
        key = chosen = draw(st.lists(st.integers(-length, length - 1))) if length else []
    form = draw(st.sampled_from([np.ndarray.tolist, np.asarray, torch.tensor, pa.array, pl.Series]))
    return form(np.array(key, kind)), chosen


@given(LISTS, st.sampled_from(DTYPES), st.booleans(), st.data())
def test_rows_of_a_ragged(numbers, dtype, vectors, data):
    lists = ragged(numbers, dtype)
    if vectors:
        lists.values = torch.stack([lists.values, torch.ones_like(lists.values)], 1)
    expected = values(lists)
    assert lists.tolist() == [row.tolist() for row in lists] == expected
    assert [lists[i].tolist() for i in range(-len(lists), 0)] == expected
    key, rows = data.draw(keys(len(lists)))
    picked = lists[key]
    assert values(picked) == [expected[row] for row in rows]
    assert (picked.values.dtype, picked.values.shape[1:]) == (dtype, lists.values.shape[1:])


@given(LISTS, st.data())
def test_rows_of_a_batch(numbers, data):
    ids = np.arange(len(numbers))
    names = [str(i) if i % 3 else None for i in ids]
    inner = {"l": ragged(numbers), "s": pa.array(names, pa.large_string())}
    batch = tl.Batch(id=torch.tensor(ids).to(torch.uint64), x=torch.eye(len(ids)), inner=inner)
    key, rows = data.draw(keys(len(ids)))
    picked = batch[key]
    assert (type(picked), type(picked["inner"]), picked.num_rows) == (tl.Batch, dict, len(rows))
    assert values(picked) == [values(batch)[row] for row in rows]
    chunked = pa.chunked_array([inner["s"][:2], inner["s"][2:]])
    others = tl.Batch(a=np.array(names, object), b=pl.Series(names), c=names, d=chunked)[key]
    others["d"] = others["d"].to_pylist()
    assert [list(column) for column in others.values()] == [[names[row] for row in rows]] * 4


def test_what_users_add_to_a_batch():
    x = torch.arange(3)
    kept = {"epoch": 2, "tag": "abc", "loss": torch.tensor(0.5), "none": None}
    batch = tl.Batch(kept, pair=Pair(x, tl.Batch(x=x)), words=("a", "b", "c"), far=x.to("meta"))
    picked = batch[range(2, 0, -1)]
    assert all(picked[name] is kept[name] for name in kept)
    assert (picked["pair"].left.tolist(), type(picked["pair"].right)) == ([2, 1], tl.Batch)
    assert (picked["words"], picked["far"].shape, picked["far"].is_meta) == (("c", "b"), (2,), True)
    with pytest.raises(ValueError, match=r"'inner\.short' has 2 rows, but the batch has 3"):
        tl.Batch(x=x, inner={"short": x[:2]})[:1]
    with pytest.raises(TypeError, match="column 'odd', a set"):
        tl.Batch(x=x, odd={1, 2, 3})[:1]


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ([0, 3], IndexError, "row 3 is out of range for 3 rows"),
        (torch.tensor([-4]), IndexError, "row -4 is out"),
        ([2**70], IndexError, f"row {2**70} is out"),
        (np.array([2**64 - 1], np.uint64), IndexError, f"row {2**64 - 1} is out"),
        ([True, False], IndexError, "2 entries for 3 rows"),
        (torch.tensor([0.0]), TypeError, "float32"),
        ([[0]], TypeError, "2-D"),
        (["x"], TypeError, "by name"),
        (pa.array([True, None, False]), TypeError, "without nulls"),
    ],
)
def test_bad_rows(key, error, message):
    for rows in (ragged([[1], [], [2]]), tl.Batch(x=torch.arange(3))):
        with pytest.raises(error, match=message):
            rows[key]


def test_an_integer_is_a_row_of_a_ragged_and_a_key_of_a_batch():
    lists = ragged([[1], [2, 3]])
    assert [lists[i].tolist() for i in (np.uint8(1), torch.tensor(-1), np.array(1))] == [[2, 3]] * 3
    for row in (2, -3):
        with pytest.raises(IndexError, match=f"row {row} is out of range for 2 rows. Use -2 to 1"):
            lists[row]
    for key in (True, 0.0, (0, 1), None):
        with pytest.raises(TypeError, match="rows are picked by"):
            lists[key]
    batch = tl.Batch({1: lists, ("a", "b"): lists})
    assert batch[1] is batch["a", "b"] is lists
    with pytest.raises(KeyError, match=r"collate_fn.*batch\[\[0\]\]"):
        batch[0]


def test_a_ragged_is_not_taken_for_a_sequence():
    lists = ragged([[1], [2, 3]])
    assert not isinstance(lists, Iterable)
    assert default_convert(tl.Batch(l=lists))["l"] is lists
    with pytest.raises(TypeError, match="Ragged"):
        default_collate([lists, lists])


def test_gradients_reach_the_picked_rows():
    lists = ragged([[1], [2, 3], [4]], torch.float32)
    lists.values.requires_grad_()
    picked = tl.Batch(l=lists)[[1, 1, 0]]["l"]
    (picked.values.sum() + picked[2:][0].sum()).backward()
    assert lists.values.grad.tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize(("length", "multiple", "width"), [(None, 2, 4), (None, 3, 3), (1, 2, 2)])
def test_padding_to_a_multiple(length, multiple, width):
    lists = ragged([[1, 2, 3], []])
    for method in (lists.to_padded, lists.mask):
        assert torch.equal(
            method(length, side="left", multiple_of=multiple), method(width, side="left")
        )
        with pytest.raises(ValueError, match="multiple_of must be a positive integer"):
            method(multiple_of=0)
