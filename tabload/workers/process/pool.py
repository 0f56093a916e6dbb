"""A pool of worker processes."""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.context import BaseContext
from typing import Any

from tabload.errors import WorkerError
from tabload.internals import cpython
from tabload.machine import rank_cores
from tabload.workers.pool import WorkerSetup
from tabload.workers.process import start
from tabload.workers.process.child import Epoch
from tabload.workers.process.payload import Payload
from tabload.workers.process.remote import RemoteWorker
from tabload.workers.process.transport import encode

_CHECK_SECONDS = 0.5
_HEAD_START_SECONDS = 1.0
# A finalizer can call `close` while its thread holds a lock that the reader needs.
_CLOSE_SECONDS = 15.0


class ProcessPool:
    """A `Pool` of processes. Dropping it, or leaving the interpreter, closes it."""

    def __init__(self, work: WorkerSetup, num_workers: int, context: BaseContext) -> None:
        if cpython.is_importing_main():  # a worker has reached the user's loop: its parent explains
            os._exit(start.NO_MAIN_GUARD)
        self._running = _RunningPool(work, num_workers, context)
        self._finish: Callable[[Any], Any] = _unchanged
        self._finalizer = cpython.finalize(self, self._running.stop)

    def begin_epoch(self, seed: int, finish: Callable[[Any], Any]) -> None:
        self._finish = finish
        buffers = encode(Epoch(seed))
        with self._running as workers:
            for worker in workers:
                worker.withdraw_cancelled()
                worker.send(buffers, _unchanged)

    def submit(self, task: Any, worker: int) -> Future[Any]:
        try:
            buffers = encode(task)
        except Exception as error:
            failure = WorkerError(
                f"a task cannot be sent to {self.describe(worker)} ({type(error).__name__}: "
                f"{error}). Have the sampler yield values that can be pickled, or pass "
                "worker_type='thread'."
            )
            failure.__cause__ = error
            future: Future[Any] = Future()
            future.set_exception(failure)
            return future
        with self._running as workers:
            return workers[worker].send(buffers, self._finish)

    def describe(self, worker: int) -> str:
        return str(self._running.workers[worker])

    def close(self) -> None:
        self._finalizer()


class _RunningPool:
    """The workers and their two threads, which must not keep the `ProcessPool` alive."""

    def __init__(self, work: WorkerSetup, num_workers: int, context: BaseContext) -> None:
        self.workers: list[RemoteWorker] = []
        self._pid = os.getpid()
        # Held because its semaphores must exist until every worker has them.
        self._work: WorkerSetup | None = work
        self._stopping = False
        self._sender: threading.Thread | None = None
        self._launcher: threading.Thread | None = None
        self._reader = threading.Thread(target=self._read, name="tabload-reader", daemon=True)
        try:
            self._start(work, num_workers, context)
            self._reader.start()
        except BaseException:
            self._stopping = True
            if self._reader.ident is None:
                self._shut_down()
            raise

    def __enter__(self) -> list[RemoteWorker]:
        """Enter to send to the workers, so that `stop` knows which thread may hold their locks."""
        if os.getpid() != self._pid:
            raise WorkerError(
                "these workers belong to the process that this one was forked from. "
                "Make a new loader after the fork."
            )
        self._sender = threading.current_thread()
        return self.workers

    def __exit__(self, *_: object) -> None:
        self._sender = None

    def stop(self) -> None:
        self._stopping = True
        for worker in self.workers:
            worker.hang_up()
        if threading.current_thread() not in (self._reader, self._launcher, self._sender):
            self._reader.join(_CLOSE_SECONDS)

    def _start(self, work: WorkerSetup, num_workers: int, context: BaseContext) -> None:
        if context.get_start_method() == "fork":
            # On this thread, so that workers see the program as it is at this call.
            for index in range(num_workers):
                self.workers.append(RemoteWorker(index))
                self.workers[index].launch(context, work, num_workers)
            return
        start.start_helpers(context)  # the fork server imports torch while the work is pickled
        self.workers.extend(RemoteWorker(index) for index in range(num_workers))
        launcher = threading.Thread(
            target=self._launch, args=(context, Payload(work)), name="tabload-launcher", daemon=True
        )
        launcher.start()
        self._launcher = launcher

    def _launch(self, context: BaseContext, payload: Payload) -> None:
        cores = rank_cores()
        for index, worker in enumerate(self.workers):
            if index == cores:
                # More loading at once would finish no sooner, and delay the first batch.
                self.workers[0].loading_over.wait(_HEAD_START_SECONDS)
            if self._stopping:
                return
            with start.missing_main_hidden():
                worker.launch(context, payload, len(self.workers))

    def _read(self) -> None:
        try:
            self._receive()
        except BaseException as error:
            for worker in self.workers:
                worker.fail(f"{worker} cannot be read from: {error!r}")
        finally:
            self._shut_down()

    def _receive(self) -> None:
        live = {worker.fileno(): worker for worker in self.workers}
        poller = select.poll()
        for descriptor in live:
            poller.register(descriptor, select.POLLIN)
        next_check = time.monotonic() + _CHECK_SECONDS
        while live:
            ready = [number for number, _ in poller.poll(_CHECK_SECONDS * 1000)]
            lost = {number for number in ready if not live[number].receive()}
            if time.monotonic() >= next_check:
                # A dead worker's socket stays open if it has left children of its own.
                lost.update(number for number, worker in live.items() if worker.has_exited())
                next_check = time.monotonic() + _CHECK_SECONDS
            if self._stopping:
                return
            for number in lost:
                poller.unregister(number)
                live[number].receive()  # its last replies
                live.pop(number).report_loss()

    def _shut_down(self) -> None:
        deadlines = [worker.dismiss() for worker in self.workers]
        if self._launcher is not None:
            self._launcher.join()
        for worker, deadline in zip(self.workers, deadlines, strict=True):
            worker.reap(deadline)
        self._work = None


def _unchanged(result: Any) -> Any:
    return result
