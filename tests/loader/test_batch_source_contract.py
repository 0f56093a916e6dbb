"""What the loader asks of a `BatchSource`, checked for every adapter and wrapper.

Each case is a dataset whose row `i` holds the id `expected[i]`. A new adapter needs a case.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from loader_datasets import Batches, Items
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate

import tabload as tl
from tabload.batch.allocation import fresh
from tabload.batch_source import BatchSource
from tabload.loader.adapters import adapt

ROWS = 60
ALL = list(range(ROWS))
EVEN, BACKWARDS = ALL[::2], ALL[::-3]


def row(key):
    return {"id": key}


def table(rows=ROWS):
    return tl.from_polars(pl.DataFrame({"id": range(rows)}))


def files(folder, rows):
    if not (path := folder / f"{rows}.parquet").exists():
        pl.DataFrame({"id": range(rows)}).write_parquet(path, row_group_size=7)
    return tl.scan_parquet(path)


def tensors(rows):
    return TensorDataset(torch.arange(rows))


# By name: the dataset, from a folder and a number of rows, and its ids when that number is ROWS.
CASES = {
    "files": (files, ALL),
    "steps": (lambda f, n: files(f, n).filter(pl.col("id") % 2 == 0), EVEN),
    "memory cache": (lambda f, n: files(f, n).cache(), ALL),
    "view of a disk cache": (
        lambda f, n: files(f, n).cache(f / "cache").sort("id", descending=True),
        ALL[::-1],
    ),
    "__getbatch__": (lambda f, n: Batches(n, row), ALL),
    "__getitem__": (lambda f, n: Items(n, row), ALL),
    "tensors": (lambda f, n: tensors(n), ALL),
    "ascending subset": (lambda f, n: Subset(files(f, n), range(0, n, 2)), EVEN),
    "reordering subset": (lambda f, n: Subset(table(n), range(n - 1, 0, -3)), BACKWARDS),
    "subset of items": (lambda f, n: Subset(Items(n, row), range(0, n, 2)), EVEN),
    "subset of tensors": (lambda f, n: Subset(tensors(n), range(0, n, 2)), EVEN),
    "concatenated tables": (lambda f, n: files(f, n) + table(0) + table(5).cache(), ALL + ALL[:5]),
    "concatenated tensors": (lambda f, n: tensors(n) + tensors(5), ALL + ALL[:5]),
    "concatenated kinds": (
        lambda f, n: ConcatDataset([table(n), Batches(3, row), Items(2, row)]),
        ALL + ALL[:3] + ALL[:2],
    ),
    "nested wrappers": (
        lambda f, n: Subset(table(4) + Subset(files(f, n), range(0, n, 2)), range(4, 4 + n // 2)),
        EVEN,
    ),
    "stack": (lambda f, n: StackDataset(first=table(n), second=Items(n, row)), ALL),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    make, expected = CASES[request.param]
    folder = tmp_path_factory.mktemp("source")
    return lambda rows=ROWS: adapt(make(folder, rows), default_collate, batched=True), expected


def ids_in(batch):
    while not isinstance(batch, torch.Tensor):
        batch = batch[0] if isinstance(batch, list) else next(iter(batch.values()))
    return batch.tolist()


def take(source, rows):
    return ids_in(source.batch(source.keys(np.array(rows, np.int64))))


def test_every_kind_of_source_has_a_case(tmp_path):
    def concrete(kind):
        below = {leaf for child in kind.__subclasses__() for leaf in concrete(child)}
        return below or {kind}

    def used(source):
        inner = [*getattr(source, "parts", ()), getattr(source, "tensors", None)]
        return {type(source)}.union(*(used(part) for part in inner if part is not None))

    sources = [adapt(make(tmp_path, ROWS), default_collate, True) for make, _ in CASES.values()]
    sources.append(adapt(Items(1), default_collate, batched=False))  # see the last test
    sources.append(adapt(tl.mix([table()], [1]), default_collate, True))  # see test_mix.py
    assert concrete(BatchSource) <= set().union(*map(used, sources))


@pytest.mark.parametrize("opened", [False, True])
@examples(8)
@given(data=st.data())
def test_it_gives_the_rows_asked_for_in_their_order(case, opened, data):
    make, expected = case
    source = make()
    if opened:
        source.open(randomly=True)
    assert len(source) == len(expected)
    rows = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=20))
    assert take(source, rows) == [expected[i] for i in rows]


def test_a_group_of_batches_equals_each_on_its_own(case):
    make, expected = case
    source, rows = make(), np.array([5, 0, 19, 5, 7, 1])
    sizes = [3, 1, 2] if source.groups_batches else [6]
    batches = [ids_in(batch) for batch in source.take(source.keys(rows), sizes, fresh)]
    assert batches == [
        part.tolist() for part in np.split(np.array(expected)[rows], np.cumsum(sizes))[:-1]
    ]


def test_a_batch_is_the_users_to_write_to(case):
    make, expected = case
    source = make()
    source.open(randomly=True)
    batch = source.batch(source.keys(np.arange(5)))
    for tensor in torch.utils._pytree.tree_leaves(batch):
        tensor.fill_(-1)
    assert take(source, range(5)) == expected[:5]


def test_its_frame_has_the_same_rows_or_it_says_why_not(case):
    make, expected = case
    source, rows = make(), np.array([9, 2, 2])
    if isinstance(source.batch(source.keys(rows)), list):
        with pytest.raises(TypeError, match="need named columns"):
            source.frame(source.keys(rows))
        return
    column = source.frame(source.keys(rows)).to_series()
    column = column.struct.field("id") if column.dtype == pl.Struct else column
    assert column.to_list() == [expected[i] for i in rows]


def test_its_table_if_any_has_the_same_rows(case):
    make, expected = case
    source = make()
    scannable = source.as_table()
    if scannable is None:
        assert not source.groups_batches or expected == BACKWARDS
    else:
        assert pl.concat(scannable.scan(3, len(source), ["id"]))["id"].to_list() == expected[3:]


def test_its_identity_follows_its_rows_and_survives_opening_and_pickling(case):
    make, expected = case
    source = make()
    identity = source.identity()
    assert make().identity() == identity != make(ROWS + 6).identity()
    source.open(randomly=True)
    copy = pickle.loads(pickle.dumps(source))
    assert source.identity() == copy.identity() == identity
    assert take(copy, [3, 1]) == [expected[3], expected[1]]


def test_threads_may_share_it_from_its_first_use(case):
    make, expected = case
    source, picks = make(), [[i, i + 1, 0] for i in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda rows: take(source, rows), picks))
    assert results == [[expected[i] for i in rows] for rows in picks]


def test_without_batching_a_key_is_one_item_or_one_batch():
    items = adapt(Items(5, row), dict, batched=False)
    assert list(items.take(items.keys(np.array([3])), [1], fresh)) == [{"id": 3}]
    batches = adapt(Batches(5, row), default_collate, batched=False)
    assert [ids_in(batch) for batch in batches.take([4, 1], [1], fresh)] == [[4, 1]]
