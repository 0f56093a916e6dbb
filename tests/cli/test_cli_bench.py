import itertools
import sys

import numpy as np
import polars as pl
import pytest
import torch

import tabload as tl
from tabload.benchmark import sample
from tabload.benchmark.items import TableItems
from tabload.benchmark.timing import time_epoch

QUICK = ("--seconds", "0.2", "--batch-size", "64")


class Squares:
    def __len__(self):
        return 200

    def __getbatch__(self, rows):
        return {"x": rows**2}


def test_raw_files_need_no_preparing(cli, messy, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    chart = tmp_path / "chart.svg"
    run = cli("bench", messy, *QUICK, "--json", "--chart", chart, "--directory", scratch)
    assert (run.status, run.err, run.json["rows"]) == (0, "", 600)
    assert [r["tabload"] for r in run.json["results"]] == [False, False, True, True, True]
    assert all(r["rows_per_second"] > 0 for r in run.json["results"])
    filled, kept, stacked = run.json["notes"][:3]
    assert filled.endswith(": count, flag, seen.")
    assert kept.endswith(": holes.")
    assert stacked.endswith(": 2 int64 columns.")
    assert "tabload, cached on disk" in chart.read_text()
    assert not any(scratch.iterdir())


def test_a_table_of_one_row_with_odd_names(cli, tmp_path):
    pl.DataFrame({"^a$": [None], "b c": [1]}, {"^a$": pl.Int8, "b c": pl.Int8}).write_parquet(
        tmp_path / "t.parquet"
    )
    run = cli("bench", tmp_path, *QUICK)
    assert (run.status, run.err) == (0, "")
    assert "few batches" in run.out


def test_a_table_beyond_memory_is_measured_on_its_first_rows(monkeypatch):
    monkeypatch.setattr(sample, "available_bytes", lambda: 64_000)
    part, [note] = sample.sample(tl.from_polars(pl.select(x=pl.int_range(5000))), 60)
    assert part.to_polars()["x"].to_list() == list(range(1000))
    assert note == "Used the first 1,000 of 5,000 rows, to bound memory."


def test_nulls_are_looked_for_in_the_form_that_a_column_was_given():
    frame = pl.DataFrame({"events": [[{"at": 1}, {"at": None}], []], "id": [None, 1]})
    table = tl.from_polars(frame).select(tl.tensor("events"), tl.arrow("id"))
    part, [note] = sample.sample(table, 60)
    assert note.endswith("nulls inside: events.")
    assert part[:]["id"].to_pylist() == [None, 1]


def test_the_baseline_delivers_the_same_values(messy):
    table = tl.scan_parquet(messy).select("point", "items", "name")
    items, rows = TableItems(table[:], 600), [5, 0, 402, 5]
    point, lists, names = items.collate([items[row] for row in rows])
    expected = pl.read_parquet(messy)[rows]
    assert point.tolist() == expected["point"].to_list()
    assert [x.tolist() for x in lists.values.split(lists.lengths.tolist())] == (
        expected["items"].to_list()
    )
    assert names.to_pylist() == expected["name"].to_list()


@pytest.mark.parametrize(
    "dataset",
    [Squares(), [(np.float32(i), i) for i in range(200)], set(range(200))],
    ids=["batches", "items", "iterable"],
)
def test_any_dataset_from_python(dataset):
    state = torch.get_rng_state()
    report = tl.bench(dataset, batch_size=16, seconds=0.2)
    assert [result.error for result in report.results] == [None] * len(report.results)
    assert str(report).startswith("200 rows in batches of 16")
    assert torch.equal(state, torch.get_rng_state())


def test_a_mode_that_fails_fails_the_command(cli, messy, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tabload.cache.writer._write_all", full)
    run = cli("bench", messy, "--columns", "id", *QUICK)
    assert (run.status, run.err) == (1, "tabload: error: tabload, cached on disk failed\n")
    assert "No space left" in run.out


@pytest.mark.parametrize(("seconds", "whole"), [(10, False), (60, True), (1000, True)])
def test_an_estimate_equals_the_whole_epoch_of_a_steady_loader(seconds, whole):
    now = 0

    def epoch():
        nonlocal now
        for wait in itertools.chain([51], [1] * 99):
            now += wait
            yield None

    timing = time_epoch(epoch, 3000, 30, seconds, lambda: now)
    assert (timing.rows_per_second, timing.first_batch_seconds) == (3000 / 150, 51)
    assert timing.whole == whole


def test_bad_input(cli, messy, tmp_path, monkeypatch):
    for option in ("--seconds=nan", "--batch-size=0", "--chart=a.txt", "--chart=absent/a.png"):
        assert cli("bench", messy, option).status == 2
    pl.DataFrame(schema={"a": pl.Int8}).write_parquet(tmp_path / "empty.parquet")
    assert "no rows" in cli("bench", tmp_path / "empty.parquet").err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    run = cli("bench", messy, "--chart", tmp_path / "a.png")
    assert (run.status, "pip install matplotlib" in run.err) == (1, True)
    with pytest.raises(TypeError, match="scan_parquet"):
        tl.bench(messy)
    with pytest.raises(TypeError, match="from_polars"):
        tl.bench(pl.DataFrame({"a": [1]}))
