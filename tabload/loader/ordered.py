"""Requests in one of tabload's own orders."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Any

from tabload.batch.allocation import Allocate, fresh
from tabload.batch_source import BatchSource
from tabload.dataset.source import TableSource
from tabload.indices import Rows, as_rows
from tabload.loader.config import EpochPlan, LoaderConfig, Requests
from tabload.loader.fetch import EpochKey, FetchRequest, apply_functions_to_each, fetch
from tabload.loader.grouping import batches_per_fetch
from tabload.loader.position import Progress
from tabload.loader.slices import SlicedChunks
from tabload.loader.stats import Meter, timed
from tabload.loader.streaming import Loads, StreamReader
from tabload.loader.windows import PackedWindows
from tabload.sampling.orders import Order, RowSchedule, Schedule
from tabload.sampling.samplers import OrderedBatchSampler
from tabload.sampling.shards import Segment, count_steps
from tabload.sampling.windows import WindowSchedule
from tabload.table import Table
from tabload.workers.depth import default_budget
from tabload.workers.prefetch import on_threads

_STREAMED_AHEAD_BYTES = 16 << 20  # for each worker
_LOOKUP_ROWS = 4096


@dataclass
class OrderedRequests(Requests):
    sampler: OrderedBatchSampler | None
    can_shard = True

    def order(self, config: LoaderConfig) -> Order:
        if self.sampler is not None:
            return self.sampler._order(len(config.source))
        return config.source.order(config.shuffle, config.window_rows)

    def describe(self, config: LoaderConfig) -> str:
        return self.order(config).identity()

    def length(self, config: LoaderConfig, rank: int, world: int) -> int:
        segment = self.segment(config, world)
        if self.sampler is not None:
            return self.order(config).schedule(0, 0, [segment], rank).steps
        return count_steps(len(config.source), segment, rank)

    def segment(self, config: LoaderConfig, world: int) -> Segment:
        segment = super().segment(config, world)
        return segment if self.sampler is None else self.sampler._segment(world, segment.even)

    def asked_epoch(self) -> int | None:
        return None if self.sampler is None else vars(self.sampler).pop("_asked_epoch", None)

    def open(
        self, config: LoaderConfig, progress: Progress, meter: Meter, allocate: Allocate
    ) -> EpochPlan:
        source, random = config.source, self.sampler is not None or config.shuffle is True
        with timed(meter.seconds, "read"):
            seed, epoch, *_ = progress.key
            schedule = self.order(config).schedule(seed, epoch, progress.segments, progress.rank)
            window_rows = None  # a mix has windows even in order, but needs them only to stream
            if config.shuffle and isinstance(schedule, WindowSchedule):
                window_rows = schedule.window_rows
            table = None if random else source.stream(window_rows)
            if table is None:
                source.open(random)
            else:
                table.prepare(table.schema.names())
        if schedule.repeats:
            warnings.warn(
                "too few rows are left for every rank to take the same number of steps, so some "
                "repeat. Pass even_steps=False to let the counts differ, or drop_last=True.",
                stacklevel=2,
            )
        if table is None:
            plan = _gathered(config, progress, meter, allocate, schedule)
        else:
            assert isinstance(schedule, RowSchedule)
            plan = _streamed(config, progress, meter, allocate, schedule, table)
        plan.last_step = lambda: max(schedule.steps, progress.first_step)
        return plan


def _gathered(
    config: LoaderConfig, progress: Progress, meter: Meter, allocate: Allocate, schedule: Schedule
) -> EpochPlan:
    source, key = config.source, progress.key
    first, size = progress.step, progress.segments[-1].size

    def rows(start: int, stop: int) -> tuple[Rows, list[int]]:
        selection, sizes = schedule.batches(start, stop)
        return as_rows(selection), sizes

    counts = batches_per_fetch(config, source, meter, size, default_budget(config.workers))
    steps = _step_ranges(first, schedule.steps, counts)
    if not source.groups_batches:
        requests = _one_by_one(source, schedule, key, first)
    elif config.context is None:  # the worker finds the rows, which only a thread can do
        requests = (FetchRequest(key, start, partial(rows, start, stop)) for start, stop in steps)
    else:
        requests = (FetchRequest(key, start, rows(start, stop)) for start, stop in steps)
    run = partial(fetch, source, config.transform, allocate if config.context is None else fresh)
    return EpochPlan(run, requests, progress.token, can_skip=not source.groups_batches)


def _one_by_one(source: BatchSource, schedule: Schedule, key: EpochKey, step: int) -> Iterator[Any]:
    """Rows are found for many batches at once, which costs little more than for one."""
    count = 1
    while step < schedule.steps:
        selection, sizes = schedule.batches(step, min(step + count, schedule.steps))
        rows, start = as_rows(selection), 0
        for size in sizes:
            yield FetchRequest(key, step, (source.keys(rows[start : start + size]), [size]))
            step, start = step + 1, start + size
        count = max(_LOOKUP_ROWS // max(sizes), 1)


def _streamed(
    config: LoaderConfig,
    progress: Progress,
    meter: Meter,
    allocate: Allocate,
    schedule: RowSchedule,
    table: Table,
) -> EpochPlan:
    first, source = min(progress.step, schedule.steps), TableSource(table)
    positions, row_bytes = list(schedule.positions(first, schedule.steps)), source.row_bytes()
    size, workers = progress.segments[-1].size, config.workers
    # What is loaded ahead is the buffer here, so what is fetched ahead need not grow far.
    budget = _STREAMED_AHEAD_BYTES * max(workers, 2)
    open_loads: Callable[[], Loads]
    ends: Iterable[int] = ()
    if isinstance(schedule, WindowSchedule):
        sized_by_user, max_rows = config.window_rows is not None, schedule.window_rows // 4
        budget = min(max(int(max_rows * row_bytes) // 2, budget), default_budget(workers))
        # Rows from two windows are slow to join, so the batch at a window's end is fetched alone.
        ends = accumulate(window.stop - window.start for window in schedule.windows(positions))
        windows = partial(schedule.windows, positions)
        open_loads = partial(PackedWindows, table, windows, workers, sized_by_user, meter)
    else:
        max_rows = config.window_rows or len(table)
        open_loads = partial(SlicedChunks, table, positions, config.window_rows, workers, meter)
    counts = batches_per_fetch(config, source, meter, size, budget, max_rows)
    stops = (first + step for end in ends for step in (end // size, -(-end // size)))
    requests: Iterator[Any] = (
        FetchRequest(
            progress.key,
            start,
            (schedule.offset(start) - schedule.offset(first), schedule.sizes(start, stop)),
        )
        for start, stop in _step_ranges(first, schedule.steps, counts, stops)
    )
    reader = StreamReader(open_loads(), reads_ahead=bool(workers))  # last, as it starts threads
    transform = config.transform
    if config.context is None:
        run = partial(reader.fetch, transform, allocate)
        return EpochPlan(run, requests, progress.token, budget=budget, stages=[reader])
    # Each process would decode every window, so threads here read and processes transform.
    read = on_threads(
        partial(reader.fetch, transform._replace(functions=()), allocate), requests, config.workers
    )
    run = partial(apply_functions_to_each, transform)
    return EpochPlan(run, read, progress.token, budget=budget, stages=[reader, read])


def _step_ranges(
    first: int, steps: int, counts: Iterator[int], stops: Iterable[int] = ()
) -> Iterator[tuple[int, int]]:
    """Ranges of these sizes, cut short so that none crosses one of the `stops`."""
    for stop in chain(stops, [steps]):
        while first < min(stop, steps):
            yield first, (first := min(first + next(counts), stop, steps))
