"""Cutting an epoch into tasks."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from tabload.errors import StateError
from tabload.indices import Selection, as_rows, integer_rows
from tabload.loader.iterables import has_state
from tabload.loader.jobs import Fetched, Key, Task
from tabload.loader.progress import Position
from tabload.loader.streaming import Streamer
from tabload.sampling.orders import LaneSchedule, Schedule

_TRANSFORM_SECONDS = 0.004


class Fusing:
    """How many batches to fetch at once.

    It starts at one, so that the first batch comes early, and grows up to `most`. With a
    transform function it stays at a few milliseconds' worth, so that workers share the load.
    """

    def __init__(self, most: int, has_functions: bool) -> None:
        self._most = most
        self._allowed = 1 if has_functions else most
        self._has_functions = has_functions
        self._last = 0

    def next(self) -> int:
        self._last = min(4 * self._last, self._allowed) or 1
        return self._last

    def observe(self, fetched: Fetched) -> None:
        if self._has_functions and self._most > 1:
            each = fetched.seconds.get("transform", 0.0) / len(fetched.sizes)
            self._allowed = min(int(_TRANSFORM_SECONDS / max(each, 1e-9)) + 1, self._most)

    def ranges(self, first: int, steps: int) -> Iterator[tuple[int, int]]:
        while first < steps:
            last = min(first + self.next(), steps)
            yield first, last
            first = last


def scheduled(
    schedule: Schedule,
    key: Key,
    first: int,
    fusing: Fusing,
    form: Callable[[Selection], Any],
    deferred: bool,
) -> Iterator[Task]:
    """`deferred`: the worker finds the rows, which only a thread can do."""

    def select(start: int, stop: int) -> tuple[Any, list[int]]:
        selection, sizes = schedule.batches(start, stop)
        return form(selection), sizes

    for start, stop in fusing.ranges(first, schedule.steps):
        yield Task(key, start, partial(select, start, stop) if deferred else select(start, stop))


def as_list(selection: Selection) -> list[int]:
    rows: list[int] = as_rows(selection).tolist()
    return rows


def as_key(selection: Selection) -> int:
    return as_list(selection)[0]


def streamed(
    schedule: LaneSchedule, key: Key, first: int, fusing: Fusing, streamer: Streamer
) -> Iterator[Task]:
    for start, stop in fusing.ranges(first, schedule.steps):
        sizes = schedule.lane.sizes(start, stop)
        fetcher = streamer.take(sum(sizes))
        yield Task(key, start, partial(fetcher.wait, sizes), fetcher)
        del fetcher  # it holds a window


class ForeignSampler:
    """The user's own sampler. It resumes by its own state, or by a replay that is checked."""

    def __init__(self, source: Any, batched: bool) -> None:
        self._source, self._batched = source, batched
        inner: Any = source.sampler if type(source) is BatchSampler else source
        self._stateful = inner if has_state(inner) else None
        # Each rank's indices differ, so no one checksum would do; but its epoch decides them.
        self._distributed = inner if isinstance(inner, DistributedSampler) else None

    def cursor(self, checksum: int | None = None) -> dict[str, Any] | None:
        if self._stateful is not None:
            return {"state": copy.deepcopy(self._stateful.state_dict())}
        if (sampler := self._distributed) is not None:
            return {"epoch": sampler.epoch, "arrangement": [sampler.num_replicas, sampler.seed]}
        return None if checksum is None else {"checksum": checksum}

    def tasks(self, position: Position, key: Key, fusing: Fusing, to_rows: bool) -> Iterator[Task]:
        """Restores the sampler now, so that a refusal comes before any worker starts."""
        saved, step = position.cursors.get(position.steps) or {}, position.steps
        if "state" in saved and self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(saved["state"]))
            if len(position.legs) == 1 or type(self._source) is BatchSampler:
                return self._tasks(iter(self._source), position, key, fusing, to_rows, 0)
        if step and self._distributed is not None:
            self._distributed.set_epoch(saved.get("epoch", 0))
        indices, checksum = iter(self._source), 0
        for batch in islice(indices, step):
            checksum = _checksum(batch, checksum)
        if len(position.legs) > 1 or (step and saved != self.cursor(checksum)):
            raise StateError(
                "replaying the sampler did not give the batches that were taken before, so it "
                "cannot resume mid-epoch. Keep its seed, batch size and world size, give it "
                "state_dict and load_state_dict, or use shuffle= or one of tabload's samplers."
            )
        return self._tasks(indices, position, key, fusing, to_rows, checksum)

    def length(self) -> int | None:
        try:
            return len(self._source)
        except (TypeError, NotImplementedError):
            return None

    def _tasks(
        self,
        indices: Iterator[Any],
        position: Position,
        key: Key,
        fusing: Fusing,
        to_rows: bool,
        checksum: int,
    ) -> Iterator[Task]:
        step = position.steps
        while True:
            batches = []
            for batch in islice(indices, fusing.next()):
                # Copied, since a sampler may refill one list or array while we run ahead.
                if to_rows:
                    batch = integer_rows(batch if hasattr(batch, "__len__") else list(batch)).copy()
                elif isinstance(batch, list | np.ndarray):
                    batch = batch.copy()
                elif self._batched and not hasattr(batch, "__len__"):
                    batch = list(batch)
                checksum = _checksum(batch, checksum)
                batches.append(batch)
                position.cursors[step + len(batches)] = self.cursor(checksum)
            if not batches:
                return
            sizes = [len(batch) if to_rows or self._batched else 1 for batch in batches]
            yield Task(
                key, step, (np.concatenate(batches) if len(sizes) > 1 else batches[0], sizes)
            )
            step += len(batches)


def _checksum(batch: Any, checksum: int) -> int:
    """Of a batch's first indices: enough to tell another order, at no cost per row."""
    keys = list(batch[:4]) if isinstance(batch, list | tuple | range) else [batch]
    if isinstance(batch, np.ndarray | torch.Tensor):
        keys = batch.reshape(-1)[:4].tolist()
    plain = [int(k) if isinstance(k, np.integer) else k for k in keys]
    text = ascii([k if isinstance(k, int | str | tuple) else None for k in plain])
    return zlib.crc32(text.encode(), checksum)
