"""Tools and wrappers that were written for torch's loader."""

from collections import UserList
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from loader_datasets import FORKING, Stream, lists
from torch.utils import data

import tabload as tl

pytestmark = pytest.mark.filterwarnings(*FORKING)

TABLE = tl.from_polars(pl.DataFrame({"a": range(6), "b": range(10, 16)}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": data.WeightedRandomSampler([1, 1], 2)},
        {"batch_sampler": tl.WeightedBatchSampler([1, 1], 2)},
    ],
    ids=["plain", "torch's sampler", "our sampler"],
)
def test_a_raw_table_is_refused_whatever_the_sampler(options):
    class Frame(pd.DataFrame):
        pass

    kinds = {
        "from_pandas": [pd.DataFrame, Frame],
        "from_polars": [pl.DataFrame, pl.LazyFrame],
        "from_arrow": [pa.table, pa.record_batch],
        "from_dict": [dict, tl.Batch],
        "scan_parquet": [lambda _: "a.parquet", lambda _: Path("a")],
    }
    for call, makers in kinds.items():
        for make in makers:
            with pytest.raises(TypeError, match=call):
                tl.DataLoader(make({"a": [1, 2]}), **options)


def test_a_raw_table_that_torch_can_load_is_not_refused():
    class Columns(dict):
        def __getitem__(self, row):
            return self.get("a")[row]

    columns = {"a": [5, 6]}
    assert lists(tl.DataLoader(Columns(columns, b=[7, 8]), 2)) == [[5, 6]]
    assert [row.item() for row in tl.DataLoader(pl.DataFrame(columns), None)] == [5, 6]
    for table in pd.DataFrame(columns), pa.table(columns):
        assert [*map(len, tl.DataLoader(table, None, sampler=[slice(0, 2)]))] == [2]


def test_saving_state_at_every_step_reads_a_subsets_indices_once():
    class Indices(UserList):
        reads = 0

        def __array__(self, *_, **__):
            self.reads += 1
            return np.array(self.data)

    loader = tl.DataLoader(data.Subset(TABLE, indices := Indices([4, 2, 0])), num_workers=0)
    reads = [loader.state_dict() and indices.reads for _ in loader]
    assert reads == [reads[0]] * 3 != [0] * 3


def test_the_class_is_generic():
    class Mine(tl.DataLoader[torch.Tensor]):
        pass

    assert lists(Mine([1, 2], 2)) == lists(tl.DataLoader[torch.Tensor]([1, 2], 2)) == [[1, 2]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_the_loop_may_be_inside_a_compiled_function(shuffle):
    def epoch(loader):
        total = 0
        loader.set_epoch(len(loader))
        for batch in loader:
            total = total + batch["a"].sum()
        return total, loader.state_dict()["epoch"]

    torch.compiler.reset()
    loader = tl.DataLoader(TABLE, 2, shuffle, num_workers=0)
    assert torch.compile(epoch, backend="eager")(loader) == (15, 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_samplers_may_be_made_and_listed_inside_a_compiled_function():
    def rows(loader):
        return sum(map(sum, tl.GroupBatchSampler([0, 0, 1], 1))) + sum(loader.sampler)

    torch.compiler.reset()
    assert torch.compile(rows, backend="eager")(tl.DataLoader(TABLE, 2, True)) == 3 + 15


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize("shuffle", [True, "window"])
def test_ignites_deterministic_engine_resumes(shuffle):
    from ignite.engine import DeterministicEngine

    def run(start):
        seen = []
        engine = DeterministicEngine(lambda _, batch: seen.append(batch["a"].tolist()))
        engine.load_state_dict(
            {"iteration": start, "max_epochs": 3, "epoch_length": 3, "rng_states": None}
        )
        loader = tl.DataLoader(TABLE, 2, shuffle, num_workers=0)
        torch.manual_seed(0)
        engine.run(loader)
        return seen

    unbroken = run(0)
    assert sorted(row for batch in unbroken[:3] for row in batch) == list(range(6))
    assert unbroken[:3] != unbroken[3:6]
    assert run(4) == unbroken[4:]


@pytest.mark.parametrize(("shuffle", "shuffled"), [(None, True), (True, True), (False, False)])
def test_shuffle_switches_a_datapipes_shuffler(shuffle, shuffled):
    pipe = data.datapipes.iter.IterableWrapper(range(50)).shuffle()
    rows = list(tl.DataLoader(pipe, None, shuffle))
    assert sorted(rows) == list(range(50))
    assert (rows != sorted(rows)) == shuffled


def test_more_rows_than_an_iterable_claims_give_a_warning():
    class Unsplit(Stream):
        def __len__(self):
            return 4

    assert len([*tl.DataLoader(Unsplit([3, 1]), 2, num_workers=2)]) == 3
    with pytest.warns(UserWarning, match="reported to be 4"):
        list(tl.DataLoader(Unsplit([4, 4]), 2, num_workers=2))


@pytest.mark.parametrize("size", [2, 3])
def test_a_table_in_a_stack_dataset_is_read_by_the_batch(size):
    named = next(iter(tl.DataLoader(data.StackDataset(rows=TABLE, label=range(6)), size, True)))
    assert named["rows"]["a"].tolist() == named["label"].tolist()
    rows, labels = next(iter(tl.DataLoader(data.StackDataset(TABLE, range(6)), size)))
    assert (rows["b"] - 10).tolist() == labels.tolist() == list(range(size))


@pytest.mark.parametrize(
    "exprs",
    [
        [tl.stack("a", "b"), tl.stack("b", "a")],
        [pl.col("a").cast(pl.Datetime(unit)) for unit in ("ms", "us")],
    ],
    ids=["stacks", "units"],
)
def test_concatenated_tables_that_mean_different_things_warn(exprs):
    first, second = (TABLE.select(x=expr) for expr in exprs)
    assert next(iter(tl.DataLoader(first + first, 12))).num_rows == 12
    with pytest.warns(UserWarning, match="column 'x' holds"):
        next(iter(tl.DataLoader(first + second, 12)))
