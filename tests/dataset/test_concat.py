"""`tl.concat` against polars' own."""

import tempfile
from datetime import datetime
from pathlib import Path

import polars as pl
import psutil
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, rows, rows_of_two_ranks
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import SchemaError

c = pl.col


def frame_of(first, count):
    n = pl.int_range(first, first + count)
    return pl.select(
        id=n, word=pl.when(n % 40 > 0).then(n.cast(pl.String)), items=pl.int_ranges(n % 3)
    )


def part(kind, frame, folder):
    frame.write_parquet(path := folder / f"{len(list(folder.iterdir()))}.parquet", row_group_size=7)
    table = tl.scan_parquet(path)
    return {
        "file": lambda: table,
        "frame": lambda: tl.from_polars(frame.select("items", "word", c("id").cast(pl.Int16))),
        "function": lambda: table.map_batches(pl.DataFrame.clone),
        "memory": table.cache,
        "disk": lambda: table.cache(folder / "cache"),
        "view": lambda: tl.from_polars(frame.reverse()).cache().sort("id"),
        "wider": lambda: table.with_columns(other=1.5).cache().select(frame.columns),
    }[kind]()


kinds = st.sampled_from(["file", "frame", "function", "memory", "disk", "view", "wider"])


@examples(15)
@given(
    st.lists(st.tuples(kinds, st.sampled_from([0, 1, 30, 45])), max_size=3),
    st.sampled_from(["file", "memory", "disk"]),
    st.sampled_from([False, True, "window"]),
    st.sampled_from(["as it is", "filtered", "cached"]),
)
def test_it_streams_filters_caches_shards_and_resumes(others, first, shuffle, then):
    with tempfile.TemporaryDirectory() as name:
        folder, layout = Path(name), [(first, 50), *others]
        frames = [frame_of(100 * i, count) for i, (_, count) in enumerate(layout)]
        table = tl.concat(part(k, f, folder) for (k, _), f in zip(layout, frames, strict=True))
        expected = pl.concat(frames)
        if then != "as it is":
            table, expected = (t.filter(c("id") % 5 > 0) for t in (table, expected))
        table = table.cache(folder / "cache") if then == "cached" else table
        assert_frame_equal(table.to_polars(), expected)
        assert rows([table[[31, 0, 7]]]) == expected[[31, 0, 7]].to_dicts()

        got = rows_of_two_ranks(table, 8, shuffle)
        assert sorted(got, key=lambda row: row["id"]) == expected.to_dicts()


def test_types_widen_as_those_of_files_do(tmp_path):
    time = datetime(2026, 1, 2)
    a = pl.DataFrame({"n": [1], "t": [time], "s": [{"a": 1, "b": 2}], "z": [None]})
    a = a.cast({"n": pl.Int8, "t": pl.Datetime("ms")})
    b = pl.DataFrame({"z": ["x"], "s": [{"b": 3, "a": 4}], "t": [time], "n": [0.5]})
    a.write_parquet(tmp_path / "a.parquet"), b.write_parquet(tmp_path / "b.parquet")
    table = tl.concat([tl.from_polars(a), tl.from_polars(b)])
    assert_frame_equal(table.to_polars(), tl.scan_parquet(tmp_path).to_polars())
    assert table.to_polars()["s"].to_list() == [{"a": 1, "b": 2}, {"a": 4, "b": 3}]


def test_stacks_survive_and_must_agree(tmp_path):
    table = tl.from_polars(pl.DataFrame({"a": [1.0], "b": [2.0]}))
    one, other = table.select(x=tl.stack("a", "b")), table.select(x=tl.stack("b", "a"))
    for both in (tl.concat([one, one]), tl.concat([one, one.cache()]).cache(tmp_path)):
        assert (both.stacks, both[:]["x"].tolist()) == ({"x": ["a", "b"]}, [[1, 2], [1, 2]])
    with pytest.raises(SchemaError, match="same order"):
        tl.concat([one, other])


def test_bad_parts_are_named():
    table = tl.from_polars(pl.DataFrame({"a": [1], "b": ["x"]}))
    for parts, error, message in [
        ([table, table.select("a")], SchemaError, "'b' is in dataset 0 but missing from dataset 1"),
        ([table, table.with_columns(a="b")], SchemaError, "String in dataset 1 but Int64"),
        ([table, table.with_columns(tl.arrow("a"))], SchemaError, "tl.arrow"),
        ([], ValueError, "at least one"),
        (table, TypeError, "list"),
        ([table.to_polars()], TypeError, "from_polars"),
    ]:
        with pytest.raises(error, match=message):
            tl.concat(parts)


def test_cached_parts_are_not_copied():
    big = tl.from_polars(pl.select(id=pl.int_range(2_000_000))).cache()
    len(big)
    before = psutil.Process().memory_info().rss
    extra = tl.from_polars(pl.DataFrame({"id": [-1]}))
    assert len(next(iter(tl.DataLoader(tl.concat([big] * 40 + [extra]), 9, True)))["id"]) == 9
    assert psutil.Process().memory_info().rss - before < 200 << 20  # a copy has 640 MB


def test_a_long_run_of_concatenations():
    table = one = tl.from_polars(pl.DataFrame({"id": [7]}))
    for _ in range(400):
        table = tl.concat([table, one])
    assert ids(tl.DataLoader(table, 100, True)) == [7] * 401
