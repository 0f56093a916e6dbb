"""The disk cache: never stale, never half-written."""

import contextlib
import json
import os
import pty
import shutil
import termios
import threading
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain import ids, output, rows, start
from warm import Program

import tabload as tl
from tabload.errors import CacheError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache-v1"

# The function notes each call in a file, and then does as the `pause` file says.
BUILD = """
    import pathlib, resource, sys, time
    import tabload as tl

    def noted(frame):
        with open(root / "calls", "a") as file:
            file.write(f"{len(frame)}\\n")
        while len(frame) > 1024 and frame["id"][0] and (root / "pause").exists():
            print("paused", flush=True)
            time.sleep(0.05)
        return frame

    root = pathlib.Path(sys.argv[1])
    if len(sys.argv) > 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), resource.RLIM_INFINITY))
    table = tl.scan_parquet(root / "a.parquet").map_batches(noted).cache(root / "cache")
    try:
        print(int(table[:]["id"].sum()))
    except tl.TabloadError as error:
        print(error)
"""
BIG = 2_500_000
TOTAL = str(BIG * (BIG - 1) // 2)


def write(path, numbers, **options):
    pq.write_table(pa.table({"id": numbers}), path, **options)
    return path


@pytest.fixture
def source(tmp_path):
    table = pa.table({"id": range(100), "s": [None, "text"] * 50})
    pq.write_table(table, tmp_path / "a.parquet")
    return tl.scan_parquet(tmp_path / "a.parquet")


@pytest.fixture
def big(tmp_path):
    write(tmp_path / "a.parquet", pa.arange(0, BIG), row_group_size=BIG // 2)
    return tmp_path


def data_file(entry, name):
    """The entry's manifest, or a file of its only segment."""
    return entry / name if name == "manifest.json" else next(entry.glob(f"*.segment/{name}"))


def folders(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


def test_racing_processes_build_once(big):
    racers = [Program(BUILD, big) for _ in range(3)]
    assert [output(racer) for racer in racers] == [TOTAL] * 3
    assert BIG < sum(map(int, (big / "calls").read_text().split())) < BIG + 5000  # and samples
    assert len(folders(big / "cache")) == 1


def test_a_killed_builder_leaves_no_entry_lock_or_lasting_litter(big):
    (big / "pause").touch()
    with Program(BUILD, big) as builder:
        assert builder.stdout.readline().startswith("paused")
        builder.kill()
    assert [Path(name).suffix for name in folders(big / "cache")] == [".building"]
    with pytest.raises(CacheError):
        tl.open_cache(big / "cache")
    other = tl.from_polars(pl.DataFrame({"id": [1]})).cache(big / "cache").cache_path
    assert folders(big / "cache") == [other.name]
    (big / "pause").unlink()
    assert output(Program(BUILD, big)) == TOTAL


def test_a_full_disk_is_explained_and_leaves_nothing(big):
    assert "Free some disk space" in output(Program(BUILD, big, 5_000_000))
    assert list((big / "cache").iterdir()) == []


def test_a_rewrite_with_the_same_size_footer_and_time_misses(tmp_path):
    path, plain = tmp_path / "a.parquet", {"compression": "none", "use_dictionary": False}
    before, stat = write(path, [1, 2, 3], **plain).read_bytes(), path.stat()
    assert ids([tl.scan_parquet(path).cache(tmp_path / "cache")[:]]) == [1, 2, 3]
    after = write(path, [3, 2, 1], **plain).read_bytes()
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    footer = int.from_bytes(before[-8:-4], "little") + 8
    assert (len(after), after[-footer:]) == (len(before), before[-footer:])
    assert ids([tl.scan_parquet(path).cache(tmp_path / "cache")[:]]) == [3, 2, 1]


def test_each_kind_of_change_misses_in_another_process(tmp_path):
    write(tmp_path / "a.parquet", [1])
    script = """
        import sys, polars as pl, tabload as tl
        SCALE = {scale}
        def helper(x): return x + {helper}
        def make(closed):
            def step(frame): return frame.select(helper(pl.col("id") * SCALE + closed + {constant}))
            return step
        table = tl.scan_parquet(sys.argv[1]).select(pl.col("id") + {literal})
        print(table.map_batches(make({closure})).cache(sys.argv[2])[:]["id"].item())
    """
    base = dict.fromkeys(["scale", "helper", "constant", "literal", "closure"], 1)
    variants = [base, *(base | {name: 2} for name in base), base]
    code = "\n".join(script.format(**variant) for variant in variants)
    expected = [
        (1 + v["literal"]) * v["scale"] + v["closure"] + v["constant"] + v["helper"]
        for v in variants
    ]
    for _ in range(2):
        printed = output(start(code, tmp_path / "a.parquet", tmp_path / "cache"))
        assert list(map(int, printed.split())) == expected
        assert len(folders(tmp_path / "cache")) == 6


def test_every_step_and_the_polars_version_are_in_the_key(source, tmp_path, monkeypatch):
    datasets = [
        source,
        source.head(5),
        source.head(6),
        source.sort("id"),
        source.sort("id", descending=True),
        source.filter(id=1),
        *source.split(0.5),
        source.split(0.5, seed=1)[0],
        source.select("id"),
        source.with_columns("id"),
        source.select(tl.arrow("id")),
        source.select(tl.stack("id")),
        source.select(tl.stack("id", dtype=pl.Int8)),
        *(tl.from_polars(pl.DataFrame({"id": [i]})) for i in range(2)),
    ]
    paths = {dataset.cache(tmp_path / "cache").cache_path for dataset in datasets}
    monkeypatch.setattr(pl, "__version__", "0.0")
    assert len(paths | {source.cache(tmp_path / "cache").cache_path}) == len(datasets) + 1


def test_what_cannot_be_fingerprinted_needs_a_version(source, tmp_path):
    lock = threading.Lock()
    for table in (
        tl.from_polars(pl.LazyFrame({"id": [1]})),
        source.map_batches(lambda f: lock and f),
    ):
        with pytest.raises(CacheError, match="version="):
            table.cache(tmp_path)
        one, again, two = (table.cache(tmp_path, version=v).cache_path for v in (1, 1, 2))
        assert one == again != two
        assert len(table.cache(tmp_path, version=1).head(1).cache(tmp_path)) == 1


@pytest.mark.parametrize("name", ["manifest.json", "records-0.bin", "records-1.bin", "nulls-1.bin"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 5)])
def test_damage_is_noticed_and_rebuilt(source, tmp_path, name, harm):
    entry = source.cache(tmp_path / "cache").cache_path
    (entry / "notes.txt").write_text("mine")
    harm(data_file(entry, name))
    with pytest.raises(CacheError, match=name):
        tl.open_cache(entry)
    with pytest.warns(UserWarning, match=f"damaged.*{name}"):
        assert rows([source.cache(tmp_path / "cache")[:]]) == rows([source[:]])
    assert (entry / "notes.txt").read_text() == "mine"


def flip(path):
    data = bytearray(path.read_bytes())
    data[9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["records-0.bin", "records-1.bin", "nulls-1.bin"])
def test_verification_finds_one_flipped_bit(source, tmp_path, name):
    entry = source.cache(tmp_path / "cache").cache_path
    flip(data_file(entry, name))
    with pytest.raises(CacheError, match=f"{name} is corrupt"):
        tl.open_cache(entry, verify=True)


def test_an_unflushed_entry_is_verified_after_a_reboot(source, tmp_path, monkeypatch):
    flip(data_file(source.cache(tmp_path / "cache").cache_path, "records-0.bin"))
    monkeypatch.setattr("tabload.cache.checking.boot_id", lambda: "another boot")
    with pytest.warns(UserWarning, match="corrupt"):
        assert rows([source.cache(tmp_path / "cache")[:]]) == rows([source[:]])


def test_a_copy_opens_read_only_without_its_sources(source, tmp_path):
    expected = rows([source[:]])
    copy = shutil.copytree(source.cache(tmp_path / "cache").cache_path, tmp_path / "far" / "copy")
    (tmp_path / "a.parquet").unlink()
    shutil.rmtree(tmp_path / "cache")
    for path in (*copy.rglob("*"), copy):
        path.chmod(0o555)
    before = sorted(copy.parent.rglob("*"))
    assert rows(tl.DataLoader(tl.open_cache(copy), 7)) == expected
    assert rows([tl.open_cache(copy.parent)[:]]) == expected
    assert sorted(copy.parent.rglob("*")) == before


def test_a_newer_format_is_refused_and_kept(source, tmp_path):
    manifest = source.cache(tmp_path / "cache").cache_path / "manifest.json"
    manifest.write_text(newer := json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(CacheError, match="Upgrade tabload"):
        len(source.cache(tmp_path / "cache"))
    assert manifest.read_text() == newer


def test_format_1_opens(tmp_path):
    cache = tl.open_cache(shutil.copytree(FIXTURE, tmp_path / "copy"), verify=True)
    assert cache.stacks == {"x": ["a", "b"]}
    assert cache.schema["level"] == pl.Enum(["low", "high"])
    assert rows([cache[:]]) == [
        {"id": 1, "x": [0.5, "nan"], "flag": True, "price": 1.25, "level": "high", "items": [1, 2],
         "words": ["a", None], "pair": {"n": 7, "s": "é"}},
        {"id": None, "x": [1.5, 2.0], "flag": False, "price": "nan", "level": None, "items": [],
         "words": None, "pair": {"n": 8, "s": None}},
    ]  # fmt: skip


def test_progress_shows_only_on_a_terminal(source, tmp_path, capfd):
    len(source.cache(tmp_path / "quiet"))
    assert capfd.readouterr() == ("", "")
    terminal, other_end = pty.openpty()
    with (
        contextlib.closing(os.fdopen(other_end, "w")) as stream,
        contextlib.redirect_stderr(stream),
    ):
        termios.tcsetwinsize(other_end, (24, 100))
        len(source.cache(tmp_path / "loud"))
        assert "Building the cache" in os.read(terminal, 4096).decode()
    os.close(terminal)


def test_a_directory_that_cannot_be_written_is_explained(source, tmp_path):
    with pytest.raises(CacheError, match=r"a\.parquet"):
        len(source.cache(tmp_path / "a.parquet" / "cache"))


def test_a_cache_may_live_beside_its_sources(source, tmp_path):
    first, second = (tl.scan_parquet(tmp_path).cache(tmp_path / "c").cache_path for _ in range(2))
    assert first == second


def test_a_memory_cache_outlives_its_files(source, tmp_path):
    expected = tl.DataLoader(tl.scan_parquet(tmp_path), 60, seed=0).state_dict()
    loader = tl.DataLoader(source.cache(), 60, seed=0)
    len(loader)
    (tmp_path / "a.parquet").unlink()
    assert loader.state_dict() == expected
    assert ids(loader) == list(range(100))


def test_an_entry_is_not_built_from_what_an_earlier_function_gave(source, tmp_path):
    factor = [1]
    table = source.map_batches(lambda f: f.select(pl.col("id") * factor[0])).cache().sort("id")
    assert ids([table[[1]]]) == [1]
    factor[0] = -2
    assert ids([table.cache(tmp_path / "cache")[[0]]]) == [-198]


def test_lazy_frames_under_one_version_do_not_share_an_entry(tmp_path):
    frames = [pl.LazyFrame({"id": range(rows)}) for rows in (3, 1)]
    assert [len(tl.from_polars(frame).cache(tmp_path, version=1)) for frame in frames] == [3, 1]


def test_another_entrys_files_are_not_served(source, tmp_path):
    ours, other = (table.cache(tmp_path / "cache").cache_path for table in (source, source.head(5)))
    shutil.rmtree(ours)
    shutil.copytree(other, ours)
    with pytest.warns(UserWarning, match="holds the files of"):
        assert len(source.cache(tmp_path / "cache")) == 100


def test_an_extension_type_comes_back_out_of_a_cache(tmp_path):
    kind = pa.fixed_shape_tensor(pa.int64(), [1, 2])
    tensors = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2]], kind.storage_type))
    frame = pl.from_arrow(pa.table({"t": tensors}))
    cached = tl.from_polars(frame).cache(tmp_path).to_polars()
    assert (cached.schema, cached.rows()) == (frame.schema, frame.rows())
