"""A streamed epoch decodes each row group once, and gives the rows that a cache would."""

import os
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, rows, values

import tabload as tl

ID = pl.col("id")
FRAME = pl.select(id=pl.int_range(3000)).with_columns(
    x=pl.when(ID % 700 > 0).then(ID / 2),
    text=pl.when(ID % 5 > 0).then(ID.cast(pl.String)),
    items=pl.int_ranges(ID % 4),
    pair=pl.concat_arr(ID, -ID),
    odd=ID % 2 == 1,
)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    FRAME[:1100].write_parquet(folder / "a.parquet", row_group_size=130)
    FRAME[1100:].write_parquet(folder / "b.parquet", row_group_size=700)
    return tl.scan_parquet(folder).with_columns(both=tl.stack("x", ID * 1.0), one=tl.stack(ID))


@examples(7)
@given(
    st.sampled_from([False, "window"]),
    st.integers(100, 1500),
    st.integers(60, 700),
    st.sampled_from([None, (1, 3)]),
    st.sampled_from([0, 3]),
    st.booleans(),
)
def test_rows_are_whole_and_in_the_order_of_a_plain_read(
    table, shuffle, window, size, shard, workers, filtered
):
    table = table.filter(ID % 7 > 1) if filtered else table

    def make():
        options = {"window_rows": window, "shard": shard, "num_workers": workers, "seed": size}
        return tl.DataLoader(table, size, shuffle, **options)

    order, loader = list(make().sampler), make()
    expected = values(table.cache()[order])
    assert rows(loader) == expected
    loader, resumed = make(), make()
    first = rows([next(iter(loader))])
    resumed.load_state_dict(loader.state_dict())
    assert first + rows(resumed) == expected


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize("shuffle", [False, "window"])
def test_an_epoch_reads_each_byte_about_once(tmp_path, shuffle):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    path, order = tmp_path / "a.parquet", np.random.default_rng(0).permutation(1_600_000)
    pl.DataFrame({"id": order}).write_parquet(path, row_group_size=100_000)
    loader = tl.DataLoader(
        tl.scan_parquet(path), 9000, shuffle, window_rows=200_000 * bool(shuffle) or None
    )
    assert len(loader)
    before = bytes_read()
    assert np.array_equal(np.sort(ids(loader)), np.arange(len(order)))
    assert bytes_read() - before < 1.5 * path.stat().st_size


def test_batches_in_order_share_no_memory_with_the_frame():
    frame = pl.DataFrame({"id": np.arange(100)})
    for batch in tl.DataLoader(tl.from_polars(frame), 100):
        batch["id"].zero_()
    assert frame["id"].to_list() == list(range(100))


@pytest.mark.parametrize(("free", "workers"), [(1 << 40, 64), (1 << 30, 4)])
def test_default_workers_follow_cores_and_memory(monkeypatch, table, free, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr("tabload.machine._cpu_quotas", list)
    monkeypatch.setattr("tabload.machine._memory_limits", lambda: [(free, free, 1)])
    loader = tl.DataLoader(table, 100, "window", window_rows=900)
    assert loader.num_workers == workers
    assert sorted(ids(loader)) == list(range(3000))


@pytest.mark.parametrize("workers", [0, 2])
def test_every_batch_before_a_failed_chunk_is_delivered(table, workers):
    def fail(frame):
        if 2500 in frame["id"]:
            raise KeyError(frame["id"][0])
        return frame

    good = []
    with pytest.raises(KeyError) as failure:
        good.extend(tl.DataLoader(table.map_batches(fail, batch_size=100), 30, num_workers=workers))
    assert ids(good) == list(range(failure.value.args[0] // 30 * 30))


def test_a_refused_schema_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(tl.errors.SchemaError, match="neither Arrow nor torch"):
        list(tl.DataLoader(tl.from_polars(FRAME.select(ID.cast(pl.Int128))), num_workers=2))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("shuffle", [False, "window"])
def test_a_refused_transform_leaves_no_thread(table, shuffle):
    before, unknown = set(threading.enumerate()), table.map_batches(lambda frame: frame)
    with pytest.raises(tl.errors.SchemaError, match="absent"):
        list(tl.DataLoader(unknown, 9, shuffle, num_workers=2, transform=pl.col("absent") + 1))
    assert set(threading.enumerate()) <= before
