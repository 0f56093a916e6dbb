"""`__getbatch__`, `Batch` and `Ragged`, and that a batch is its holder's own."""

import copy
import io
import math
import pickle

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, rows, values
from torch.utils import _pytree as pytree

import tabload as tl

FRAME = pl.DataFrame(
    {"id": range(10), "l": [[i] * (i % 3) for i in range(10)], "s": list("abcdefghij")}
)


@pytest.fixture(params=["scan", "memory", "disk"])
def table(request, tmp_path):
    table = tl.from_polars(FRAME).with_columns(again="id", pair=pl.struct("id"))
    return (
        table
        if request.param == "scan"
        else table.cache(tmp_path if request.param == "disk" else None)
    )


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (slice(2, 5), [2, 3, 4]),
        (slice(None, None, 4), [0, 4, 8]),
        (slice(3, None, -1), [3, 2, 1, 0]),
        (range(9, 6, -1), [9, 8, 7]),
        ([5, 5, 0], [5, 5, 0]),
        (np.array([1, 9, 2], np.uint8)[::2], [1, 2]),
        (torch.tensor([7], dtype=torch.int32), [7]),
        ([], []),
    ],
)
def test_every_form_of_indices(table, indices, expected):
    batch = table.__getbatch__(indices)
    assert ids([batch]) == ids([table[indices]]) == expected
    assert batch.num_rows == len(batch["s"]) == len(batch["l"]) == len(expected)


@pytest.mark.parametrize(
    "indices",
    [
        [10],
        [-1],
        range(8, 11),
        [2**70],
        np.array([2**63], np.uint64),
    ],
)
def test_out_of_range(table, indices):
    with pytest.raises(IndexError, match="out of range"):
        table[indices]


@pytest.mark.parametrize("indices", [0.5, True, [0.5], [True], [[1]]])
def test_what_is_not_indices(table, indices):
    with pytest.raises(TypeError, match="1-D"):
        table[indices]


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_an_empty_table_yields_no_batches(table, shuffle, tmp_path):
    for empty in (
        tl.from_polars(FRAME.clear()),
        table.head(0),
        table.filter(id=-1).cache(tmp_path),
    ):
        loader = tl.DataLoader(empty, 4, shuffle)
        assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_writing_to_a_batch_changes_nothing_else(table, shuffle):
    before = values(table[:])
    batches = list(tl.DataLoader(table, 2, shuffle))
    tensors = [leaf for leaf in pytree.tree_leaves(batches) if isinstance(leaf, torch.Tensor)]
    for number, tensor in enumerate(tensors):
        assert tensor._version == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.fill_(number)
    assert all((tensor == number).all() for number, tensor in enumerate(tensors))
    table[:]["id"].fill_(-1)
    assert values(table[:]) == before


def test_held_batches_survive_the_reuse_of_memory():
    table = tl.from_polars(pl.DataFrame({"id": range(600_000)})).cache()
    loader = tl.DataLoader(table, 20_000, True, prefetch_bytes=1 << 20)
    held = [
        (b["id"][5:], b["id"][5:].clone())
        for _ in range(3)
        for i, b in enumerate(loader)
        if i % 7 == 0
    ]
    assert all(torch.equal(kept, copied) for kept, copied in held)


def test_a_batch_is_rebuilt_whole(table):
    batch = table[[4, 5]]
    leaves, shape = pytree.tree_flatten(batch)
    for rebuilt in (
        tl.Batch(dict(batch)),
        pytree.tree_unflatten(leaves, shape),
        pickle.loads(pickle.dumps(batch)),
        copy.deepcopy(batch),
        batch.to("cpu", non_blocking=True),
    ):
        assert (type(rebuilt), rebuilt.num_rows, rows([rebuilt])) == (tl.Batch, 2, rows([batch]))
    moved = batch.to("meta")
    assert all(t.is_meta for t in (moved["l"].offsets, moved["pair"]["id"]))
    assert moved["s"] is batch["s"]


def test_a_batch_of_tensors_is_saved_and_loaded_safely(table):
    batch, file = table.select("id", "l")[[4, 5]], io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    assert rows([torch.load(file, weights_only=True)]) == rows([batch])


def test_a_batch_compares_as_a_dict():
    batch = tl.Batch(a=1, b=2)
    assert batch == tl.Batch(b=2, a=1) == {"b": 2, "a": 1}
    assert (batch != tl.Batch(b=2, a=1), batch != tl.Batch(a=1)) == (False, True)


def test_a_compiled_function_takes_and_makes_batches():
    def step(batch, rows):
        padded = batch["l"].to_padded(1, multiple_of=2) * batch.num_rows
        return tl.Batch(batch.to("cpu"), padded=padded, picked=tl.Batch(x=padded)[1:][rows]["x"])

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    result = compiled(tl.Batch(l=ragged([[1], [2, 3]])), torch.tensor([-1, 0]))
    assert (type(result), result["padded"].tolist()) == (tl.Batch, [[2, 0], [4, 6]])
    assert result["picked"].tolist() == [[4, 6], [4, 6]]


def ragged(lists, dtype=torch.int64, shape=()):
    offsets = torch.tensor([0, *map(len, lists)]).cumsum(0)
    return tl.Ragged(items([item for row in lists for item in row], shape).to(dtype), offsets)


def items(numbers, shape):
    """Each number as an item of this shape, whose elements differ. 100 is padding throughout."""
    steps = np.arange(math.prod(shape)).reshape(shape)
    made = [np.full(shape, 100) if number == 100 else number + 200 * steps for number in numbers]
    return torch.from_numpy(np.array(made, np.int64).reshape(len(numbers), *shape))


@given(
    st.lists(st.lists(st.integers(1, 99), max_size=6), max_size=5),
    st.none() | st.integers(0, 7),
    st.sampled_from(["left", "right"]),
    st.sampled_from(["first", "last"]),
    st.sampled_from([torch.int32, torch.uint64, torch.float16]),
    st.sampled_from([(), (1,), (2,), (3, 2), (0,)]),
)
def test_padding(lists, length, side, keep, dtype, shape):
    width = max(map(len, lists), default=0) if length is None else length
    kept = [row[:width] if keep == "first" else row[max(len(row) - width, 0) :] for row in lists]
    fills = [[100] * (width - len(row)) for row in kept]
    expected = [f + k if side == "left" else k + f for k, f in zip(kept, fills, strict=True)]
    padded = ragged(lists, dtype, shape).to_padded(length, side=side, keep=keep, value=100)
    assert (padded.dtype, padded.shape) == (dtype, (len(lists), width, *shape))
    assert padded.tolist() == [items(row, shape).tolist() for row in expected]
    real = [[item != 100 for item in row] for row in expected]
    assert ragged(lists, shape=shape).mask(length, side=side).tolist() == real


@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_lists_of_vectors(shape):
    numbers = [[1], [], [2, 3]]
    lists = pickle.loads(pickle.dumps(ragged(numbers, torch.float32, shape))).to("cpu")
    assert (len(lists), lists.lengths.tolist(), lists.starts.tolist()) == (3, [1, 0, 2], [0, 1, 1])
    expected = [items(row, shape).tolist() for row in numbers]
    assert [row.tolist() for row in lists.to_nested().unbind()] == expected
    lists.values.requires_grad_()
    lists.to_padded(3).sum().backward()
    assert torch.equal(lists.values.grad, torch.ones(3, *shape))


def test_ragged_feeds_embedding_bag_and_nested_tensors(table):
    lists, bag = table[[2, 3, 4]]["l"], torch.nn.EmbeddingBag(10, 3, mode="sum")
    expected = torch.stack([2 * bag.weight[2], torch.zeros(3), bag.weight[4]])
    assert torch.equal(bag(lists.values, lists.starts), expected)
    assert [row.tolist() for row in lists.to_nested().unbind()] == [[2, 2], [], [4]]
