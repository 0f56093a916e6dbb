"""Running each mode for its share of the time."""

from __future__ import annotations

import gc
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import torch

from tabload.benchmark import sample
from tabload.benchmark.modes import Mode, other_modes, table_modes
from tabload.benchmark.report import Report, Result
from tabload.benchmark.timing import Timing, time_epoch
from tabload.dataset import TableDataset
from tabload.indices import positive
from tabload.loader.arguments import refuse_raw_table
from tabload.machine import usable_cores
from tabload.progress import Bar

# A table's rows are read about seven times: to choose them, to set up, and when streaming.
_SHARE_TO_READ = 1 / 20
_ENOUGH_EPOCHS = 9
_SMALL_EPOCH_BATCHES = 20


def bench(
    dataset: Any,
    *,
    batch_size: int = 4096,
    seconds: float = 60,
    collate_fn: Callable[[Any], Any] | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> Report:
    """Time shuffled epochs of your dataset, with torch's per-item loading and with tabload.

    No model runs, so a speed-up is the most that training can gain. Some modes start processes,
    so in a script call it under `if __name__ == "__main__":`. Others call the dataset from several
    threads at once.

    Args:
        dataset: A table, or any dataset that `tl.DataLoader` takes.
        batch_size: The rows in a batch.
        seconds: About the longest to run for. A large table is measured on its first rows.
        collate_fn: As in torch, for a dataset of items.
        directory: Where the trial disk cache is made, and then removed. By default, the temporary
            folder.

    Returns:
        A report, which prints as a table. `report.save_chart(path)` draws it in the format of the
            path's suffix, and needs matplotlib. `report.to_dict()` has `rows`, `batch_size`,
            `cores`, `notes` and `results`. Each result is one mode, with its `name`, `shuffle`,
            whether it is `tabload`'s, the `rates` of its epochs, their median `rows_per_second`,
            `set_up_seconds`, `first_batch_seconds`, and whether it ran `whole_epochs`. A mode
            that failed has an `error` and no figures.

    Examples:
        >>> flights = tl.scan_parquet("data/flights").select("distance").head(1000)
        >>> print(tl.bench(flights, batch_size=100, seconds=0.1))
        1,000 rows in batches of 100, on ... cores
        ...
    """
    return compare(dataset, batch_size, seconds, collate_fn, directory, stack=False)


def compare(
    dataset: Any,
    batch_size: int,
    seconds: float,
    collate_fn: Callable[[Any], Any] | None,
    directory: str | os.PathLike[str] | None,
    *,
    stack: bool,
) -> Report:
    batch_size = positive(batch_size, "batch_size")
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds}")
    refuse_raw_table(dataset, None, stacks_items=collate_fn is None)
    if isinstance(dataset, TableDataset) and collate_fn is not None:
        raise ValueError("a TableDataset gives whole batches, so it takes no collate_fn")
    deadline = time.perf_counter() + seconds
    if isinstance(dataset, Sized) and not len(dataset):
        raise ValueError("the dataset has no rows, so there is nothing to measure")
    with (
        tempfile.TemporaryDirectory(prefix="tabload-bench-", dir=directory) as scratch,
        torch.random.fork_rng([]),  # loaders draw their seeds from the user's generator
    ):
        if isinstance(dataset, TableDataset):
            dataset, notes = sample.sample(dataset, seconds * _SHARE_TO_READ)
            dataset, more = sample.stacked(dataset) if stack else (dataset, [])
            notes += [*more, "Per-item loading read rows that were converted and in memory."]
            modes = table_modes(dataset, batch_size, Path(scratch))
        else:
            modes, notes = other_modes(dataset, batch_size, collate_fn)
        rows = len(dataset) if isinstance(dataset, Sized) else None
        if rows is not None and rows < _SMALL_EPOCH_BATCHES * batch_size:
            notes.append("An epoch has few batches, so the cost of starting one dominates.")
        results = _run(modes, rows, batch_size, deadline)
    return Report(rows, batch_size, usable_cores(), results, notes)


def _run(modes: list[Mode], rows: int | None, batch_size: int, deadline: float) -> list[Result]:
    results = []
    with Bar(modes, disable=None, leave=False, unit=" modes") as bar:
        for done, mode in enumerate(bar):
            bar.set_description(mode.name)
            share = (deadline - time.perf_counter()) / (len(modes) - done)
            try:
                results.append(_measure(mode, rows, batch_size, share))
            except Exception as error:
                if not done:  # the plainest way fails, so the dataset is at fault
                    raise
                failure = f"{type(error).__name__}: {error}".strip()
                results.append(Result(mode.name, mode.shuffle, mode.ours, error=failure))
            gc.collect()  # frees this mode's copy of the rows, and stops its workers
    return results


def _measure(mode: Mode, rows: int | None, batch_size: int, seconds: float) -> Result:
    start = time.perf_counter()
    loader = mode.set_up()
    set_up = time.perf_counter() - start
    timings: list[Timing] = []
    longest = 0.0
    while len(timings) < _ENOUGH_EPOCHS:
        now = time.perf_counter()
        if timings and now + longest > start + seconds:
            break
        timings.append(time_epoch(lambda: loader, rows, batch_size, seconds / 6))
        longest = max(longest, time.perf_counter() - now)
    rates = [timing.rows_per_second for timing in timings]
    return Result(
        mode.name,
        mode.shuffle,
        mode.ours,
        rows_per_second=statistics.median(rates),
        rates=tuple(rates),
        set_up_seconds=set_up,
        first_batch_seconds=timings[0].first_batch_seconds,
        whole_epochs=all(timing.whole for timing in timings),
    )
