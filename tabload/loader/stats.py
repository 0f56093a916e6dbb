"""Where an epoch's time went."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter

import torch

from tabload.internals.torch import is_profiling
from tabload.machine import format_bytes
from tabload.waiting import Waits

_STAGES = ("read", "transform", "gather", "copy")

_WORTH_MENDING = 0.05
_FOR_A_STORE = (
    "To download faster, select fewer columns or run in the store's region; more workers will not "
    "help"
)


@dataclass(frozen=True)
class Stats:
    """Figures for a loader's current or latest epoch. Print it for a table and advice."""

    rows: int
    batches: int
    seconds: float
    rows_per_second: float
    first_batch_seconds: float
    wait_fraction: float  #: of `seconds`, spent waiting for the loader
    stage_seconds: Mapping[str, float]  #: read, transform, gather and copy, summed over workers
    queue_depth: int  #: fetches kept ahead
    bytes_held: int  #: the most that finished fetches held at once
    advice: str
    store_seconds: float = 0.0  #: of `seconds`, in which a read was waiting on a remote store

    def __str__(self) -> str:
        lines = {
            "rows/s": f"{self.rows_per_second:,.0f} ({self.rows:,} rows, {self.batches:,} batches)",
            "first batch": f"{self.first_batch_seconds:.3f} s",
            "waiting": f"{self.wait_fraction:.1%} of {self.seconds:.3f} s",
            **{stage: f"{seconds:.3f} s" for stage, seconds in self.stage_seconds.items()},
            **({"store": f"{self.store_seconds:.3f} s of waiting"} if self.store_seconds else {}),
            "queue depth": f"{self.queue_depth} fetches",
            "bytes held": format_bytes(self.bytes_held),
        }
        return "\n".join([*(f"{name:<13}{value}" for name, value in lines.items()), self.advice])


class timed:
    """Adds the time inside it to `seconds[stage]`, and shows in a running `torch.profiler`."""

    __slots__ = ("_seconds", "_span", "_stage", "_start")

    def __init__(self, seconds: dict[str, float], stage: str) -> None:
        self._seconds, self._stage = seconds, stage

    def __enter__(self) -> None:
        self._span = _span(self._stage) if is_profiling() else None
        self._start = perf_counter()

    def __exit__(self, *_: object) -> None:
        elapsed = perf_counter() - self._start
        self._seconds[self._stage] = self._seconds.get(self._stage, 0.0) + elapsed
        if self._span is not None:
            self._span.__exit__(None, None, None)


def _span(stage: str) -> torch.profiler.record_function:
    span = torch.profiler.record_function(f"tabload.{stage}")
    span.__enter__()  # type: ignore[no-untyped-call]
    return span


def remedies(
    read: tuple[str, str], holds_gil: bool, restarts: bool | None
) -> dict[str, tuple[str, str]]:
    """For each stage, what its time goes to and what to change.

    `restarts` says whether processes start again in each epoch. It is None for threads.
    """
    more, reused = "raise num_workers", "nothing to change, since later epochs reuse them"
    start = "pass persistent_workers=True, so that it happens once" if restarts else reused
    transform = "use worker_type='process' if it holds the GIL" if holds_gil else more
    return ({} if restarts is None else {"start": ("the workers' start", start)}) | {
        "read": read,
        "transform": ("the transform", f"move fixed steps before .cache(), or {transform}"),
        "gather": ("gathering rows", f"{more}, or select fewer or narrower columns"),
        "copy": ("the copy to the device", "select fewer or narrower columns"),
    }


class Meter:
    """Counts by the fetch, not by the batch, so that counting costs next to nothing."""

    def __init__(self) -> None:
        self.started = perf_counter()
        self.ended: float | None = None
        self.first_batch = 0.0
        self.seconds: dict[str, float] = {}  # the training thread's own, "wait" among them
        self.depth = 0
        self.transform_seconds = math.inf  # for each batch of the latest fetch
        self.batch_bytes = 1.0  # likewise
        self.remedies: Mapping[str, tuple[str, str]] = {}  # by stage: the cause, what to change
        self._stores: dict[Waits, float] = {}  # each with its seconds before this epoch
        self._store_seconds = 0.0
        self._workers = dict.fromkeys(_STAGES, 0.0)
        self._unmarked: set[str] = set()
        self._held = self._most_held = self._rows = self._batches = 0
        self._sizes: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Meter], tuple[()]]:
        return Meter, ()

    def watch(self, stores: Iterable[Waits]) -> None:
        self._stores = {waits: waits.seconds for waits in stores} | self._stores

    def produced(self, seconds: Mapping[str, float], nbytes: int) -> None:
        with self._lock:
            for stage, spent in seconds.items():
                self._workers[stage] += spent
            self._unmarked.update(seconds)
            self._held += nbytes
            self._most_held = max(self._most_held, self._held)

    def consumed(
        self, sizes: list[int], nbytes: int, seconds: Mapping[str, float], depth: int
    ) -> None:
        """`nbytes` is 0 for a fetch that ran on this thread, and so was never `produced`."""
        self.depth = depth
        if self._stores:
            self._store_seconds = sum(one.seconds - before for one, before in self._stores.items())
        self.transform_seconds = seconds.get("transform", 0.0) / (len(sizes) or 1) + 1e-9
        self.first_batch = self.first_batch or perf_counter() - self.started
        self._rows += sum(self._sizes)
        self._batches += len(self._sizes)
        self._sizes = sizes
        if nbytes:
            with self._lock:
                self._held -= nbytes
                stages, self._unmarked = self._unmarked, set()
            if is_profiling():
                # By default the profiler sees only its own thread, so mark workers' stages on it.
                for stage in stages:
                    _span(stage).__exit__(None, None, None)
        else:
            for stage, spent in seconds.items():
                self.seconds[stage] = self.seconds.get(stage, 0.0) + spent

    def report(self, batches: int) -> Stats:
        seconds = (self.ended or perf_counter()) - self.started
        rows = self._rows + sum(self._sizes[: batches - self._batches])
        stages = {stage: self._workers[stage] + self.seconds.get(stage, 0.0) for stage in _STAGES}
        waited = min(self.seconds.get("wait", 0.0) / seconds, 1.0)
        store = min(self._store_seconds, seconds)
        if not batches:
            advice = "No batch has been taken yet."
        elif waited < _WORTH_MENDING:
            advice = "The loader kept up with training: nothing to change."
        else:
            costs = dict(stages)
            if "start" in self.remedies:  # what no stage accounts for of the first wait
                costs["start"] = self.first_batch - sum(stages.values())
            stage = max(costs, key=costs.__getitem__)
            cause, remedy = self.remedies[stage]
            if stage == "read" and store >= self.seconds["wait"] / 2:
                cause, remedy = "the store", f"{remedy}. {_FOR_A_STORE}"
            advice = f"{waited:.0%} of the time went to waiting on {cause}: {remedy}"
        return Stats(
            rows,
            batches,
            seconds,
            rows / seconds,
            self.first_batch,
            waited,
            stages,
            self.depth,
            self._most_held,
            advice,
            store,
        )
