"""Builders that do not see each other's locks, as on Lustre's localflock or NFS's nolock."""

import os
import time

import polars as pl
import pytest
from plain import output
from warm import Program

import tabload as tl
from tabload.errors import CacheError

ROWS = 2_500_000  # two row groups

# The builder stops when it has written the first row group, until it reads a line.
BUILD = """
    import fcntl, os, pathlib, socket, sys, time
    fcntl.flock = lambda *arguments: None
    socket.gethostname = lambda: sys.argv[2]
    import tabload as tl

    def paused(frame):
        if len(frame) > 1024 and frame["id"][0]:
            pattern = f"*-{os.getpid()}-*/records-0.bin"
            while sum(p.stat().st_size for p in root.glob(f"cache/{pattern}")) < 8 * frame["id"][0]:
                time.sleep(0.01)
            print("paused", flush=True)
            sys.stdin.readline()
        return frame

    root = pathlib.Path(sys.argv[1])
    table = tl.scan_parquet(root / "a.parquet").head(10**9).map_batches(paused, version=1)
    print(table.cache(root / "cache")[:]["id"].sum().item())
"""


@pytest.fixture
def table(tmp_path):
    frame = pl.select(id=pl.int_range(ROWS))
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=ROWS // 2)
    return tl.scan_parquet(tmp_path / "a.parquet").head(10**9)  # so that it is built in one piece


def test_slower_builders_are_left_alone_and_use_the_first_entry(table, tmp_path):
    hosts = [os.uname().nodename, "another"]
    with (
        Program(BUILD, tmp_path, hosts[0]) as near,
        Program(BUILD, tmp_path, hosts[1]) as far,
    ):
        assert [near.stdout.readline(), far.stdout.readline()] == ["paused\n"] * 2
        entry = table.map_batches(lambda f: f, version=1).cache(tmp_path / "cache").cache_path
        published = entry.stat().st_ino
        assert len(list(tmp_path.glob("cache/*.building"))) == 2
        assert [output(near), output(far)] == [str(sum(range(ROWS)))] * 2
    assert list((tmp_path / "cache").iterdir()) == [entry]
    assert entry.stat().st_ino == published
    assert tl.open_cache(entry, verify=True).to_polars().equals(table.to_polars())


@pytest.mark.parametrize(("minutes", "stays"), [(5, True), (20, False)])
def test_another_machines_folder_goes_once_it_is_silent(minutes, stays, tmp_path):
    (folder := tmp_path / f"{'a' * 32}.00000000-1-00000000.building").mkdir()
    (folder / "records-0.bin").write_bytes(b"half")
    os.utime(folder, (time.time() - 60 * minutes,) * 2)
    entry = tl.from_polars(pl.DataFrame({"id": [1]})).cache(tmp_path).cache_path
    assert set(tmp_path.iterdir()) == ({entry, folder} if stays else {entry})


def test_a_builder_whose_file_is_deleted_publishes_nothing(table, tmp_path):
    def deleting(frame):
        if len(frame) > 1024 and frame["id"][0]:
            while not (files := list(tmp_path.glob("cache/*/records-0.bin"))):
                time.sleep(0.01)
            files[0].unlink()
        return frame

    with pytest.raises(CacheError, match="deleted its files"):
        len(table.map_batches(deleting, version=1).cache(tmp_path / "cache"))
    assert list((tmp_path / "cache").iterdir()) == []
