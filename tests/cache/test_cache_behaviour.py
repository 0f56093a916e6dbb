"""A disk cache notices what a function does, even where its code and values look the same."""

import functools
import os
import random
import threading
import uuid

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import tabload as tl
from tabload.errors import CacheError

ROWS = 20_000
FRAME = pl.select(id=pl.int_range(ROWS)).with_columns(
    x=pl.when(pl.col("id") != 7001).then(pl.when(pl.col("id") == 9002).then(1000).otherwise(1)),
    text=pl.when(pl.col("id") == 12_003).then(pl.lit("a long text")).otherwise(pl.lit("a")),
)
c = pl.col


def setting():
    """No fingerprint sees this."""
    return int(os.path.expandvars("$TEST_SETTING"))


def scaled(values):
    return values * setting()


def scale(frame):
    return frame.with_columns(c("id") * setting())


def noted(values):
    with open(os.path.expandvars("$TEST_LOG"), "a") as log:
        log.write(f"{len(values)}\n")
    return values


@pytest.fixture(autouse=True)
def set_to(monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("TEST_SETTING", "2")
    return lambda value: monkeypatch.setenv("TEST_SETTING", str(value))


@pytest.fixture
def table(tmp_path):
    FRAME.write_parquet(tmp_path / "a.parquet", row_group_size=3000)
    return tl.scan_parquet(tmp_path / "a.parquet")


def mapped(table, function):
    return function(table) if isinstance(table, pl.DataFrame) else table.map_batches(function)


QUERIES = {
    "function": lambda t: mapped(t, scale),
    "between whole-table steps": lambda t: mapped(t.sort("x", "id"), scale).filter(c("id") > 9),
    "head": lambda t: mapped(t, scale).head(3),
    "late rows": lambda t: t.select(
        c("id").map_batches(lambda s: s.is_between(15_000, 15_000 + 100 * setting()))
    ),
    "one outlier": lambda t: mapped(t, lambda f: f.select(c("x").clip(0, 100 * setting()))),
    "one null": lambda t: mapped(t, lambda f: f.select(c("x").fill_null(setting()))),
    "one long text": lambda t: mapped(t, lambda f: f.select(c("text").str.head(setting()))),
    "elements": lambda t: t.head(50).select(c("id").map_elements(scaled, pl.Int64)),
    "filter": lambda t: t.filter(c("id").map_batches(scaled) > 5),
    "sort": lambda t: t.sort(c("id").map_batches(lambda s: s % setting()), "id"),
    "aggregate": lambda t: t.select(c("id").map_batches(scaled).sum()),
    "dropped output": lambda t: t.select(c("id", "x").map_batches(scaled)).select("x"),
    "no input": lambda t: t.with_columns(k=pl.lit(1).map_batches(scaled).first()),
    "inside lists": lambda t: t.select(
        pl.concat_list("id").list.eval(
            pl.element().map_batches(scaled, pl.Int64, is_elementwise=True)
        )
    ),
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_each_setting_has_its_own_entry(query, table, set_to, tmp_path):
    entries = []
    for value in (2, 3, 2):
        set_to(value)
        cached = query(table).cache(tmp_path / "cache")
        assert_frame_equal(cached.to_polars(), query(FRAME))
        entries.append((cached.cache_path, cached.cache_path.stat().st_ino))
    assert entries[0] == entries[2] != entries[1]


def test_partitions_that_a_function_ruled_out_are_in_its_sample(set_to, tmp_path):
    pl.DataFrame({"day": [1, 2, 3], "id": 0}).write_parquet(tmp_path / "days", partition_by="day")
    early = c("day").map_batches(lambda s: s <= setting(), pl.Boolean, is_elementwise=True)
    for days in (2, 3):
        set_to(days)
        assert len(tl.scan_parquet(tmp_path / "days").filter(early).cache(tmp_path / "c")) == days


def test_a_stack_is_sampled_as_the_function_gets_it(table, set_to, tmp_path):
    stacked = table.select(s=tl.stack("id", "id"))
    dataset = stacked.map_batches(lambda f: f.select(c("s").arr.sum() * setting()))
    for value in (2, 3):
        set_to(value)
        assert dataset.cache(tmp_path / "cache")[[1]]["s"].item() == 2 * value


def test_a_change_reaches_through_an_earlier_cache(table, set_to, tmp_path):
    for value in (2, 3):
        set_to(value)
        cached = table.map_batches(scale).cache(tmp_path / "a").head(2).cache(tmp_path / "b")
        assert cached[:]["id"].tolist() == [0, value]


def test_a_memo_does_not_file_old_values_under_a_new_key(table, tmp_path):
    path = tmp_path / "factor"
    factor = functools.cache(lambda: int(path.read_text()))

    def second_id():
        cached = table.map_batches(lambda f: f.select(c("id") * factor())).cache(tmp_path / "c")
        return cached[[1]]["id"].item()

    for text in ("2", "30"):
        path.write_text(text)
        assert second_id() == 2
    factor.cache_clear()
    assert second_id() == 30


def test_a_hit_runs_each_function_once_on_a_sample(table, tmp_path):
    ranked = table.with_columns(c("id").map_batches(noted, pl.Int64).rank()).sort("id")
    dataset = ranked.map_batches(noted)
    len(dataset.cache(tmp_path / "cache"))
    (tmp_path / "log").unlink()
    assert len(dataset.cache(tmp_path / "cache")) == ROWS
    first, second = map(int, (tmp_path / "log").read_text().split())
    assert max(first, second) < 600


def test_a_sample_of_long_rows_is_small(tmp_path):
    blobs = pl.DataFrame({"blob": [os.urandom(50_000) for _ in range(200)]})
    entry = tl.from_polars(blobs).map_batches(noted).cache(tmp_path / "cache").cache_path
    assert (entry / "samples.json").stat().st_size < 2_000_000


def test_the_key_does_not_depend_on_the_directory_or_the_run(table, tmp_path):
    first, second = (table.map_batches(scale).cache(tmp_path / d).cache_path for d in "ab")
    assert first.name == second.name


@pytest.mark.parametrize("name", ["", "*", "^a$"])
def test_odd_names_are_sampled(name, set_to, tmp_path):
    table = tl.from_polars(pl.DataFrame({name: FRAME["x"]}))
    for value in (2, 3):
        set_to(value)
        cached = table.map_batches(lambda f: f.with_columns(k=setting())).cache(tmp_path)
        assert cached.to_polars().row(0, named=True) == {name: 1, "k": value}


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, lambda: random.random()),
        (np.random.seed, lambda: np.random.rand()),
        (torch.manual_seed, lambda: torch.rand(1).item()),
    ],
)
def test_a_global_seed_counts_and_a_hit_draws_nothing(seed, draw, table, tmp_path):
    dataset, entries = table.select("id").map_batches(lambda f: f * draw()), []
    for value in (1, 2, 1):
        seed(value)
        with pytest.warns(UserWarning, match="not deterministic"):
            entries.append(dataset.cache(tmp_path / "cache").cache_path)
    assert entries[0] == entries[2] != entries[1]
    after_hit = draw()
    seed(1)
    assert after_hit == draw()


def test_a_random_column_warns_and_hides_no_other(table, set_to, tmp_path):
    dataset = table.map_batches(lambda f: scale(f).with_columns(tag=pl.lit(uuid.uuid4().hex)))
    entries = []
    for value in (2, 3, 2):
        set_to(value)
        with pytest.warns(UserWarning, match="not deterministic.*transform="):
            entries.append(dataset.cache(tmp_path / "cache").cache_path)
    assert entries[0] == entries[2] != entries[1]


def test_a_change_during_the_build_spoils_the_entry(table, tmp_path):
    def changing(frame):
        result = scale(frame)
        if len(frame) > 1024:
            vars(os)["environ"]["TEST_SETTING"] = "3"
        return result

    with pytest.warns(UserWarning, match="other values after"):
        len(table.map_batches(changing).cache(tmp_path / "cache"))
    assert table.map_batches(changing).cache(tmp_path / "cache")[[1]]["id"].item() == 3


def test_a_function_that_changes_its_own_key_warns(table, tmp_path):
    options = {}

    def tokenize(frame):
        options["truncation"] = True
        return frame

    with pytest.warns(UserWarning, match="tokenize changes its own cache key.*version="):
        len(table.map_batches(tokenize).cache(tmp_path / "cache"))
    assert len(table.map_batches(tokenize).cache(tmp_path / "cache")) == ROWS  # now it has settled


class Backend:
    def __init__(self):
        self.truncation = self.padding = None

    def no_truncation(self):
        self.truncation = None

    def no_padding(self):
        self.padding = None


class Tokenizer:
    """Keeps its last call's settings where a fast tokenizer does."""

    __module__ = "transformers.stand_in"

    def __init__(self):
        self._tokenizer, self.deprecation_warnings = Backend(), {}

    def __call__(self, texts, max_length):
        self._tokenizer.truncation = {"max_length": max_length}
        return texts.str.head(max_length)


def test_a_tokenizer_keeps_its_key_and_its_settings(table, tmp_path):
    tokenizer = Tokenizer()
    dataset = table.map_batches(lambda frame: tokenizer(frame["text"], 3).to_frame())
    assert dataset.cache(tmp_path / "c").cache_path == dataset.cache(tmp_path / "c").cache_path
    assert tokenizer._tokenizer.truncation == {"max_length": 3}


def test_a_function_with_a_version_leaves_no_input_in_the_entry(table, tmp_path):
    dataset = table.map_batches(lambda frame: frame.select("id"), version=1).cache(tmp_path / "c")
    names = {path.name for path in dataset.cache_path.rglob("*") if path.is_file()}
    assert names - {"flushed"} == {"manifest.json", "records-0.bin"}


def test_a_function_that_cannot_be_checked_warns(table, set_to, tmp_path):
    with pytest.warns(UserWarning, match="fails on a sample.*IndexError"):
        len(table.select(c("id").map_batches(lambda s: s + s[5000], pl.Int64)).cache(tmp_path))
    len(table.map_batches(scale).cache(tmp_path))
    set_to("no number")
    with pytest.warns(UserWarning, match="scale now fails.*ValueError"):
        assert table.map_batches(scale).cache(tmp_path)[[1]]["id"].item() == 2


def test_damaged_samples_are_noticed_and_a_copy_needs_none(table, tmp_path):
    dataset = table.map_batches(scale)
    entry = dataset.cache(tmp_path / "cache").cache_path
    samples = entry / "samples.json"
    samples.write_text(samples.read_text().replace('"step": 0', '"step": 1'))
    with pytest.raises(CacheError, match=r"samples\.json is corrupt"):
        tl.open_cache(entry, verify=True)
    with pytest.warns(UserWarning, match=r"damaged.*samples\.json"):
        assert dataset.cache(tmp_path / "cache").cache_path == entry
    samples.unlink()
    assert len(tl.open_cache(entry, verify=True)) == ROWS


def test_a_caches_version_excuses_only_what_cannot_be_fingerprinted(tmp_path):
    lock, codes = threading.Lock(), {}
    locked = c("x").map_batches(lambda s: lock and s, pl.Int32)
    recoded = c("id").map_batches(lambda s: s.replace(codes), pl.Int64)
    dataset = tl.from_polars(FRAME.lazy()).select(locked, recoded)
    for code in (-1, -2):
        codes[4321] = code  # not in the sample
        assert dataset.cache(tmp_path, version=1)[[4321]]["id"].item() == code


def test_an_excused_function_is_still_tried(table, set_to, tmp_path):
    dataset = table.map_batches(lambda f: f.select(c("id") * int(os.environ["TEST_SETTING"])))
    for value in (2, 3):
        set_to(value)
        assert dataset.cache(tmp_path / "cache", version=1)[[1]]["id"].item() == value


def test_a_functions_version_stands_in_for_it_alone(table, set_to, tmp_path):
    lock = threading.Lock()

    def entry(function, version):
        dataset = table.map_batches(function, version=version).map_batches(scale)
        return dataset.cache(tmp_path / "cache").cache_path

    first = entry(lambda f: lock and f, 1)
    assert entry(noted, 1) == first
    assert not (tmp_path / "log").exists()
    assert entry(noted, 2) != first
    set_to(3)
    assert entry(noted, 1) != first
    with pytest.raises(TypeError, match="version must be"):
        table.map_batches(noted, version=1.5)


def test_a_function_is_checked_within_its_batch_size(tmp_path, set_to):
    def at_most_eight(frame):
        assert frame.height <= 8
        return scale(frame)

    for factor in (2, 3):
        set_to(factor)
        table = tl.from_polars(FRAME.head(100)).map_batches(at_most_eight, batch_size=8)
        assert table.cache(tmp_path / "c")[:]["id"].tolist() == [i * factor for i in range(100)]
