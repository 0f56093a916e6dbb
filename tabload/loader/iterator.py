"""The iterator that a loader returns."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NoReturn

from tabload.device import PendingTransfer
from tabload.errors import SchemaError
from tabload.internals.torch import never_compiled
from tabload.loader.config import EpochPlan
from tabload.loader.fetch import FetchResult
from tabload.loader.position import Progress, token_at
from tabload.loader.state import LoaderState
from tabload.loader.stats import Meter, timed
from tabload.tracebacks import shorten
from tabload.workers.prefetch import Ending, Results, Stage

_NONE = object()


class EpochIterator:
    """One epoch, chosen at the first `next()`. Dropping it stops its workers."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._state: LoaderState = loader._state
        self._progress: Progress
        self._plan: EpochPlan
        self._results: Results
        self._stages: list[Stage] = []  # none until the epoch has begun
        self._meter: Meter | None = None
        self._ready: Iterator[Any] = iter(())
        self._failure: BaseException | None = None
        self._skips = False
        self._items = 0
        self._taking = threading.RLock()  # threads may share one iterator

    def __iter__(self) -> EpochIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    @never_compiled
    def __next__(self) -> Any:
        with self._taking:
            while (batch := next(self._ready, _NONE)) is _NONE:
                self._refill()
            self._progress.step += 1
            self._state.current = self._progress  # of two live iterators, state follows the later
            return batch

    def _refill(self) -> None:
        self._ready = iter(())  # lets the last fetch's memory go before the next is asked for
        meter = self._meter = self._meter or Meter()
        if self._stages:
            self._progress.step += self._skips  # only now, so that saved state retries the batch
            self._skips = False
            if self._progress.step == self._progress.last_step:
                self._end(meter)
        try:
            with timed(meter.seconds, "wait"):
                more = self._take(meter)
        except BaseException as error:
            self._fail(error)
            if isinstance(error, StopIteration):  # it would end the epoch in silence
                raise RuntimeError("the dataset or transform raised StopIteration") from error
            if isinstance(error, SchemaError):
                shorten(error)
            raise
        if not more:
            self._end(meter)

    def _take(self, meter: Meter) -> bool:
        if self._failure is not None:
            raise self._failure
        if not self._stages:
            self._begin(meter)
        progress, stage = self._progress, self._results
        result = None if progress.step == progress.last_step else next(stage, None)
        if result is None:
            unforeseen, progress.last_step = progress.last_step is None, progress.step
            _close(self._stages, "finished")
            # The state may have been saved after a last batch that was not known to be the last.
            again = unforeseen and 0 < progress.first_step == progress.step and not progress.chosen
            if again:
                self._begin(meter)
            return again
        meter.consumed(result.sizes, result.nbytes, result.seconds, stage.depth)
        batches, self._failure = result.batches, result.failure
        if nbytes := result.nbytes or getattr(batches, "nbytes", 0):
            meter.batch_bytes = nbytes / (len(result.sizes) or 1)
        self._ready = iter(batches.wait() if isinstance(batches, PendingTransfer) else batches)
        self._commit(result)
        self._count_items(result)
        if self._failure is None and progress.step + len(result.sizes) == progress.last_step:
            _close(self._stages, "finished")  # now, since some trainers never ask for more
        return True

    def _begin(self, meter: Meter) -> None:
        self._progress, self._plan, self._results = self._loader._begin(meter)
        self._stages = [*self._plan.stages, self._results]
        self._progress.token, self._progress.last_step = self._plan.token, self._plan.last_step()
        weakref.finalize(self, _abandon, self._stages, meter).atexit = False

    def _commit(self, result: FetchResult) -> None:
        """Note where the user's own objects stood after each of the result's batches."""
        progress = self._progress
        step, token = progress.step, token_at(progress, progress.step)
        tokens = self._plan.tokens(token, result)
        progress.tokens = {step: token} | dict(enumerate(tokens, step + bool(result.sizes)))
        progress.last_step = self._plan.last_step()

    def _fail(self, error: BaseException) -> None:
        """A traceback can keep this iterator alive for long, so stop the workers now."""
        _close(self._stages, "abandoned" if isinstance(error, Exception) else "broken")
        usable = self._stages and self._plan.can_skip and not self._results.broken
        if usable and isinstance(error, Exception):
            self._skips = True
        elif self._failure is None or self._failure is error:
            self._failure = RuntimeError(
                f"this epoch ended with {type(error).__name__}: {error}. Iterate over the loader "
                "again, after load_state_dict(state_dict()) to go on from the same batch."
            )

    def _count_items(self, result: FetchResult) -> None:
        reported = self._loader._reported_length
        if reported is None or self._items > reported:
            return
        self._items += sum(result.sizes) if self._loader.batch_size else len(result.sizes)
        if self._items > reported:
            warnings.warn(
                f"Length of IterableDataset was reported to be {reported} (when accessing "
                f"len(dataloader)), but {self._items} samples have been fetched. With several "
                "workers, each must yield only its own share: see tl.get_worker_info().",
                stacklevel=5,
            )

    def _end(self, meter: Meter) -> NoReturn:
        self._progress.lookahead = False
        meter.ended = meter.ended or perf_counter()
        raise StopIteration


def _close(stages: list[Stage], ending: Ending) -> None:
    for stage in stages:
        stage.close(ending)


def _abandon(stages: list[Stage], meter: Meter) -> None:
    meter.ended = meter.ended or perf_counter()
    _close(stages, "abandoned")
