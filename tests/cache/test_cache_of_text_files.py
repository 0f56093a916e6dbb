"""A LazyFrame over local CSV or JSON is cached by its files."""

import io
import os
import pickle

import polars as pl
import pytest

import tabload as tl
from tabload.errors import CacheError, SourceError


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    write("in/1.csv", 1)


def write(path, value):
    frame = pl.DataFrame({"a": [value], "b": [0]})
    (frame.write_csv if path.endswith("csv") else frame.write_ndjson)(path)


def entry(query, **options):
    cached = tl.from_polars(query).cache("cache", **options)
    assert cached.to_polars().equals(query.collect())
    return cached.cache_path


@pytest.mark.parametrize(
    ("scan", "source", "kind"),
    [
        (pl.scan_csv, "in", "csv"),
        (pl.scan_csv, "in/*.csv", "csv"),
        (pl.scan_ndjson, "in/*l", "jsonl"),
    ],
)
def test_a_changed_added_or_removed_file_rebuilds(scan, source, kind):
    write(first := f"in/1.{kind}", 1)
    seen = [entry(scan(source))]
    assert entry(scan(source)) == seen[0]
    old = os.stat(first)
    write(first, 2)
    os.utime(first, ns=(old.st_atime_ns, old.st_mtime_ns))
    seen.append(entry(scan(source)))
    write(f"in/2.{kind}", 3)
    seen.append(entry(scan(source)))
    os.remove(first)
    assert len({*seen, entry(scan(source))}) == 4


def test_options_steps_and_frames_count():
    def queries():
        scan = pl.scan_csv("in")
        return [
            scan,
            pl.scan_csv("in", null_values="1"),
            pl.scan_csv("in", schema_overrides={"a": pl.Int8}),
            pl.scan_csv("in", with_column_names=lambda names: names[::-1]),
            scan.filter(pl.col("a") > 1),
            *(scan.join(pl.LazyFrame({"a": [1], "c": [c]}), on="a") for c in (1, 2)),
        ]

    entries = [entry(query) for query in queries()]
    assert len(set(entries)) == len(entries)
    assert [entry(query) for query in queries()] == entries


def test_a_hit_does_not_run_the_query(monkeypatch):
    path = entry(pl.scan_csv("in"))
    for name in ("collect", "collect_batches"):
        monkeypatch.delattr(pl.LazyFrame, name)
    assert tl.from_polars(pl.scan_csv("in")).cache("cache").cache_path == path


def test_a_query_that_has_listed_its_files_or_read_their_header_poisons_nothing():
    early = tl.from_polars(pl.scan_csv("in"))
    write("in/2.csv", 2)
    assert early.cache("cache")[:]["a"].tolist() == [1]
    entry(pl.scan_csv("in"))
    early = tl.from_polars(pl.scan_csv("in/1.csv", infer_schema=True).select(pl.col("a") * 1.0))
    pl.DataFrame({"b": [5], "a": [6]}).write_csv("in/1.csv")
    len(early.cache("cache"))
    entry(pl.scan_csv("in/1.csv").select(pl.col("a") * 1.0))


def test_rows_that_were_read_before_a_change_are_not_cached():
    dataset = tl.from_polars(pl.scan_csv("in"))
    assert dataset[:]["a"].tolist() == [1]
    write("in/1.csv", 2)
    with pytest.raises(SourceError, match="files have changed"):
        dataset.cache("cache")
    assert dataset[:]["a"].tolist() == [1]


def test_a_change_between_the_key_and_the_run_is_an_error():
    dataset = tl.from_polars(pl.scan_csv("in"))
    dataset.cache("cache")
    write("in/1.csv", 2)
    with pytest.raises(SourceError, match="files have changed"):
        dataset.to_polars()
    assert dataset.cache("cache")[:]["a"].tolist() == [2]


def test_a_cache_that_is_pickled_before_it_is_built():
    cached = pickle.loads(pickle.dumps(tl.from_polars(pl.scan_csv("in")).cache("cache")))
    assert cached[:]["a"].tolist() == [1]


def test_a_version_stands_in_for_the_files():
    path = entry(pl.scan_csv("in"), version=1)
    write("in/1.csv", 1)
    assert entry(pl.scan_csv("in"), version=1) == path


def test_other_queries_still_need_a_version():
    scan = pl.scan_csv("in")
    scan.sink_parquet("a.parquet")
    for query in (
        pl.scan_csv(io.BytesIO(b"a\n1\n")),
        pl.concat([scan, pl.scan_parquet("a.parquet")]),
        scan.map_batches(lambda frame: frame),
        scan.select(pl.col("a").map_batches(abs, pl.Int64)),
    ):
        with pytest.raises(CacheError, match="version="):
            tl.from_polars(query).cache("cache")
