import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from source_checks import read

import tabload as tl
from tabload.errors import SchemaError, StateError

ROWS = 300
VIEWS = {
    "whole": lambda d: d,
    "split": lambda d: d.train_test_split(0.3, seed=0)["test"],
    "slice": lambda d: d.select(range(50, 120)),
    "repeats": lambda d: d.select([299, 3, 3, 0]),
    "nothing": lambda d: d.select([]),
    "chain": lambda d: d.shuffle(1).filter(lambda row: row["label"]).shard(2, 1),
    "columns": lambda d: d.shuffle(1).select_columns(["text", "id"]).rename_column("id", "*"),
    "format": lambda d: d.with_format(None, columns=["id"]),
    "concatenated": lambda d: datasets.concatenate_datasets([d.shuffle(2), d.select(range(5))]),
}


def mapped(path, columns, batch_rows):
    table = pa.table(columns)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, batch_rows)
    return datasets.Dataset.from_file(str(path))


@pytest.fixture
def saved(tmp_path):
    columns = {
        "id": range(ROWS),
        "label": np.arange(ROWS) % 2,
        "text": [None if i % 7 == 0 else "word" * (i % 9) for i in range(ROWS)],
        "tokens": [list(range(i % 4)) for i in range(ROWS)],
    }
    return mapped(tmp_path / "data.arrow", columns, 32)


def ids(loader):
    return [i for batch in loader for i in batch["id"].tolist()]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_it_has_the_rows_and_columns_that_the_dataset_shows(saved, tmp_path, view):
    theirs = view(saved)
    ours = tl.from_arrow(theirs)
    for one in (ours, ours.cache(), ours.cache(tmp_path / "c"), pickle.loads(pickle.dumps(ours))):
        assert one.to_polars().to_dict(as_series=False) == theirs[:]
    assert read(ours._table, columns=[]).height == len(theirs)


@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_shuffles_and_resuming(saved, shuffle):
    def loader(seed):
        split = saved.train_test_split(0.3, seed=seed)["train"]
        return tl.DataLoader(tl.from_arrow(split), batch_size=16, shuffle=shuffle, seed=0)

    whole, first, resumed = ids(loader(0)), loader(0), loader(0)
    assert sorted(whole) == sorted(saved.train_test_split(0.3, seed=0)["train"]["id"])
    batches = iter(first)
    start = next(batches)["id"].tolist()
    resumed.load_state_dict(first.state_dict())
    assert start + ids(resumed) == whole
    with pytest.raises(StateError):  # noqa: PT012
        (other := loader(1)).load_state_dict(first.state_dict())
        ids(other)


def test_a_cache_goes_by_the_values_and_the_indices(saved, tmp_path):
    def entry(dataset):
        return tl.from_arrow(dataset).cache(tmp_path / "c").cache_path

    edited = datasets.Dataset.from_dict(saved[:] | {"id": [*range(ROWS - 2), -1, ROWS - 1]})
    assert entry(saved.shuffle(0)) == entry(saved.shuffle(0))
    assert len({*map(entry, [saved, saved.shuffle(0), saved.shuffle(1), edited])}) == 4


def test_string_views(tmp_path):
    text = pa.array(["long enough to lie apart", None, "c"], pa.string_view())
    theirs = mapped(tmp_path / "a.arrow", {"id": [0, 1, 2], "text": text}, 2).select([2, 0, 1])
    assert tl.from_arrow(theirs).to_polars().to_dict(as_series=False) == theirs[:]


def test_a_mapped_dataset_is_not_copied(tmp_path):
    columns = {"id": np.arange(100_000), "text": pa.repeat("x" * 300, 100_000)}
    theirs = mapped(tmp_path / "big.arrow", columns, 1000).shuffle(0)
    size, before = theirs.data.nbytes, pa.total_allocated_bytes()
    ours = tl.from_arrow(theirs)
    assert ours[:5]["id"].tolist() == theirs[:5]["id"]
    assert pa.total_allocated_bytes() - before < size / 100
    assert len(pickle.dumps(ours)) < size / 20  # the indices and a path
    assert ours.select(pl.col("id")).to_polars()["id"].to_list() == theirs[:]["id"]


@pytest.mark.parametrize("convert", [datasets.Dataset.from_pandas, pa.Table.from_pandas])
def test_the_index_of_a_pandas_split_is_not_stacked_in_silence(convert):
    dataset = tl.from_arrow(convert(pd.DataFrame({"a": [5, 6, 7], "y": 0}).iloc[[2, 0, 1]]))
    with pytest.warns(UserWarning, match="'__index_level_0__'.*pandas index"):
        dataset.select(x=tl.stack(pl.exclude("y")))


def test_what_is_not_one_table_says_what_to_do(saved):
    with pytest.raises(TypeError, match=r"\['a', 'b'\].*from_arrow\(dataset\['a'\]\)"):
        tl.from_arrow(datasets.DatasetDict(a=saved, b=saved))
    with pytest.raises(SchemaError, match=r"tl\.from_arrow"):
        tl.from_dict(datasets.DatasetDict(a=saved))
    with pytest.raises(TypeError, match="without streaming=True"):
        tl.from_arrow(saved.to_iterable_dataset())
    with pytest.raises(ValueError, match=r"transform.*dataset\.map"):
        tl.from_arrow(saved.with_transform(dict))
