"""Files that a filter rules out by partition are not opened, and count for nothing."""

import json
import pickle
from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest
from plain import ids
from polars.testing import assert_frame_equal
from torch.utils.data import Subset

import tabload as tl
from tabload.errors import SchemaError, SourceError, StateError

c = pl.col
FLIGHTS = Path(__file__).parents[2] / "data" / "flights"
STATES = Path(__file__).parents[1] / "fixtures" / "state-v1-partitions.json"


def write(root, day, stored=None, **columns):
    (root / f"day={day}").mkdir(parents=True)
    frame = pl.select(id=pl.int_range(50) + 100 * len(list(root.iterdir())), **columns)
    frame = frame if stored is None else frame.with_columns(day=stored)
    frame.write_parquet(root / f"day={day}" / "0.parquet")


def spoil(root, day):
    (root / f"day={day}").mkdir()
    (root / f"day={day}" / "0.parquet").write_bytes(b"PAR1 still being written")


PIPELINES = [
    lambda t: t.filter(c("day").is_between(2, 3)),
    lambda t: t.filter(c("day") >= 2).filter(c("day") < 4, c("id") % 2 == 0),
    lambda t: t.filter((c("day") % 8).is_in([2, 3]) & (c("id") > 110)),
    lambda t: t.select(n=c("day"), id=c("id") + 1).filter(c("id") > 0).filter(n=3),
    lambda t: t.with_columns(c("day").cast(pl.String) + "th").filter(day="2th"),
    lambda t: t.filter(c("day").is_in(pl.Series([2, 3]).implode())),
    lambda t: (pl if isinstance(t, pl.LazyFrame) else tl).concat([t, t]).filter(day=2),
]


@pytest.mark.parametrize("steps", PIPELINES)
@pytest.mark.parametrize("shuffle", [False, True, "window"])
def test_other_partitions_change_neither_key_nor_state(steps, shuffle, tmp_path):
    root = tmp_path / "log"
    write(root, 2), write(root, 3)
    expected = steps(pl.scan_parquet(root)).collect()
    entry = steps(tl.scan_parquet(root)).cache(tmp_path / "cache").cache_path
    next(batches := iter(loader := tl.DataLoader(steps(tl.scan_parquet(root)), 10, shuffle)))
    state, rest = loader.state_dict(), ids(batches)
    spoil(root, 1), spoil(root, 4), write(root, 5, other=pl.lit("x"))
    table = pickle.loads(pickle.dumps(steps(tl.scan_parquet(root))))
    assert_frame_equal(table.to_polars(), expected)
    assert table.cache(tmp_path / "cache").cache_path == entry
    (resumed := tl.DataLoader(table, 10, shuffle)).load_state_dict(state)
    assert ids(resumed) == rest
    with pytest.raises(SourceError, match="day=1"):
        len(tl.scan_parquet(root))


@pytest.mark.parametrize(
    "steps",
    [
        lambda t: t.filter(c("day") == 2, c("id") > c("id").mean() - 20),
        lambda t: t.filter(c("day") == c("day").max()),
        lambda t: t.with_columns(c("id").cum_sum()).filter(day=2),
        lambda t: t.with_columns(c("day") + 1).filter(day=2),
        lambda t: t.select(day=c("id") // 100 + 1).filter(day=2),
        lambda t: t.head(60).filter(day=2),
        lambda t: t.filter((c("day") == 2) | (c("id") == 101)),
        lambda t: t.filter(pl.any_horizontal(pl.all() == 101)),
        lambda t: t.filter(c("day") > 9),
    ],
)
def test_files_that_still_matter_are_kept(steps, tmp_path):
    for day in (1, 2, 3):
        write(tmp_path, day)
    expected = steps(pl.read_parquet(tmp_path))
    assert_frame_equal(steps(tl.scan_parquet(tmp_path)).to_polars(), expected)


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([1, 2, 10], dtype=pl.Int8),
        pl.Series(["1", "10", "2"]),  # in the order of text, which is not that of numbers
        pl.Series(["2026-01-01", "2026-01-02", "2026-01-03"]),
        pl.Series([date(2026, 1, day) for day in (1, 2, 3)]),
        pl.Series([datetime(2026, 1, 1, hour) for hour in (1, 2, 3)]),
    ],
)
def test_a_key_that_files_also_store_is_judged_in_their_type(values, tmp_path):
    for value in values[:2]:
        write(tmp_path, value, pl.lit(value, values.dtype))
    spoil(tmp_path, values[2])
    table = tl.scan_parquet(tmp_path).filter(c("day") <= pl.lit(values[1], values.dtype))
    assert (
        table.to_polars()["day"].unique(maintain_order=True).equals(values[:2], check_dtypes=True)
    )


def test_stored_values_win_over_folders_that_contradict_them(tmp_path):
    write(tmp_path, 1, pl.lit(2)), write(tmp_path, 2, pl.lit(1))
    assert ids([tl.scan_parquet(tmp_path).filter(day=2)[:]]) == list(range(100, 150))


def test_inserted_columns_and_key_types_still_come_from_every_file(tmp_path):
    write(tmp_path, 1), write(tmp_path, "late", extra=pl.lit(1.5))
    table = tl.scan_parquet(tmp_path, missing_columns="insert").filter(day="1")
    assert table.schema == {"id": pl.Int64, "extra": pl.Float64, "day": pl.String}
    assert table.to_polars()["extra"].null_count() == len(table) == 50
    assert len(tl.scan_parquet(tmp_path).filter(day="1")) == 50


def test_steps_are_checked_at_once(tmp_path):
    write(tmp_path, 1), write(tmp_path, 2)
    for step in (lambda t: t.select("nope"), lambda t: t.filter(day=1).filter(nope=1)):
        with pytest.raises(SchemaError, match="nope"):
            step(tl.scan_parquet(tmp_path))


def summer(month=7):
    flights = tl.scan_parquet(FLIGHTS).select("month", "tailnum", id="flight")
    return flights.filter(c("month") == month, c("id") < 300)


LOADERS = {
    "streamed": lambda folder: (summer(), {"shuffle": "window", "window_rows": 700}),
    "cached": lambda folder: (summer().cache(folder), {"shuffle": True}),
    "subset": lambda folder: (Subset(summer().cache(), range(5, 900)), {"shuffle": True}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_states_of_the_first_release_load(name, tmp_path):
    """It counted every file."""
    saved, (dataset, options) = json.loads(STATES.read_text())[name], LOADERS[name](tmp_path)
    (loader := tl.DataLoader(dataset, 100, **options)).load_state_dict(saved["state"])
    assert next(iter(loader))["id"].tolist() == saved["next"]
    with pytest.raises(StateError, match="other data"):
        tl.DataLoader(summer(8), 100, **options).load_state_dict(saved["state"])


def test_filters_that_choose_other_rows_get_other_entries(tmp_path):
    for day in (1, 2, 3):
        write(tmp_path / "log", day)
    for days, least in [([1], 0), ([2], 0), ([1, 2], 0), ([1, 2], 120), ([9], 0), ([1], 0)]:
        predicate = c("day").is_in(days) & (c("id") >= least)
        cached = tl.scan_parquet(tmp_path / "log").filter(predicate).cache(tmp_path / "cache")
        assert_frame_equal(cached.to_polars(), pl.read_parquet(tmp_path / "log").filter(predicate))


def test_a_table_that_is_wholly_ruled_out_counts_for_nothing(tmp_path):
    def both():
        tables = [tl.scan_parquet(tmp_path / name).select("id", "day") for name in ("old", "new")]
        return tl.concat(tables).filter(c("day") > 5, c("id") > 120)

    write(tmp_path / "old", 2), write(tmp_path / "new", 6)
    entry, state = both().cache(tmp_path / "c").cache_path, tl.DataLoader(both()).state_dict()
    spoil(tmp_path / "old", 0), write(tmp_path / "old", 1)
    assert both().cache(tmp_path / "c").cache_path == entry
    (loader := tl.DataLoader(both(), shuffle=False)).load_state_dict(state)
    assert ids(loader) == list(range(121, 150))


@pytest.mark.parametrize("kind", [pl.Int8, pl.String])
def test_a_window_over_stored_keys_is_reused_only_if_they_agree_with_the_folders(kind, tmp_path):
    def window(last):
        return tl.scan_parquet(tmp_path / "log").filter(c("day") <= pl.lit(last, kind))

    write(tmp_path / "log", 1, pl.lit(1, kind))
    assert len({window(last).cache(tmp_path / "c").cache_path for last in (2, 3)}) == 1
    write(tmp_path / "log", 2, (2 + c("id") % 2).cast(kind))  # with late rows
    assert [len(window(last).cache(tmp_path / "c")) for last in (3, 2)] == [100, 75]


def test_types_that_are_open_or_were_seen_come_from_every_file(tmp_path):
    write(tmp_path / "a", 1, x=pl.lit(None)), write(tmp_path / "a", 2, x=pl.lit(1.5))
    assert tl.scan_parquet(tmp_path / "a").filter(day=1).schema["x"] == pl.Float64
    write(tmp_path / "b", 1, x=pl.lit(1, pl.Int8)), write(tmp_path / "b", 2, x=pl.lit(1, pl.Int64))
    table = tl.scan_parquet(tmp_path / "b")
    assert table.schema["x"] == table.filter(day=1).schema["x"] == pl.Int64
