"""`sliding` against windows that are cut from Python lists."""

import tempfile
from itertools import groupby

import numpy as np
import polars as pl
import psutil
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import rows_of_two_ranks, values

import tabload as tl
from tabload.errors import NullValueError, SchemaError, StateError

c = pl.col


def log(seed, is_text, is_sorted):
    rng = np.random.default_rng(seed)
    user = pl.Series(rng.choice([3, 20, 100, 7], 70, p=[0.5, 0.3, 0.17, 0.03]))
    frame = pl.DataFrame({"user": user.replace(7, None), "time": rng.integers(40, size=70)})
    frame = frame.with_row_index("id").with_columns(
        c("user").cast(pl.String if is_text else pl.Int32),
        c("time").cast(pl.Datetime("ms")),
        a=c("id") * 0.5,
        note=c("id").cast(pl.String),
    )
    return frame.sort("user", "time", maintain_order=True) if is_sorted else frame


def by_hand(frame, length, stride, pad):
    ordered = frame.sort("user", "time", maintain_order=True).with_columns(c("time").to_physical())
    for user, series in groupby(ordered.to_dicts(), lambda row: row["user"]):
        series = list(series)
        for end in range(0 if pad else length - 1, len(series), stride):
            run = series[max(end + 1 - length, 0) : end + 1]
            blank = length - len(run)
            yield {
                "user": user,
                "id": run[-1]["id"],
                "note": run[-1]["note"],
                "time": [0] * blank + [row["time"] for row in run],
                "x": [[0, 0]] * blank + [[row["a"], row["id"]] for row in run],
            } | ({"mask": [False] * blank + [True] * len(run)} if pad else {})


@examples(25)
@given(
    st.tuples(st.integers(0, 99), st.booleans(), st.booleans()),
    st.tuples(st.integers(1, 9), st.integers(1, 3), st.booleans()),
    st.sampled_from(["files", "memory", "disk"]),
    st.sampled_from([False, True, "window"]),
    st.sampled_from(["as it is", "filtered", "computed"]),
)
def test_windows_equal_those_cut_by_hand(data, shape, route, shuffle, then):
    frame, (length, stride, pad) = log(*data), shape
    expected = list(by_hand(frame, *shape))
    with tempfile.TemporaryDirectory() as folder:
        (
            frame[:33].write_parquet(f"{folder}/0.parquet"),
            frame[33:].write_parquet(f"{folder}/1.parquet"),
        )
        table = tl.scan_parquet(f"{folder}/*.parquet")
        table = table.select(
            tl.arrow("user"), "id", "note", "time", x=tl.stack("a", "id", dtype=pl.Float64)
        )
        table = (
            table if route == "files" else table.cache(f"{folder}/c" if route == "disk" else None)
        )
        options = {"stride": stride, "pad": pad, "static": ["id", "note"]}
        table = table.sliding(length, by="user", order_by="time", **options)
        if then == "filtered":
            table = table.filter(c("time").arr.last().to_physical() >= 5)
            expected = [row for row in expected if row["time"][-1] >= 5]
        elif then == "computed":
            table = table.with_columns(c("id") + 0)
        assert values(table[:]) == expected

        assert sorted(rows_of_two_ranks(table, 3, shuffle), key=expected.index) == expected


def test_one_series_in_the_tables_order():
    table = tl.from_polars(pl.DataFrame({"x": [4.0, None, 2.0]}))
    assert table.sliding(2).to_polars()["x"].to_list() == [[4, None], [None, 2]]
    assert values(table.sliding(2)[:]) == [{"x": [4, "nan"]}, {"x": ["nan", 2]}]
    assert list(tl.DataLoader(table.sliding(4), 2, True)) == []
    assert len(table.head(0).sliding(2, pad=True).to_polars()) == 0


def test_series_are_found_across_chunks():
    frame = pl.select(user=pl.int_range(2_000_000) // 786_432, x=pl.int_range(2_000_000))
    windows = tl.from_polars(frame).sliding(786_432, by="user", order_by="x", stride=10**6)
    assert windows[:]["x"][:, [0, -1]].tolist() == [[0, 786_431], [786_432, 1_572_863]]


def test_a_split_by_time_stores_no_windows(tmp_path):
    frame = pl.select(time=pl.int_range(200_000), x=pl.int_range(200_000) / 2)
    before = psutil.Process().memory_info().rss
    windows = tl.from_polars(frame).cache(tmp_path).sliding(1000, static="time")
    early = windows.filter(c("time") < 150_000)
    later = [tl.concat([early, early]).with_columns(y=1), tl.concat([early.with_columns(y=1)] * 2)]
    for table, shuffle in [(early, True), (early, "window"), *((t, True) for t in later)]:
        batch = next(iter(tl.DataLoader(table, 8, shuffle, num_workers=0)))
        assert batch["x"][:, -1].tolist() == (batch["time"] / 2).tolist()
        assert psutil.Process().memory_info().rss - before < 300 << 20  # they would take 1.2 GB


def test_state_for_other_windows_is_refused():
    table = tl.from_polars(pl.DataFrame({"x": [3, 1, 2], "y": [1, 2, 3]}))
    state = tl.DataLoader(table.sliding(2, order_by="x")).state_dict()
    with pytest.raises(StateError, match="other data"):
        tl.DataLoader(table.sliding(2, order_by="y")).load_state_dict(state)


def test_bad_windows_are_explained():
    table = tl.from_polars(pl.DataFrame({"mask": [1, None], "name": ["a", "b"]}))
    for attempt, error, message in [
        (lambda: table.sliding(2), SchemaError, "'name'.*static="),
        (lambda: table.sliding(2, by="nope"), SchemaError, "no column 'nope'"),
        (lambda: table.sliding(2, by="name", pad=True), SchemaError, "Rename"),
        (lambda: table.sliding(2, static="name")[:], NullValueError, "'mask'"),
        (lambda: table.sliding(0), ValueError, "length"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_a_window_shuffle_lets_a_caches_pages_go(tmp_path):
    frame = pl.DataFrame({"y": np.arange(400_000), "x": np.ones((400_000, 64), np.float32)})
    cached = tl.from_polars(frame).cache(tmp_path)
    loader = tl.DataLoader(cached.select("y").sliding(2), 500, "window", window_rows=20_000)
    assert sum(batch.num_rows for batch in loader) == 399_999
    mapped = [m for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]
    assert sum(m.rss for m in mapped) < sum(m.size for m in mapped) * 0.9
