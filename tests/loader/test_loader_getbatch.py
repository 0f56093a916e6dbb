"""Users' datasets with `__getbatch__`, and `transform=`."""

import threading
import traceback

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from loader_datasets import FORKING, Batches, Items, Point, lists, plain
from torch.utils import data

import tabload as tl

pytestmark = pytest.mark.filterwarnings(*FORKING)

WORKERS = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 3}, {"num_workers": 2, "worker_type": "process"}],
    ids=["none", "threads", "processes"],
)


def columns(rows):
    return {"id": rows.copy(), "half": (rows / 2).astype(np.float32)}


def table(rows):
    lengths = [[int(i)] * int(i % 3) for i in rows]
    lengths = pa.array(lengths, pa.list_(pa.int64()))
    return pa.table({"id": rows, "name": pa.array(map(str, rows), pa.string()), "list": lengths})


def frozen(rows):
    return np.broadcast_to(rows[:1], (2,)), rows[::-1].astype(">i4")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "order",
    [
        {"batch_size": 4},
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "shuffle": "window", "window_rows": 8},
        {"batch_size": 4, "sampler": torch.arange(10, dtype=torch.int32)},
        {"batch_sampler": [slice(4), range(4, 8), (8, 9)]},
        {"batch_size": None, "sampler": data.BatchSampler(range(10), 4, False)},
    ],
    ids=" ".join,
)
def test_one_call_per_batch_with_an_int64_array(order, workers):
    class Both(Batches):
        def __getitem__(self, key):
            raise AssertionError("read by the item")

    calls = []
    dataset = Both(10, lambda rows: calls.append(rows) or rows.copy())
    batches = lists(tl.DataLoader(dataset, num_workers=workers, **order))
    assert [len(batch) for batch in batches] == [4, 4, 2]
    assert sorted(row for batch in batches for row in batch) == list(range(10))
    assert sorted(lists(calls)) == sorted(batches)
    assert {(type(rows), rows.dtype.name, rows.ndim) for rows in calls} == {
        (np.ndarray, "int64", 1)
    }


@WORKERS
def test_every_kind_of_result(workers):
    ids, halves = torch.tensor([0, 1]), torch.tensor([0, 0.5])
    batch = tl.Batch(id=ids, half=halves)
    cases = [
        (columns, batch),
        (lambda rows: pa.table(columns(rows)), batch),
        (lambda rows: pa.record_batch(columns(rows)), batch),
        (lambda rows: pa.concat_tables([pa.table(columns(rows[[i]])) for i in (0, 1)]), batch),
        (torch.tensor, ids),
        (lambda rows: (columns(rows), {"a": (rows,)}), (batch, tl.Batch(a=(ids,)))),
        (lambda rows: Point(rows, [rows, "text"]), Point(ids, [ids, "text"])),
        (frozen, (torch.tensor([0, 0]), torch.tensor([1, 0], dtype=torch.int32))),
    ]
    dataset = Batches(2 * len(cases), lambda rows: cases[rows[0] // 2][0](rows % 2))
    assert plain([*tl.DataLoader(dataset, 2, **workers)]) == plain([case[1] for case in cases])


@WORKERS
def test_a_dataset_over_a_polars_frame(workers):
    dataset = Batches(6)
    dataset.frame = frame = pl.DataFrame({"id": [5, 4, 3, 2, 1, 0]}).sort("id")
    dataset.make = lambda rows: frame[rows].sort("id", descending=True)
    batches = [*tl.DataLoader(dataset, 3, timeout=60 if workers else 0, **workers)]
    assert plain(batches) == plain([tl.Batch(id=torch.tensor(r)) for r in ([2, 1, 0], [5, 4, 3])])


@WORKERS
def test_strings_and_lists_in_a_table(workers):
    [batch] = tl.DataLoader(Batches(3, table), 3, **workers)
    assert batch["name"].equals(pa.array(["0", "1", "2"], pa.large_string()))
    assert lists([batch["list"].values, batch["list"].offsets]) == [[1, 2, 2], [0, 0, 1, 3]]


def test_writing_to_a_batch_leaves_an_arrow_source_alone():
    source = pa.table({"id": np.arange(3)})
    [batch] = tl.DataLoader(Batches(3, lambda rows: source), 3)
    batch["id"].zero_()
    assert source["id"].to_pylist() == [0, 1, 2]


def test_workers_are_threads_by_default():
    def describe(rows):
        info = tl.get_worker_info()
        return info.id, info.num_workers, info.dataset is dataset, threading.get_ident()

    started, dataset = [], Batches(4, describe)
    seen = [*tl.DataLoader(dataset, num_workers=2, worker_init_fn=started.append)]
    assert [row[:3] for row in seen] == [(0, 2, True), (1, 2, True)] * 2
    assert len({row[3] for row in seen} - {threading.get_ident()}) == 2
    assert (sorted(started), tl.get_worker_info()) == ([0, 1], None)
    assert tl.DataLoader(dataset).num_workers == 0


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (Batches(3), {"collate_fn": list}, ValueError, "transform="),
        (data.Subset(Batches(3), [0]), {"collate_fn": list}, ValueError, "transform="),
        (Batches(3), {"batch_size": None}, ValueError, "batch_size"),
        (Batches(3), {"worker_type": "fibre"}, ValueError, "'thread' or 'process'"),
        (Batches(3), {"transform": [abs, pl.col("a")]}, TypeError, "followed by functions"),
        (Batches(3), {"transform": "a"}, TypeError, "polars expression"),
        (Batches(3), {"prefetch_bytes": 0}, ValueError, "prefetch_bytes"),
        (Batches(3), {"timeout": 1}, ValueError, "num_workers"),
        (object(), {}, TypeError, "__getbatch__"),
    ],
)
def test_mistakes_fail_at_construction(dataset, options, error, message):
    with pytest.raises(error, match=message):
        tl.DataLoader(dataset, **options)


@WORKERS
def test_subsets_and_concatenations_are_read_by_the_batch(workers):
    tens = Batches(5, lambda rows: table(rows + 10))
    whole = data.ConcatDataset([Batches(4, table), data.Subset(tens, [4, -5, 2])])
    dataset = data.Subset(whole, [6, 0, 4, 2, -2, 1])
    first, second = tl.DataLoader(dataset, 4, **workers)
    assert lists([first["id"], second["id"]]) == [[12, 0, 14, 2], [10, 1]]
    assert first["name"].to_pylist() == ["12", "0", "14", "2"]
    assert lists([first["list"].values, first["list"].lengths]) == [[14, 14, 2, 2], [0, 0, 2, 2]]


def test_a_concatenation_calls_each_part_once_and_may_hold_items():
    calls = []
    part = Batches(3, lambda rows: calls.append(rows.tolist()) or {"id": rows})
    ours = tl.from_arrow(pa.table({"id": [20, 21]}))
    dataset = data.ConcatDataset([part, Items(2, lambda i: {"id": 10 + i}), ours])
    [batch] = tl.DataLoader(dataset, batch_sampler=[[6, 2, 3, 0, 5]])
    assert (batch["id"].tolist(), calls) == ([21, 2, 10, 0, 20], [[2, 0]])
    with pytest.raises(IndexError, match="row 7"):
        list(tl.DataLoader(dataset, batch_sampler=[[7]]))
    with pytest.raises(tl.TabloadError, match="different columns"):
        list(tl.DataLoader(data.ConcatDataset([part, Batches(1, columns)]), 4))


@WORKERS
def test_an_exception_keeps_its_type_and_traceback(workers):
    def failing_here(rows):
        if rows[0] == 2:
            raise LookupError("no such row")
        return rows

    batches = iter(tl.DataLoader(Batches(9, failing_here), **workers))
    assert lists([next(batches), next(batches)]) == [[0], [1]]
    with pytest.raises(LookupError, match="no such row") as caught:
        next(batches)
    assert "in failing_here" in "".join(traceback.format_exception(caught.value))


@WORKERS
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tl.DataLoader(Batches(3, lambda rows: next(iter(()))), **workers))


@WORKERS
@pytest.mark.parametrize("source", ["dict", "arrow", "items", "table"])
def test_expressions_see_one_batch_and_functions_follow(source, workers):
    dataset = {
        "dict": Batches(40, columns),
        "arrow": Batches(40, table),
        "items": Items(40, lambda i: {"id": i}),
        "table": tl.from_arrow(pa.table({"id": np.arange(40)})).cache(),
    }[source]
    steps = [
        (pl.col("id") - pl.col("id").min()).alias("place"),
        tl.stack("id", pl.col("id").neg().alias("minus")).alias("pair"),
        lambda batch: (batch["place"], batch["pair"]),
        lists,
    ]
    assert [*tl.DataLoader(dataset, 2, transform=steps, **workers)] == [
        [[0, 1], [[i, -i], [i + 1, -i - 1]]] for i in range(0, 40, 2)
    ]


def test_expressions_need_named_columns():
    with pytest.raises(TypeError, match="named columns"):
        list(tl.DataLoader(Batches(3), transform=pl.col("id")))


def test_batches_before_a_failed_transform_are_delivered():
    dataset, seen = tl.from_arrow(pa.table({"id": np.arange(500)})).cache(), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(tl.DataLoader(dataset, transform=lambda b: 1 // (b["id"].item() - 300)))
    assert len(seen) == 300


def draw(_):
    return int(tl.batch_rng().integers(2**62))


@WORKERS
@pytest.mark.parametrize("source", ["batches", "table"])
def test_batch_rng_depends_on_seed_epoch_rank_and_batch_alone(source, workers):
    def run(seed=0, rank=0, **options):
        loader = tl.DataLoader(dataset, seed=seed, shard=(rank, 2), transform=draw, **options)
        return [*loader, *loader]

    dataset = Batches(60) if source == "batches" else tl.from_arrow(table(np.arange(60))).cache()
    numbers = run(**workers)
    assert numbers == run(num_workers=0)
    assert len({*numbers, *run(seed=1), *run(rank=1)}) == 180


def test_the_dataset_and_transform_share_one_stream_of_numbers():
    [(first, second)] = tl.DataLoader(Batches(1, draw), transform=lambda n: (n, draw(n)))
    assert first != second
    with pytest.raises(RuntimeError, match="only while"):
        tl.batch_rng()
