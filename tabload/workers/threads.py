"""Workers that are threads of this process."""

from __future__ import annotations

import atexit
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from tabload.waiting import stop_when
from tabload.workers.info import WorkerInfo, forget_asking, set_thread_info
from tabload.workers.pool import WorkerSetup

# A thread cannot be killed. One that is still in a task after this long ends when the task does.
_PATIENCE_SECONDS = 0.5
_AHEAD_SECONDS = 0.002
_COURTESY_SECONDS = 0.0002

_running: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


class ThreadPool:
    def __init__(
        self, work: WorkerSetup, count: int, *, own_copies: bool = False, any_worker: bool = False
    ) -> None:
        """`own_copies`: each thread has a shallow copy of the dataset, as a process would.
        `any_worker`: the first free thread takes a task, whichever one `submit` named."""
        self.stopped = threading.Event()
        self._work, self._pid = work, os.getpid()
        self._epoch: tuple[int, Callable[[Any], Any]] = 0, lambda result: result
        shared: SimpleQueue[Any] = SimpleQueue()
        self._queues = [shared if any_worker else SimpleQueue() for _ in range(count)]
        self._threads = [
            threading.Thread(
                target=self._serve,
                args=(i, _own(work.dataset) if own_copies else work.dataset),
                name=f"tabload-worker-{i}",
                daemon=True,
            )
            for i in range(count)
        ]
        _running.add(self)
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:  # Ctrl-C, or the limit on threads
            self.close()
            raise

    def begin_epoch(self, seed: int, finish: Callable[[Any], Any]) -> None:
        # Threads share the process's global generators, so seeding those would disturb training.
        self._epoch = seed, finish

    def submit(self, task: Any, worker: int) -> Future[Any]:
        future: Future[Any] = Future()
        self._queues[worker].put((task, future, self._epoch))
        if self.stopped.is_set():
            future.cancel()
        return future

    def describe(self, worker: int) -> str:
        return f"thread worker {worker}"

    def close(self, patience: float = _PATIENCE_SECONDS) -> None:
        if os.getpid() != self._pid:
            return
        self.stopped.set()
        for queue in self._queues:
            queue.put(None)
        deadline = time.monotonic() + patience
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _next_item(self, number: int) -> Any:
        idle_from = time.monotonic()
        item = self._queues[number].get()
        if item is not None and time.monotonic() - idle_from > _AHEAD_SECONDS:
            # It is well ahead, and was woken by a consumer that still needs the GIL for a moment.
            time.sleep(_COURTESY_SECONDS)
        return item

    def _serve(self, number: int, dataset: Any) -> None:
        initialise = self._work.worker_init_fn
        stop_when(self.stopped)
        while (item := self._next_item(number)) is not None:
            task, future, (seed, finish) = item
            if self.stopped.is_set():
                future.cancel()
            elif future.set_running_or_notify_cancel():
                if dataset is not None:
                    set_thread_info(WorkerInfo(number, len(self._queues), seed + number, dataset))
                try:
                    if initialise is not None:
                        before = _attributes(dataset)
                        initialise(number)
                        if number and _attributes(dataset) == before:
                            forget_asking()  # it did not divide the dataset's rows
                        initialise = None
                    future.set_result(finish(self._work.run(task)))
                except BaseException as error:
                    future.set_exception(error)
            del item, task, future, finish  # or an idle thread would hold a batch


def _own(dataset: Any) -> Any:
    try:
        return copy.copy(dataset)
    except TypeError:
        if not isinstance(dataset, Iterator):
            raise
        return dataset  # a generator or an Arrow stream, which only one worker may be given


def _attributes(dataset: Any) -> dict[str, int]:
    return {name: id(value) for name, value in getattr(dataset, "__dict__", {}).items()}


@atexit.register
def _close_all() -> None:
    """A thread that is inside native code when the interpreter ends can abort the process."""
    for pool in list(_running):
        pool.close(patience=2.0)
