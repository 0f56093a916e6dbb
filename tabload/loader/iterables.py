"""Iterable datasets, of rows or of whole Arrow batches. Each worker has its own iterator."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import IterDataPipe, default_collate, default_convert, graph_settings

from tabload.batch import Batch
from tabload.batch.allocation import fresh
from tabload.errors import StateError
from tabload.loader.jobs import Fetched, Key, Transform
from tabload.loader.results import TABLES, as_batch, as_frame
from tabload.loader.rng import building
from tabload.loader.stats import timed
from tabload.workers import info

_END = object()

# One worker's place: "count" batches given; "done"; and either the dataset's own "state" (with
# the rows to "skip" after it) or a checksum of the "first" batch, to check a replay by.
Cursor = dict[str, Any]


@dataclass(frozen=True, slots=True)
class NextBatch:
    key: Key
    token: int  # tells passes apart
    cursors: list[Cursor] | None  # to resume from, by worker


@dataclass
class IterableJob:
    dataset: Any
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    transform: Transform
    in_workers: bool
    on_threads: bool
    _feeds: dict[int, _Feed] = field(default_factory=dict)

    def __call__(self, task: NextBatch) -> Fetched | None:
        worker = info.current() if self.in_workers else None
        number = worker.id if worker else 0
        feed = self._feeds.get(number)
        if feed is None or feed.token != task.token:
            cursor = task.cursors[number] if task.cursors else {"count": 0}
            feed = self._feeds[number] = _Feed(self, worker, task, cursor)
        fetched = Fetched(task.key, 0, [])
        with building((*task.key, number, feed.cursor["count"])):
            with timed(fetched.seconds, "read"):
                raw, rows = feed.next()
                if raw is _END:
                    return None
                fetched.sizes, fetched.cursor = [rows], (number, feed.cursor)
                if self.transform.expressions is None:
                    fetched.batches = [as_batch(raw) if isinstance(raw, TABLES) else raw]
            if self.transform.expressions is not None:
                self.transform.bundle(as_frame(raw), fetched, fresh)
            self.transform.call(fetched)
        return fetched


def has_state(thing: Any) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


class _Feed:
    def __init__(
        self, job: IterableJob, worker: info.WorkerInfo | None, task: NextBatch, cursor: Cursor
    ) -> None:
        self.token, self.cursor = task.token, cursor
        self._job, self._worker = job, worker
        self._dataset = worker.dataset if worker else job.dataset
        self._key = task.key
        self._holder: Any = None  # of the state: the dataset or its iterator
        self._batches = self._open(cursor)
        self._fresh = True

    def next(self) -> tuple[Any, int]:
        raw, rows, place = next(self._batches, (_END, 0, {}))
        if self._fresh:
            self._fresh = False
            self._refuse_duplicates()
            if raw is not _END and self._holder is None and not self.cursor["count"]:
                place["first"] = _checksum(raw)
        self.cursor = self.cursor | place | {"count": self.cursor["count"] + 1}
        return raw, rows

    def _open(self, cursor: Cursor) -> Iterator[tuple[Any, int, Cursor]]:
        dataset, worker, saved = self._dataset, self._worker, "state" in cursor
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(
                dataset, torch.Generator().manual_seed(hash(self._key))
            )
            if worker:
                graph_settings.apply_sharding(dataset, worker.num_workers, worker.id)
        if saved and has_state(dataset):
            dataset.load_state_dict(copy.deepcopy(cursor["state"]))
        if cursor.get("done"):
            return  # only now, since that state may say how the next epoch begins
        items = iter(dataset)
        self._holder = next(filter(has_state, (dataset, items)), None)
        if saved and self._holder is None:
            raise StateError("the state is from a dataset with load_state_dict, which this lacks")
        if saved and self._holder is not dataset:
            self._holder.load_state_dict(copy.deepcopy(cursor["state"]))
        batches = self._group(items, cursor.get("skip", 0))
        for count in range(0 if saved else cursor["count"]):
            with building((*self._key, worker.id if worker else 0, count)):
                raw = next(batches, (_END,))[0]
            if raw is _END or (count == 0 and _checksum(raw) != cursor.get("first")):
                raise StateError(
                    "this iterable dataset gave other rows when replayed, so it cannot resume "
                    "mid-epoch. Make its order repeatable, or give it state_dict and "
                    "load_state_dict."
                )
        yield from batches

    def _place(self, **more: Any) -> Cursor:
        if self._holder is None:
            return {}
        return {"state": copy.deepcopy(self._holder.state_dict()), **more}

    def _group(self, items: Iterator[Any], skip: int) -> Iterator[tuple[Any, int, Cursor]]:
        job, size = self._job, self._job.batch_size
        stock = job.collate in (default_collate, default_convert)
        if size is None:
            for item in items:
                whole = stock and isinstance(item, TABLES)
                batch = item if whole else job.collate(item)
                yield batch, len(item) if whole else _rows_in(batch), self._place()
            return
        before = self._place()
        if (first := next(items, _END)) is _END:
            return
        items = chain([first], items)
        if stock and isinstance(first, TABLES):
            yield from self._rebatch(items, size, before, skip)
            return
        while (rows := list(islice(items, size))) and (len(rows) == size or not job.drop_last):
            # After a short batch the dataset has ended, and may have reset its state.
            yield job.collate(rows), len(rows), self._place(done=len(rows) < size)
            if len(rows) < size:
                return

    def _rebatch(
        self, tables: Iterator[Any], size: int, before: Cursor, skip: int
    ) -> Iterator[tuple[Any, int, Cursor]]:
        """A batch may end inside a table, so its place is the state before that table."""
        held: list[Any] = []
        for table in tables:
            while skip < len(table):
                held.append(table.slice(skip, size - sum(map(len, held))))
                skip += len(held[-1])
                if sum(map(len, held)) == size:
                    yield _joined(held), size, before and before | {"skip": skip}
                    held = []
            before, skip = self._place(), 0
        if held and not self._job.drop_last:
            yield _joined(held), sum(map(len, held)), self._place(done=True)

    def _refuse_duplicates(self) -> None:
        worker = self._worker
        shared = self._job.on_threads and worker is not None and worker.num_workers > 1
        if shared and not (info.was_asked() or self.cursor.get("done")):
            raise ValueError(
                "every thread would yield all of this iterable dataset's rows, because it never "
                "called tl.get_worker_info(); torch's get_worker_info() is None in threads. Split "
                "the rows by tl.get_worker_info(), or pass worker_type='process' or num_workers=1."
            )


def _joined(tables: list[Any]) -> Any:
    if isinstance(tables[0], pl.DataFrame):
        return pl.concat(tables)
    return pa.concat_tables(map(pa.table, tables))


def _rows_in(batch: Any) -> int:
    return batch.num_rows if isinstance(batch, Batch) else 1


def _checksum(raw: Any) -> int:
    """Of the values that are sure to be the same in another process."""
    crc = 0
    if isinstance(raw, TABLES):
        head = raw.slice(0, 64)
        raw = head.to_dict(as_series=False) if isinstance(head, pl.DataFrame) else head.to_pydict()
    for leaf in pytree.tree_leaves(raw):
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().flatten()[:4096].tolist()
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            leaf = leaf.ravel()[:4096].tolist()
        elif not isinstance(leaf, int | float | str | bytes):
            continue
        crc = zlib.crc32(ascii(leaf).encode(), crc)
    return crc
