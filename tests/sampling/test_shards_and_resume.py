"""Ranks take equal steps, each row comes once, and a resumed run equals an unbroken one."""

import contextlib
import io
import itertools
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from plain import ids

import tabload as tl
from tabload.errors import StateError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state-v1.json"
MODES = ["in order", "uniform", "window", "weighted", "groups", "tokens"]
modes, sizes, worlds = st.sampled_from(MODES), st.integers(1, 9), st.integers(1, 5)


def make(mode, rows, size, seed=7, **options):
    numbers = np.arange(rows)
    table = tl.from_polars(pl.DataFrame({"id": numbers}))
    options = {"seed": seed, "num_workers": 0} | options
    if mode in MODES[:3]:
        window = {"window_rows": 40} if mode == "window" else {}
        shuffle = {"in order": False, "uniform": True}.get(mode, mode)
        return tl.DataLoader(table, size, shuffle, **window, **options)
    sampler = {
        "weighted": lambda: tl.WeightedBatchSampler(numbers + 1, size, replacement=False),
        "groups": lambda: tl.GroupBatchSampler(numbers * 7 % 31, size),
        "tokens": lambda: tl.TokenBatchSampler(numbers % 5 + 1, size + 4),
    }[mode]()
    return tl.DataLoader(table, batch_sampler=sampler, **options)


def run(loaders, steps=None):
    """Each rank's batches, and whether tabload warned that rows repeat."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "too few rows")
        taken = [[b["id"].tolist() for b in itertools.islice(loader, steps)] for loader in loaders]
    return taken, bool(caught)


def flat(taken):
    return sorted(row for batches in taken for batch in batches for row in batch)


@examples(60)
@given(modes, st.integers(1, 120), sizes, worlds, st.booleans())
def test_equal_steps_and_each_row_once(mode, rows, size, world, even):
    loaders = [make(mode, rows, size, shard=(r, world), even_steps=even) for r in range(world)]
    taken, warned = run(loaders)
    assert [len(batches) for batches in taken] == [len(loader) for loader in loaders]
    assert all(batch for batches in taken for batch in batches)
    assert len({len(batches) for batches in taken}) == 1 or not even
    assert sorted(set(flat(taken))) == list(range(rows))
    units = min(rows, 31) if mode == "groups" else rows
    assert warned == (len(flat(taken)) > rows) == (even and units < world * len(taken[0]))
    if mode in MODES[:4]:
        assert all(len(batch) == size for batches in taken for batch in batches[:-2])
        assert len(taken[0]) == -(-rows // (world * size))


@given(st.sampled_from(MODES[:3]), st.integers(0, 120), sizes, worlds)
def test_drop_last_gives_equal_full_batches(mode, rows, size, world):
    taken, _ = run([make(mode, rows, size, shard=(r, world), drop_last=True) for r in range(world)])
    expected = [size] * (rows // (world * size))
    assert all([len(batch) for batch in batches] == expected for batches in taken)
    assert len(set(flat(taken))) == len(flat(taken))


@examples(50)
@given(
    modes,
    st.integers(1, 150),
    st.lists(st.tuples(sizes, worlds, st.integers(1, 6)), min_size=2, max_size=4),
)
def test_the_rest_of_the_epoch_comes_once_on_any_world_and_batch_size(mode, rows, legs):
    state, seen, repeats = None, [], False
    for number, (size, world, steps) in enumerate(legs):
        loaders = [make(mode, rows, size, seed=number, shard=(r, world)) for r in range(world)]
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        taken, warned = run(loaders, None if number == len(legs) - 1 else steps)
        seen, repeats = seen + flat(taken), repeats or warned
        assert len({len(batches) for batches in taken}) == 1
        state = json.loads(json.dumps(loaders[0].state_dict()))
        assert all(loader.state_dict() == state for loader in loaders)
        if state["epoch"]:
            break
    assert sorted(set(seen) if repeats else seen) == list(range(rows))
    assert len(json.dumps(state)) < 400


def noisy(batch):
    return batch["id"].tolist(), tl.batch_rng().random()


@pytest.mark.parametrize("mode", MODES)
def test_resuming_after_any_batch_and_twice_over(mode):
    def loader(**options):
        return make(mode, 60, 8, shard=(1, 2), transform=noisy, **options)

    def take(loader, count):
        return list(itertools.islice(itertools.chain(loader, loader, loader, loader), count))

    steps = len(loader())
    unbroken = take(loader(), 3 * steps)
    assert len({noise for _, noise in unbroken}) == len(unbroken)
    for stop in range(steps + 2):
        first, second, third = loader(num_workers=2), loader(seed=0, num_workers=3), loader(seed=1)
        taken = take(first, stop)
        second.load_state_dict(first.state_dict())
        assert second.state_dict() == first.state_dict()
        second.set_epoch(9)
        taken += take(second, 1)
        third.load_state_dict(second.state_dict())
        assert taken + take(third, 3 * steps - len(taken)) == unbroken
        assert len(third) == steps


def test_state_loads_with_weights_only():
    loader, file = make("window", 100, 8), io.BytesIO()
    next(iter(loader))
    torch.save(loader.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == loader.state_dict()


def test_state_follows_the_rows_and_not_their_path(tmp_path):
    for name, numbers in (("a", range(50)), ("b", range(49, -1, -1))):
        table = pa.table({"id": numbers})
        pq.write_table(table, tmp_path / name, compression="none", use_dictionary=False)
    scan, moved = (
        tl.scan_parquet(tmp_path / "a"),
        tl.scan_parquet(shutil.copy(tmp_path / "a", tmp_path / "c")),
    )
    loader = tl.DataLoader(scan.split(0.5)[0], 5, True)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), ids(batches)
    for same in (
        moved.split(0.5)[0],
        moved.split(0.5)[0].cache(tmp_path / "cache"),
        scan.cache().split(0.5)[0],
    ):
        resumed = tl.DataLoader(same, 5, True)
        resumed.load_state_dict(state)
        assert ids(resumed) == rest
    others = [
        scan.split(0.5)[1],
        scan.head(25),
        scan.split(0.5)[0].sort("id", descending=True),
        tl.scan_parquet(tmp_path / "b").split(0.5)[0],
    ]
    for other in others:
        with pytest.raises(StateError, match="other data"):
            tl.DataLoader(other, 5, True).load_state_dict(state)


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(MODES, 2)))
def test_state_from_another_order_is_refused(saved, loaded):
    with pytest.raises(StateError, match="saved with"):
        make(loaded, 50, 5).load_state_dict(make(saved, 50, 5).state_dict())


@pytest.mark.parametrize("change", [{"version": 2}, {"legs": [[0, 1, 0, 1, 1]]}, {"seed": "x"}])
def test_state_that_makes_no_sense_is_refused(change):
    loader = make("uniform", 50, 5)
    with pytest.raises(StateError):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("mode", MODES)
def test_format_1_resumes_in_the_same_order(mode):
    saved = json.loads(FIXTURE.read_text())[mode]
    loader = make(mode, 5000, 4, seed=0, shard=(1, 3), transform=noisy)
    loader.load_state_dict(saved["state"])
    assert list(next(iter(loader))) == saved["next"]


REORDERINGS = {
    "by id": lambda table: table.select(pl.all().sort_by("id", descending=True)),
    "by x": lambda table: table.with_columns(pl.all().sort_by("x")),
    "shuffled": lambda table: table.select(pl.all().shuffle(seed=1)),
    "shifted": lambda table: table.select(pl.all().shift(3, fill_value=0)),
    "not at all": lambda table: table.with_columns(pl.col("x") - pl.col("x").mean()),
}


@pytest.mark.parametrize("after", ["nothing", "filter", "memory", "disk", "subset"])
def test_state_is_for_one_order_of_the_rows(after, tmp_path):
    def loader(reorder):
        rows = pl.DataFrame({"id": range(20), "x": [i * 7 % 20 / 3 for i in range(20)]})
        table = reorder(tl.from_polars(rows))
        dataset = {
            "nothing": lambda: table,
            "filter": lambda: table.filter(pl.col("id") >= 0),
            "memory": table.cache,
            "disk": lambda: tl.open_cache(table.cache(tmp_path).cache_path),
            "subset": lambda: torch.utils.data.Subset(table, range(10)),
        }[after]()
        return tl.DataLoader(dataset, 5, num_workers=0)

    for saved, loaded in itertools.product(REORDERINGS.values(), repeat=2):
        state = loader(saved).state_dict()
        refused = pytest.raises(StateError, match="other data")
        with contextlib.nullcontext() if saved is loaded else refused:
            loader(loaded).load_state_dict(state)
        del state["reordering"]  # as the first release saved it
        loader(loaded).load_state_dict(state)
