"""However a pass ends, nothing hangs and nothing is left."""

import gc
import itertools
import os
import signal
import sys
import threading
import traceback

import numpy as np
import psutil
import pyarrow as pa
import pytest
from loader_datasets import FORKING, Batches, Items, Stream, lists, until

import tabload as tl
from tabload.errors import WorkerError

pytestmark = pytest.mark.filterwarnings(*FORKING)

KINDS = pytest.mark.parametrize("kind", ["thread", "process"])
SOURCES = pytest.mark.parametrize("source", ["items", "iterable", "cached", "streamed"])


def make(source, kind, transform=None, **options):
    """Row numbers, one a batch, from two workers."""
    if source in ("items", "iterable"):
        dataset, steps = Items(60) if source == "items" else Stream([30, 30]), [int]
    else:
        table = tl.from_arrow(pa.table({"id": np.arange(60)}))
        dataset, steps = table.cache() if source == "cached" else table, [lambda b: int(b["id"])]
    steps += [transform] if transform else []
    return tl.DataLoader(dataset, num_workers=2, worker_type=kind, transform=steps, **options)


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # it ended after it was listed, or is a zombie
        return ""


def running():
    """Threads and processes, but not multiprocessing's own helpers, which last until exit."""
    me = psutil.Process()
    helpers = [child for child in me.children() if "multiprocessing." in command_of(child)]
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("tabload")}
    return threads | set(me.children(True)) - set(helpers)


@pytest.fixture(autouse=True)
def nothing_is_left():
    """With the collector off, since stopping must not wait for it."""
    before = running()
    gc.disable()
    try:
        yield lambda: running() - before
    finally:
        gc.enable()


@SOURCES
@KINDS
def test_break_and_an_exception_stop_the_workers(source, kind, nothing_is_left):
    def train():
        for _ in loader:
            assert nothing_is_left()
            raise KeyError

    loader = make(source, kind, lambda row: 1 // (row - 9))
    for _ in loader:
        break
    until(lambda: not nothing_is_left())
    with pytest.raises(KeyError):
        train()
    until(lambda: not nothing_is_left())
    batches = iter(loader)
    with pytest.raises(ZeroDivisionError):
        list(batches)
    until(lambda: not nothing_is_left())


@KINDS
def test_workers_stop_with_the_last_batch(kind, nothing_is_left):
    batches = iter(make("items", kind))
    assert len([*itertools.islice(batches, 60)]) == 60
    until(lambda: not nothing_is_left())


@KINDS
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_persistent_workers_end_with_their_loader(kind, in_a_cycle, nothing_is_left):
    loader = make("items", kind, persistent_workers=True)
    next(iter(loader))
    workers = nothing_is_left()
    assert [*loader] == list(range(60))
    assert nothing_is_left() == workers != set()
    if in_a_cycle:
        loader.batches = iter(loader)
        next(loader.batches)
    del loader
    if in_a_cycle:
        gc.collect()
    until(lambda: not nothing_is_left())


@SOURCES
@KINDS
def test_two_live_iterators_are_independent(source, kind):
    loader = make(source, kind, persistent_workers=True)
    expected = [*loader]
    first, second = iter(loader), iter(loader)
    head = [next(first) for _ in range(3)]
    rest, other = zip(*zip(first, second, strict=False), strict=True)
    assert [*head, *rest] == [*other, *second] == expected


@KINDS
def test_ctrl_c_ends_a_wait(kind, nothing_is_left, tmp_path):
    consumer = threading.get_ident()

    def stall(row):
        until(lambda: row != 3 or (tmp_path / "over").exists())
        return row

    def waits_for_a_batch():
        stack = traceback.walk_stack(sys._current_frames()[consumer])
        names = [frame.f_code.co_name for frame, _ in stack]
        return names[0] == "wait" and "__next__" in names

    def interrupt():
        until(waits_for_a_batch)
        os.kill(os.getpid(), signal.SIGINT)

    batches = iter(make("items", kind, stall))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.siginterrupt(signal.SIGINT, False)  # as polars leaves it: waits resume
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    finally:
        signal.signal(signal.SIGINT, handler)
        (tmp_path / "over").touch()
    until(lambda: not nothing_is_left())
    with pytest.raises(RuntimeError, match="ended with KeyboardInterrupt"):
        next(batches)


@SOURCES
def test_a_dead_worker_is_named_and_the_epoch_does_not_end_short(source, nothing_is_left, tmp_path):
    def die_once(row):
        if tl.get_worker_info().id == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return row

    loader = make(source, "process", die_once, persistent_workers=True)
    batches = iter(loader)
    with pytest.raises(WorkerError, match=r"worker 1 \(pid \d+\) was killed by SIGTERM"):
        list(batches)
    until(lambda: not nothing_is_left())
    with pytest.raises(RuntimeError, match="ended with WorkerError"):
        next(batches)
    assert len([*loader]) == 60


@KINDS
def test_a_timeout_names_the_worker(kind, nothing_is_left):
    release = threading.Event()
    loader = make("items", kind, lambda row: release.wait(60), timeout=0.05)
    with pytest.raises(WorkerError, match=r"timed out.*worker 0"):
        list(loader)
    release.set()
    until(lambda: not nothing_is_left())


@KINDS
def test_a_failed_worker_init_fn_reaches_the_caller(kind, nothing_is_left):
    with pytest.raises(ZeroDivisionError):
        list(make("items", kind, worker_init_fn=lambda worker: 1 / worker))
    until(lambda: not nothing_is_left())


def test_kept_batches_and_past_epochs_hold_no_descriptors():
    loader = tl.DataLoader(Batches(1000), num_workers=2, worker_type="process")
    next(iter(loader))
    before = psutil.Process().num_fds()
    kept = [batch for _ in range(2) for batch in loader]
    assert psutil.Process().num_fds() <= before
    assert lists(kept) == [[row] for row in range(1000)] * 2


def test_a_loader_may_run_on_any_thread():
    loader, rows = make("items", "process"), []
    thread = threading.Thread(target=lambda: rows.extend(loader))
    thread.start()
    thread.join()
    assert rows == list(range(60))
