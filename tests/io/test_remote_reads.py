"""What a remote table costs in requests, bytes and disk. The local files give the right batches."""

import errno
import gc
import json
import os
import re
import time
from itertools import islice, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain import output
from source_checks import assert_same_batches, write_numbers
from warm import Program

import tabload as tl
from tabload.errors import SourceError
from tabload.features import Features, Standardize, Vocabulary
from tabload.io.remote.ranges import REQUEST_BYTES, requests_for

URL = "s3://bucket/table"


def both(server, **options):
    folder = server.root / "bucket/table"
    return tl.scan_parquet(URL, storage_options=server.options | options), tl.scan_parquet(folder)


def stored_bytes(server, columns):
    groups = [
        metadata.row_group(i)
        for metadata in map(pq.read_metadata, server.root.glob("bucket/table/**/*.parquet"))
        for i in range(metadata.num_row_groups)
    ]
    chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
    return sum(c.total_compressed_size for c in chunks if c.path_in_schema in columns)


def spilled():
    """The bytes on disk of each open file that has no name."""
    sizes = {}
    for number in os.listdir("/proc/self/fd"):
        try:
            stat = os.stat(f"/proc/self/fd/{number}")
        except OSError:
            continue
        if not stat.st_nlink and stat.st_size > 200_000:
            sizes[stat.st_ino] = stat.st_blocks * 512
    return list(sizes.values())


@pytest.mark.parametrize("group_rows", [700, 9000, 45_000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_rows": 3000},
        {"shuffle": True},
        {"shuffle": "window", "window_rows": 20_000},
        {"shuffle": "window", "window_rows": 50_000, "num_workers": 0},
    ],
    ids=str,
)
def test_an_epoch_fetches_the_wanted_columns_once(server, group_rows, options):
    write_numbers(server.root / "bucket/table", 3, 45_000, row_group_size=group_rows)
    remote, local = (table.select("id", "b", "c") for table in both(server))
    server.reset()
    assert_same_batches(remote, local, **options)
    wanted = stored_bytes(server, ["id", "b", "c"])
    samples = 24 * 1024  # by which a table in memory is known in saved state
    assert wanted <= server.sent <= 1.1 * wanted + samples
    assert {request.method for request in server.log} == {"GET"}


def test_neighbouring_chunks_share_a_request_and_requests_overlap(server):
    write_numbers(server.root / "bucket/table", 12, 20_000, row_group_size=500)
    remote, local = both(server)
    server.reset()
    # No request is answered until eight are waiting.
    server.latency, arrivals = 0.3, []
    server.fault = lambda request: arrivals.append(time.monotonic())
    assert_same_batches(remote, local)
    assert len(server.log) <= 14
    assert max(sum(at <= other < at + 0.3 for other in arrivals) for at in arrivals) >= 8


@pytest.mark.parametrize("shuffle", [False, "window"])
def test_a_rank_fetches_its_share(server, shuffle):
    write_numbers(server.root / "bucket/table", 4, 30_000, row_group_size=2000)
    remote, local = both(server)
    server.reset()
    assert_same_batches(remote, local, shuffle=shuffle, shard=(1, 3), window_rows=16_000)
    assert server.sent < 0.38 * stored_bytes(server, remote.schema)


def test_building_fitting_and_filtering_fetch_once(server, tmp_path):
    write_numbers(server.root / "bucket/table", 5, 30_000, row_group_size=10_000)
    remote, local = both(server)

    def costs(columns, work):
        server.reset()
        result = work()
        assert server.sent < 1.1 * stored_bytes(server, columns) + 50_000
        assert all(request.method == "GET" for request in server.log)
        return result

    features = {"a": Standardize("a"), "word": Vocabulary("word")}
    fitted = costs(["a", "word"], lambda: Features.fit(remote, **features))
    assert fitted["a"].means == Features.fit(local, **features)["a"].means
    cached = remote.cache(tmp_path / "cache")
    costs(remote.schema, lambda: len(cached))
    assert cached.to_polars().equals(local.to_polars())
    few, expected = (t.filter(pl.col("id") > 125_000, pl.col("a") > 0.5) for t in (remote, local))
    assert costs(["id"], lambda: len(few)) == len(expected)  # most groups are ruled out
    assert_same_batches(few, expected, shuffle="window", window_rows=5000)


def test_a_resumed_epoch_fetches_only_the_rest(server):
    write_numbers(server.root / "bucket/table", 4, 30_000, row_group_size=10_000)
    remote, local = both(server)
    before, after = tl.DataLoader(local, 1000, seed=0), tl.DataLoader(remote, 1000, seed=0)
    assert len(list(islice(before, 90))) == 90
    after.load_state_dict(before.state_dict())
    server.reset()
    assert [i for batch in after for i in batch["id"].tolist()] == list(range(90_000, 120_000))
    assert server.sent < 0.3 * stored_bytes(server, remote.schema)


@pytest.mark.parametrize(
    "written",
    [
        {"write_page_checksum": True},
        {"write_page_index": True, "data_page_size": 2000},
        {"flavor": "spark"},
    ],
    ids=str,
)
def test_columns_that_take_other_decoders(server, written):
    rows = np.arange(60_000)
    table = pa.table(
        {
            "id": rows,
            "kind": pa.array((rows % 7).astype(str)).dictionary_encode(),
            "at": pa.array(rows * 10**9, pa.timestamp("ns")),
            "items": pa.ListArray.from_arrays(np.arange(60_001) // 2, rows[:30_000] * 7919),
        }
    )
    (folder := server.root / "bucket/table").mkdir(parents=True)
    pq.write_table(table, folder / "a.parquet", row_group_size=25_000, **written)
    remote, local = both(server)
    server.reset()
    assert_same_batches(remote, local, shuffle="window", window_rows=8000)
    assert server.sent < 1.1 * stored_bytes(server, [*table.column_names, "items.list.element"])
    assert remote[[59_999, 3, 30_000]]["id"].tolist() == [59_999, 3, 30_000]


def test_the_first_rows_of_a_large_group_cost_its_first_pages(server):
    write_numbers(server.root / "bucket/table", 1, 2_000_000, row_group_size=2_000_000)
    remote, local = (table.select("id", "a", "b", "c") for table in both(server))
    server.reset()
    assert remote[:5]["id"].tolist() == [0, 1, 2, 3, 4]
    assert_same_batches(remote.head(10), local.head(10))
    assert server.sent < stored_bytes(server, remote.schema) / 6


def test_a_full_disk_is_not_the_stores_fault(server, monkeypatch):
    def full(descriptor, data, at, write=os.pwrite):
        if at < 1_000_000:  # the footer has room
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data, at)

    write_numbers(server.root / "bucket/table", 2, 40_000)
    monkeypatch.setattr(os, "pwrite", full)
    assert_same_batches(*both(server, max_retries=0))


def test_many_tables_and_urls_fit_in_few_descriptors(server):
    paths = write_numbers(server.root / "bucket/table", 100, 100)
    urls = [f"{server.url}/bucket/table/{path.name}?sig={i}" for i, path in enumerate(paths)]
    script = """
import json, os, resource, sys, tabload as tl
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
options, urls = json.loads(sys.argv[1])
tables = [tl.scan_parquet("s3://bucket/table", storage_options=options) for _ in range(5)]
for table in [*tables, tl.scan_parquet(urls)]:
    counts = [len(os.listdir("/proc/self/fd")) for _ in tl.DataLoader(table, 1000)]
    assert len(counts) == 10 and max(counts) < 170, counts
"""
    server.latency = 0.05
    output(Program(script, json.dumps([server.options, urls])))


def test_ipc_batches_are_read_ahead(server):
    (server.root / "bucket").mkdir()
    table = pa.table({"id": np.arange(50_000), "x": np.random.default_rng(0).random(50_000)})
    pa.feather.write_feather(table, server.root / "bucket/a.arrow", chunksize=2000)
    remote = tl.scan_ipc("s3://bucket/a.arrow", storage_options=server.options)
    server.reset()
    assert_same_batches(remote, tl.from_arrow(table))
    assert len(server.log) <= 4


@pytest.mark.parametrize("source", ["folder", "partitions", "glob", "list"])
def test_opening_takes_about_one_request_a_file(server, source):
    names = [f"day={i}/a.parquet" if source == "partitions" else f"{i}.parquet" for i in range(30)]
    for i, name in enumerate(names):
        (path := server.root / "bucket/table" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [i]}), path)
    url = {"glob": f"{URL}/*.parquet", "list": [f"{URL}/{name}" for name in names]}.get(source, URL)
    remote = tl.scan_parquet(url, storage_options=server.options)
    assert len(server.log) <= 38
    assert sorted(remote[:]["id"].tolist()) == list(range(30))


def test_downloads_are_dropped_as_the_epoch_goes_and_when_it_is_left(server, monkeypatch):
    monkeypatch.setattr("tabload.plan.scanner._READ_AHEAD_BYTES", 1 << 20)
    write_numbers(server.root / "bucket/table", 1, 1_000_000, row_group_size=20_000)
    remote, _ = both(server)
    gc.collect()
    before = spilled()
    loader = tl.DataLoader(remote, 20_000, window_rows=40_000, num_workers=1)
    peak = max(sum(spilled()) for _ in loader) - sum(before)
    assert 0 < peak < stored_bytes(server, remote.schema) / 2
    for _ in loader:
        break
    deadline = time.monotonic() + 10
    while len(spilled()) > len(before) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(spilled()) == len(before)


def test_without_a_temporary_folder_downloads_stay_in_memory(server, monkeypatch):
    write_numbers(server.root / "bucket/table", 2, 40_000)
    monkeypatch.setattr("tempfile.tempdir", str(server.root / "absent"))
    assert_same_batches(*both(server), shuffle="window", window_rows=20_000)


@pytest.mark.parametrize("change", ["has changed", "has been removed"])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_file_that_changes_mid_epoch_is_caught(server, monkeypatch, change, scheme):
    monkeypatch.setattr("tabload.plan.scanner._READ_AHEAD_BYTES", 0)
    [*_, last] = paths = write_numbers(server.root / "bucket/table", 8, 5000)
    urls = [f"{server.url}/bucket/table/{path.name}" for path in paths]
    remote = tl.scan_parquet(urls) if scheme == "http" else both(server)[0]
    batches = iter(tl.DataLoader(remote, 1000, num_workers=0, window_rows=5000))
    next(batches)
    content = last.read_bytes()
    last.unlink()
    if change == "has changed":
        last.write_bytes(content[:100] + bytes(8) + content[108:])
    with pytest.raises(SourceError, match=re.escape(f"{last.name} {change}")):
        list(batches)


def test_stats_show_the_wait_for_the_store(server):
    write_numbers(server.root / "bucket/table", 2, 2000)
    remote, local = (tl.DataLoader(table, 500) for table in both(server))
    server.latency = 1.0
    assert len(list(remote)) == len(list(local))
    stats = remote.stats()
    assert 0.5 < stats.store_seconds <= stats.seconds
    assert re.search(r"waiting on the store: add \.cache\(directory\)", stats.advice)
    assert "\nstore" in str(stats)
    assert local.stats().store_seconds == 0


def byte_ranges(most):
    ends = st.lists(st.integers(0, 60), max_size=most, unique=True).map(sorted)
    return ends.map(lambda ends: list(zip(ends[::2], ends[1::2], strict=False)))


@given(byte_ranges(14), byte_ranges(6), st.sampled_from([1, 1 << 19]))
def test_requests_cover_what_is_missing_and_little_more(wanted, held, unit):
    wanted, held = ([(a * unit, b * unit) for a, b in some] for some in (wanted, held))
    requests = sorted(requests_for(wanted[::-1], held))
    assert all(0 < stop - start <= REQUEST_BYTES for start, stop in requests)
    assert all(a[1] <= b[0] for a, b in pairwise(sorted([*requests, *held])))

    def units(ranges):
        return {at for at in range(0, 61 * unit, unit) for a, b in ranges if a <= at < b}

    missing = units(wanted) - units(held)
    assert missing <= units(requests)
    assert sum(stop - start for start, stop in requests) <= 1.1 * unit * len(missing)
