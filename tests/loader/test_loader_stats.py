"""`stats()` and profiler traces. Sleeps give lower bounds, which a busy machine cannot break."""

import time

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from loader_datasets import FORKING, Batches, Items, Stream

import tabload as tl

pytestmark = pytest.mark.filterwarnings(*FORKING)


def slow(value):
    time.sleep(0.1)
    return value


def table(rows=1000):
    return tl.from_arrow(pa.table({"id": np.arange(rows)}))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [lambda: table().cache(), table, lambda: Batches(1000)])
def test_only_delivered_rows_of_the_latest_pass_count(dataset, workers):
    loader = tl.DataLoader(dataset(), 7, num_workers=workers)
    assert "No batch" in str(loader.stats())
    for _ in range(2):
        for count, _batch in enumerate(loader, 1):
            stats = loader.stats()
            assert (stats.batches, stats.rows) == (count, min(7 * count, 1000))
    stats = loader.stats()
    assert stats == loader.stats()
    assert 0 < stats.first_batch_seconds <= stats.seconds
    assert stats.rows_per_second == pytest.approx(1000 / stats.seconds)


def test_a_resumed_pass_counts_from_where_it_began():
    first, second = (tl.DataLoader(Stream([9]), 2) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    list(second)
    assert (second.stats().batches, second.stats().rows) == (4, 7)


CASES = {
    "items": (lambda: Items(4, slow), {}, "read", "__getbatch__"),
    "processes": (lambda: Items(4, slow), {"num_workers": 1}, "read", "__getbatch__"),
    "batches": (lambda: Batches(4, slow), {"num_workers": 1}, "read", "raise num_workers"),
    "transform": (lambda: table(4).cache(), {"transform": slow}, "transform", "worker_type="),
    "streamed": (lambda: table(4).map_batches(slow), {}, "read", "add .cache(directory)"),
    "building": (lambda: table(4).map_batches(slow).cache(), {}, "read", "later epochs reuse"),
}


@pytest.mark.parametrize(("dataset", "options", "stage", "remedy"), CASES.values(), ids=CASES)
def test_the_advice_follows_the_slowest_stage(dataset, options, stage, remedy):
    loader = tl.DataLoader(dataset(), **options)
    assert sum(1 for _ in loader) == 4
    stats = loader.stats()
    assert stats.stage_seconds[stage] >= 0.1
    assert stats.wait_fraction > 0.5
    *lines, advice = str(stats).splitlines()
    assert [line[:13].strip() for line in lines] == [
        *("rows/s", "first batch", "waiting", "read", "transform", "gather", "copy"),
        *("queue depth", "bytes held"),
    ]
    assert advice.startswith(f"{stats.wait_fraction:.0%} of the time went to waiting on ")
    assert remedy in advice


def test_slow_starting_workers_are_not_blamed_on_the_dataset():
    loader = tl.DataLoader(Items(2), num_workers=1, worker_init_fn=slow)
    list(loader)
    assert "persistent_workers=True" in loader.stats().advice


def test_a_loader_that_keeps_up_needs_no_change():
    loader = tl.DataLoader(Batches(1))
    batches = iter(loader)
    next(batches)
    time.sleep(40 * loader.stats().seconds)
    assert loader.stats().wait_fraction < 0.05
    assert "nothing to change" in loader.stats().advice


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cached", [False, True])
def test_the_stages_show_in_a_profile(cached, workers):
    dataset = table().cache() if cached else table()
    loader = tl.DataLoader(dataset, 100, num_workers=workers, transform=pl.col("id") + 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(loader)
    names = {event.name for event in profile.events()}
    assert {f"tabload.{stage}" for stage in ("wait", "read", "gather", "transform")} <= names
