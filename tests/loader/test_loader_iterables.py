"""Iterable datasets of rows and of Arrow batches."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from loader_datasets import FORKING, Stream, lists
from torch.utils import data

import tabload as tl

pytestmark = pytest.mark.filterwarnings(*FORKING)

KINDS = pytest.mark.parametrize("kind", ["thread", "process"])


def chunk(n):
    """Chunk `n` has `n % 4` rows."""
    return pa.record_batch({"id": 10 * n + np.arange(n % 4)})


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


@KINDS
def test_workers_take_turns_until_the_last_one_ends(kind):
    loader = tl.DataLoader(Stream([1, 0, 7]), 2, num_workers=3, worker_type=kind)
    for _ in range(2):
        assert lists(loader) == [[0], [200, 201], [202, 203], [204, 205], [206]]


@KINDS
def test_out_of_order_every_row_still_comes_once(kind):
    loader = tl.DataLoader(
        Stream([40, 0, 7]), None, num_workers=3, worker_type=kind, in_order=False
    )
    assert sorted(loader) == [*range(40), *range(200, 207)]


@KINDS
def test_arrow_batches_come_whole_without_a_batch_size(kind):
    batches = [*tl.DataLoader(Stream([3, 2], chunk), None, num_workers=2, worker_type=kind)]
    assert {type(batch) for batch in batches} == {tl.Batch}
    assert ids(batches) == [[], [], [10], [1010], [20, 21]]


@KINDS
@pytest.mark.parametrize("drop_last", [False, True])
def test_arrow_batches_are_cut_to_the_batch_size(kind, drop_last):
    loader = tl.DataLoader(
        Stream([4, 3], chunk), 4, num_workers=2, worker_type=kind, drop_last=drop_last
    )
    assert ids(loader) == [[10, 20, 21, 30], [1010, 1020, 1021], [31, 32]][: 1 if drop_last else 3]


@pytest.mark.parametrize("form", [pa.table, pl.from_arrow, lambda batch: batch])
def test_transforms_and_batch_rng(form):
    steps = [pl.col("id") * 2, lambda b: (b["id"].tolist(), tl.batch_rng().random())]
    dataset = Stream([4, 3], lambda n: form(chunk(n)))
    first, again = (
        [*tl.DataLoader(dataset, 3, num_workers=2, worker_type="thread", transform=steps, seed=0)]
        for _ in range(2)
    )
    assert [rows for rows, _ in first] == [[20, 40, 42], [2020, 2040, 2042], [60, 62, 64]]
    assert first == again
    assert len({number for _, number in first}) == 3


def test_a_dataset_that_asks_only_torch_is_not_duplicated_on_threads():
    dataset = Stream([2, 2], ask=data.get_worker_info)
    assert [*tl.DataLoader(dataset, None, num_workers=2)] == [0, 100, 1, 101]
    assert [*tl.DataLoader(dataset, None, num_workers=1, worker_type="thread")] == [0, 1]
    with pytest.raises(ValueError, match=r"tl.get_worker_info\(\)"):
        next(iter(tl.DataLoader(dataset, num_workers=2, worker_type="thread")))


@KINDS
def test_worker_init_fn_may_divide_the_dataset(kind):
    def divide(worker):
        tl.get_worker_info().dataset.make = lambda n: (worker, n)

    dataset = Stream([2], ask=lambda: None)
    loader = tl.DataLoader(dataset, None, num_workers=2, worker_type=kind, worker_init_fn=divide)
    assert [*loader] == [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert dataset.make is int


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", ["generator", "reader"])
def test_a_one_shot_stream_goes_to_one_worker_at_most(form, workers):
    stream = (chunk(n) for n in range(4))
    if form == "reader":
        stream = pa.RecordBatchReader.from_batches(chunk(0).schema, stream)
    with pytest.raises(ValueError, match="one stream"):
        tl.DataLoader(stream, 4, num_workers=2)
    loader = tl.DataLoader(stream, 4, num_workers=workers, worker_type="thread")
    assert ids(loader) == [[10, 20, 21, 30], [31, 32]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_stream_never_looks_finished(workers):
    batches = iter(tl.DataLoader(Stream([3, 3], lambda n: 1 // (n - 1)), num_workers=workers))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    with pytest.raises(RuntimeError, match="ended with ZeroDivisionError"):
        next(batches)


@KINDS
def test_kept_workers_start_again_after_a_break(kind):
    options = {"num_workers": 2, "worker_type": kind, "persistent_workers": True}
    loader = tl.DataLoader(Stream([9, 1]), None, **options)
    assert next(iter(loader)) == 0
    assert [*loader] == [0, 100, *range(1, 9)]


def test_the_length_is_the_datasets_own():
    class Sized(Stream):
        def __len__(self):
            return 7

    assert [len(tl.DataLoader(Sized([7]), 2, drop_last=drop)) for drop in (False, True)] == [4, 3]
    with pytest.raises(TypeError):
        len(tl.DataLoader(Stream([7])))
    assert torch.equal(next(iter(tl.DataLoader(Sized([7]), 7))), torch.arange(7))
