"""A disk cache reuses its work by file, and still equals polars on the files as they are."""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import ids, output, rows
from polars.testing import assert_frame_equal
from warm import Program

import tabload as tl
from tabload.cli import main
from tabload.errors import CacheError, NullValueError, StepError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache-v2"
c = pl.col


def events(first, count):
    """Whether a column has nulls differs from file to file."""
    n = pl.int_range(first, first + count)
    return pl.select(
        id=n,
        x=pl.when(n % 50 > 0).then(n / 2),
        word=pl.when(n % 23 > 0).then(pl.format("w{}", n % 7)),
        items=pl.int_ranges(n % 4),
    ).with_columns(
        words=pl.concat_list("word", pl.lit("z")),
        pair=pl.concat_arr("word", c("id").cast(pl.String)),
        point=pl.when(c("id") % 31 > 0).then(pl.struct("x", "word")),
    )


def write(root, day, count=100, part=0, first=None):
    (root / f"day={day:02}").mkdir(parents=True, exist_ok=True)
    frame = events(10_000 * day + 100 * part if first is None else first, count)
    frame.write_parquet(root / f"day={day:02}" / f"{part}.parquet", row_group_size=40)


def segments(dataset):
    return json.loads((dataset.cache_path / "manifest.json").read_text())["segments"]


def disk_bytes(folder):
    return sum({(s := path.stat()).st_ino: s.st_size for path in folder.rglob("*.bin")}.values())


class Seen(list):
    """A step that notes the ids that it is given."""

    def __call__(self, frame):
        self.extend(frame["id"])
        return frame

    def take(self):
        found, self[:] = sorted(self), []
        return found


def doubled(table):
    def double(frame):
        return frame.with_columns(y=c("id") * 2)

    return double(table) if isinstance(table, pl.DataFrame) else table.map_batches(double)


PIPELINES = {
    "plain": lambda t: t,
    "filters": lambda t: (
        t.filter(c("id") % 3 > 0, c("day") > 0).with_columns(c("x") + 1).filter(c("id") % 97 < 50)
    ),
    "function": lambda t: doubled(t.filter(c("day") != 2)).filter(c("y") % 3 > 0),
    "across rows": lambda t: t.with_columns(c("id").cum_sum()),
    "across rows after a function": lambda t: doubled(t).filter(c("y") >= c("y").mean()),
}
changes = st.tuples(st.integers(0, 3), st.integers(0, 2), st.sampled_from([None, 0, 1, 9, 130]))


@pytest.mark.parametrize("name", PIPELINES)
@examples(4)
@given(st.lists(st.lists(changes, min_size=1, max_size=5), min_size=2, max_size=3))
def test_after_any_changes_the_cache_equals_polars(name, days):
    with tempfile.TemporaryDirectory() as folder:
        root, steps = Path(folder) / "log", PIPELINES[name]
        write(root, 4, 700)  # beside which the others are small enough to share segments
        for number, today in enumerate(days):
            for day, part, count in today:
                if count is None:
                    (root / f"day={day:02}" / f"{part}.parquet").unlink(missing_ok=True)
                else:
                    write(root, day, count, part, first=1000 * day + 150 * part + number)
            table = steps(tl.scan_parquet(root))
            cached, whole = table.cache(Path(folder) / "cache"), table.cache()
            assert_frame_equal(cached.to_polars(), steps(pl.read_parquet(root)))
            loaders = [
                tl.DataLoader(t, 64, shuffle=True, seed=1, num_workers=0) for t in (cached, whole)
            ]
            assert rows(loaders[0]) == rows(loaders[1])
            assert loaders[0].state_dict() == loaders[1].state_dict()


def test_a_sliding_window_builds_and_stores_only_the_new_day(tmp_path):
    seen = Seen()

    def window(last):
        days = tl.scan_parquet(tmp_path / "log").filter(c("day").is_between(last - 6, last))
        return days.map_batches(seen, version=1).filter(c("id") % 5 > 0).cache(tmp_path / "cache")

    for day in range(1, 8):
        for part in range(12):
            write(tmp_path / "log", day, 60, part)
    old = window(7)
    assert len(old) == 7 * 12 * 48
    assert len(segments(old)) < 7 * 12 / 3
    assert len(set(seen)) == len(seen.take()) == 7 * 12 * 60
    before = disk_bytes(tmp_path / "cache")
    for part in range(12):
        write(tmp_path / "log", 8, 60, part)
    assert window(7).cache_path == old.cache_path
    assert len(window(8)) == 7 * 12 * 48
    assert seen.take() == [80_000 + 100 * part + i for part in range(12) for i in range(60)]
    assert disk_bytes(tmp_path / "cache") == pytest.approx(before * 8 / 7, rel=0.02)


def test_a_rewritten_file_rebuilds_only_its_segment(tmp_path):
    seen = Seen()
    for day in range(4):
        write(tmp_path / "log", day)
    for first in (0, 500):
        write(tmp_path / "log", 0, first=first)
        seen.take()
        len(tl.scan_parquet(tmp_path / "log").map_batches(seen, version=1).cache(tmp_path / "c"))
    assert seen.take() == list(range(500, 600))


def test_later_caches_and_concatenations_reuse_segments_too(tmp_path):
    seen, cache = Seen(), tmp_path / "cache"

    def chained(days):
        raw = tl.scan_parquet(tmp_path / "log").filter(c("day").is_in(days)).cache(cache)
        return raw.filter(c("id") % 2 == 0).map_batches(seen, version=1)

    def concatenated(days):
        parts = [tl.scan_parquet(tmp_path / "log" / f"day={day:02}") for day in days]
        parts = [parts[0].sort("id", descending=True), tl.from_polars(events(0, 9)), *parts[1:]]
        return tl.concat(part.filter(c("id") % 2 == 0) for part in parts).map_batches(
            seen, version=1
        )

    for day in range(4):
        write(tmp_path / "log", day)
    for make in (chained, concatenated):
        len(make([0, 1, 2]).cache(cache))
        seen.take()
        len(cached := make([0, 2, 3]).cache(cache))
        assert seen.take() == list(range(30_000, 30_100, 2))
        assert_frame_equal(cached.to_polars(), make([0, 2, 3]).to_polars())
        states = [tl.DataLoader(t, seed=0).state_dict() for t in (cached, make([0, 2, 3]))]
        assert states[0] == states[1]


def test_segments_of_a_function_that_has_changed_unseen_are_not_reused(tmp_path):
    def scaled(frame):
        return frame.select(c("id") * int(Path(tmp_path, "sca" + frame.columns[0]).read_text()))

    for day, scale in enumerate([1, 1, 3, 3]):
        write(tmp_path / "log", day)
        (tmp_path / "scaid").write_text(str(scale))
        cached = tl.scan_parquet(tmp_path / "log").map_batches(scaled).cache(tmp_path / "cache")
        assert ids([cached[:]]) == (pl.read_parquet(tmp_path / "log")["id"] * scale).to_list()


def test_a_functions_types_are_those_of_the_tables_first_rows(tmp_path):
    def listed(frame):
        return pl.DataFrame({"id": [None if 10_000 <= i < 20_000 else i for i in frame["id"]]})

    def drifting(frame):
        return frame.select(c("id").cast(pl.Int64 if frame["id"][0] < 20_000 else pl.String))

    for day in range(3):
        write(tmp_path / "log", day)
    table = tl.scan_parquet(tmp_path / "log")
    cached = table.map_batches(listed).cache(tmp_path / "cache")
    assert_frame_equal(cached.to_polars(), listed(table.to_polars()))
    assert len(segments(cached)) == 3
    pl.select(id=pl.int_range(2_500_000)).write_parquet(tmp_path / "big", row_group_size=1_250_000)
    with pytest.raises(StepError, match="same columns and types"):
        len(tl.scan_parquet(tmp_path / "big").map_batches(drifting).cache(tmp_path / "other"))
    assert list((tmp_path / "other").iterdir()) == []


def test_a_null_error_names_the_file(tmp_path):
    for day in range(3):
        write(tmp_path / "log", day)
    table = tl.scan_parquet(tmp_path / "log").select(pl.when(c("id") != 20_005).then("id"))
    with pytest.raises(NullValueError, match="day=02"):
        table.cache(tmp_path / "cache")[:]


def test_a_damaged_segment_alone_is_rebuilt(tmp_path):
    seen = Seen()
    for day in range(3):
        write(tmp_path / "log", day)
    table = tl.scan_parquet(tmp_path / "log").map_batches(seen, version=1)
    cached = table.cache(tmp_path / "cache")
    (cached.cache_path / segments(cached)[1] / "records-0.bin").unlink()
    seen.take()
    with pytest.warns(UserWarning, match="damaged"):
        assert len(table.cache(tmp_path / "cache")) == 300
    assert seen.take() == list(range(10_000, 10_100))


@pytest.mark.parametrize("links", [True, False])
def test_entries_outlive_each_other_and_their_directory(links, tmp_path, monkeypatch, capsys):
    def refuse(*arguments, **options):
        raise PermissionError(1, "no hard links here")

    def tabload(*arguments):
        status = main(["cache", *arguments, str(tmp_path / "cache"), "--json"])
        return status, json.loads(capsys.readouterr().out)

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    paths = []
    for day in range(3):
        write(tmp_path / "log", day, 1000)
        paths.append(tl.scan_parquet(tmp_path / "log").cache(tmp_path / "cache").cache_path)
        os.utime(paths[-1] / "manifest.json", (2e9 + day,) * 2)
    expected, (_, listing) = pl.read_parquet(tmp_path / "log"), tabload("list")
    sizes = [entry["bytes"] for entry in listing["entries"]]
    assert listing["bytes"] == pytest.approx(sizes[2] if links else sum(sizes), rel=0.05)
    assert [entry["shared_bytes"] > 0 for entry in listing["entries"]] == [links] * 3
    assert len(tabload("prune", "--max-size", str(int(1.1 * sizes[2])))[1]["kept"]) == 1 + 2 * links
    tabload("prune", "--max-size", str(sizes[2]))
    assert list((tmp_path / "cache").iterdir()) == paths[2:]
    live, copy = tl.open_cache(paths[2], verify=True), shutil.copytree(paths[2], tmp_path / "copy")
    with next(paths[2].glob("*/records-0.bin")).open("r+b") as file:
        old = file.read(1)
        os.pwrite(file.fileno(), bytes([old[0] ^ 1]), 0)
        assert tabload("verify")[0] == 1
        os.pwrite(file.fileno(), old, 0)
    tabload("prune", "--all")
    assert list((tmp_path / "cache").iterdir()) == []
    for dataset in (live, pickle.loads(pickle.dumps(tl.open_cache(copy, verify=True)))):
        assert_frame_equal(dataset.to_polars(), expected)
    with pytest.raises(CacheError, match="only a segment"):
        tl.open_cache(next(copy.glob("*.segment")))


def test_an_entry_with_too_many_files_to_map_reads_its_smallest(tmp_path, monkeypatch):
    monkeypatch.setattr("tabload.cache.entry._MOST_MAPPINGS", 4)
    for day in range(3):
        write(tmp_path / "log", day)
    cached = tl.scan_parquet(tmp_path / "log").cache(tmp_path / "cache")
    for _ in range(2):
        assert_frame_equal(cached.to_polars(), pl.read_parquet(tmp_path / "log"))


def test_thousands_of_files_and_hundreds_of_segments_need_few_descriptors(tmp_path):
    events(0, 3).select("id", "word").write_parquet(tmp_path / "one")
    (tmp_path / "log").mkdir()
    for number in range(5000):
        os.link(tmp_path / "one", tmp_path / "log" / f"{number}.parquet")
    script = """
        import resource, sys, polars as pl, tabload as tl
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        files = tl.scan_parquet(sys.argv[1] + "/log")
        parts = tl.concat(tl.from_polars(pl.DataFrame({"id": [i], "s": "a"})) for i in range(130))
        for table in (files, parts):
            cached = table.cache(sys.argv[1] + "/cache")
            total = sum(int(batch["id"].sum()) for batch in tl.DataLoader(cached, 999, True))
            print(total, len(list(cached.cache_path.glob("*.segment"))))
    """
    files, parts = np.array(output(Program(script, tmp_path)).split(), int).reshape(2, 2).tolist()
    assert (files[0], parts) == (15_000, [sum(range(130)), 130])
    assert files[1] < 20


def test_format_2_opens(tmp_path):
    cache = tl.open_cache(shutil.copytree(FIXTURE, tmp_path / "copy"), verify=True)
    expected = pl.concat([events(10_000, 30), events(20_000, 30)]).filter(c("id") % 3 > 0)
    assert_frame_equal(cache.to_polars(), expected)
    assert tl.DataLoader(cache, seed=0).state_dict()["data"] == "390f5f22e04e1db4"


def test_a_change_that_shows_in_one_segment_rebuilds_them_all(tmp_path):
    def recoded(frame):
        code = int(Path(tmp_path, "code" + frame.columns[0]).read_text())
        return frame.select(c("id").replace(5, code))

    def window(*days):
        table = tl.scan_parquet([tmp_path / f"{day}.parquet" for day in days])
        first = table.map_batches(recoded).cache(tmp_path / "cache")
        return first.select(c("id") * 1).cache(tmp_path / "cache").to_polars()["id"]

    for day in range(3):  # the value is too rare for the others' samples
        ids = pl.Series("id", range(9000)) % 2 * 9
        ids.scatter(range(9000) if day == 1 else [4321], 5).to_frame().write_parquet(
            tmp_path / f"{day}.parquet"
        )
    (tmp_path / "codeid").write_text("6")
    window(0), window(0, 1, 2)
    (tmp_path / "codeid").write_text("7")
    for days in [(0, 1, 2), (0, 2)]:
        assert set(window(*days)) == {0, 7, 9}
