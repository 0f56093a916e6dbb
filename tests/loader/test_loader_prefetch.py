"""How far the loader runs ahead. Gates, not clocks, decide when a fetch finishes."""

import sys
import threading
import time
import traceback

import numpy as np
import pyarrow as pa
import pytest
from loader_datasets import Batches, lists, until

import tabload as tl
from tabload.waiting import wait_for
from tabload.workers.depth import Depth


class Gated:
    """Fetch `i` finishes once `i < open_to`."""

    def __init__(self, open_to=10**6, make=np.copy):
        self.open_to, self.make, self.started, self.finished = open_to, make, [], []

    def __len__(self):
        return 2000

    def __getbatch__(self, rows):
        self.started.append(int(rows[0]))
        until(lambda: rows[0] < self.open_to)
        self.finished.append(int(rows[0]))
        return self.make(rows)

    def settles_at(self, count):
        until(lambda: len(self.finished) >= count)
        time.sleep(0.03)  # a chance to go too far
        return len(self.started) == count


def take_late(dataset, batches):
    """Come for a batch before it is ready."""
    taker = threading.get_ident()

    def is_waiting():
        stack = traceback.walk_stack(sys._current_frames()[taker])
        return any(frame.f_code is wait_for.__code__ for frame, _ in stack)

    def open_one():
        until(is_waiting)
        dataset.open_to += 1

    opener = threading.Thread(target=open_one)
    opener.start()
    batch = next(batches)
    opener.join()
    return batch


def test_the_first_batch_does_not_wait_for_the_others():
    dataset = Gated(open_to=1)
    batches = iter(tl.DataLoader(dataset, num_workers=2, prefetch_factor=8, timeout=20))
    assert (next(batches).tolist(), dataset.finished) == ([0], [0])
    dataset.open_to = len(dataset)


@pytest.mark.parametrize(("workers", "factor"), [(1, 1), (3, 2)])
def test_a_fixed_depth_is_kept_full_and_never_exceeded(workers, factor):
    dataset = Gated()
    loader = tl.DataLoader(dataset, num_workers=workers, prefetch_factor=factor)
    batches = iter(loader)
    for taken in range(1, 5):
        next(batches)
        assert dataset.settles_at(taken + workers * factor)
    assert loader.stats().queue_depth == workers * factor


def test_without_workers_nothing_is_fetched_ahead():
    dataset = Gated()
    next(iter(tl.DataLoader(dataset)))
    assert dataset.started == [0]


def test_a_fixed_depth_counts_a_tables_transform_calls():
    calls, table = [], tl.from_arrow(pa.table({"id": np.arange(5000)})).cache()
    batches = iter(tl.DataLoader(table, num_workers=2, prefetch_factor=3, transform=calls.append))
    for _ in range(50):
        next(batches)
    until(lambda: len(calls) >= 56)
    time.sleep(0.03)
    assert len(calls) == 56


def test_the_depth_grows_when_a_full_buffer_runs_dry():
    dataset = Gated(open_to=3)
    loader = tl.DataLoader(dataset, num_workers=1)
    batches = iter(loader)
    seen = [next(batches)]
    until(lambda: len(dataset.finished) == 3 and loader.stats().bytes_held >= 16)
    assert dataset.settles_at(3)
    seen += next(batches), next(batches)
    assert loader.stats().queue_depth == 2
    seen.append(take_late(dataset, batches))
    dataset.open_to = len(dataset)
    assert dataset.settles_at(4 + 4)
    assert loader.stats().queue_depth == 4
    assert lists([*seen, *batches]) == [[row] for row in range(len(dataset))]


def test_the_depth_does_not_grow_for_a_producer_that_is_just_slow():
    dataset = Gated(open_to=1)
    loader = tl.DataLoader(dataset, num_workers=1)
    batches = iter(loader)
    next(batches)
    for _ in range(5):
        take_late(dataset, batches)
    assert loader.stats().queue_depth == 2
    dataset.open_to = len(dataset)


@pytest.mark.parametrize(
    "form",
    [lambda b: b, lambda b: [{"x": b.numpy()}], lambda b: pa.table({"x": b.numpy()})],
    ids=["tensor", "nested", "arrow"],
)
@pytest.mark.parametrize(("budget", "ahead"), [(3500, 3), (10, 1)])
def test_the_byte_budget_bounds_the_depth(budget, ahead, form):
    dataset = Gated(make=lambda rows: np.zeros(1000, np.uint8))
    loader = tl.DataLoader(dataset, num_workers=4, prefetch_bytes=budget, transform=form)
    batches = iter(loader)
    for taken in (1, 2):
        next(batches)
        assert dataset.settles_at(taken + ahead)
    assert ahead * 1000 <= loader.stats().bytes_held <= (ahead + 1) * 1000


def test_growth_stops_at_the_budget():
    depth, limits = Depth(workers=2, factor=None, budget=2000), []
    depth.weigh(100)
    for _ in range(5):
        limits.append(depth.limit)
        depth.observe(empty=False, full=True)
        depth.observe(empty=True, full=False)
    assert limits == [4, 8, 16, 20, 20]


def test_a_tables_fetches_shrink_to_fit_the_budget():
    table = tl.from_arrow(pa.table({"id": np.arange(1_000_000)})).cache()
    loader = tl.DataLoader(table, 1000, True, num_workers=2, prefetch_bytes=100_000)
    assert sum(batch.num_rows for batch in loader) == 1_000_000
    assert 8000 <= loader.stats().bytes_held <= 125_000


def test_uneven_fetches_keep_their_order():
    dataset = Batches(200, lambda rows: time.sleep(0.005 * (rows[0] % 17 == 0)) or rows)
    orders = [lists(tl.DataLoader(dataset, 1, True, seed=0, num_workers=n)) for n in (0, 1, 3)]
    assert orders[0] == orders[1] == orders[2]
